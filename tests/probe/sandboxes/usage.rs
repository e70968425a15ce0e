//! What a sandbox uses, the limits on that, and a host that runs out of disk space or memory.

use std::path::PathBuf;

use calve_tests::mounts::with_own_mounts;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use rustix::mount::MountFlags;

const START: &str = "mkdir -p root; calve run -d --kernel probe --rootfs root --mem 64M";
/// What the probe guest prints for a long transfer that succeeds.
const DONE: &str = "started\n= 0";
const MIB: u64 = 1 << 20;

fn stat(workspace: &Workspace, name: &str, key: &str) -> Result<u64> {
    let all: Value = serde_json::from_str(&workspace.sh(&format!("calve stats {name} --json"))?)?;
    all[0][key].as_u64().with_context(|| format!("{all} has no {key}"))
}

/// The first of these files that one of the cgroups of the sandbox `$TAG` has.
fn cgroup_file(workspace: &Workspace, names: [&str; 2]) -> Result<PathBuf> {
    let memberships = Process::of(workspace.pid(&workspace.tag, "pid")?).read("cgroup")?;
    let own = memberships.lines().filter(|row| row.contains(&workspace.tag));
    own.filter_map(|row| row.split_once(':')?.1.split_once(':'))
        .flat_map(|(controllers, path)| {
            names.map(|it| format!("/sys/fs/cgroup/{controllers}{path}/{it}"))
        })
        .map(PathBuf::from)
        .find(|file| file.exists())
        .context("it has no such cgroup")
}

#[test]
fn stats_follow_what_the_guest_does() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    workspace.sh(&format!("{START} --name a --disk-size 1G"))?;
    let capacity = workspace.sh("calve exec a -- block-capacity")?;
    assert!((1024..1024 + 384).contains(&(u64::from_str_radix(&capacity[2..], 16)? / MIB)));
    let before = stat(&workspace, "a", "memory_bytes")?;
    workspace
        .sh("calve exec a -- stamp 32 1; calve exec a -- block-write 0 0x800000 0x100000 1 7
        calve exec a -- block-read 0 0x300000 0x100000 1")?;
    assert!(stat(&workspace, "a", "memory_bytes")? >= before + 28 * MIB);
    assert_eq!(stat(&workspace, "a", "disk_written_bytes")?, 8 * MIB);
    assert_eq!(stat(&workspace, "a", "disk_read_bytes")?, 3 * MIB);
    assert_eq!(stat(&workspace, "a", "disk_bytes")? / MIB, 8);
    workspace.sh("calve exec a -- block-discard 0 0x600000")?;
    assert_eq!(stat(&workspace, "a", "disk_bytes")? / MIB, 2);

    workspace.sh("calve exec a -- churn 1")?;
    eventually("it has used the CPU", || {
        let all = workspace.sh("calve stats --json --interval 100ms")?;
        let all: Value = serde_json::from_str(&all)?;
        Ok(all[0]["cpu_percent"].as_f64() > Some(0.0) && all[0]["cpu_seconds"].as_f64() > Some(0.0))
    })?;
    assert_mentions(&workspace.sh("calve stats --interval 1ms")?, &["WRITTEN", "8.0M"]);
    Ok(())
}

#[test]
fn a_cpu_limit_reaches_the_cgroup_and_can_be_changed_and_lifted() -> Result<()> {
    require!(Kvm, Root, Cgroups);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG --cpu-limit 0.25")?;
    let file = cgroup_file(&workspace, ["cpu.max", "cpu.cfs_quota_us"])?;
    for (flag, quota) in
        [("-l a", "25000"), ("--cpu-limit 1.5", "150000"), ("--cpu-limit none", "200000")]
    {
        workspace.sh(&format!("calve update $TAG {flag}"))?;
        assert_eq!(fs::read_to_string(&file)?.split_whitespace().next(), Some(quota));
    }
    Ok(())
}

/// At either rate the read would take more than an hour.
#[test]
fn a_disks_rates_hold_a_guest_back_until_they_are_lifted_and_stay_out_of_its_snapshots()
-> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let read = "block-read 0 0x2000000 0x2000 16";
    workspace.sh(&format!("{START} --name a --disk-rate 1K; calve snapshot a -o snap"))?;
    assert_eq!(workspace.sh(&format!("calve clone snap -- {read}"))?, DONE);
    workspace
        .exits_with(124, &format!("calve fork a --timeout 500ms --kill-after 1ms -- {read}"))?;
    let output = workspace.sh(&format!(
        "calve update a --disk-rate none --disk-iops 1
        calve exec a -- {read} >answer &
        sleep 1; test ! -s answer
        calve update a --disk-iops none; wait; cat answer"
    ))?;
    assert_eq!(output, DONE);
    Ok(())
}

