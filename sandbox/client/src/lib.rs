//! Jailed microVMs as child processes: run commands in them, snapshot them, and clone them.
//!
//! ```no_run
//! use calve_sandbox::Builder;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let warm = Builder::from_rootfs("./py").memory_mib(512).start()?;
//! warm.command("python3").arg("/srv/worker.py").start_main()?;
//! warm.wait_until_ready(None)?;
//! warm.snapshot("py.snap")?;
//!
//! for task in 0..30 {
//!     let clone = Builder::from_snapshot("py.snap").input(task.to_string()).start()?;
//!     let output = clone.attach(None)?.wait_with_output()?;
//!     println!("{}", String::from_utf8_lossy(&output.stdout));
//! }
//! # Ok(())
//! # }
//! ```
//!
//! Every call blocks, and a [`Sandbox`] can be shared between threads. Dropping one removes it, and
//! so does the death of this process, unless it was [detached](Sandbox::detach).
//!
//! Each sandbox is a fresh `calve` process, so that program must be installed, in the same version
//! as this crate. [`Builder::program`] says where it is looked for. Snapshots and detached
//! sandboxes may be from any earlier version.
//!
//! This crate runs in your process, and no guest code does: each VM is in a jailed process of its
//! own, under a supervisor. It trusts your arguments, your environment and your [`Home`]. It does
//! not trust a guest, a snapshot, an image or a store, and bounds what it reads from them. It
//! prints nothing unless asked to, and sends its warnings to the `log` crate.

mod builder;
mod caches;
mod child;
mod command;
mod connection;
mod copy;
mod defaults;
mod error;
mod events;
mod files;
mod follow;
mod group;
mod home;
mod images;
mod info;
mod kernel;
mod life;
mod main_timeout;
mod manage;
mod owner;
mod ports;
mod process;
mod progress;
mod sandbox;
mod secrets;
mod settings;
mod snapshot;
mod source;
mod start;
mod stop_watcher;
mod wait_set;

pub use builder::{Builder, Network, Pull};
pub use caches::{CacheEntry, CacheKind};
pub use calve_vm::{CpuFeatures, Exit, ParseCpuFeaturesError};
pub use child::{Child, ChildStdin, Controller};
pub use command::Command;
pub use defaults::CommandDefaults;
pub use error::{Error, Result, StopReason};
pub use events::{ProcessEvent, ProcessEvents, ProcessExit};
pub use files::{
    Change, ChangeKind, FileKind, FileReader, FileWriter, Files, Metadata, Watcher, WriteMode,
};
pub use group::Group;
pub use home::Home;
pub use images::ImageInfo;
pub use info::Info;
pub use life::Checkpoint;
pub use manage::{GuestUsage, Usage};
pub use process::{Process, ProcessInfo, ProcessOutput};
pub use progress::{Phase, Progress};
pub use sandbox::{Log, Sandbox};
pub use secrets::Secret;
pub use settings::{Limits, Origin, SharedDirectory, Update};
pub use snapshot::SnapshotReport;
pub use start::Pool;
pub use wait_set::WaitSet;
