//! Snapshot files: the state container, the memory image, and publishing them atomically.
//!
//! Nothing here knows KVM or any device. This crate is internal to calve and has no stable
//! interface; the files that it writes are stable, and `docs/snapshot-format.md` describes them.

pub mod chain;
mod checksums;
mod error;
pub mod folder;
#[cfg(test)]
mod fuzz;
mod loose;
pub mod memory;
pub mod page_server;
mod partial;
mod single;
pub mod sparse;
mod state;

pub use error::{Error, Result};
pub use loose::LooseFiles;
pub use single::NewFile;
pub use state::{FORMAT_VERSION, Section, StateReader, StateWriter};
