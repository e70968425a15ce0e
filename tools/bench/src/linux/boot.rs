//! `calve run` from spawn to exit, for a command that does nothing but print.

use std::path::Path;

use anyhow::{Result, ensure};

use super::commands::text;
use super::home::Home;
use super::setup::{Program, Setup};
use crate::report::{Samples, Unit};

/// `kernels` is the directory of one kernel's files.
pub(super) fn measure(program: &Program, setup: &Setup, kernels: &Path) -> Result<Samples> {
    let (home, disk, mut samples) = (Home::new(program)?, setup.disk(), Samples::default());
    for name in ["bzImage", "vmlinux"] {
        let kernel = kernels.join(name);
        let run = ["run", "--kernel", text(&kernel)?, "--rootfs", text(&disk)?, "--", "echo", name];
        // This converts the disk, and makes the initramfs.
        home.run(&run)?;
        for _ in 0..setup.rounds {
            let (output, millis) = home.time(&run)?;
            ensure!(output.trim_end() == name, "`echo` printed {output:?}");
            samples.add(&format!("boot to a command, {name}"), Unit::Millis, millis);
        }
    }
    Ok(samples)
}
