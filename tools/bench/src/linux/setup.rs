//! What both groups of Linux rows share: the guest's files, the programs, and how much to measure.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// How many clones start at once.
pub(super) const CROWD: usize = 30;

/// Holds copies of all that is measured, because in the lab a read from the host counts as waiting.
pub(super) struct Setup {
    pub(super) rounds: u32,
    directory: TempDir,
}

impl Setup {
    pub(super) fn new(kernel: &Path, disk: &Path, rounds: u32) -> Result<Self> {
        let setup = Self { rounds, directory: TempDir::with_prefix("calve-bench")? };
        copy(kernel, &setup.path("kernel"))?;
        copy(disk, &setup.disk())?;
        Ok(setup)
    }

    pub(super) fn slow_rounds(&self) -> u32 {
        self.rounds.div_ceil(3)
    }

    /// What every VMM can boot, and `calve run` boots by default.
    pub(super) fn vmlinux(&self) -> PathBuf {
        self.path("kernel/vmlinux")
    }

    /// What `tools/kernel/build` prints.
    pub(super) fn bzimage(&self) -> PathBuf {
        self.path("kernel/bzImage")
    }

    pub(super) fn kernels(&self) -> PathBuf {
        self.path("kernel")
    }

    /// Returns the directory of the copy.
    pub(super) fn copy_baseline_kernel(&self, directory: &Path) -> Result<PathBuf> {
        copy(directory, &self.path("baseline-kernel"))?;
        Ok(self.path("baseline-kernel"))
    }

    pub(super) fn disk(&self) -> PathBuf {
        self.path("root.ext4")
    }

    /// Copies a program into a directory of its own.
    pub(super) fn install(&self, name: &'static str, source: &Path) -> Result<Program> {
        let directory = self.path(name);
        fs::create_dir(&directory)?;
        let path = directory.join("program");
        copy(source, &path)?;
        Ok(Program { name, path, directory })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}

/// A VMM, with its column's name and a directory for its files.
#[derive(Clone)]
pub(super) struct Program {
    pub(super) name: &'static str,
    pub(super) path: PathBuf,
    pub(super) directory: PathBuf,
}

/// Unlike `fs::copy`, this takes a directory too, and keeps the holes of a disk.
fn copy(from: &Path, to: &Path) -> Result<()> {
    let status = Command::new("cp").args(["-RL", "--"]).args([from, to]).status();
    ensure!(status.context("cannot run cp")?.success(), "cannot copy {from:?}");
    Ok(())
}

pub(super) fn millis_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

/// The memory of a process that no other shares: its heap, and the guest pages that it has copied.
pub(super) fn private_mib(pid: u32) -> Result<f64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let row = rollup.lines().find_map(|row| row.strip_prefix("Anonymous:"));
    let kib = row.context("smaps_rollup has no Anonymous")?.trim_end_matches("kB").trim();
    Ok(kib.parse::<f64>()? / 1024.0)
}
