//! Firecracker's diff snapshots, live snapshots under load, and working sets.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use calve_machine::{Attachments, BootConfig, DeviceConfig, DriveConfig, Host, Machine};
use calve_probe::{ARENA_START, Probe};
use calve_tests::disks::{drive, import, merged, pattern};
use calve_tests::prelude::*;
use rustix::fs::{SeekFrom, seek};

const MIB: u64 = 1 << 20;
const ABOVE_THE_HOLE: u64 = (4 << 30) + 0x5000;

fn save_diff(vm: &mut Vm, snapshot: &Snapshot) -> Result<()> {
    vm.put("/snapshot/create", merged(snapshot.create_body(), json!({"snapshot_type": "Diff"})))
}

fn stored(path: &Path) -> Result<u64> {
    Ok(path.metadata()?.blocks() * 512)
}

/// Compares all that either file stores.
fn assert_same_bytes(one: &Path, other: &Path) -> Result<()> {
    let files = [File::open(one)?, File::open(other)?];
    assert_eq!(files[0].metadata()?.len(), files[1].metadata()?.len());
    for file in &files {
        let mut position = 0;
        while let Ok(data) = seek(file, SeekFrom::Data(position)) {
            let mut pages = [[0; 4096]; 2];
            files
                .iter()
                .zip(&mut pages)
                .try_for_each(|(file, page)| file.read_exact_at(page, data))?;
            assert!(pages[0] == pages[1], "the files differ at {data:#x}");
            position = data + 4096;
        }
    }
    Ok(())
}

#[test]
fn base_plus_diffs_equals_a_full_snapshot_with_device_writes_and_two_memory_slots() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let (mut vm, image) = (scratch.vmm()?, scratch.file("image", pattern(1, 4 << 20))?);
    vm.put("/drives/d", drive("d", &image, json!({})))?;
    vm.attach_entropy()?;
    vm.attach_balloon()?;
    vm.put(
        "/machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 3200, "track_dirty_pages": true}),
    )?;
    vm.put("/boot-source", json!({"kernel_image_path": scratch.probe_kernel()?}))?;
    vm.start()?;
    vm.answer()?;
    vm.ask("stamp 16 1")?;
    let (merged, full) = (scratch.save(&mut vm)?, scratch.snapshot_paths()?);
    for round in 0..3 {
        vm.resume()?;
        // Only the devices write these buffers, and only the host empties these pages.
        assert_eq!(vm.ask(&format!("block-read {} {MIB} 65536 8", round * MIB))?, 0);
        vm.ask("entropy 4096")?;
        vm.ask("balloon-inflate 1")?;
        vm.ask(&format!("poke {} {}", ABOVE_THE_HOLE + round * MIB, round + 1))?;
        vm.pause()?;
        let before = merged.memory.metadata()?.ino();
        let mapped = (round == 1).then(|| File::open(&merged.memory)).transpose()?;
        save_diff(&mut vm, &merged)?;
        assert!(mapped.is_none() || merged.memory.metadata()?.ino() != before, "it was changed");
        vm.save(&full)?;
        assert_same_bytes(&merged.memory, &full.memory)?;
    }
    assert_eq!(scratch.restore(&merged)?.ask(&format!("peek {}", ABOVE_THE_HOLE + 2 * MIB))?, 3);
    Ok(())
}

#[test]
fn a_small_diff_writes_little_to_a_large_memory_file() -> Result<()> {
    require!(Kvm);
    let (scratch, directory) = (Scratch::new()?, tempfile::tempdir_in("/dev/shm")?);
    let mut parent = scratch.boot_probe(1, 64)?;
    parent.ask("stamp 32 1")?;
    let (base, merged) = (scratch.save(&mut parent)?, Snapshot::in_directory(directory.path()));
    fs::copy(&base.memory, &merged.memory)?;
    let mut clone = scratch.restore_with(&base, "track_dirty_pages", true)?;
    clone.ask(&format!("poke {ARENA_START} 7"))?;
    let sum = clone.ask("sum 32")?;
    clone.pause()?;
    save_diff(&mut clone, &merged)?;
    let counters = fs::read_to_string(format!("/proc/{}/io", clone.pid()))?;
    let written = counters.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap();
    assert!(written.parse::<u64>()? < MIB, "{counters}");
    assert_eq!(scratch.restore(&merged)?.ask("sum 32")?, sum);
    Ok(())
}

#[test]
fn a_clones_diff_is_sparse_and_stores_a_page_that_became_zeros() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut parent = scratch.boot_probe(1, 64)?;
    parent.ask("stamp 32 1")?;
    let base = scratch.save(&mut parent)?;
    for is_tracked in [false, true] {
        let (mut clone, diff) = (
            scratch.restore_with(&base, "track_dirty_pages", is_tracked)?,
            scratch.snapshot_paths()?,
        );
        assert_eq!(clone.get("/machine-config")?["track_dirty_pages"], is_tracked);
        clone.ask("sum 32")?;
        clone.ask(&format!("poke {ARENA_START} 0"))?;
        clone.pause()?;
        save_diff(&mut clone, &diff)?;
        assert_eq!(diff.memory.metadata()?.len(), 64 * MIB);
        assert!(stored(&diff.memory)? < MIB);
        assert_eq!(seek(File::open(&diff.memory)?, SeekFrom::Data(ARENA_START))?, ARENA_START);
    }
    Ok(())
}

