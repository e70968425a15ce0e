//! Clones whose root disk has not all arrived, because the store lacks a chunk of the base and one
//! of the layer.

use std::os::unix::fs::FileExt;
use std::path::Path;

use calve_tests::disks::pattern;
use calve_tests::mounts::with_own_mounts;
use calve_tests::needs::releases;
use rustix::process::Signal;

use super::*;

/// The parts of the disk, as their MiBs and the seed of their pattern.
type Part = (std::ops::Range<u64>, u64);
const WITHHELD_BASE: Part = (2..8, 3);
const LAYER: Part = (8..10, 5);
const WITHHELD_LAYER: Part = (10..12, 5);
const BASE: Part = (12..16, 3);
const ALL: [Part; 4] = [WITHHELD_BASE, LAYER, WITHHELD_LAYER, BASE];

const URL: &str = "file://$PWD/store/x";
const RESTORE: &str = "for chunk in held/*; do hash=${chunk#*/}
    mv $chunk store/calve-chunks/${hash::2}; done";

/// A workspace with `store/x`, whose withheld chunks are in `held`.
fn pushed() -> Result<Workspace> {
    pushed_by(&binary("calve"))
}

fn pushed_by(calve: &Path) -> Result<Workspace> {
    let workspace = Workspace::with_probe()?;
    workspace.sh("mkfs.ext2 -q root 1M")?;
    let root = fs::File::options().write(true).open(workspace.scratch.path("root"))?;
    root.write_all_at(&pattern(3, 16 << 20)[1 << 20..], 1 << 20)?;
    workspace.sh(&format!(
        "calve() {{ {calve:?} \"$@\"; }}
        calve run -d --name $TAG --kernel probe --rootfs root --mem 32M
        calve exec $TAG -- block-write 0x800000 0x400000 0x100000 1 5
        calve snapshot $TAG -o snap; calve rm $TAG; calve push snap {URL}; mkdir held
        withhold() {{
            hash=$(dd if=snap/$1 bs=256K skip=$2 count=1 status=none | sha256sum | cut -c-64)
            mv store/calve-chunks/*/$hash held
        }}
        withhold disk-root.base.qcow2 20; withhold disk-root.qcow2 14"
    ))?;
    Ok(workspace)
}

/// The same, with `$TAG` running as a clone.
fn streaming() -> Result<Workspace> {
    let workspace = pushed()?;
    workspace.sh(&format!("CALVE_STORE_PATIENCE=500ms calve clone {URL} -d --name $TAG"))?;
    Ok(workspace)
}

/// The probe's command that compares a part with its pattern, with many scattered reads at once.
fn verify((mibs, seed): Part) -> String {
    format!(
        "block-verify {} {} 0x8000 16 {seed} 1",
        mibs.start << 20,
        (mibs.end - mibs.start) << 20
    )
}

fn assert_reads(workspace: &Workspace, command: &str, parts: &[Part]) -> Result<()> {
    for part in parts {
        let output = workspace.sh(&format!("{command} -- {}", verify(part.clone())))?;
        assert!(output.ends_with("= 0"), "{command}, {part:?}: {output}");
    }
    Ok(())
}

#[test]
fn a_clone_runs_before_its_disk_is_there_and_then_needs_no_server() -> Result<()> {
    require!(Kvm);
    let workspace = streaming()?;
    assert_reads(&workspace, "calve exec $TAG", &[BASE, LAYER])?;
    workspace.sh(RESTORE)?;
    assert_reads(&workspace, "calve exec $TAG", &[WITHHELD_BASE, WITHHELD_LAYER])?;
    eventually("the page server has ended", || Ok(page_server(&workspace)?.is_none()))?;
    workspace
        .sh("rm -r store; cd snap; for it in disk-*; do cmp $it ../home/snapshots/*/$it; done")?;
    assert_reads(&workspace, "calve exec $TAG", &ALL)
}

#[test]
fn a_disk_that_an_earlier_release_pushed_streams() -> Result<()> {
    require!(Kvm, Releases);
    for release in releases() {
        let workspace = pushed_by(&release.directory.join("calve"))?;
        assert_reads(&workspace, &format!("calve clone {URL}"), &[BASE, LAYER])?;
        workspace.sh(RESTORE)?;
        assert_reads(&workspace, &format!("calve clone {URL}"), &ALL)?;
    }
    Ok(())
}

#[test]
fn a_guest_that_needs_an_unavailable_block_ends_and_others_continue() -> Result<()> {
    require!(Kvm);
    let workspace = streaming()?;
    // A write to part of a block copies the rest of it from below.
    let partial_write = "block-write 0x200000 0x600000 512 1 9".into();
    for command in [verify(WITHHELD_BASE), verify(WITHHELD_LAYER), partial_write] {
        let outcome = workspace.exits_with(125, &format!("calve clone {URL} -- {command}"))?;
        assert_mentions(&outcome.stderr, &["disk could not be fetched", "is missing"]);
        assert_eq!(outcome.stdout, "");
    }
    assert_reads(&workspace, "calve exec $TAG", &[BASE, LAYER])?;
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_snapshot_diff_or_fork_of_a_streaming_clone_has_all_its_disk_or_fails() -> Result<()> {
    require!(Kvm);
    let workspace = streaming()?;
    let (full, diff) = ("calve snapshot $TAG -o full", "calve snapshot $TAG -o diff --parent snap");
    for command in [full, diff, "calve fork $TAG -- ping"] {
        assert_mentions(&workspace.refusal(command)?, &["RAM and disks", "is missing"]);
    }
    workspace.sh(&format!("test ! -e full; {RESTORE}; {full}; {diff}; rm -r store"))?;
    for command in ["calve clone full", "calve clone diff", "calve fork $TAG"] {
        assert_reads(&workspace, command, &ALL)?;
    }
    Ok(())
}

#[test]
fn a_killed_page_server_or_a_lost_file_never_shows_a_guest_a_hole() -> Result<()> {
    require!(Kvm);
    let workspace = streaming()?;
    assert_reads(&workspace, "calve exec $TAG", &[BASE, LAYER])?;
    page_server(&workspace)?.context("there is no page server")?.signal(Signal::KILL)?;
    workspace.refusal(&format!("calve exec $TAG -- {} >answer", verify(WITHHELD_BASE)))?;
    assert_eq!(workspace.sh("cat answer")?, "");
    assert_mentions(&await_stop(&workspace, &workspace.tag)?, &["the page server was killed"]);
    workspace.sh("calve rm $TAG")?;

    for loss in [
        "fallocate --punch-hole -l 32M disk-root.base.qcow2",
        "truncate -s 1M disk-root.qcow2",
        "rm disk-root.base.qcow2",
    ] {
        workspace.await_no_process()?;
        workspace.sh(&format!("cd home/snapshots/*; {loss}"))?;
        assert_reads(&workspace, &format!("calve clone {URL}"), &[BASE, LAYER]).context(loss)?;
    }
    Ok(())
}

#[test]
fn without_userfaultfd_the_disk_still_streams() -> Result<()> {
    require!(Kvm, Root);
    with_own_mounts(|_| {
        let workspace = pushed()?;
        workspace.sh("test ! -e /dev/userfaultfd || mount --bind /dev/null /dev/userfaultfd")?;
        let clone = format!(
            "strace -f -o /dev/null -e trace=userfaultfd -e inject=userfaultfd:error=EPERM \
                calve clone {URL} 2>warning"
        );
        assert_reads(&workspace, &clone, &[BASE, LAYER])?;
        assert_mentions(&workspace.sh("cat warning")?, &["all of the guest's RAM first"]);
        Ok(())
    })
}
