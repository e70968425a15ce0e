//! The host's client for the agent, which is process 1 of a calve sandbox, and that program itself
//! as [`INIT`]. `docs/reference/agent-protocol.md` describes the protocol between them.
//!
//! The client runs in whichever host process drives the sandbox: the user's program, or the
//! supervisor. [`Agent`] opens one vsock connection for each operation. It trusts its caller, and
//! nothing that the guest sends, because the guest's root user can replace the agent.

mod agent;
mod connection;
mod copy;
mod detached;
mod error;
mod files;
#[cfg(test)]
mod fuzz;
mod process;
mod relay;
mod request;
mod share;
mod uniqueness;
mod usage;

pub use agent::Agent;
pub use calve_wire::relay::{MAX_STREAMS, Relay, refuse, turn_away};
pub use calve_wire::request::{Ipv6Network, Network, Timeout};
pub use calve_wire::share::{FILE_NAME as SHARED_FILE_NAME, LOCK_WAITS_IOCTL, MAX_LOCK_WAITS};
pub use calve_wire::{KEPT_OUTPUT_BYTES, NO_DISK_MARK};
pub use detached::{Detached, KeptOutput, ProcessInfo};
pub use error::{Error, Result};
pub use files::{Change, ChangeKind, FileReader, FileWriter, Files, Metadata, Watcher, WriteMode};
pub use process::{Control, Event, ExitCause, Input, Process};
pub use request::{Exec, Identity};
pub use share::{MountOptions, NINEP_MODULES, VIRTIO_FS_MODULES};
pub use uniqueness::{Frozen, Identified, RandomState};
pub use usage::Usage;

/// The agent: a static program, to be `/init` in an initramfs.
pub static INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/init"));

/// The drivers that the agent needs, for a kernel that has them as modules.
pub const MODULES: &[&str] = &[
    "virtio_mmio",
    "virtio_pci",
    "virtio_console",
    "pvpanic_mmio",
    "virtio_blk",
    "ext4",
    "virtio_net",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
];
