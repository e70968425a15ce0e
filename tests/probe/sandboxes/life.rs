//! Suspending and resuming, checkpoints and rollbacks.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use calve_probe::Arena;
use calve_sandbox::{Builder, Error, Home};
use calve_tests::command::Running;
use calve_tests::mounts::with_own_mounts;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use rustix::mount::mount_bind;

use super::stamped_sum;

fn sum_of(value: u64) -> String {
    let mut arena = Arena::default();
    arena.stamp(4, value);
    format!("= {:x}", arena.sum(4))
}

#[test]
fn a_suspended_sandbox_has_no_process_and_wakes_as_itself() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    let name = &workspace.tag;
    workspace
        .sh("calve run -d --name $TAG --kernel probe --mem 32M --net tap --ttl 1h --label a=b
        calve exec $TAG -- out 0x3f8 0x7e")?;
    let (before, mut identities) = (workspace.info(name)?, BTreeSet::new());
    for (value, waking) in [(1, "calve resume $TAG"), (2, ":"), (3, "calve fork $TAG -- ping")] {
        workspace.sh(&format!("calve exec $TAG -- stamp 4 {value}; calve suspend $TAG"))?;
        workspace.await_no_process()?;
        workspace.sh("calve suspend $TAG; calve stats")?;
        let info = workspace.info(name)?;
        assert_eq!((&info["state"], &info["pid"]), (&json!("suspended"), &Value::Null));

        workspace.sh(waking)?;
        assert_eq!(workspace.sh("calve exec $TAG -- sum 4")?, sum_of(value));
        assert!(identities.insert(workspace.sh("calve exec $TAG -- identity")?), "not reseeded");
        let after = workspace.info(name)?;
        for key in ["id", "state", "started", "address", "uid", "deadline", "labels", "detached"] {
            assert_eq!(after[key], before[key], "{key}");
        }
    }
    workspace.sh("calve exec $TAG -- out 0x3f8 0x21; calve suspend $TAG")?;
    workspace.await_no_process()?;
    assert_eq!(workspace.sh("calve logs --console $TAG | tr -dc '~!'")?, "~!");
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

/// A supervisor that is killed in the last step of a resume leaves its VMM listening for a moment.
#[test]
fn a_command_for_a_suspended_sandbox_goes_to_no_vm_that_is_left_over() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG; calve suspend $TAG")?;
    workspace.await_no_process()?;
    let directory = fs::File::open(workspace.sh("echo home/sandboxes/$TAG@* | xargs realpath")?)?;
    let left_over = UnixListener::bind(format!("/proc/self/fd/{}/agent", directory.as_raw_fd()))?;
    std::thread::spawn(move || left_over.accept().map(drop));
    assert_eq!(workspace.sh("calve exec $TAG -- sum 4")?, stamped_sum());
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

/// Until its supervisor has retired the saved state, the sandbox counts as suspended.
#[test]
fn a_resume_waits_for_the_last_step_of_one_whose_client_was_killed() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh(r#"calve clone snap -d --name $TAG; calve suspend $TAG; calve resume $TAG
        cd home/sandboxes/$TAG@*; mkdir saved/suspended
        calve resume $TAG &
        while kill -0 $! && flock -n saved true; do sleep 0.01; done
        rmdir saved/suspended; wait $!"#)?;
    assert_eq!(workspace.sh("calve exec $TAG -- sum 4")?, stamped_sum());
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_suspended_clone_outlasts_its_snapshot_and_a_restart_but_not_its_deadline() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name kept; calve clone snap -d --name brief
        calve checkpoint kept first; calve exec kept -- stamp 4 8; calve suspend kept; rm -r snap
        calve update brief --ttl 5s; calve suspend brief")?;
    workspace.await_no_process()?;
    eventually("it has expired", || Ok(workspace.ps()?.len() == 1))?;
    // A power cut can leave the newest record empty.
    workspace
        .sh("cd home/sandboxes/kept*; rm record.json; touch record.json; touch -hd 2001-01-01 *")?;
    with_own_mounts(|_| {
        mount_bind(
            workspace.scratch.file("boot_id", "later-boot")?,
            "/proc/sys/kernel/random/boot_id",
        )?;
        assert_eq!(workspace.info("kept")?["state"], "suspended");
        assert_eq!(workspace.sh("calve exec kept -- sum 4")?, sum_of(8));
        assert_eq!(
            workspace.sh("calve rollback kept first; calve exec kept -- sum 4")?,
            stamped_sum()
        );
        workspace.sh("calve rm kept --wait").map(drop)
    })?;
    workspace.await_no_trace()
}

/// More checkpoints in a row than a restore has files, and then a seeded walk among them.
#[test]
fn any_checkpoint_can_be_reached_whichever_others_are_deleted() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let builder = Builder::from_rootfs(workspace.scratch.directory("root")?);
    let builder = builder.kernel(workspace.scratch.path("probe")).memory_mib(64);
    let sandbox = workspace.adopt(builder.name(&workspace.tag))?.start()?;
    let ask = |line: String| -> Result<String> {
        Ok(String::from_utf8(sandbox.command(line).output()?.stdout)?)
    };
    let (mut rng, mut sums) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    // The seed of the pattern in each MiB of the disk that has been written.
    let mut disk = BTreeMap::new();
    let block =
        |verb, mib: u32, seed| format!("block-{verb} {} 0x100000 0x10000 4 {seed}", mib << 20);
    for step in 0..80_u32 {
        ask(format!("stamp 1 {step} {}", step % 40))?;
        ask(block("write", step % 7, step + 1))?;
        disk.insert(step % 7, step + 1);
        if step < 40 || rng.bool() {
            let checkpoint = sandbox.checkpoint(&step.to_string())?;
            if (1..10).contains(&step) {
                assert!(checkpoint.stored_bytes < 4 << 20, "{checkpoint:?}");
            }
            sums.insert(step, (ask("sum 40".into())?, disk.clone()));
        } else {
            let tag = *rng.choice(sums.keys()).context("there is no checkpoint")?;
            sandbox.rollback(&tag.to_string())?;
            assert_eq!(ask("sum 40".into())?, sums[&tag].0, "step {step}");
            disk = sums[&tag].1.clone();
            for (&mib, &seed) in &disk {
                assert_eq!(ask(block("verify", mib, seed))?, "started\n= 0\n", "step {step}");
            }
            sandbox.delete_checkpoint(&tag.to_string())?;
            sums.remove(&tag);
        }
    }
    let listed = sandbox.checkpoints()?.into_iter().map(|checkpoint| checkpoint.tag);
    assert!(listed.eq(sums.keys().map(u32::to_string)));
    assert!(matches!(sandbox.rollback("none"), Err(Error::NoCheckpoint { .. })));
    assert!(matches!(sandbox.suspend(), Err(Error::Config(_))));
    // It is still this handle's.
    drop(sandbox);
    workspace.await_no_trace()
}

