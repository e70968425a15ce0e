//! SIGKILL at random moments. `CALVE_TEST_SEED` chooses other moments.

use std::process::Stdio;
use std::thread::sleep;
use std::time::{Duration, Instant};

use calve_tests::command::Running;
use calve_tests::needs::is_lab;
use calve_tests::prelude::*;
use calve_tests::scratch::names_in;
use calve_tests::workspace::Workspace;
use rustix::process::Signal;

use super::stamped_sum;

/// Runs `round` with moments that are spread over the time that the command takes on this host.
fn at_random_moments(
    workspace: &Workspace,
    command: &str,
    mut round: impl FnMut(&mut dyn FnMut() -> Result<Running>) -> Result<()>,
) -> Result<()> {
    let start = || {
        let mut calve = workspace.command("calve");
        calve.args(command.replace("$TAG", &workspace.tag).split(' '));
        Running::start(calve.stdout(Stdio::null()).stderr(Stdio::null()))
    };
    let mut length = Duration::ZERO;
    round(&mut || {
        let started = Instant::now();
        assert!(start()?.wait()?.success(), "`calve {command}` failed with no kill");
        length = started.elapsed();
        start()
    })?;
    let seed = std::env::var("CALVE_TEST_SEED").map_or(Ok(1), |seed| seed.parse())?;
    let mut rng = fastrand::Rng::with_seed(seed);
    // A round takes seconds in the lab.
    for _ in 0..if is_lab() { 4 } else { 25 } {
        // Most happens early on.
        let moment = length.mul_f64(rng.f64().powi(2));
        round(&mut || start().inspect(|_| sleep(moment)))
            .with_context(|| format!("{moment:?} into `calve {command}`, with seed {seed}"))?;
    }
    Ok(())
}

/// Kills the command's supervisors, which are its children.
fn kill_supervisors(workspace: &Workspace, command: &Running) -> Result<()> {
    for process in workspace.processes()?.into_iter().map(Process::of) {
        if process.status("PPid").is_ok_and(|parent| parent == command.pid().to_string()) {
            let _ = process.signal(Signal::KILL);
        }
    }
    Ok(())
}

const FOREGROUND: [&str; 2] =
    ["run --name $TAG --kernel probe --mem 32M -- ping", "clone snap -n 3 --name $TAG-{i} -- ping"];

fn assert_next_command_works(workspace: &Workspace) -> Result<()> {
    assert_eq!(workspace.sh("calve clone snap --name $TAG-0 -- sum 4")?, stamped_sum());
    workspace.await_no_trace()
}

#[test]
fn a_killed_run_or_clone_leaves_nothing_even_before_the_next_command() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    for command in FOREGROUND {
        at_random_moments(&workspace, command, |start| {
            drop(start()?);
            workspace.await_no_trace()?;
            assert_next_command_works(&workspace)
        })?;
    }
    Ok(())
}

#[test]
fn a_run_or_clone_cleans_up_after_its_killed_supervisors() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    for command in FOREGROUND {
        at_random_moments(&workspace, command, |start| {
            let mut command = start()?;
            kill_supervisors(&workspace, &command)?;
            assert!(matches!(command.wait()?.code(), Some(0 | 125)));
            // One that had answered already leaves the rest of its teardown to the next command.
            let names = names_in(workspace.home.join("sandboxes"))?;
            assert!(names.iter().all(|name| name.starts_with('.')), "{names:?}");
            if !names.is_empty() {
                workspace.sh("calve rm --wait")?;
            }
            workspace.await_no_trace()
        })?;
    }
    Ok(())
}

#[test]
fn the_next_command_cleans_up_after_a_command_that_was_killed_with_its_supervisors() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    for command in FOREGROUND {
        at_random_moments(&workspace, command, |start| {
            let command = start()?;
            Process::of(command.pid()).signal(Signal::STOP)?;
            kill_supervisors(&workspace, &command)?;
            drop(command);
            workspace.await_no_process()?;
            assert_next_command_works(&workspace)
        })?;
    }
    Ok(())
}

#[test]
fn a_killed_snapshot_leaves_its_sandbox_running_and_a_whole_snapshot() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG")?;
    at_random_moments(&workspace, "snapshot $TAG -o snap", |start| {
        drop(start()?);
        for next in ["clone snap", "exec $TAG", "snapshot $TAG -o snap; calve clone snap"] {
            assert_eq!(workspace.sh(&format!("calve {next} -- sum 4"))?, stamped_sum());
        }
        Ok(())
    })?;
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_supervisor_killed_in_a_snapshot_takes_its_vm_along_and_leaves_a_whole_one() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    at_random_moments(&workspace, "snapshot $TAG -o snap", |start| {
        workspace.sh("calve clone snap -d --name $TAG")?;
        let supervisor = Process::adopt(workspace.pid(&workspace.tag, "supervisor_pid")?)?;
        let mut command = start()?;
        drop(supervisor);
        assert!(matches!(command.wait()?.code(), Some(0 | 125)));
        workspace.await_no_process()?;
        assert_mentions(
            &workspace.info(&workspace.tag)?["reason"].to_string(),
            &["supervisor was killed"],
        );
        workspace.sh("calve rm $TAG")?;
        assert_next_command_works(&workspace)
    })
}
