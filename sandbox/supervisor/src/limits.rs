//! How much memory, CPU and how many threads a VMM's cgroups allow it.

use std::fs::File;
use std::path::{Path, PathBuf};

use calve_jailer::cgroup::{self, Parents, Plan};
use calve_protocol::{Result, group, network, random_hex, secrets};

/// What a VMM may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits(cgroup::Limits);

impl Limits {
    /// Those for a guest of this size, with up to one disk.
    pub fn new(vcpus: u8, memory_mib: u64) -> Self {
        let ram = memory_mib.saturating_mul(1 << 20);
        // Page tables, the VMM and some disk cache come on top of RAM.
        let memory_bytes = ram.saturating_add(ram / 16).saturating_add(128 << 20);
        Self(cgroup::Limits { memory_bytes, cpus: max_cpus(vcpus), threads: u64::from(vcpus) + 32 })
    }

    /// Allows for the threads of a further disk.
    pub fn add_disk(&mut self) {
        self.0.threads += 8;
    }

    /// Allows for a network process.
    pub(crate) fn add_network(&mut self) {
        self.0.threads += 1;
        self.0.memory_bytes = self.0.memory_bytes.saturating_add(network::MAX_MEMORY_BYTES);
    }

    /// Allows for the frames that wait for the other members of a group.
    pub(crate) fn add_group(&mut self) {
        self.0.memory_bytes = self.0.memory_bytes.saturating_add(group::MAX_MEMORY_BYTES);
    }

    /// Allows for the connections to which secrets are added.
    pub(crate) fn add_secrets(&mut self) {
        self.0.memory_bytes = self.0.memory_bytes.saturating_add(secrets::MAX_MEMORY_BYTES);
    }

    /// Allows for the guest's writes to the disk `image`, which are stored at `place`.
    pub fn add_writes(&mut self, image: &File, place: &Path) {
        let charged = memory_charged(place, || max_space(image));
        self.0.memory_bytes = self.0.memory_bytes.saturating_add(charged);
    }

    /// Chooses the cgroups for the VMM called `name`. `parent` is the value of `CALVE_CGROUP`.
    pub(crate) fn plan(
        self,
        name: &str,
        parent: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<Plan> {
        let parents = Parents::find(parent);
        warnings.extend(parents.shortfall().map(ToString::to_string));
        Ok(parents.plan(&format!("calve-{name}-{}", random_hex(4)?), self.0))
    }
}

/// The devices get a CPU too.
pub(crate) fn max_cpus(vcpus: u8) -> u64 {
    u64::from(vcpus) + 1
}

/// Raises the memory limit if a snapshot's files are at a `place` that is held in RAM.
pub(crate) fn allow_for_snapshot(
    cgroups: &[PathBuf],
    place: &Path,
    memory_mib: u64,
    disk: Option<&File>,
) -> Result<()> {
    let size = || (memory_mib << 20).saturating_add(disk.map_or(0, max_space));
    Ok(cgroup::raise_memory_limit(cgroups, memory_charged(place, size))?)
}

/// How much memory files of this `size` at `place` can cost their writer. The pages of a file
/// system in RAM are charged to it, and cannot be reclaimed.
fn memory_charged(place: &Path, size: impl FnOnce() -> u64) -> u64 {
    const RAMFS_MAGIC: u32 = 0x8584_58f6;
    let Ok(file_system) = rustix::fs::statfs(place) else { return 0 };
    if ![libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&(file_system.f_type as u32)) {
        return 0;
    }
    match file_system.f_blocks.saturating_mul(file_system.f_bsize as u64) {
        // It has no limit.
        0 => size(),
        capacity => size().min(capacity),
    }
}

/// A disk that cannot be read takes no space, because the VM then does not start.
fn max_space(image: &File) -> u64 {
    calve_disk::max_host_space(image).unwrap_or(0)
}
