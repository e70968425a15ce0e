//! Storage for a virtual block device: a raw image, or a chain of qcow2 layers.
//!
//! A chain starts with an immutable base made by [`import`]. Each running machine writes to a
//! private layer of its own, and a [`Capture`] turns all that lies above the base into a new
//! immutable layer. `docs/reference/disk-format.md` describes the files and what survives a crash.
//!
//! This code runs in the VMM's process, and in the programs that import or export a disk. It works
//! on open files and never opens a path, so it runs unchanged in a jail. It trusts neither the
//! guest's requests nor the contents of a layer: every header and table entry is checked as it is
//! read. It is internal to calve and has no stable interface.

mod allocator;
mod buffers;
mod capacity;
mod capture;
mod chain;
mod dirty;
mod disk;
mod error;
mod file;
mod header;
mod id;
mod immutable;
mod layer;
mod layout;
mod map;
mod private;
mod supplier;
mod sys;
#[cfg(test)]
mod tests;

pub use capacity::max_host_space;
pub use capture::Capture;
pub use chain::Top;
pub use disk::Disk;
pub use error::Error;
pub use id::LayerId;
pub use immutable::import;
pub use supplier::Supplier;

/// A lock is poisoned only by a panic, after which the tables cannot be trusted with a file.
const POISONED: &str = "another thread panicked while it used the disk";