#[test]
fn a_sandbox_that_hangs_sleeps_or_has_crashed_can_be_rolled_back() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG --net none; calve checkpoint $TAG good")?;
    let mut identities = BTreeSet::new();
    let mut roll_back = || {
        let sum = workspace.sh("calve rollback $TAG good; calve exec $TAG -- sum 4")?;
        assert_eq!(sum, stamped_sum());
        assert!(identities.insert(workspace.sh("calve exec $TAG -- identity")?), "not reseeded");
        workspace.sh("calve exec $TAG -- stamp 4 9").map(drop)
    };
    let sandbox = Home::at(&workspace.home)?.open(&workspace.tag)?;
    std::thread::scope(|scope| {
        let hung = scope.spawn(|| sandbox.command("sleep 400000").output());
        eventually("it hangs", || {
            Ok(workspace.sh("calve exec $TAG --timeout 1s -- ping >&2 || echo $?")? == "124")
        })?;
        roll_back()?;
        let outcome = hung.join().expect("it panicked");
        assert!(matches!(outcome, Err(Error::Interrupted(_))), "{outcome:?}");
        anyhow::Ok(())
    })?;
    for harm in ["calve suspend $TAG", "! calve exec $TAG -- crash"] {
        workspace.sh(harm)?;
        roll_back()?;
    }
    drop(Process::adopt(workspace.pid(&workspace.tag, "supervisor_pid")?)?);
    roll_back()?;
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn going_back_to_the_same_checkpoint_keeps_the_vmm_and_nothing_of_the_guest() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let name = &workspace.tag;
    workspace.sh("mkdir root; calve run -d --name $TAG --kernel probe --rootfs root --mem 128M
        calve exec $TAG -- stamp 4 1; calve exec $TAG -- block-write 0 8192 8192 1 1
        calve exec $TAG -- vector-set 1; calve checkpoint $TAG a; calve rollback $TAG a")?;
    let state = "for ask in 'sum 4' vector-sum 'block-verify 0 8192 8192 1 1' ping; do
        calve exec $TAG -- $ask; done";
    let (expected, vmm) = (workspace.sh(state)?, workspace.pid(name, "pid")?);
    assert!(expected.starts_with(&sum_of(1)), "{expected}");
    let mut identities = BTreeSet::new();
    let mut spoil_and_roll_back = |value: u64, then: &str| {
        workspace.sh(&format!(
            "calve exec $TAG -- stamp 4 {value}; calve exec $TAG -- vector-set {value}
            calve exec $TAG -- block-write 0 8192 8192 1 {value}; {then}; calve rollback $TAG a"
        ))?;
        assert_eq!(workspace.sh(state)?, expected, "after {then}");
        assert!(identities.insert(workspace.sh("calve exec $TAG -- identity")?), "not reseeded");
        workspace.pid(name, "pid")
    };
    assert_eq!(spoil_and_roll_back(2, ":")?, vmm);
    assert_eq!(spoil_and_roll_back(3, "calve checkpoint $TAG b")?, vmm);
    assert_eq!(spoil_and_roll_back(4, "calve checkpoint $TAG c")?, vmm);

    let sandbox = Home::at(&workspace.home)?.open(name)?;
    std::thread::scope(|scope| {
        let hung = scope.spawn(|| sandbox.command("sleep 400000").output());
        eventually("it hangs", || {
            Ok(workspace.sh("calve exec $TAG --timeout 1s -- ping >&2 || echo $?")? == "124")
        })?;
        sandbox.rollback("a")?;
        let outcome = hung.join().expect("it panicked");
        assert!(matches!(outcome, Err(Error::Interrupted(_))), "{outcome:?}");
        anyhow::Ok(())
    })?;
    assert_eq!(spoil_and_roll_back(5, ":")?, vmm);
    // So much is given back to the host.
    let second_vmm = spoil_and_roll_back(6, "calve exec $TAG -- stamp 80 6")?;
    assert_ne!(second_vmm, vmm);
    assert_ne!(spoil_and_roll_back(7, "calve suspend $TAG")?, second_vmm);

    // Another checkpoint of the same tag is not the one that the VM was restored from.
    workspace.sh("calve checkpoint $TAG --delete a; calve exec $TAG -- stamp 4 8
        calve exec $TAG -- block-write 0 8192 8192 1 8; calve checkpoint $TAG a")?;
    for (tag, value) in [("a", 8), ("b", 3), ("b", 3), ("c", 4)] {
        let found = workspace.sh(&format!(
            "calve rollback $TAG {tag}; calve exec $TAG -- sum 4
            calve exec $TAG -- block-verify 0 8192 8192 1 {value}"
        ))?;
        assert_eq!(found, sum_of(value) + "\nstarted\n= 0", "{tag}");
    }
    // The disk that it leaves is the one that it wrote to last.
    workspace.sh("calve rollback $TAG c; calve exec $TAG -- block-write 0 8192 8192 1 9
        calve exec $TAG -- block-flush; ! calve exec $TAG -- poweroff")?;
    eventually("it has stopped", || Ok(workspace.info(name)?["state"] == "stopped"))?;
    let verify = "calve start $TAG; calve exec $TAG -- block-verify 0 8192 8192 1 9";
    assert_eq!(workspace.sh(verify)?, "started\n= 0");
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn the_pages_that_a_guest_uses_after_a_rollback_are_learned() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG --net none; calve checkpoint $TAG a
        calve checkpoint $TAG b
        for tag in a b a b; do calve rollback $TAG $tag; calve exec $TAG -- sum 4; done")?;
    eventually("a job's working set is known", || {
        Ok(!workspace.sh("find home/working-sets -name 0000000000000000")?.is_empty())
    })?;
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_rollback_or_a_resume_that_fails_changes_nothing() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG; calve checkpoint $TAG bad
        echo spoilt >$(echo home/sandboxes/*/saved/checkpoint.bad)/state
        calve exec $TAG -- stamp 4 9")?;
    let before = workspace.info(&workspace.tag)?;
    assert_mentions(&workspace.refusal("calve rollback $TAG bad")?, &["did not start"]);
    assert_eq!(workspace.info(&workspace.tag)?, before);
    for (command, cause) in [
        ("rollback $TAG none", "no checkpoint"),
        ("checkpoint $TAG --delete none", "no checkpoint"),
        ("checkpoint $TAG bad", "delete that first"),
        ("checkpoint $TAG ../up", "letters, digits"),
        ("start $TAG", "has not stopped"),
    ] {
        assert_mentions(&workspace.refusal(&format!("calve {command}"))?, &[cause]);
    }
    workspace.sh("calve suspend $TAG; cp snap/memory original")?;
    workspace.refusal("calve rollback $TAG bad")?;
    workspace.sh("printf other >>snap/memory")?;
    assert_mentions(&workspace.refusal("calve exec $TAG -- ping")?, &["overwritten"]);
    assert_eq!(workspace.sh("cp original snap/memory; calve exec $TAG -- sum 4")?, sum_of(9));

    let checkpoints = "calve checkpoint $TAG --list --json";
    assert_mentions(&workspace.sh(&format!("calve prune >&2; {checkpoints}"))?, &["bad"]);
    assert_eq!(workspace.sh(&format!("calve prune checkpoints >&2; {checkpoints}"))?, "[]");
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_sandbox_that_has_stopped_boots_again_with_what_it_had_flushed() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let block = |verb, seed: u32| {
        format!("calve exec $TAG -- block-{verb} {} 8192 8192 1 {seed}", seed << 20)
    };
    workspace.sh("mkdir root; calve run -d --name $TAG --kernel probe --rootfs root --mem 32M")?;
    let id = workspace.info(&workspace.tag)?["id"].take();
    for (seed, save) in
        [(1, ":"), (2, "calve checkpoint $TAG a"), (3, "calve suspend $TAG"), (4, ":")]
    {
        workspace
            .sh(&format!("{save}; {}; calve exec $TAG -- block-flush", block("write", seed)))?;
        if seed % 2 == 0 {
            workspace.sh("! calve exec $TAG -- poweroff")?;
        } else {
            drop(Process::adopt(workspace.pid(&workspace.tag, "pid")?)?);
        }
        eventually("it has stopped", || Ok(workspace.info(&workspace.tag)?["state"] == "stopped"))?;
        workspace.sh("calve start $TAG")?;
        for earlier in 1..=seed {
            assert_eq!(
                workspace.sh(&block("verify", earlier))?,
                "started\n= 0",
                "{earlier} of {seed}"
            );
        }
    }
    assert_eq!(workspace.info(&workspace.tag)?["id"], id);
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_stopped_sandbox_past_its_deadline_is_not_started_and_loses_nothing() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    workspace.sh("mkdir root; calve run -d --name $TAG --kernel probe --rootfs root --mem 32M
        calve checkpoint $TAG a
        calve update $TAG --ttl 3s
        ! calve exec $TAG -- poweroff
        sleep 3")?;
    for command in ["calve start $TAG", "calve rollback $TAG a"] {
        assert_mentions(&workspace.refusal(command)?, &["time to live", "has passed"]);
    }
    assert_mentions(&workspace.sh("calve checkpoint $TAG --list --json")?, &[r#""tag":"a""#]);
    Ok(())
}

#[test]
fn commands_that_race_to_wake_a_sandbox_all_reach_the_same_guest() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    let answers = workspace.sh("calve clone snap -d --name $TAG >&2
        for round in 1 2 3; do
            calve suspend $TAG; for job in 1 2 3 4; do calve exec $TAG -- ping & done; wait
        done")?;
    assert_eq!(answers.lines().collect::<BTreeSet<_>>().len(), 12, "{answers}");
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn only_an_idle_sandbox_is_suspended_unasked() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name waiting --idle-suspend 1s")?;
    let mut waiting = workspace.command("calve");
    let _waiting =
        Running::start(waiting.args(["exec", "waiting", "sleep 400000"]).stderr(Stdio::null()))?;
    workspace.sh("calve clone snap -d --name $TAG --idle-suspend 1s")?;
    for _ in 0..3 {
        eventually("it is suspended", || {
            Ok(workspace.info(&workspace.tag)?["state"] == "suspended")
        })?;
        assert_eq!(workspace.sh("calve exec $TAG -- sum 4")?, stamped_sum());
    }
    assert_eq!(workspace.info("waiting")?["state"], "running");
    workspace.sh("calve rm --all")?;
    workspace.await_no_trace()
}

#[test]
fn one_state_in_a_store_resumes_twice_as_two_different_guests() -> Result<()> {
    require!(Kvm);
    let (first, second) = (Workspace::with_snapshot()?, Workspace::new()?);
    let url = format!("file://{}/moved", first.scratch.directory("store")?.display());
    first.sh(&format!(
        "calve clone snap -d --name a; calve exec a -- stamp 4 5; calve suspend a --to {url}"
    ))?;
    assert_eq!(first.info("a")?["state"], "suspended");
    let resume = format!("calve resume a --from {url}; calve exec a -- identity");
    let identity = second.sh(&resume)?;
    assert_ne!(second.sh(&format!("calve rm a; {resume}"))?, identity);
    assert_eq!(second.sh("calve suspend a; calve prune >&2; calve exec a -- sum 4")?, sum_of(5));
    assert_eq!(first.sh("calve exec a -- sum 4")?, sum_of(5));
    Ok(())
}
