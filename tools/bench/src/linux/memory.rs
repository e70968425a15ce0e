//! How much of the memory that a guest has freed its VMM still holds, with the default settings.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::commands::text;
use super::home::Home;
use super::setup::{Program, Setup, private_mib};
use crate::report::{Samples, Unit};

const SETTLING_TIME: Duration = Duration::from_secs(10);
const USE_AND_FREE: &str = "data = b'x' * (150 << 20)";

pub(super) fn measure(program: &Program, setup: &Setup) -> Result<Samples> {
    let (mut samples, home) = (Samples::default(), Home::new(program)?);
    let (kernel, disk) = (setup.bzimage(), setup.disk());
    for _ in 0..setup.slow_rounds() {
        let boot = ["run", "-d", "--name", "booted", "--kernel", text(&kernel)?];
        home.run(&[&boot[..], &["--rootfs", text(&disk)?]].concat())?;
        // Python's own files then are in the guest's page cache, which it does not free.
        home.run(&["exec", "booted", "--", "python3", "-c", "pass"])?;
        sleep(SETTLING_TIME);
        home.run(&["fork", "booted", "-d", "--name", "clone"])?;
        for name in ["booted", "clone"] {
            let info: Value = home.run(&["inspect", name, "--json"])?.parse()?;
            let pid = info["pid"].as_u64().context("the sandbox has stopped")? as u32;
            let before = private_mib(pid)?;
            home.run(&["exec", name, "--", "python3", "-c", USE_AND_FREE])?;
            let mut add = |when| -> Result<()> {
                let row = format!("{name}: added memory {when}");
                samples.add(&row, Unit::Mib, private_mib(pid)? - before);
                Ok(())
            };
            add("at its exit")?;
            sleep(SETTLING_TIME);
            add("10 s later")?;
        }
        home.run(&["rm", "--all", "--wait"])?;
    }
    Ok(samples)
}
