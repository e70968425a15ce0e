//! A snapshot as one directory, which is private to its owner and appears in one rename.

mod checksums;
mod dependents;
mod flatten;
mod group;
mod names;
mod reader;
pub(crate) mod seal;
#[cfg(test)]
mod tests;
mod writer;

pub use group::{GroupWriter, is_group};
pub use names::{
    CHECKSUMS, DIFF, GROUP_MANIFEST, MANIFEST, MEMORY, MEMORY_ARRIVING, MEMORY_DIFF, STATE,
    disk_base, disk_layer, is_part_of_snapshot, member_of,
};
pub use reader::{DirectoryReader, retry_if_replaced};
pub use writer::DirectoryWriter;
