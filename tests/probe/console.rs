//! The serial console with fast, slow and absent peers.

use std::io::Write;
use std::time::Duration;

use calve_probe::{Probe, checksum};
use calve_tests::prelude::*;
use calve_tests::state_file::backdate;

#[test]
fn output_goes_on_with_no_gap_in_a_clone_of_a_guest_whose_reader_had_stalled() -> Result<()> {
    require!(Kvm);
    // More than a pipe holds, so a part is still in the parent.
    const LINES: u32 = 14_000;
    let scratch = Scratch::new()?;
    let mut vm = scratch.boot_probe(1, 32)?;
    vm.probe().send(&format!("count {LINES}"))?;
    let mut text = vm.probe().read_line()? + "\n";
    for waits_for_stall in [false, true] {
        if waits_for_stall {
            Process::of(vm.pid()).await_idle()?;
        }
        let snapshot = scratch.save(&mut vm)?;
        text += str::from_utf8(&vm.probe().drain()?)?;
        vm = scratch.restore(&snapshot)?;
    }
    let expected: String = (0..LINES).map(|line| format!("{line}\n")).collect();
    let expected = format!("{expected}= {LINES:x}\n");
    while text.len() < expected.len() {
        text += &(vm.probe().read_line()? + "\n");
    }
    assert_eq!(text.lines().zip(expected.lines()).find(|(got, wanted)| got != wanted), None);
    assert_eq!(vm.ask("ping")?, 2);
    Ok(())
}

#[test]
fn input_that_the_guest_had_not_read_reaches_the_clone() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut parent = scratch.boot_probe(1, 32)?;
    parent.probe().send("sleep 400000")?;
    parent.probe().await_line("sleeping")?;
    parent.probe().send("ping")?;
    Process::of(parent.pid()).await_idle()?;
    let snapshot = scratch.save(&mut parent)?;
    // Skipping the rest of the sleep lets the clone get to its input.
    backdate(&snapshot.state, Duration::from_secs(400))?;
    let mut clone = scratch.restore_with(&snapshot, "clock_realtime", true)?;
    clone.answer()?;
    assert_eq!(clone.answer()?, 2);
    Ok(())
}

#[test]
fn a_flood_of_input_arrives_whole_and_its_end_leaves_the_vmm_idle() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut vm = scratch.boot_probe(1, 32)?;
    let mut flood = vec![0; 100_000];
    fastrand::Rng::with_seed(3).fill(&mut flood);
    let (output, mut input) = vm.take_console().into_inner();
    writeln!(input, "swallow {}", flood.len())?;
    input.write_all(&flood)?;
    drop(input);
    let mut console = Probe::new(output, std::io::sink());
    assert_eq!(console.answer()?, checksum(&flood));
    Process::of(vm.pid()).await_idle()?;
    assert_eq!(vm.get("/")?["state"], "Running");
    Ok(())
}

#[test]
fn input_stays_with_the_sender_while_the_guest_does_not_read() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut vm = scratch.boot_probe(1, 32)?;
    vm.probe().send("sleep 400000")?;
    vm.probe().await_line("sleeping")?;
    let (_output, mut input) = vm.take_console().into_inner();
    input.write_all(&[b'x'; 4096])?;
    Process::of(vm.pid()).await_idle()?;
    let waiting = rustix::io::ioctl_fionread(&input)?;
    assert!(waiting >= 4096 - 64, "the VMM took more than a FIFO holds, leaving {waiting}");
    Ok(())
}

#[test]
fn a_guest_runs_on_while_nobody_reads_its_console_and_a_late_reader_misses_nothing() -> Result<()> {
    require!(Kvm);
    // More than a pipe holds.
    const LINES: u32 = 14_000;
    let scratch = Scratch::new()?;
    let mut unread = scratch.boot_probe(1, 32)?;
    unread.probe().send(&format!("count {LINES}\npoweroff"))?;
    let mut late = scratch.boot_probe(1, 32)?;
    late.probe().send(&format!("count {LINES}"))?;
    assert_eq!(unread.wait(TIMEOUT)?.code(), Some(0));
    Process::of(late.pid()).await_idle()?;
    for line in 0..LINES {
        assert_eq!(late.probe().read_line()?, line.to_string());
    }
    assert_eq!(late.answer()?, u64::from(LINES));
    Process::of(late.pid()).await_idle()
}

#[test]
fn a_guest_outlives_the_reader_of_its_console() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let mut vm = scratch.boot_probe(1, 32)?;
    let (output, mut input) = vm.take_console().into_inner();
    drop(output);
    input.write_all(b"count 100\npoweroff\n")?;
    assert_eq!(vm.wait(TIMEOUT)?.code(), Some(0));
    Ok(())
}
