//! Which network rules a sandbox has through its life. The probe guest sends no packet, and
//! `tests/linux/network` has what the rules do.

use calve_harness::Namespace;
use calve_sandbox::{Builder, Error, Network, Pool, Update};
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

/// Runs `test` with a sandbox `a` and its snapshot `snap`.
fn with_rules(test: impl FnOnce(&Workspace) -> Result<()>) -> Result<()> {
    Namespace::new()?.enter(|| {
        let workspace = Workspace::with_probe()?;
        workspace.sh("calve run -d --name a --kernel probe --mem 32M --net user \
                --allow A.test.,private --allow 127.0.0.1:80 --deny x.test
            calve snapshot a -o snap")?;
        test(&workspace)
    })
}

/// Each rule of a sandbox's, after `+` if it allows and `!` if it denies.
fn rules(workspace: &Workspace, name: &str) -> Result<String> {
    let (info, mut words) = (workspace.info(name)?, Vec::new());
    for (key, mark) in [("allow", '+'), ("deny", '!')] {
        let list: Vec<String> = serde_json::from_value(info[key].clone())?;
        words.extend(list.iter().map(|rule| format!("{mark}{rule}")));
    }
    Ok(words.join(" "))
}

#[test]
fn a_fork_has_all_the_rules_and_a_snapshot_only_those_that_narrow() -> Result<()> {
    require!(Kvm, Root);
    with_rules(|workspace| {
        let rules_after = |command: &str| {
            workspace.sh(&format!("calve {command} -d --name b"))?;
            let rules = rules(workspace, "b")?;
            workspace.sh("calve rm b").map(|_| rules)
        };
        for (command, expected) in [
            ("fork a", "+private +a.test +127.0.0.1:80 !x.test"),
            ("fork a --allow b.test", "+private +b.test +127.0.0.1:80 !x.test"),
            ("clone snap", "+a.test !x.test"),
            ("clone snap --allow 10.0.0.1", "+a.test +10.0.0.1 !x.test"),
            ("clone snap --net none", "+a.test !x.test"),
            ("clone snap --reset-rules", ""),
        ] {
            assert_eq!(rules_after(command)?, expected, "{command}");
        }
        workspace.sh("calve suspend a --to file://$PWD/store/a
            calve resume moved --from file://$PWD/store/a --allow ::1")?;
        assert_eq!(rules(workspace, "moved")?, "+a.test +::1 !x.test");

        let path = workspace.scratch.path("snap/sandbox.json");
        let mut manifest: Value = serde_json::from_slice(&fs::read(&path)?)?;
        assert_eq!(manifest["policy"], json!({"allow": ["a.test"], "deny": ["x.test"]}));
        manifest["policy"] = json!({"allow": ["private", "127.0.0.1", "169.254.7.7"]});
        fs::write(&path, manifest.to_string())?;
        assert_eq!(rules_after("clone snap")?, "");
        Ok(())
    })
}

#[test]
fn changed_rules_outlast_a_rollback_and_a_suspend() -> Result<()> {
    require!(Kvm, Root);
    with_rules(|workspace| {
        workspace.sh("calve checkpoint a wide
            calve update a --remove-rule private,127.0.0.1:80 --allow b.test:22
            calve rollback a wide; calve suspend a
            calve update a --remove-rule a.test; calve resume a")?;
        assert_eq!(rules(workspace, "a")?, "+b.test:22 !x.test");

        for (command, words) in [
            ("update a --allow c.test --deny https://d.test", "without a scheme"),
            ("update a --allow c.test,127.0.0.0/8", "each of those by itself"),
            ("resume a --allow c.test", "--from"),
            ("clone snap --allow '' -- ping", "not a network rule"),
            ("clone snap --net tap --deny c.test -- ping", "--net user"),
            ("run --kernel probe --allow c.test -- ping", "--net user"),
        ] {
            assert_mentions(&workspace.refusal(&format!("calve {command}"))?, &[words]);
        }
        assert_eq!(rules(workspace, "a")?, "+b.test:22 !x.test");
        workspace.sh("calve clone snap -d --name offline --net none")?;
        assert_mentions(&workspace.refusal("calve update offline --deny c.test")?, &["--net user"]);
        Ok(())
    })
}

#[test]
fn the_library_sets_rules_and_a_pool_serves_only_its_own() -> Result<()> {
    require!(Kvm, Root);
    with_rules(|workspace| {
        let builder = workspace.adopt(Builder::from_snapshot(workspace.scratch.path("snap")))?;
        let wide = builder.clone().allow("private");
        let pool = Pool::start(&wide, 1)?;
        pool.wait_until_full()?;
        assert!(!builder.start()?.info().is_from_pool);
        let sandbox = wide.start()?;
        assert!(sandbox.info().is_from_pool);

        sandbox.update(&Update::new().allow("b.test").deny("*.b.test").reset_rules())?;
        let info = sandbox.info();
        assert_eq!([info.allowed, info.denied], [["b.test"], ["*.b.test"]]);
        assert!(matches!(sandbox.update(&Update::new().deny("a b")), Err(Error::Config(_))));
        assert!(matches!(wide.network(Network::None).start(), Err(Error::Config(_))));
        Ok(())
    })
}
