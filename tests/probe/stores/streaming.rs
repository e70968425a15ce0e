//! Clones of a snapshot that has not all arrived: here, because the store lacks one chunk.

use calve_tests::mounts::with_own_mounts;
use rustix::mount::MountFlags;
use rustix::process::Signal;

use super::*;

/// With `$TAG` running as a clone of `store/x`, whose last chunk is in the file `chunk` instead.
/// Returns the command that puts it back.
fn streaming() -> Result<(Workspace, String)> {
    let (workspace, _) = workspace_with_snapshot()?;
    let chunk = last_chunk(&workspace)?;
    workspace.sh(&format!(
        "calve record snap -- stamp 2 5; calve push snap file://$PWD/store/x; mv store/{chunk} chunk
        CALVE_STORE_PATIENCE=500ms calve clone file://$PWD/store/x -d --name $TAG"
    ))?;
    Ok((workspace, format!("mv chunk store/{chunk}")))
}

#[test]
fn a_clone_runs_before_its_ram_is_there_and_then_needs_no_server() -> Result<()> {
    require!(Kvm, Root);
    let (workspace, restore) = streaming()?;
    workspace
        .sh("calve exec $TAG -- stamp 15 3; calve clone file://$PWD/store/x -d --name $TAG-2")?;
    let server = page_server(&workspace)?.context("there is no page server")?;
    let vmm = Process::of(workspace.pid(&workspace.tag, "pid")?);
    assert_eq!(vmm.status("Seccomp")?, "2");
    assert_ne!(vmm.namespace("net")?, server.namespace("net")?);

    workspace.sh(&restore)?;
    assert_eq!(workspace.sh("calve exec $TAG-2 -- sum 16")?, sum_after(&[]));
    eventually("the page server has ended", || Ok(page_server(&workspace)?.is_none()))?;
    workspace.sh("rm -r store")?;
    assert_eq!(workspace.sh("calve exec $TAG -- sum 16")?, sum_after(&[(15, 3)]));
    // What the second has only read is the cache's page, and no copy.
    let reader = Process::of(workspace.pid(&format!("{}-2", workspace.tag), "pid")?);
    assert!(reader.kib("RssAnon")? < 8 << 10, "{}", reader.read("status")?);
    assert!(!format!("{:?}", vmm.fds()?).contains("userfaultfd"));
    Ok(())
}

#[test]
fn a_snapshot_or_fork_of_a_streaming_clone_has_all_its_ram_or_fails() -> Result<()> {
    require!(Kvm, Root);
    let (workspace, restore) = streaming()?;
    workspace.sh("calve exec $TAG -- stamp 1 3")?;
    for command in ["calve snapshot $TAG -o again", "calve fork $TAG -- sum 16"] {
        assert_mentions(&workspace.refusal(command)?, &["rest of the guest's RAM", "is missing"]);
    }
    workspace.sh(&format!("{restore}; calve snapshot $TAG -o again"))?;
    for command in ["calve clone again -- sum 16", "calve fork $TAG -- sum 16"] {
        assert_eq!(workspace.sh(command)?, sum_after(&[(1, 3)]));
    }
    Ok(())
}

