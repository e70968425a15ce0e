//! Snapshots and homes on a file system in RAM, whose pages count against a sandbox's cgroup.

use calve_tests::mounts::with_own_mounts;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use rustix::mount::MountFlags;

#[test]
fn a_clone_can_use_all_its_ram_and_leaves_its_snapshot_as_it_was() -> Result<()> {
    require!(Kvm, Root, Cgroups);
    with_own_mounts(|mounts| {
        let workspace = Workspace::with_probe()?;
        mounts.tmpfs(&workspace.scratch.directory("ram")?, 1024, MountFlags::empty())?;
        workspace.sh(
            "calve run -d --name a --kernel probe --mem 384M; calve exec a -- stamp 2 7 9
            calve snapshot a -o ram/base; calve exec a -- stamp 1 8 40
            calve snapshot a -o ram/diff --parent ram/base; calve rm a",
        )?;
        let (before, mut arena) = (workspace.sh("du -s ram")?, calve_probe::Arena::default());
        arena.stamp(300, 9);
        workspace.sh("calve clone ram/diff -d --name b; calve exec b -- stamp 300 9")?;
        assert_eq!(workspace.sh("calve exec b -- sum 300")?, format!("= {:x}", arena.sum(300)));
        assert_eq!(workspace.sh("du -s ram")?, before);
        workspace.sh("calve rm b --wait; umount ram").map(drop)
    })
}

#[test]
fn a_guest_can_write_more_than_its_ram_to_a_disk_in_a_home_there() -> Result<()> {
    require!(Kvm, Root, Cgroups);
    with_own_mounts(|mounts| {
        let workspace = Workspace::with_probe()?;
        mounts.tmpfs(&workspace.home, 1024, MountFlags::empty())?;
        let answers = workspace.sh(
            "mkdir root; calve run -d --name a --kernel probe --rootfs root --mem 32M >&2
            for job in write verify; do calve exec a -- block-$job 0 0xf000000 0x100000 4 7; done
            calve fork a -- block-verify 0 0xf000000 0x100000 4 7
            calve rm a --wait; umount home",
        )?;
        assert_eq!(answers.lines().filter(|line| *line == "= 0").count(), 3, "{answers}");
        Ok(())
    })
}
