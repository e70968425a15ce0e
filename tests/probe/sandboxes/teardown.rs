//! Commands return before the teardown of a sandbox, which then leaves nothing.

use calve_tests::inject::DelayedExit;
use calve_tests::prelude::*;
use calve_tests::scratch::names_in;
use calve_tests::workspace::Workspace;

/// The sandbox has no running VMM, is not listed, and its name can be used again.
fn assert_is_removed(workspace: &Workspace, vmm: &Process) -> Result<()> {
    assert_eq!(workspace.ps()?, Vec::<Value>::new());
    assert_mentions(&workspace.refusal("calve exec $TAG -- sum 4")?, &["no sandbox called"]);
    workspace.sh("calve clone snap --name $TAG -- sum 4")?;
    eventually("the VMM has exited", || Ok(vmm.status("State")?.starts_with('Z')))
}

#[test]
fn rm_frees_the_name_without_waiting_for_the_vmm() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG")?;
    let vmm = Process::of(workspace.pid(&workspace.tag, "pid")?);
    let delay = DelayedExit::of(&vmm)?;
    workspace.sh("calve rm $TAG")?;
    assert_is_removed(&workspace, &vmm)?;
    drop(delay);
    workspace.await_no_trace()
}

#[test]
fn dropping_a_sandbox_frees_the_name_without_waiting_for_the_vmm() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let builder = calve_sandbox::Builder::from_snapshot(workspace.scratch.path("snap"));
    let sandbox = workspace.adopt(builder)?.name(&workspace.tag).start()?;
    let vmm = Process::of(sandbox.info().pid);
    let delay = DelayedExit::of(&vmm)?;
    drop(sandbox);
    assert_is_removed(&workspace, &vmm)?;
    drop(delay);
    workspace.await_no_trace()
}

#[test]
fn the_next_command_finishes_a_teardown_whose_supervisor_was_killed() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG")?;
    let delay = DelayedExit::of(&Process::of(workspace.pid(&workspace.tag, "pid")?))?;
    let supervisor = Process::adopt(workspace.pid(&workspace.tag, "supervisor_pid")?)?;
    workspace.sh("calve rm $TAG")?;
    drop((supervisor, delay));
    workspace.await_no_process()?;
    assert_eq!(names_in(workspace.home.join("sandboxes"))?.len(), 1);
    assert_eq!(workspace.ps()?, Vec::<Value>::new());
    workspace.await_no_trace()
}
