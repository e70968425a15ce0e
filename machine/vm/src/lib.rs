//! One KVM microVM in this process, as calve's own programs build it.
//!
//! Firecracker's API, the console of `calve run`, a sandbox's worker and the public `calve-machine`
//! each fill in a [`VmConfig`] and pass it to [`Machine::new`]. The code runs in the VMM, usually
//! after that has confined itself, so it takes open files and opens no path that a snapshot names.
//! It trusts its caller, and neither the guest nor any snapshot or disk.
//!
//! This crate is internal to calve and has no stable interface. `calve-machine` re-exports [`Exit`]
//! and [`SnapshotReport`], so those two are public.

mod backends;
mod command_line;
mod config;
mod core_dump;
mod debug;
mod dirty_log;
mod disks;
mod error;
mod event_loop;
mod exit;
mod gate;
mod host;
mod machine;
mod purpose;
mod resource;
mod snapshot;
mod state;
mod sync;
mod vcpu_thread;

pub use calve_arch::cpu::{CpuFeatures, ParseCpuFeaturesError};
pub use calve_arch::{MAX_MEMORY_MIB, MAX_VCPUS, has_nested_paging};
pub use calve_devices::config::{
    BalloonConfig, BalloonStatistics, DeviceConfig, DriveConfig, EntropyConfig, MetadataConfig,
    NetConfig, PmemConfig, RateLimit, TokenBucket, VsockConfig,
};
pub use calve_devices::virtio::{Link, Tap};
pub use calve_snapshot::HugePages;
pub use config::{BootConfig, Console, DebugFds, GdbListener, Source, VmConfig};
pub use disks::import_disk;
pub use error::{Error, Result};
pub use exit::Exit;
pub use host::Host;
pub use machine::{Machine, SaveHooks, SnapshotReport};
pub use purpose::Purpose;
pub use resource::{Device, DiskFiles, OpenFile, Overlay, Resource, VsockSocket};
pub use snapshot::{PageSupplier, Snapshot};
