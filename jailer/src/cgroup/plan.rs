//! The cgroups that a VMM is to get, and the values of their files.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use super::{Cgroup, CgroupVersion, write};
use crate::error::{During, Result};

/// The kernel's default period, within which a CPU quota applies.
const CPU_PERIOD_MICROS: u64 = 100_000;
const V1_CPU: &str = "cpu.cfs_quota_us";
const V2_CPU: &str = "cpu.max";
const V1_MEMORY: &str = "memory.limit_in_bytes";
/// Cgroup v1 limits swap only together with RAM.
const V1_MEMORY_AND_SWAP: &str = "memory.memsw.limit_in_bytes";
const V2_MEMORY: &str = "memory.max";
const NO_SWAP_LIMIT: &str = "no cgroup limits a sandbox's swap; boot the host with swapaccount=1";

/// What a sandbox's VMM may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// RAM. Under v2 the VMM gets no swap, and under v1 its swap counts against this too.
    pub memory_bytes: u64,
    /// CPU time, in whole CPUs.
    pub cpus: u64,
    /// Threads.
    pub threads: u64,
}

/// The controllers that enforce [`Limits`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Controller {
    Cpu,
    Memory,
    Pids,
}

/// A value for one of a cgroup's files.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setting {
    file: String,
    value: String,
    tolerance: Tolerance,
}

/// The failure, if any, that does not stop a launch.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Tolerance {
    None,
    /// Cgroup v1 refuses a CPU quota above the parent's, which then is the limit.
    AboveParentQuota,
    /// The file is missing if the kernel does not account for swap.
    NoSwapAccounting,
}

/// Cgroups that have yet to be created. The default has none.
///
/// The paths are known first, so that a caller can record them for clean-up before any exists.
#[derive(Debug, Default)]
pub struct Plan {
    /// In the order of writing.
    settings: Vec<(Cgroup, Setting)>,
}

impl Controller {
    pub(super) const ALL: [Self; 3] = [Self::Cpu, Self::Memory, Self::Pids];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Pids => "pids",
        }
    }

    /// The settings by which this controller enforces its part of `limits`.
    pub(super) fn settings(self, version: CgroupVersion, limits: Limits) -> Vec<Setting> {
        let setting = |file: &str, value: u64, tolerance| Setting {
            file: file.into(),
            value: value.to_string(),
            tolerance,
        };
        let quota = limits.cpus.saturating_mul(CPU_PERIOD_MICROS);
        match (self, version) {
            (Self::Cpu, CgroupVersion::V1) => {
                vec![setting(V1_CPU, quota, Tolerance::AboveParentQuota)]
            }
            (Self::Cpu, CgroupVersion::V2) => vec![setting(V2_CPU, quota, Tolerance::None)],
            (Self::Memory, CgroupVersion::V1) => vec![
                setting(V1_MEMORY, limits.memory_bytes, Tolerance::None),
                setting(V1_MEMORY_AND_SWAP, limits.memory_bytes, Tolerance::NoSwapAccounting),
            ],
            (Self::Memory, CgroupVersion::V2) => vec![
                setting(V2_MEMORY, limits.memory_bytes, Tolerance::None),
                setting("memory.swap.max", 0, Tolerance::NoSwapAccounting),
            ],
            (Self::Pids, _) => vec![setting("pids.max", limits.threads, Tolerance::None)],
        }
    }
}

impl Setting {
    /// Parses `controller.file=value`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (file, value) = text.split_once('=')?;
        let (controller, _) = file.split_once('.')?;
        if controller.is_empty() || file.contains('/') || value.is_empty() {
            return None;
        }
        Some(Self { file: file.into(), value: value.into(), tolerance: Tolerance::None })
    }

    pub(super) fn controller(&self) -> &str {
        self.file.split('.').next().unwrap_or_default()
    }

    fn apply(&self, cgroup: &Cgroup, warnings: &mut Vec<String>) -> Result<()> {
        let Self { file, value, tolerance } = self;
        let Err(error) = write(&cgroup.path.join(file), value) else { return Ok(()) };
        match (tolerance, error.kind()) {
            (Tolerance::AboveParentQuota, ErrorKind::InvalidInput) => Ok(()),
            (Tolerance::NoSwapAccounting, ErrorKind::NotFound) => {
                if rustix::system::sysinfo().totalswap > 0 {
                    warnings.push(NO_SWAP_LIMIT.into());
                }
                Ok(())
            }
            _ => Err(error).during(|| format!("set {file} to {value:?} in {:?}", cgroup.path)),
        }
    }
}

impl Plan {
    pub(super) fn add(&mut self, cgroup: Cgroup, setting: Setting) {
        self.settings.push((cgroup, setting));
    }

    /// The directory of each cgroup, once.
    pub fn paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for (cgroup, _) in &self.settings {
            if !paths.contains(&cgroup.path) {
                paths.push(cgroup.path.clone());
            }
        }
        paths
    }

    /// Creates the cgroups and sets their limits. It adds a warning if swap cannot be limited.
    pub fn create(self, warnings: &mut Vec<String>) -> Result<Vec<Cgroup>> {
        let mut created = Vec::new();
        for (cgroup, setting) in self.settings {
            if !created.contains(&cgroup) {
                cgroup.create()?;
                created.push(cgroup.clone());
            }
            cgroup.initialize(setting.controller())?;
            setting.apply(&cgroup, warnings)?;
        }
        Ok(created)
    }
}

/// Adds `bytes` to the memory limit of whichever of these cgroups has one.
pub fn raise_memory_limit(cgroups: &[PathBuf], bytes: u64) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    // Under v1 the limit on RAM cannot exceed the limit on RAM and swap, so that one rises first.
    for name in [V1_MEMORY_AND_SWAP, V1_MEMORY, V2_MEMORY] {
        for cgroup in cgroups {
            let file = cgroup.join(name);
            let Ok(text) = fs::read_to_string(&file) else { continue };
            // It is not a number if it is `max`.
            let Ok(limit) = text.trim().parse::<u64>() else { continue };
            write(&file, &limit.saturating_add(bytes).to_string())
                .during(|| format!("raise the memory limit {file:?}"))?;
        }
    }
    Ok(())
}

/// Gives this much CPU time to whichever of these cgroups limits it, and returns whether one does.
pub fn set_cpu_limit(cgroups: &[PathBuf], cpus: f64) -> Result<bool> {
    let quota = ((cpus * CPU_PERIOD_MICROS as f64).round() as u64).to_string();
    for name in [V1_CPU, V2_CPU] {
        if let Some(file) = cgroups.iter().map(|cgroup| cgroup.join(name)).find(|it| it.exists()) {
            let written = match write(&file, &quota) {
                // It is above the parent's quota, which then is the limit.
                Err(error) if name == V1_CPU && error.kind() == ErrorKind::InvalidInput => {
                    write(&file, "-1")
                }
                written => written,
            };
            return written.map(|()| true).during(|| format!("set the CPU limit {file:?}"));
        }
    }
    Ok(false)
}

/// Whether the out-of-memory killer has ended a process in one of these cgroups, be it for their
/// own limit or for the whole host.
pub fn has_oom_kill(cgroups: &[PathBuf]) -> bool {
    let names = ["memory.oom_control", "memory.events"];
    let files = cgroups.iter().flat_map(|cgroup| names.map(|name| cgroup.join(name)));
    files.filter_map(|file| fs::read_to_string(file).ok()).any(|text| {
        text.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    })
}
