//! The names of the files in a snapshot directory.

use std::path::{Path, PathBuf};

/// The name of the state file in a snapshot directory.
pub const STATE: &str = "state";
/// The name of the memory image in a snapshot directory.
pub const MEMORY: &str = "memory";
/// The name of a diff's memory image, which must not be mistaken for a full one.
pub const MEMORY_DIFF: &str = "memory.diff";
/// The name of a memory image in the cache of stores while it is being downloaded.
pub const MEMORY_ARRIVING: &str = "memory.arriving";
/// The name of a diff's list of pages and its parent.
pub const DIFF: &str = "diff";
/// The name of the list of the other files' checksums. The state file has its own.
pub const CHECKSUMS: &str = "checksums";
/// The name of the manifest that a sandbox adds to a snapshot directory.
pub const MANIFEST: &str = "sandbox.json";
/// The name of the list of members in a group's snapshot.
pub const GROUP_MANIFEST: &str = "group.json";

pub(super) const MEMBERS: &str = "members";
pub(super) const BASE_SUFFIX: &str = ".base.qcow2";

/// The snapshot directory of one member in a group's snapshot.
pub fn member_of(group: &Path, name: &str) -> PathBuf {
    group.join(MEMBERS).join(name)
}

/// The name of the base of a copy-on-write drive.
pub fn disk_base(id: &str) -> String {
    format!("disk-{id}{BASE_SUFFIX}")
}

/// The name of the layer that holds the rest of that drive.
pub fn disk_layer(id: &str) -> String {
    format!("disk-{id}.qcow2")
}

/// Whether a snapshot directory may have a file of this name.
pub fn is_part_of_snapshot(name: &str) -> bool {
    [STATE, MEMORY, MEMORY_DIFF, DIFF, CHECKSUMS, MANIFEST].contains(&name)
        || name.starts_with("disk-")
            && name.ends_with(".qcow2")
            && !name.contains(|character: char| character == '/' || character.is_control())
}
