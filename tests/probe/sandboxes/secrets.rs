//! Where a secret's value is, and is not, during a sandbox's life. `tests/linux` sends it to a host.

use std::fs::File;
use std::os::unix::fs::FileExt;

use calve_sandbox::{Builder, Network, Secret};
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

const VALUE: &str = "sk-the-real-value";
const NEXT_VALUE: &str = "sk-the-next-value";
const SECRET: &str = "--secret KEY@api.test";

/// Its commands have no network, and the value only where a script gives it.
fn workspace() -> Result<Workspace> {
    let mut workspace = Workspace::with_probe()?;
    // The probe makes no request, so any certificate will do.
    let pem = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    let roots = format!("SSL_CERT_FILE={}", workspace.scratch.file("roots.pem", pem)?.display());
    workspace.launcher.extend(["unshare".into(), "--net".into(), "env".into(), roots]);
    Ok(workspace)
}

fn start(workspace: &Workspace, flags: &str) -> Result<String> {
    workspace.sh(&format!(
        "KEY={VALUE} calve run -d --name box --kernel probe --mem 32M --net user {SECRET} {flags}"
    ))
}

/// A search in a debug build would take seconds for each process.
#[allow(unsafe_code)]
fn contains(bytes: &[u8], text: &str) -> bool {
    // SAFETY: It only reads the two slices, within their lengths.
    let found = unsafe {
        libc::memmem(bytes.as_ptr().cast(), bytes.len(), text.as_ptr().cast(), text.len())
    };
    !found.is_null()
}

fn has_in_memory(pid: u32, text: &str) -> Result<bool> {
    let memory = File::open(format!("/proc/{pid}/mem"))?;
    for line in fs::read_to_string(format!("/proc/{pid}/maps"))?.lines() {
        let fields: Vec<_> = line.split([' ', '-']).take(2).collect();
        let [start, end] = [0, 1].map(|index| u64::from_str_radix(fields[index], 16));
        let start = start?;
        if line.contains(" rw") {
            let mut bytes = vec![0; (end? - start) as usize];
            let _ = memory.read_exact_at(&mut bytes, start);
            if contains(&bytes, text) {
                return Ok(true);
            }
        }
    }
    let fds = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    Ok(fds
        .flat_map(|fd| fs::read_link(fd.path()))
        .any(|it| it.starts_with("/memfd:secrets (deleted)")))
}

/// Waits until exactly this many processes have the text, all of them network processes.
fn await_holders(workspace: &Workspace, text: &str, count: usize) -> Result<()> {
    let mut names = Vec::new();
    let waited = eventually("only the network processes have it", || {
        let mut holders = workspace.processes()?;
        holders.retain(|&pid| has_in_memory(pid, text).unwrap_or(false));
        names = holders
            .iter()
            .flat_map(|pid| fs::read_to_string(format!("/proc/{pid}/comm")))
            .collect();
        Ok(names == vec!["calve-net\n"; count])
    });
    waited.with_context(|| format!("these have it: {names:?}"))
}

fn files_with_a_value(workspace: &Workspace) -> Result<String> {
    workspace.sh("grep -rlF -D skip sk-the- . || :")
}

#[test]
fn only_the_network_process_has_the_value_through_forks_rollbacks_and_suspends() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    start(&workspace, "--idle-suspend 1h")?;
    assert_eq!(workspace.info("box")?["secrets"], json!([{"name": "KEY", "host": "api.test"}]));
    await_holders(&workspace, VALUE, 1)?;
    workspace.sh(
        "calve fork box -d --name child; calve checkpoint child one; calve rollback child one",
    )?;
    await_holders(&workspace, VALUE, 2)?;
    workspace.sh("calve snapshot box -o snap; calve suspend box; calve suspend child --to file://$PWD/store/child")?;
    await_holders(&workspace, VALUE, 0)?;
    workspace.sh("calve exec box -- sum 1; calve fork box -d --name offline --net none")?;
    await_holders(&workspace, VALUE, 1)?;
    assert_eq!(workspace.info("offline")?["secrets"], json!([]));

    let next = format!("KEY={NEXT_VALUE} calve resume");
    assert!(workspace.refusal(&format!("{next} box {SECRET}"))?.contains("is running"));
    assert!(workspace.refusal(&format!("{next} child --secret KEY@b.test"))?.contains(SECRET));
    workspace.sh(&format!("calve rm box; {next} child {SECRET}; {next} child {SECRET}"))?;
    await_holders(&workspace, VALUE, 0)?;
    await_holders(&workspace, NEXT_VALUE, 1)?;
    assert_eq!(files_with_a_value(&workspace)?, "");
    workspace.sh("calve rm --all --wait")?;
    workspace.await_no_trace()
}

