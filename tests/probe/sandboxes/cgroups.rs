//! A sandbox's limits.

use std::path::PathBuf;

use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

#[test]
fn cgroups_limit_a_clones_memory_swap_cpu_and_threads() -> Result<()> {
    require!(Kvm, Root, Cgroups);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG")?;
    let memberships = Process::of(workspace.pid(&workspace.tag, "pid")?).read("cgroup")?;
    let own = memberships.lines().filter(|row| row.contains(&workspace.tag));
    let directories: Vec<PathBuf> = own
        .filter_map(|row| row.split_once(':')?.1.split_once(':'))
        .map(|(controllers, path)| format!("/sys/fs/cgroup/{controllers}{path}").into())
        .collect();
    let limit = |names: &[&str]| {
        let mut files =
            directories.iter().flat_map(|directory| names.iter().map(|name| directory.join(name)));
        let text = files.find_map(|file| fs::read_to_string(file).ok())?;
        text.split_whitespace().next()?.parse::<u64>().ok()
    };
    assert_eq!(limit(&["memory.max", "memory.limit_in_bytes"]), Some((32 + 2 + 128) << 20));
    let (swap, with_ram) = (limit(&["memory.swap.max"]), limit(&["memory.memsw.limit_in_bytes"]));
    assert!(swap == Some(0) || with_ram == Some((32 + 2 + 128) << 20), "{swap:?} {with_ram:?}");
    assert_eq!(limit(&["cpu.max", "cpu.cfs_quota_us"]), Some(200_000));
    assert_eq!(limit(&["pids.max"]), Some(33));
    workspace.sh("calve rm $TAG --wait")?;
    assert!(!directories.iter().any(|directory| directory.exists()), "{directories:?}");
    Ok(())
}