/// The tap is in the sandbox's own namespace, and leads nowhere.
#[test]
fn a_networks_traffic_is_counted_and_held_back() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    workspace.sh("calve run -d --name a --kernel probe --mem 32M --net tap --net-rate 1K
        calve exec a -- net-send 5000 1000 7 &>answer &")?;
    eventually("it has begun", || Ok(stat(&workspace, "a", "net_sent_bytes")? > 0))?;
    workspace.sh("sleep 1")?;
    assert!(stat(&workspace, "a", "net_sent_bytes")? < 1_000_000);
    workspace.sh("calve update a --net-rate none")?;
    eventually("all is sent", || Ok(stat(&workspace, "a", "net_sent_bytes")? == 5_000_000))
}

#[test]
fn a_full_host_disk_pauses_only_the_guest_that_needs_space_and_loses_nothing() -> Result<()> {
    require!(Kvm, Root);
    with_own_mounts(|mounts| {
        let workspace = Workspace::with_probe()?;
        mounts.tmpfs(&workspace.home, 64, MountFlags::empty())?;
        workspace.sh(&format!("{START} --name a; {START} --name b; {START} --name c"))?;
        let fill = "head -c 4M /dev/zero >home/little; cat /dev/zero >home/filler || :";
        let write = "block-write 0 0x1000000 0x10000 16 7 1";
        let await_pause = |name: &str| {
            eventually("it is paused", || Ok(workspace.info(name)?["cause"] == "host_disk_full"))
        };
        workspace.sh(&format!(
            "{fill}; for name in a c; do calve exec $name -- {write} >$name.answer 2>&1 & done"
        ))?;
        await_pause("a").and(await_pause("c"))?;
        assert_mentions(&workspace.sh("calve ps")?, &["paused: the host's disk is full"]);
        assert_eq!(
            workspace.sh("calve ps -q --state running; calve exec b -- block-flush")?,
            "b\n= 0"
        );
        assert_mentions(
            &workspace.refusal("calve snapshot a -o snap")?,
            &["waiting for the host's disk"],
        );

        // With too little space, it gets further and is paused again.
        workspace.sh("calve rm c --wait; rm home/little")?;
        eventually("it has written more", || Ok(stat(&workspace, "a", "disk_bytes")? > 3 * MIB))?;
        await_pause("a")?;
        workspace.sh("test ! -s a.answer; rm home/filler")?;
        eventually("it has finished", || Ok(workspace.sh("cat a.answer")? == DONE))?;
        eventually("it runs", || Ok(workspace.info("a")?["state"] == "running"))?;
        let verify = write.replace("write", "verify");
        assert_eq!(workspace.sh(&format!("calve exec a -- {verify}"))?, DONE);
        workspace.sh("calve snapshot a -o snap; calve rm --all --wait")?;
        assert_eq!(workspace.sh(&format!("calve clone snap -- {verify}"))?, DONE);
        Ok(())
    })
}

#[test]
fn a_kill_for_lack_of_memory_on_the_host_is_told_from_any_other() -> Result<()> {
    require!(Kvm, Root, Cgroups);
    let workspace = Workspace::with_probe()?;
    workspace.sh(
        "for name in $TAG other; do calve run -d --name $name --kernel probe --mem 256M; done",
    )?;
    fs::write(cgroup_file(&workspace, ["memory.max", "memory.limit_in_bytes"])?, "48M")?;
    // Under cgroup v1 it could otherwise swap.
    if let Ok(file) = cgroup_file(&workspace, ["memory.memsw.limit_in_bytes"; 2]) {
        fs::write(file, "48M")?;
    }
    let error = workspace.refusal("calve exec $TAG -- stamp 200 1")?;
    assert_mentions(&error, &["lack of memory on the host"]);
    assert_eq!(workspace.info(&workspace.tag)?["cause"], "host_out_of_memory");
    workspace
        .refusal(&format!("kill -KILL {}; calve wait other", workspace.pid("other", "pid")?))?;
    assert_eq!(workspace.info("other")?["cause"], "vmm_killed");
    Ok(())
}
