//! `calve run` from spawn to exit, for a command that does nothing but print.

use std::path::Path;

use anyhow::{Result, ensure};

use super::commands::text;
use super::home::Home;
use super::setup::{Program, Setup};
use crate::report::{Samples, Unit};

pub(super) fn measure(program: &Program, setup: &Setup, kernel: &Path) -> Result<Samples> {
    let (home, disk, mut samples) = (Home::new(program)?, setup.disk(), Samples::default());
    let run = ["run", "--kernel", text(kernel)?, "--rootfs", text(&disk)?, "--", "echo", "booted"];
    // This converts the disk.
    home.run(&run)?;
    for _ in 0..setup.rounds {
        let (output, millis) = home.time(&run)?;
        ensure!(output == "booted\n", "`echo` printed {output:?}");
        samples.add("run: boot to a command", Unit::Millis, millis);
    }
    Ok(samples)
}
