//! Groups of the probe guest: who is in one, and saving and copying all of it or none.

use std::collections::BTreeSet;

use calve_sandbox::{Builder, Error, Home};
use calve_tests::command::binary;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use rustix::process::Signal;

const RUN: &str = "calve run -d --kernel probe --mem 32M";

/// The group `shop`, whose members `db` and `app` have each stamped their memory.
fn with_shop() -> Result<Workspace> {
    let workspace = Workspace::with_probe()?;
    workspace.sh(&format!(
        "{RUN} --network shop --name db; calve exec db -- stamp 4 1
        {RUN} --network shop --name app; calve exec app -- stamp 4 2"
    ))?;
    Ok(workspace)
}

fn sum(seed: u64) -> String {
    let mut arena = calve_probe::Arena::default();
    arena.stamp(4, seed);
    format!("= {:x}", arena.sum(4))
}

/// A sandbox's group, hostname and address.
fn place(workspace: &Workspace, name: &str) -> Result<Value> {
    let info = workspace.info(name)?;
    Ok(json!([info["group"], info["hostname"], info["address"]]))
}

#[test]
fn each_copy_has_every_members_memory_hostname_and_address_in_a_jail_of_its_own() -> Result<()> {
    require!(Kvm, Root);
    let workspace = with_shop()?;
    let names = workspace.sh("calve fork --group shop -n 2 -d --name f{i} | sort
        calve snapshot --group shop -o snap; calve snapshot --group f0 -o snap
        calve clone snap -d --name c; calve fork --group c -d --name cf")?;
    assert_eq!(names, "f0\nf1\nc\ncf");
    for group in ["f0", "f1", "c", "cf"] {
        for (hostname, address, seed) in [("db", "10.213.0.2", 1), ("app", "10.213.0.6", 2)] {
            let name = format!("{group}-{hostname}");
            assert_eq!(place(&workspace, &name)?, json!([group, hostname, address]));
            assert_eq!(workspace.sh(&format!("calve exec {name} -- sum 4"))?, sum(seed));
        }
    }
    workspace
        .sh("for name in db c-db; do calve checkpoint $name a; calve rollback $name a; done")?;
    let uids: BTreeSet<_> = workspace.ps()?.iter().map(|info| info["uid"].as_u64()).collect();
    assert_eq!(uids.len(), 10);
    assert_eq!(
        workspace.sh("calve rm --group f0 f1 c; calve ps -q --network cf | sort")?,
        "cf-app\ncf-db"
    );

    assert_eq!(workspace.sh("calve clone snap -- sum 4")?, sum(2));
    let lines = workspace.clones(0, "snap -n 2 --name j{i} --member db -- sum 4")?;
    assert_eq!([&lines[1]["name"], &lines[1]["member"]], ["j1", "j1-db"]);
    assert_eq!(lines[1]["stdout"], sum(1) + "\n");
    assert_eq!(workspace.ps()?.len(), 4);

    let inspected: Value = workspace.sh("calve inspect snap --json")?.parse()?;
    assert_eq!(inspected["members"][1]["hostname"], "app");
    assert_eq!(inspected["members"][1]["snapshot"]["memory_mib"], 32);
    assert_mentions(&workspace.sh("calve inspect snap")?, &["db at 10.213.0.2"]);
    assert_eq!(workspace.sh("calve verify snap")?.lines().count(), 2);
    workspace.sh("calve rm --all")?;
    workspace.await_no_trace()
}

#[test]
fn a_member_keeps_its_place_until_it_is_removed_and_its_own_clones_have_none() -> Result<()> {
    require!(Kvm);
    let workspace = with_shop()?;
    workspace.sh("calve rename db old; calve suspend old
        calve fork app -d --name alone; calve fork app -d --name third --network shop")?;
    assert_eq!(place(&workspace, "alone")?, json!([null, null, null]));
    assert_eq!(place(&workspace, "third")?, json!(["shop", "third", "10.213.0.10"]));
    let taken = workspace.refusal(&format!("{RUN} --network shop --name DB"))?;
    assert_mentions(&taken, &["\"old\" has the hostname"]);

    workspace.sh("calve fork --group shop -d --name copy")?;
    assert_eq!(workspace.info("old")?["state"], "running");
    assert_eq!(place(&workspace, "old")?, json!(["shop", "db", "10.213.0.2"]));
    assert_eq!(workspace.sh("calve exec copy-db -- sum 4")?, sum(1));
    assert_mentions(&workspace.sh("calve inspect old; calve ps")?, &["shop, as db", "NETWORK"]);
    workspace.sh(&format!("calve rm old; {RUN} --network shop --name db"))?;
    assert_eq!(place(&workspace, "db")?, json!(["shop", "db", "10.213.0.2"]));

    for (command, cause) in [
        (format!("{RUN} --network ../up"), "a group's name"),
        (format!("{RUN} --network none"), "give --net none"),
        (format!("{RUN} --network shop --net tap"), "cannot have a tap"),
        (format!("{RUN} --network shop --idle-suspend 1m"), "would not wake it"),
        ("calve snapshot shop -o snap".into(), "give --group"),
        ("calve fork --group missing".into(), "no group called"),
        ("calve fork --group shop -d --name copy".into(), "a group called \"copy\" exists"),
        ("calve fork --group shop --network copy".into(), "cannot join"),
        ("calve fork --group shop --member cache".into(), "it has db, app, third"),
        ("calve fork app --member db".into(), "--member is for"),
        (format!("calve fork --group shop --name {}", "n".repeat(60)), "shorter name"),
    ] {
        assert_mentions(&workspace.refusal(&command)?, &[cause]);
    }
    Ok(())
}

#[test]
fn members_that_join_at_once_get_their_own_addresses_up_to_the_limit() -> Result<()> {
    require!(Kvm);
    let workspace = with_shop()?;
    let refusal = workspace.refusal("calve fork db -n 31 -d --network shop")?;
    assert_eq!(refusal.matches("32 members, which is the limit").count(), 1, "{refusal}");
    let addresses: BTreeSet<_> =
        workspace.ps()?.iter().map(|it| it["address"].to_string()).collect();
    assert_eq!(addresses.len(), 32);
    assert_eq!(workspace.sh("ulimit -n 1024; calve fork --group shop -- sum 4")?, sum(1));
    Ok(())
}

#[test]
fn snapshots_of_a_busy_group_that_are_taken_at_once_are_each_whole() -> Result<()> {
    require!(Kvm);
    let workspace = with_shop()?;
    let checks = workspace.sh("calve exec db -- churn 16 >&2
        for i in 0 1 2 3; do calve snapshot --group shop -o snap$i & pids+=($!); done
        for pid in ${pids[@]}; do wait $pid; done
        for snap in snap?; do calve clone $snap --member db -- churn-check; done")?;
    assert_eq!(checks, ["= 0"; 4].join("\n"));
    Ok(())
}

#[test]
fn if_a_member_fails_nothing_is_saved_and_the_rest_run_on() -> Result<()> {
    require!(Kvm);
    let workspace = with_shop()?;
    workspace
        .sh(&format!("calve snapshot --group shop -o snap; {RUN} --network shop --name third"))?;
    let before = workspace.sh("cat snap/group.json")?;
    let is_saving = || Ok(!workspace.sh("find . -path './.calve-partial-*/state'")?.is_empty());

    // The others wait for this one, until first the command and then the member is killed.
    let stalled = Process::of(workspace.pid("third", "pid")?);
    stalled.signal(Signal::STOP)?;
    let mut command = workspace.command("calve");
    command
        .args(["snapshot", "--group", "shop", "-o", "snap"])
        .stderr(std::process::Stdio::piped());
    let mut killed = command.spawn()?;
    eventually("the snapshot has begun", is_saving)?;
    killed.kill()?;
    killed.wait()?;
    assert_eq!(workspace.sh("calve fork db -- sum 4")?, sum(1));
    stalled.signal(Signal::CONT)?;
    eventually("the members have given up", || Ok(!is_saving()?))?;

    stalled.signal(Signal::STOP)?;
    let failing = command.spawn()?;
    eventually("the snapshot has begun", is_saving)?;
    stalled.signal(Signal::KILL)?;
    let failed = failing.wait_with_output()?;
    assert_eq!(failed.status.code(), Some(125));
    assert_mentions(&String::from_utf8(failed.stderr)?, &["\"third\""]);
    assert_mentions(&workspace.refusal("calve fork --group shop")?, &["\"third\"", "stopped"]);

    assert_eq!(workspace.sh("cat snap/group.json")?, before);
    assert_eq!(workspace.sh("calve rm third; calve fork --group shop -- sum 4")?, sum(2));
    drop(Process::adopt(workspace.pid("db", "supervisor_pid")?)?);
    workspace.sh("calve rm --group shop")?;
    workspace.await_no_trace()
}

#[test]
fn a_snapshot_that_is_damaged_or_mixed_starts_no_member() -> Result<()> {
    require!(Kvm);
    let workspace = with_shop()?;
    workspace.sh(&format!(
        "calve snapshot --group shop -o good; calve snapshot --group shop -o other
        calve rm --group shop; {RUN} --name taken-app"
    ))?;
    for (damage, cause) in [
        ("rm -r snap/members/db; cp -r other/members/db snap/members", "not saved together"),
        ("rm -r snap/members/db; ln -s $PWD/good/members/db snap/members", "symbolic link"),
        ("rm -r snap/members/app", "members/app"),
        ("sed -i 's|\"db\"|\"../../good/members/db\"|' snap/group.json", "no member can be called"),
        ("sed -i s/10.213.0.2/127.0.0.1/ snap/group.json", "the address 127.0.0.1"),
        ("rm snap/group.json; mkfifo snap/group.json", "group.json is damaged"),
        ("sed -i s/none/tap/ snap/members/app/sandbox.json", "cannot have a tap"),
        ("sed -i '/has_interface/s/true/false/' snap/members/db/sandbox.json", "the member \"db\""),
        ("true", "\"taken-app\" exists"),
    ] {
        workspace.sh(&format!("rm -rf snap; cp -r good snap; {damage}"))?;
        assert_mentions(&workspace.refusal("calve clone snap -d --name taken")?, &[cause]);
        assert_eq!(workspace.sh("calve ps -q")?, "taken-app");
    }
    for command in ["push good file://$PWD/store/a", "pool good", "flatten good"] {
        assert_mentions(&workspace.refusal(&format!("calve {command}"))?, &["a group's snapshot"]);
    }
    Ok(())
}

#[test]
fn a_snapshot_replaces_nothing_that_is_the_users_or_that_a_diff_needs() -> Result<()> {
    require!(Kvm);
    let workspace = with_shop()?;
    let save = "calve snapshot --group shop -o snap";
    workspace.sh(&format!("calve snapshot db -o snap; {save}"))?;
    for place in ["snap", "snap/members", "snap/members/db"] {
        let refusal = workspace.refusal(&format!("touch {place}/notes; {save}"))?;
        assert_mentions(&refusal, &["notes"]);
        workspace.sh(&format!("rm {place}/notes"))?;
    }
    workspace.sh("calve snapshot db -o diff --parent snap/members/db")?;
    assert_mentions(&workspace.refusal(save)?, &["diff"]);
    assert_eq!(workspace.sh("calve clone diff -- sum 4")?, sum(1));
    Ok(())
}

#[test]
fn the_library_owns_the_copy_that_it_starts() -> Result<()> {
    require!(Kvm);
    let workspace = with_shop()?;
    let home = Home::at(&workspace.home)?.program(binary("calve"));
    let (builder, report) = home.open_group("shop")?.fork()?;
    assert!(!report.pause.is_zero() && report.pause <= report.frozen, "{report:?}");
    assert!(matches!(builder.start(), Err(Error::Config(_))));
    let copy = builder.name("copy").start_group()?;
    let output = copy.member("db")?.command("sum").arg("4").output()?;
    assert_eq!(String::from_utf8(output.stdout)?, sum(1) + "\n");
    copy.snapshot(workspace.scratch.path("snap"))?;
    drop(copy);
    assert!(matches!(home.open_group("copy"), Err(Error::NoGroup(_))));

    let builder = workspace.adopt(Builder::from_group_snapshot(workspace.scratch.path("snap")))?;
    assert!(matches!(builder.clone().name("shop").start_group(), Err(Error::GroupExists(_))));
    builder.name("kept").start_group()?.detach()?;
    let kept = home.open_group("kept")?;
    let members = Vec::from_iter(kept.members().map(|(hostname, it)| (hostname, it.name())));
    assert_eq!(members, [("db", "kept-db"), ("app", "kept-app")]);
    Ok(())
}