#[test]
fn a_diff_is_merged_into_a_copy_of_a_directorys_memory_file() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let config = BootConfig::from_kernel(File::open(scratch.probe_kernel()?)?).memory_mib(32);
    Machine::boot(&Host::open()?, &config, Attachments::new())?.snapshot(scratch.path("base"))?;
    let (base, merged) = (Snapshot::in_directory(scratch.path("base")), scratch.snapshot_paths()?);
    fs::copy(&base.memory, &merged.memory)?;
    let mut clone = scratch.restore_with(&base, "resume_vm", false)?;
    save_diff(&mut clone, &merged)?;
    let full = scratch.snapshot_paths()?;
    clone.save(&full)?;
    assert_same_bytes(&merged.memory, &full.memory)
}

#[test]
fn a_live_snapshot_under_memory_and_disk_writes_is_consistent() -> Result<()> {
    require!(Kvm);
    let (scratch, host) = (Scratch::new()?, Host::open()?);
    let attachments_and_probe = || {
        let ((guest_input, input), (output, guest_output)) = (io::pipe()?, io::pipe()?);
        let console = Attachments::new().console_input(guest_input).console_output(guest_output);
        anyhow::Ok((
            console.disk_overlay("d", tempfile::tempfile()?, "below"),
            Probe::new(output, input),
        ))
    };
    let base = import(&scratch.file("image", vec![0; 64 << 20])?)?;
    let mut drive = DriveConfig::new("d");
    drive.copy_on_write = true;
    let config = BootConfig::from_kernel(File::open(scratch.probe_kernel()?)?)
        .device(DeviceConfig::Drive(drive));
    let (attachments, mut guest) = attachments_and_probe()?;
    let mut parent =
        Machine::boot(&host, &config, attachments.disk("d", File::open(&base)?, &base))?;
    parent.resume()?;
    guest.answer()?;
    guest.ask("churn 48")?;

    let transfer = |verb, seed| format!("block-{verb} 0 {} 4096 32 {seed} 1", 64 * MIB);
    for seed in 1..=3 {
        // The first is taken while the disk is written, and the second while it writes to RAM.
        for (verb, directory) in [("write", "whole"), ("verify", "diff")] {
            guest.send(&transfer(verb, seed))?;
            guest.await_line("started")?;
            match directory {
                "whole" => parent.snapshot(scratch.path(directory)),
                _ => parent.snapshot_diff(scratch.path(directory), scratch.path("whole")),
            }?;
            assert!(parent.is_running());
            assert_eq!(guest.answer()?, 0);

            let (attachments, mut child) = attachments_and_probe()?;
            let mut clone = Machine::restore(
                &host,
                calve_machine::Snapshot::open(scratch.path(directory))?,
                attachments,
            )?;
            clone.resume()?;
            // The transfer may or may not have ended before the instant, so look for a marker.
            child.send("count 1")?;
            while let answer @ (0 | 2..) = child.answer()? {
                assert_eq!(answer, 0, "the transfer failed in the clone");
            }
            assert_eq!(child.ask("churn-check")?, 0);
            assert_eq!(child.ask(&transfer("verify", seed))?, 0);
        }
        fs::remove_dir_all(scratch.path("diff"))?;
    }
    Ok(())
}

#[test]
fn a_working_set_is_prefetched_and_the_rest_stays_shared() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut parent = scratch.boot_probe(1, 64)?;
    parent.ask("stamp 32 1")?;
    let (snapshot, other) = (scratch.save(&mut parent)?, scratch.save(&mut parent)?);
    let record = |snapshot: &Snapshot| json!({"snapshot_path": snapshot.state});
    assert_mentions(
        &parent.refusal("PUT", "/snapshot/working-set", record(&snapshot))?,
        &["only a clone"],
    );

    let mut trial = scratch.restore(&snapshot)?;
    let expected = trial.ask("sum 32")?;
    trial.ask("stamp 8 2")?;
    assert_mentions(
        &trial.refusal("PUT", "/snapshot/working-set", record(&other))?,
        &["not the snapshot"],
    );
    fs::set_permissions(&snapshot.state, PermissionsExt::from_mode(0o600))?;
    trial.put("/snapshot/working-set", record(&snapshot))?;
    assert_eq!(fs::metadata(&snapshot.state)?.permissions().mode() & 0o777, 0o600);

    let mut clone = scratch.restore_with(&snapshot, "resume_vm", false)?;
    let private_kib = clone.memory_kib("Anonymous")?;
    assert!((8 << 10..12 << 10).contains(&private_kib), "{private_kib} KiB");
    clone.resume()?;
    assert_eq!(clone.ask("sum 32")?, expected);
    Ok(())
}

#[test]
fn a_trace_names_the_phases_of_a_restore() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let snapshot = scratch.save(&mut scratch.boot_probe(1, 32)?)?;
    let mut traced = calve();
    traced.arg("--trace");
    let mut clone = scratch.vmm_from(traced)?;
    clone.load(&snapshot)?;
    clone.ask("ping")?;
    assert_mentions(&clone.stderr()?, &["µs  state read", "vCPUs ready", "vCPU enters the guest"]);
    Ok(())
}
