//! The cgroups that limit a sandbox's memory, CPU and threads.

use std::fs;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use calve_jailer::{Cgroup, CgroupVersion};
use rustix::fs::Access;

use super::Orders;
use crate::Result;
use crate::error::{During, failed};
use crate::record::Record;
use crate::start::random_hex;

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const REMEDY: &str = "run as root or in a delegated cgroup (systemd-run --user --scope -p Delegate=yes), or name one in CALVE_CGROUP";
const CPU_PERIOD_MICROS: u64 = 100_000;

/// Cgroups that have yet to be made, each with a file to write and its value.
#[derive(Default)]
pub(super) struct Cgroups(Vec<(Cgroup, &'static str, String)>);

impl Cgroups {
    pub(super) fn plan(orders: &Orders, warnings: &mut Vec<String>) -> Result<Self> {
        let (vcpus, ram) =
            (u64::from(orders.manifest.vcpus), orders.manifest.memory_mib.saturating_mul(1 << 20));
        // Room for page tables, the monitor and some disk cache; and a CPU for the devices.
        let memory = ram.saturating_add(ram / 16).saturating_add(128 << 20);
        let cpu = (vcpus + 1) * CPU_PERIOD_MICROS;
        let name = format!("calve-{}-{}", orders.name, random_hex(4)?);
        let (parents, shortfall) = usable_cgroups(orders.cgroup.as_deref());
        warnings.extend(shortfall);
        let limit = |(controller, parent): (&str, Cgroup)| {
            let (file, value) = match (controller, parent.version) {
                ("cpu", CgroupVersion::V1) => ("cpu.cfs_quota_us", cpu),
                ("cpu", CgroupVersion::V2) => ("cpu.max", cpu),
                ("memory", CgroupVersion::V1) => ("memory.limit_in_bytes", memory),
                ("memory", CgroupVersion::V2) => ("memory.max", memory),
                _ => ("pids.max", vcpus + 32),
            };
            (Cgroup { path: parent.path.join(&name), ..parent }, file, value.to_string())
        };
        Ok(Self(parents.into_iter().map(limit).collect()))
    }

    pub(super) fn paths(&self) -> Vec<PathBuf> {
        self.0.iter().map(|(cgroup, ..)| cgroup.path.clone()).collect()
    }

    pub(super) fn create(self) -> Result<Vec<Cgroup>> {
        let mut created = Vec::new();
        for (cgroup, file, value) in self.0 {
            let path = cgroup.path.clone();
            if !created.contains(&cgroup) {
                fs::create_dir(&path).during(|| format!("create the cgroup {path:?}"))?;
                created.push(cgroup);
            }
            match fs::write(path.join(file), &value) {
                // Version 1 refuses a quota above the parent's, which then is the limit.
                Err(error)
                    if file == "cpu.cfs_quota_us"
                        && error.kind() == std::io::ErrorKind::InvalidInput => {}
                result => result.map_err(|error| {
                    failed(format_args!("cannot set {file} in {path:?}: {error}"))
                })?,
            }
        }
        Ok(created)
    }
}

/// Raises the memory limit for a snapshot that goes to a file system in RAM. Its pages are charged
/// to the monitor that writes them, and cannot be written out to make room.
pub(super) fn make_room(record: &Record, memory_file: BorrowedFd<'_>) {
    if rustix::fs::fstatfs(memory_file).is_ok_and(|target| target.f_type == libc::TMPFS_MAGIC) {
        let files = record
            .cgroups
            .iter()
            .flat_map(|path| ["memory.max", "memory.limit_in_bytes"].map(|file| path.join(file)));
        for file in files.collect::<std::collections::BTreeSet<_>>() {
            let limit =
                fs::read_to_string(&file).ok().and_then(|limit| limit.trim().parse::<u64>().ok());
            let _ = limit.map(|limit| {
                fs::write(file, limit.saturating_add(record.info.memory_mib << 20).to_string())
            });
        }
    }
}

/// For each controller that this user can use, the cgroup that sandboxes go beneath; and what is
/// missing, if anything. `chosen` is a path from the root of the hierarchy.
pub fn usable_cgroups(chosen: Option<&str>) -> (Vec<(&'static str, Cgroup)>, Option<String>) {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = |controller: &str| {
        let path = chosen.or_else(|| {
            memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == controller).then_some(path)
            })
        });
        Some(Path::new(MOUNT).join(controller).join(path?.trim_start_matches('/')))
    };
    let usable: Vec<_> = if Path::new(MOUNT).join("cgroup.controllers").exists() {
        let parent = own("").and_then(|own| version_2_parent(own, chosen.is_none()));
        let usable = |name| {
            Some((
                name,
                Cgroup {
                    version: CgroupVersion::V2,
                    path: parent.clone().filter(|path| hands_down(path, name))?,
                },
            ))
        };
        CONTROLLERS.into_iter().filter_map(usable).collect()
    } else {
        let usable = |name| {
            Some((
                name,
                Cgroup {
                    version: CgroupVersion::V1,
                    path: own(name).filter(|path| can_write(path))?,
                },
            ))
        };
        CONTROLLERS.into_iter().filter_map(usable).collect()
    };
    let missing: Vec<_> = CONTROLLERS
        .into_iter()
        .filter(|name| usable.iter().all(|(usable, _)| usable != name))
        .collect();
    let shortfall = (!missing.is_empty())
        .then(|| format!("no cgroup limits a sandbox's {}; {REMEDY}", missing.join(", ")));
    (usable, shortfall)
}

/// In version 2, only the root can both hold processes and limit its children. So a sandbox goes
/// beside the caller's cgroup, as container runtimes have it.
fn version_2_parent(own: PathBuf, holds_caller: bool) -> Option<PathBuf> {
    let is_root = !own.join("cgroup.type").exists();
    let parent = if holds_caller && !is_root { own.parent()?.into() } else { own };
    (parent.starts_with(MOUNT) && can_write(&parent) && can_write(&parent.join("cgroup.procs")))
        .then_some(parent)
}

fn hands_down(parent: &Path, controller: &str) -> bool {
    let control = parent.join("cgroup.subtree_control");
    fs::read_to_string(&control)
        .is_ok_and(|enabled| enabled.split_whitespace().any(|name| name == controller))
        || fs::write(control, format!("+{controller}")).is_ok()
}

fn can_write(path: &Path) -> bool {
    rustix::fs::access(path, Access::WRITE_OK).is_ok()
}
