//! calve learns each job's working set from the clones that run, and only that job pays for it.

use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

/// Runs one clone, and waits until calve has learned from it.
fn run(workspace: &Workspace, arguments: &str) -> Result<String> {
    workspace.sh(&format!("calve clone snap {arguments}; calve rm --wait"))
}

/// The private memory of a clone of that job that has done nothing yet.
fn prefetched_mib(workspace: &Workspace, job: &str) -> Result<u64> {
    workspace.sh(&format!("calve clone snap -d --name $TAG --job {job}"))?;
    let kib = Process::of(workspace.pid(&workspace.tag, "pid")?).kib("RssAnon")?;
    workspace.sh("calve rm $TAG --wait").map(|_| kib >> 10)
}

#[test]
fn the_third_clone_of_a_job_prefetches_its_pages_and_other_jobs_do_not() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let files = "find snap -type f -exec sha256sum {} + | sort";
    let before = workspace.sh(files)?;
    run(&workspace, "--job big -- stamp 12 2")?;
    run(&workspace, "--job big -- stamp 12 3")?;
    assert!((12..16).contains(&prefetched_mib(&workspace, "big")?));
    assert_eq!(prefetched_mib(&workspace, "tiny")? / 3, 0);
    assert_eq!(run(&workspace, "--job big -- sum 4")?, super::stamped_sum());
    assert_eq!(workspace.sh(files)?, before);
    Ok(())
}

#[test]
fn one_greedy_clone_does_not_make_its_siblings_large() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    for command in ["stamp 16 2", "stamp 4 2", "stamp 4 2", "stamp 16 2", "stamp 16 2"] {
        run(&workspace, &format!("--job mixed -- {command}"))?;
    }
    assert!((4..8).contains(&prefetched_mib(&workspace, "mixed")?));
    Ok(())
}

#[test]
fn a_recorded_working_set_is_copied_only_for_its_own_job() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve record snap --job big -- stamp 12 2")?;
    workspace.await_no_process()?;
    assert!((12..16).contains(&prefetched_mib(&workspace, "big")?));
    assert_eq!(prefetched_mib(&workspace, "tiny")? / 3, 0);
    Ok(())
}

#[test]
fn each_command_and_input_is_a_job_and_a_bad_cache_costs_only_speed() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    for arguments in ["-n 3 --input {i} -- sum 4", "--input 0 -- sum 4", "-- sum 4", "-- sum 2"] {
        run(&workspace, arguments)?;
    }
    let jobs = workspace.sh("ls home/working-sets/* | cut -d. -f1 | sort -u | grep -vc start")?;
    assert_eq!(jobs, "4");

    workspace.sh("for file in home/working-sets/*/*; do echo spoilt >$file; done")?;
    assert_eq!(run(&workspace, "--input {i} -- sum 4")?, super::stamped_sum());
    workspace.sh("rm -r home/working-sets; touch home/working-sets")?;
    assert_eq!(run(&workspace, "-- sum 4")?, super::stamped_sum());
    Ok(())
}

#[test]
fn expired_clones_and_those_of_a_copy_with_the_same_id_have_no_vote() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("cp -r snap copy
        calve clone copy -n 3 --job big -- stamp 16 2
        calve clone snap -n 3 --job big --ttl 1s -d")?;
    workspace.await_no_process()?;
    for _ in 0..2 {
        run(&workspace, "--job big -- stamp 6 2")?;
    }
    assert!((6..10).contains(&prefetched_mib(&workspace, "big")?));
    Ok(())
}
