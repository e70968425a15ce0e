//! `calve-machine`, as a program uses it.

use std::fs::File;

use calve_machine::{Attachments, BootConfig, Error, Host, Machine};
use calve_tests::prelude::*;

#[test]
fn the_example_restores_clones_and_sees_them_power_off() -> Result<()> {
    require!(Kvm);
    let output = std::process::Command::new(binary("examples/clone")).exits_with(0)?.stdout;
    assert_eq!(output.matches("powered off").count(), 3, "{output}");
    Ok(())
}

#[test]
fn a_bad_place_for_a_snapshot_is_the_callers_to_change() -> Result<()> {
    require!(Kvm);
    let scratch = Scratch::new()?;
    let config = BootConfig::from_kernel(File::open(scratch.probe_kernel()?)?).memory_mib(32);
    let mut machine = Machine::boot(&Host::open()?, &config, Attachments::new())?;
    let (file, parent) = (scratch.file("thesis", "precious")?, scratch.path("parent"));
    machine.snapshot(&parent)?;
    for outcome in [
        machine.snapshot(&file),
        machine.snapshot(scratch.path("")),
        machine.snapshot(scratch.path("absent/snapshot")),
        machine.snapshot_diff(&parent, &parent),
        machine.snapshot_to_files(scratch.path("state"), &parent),
    ] {
        assert!(matches!(outcome, Err(Error::Config(_))), "{outcome:?}");
    }
    Ok(())
}
