//! `CALVE_HOME`: what calve deletes there, and what happens when others do.

use calve_tests::command::Running;
use calve_tests::mounts::with_own_mounts;
use calve_tests::prelude::*;
use calve_tests::scratch::names_in;
use calve_tests::workspace::Workspace;
use rustix::mount::{MountFlags, mount_bind};

use super::stamped_sum;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

#[test]
fn what_calve_did_not_make_is_kept() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh(
        "mkdir -p elsewhere home/sandboxes; echo text >elsewhere/output; cd home/sandboxes
        mkdir empty notes other a@b; echo text | tee file notes/output other/record.json a@b/output
        ln -s ../../elsewhere link",
    )?;
    let list = "find elsewhere home/sandboxes -mindepth 1 | sort";
    let before = workspace.sh(list)?;
    assert_eq!(workspace.sh("calve ps --json")?, "[]");
    for name in ["empty", "notes", "other", "file", "link"] {
        assert_mentions(&workspace.refusal(&format!("calve rm {name}"))?, &["no sandbox"]);
        assert_eq!(
            workspace.sh(&format!("calve clone snap --name {name} -- sum 4"))?,
            stamped_sum()
        );
    }
    workspace.sh("calve rm --all --wait")?;
    assert_eq!(workspace.sh(list)?, before);
    Ok(())
}

#[test]
fn a_file_that_was_put_in_a_sandboxs_directory_outlasts_the_sandbox() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name a; echo precious >$(echo home/sandboxes/a*)/notes
        calve rm a; calve clone snap --name a -- ping; calve rm --wait; calve ps")?;
    assert_eq!(workspace.sh("find home/sandboxes -type f | xargs cat")?, "precious");
    Ok(())
}

/// Over NFS a host sees another's files and not its locks, and so it does in a copy.
#[test]
fn each_host_keeps_to_its_own_sandboxes() -> Result<()> {
    require!(Kvm, Root);
    let (first, second) = (Workspace::with_snapshot()?, Workspace::with_snapshot()?);
    let mut foreground = first.command("calve");
    let _foreground =
        Running::start(foreground.args(["clone", "snap", "--name=a", "sleep 400000"]))?;
    eventually("it is listed", || Ok(first.ps()?.len() == 1))?;
    first.sh("until [ -S $(echo home/sandboxes/a*)/agent ]; do sleep 0.1; done")?;
    first.sh(&format!("calve clone snap -d --name b; cp -a home/sandboxes {:?}", second.home))?;
    let list = "find home/sandboxes | sort";
    let before = second.sh(list)?;
    with_own_mounts(|_| {
        // The hardest case: a host that was made from the same image, and has the same name.
        mount_bind(second.scratch.file("boot_id", "another-boot")?, BOOT_ID)?;
        assert_eq!(second.sh("calve ps --json")?, "[]");
        second.sh(
            "calve clone snap -d --name a; calve clone snap -d --name b; calve rm --all --wait",
        )?;
        Ok(())
    })?;
    assert_eq!(second.sh(list)?, before);
    Ok(())
}

#[test]
fn after_a_restart_a_detached_sandbox_is_listed_and_the_others_are_cleared() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name kept; calve clone snap -d --name cleared")?;
    workspace.sh("calve exec kept -- out 0x3f8 0x7e")?;
    eventually("the byte is logged", || {
        Ok(workspace.sh("calve logs --console kept")?.ends_with('~'))
    })?;
    for name in ["kept", "cleared"] {
        drop(Process::adopt(workspace.pid(name, "supervisor_pid")?)?);
    }
    workspace.await_no_process()?;
    workspace.sh(r#"cd home/sandboxes; touch -hd 2001-01-01 */*
        sed -i 's/"is_detached":true/"is_detached":false/' cleared*/record.json"#)?;
    with_own_mounts(|_| {
        mount_bind(workspace.scratch.file("boot_id", "later-boot")?, BOOT_ID)?;
        assert!(workspace.sh("calve logs --console kept")?.ends_with('~'));
        assert_eq!(workspace.ps()?.len(), 1);
        assert_mentions(&workspace.info("kept")?["reason"].to_string(), &["host restarted"]);
        workspace.sh("calve rm kept --wait").map(drop)
    })?;
    assert_eq!(names_in(workspace.home.join("sandboxes"))?, [""; 0]);
    Ok(())
}

#[test]
fn sandboxes_go_along_with_their_home_and_end_when_it_is_deleted() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -n 2 -d --name $TAG-{i}; mv home moved")?;
    assert_eq!(workspace.sh("CALVE_HOME=moved calve exec $TAG-0 -- sum 4")?, stamped_sum());
    workspace.sh("CALVE_HOME=moved calve rm $TAG-0 --wait")?;
    assert_eq!(names_in(workspace.scratch.path("moved/sandboxes"))?.len(), 1);
    workspace.sh("rm -rf moved")?;
    workspace.await_no_trace()
}

#[test]
fn processes_carry_calves_name_and_the_sandboxs() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name worker")?;
    for field in ["pid", "supervisor_pid"] {
        let process = Process::of(workspace.pid("worker", field)?);
        assert_eq!(process.read("comm")?.trim_end(), "calve:worker");
        assert_eq!(process.read("cmdline")?, "calve\0--supervise\0worker\0");
    }
    Ok(())
}

#[test]
fn a_log_that_the_disk_had_no_space_for_says_so() -> Result<()> {
    require!(Kvm, Root);
    with_own_mounts(|mounts| {
        let workspace = Workspace::with_snapshot()?;
        mounts.tmpfs(&workspace.home, 1, MountFlags::empty())?;
        workspace.sh("calve clone snap -d --name a; ! head -c 1M /dev/zero >home/ballast
            calve exec a -- out 0x3f8 0x7e")?;
        eventually("it fails", || Ok(workspace.sh("calve logs --console a || echo $?")? == "125"))?;
        let error_text = workspace.refusal("calve logs --console a")?;
        assert_mentions(&error_text, &["could not be stored", "No space"]);
        workspace.sh("calve rm a --wait; umount home").map(drop)
    })
}
