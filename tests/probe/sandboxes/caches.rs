//! `calve df` and `calve prune`, and the same in the library.

use calve_sandbox::{CacheKind, Home};
use calve_tests::manual::follow;
use calve_tests::mounts::with_own_mounts;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use rustix::mount::MountFlags;

const WORKING_SET: &str = "home/working-sets/0123456789abcdef0123456789abcdef";

/// Each cache gets an entry that nothing uses.
fn fill(workspace: &Workspace) -> Result<()> {
    workspace.sh(&format!(
        "mkdir idle; calve run -d --name $TAG --kernel probe --rootfs idle --mem 32M
        calve snapshot $TAG -o snap; calve rm $TAG
        calve push snap file://$PWD/store/idle; calve pull file://$PWD/store/idle
        mkdir -p {WORKING_SET}; echo pages >{WORKING_SET}/set"
    ))?;
    workspace.await_no_process()
}

/// The `entries` and the `in_use` of a kind in `calve df`.
fn usage(workspace: &Workspace, kind: &str) -> Result<(u64, u64)> {
    let kinds: Vec<Value> = serde_json::from_str(&workspace.sh("calve df --json")?)?;
    let found = kinds.iter().find(|it| it["kind"] == kind).context("it is not listed")?;
    found["entries"].as_u64().zip(found["in_use"].as_u64()).context("they are not numbers")
}

#[test]
fn prune_removes_what_is_idle_and_calves_own() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    workspace.sh("calve df; calve prune; test ! -e home/images")?;
    fill(&workspace)?;
    workspace.sh("mkdir busy; calve run -d --name $TAG --kernel probe --rootfs busy --mem 32M
        calve snapshot $TAG -o other; calve push other file://$PWD/store/busy
        calve clone file://$PWD/store/busy --pull -d --name $TAG-2
        for cache in home/{images,images/entries,snapshots,working-sets}; do
            mkdir $cache/mine; echo precious >$cache/mine/it
        done")?;
    // The initramfs is the third.
    assert_eq!([usage(&workspace, "images")?.0, usage(&workspace, "snapshots")?.0], [3, 2]);
    let before = workspace.sh("calve df")?;
    workspace.sh("calve prune --dry-run; calve prune --older-than 1h")?;
    assert_eq!(workspace.sh("calve df")?, before);

    workspace.sh(&format!("touch -d '2 hours ago' {WORKING_SET}; calve prune --older-than 1h"))?;
    assert!(!workspace.scratch.path(WORKING_SET).exists());
    let home = Home::at(&workspace.home)?;
    let removed = home.prune(CacheKind::Snapshots, |_| true)?;
    assert!(removed.len() == 1 && removed[0].bytes > 0 && !removed[0].path.exists(), "{removed:?}");
    workspace.sh("calve prune images")?;
    assert_eq!([usage(&workspace, "images")?, usage(&workspace, "snapshots")?], [(1, 1); 2]);

    workspace.sh("calve fork $TAG -- ping; calve fork $TAG-2 -- ping; calve rm --all")?;
    workspace.await_no_process()?;
    let left = workspace
        .sh("calve prune >&2; cat $(find home/{images,snapshots,working-sets} ! -type d)")?;
    assert_eq!(left, ["precious"; 4].join("\n"));
    workspace.sh("calve run --kernel probe --rootfs idle --mem 32M -- ping
        calve clone file://$PWD/store/idle -- ping")?;
    Ok(())
}

#[test]
fn prune_works_on_a_full_disk() -> Result<()> {
    require!(Kvm, Root);
    with_own_mounts(|mounts| {
        let workspace = Workspace::with_probe()?;
        mounts.tmpfs(&workspace.home, 64, MountFlags::empty())?;
        fill(&workspace)?;
        workspace.sh("! cat /dev/zero >home/ballast; calve prune; echo space >home/again")?;
        for kind in CacheKind::ALL {
            assert_eq!(usage(&workspace, kind.name())?, (0, 0));
        }
        workspace.sh("umount home").map(drop)
    })
}

#[test]
fn the_guide_to_cleaning_up_is_right() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    fill(&workspace)?;
    workspace.sh("mv store/idle store/py:v1; cp store/py:v1 store/py:v2")?;
    let keys = [
        "guides/cleanup.md#this-hosts-caches",
        "guides/cleanup.md#this-hosts-caches:2",
        "guides/cleanup.md#a-store",
        "guides/cleanup.md#a-store:2",
    ];
    follow(&workspace, &keys).map(drop)
}
