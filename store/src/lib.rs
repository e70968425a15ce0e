//! Keeps snapshots in an S3 bucket or a directory, as compressed chunks that are named by their
//! hashes, and caches them on each host that clones them.
//!
//! All but [`serve`] runs in the user's process. That runs in a page server,
//! `calve serve-pages`, which streams a snapshot's RAM and disks to its clones. Both are outside
//! every jail and hold the user's credentials. They trust nothing that a store returns, which is
//! bounded in size and checked against its hash, and nothing that a clone's VMM asks of the page
//! server.
//!
//! This crate is internal to calve and has no stable interface. What it stores is stable, and
//! `docs/reference/store-format.md` describes it.

mod audit;
mod cache;
mod collect;
mod directory;
mod download;
mod entry;
mod error;
#[cfg(test)]
mod fuzz;
mod hash;
mod keys;
mod location;
mod manifest;
mod names;
mod notes;
mod objects;
mod parallel;
mod pull;
mod push;
mod seal;
mod server;
mod settings;
mod store;
#[cfg(test)]
mod tests;
pub mod units;
mod verify;

pub use cache::Cache;
pub use collect::{Collected, Collection, collect};
pub use entry::Entry;
pub use error::{Error, Result};
pub use location::Location;
pub use names::{Name, names, remove};
pub use notes::{read_note, remove_note, write_note};
pub use pull::pull;
pub use push::{Pushed, push};
pub use server::serve;
pub use store::Store;
pub use verify::verify;

/// Called with the bytes done and their total, often and from any thread.
pub type Progress<'a> = dyn Fn(u64, u64) + Sync + 'a;
