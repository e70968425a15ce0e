//! Labels, deadlines, names and ends, as `ps`, `inspect` and `wait` report them.

use std::time::Duration;

use calve_sandbox::{Builder, Error, Home, Origin, Pool, StopReason, Update};
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

fn inspect(workspace: &Workspace, name: &str) -> Result<Value> {
    Ok(serde_json::from_str(&workspace.sh(&format!("calve inspect {name} --json"))?)?)
}

#[test]
fn labels_choose_among_sandboxes_and_can_be_changed() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d -n 2 --name 'w{i}' -l 'task=t={i}' --label batch
        calve clone snap -d --name other")?;
    let names = |flags: &str| workspace.sh(&format!("calve ps -q {flags} | sort | xargs"));
    assert_eq!(names("--label batch")?, "w0 w1");
    assert_eq!(names("--label batch --label task=t=1")?, "w1");
    assert_eq!(names("--label task=t")?, "");
    assert_eq!(names("--state stopped")?, "");

    workspace.sh("calve update w0 other --label task=new --remove-label batch")?;
    assert_eq!(names("--label task=new --state running")?, "other w0");
    workspace.refusal("calve update w0 --label kept=no --label 'a b'")?;
    let info = inspect(&workspace, "w0")?;
    assert_eq!((&info["labels"], &info), (&json!({"task": "new"}), &workspace.info("w0")?));
    let snapshot = workspace.scratch.path("snap");
    assert_eq!(info["source"], json!({"kind": "snapshot", "name": snapshot}));
    for command in ["calve ps --wide", "calve inspect w0"] {
        assert_mentions(&workspace.sh(command)?, &["task=new", "snapshot /"]);
    }
    Ok(())
}

#[test]
fn a_fork_inherits_the_deadline_and_an_expiry_is_remembered() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name a --ttl 1h --disk-iops 9 -l mine -e SECRET=hush
        calve update a --ttl 2h
        calve fork a -d --name same; calve fork a -d --name own --ttl 3h
        calve fork a -d --name never --ttl none --disk-iops none")?;
    let [a, same, own, never] = ["a", "same", "own", "never"].map(|it| workspace.info(it).unwrap());
    let life =
        |info: &Value| info["deadline"].as_u64().unwrap() - info["started"].as_u64().unwrap();
    assert_eq!([life(&a) / 3600, life(&own) / 3600], [2, 3]);
    assert_eq!((&same["deadline"], &same["limits"]), (&a["deadline"], &a["limits"]));
    assert_eq!((&same["labels"], &same["source"]["name"]), (&json!({}), &json!("a")));
    assert!(never["deadline"].is_null() && never["limits"]["disk_iops"].is_null());

    workspace.exits_with(124, "calve wait a --timeout 100ms")?;
    let error = workspace.refusal("calve update a --ttl 1s; calve wait a")?;
    assert_mentions(&error, &["a: expired"]);
    assert_eq!(inspect(&workspace, "a")?["cause"], "expired");
    eventually("its name is free", || Ok(workspace.info("a").is_err()))?;
    assert_eq!(workspace.sh("calve ps -q --state expired; calve ps -aq | wc -l")?, "a\n4");
    workspace.sh("! grep -r hush home/expired; calve clone snap -d --name a")?;
    assert_eq!(inspect(&workspace, "a")?["state"], "running");
    Ok(())
}

#[test]
fn a_renamed_sandbox_keeps_its_id_and_its_handles_and_leaves_nothing() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG; calve clone snap -d --name b")?;
    let handle = Home::at(&workspace.home)?.open(&workspace.tag)?;
    let id = handle.info().id();
    assert_mentions(&workspace.refusal("calve rename $TAG b")?, &["exists"]);
    assert_mentions(&workspace.refusal("calve rename $TAG ../c")?, &["name"]);
    workspace
        .sh(&format!("calve rename $TAG c; calve exec c -- ping; calve exec $TAG@{id} -- ping"))?;
    assert_eq!((&*handle.info().name, &workspace.info("c")?["id"]), ("c", &json!(id)));
    workspace.sh("calve clone snap -d --name $TAG")?;
    handle.remove()?;
    assert_eq!(workspace.sh("calve ps -q | xargs")?, format!("b {}", workspace.tag));

    workspace.exits_with(123, "calve exec b -- poweroff || calve wait b")?;
    workspace.sh("calve rename b d; calve logs -f --console d | grep 'calve: '")?;
    assert_eq!(workspace.info("d")?["cause"], "guest_ended");
    workspace.sh("calve rm d $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_clone_from_a_pool_gets_its_own_settings() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    let path = workspace.scratch.path("snap");
    let builder = workspace.adopt(Builder::from_snapshot(&path))?;
    let pool = Pool::start(&builder.clone().label("pool", "yes"), 1)?;
    pool.wait_until_full()?;
    assert!(!builder.clone().disk_iops(5).start()?.info().is_from_pool);
    let sandbox = builder.label("a", "b").time_to_live(Duration::from_secs(3600)).start()?;
    let info = sandbox.info();
    assert!(info.is_from_pool && info.deadline > Some(info.started));
    assert_eq!(info.labels, [("a".into(), "b".into())].into());
    assert_eq!(info.origin, Some(Origin::Snapshot(path)));

    assert!(matches!(sandbox.update(&Update::new().cpu_limit(f64::NAN)), Err(Error::Config(_))));
    sandbox.update(&Update::new().time_to_live(Duration::from_millis(1)))?;
    assert!(matches!(sandbox.wait(None)?.stop, Some(StopReason::Expired | StopReason::Removed)));
    Ok(())
}

#[test]
fn bad_settings_are_refused_with_their_cause() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("mkdir root; mkfs.ext4 -q root.ext4 8M")?;
    for (command, cause) in [
        ("clone snap -d --cpu-limit 0", "from 0.01"),
        ("clone snap -d --cpu-limit half", "such as 0.5"),
        ("clone snap -d --cpu-limit 0.5 --no-jail", "cgroup"),
        ("clone snap -d --disk-rate 100", "unit"),
        ("clone snap -d --disk-iops 0", "above zero"),
        ("clone snap -d --label =a", "key"),
        ("clone snap -d --disk-size 1G", "its parent's"),
        ("run -d --kernel probe --disk-size 1G", "no disk"),
        ("run -d --kernel probe --rootfs root.ext4 --disk-size 1G", "resize2fs"),
        ("run -d --kernel probe --rootfs root --disk-size 5T", "4 TiB"),
        ("update absent", "something to change"),
        ("update absent --ttl 1h", "absent"),
        ("stats absent", "absent"),
        ("wait absent", "absent"),
        ("rename absent b", "absent"),
        ("ps --state asleep", "asleep"),
    ] {
        assert_mentions(&workspace.refusal(&format!("calve {command}"))?, &[cause]);
    }
    workspace.await_no_trace()
}
