//! The guides to limits and to batches, and what a guest gives back to the host.

use std::thread::sleep;
use std::time::Duration;

use calve_sandbox::{Home, Sandbox, Usage};
use calve_tests::manual::follow;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use crate::sandboxes::python;

const MIB: u64 = 1 << 20;

#[test]
fn a_sandbox_is_watched_and_limited_and_gives_back_what_it_frees() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = python::workspace()?;
    let blocks = [
        "guides/usage.md#label-and-find-sandboxes",
        "guides/usage.md#see-what-they-use",
        "guides/usage.md#set-and-change-limits",
        "guides/usage.md#wait-for-the-end",
    ];
    follow(&workspace, &blocks)?;
    let home = Home::at(&workspace.home)?;
    let sandbox = home.open("lab")?;
    let free = sandbox.guest_usage(None)?.disk_available_bytes / MIB;
    assert!((1023..=1024 + 128).contains(&free), "{free} MiB are free");

    // A clone's RAM is a private mapping of a file, and its parent's is anonymous.
    workspace.sh("calve fork lab -d --name branch")?;
    for sandbox in [&sandbox, &home.open("branch")?] {
        let fill = "dd if=/dev/zero of=/dev/shm/file bs=1M count=64";
        gives_back(sandbox, fill, "rm /dev/shm/file", 32 * MIB, |usage| usage.memory_bytes)?;
    }
    let fill = "dd if=/dev/zero of=/file bs=1M count=16; sync";
    gives_back(&sandbox, fill, "rm /file; sync", 15 * MIB, |usage| usage.disk_bytes)?;
    a_main_process_that_runs_out_of_memory_is_reported(&workspace)
}

fn gives_back(
    sandbox: &Sandbox,
    fill: &str,
    free: &str,
    least: u64,
    used: fn(Usage) -> u64,
) -> Result<()> {
    let run = |script| sandbox.command("sh").args(["-ec", script]).output();
    assert!(run(fill)?.status.success(), "{fill}");
    let full = used(sandbox.usage()?);
    assert!(run(free)?.status.success(), "{free}");
    eventually(&format!("{} has given back what `{free}` freed", sandbox.name()), || {
        // Asking without a pause would take the lab's one CPU from the guest.
        sleep(Duration::from_millis(500));
        Ok(used(sandbox.usage()?) + least <= full)
    })
}

fn a_main_process_that_runs_out_of_memory_is_reported(workspace: &Workspace) -> Result<()> {
    let outcome = workspace.exits_with(
        137,
        r#"calve rm branch
        calve fork lab -d --name greedy -- python3 -c 'all = [b"x" * 10**7 for _ in range(99)]'
        calve wait greedy"#,
    )?;
    assert_mentions(&outcome.stderr, &["lack of memory in the guest"]);
    assert_eq!(workspace.info("greedy")?["out_of_memory"], true);
    Ok(())
}

#[test]
fn a_batch_gives_each_line_a_clone_and_collects_its_files() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = python::workspace()?;
    let blocks = [
        "guides/batches.md#snapshot-the-worker",
        "guides/batches.md#give-each-line-a-clone-and-collect-its-files",
        "guides/batches.md#run-a-command-for-each-line",
        "guides/batches.md#find-the-inputs-that-failed",
    ];
    follow(&workspace, &blocks)?;
    // A failed command keeps its status and its files, and a second run replaces the first's.
    workspace.exits_with(
        4,
        "calve clone factor.snap --input 4 --collect /absent:results/0 \
            --collect /tmp/out/.:results/0 -- \
            sh -c 'mkdir /tmp/out; echo again >/tmp/out/factors.json; exit 4'",
    )?;
    assert_eq!(workspace.sh("ls results/0; cat results/0/*")?, "factors.json\nagain");
    Ok(())
}