#[test]
fn a_guest_that_needs_an_unavailable_page_ends_and_others_continue() -> Result<()> {
    require!(Kvm, Root);
    let (workspace, _) = streaming()?;
    let chunk = last_chunk(&workspace)?;
    workspace.sh(&format!(
        "printf wrong | dd of=chunk bs=1 seek=999 conv=notrunc; mv chunk store/{chunk}"
    ))?;
    let outcome = workspace.exits_with(125, "calve clone file://$PWD/store/x -- sum 16")?;
    assert_mentions(&outcome.stderr, &["RAM could not be fetched", &chunk, "damaged"]);
    assert_eq!(outcome.stdout, "");
    workspace.sh("calve exec $TAG -- sum 15; calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_killed_page_server_ends_its_clones_and_the_next_one_goes_on() -> Result<()> {
    require!(Kvm, Root);
    let (workspace, restore) = streaming()?;
    workspace.sh("calve exec $TAG -- sum 15")?;
    page_server(&workspace)?.context("there is no page server")?.signal(Signal::KILL)?;
    assert_eq!(
        workspace.refusal("calve exec $TAG -- sum 16 >answer").and(workspace.sh("cat answer"))?,
        ""
    );
    assert_mentions(&await_stop(&workspace, &workspace.tag)?, &["the page server was killed"]);

    let first = "$(dd if=snap/memory bs=256K skip=64 count=1 status=none | sha256sum | cut -c-64)";
    workspace.sh(&format!("{restore}; rm store/calve-chunks/*/{first}"))?;
    assert_eq!(workspace.sh("calve clone file://$PWD/store/x -- sum 16")?, sum_after(&[]));
    Ok(())
}

#[test]
fn without_userfaultfd_the_ram_is_pulled_first() -> Result<()> {
    require!(Kvm, Root);
    let (workspace, sum) = workspace_with_snapshot()?;
    workspace.sh("calve push snap file://$PWD/store/x")?;
    let outcome = workspace.exits_with(
        0,
        "strace -o /dev/null -e inject=userfaultfd,ioctl:error=EPERM:when=1..2 \
            calve clone file://$PWD/store/x -- sum 16",
    )?;
    assert_mentions(&outcome.stderr, &["all of the guest's RAM first"]);
    assert_eq!(outcome.stdout.trim_end(), sum);
    workspace.await_no_process()?;
    workspace.sh("test -e home/snapshots/*/memory")?;
    Ok(())
}

#[test]
fn a_download_that_was_changed_before_its_end_is_repaired() -> Result<()> {
    require!(Kvm, Root);
    let (workspace, restore) = streaming()?;
    let clone = "calve clone file://$PWD/store/x";
    let damage = "printf wrong | dd of=memory.arriving bs=1M seek=20 conv=notrunc";
    // Under a page server, its clones stop.
    workspace.sh(&format!("calve exec $TAG -- sum 15; cd home/snapshots/*; {damage}"))?;
    assert_mentions(
        &workspace.refusal(&format!("{clone} -- sum 15"))?,
        &["something else changed"],
    );
    assert_mentions(&await_stop(&workspace, &workspace.tag)?, &["something else changed"]);

    let sum = workspace.sh("calve rm $TAG; calve clone snap -- sum 15")?;
    for change in [":", damage, "rm state", "truncate -s 0 memory.arriving"] {
        workspace.await_no_process()?;
        workspace.sh(&format!("cd home/snapshots/*; {change}"))?;
        assert_eq!(workspace.sh(&format!("{clone} -- sum 15"))?, sum, "{change}");
    }
    workspace
        .sh(&format!(
            "{restore}; calve pull file://$PWD/store/x; cmp -n 48M {{snap,home/snapshots/*}}/memory"
        ))
        .map(drop)
}

/// The cache is on a disk that takes about half of the snapshot, and fails the rest at writeback.
/// With extents, ext4 would fail to read such a block, and without them it reads zeros.
#[test]
fn a_guest_never_reads_a_write_that_the_caches_disk_lost() -> Result<()> {
    require!(Kvm, Root);
    with_own_mounts(|mounts| {
        let (workspace, _) = workspace_with_snapshot()?;
        mounts.tmpfs(&workspace.scratch.directory("thin")?, 10, MountFlags::empty())?;
        let (chunk, sum) = (last_chunk(&workspace)?, workspace.sh("calve clone snap -- sum 15")?);
        workspace.sh(&format!(
            "truncate -s 64M thin/disk; mkfs.ext2 -q -b 4096 -N 64 thin/disk; mkdir home/snapshots
            mount -t ext4 -o loop,errors=continue thin/disk home/snapshots
            calve push snap file://$PWD/store/x; rm store/{chunk}"
        ))?;
        // If the clone lives until its RAM has been written, that is dropped from the page cache.
        let output = workspace.sh("calve clone file://$PWD/store/x -d --name $TAG 2>&1 || :
            file=$(echo home/snapshots/*/memory.arriving)
            while [ $(du -k $file | cut -f1) -lt 16000 ] && calve exec $TAG -- ping &>/dev/null
            do sleep 0.1; done
            sync $file 2>/dev/null || :; dd if=$file iflag=nocache count=0 status=none
            calve exec $TAG -- sum 15 2>&1 || calve ps --json; calve rm --all >/dev/null");
        workspace.await_no_process()?;
        let mended = workspace
            .sh("mount -o remount,size=64M thin; calve clone file://$PWD/store/x -- sum 15");
        workspace.sh("umount --lazy home/snapshots")?;
        let output = output?;
        assert!(output.contains(&sum) || output.contains("cannot write to"), "{sum}: {output}");
        assert_eq!(mended?, sum);
        Ok(())
    })
}