#[test]
fn in_the_copy_of_a_group_only_the_member_that_had_a_secret_gets_it() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    start(&workspace, "--network shop")?;
    workspace.sh(&format!(
        "calve run -d --name web --kernel probe --mem 32M --network shop --net user
        calve run -d --name db --kernel probe --mem 32M --network shop
        calve fork --group shop -d --name forked; calve snapshot --group shop -o snap
        export KEY={NEXT_VALUE} NEW=sk-the-new-value
        calve clone snap -d --name cloned --member web {SECRET} --secret NEW@b.test"
    ))?;
    await_holders(&workspace, VALUE, 2)?;
    await_holders(&workspace, NEXT_VALUE, 1)?;
    for (name, secret) in [("forked-box", "KEY"), ("cloned-box", "KEY"), ("cloned-web", "NEW")] {
        assert_eq!(workspace.info(name)?["secrets"][0]["name"], secret);
    }
    Ok(())
}

#[test]
fn a_command_that_stays_shows_no_value_in_the_process_list() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    let shown = workspace.sh(&format!(
        "KEY={VALUE} calve run --name box --kernel probe --mem 32M --net user {SECRET} -- sleep 400000 &
        until calve ps -q | grep -q box; do kill -0 $!; sleep 0.02; done
        tr '\\0' ' ' </proc/$!/environ; cat /proc/$!/cmdline; grep core /proc/$!/limits
        kill $!"
    ))?;
    assert!(shown.contains("PATH=") && !shown.contains(VALUE), "{shown}");
    assert!(shown.split_whitespace().skip_while(|&it| it != "size").nth(1) <= Some("1"), "{shown}");
    Ok(())
}

#[test]
fn after_a_restart_of_the_host_a_sandbox_stays_suspended_until_it_has_its_secrets() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    start(&workspace, "")?;
    // To the next boot's key, the file is noise.
    workspace
        .sh("calve suspend box; head -c 200 /dev/urandom >$(ls home/sandboxes/*/secrets.sealed)")?;
    for command in ["resume box", "exec box -- sum 1", "fork box"] {
        let refusal = workspace.refusal(&format!("KEY={VALUE} calve {command}"))?;
        assert!(refusal.contains("host restarts") && refusal.contains(SECRET), "{refusal}");
        assert_eq!(workspace.info("box")?["state"], "suspended");
    }
    workspace.sh(&format!("KEY={VALUE} calve resume box {SECRET}; calve fork box -d"))?;
    await_holders(&workspace, VALUE, 2)
}

#[test]
fn a_snapshot_gets_no_secret_that_its_caller_does_not_give() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    start(&workspace, "")?;
    workspace.sh(
        "calve snapshot box -o snap; calve suspend box --to file://$PWD/store/box; calve rm box",
    )?;
    assert!(!fs::read_to_string(workspace.scratch.path("snap/sandbox.json"))?.contains("api.test"));
    let warning = workspace.exits_with(0, &format!("KEY={VALUE} calve clone snap -d"))?.stderr;
    assert!(warning.contains("--secret KEY@HOST"), "{warning}");
    let resume = format!("KEY={VALUE} calve resume moved --from file://$PWD/store/box");
    assert!(workspace.refusal(&resume)?.contains("--secret KEY@HOST"));
    await_holders(&workspace, VALUE, 0)?;
    workspace.sh(&format!("calve pull file://$PWD/store/box; {resume} {SECRET}"))?;
    await_holders(&workspace, VALUE, 1)
}

#[test]
fn a_secret_that_cannot_work_or_would_leak_is_refused_and_not_quoted() -> Result<()> {
    require!(Kvm, Root);
    let workspace = workspace()?;
    for (variables, flags, cause) in [
        ("", "--net user --secret ABSENT@api.test", "is not set"),
        ("", "--net user --secret KEY", "NAME@HOST"),
        ("", "--net user --secret KEY=sk-the-typo@api.test", "name"),
        ("", "--net user --secret KEY@https://api.test", "DNS name"),
        ("", "--net none --secret KEY@api.test", "--net user"),
        ("", "--net user --secret KEY@api.test --env KEY", "show it to the guest"),
        ("PIP_CERT=sk-the-path", "--net user --secret PIP_CERT@api.test", "CA"),
        ("KEY=$'sk-the-first\\nline'", "--net user --secret KEY@api.test", "line break"),
        (
            "SSL_CERT_DIR= SSL_CERT_FILE=absent",
            "--net user --secret KEY@api.test",
            "root certificates",
        ),
    ] {
        let run = format!("KEY={VALUE} {variables} calve run -d --kernel probe --mem 32M {flags}");
        let refusal = workspace.refusal(&run)?;
        assert!(refusal.contains(cause) && !refusal.contains("sk-the-"), "{refusal}");
    }
    let secret = Secret::new("KEY", "api.test", VALUE)?;
    let builder = Builder::from_kernel("probe").network(Network::User).secret(secret);
    assert!(!format!("{builder:?}").contains(VALUE));
    Ok(())
}
