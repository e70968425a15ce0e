//! Drives any VMM that has Firecracker's API as a child process, for tests and benchmarks.
//!
//! It runs in the test's or the benchmark's own process, usually as root, and trusts the programs
//! that it is given. Everything that it creates is removed when the owning value is dropped.
//!
//! ```no_run
//! # fn main() -> anyhow::Result<()> {
//! use calve_harness::{Snapshot, Vm};
//!
//! std::fs::write("probe.elf", calve_probe::ELF)?;
//! let mut parent = Vm::plain("calve", "parent.sock")?;
//! parent.boot("probe.elf", 1, 128)?;
//! let snapshot = Snapshot::in_directory(".");
//! parent.snapshot(&snapshot)?;
//!
//! let mut clone = Vm::plain("calve", "clone.sock")?;
//! clone.load(&snapshot)?;
//! assert_eq!(clone.ask("ping")?, parent.ask("ping")?);
//! # Ok(()) }
//! ```

mod api;
pub mod cgroup;
mod devices;
pub mod e2b;
mod http;
mod jail;
mod namespace;
mod relay;
mod s3;
mod snapshot;
mod tap;
mod vm;
pub mod vsock;

use std::time::{Duration, Instant};

pub use http::{Connection, Reply};
pub use jail::{Jail, Jailer};
pub use namespace::Namespace;
pub use relay::{Relay, RelayState};
pub use s3::S3Server;
pub use snapshot::Snapshot;
pub use tap::Tap;
pub use vm::{Console, Vm};

/// How long to wait for anything: enough for a busy machine that emulates its KVM.
pub const TIMEOUT: Duration = Duration::from_secs(300);

/// How long to sleep between two polls. It grows, because in the lab each poll takes much CPU time
/// from the guest.
pub fn polling_pause(started: Instant) -> Duration {
    (started.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(500))
}
