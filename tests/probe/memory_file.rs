//! The memory file: what it stores, who may change it, and what clones share.

use std::os::unix::fs::{FileExt, MetadataExt, symlink};

use calve_probe::{ARENA_START, Arena};
use calve_tests::prelude::*;

const MIB: u64 = 1 << 20;

/// A 64 MiB guest with 8 MiB stamped, and a model of those.
fn warm(scratch: &Scratch) -> Result<(Vm, Arena)> {
    let (mut vm, mut arena) = (scratch.boot_probe(1, 64)?, Arena::default());
    vm.ask("stamp 8 7")?;
    arena.stamp(8, 7);
    Ok((vm, arena))
}

fn open_to_edit(snapshot: &Snapshot) -> Result<fs::File> {
    Ok(fs::File::options().write(true).open(&snapshot.memory)?)
}

#[test]
fn zeros_are_stored_only_among_dense_data_even_if_the_guest_wrote_them() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let (mut parent, _) = warm(&scratch)?;
    let first = scratch.save(&mut parent)?;
    let mut clone = scratch.restore(&first)?;
    for page in 0..400 {
        clone.ask(&format!("poke {} 0", ARENA_START + page * 4096))?;
    }
    let second = scratch.save(&mut clone)?;
    assert_eq!(scratch.restore(&second)?.ask(&format!("peek {ARENA_START}"))?, 0);
    for snapshot in [first, second] {
        let image = fs::read(&snapshot.memory)?;
        assert_eq!(image.len() as u64, 64 * MIB);
        let with_data = |chunk: &[u8]| chunk.chunks(4096).filter(|&it| it != [0; 4096]).count();
        let counts = image.chunks(2 << 20).map(with_data);
        let used: u64 = counts.map(|count| if count < 128 { count as u64 } else { 512 }).sum();
        let stored = snapshot.memory.metadata()?.blocks() / 8;
        // The file system's own extent blocks count too.
        assert!(stored <= used + 4, "{stored} pages are stored and not {used}");
    }
    Ok(())
}

#[test]
fn a_snapshot_faults_in_no_untouched_ram() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut vm = scratch.boot_probe(1, 2048)?;
    vm.ask("stamp 16 7")?;
    for role in ["parent", "clone"] {
        let vmm = Process::of(vm.pid());
        // Reading untouched RAM maps the zero page, which shows only in the page tables.
        let footprint = || anyhow::Ok((vmm.kib("VmRSS")?, vmm.kib("VmPTE")?));
        let before = footprint()?;
        let snapshot = scratch.save(&mut vm)?;
        let after = footprint()?;
        assert!(after.0 < before.0 + 8192, "the {role} grew from {before:?} to {after:?} KiB");
        assert!(after.1 < before.1 + 512, "the {role} grew from {before:?} to {after:?} KiB");
        vm = scratch.restore(&snapshot)?;
    }
    Ok(())
}

#[test]
fn a_clone_that_snapshots_onto_the_file_it_maps_changes_no_sibling() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let (mut parent, old) = warm(&scratch)?;
    let snapshot = scratch.save(&mut parent)?;
    let (mut writer, mut sibling) = (scratch.restore(&snapshot)?, scratch.restore(&snapshot)?);
    let mut new = old.clone();
    for (mib, value) in [(4, 8), (2, 9)] {
        writer.ask(&format!("stamp {mib} {value}"))?;
        new.stamp(mib, value);
        writer.snapshot(&snapshot)?;
    }
    assert_eq!(sibling.ask("sum 8")?, old.sum(8));
    assert_eq!(writer.ask("sum 8")?, new.sum(8));
    assert_eq!(scratch.restore(&snapshot)?.ask("sum 8")?, new.sum(8));
    Ok(())
}

#[test]
fn a_memory_file_that_was_copied_linked_or_edited_loads() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let (mut parent, arena) = warm(&scratch)?;
    let snapshot = scratch.save(&mut parent)?;
    scratch.file("copy without holes", fs::read(&snapshot.memory)?)?;
    fs::hard_link(&snapshot.memory, scratch.path("hard link"))?;
    symlink(&snapshot.memory, scratch.path("symbolic link"))?;
    for name in ["copy without holes", "hard link", "symbolic link"] {
        let moved = Snapshot { memory: scratch.path(name), ..snapshot.clone() };
        assert_eq!(scratch.restore(&moved)?.ask("sum 8")?, arena.sum(8), "{name}");
    }
    open_to_edit(&snapshot)?.write_all_at(&42_u64.to_le_bytes(), 60 * MIB)?;
    assert_eq!(scratch.restore(&snapshot)?.ask(&format!("peek {}", 60 * MIB))?, 42);
    Ok(())
}

#[test]
fn a_short_memory_file_is_refused_with_both_sizes() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let snapshot = scratch.save(&mut warm(&scratch)?.0)?;
    open_to_edit(&snapshot)?.set_len(64 * MIB - 1)?;
    let fault = scratch.vmm()?.refusal("PUT", "/snapshot/load", snapshot.load_body())?;
    assert_mentions(&fault, &["67108863", "67108864"]);
    Ok(())
}

#[test]
fn a_fifo_or_a_directory_in_place_of_a_file_is_refused_at_once() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let good = scratch.save(&mut scratch.boot_probe(1, 32)?)?;
    std::process::Command::new("mkfifo").arg(scratch.path("fifo")).exits_with(0)?;
    let mut vm = scratch.vmm()?;
    for odd in [scratch.path("fifo"), scratch.directory("directory")?] {
        let memory = Snapshot { memory: odd.clone(), ..good.clone() };
        for bad in [memory, Snapshot { state: odd, ..good.clone() }] {
            let fault = vm.refusal("PUT", "/snapshot/load", bad.load_body())?;
            assert_mentions(&fault, &["not a regular file"]);
        }
    }
    Ok(())
}

#[test]
fn a_file_truncated_under_a_running_clone_ends_it_with_that_cause() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    // The first cut takes only data, and the second the guest's code and page tables too.
    for len in [ARENA_START, 0] {
        let snapshot = scratch.save(&mut warm(&scratch)?.0)?;
        let mut clone = scratch.restore(&snapshot)?;
        clone.ask("ping")?;
        clone.pause()?;
        clone.probe().send("sum 8")?;
        open_to_edit(&snapshot)?.set_len(len)?;
        let again = scratch.snapshot_paths()?.create_body();
        assert_mentions(&clone.refusal("PUT", "/snapshot/create", again)?, &["too short"]);
        // The VMM may end before it replies.
        clone.connection()?.send("PATCH", "/vm", &json!({"state": "Resumed"}))?;
        assert!(!clone.wait(TIMEOUT)?.success());
        assert_mentions(&clone.stderr()?, &["memory file", "short"]);
    }
    Ok(())
}
