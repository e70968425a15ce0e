//! The worker: the jailed VMM that runs one sandbox's VM.
//!
//! The supervisor forks it and hands it open files. It confines itself, and only then parses the
//! snapshot or the kernel and talks to the guest's agent. It trusts its supervisor and nothing
//! else. Since a guest may take it over, it holds nothing that its own sandbox does not need, and
//! no other process trusts what it says.

mod activity;
mod agent;
mod barrier;
mod clone;
mod exit;
mod fds;
mod hold;
pub mod jail;
mod main_log;
mod ports;
mod process;
mod rewind;
mod save;
mod tap;
mod tasks;
mod usage;
mod vm;

pub use calve_vm::{DebugFds, GdbListener, has_nested_paging};
pub use exit::report_crash;
pub use fds::VmFds;
pub use process::Worker;
