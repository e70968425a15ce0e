//! The sections that describe a snapshot itself: its id and size, and a diff's parent.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::Section;
use crate::error::{During, Result};
use crate::memory::{MAX_RUNS, Pages, ordered_runs};

/// A snapshot's random id. Flattening keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotId(pub(crate) [u8; 16]);

impl SnapshotId {
    /// Ends every id since release 0.1.0, much as a UUID contains its version.
    const SEALED: [u8; 6] = *b"sealed";

    /// An id for this copy of the snapshot, given its memory file. Any snapshot can claim any id,
    /// but none can claim another's inode.
    pub fn of_copy(mut self, memory: &std::fs::Metadata) -> Self {
        let place = memory.ino() ^ memory.dev().rotate_right(20);
        self.0[8..].copy_from_slice(&place.to_be_bytes());
        self
    }

    /// Whether its directory must have the id in its list of checksums and its memory file.
    pub(crate) fn is_sealed(self) -> bool {
        self.0.ends_with(&Self::SEALED)
    }
}

impl fmt::Display for SnapshotId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(formatter, "{byte:02x}"))
    }
}

/// The size of the host's pages under a guest's RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Ordinary 4 KiB pages.
    #[default]
    None,
    /// Transparent huge pages, where the kernel can find them. A clone's shared pages stay
    /// ordinary.
    Transparent,
    /// 2 MiB pages from the host's reserved pool. They cannot map a memory file.
    Reserved,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "HugePages")]
enum SavedHugePages {
    None,
    Transparent,
    Reserved,
}

/// The section of a state file that describes the snapshot itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SnapshotInfo {
    /// Its id.
    pub id: SnapshotId,
    /// When it was taken, in seconds since the Unix epoch.
    pub created: u64,
    /// The size of its RAM in pages.
    pub pages: u64,
    /// The kind of pages that the machine's RAM had.
    #[serde(with = "SavedHugePages")]
    pub huge_pages: HugePages,
}

impl Section for SnapshotInfo {
    const KIND: &'static str = "about";
    const VERSION: u32 = 1;
}

impl SnapshotInfo {
    /// Describes a new snapshot, with a fresh id and the current time.
    pub fn new(pages: u64, huge_pages: HugePages) -> Result<Self> {
        let mut id = [0; 16];
        getrandom(&mut id, GetRandomFlags::empty()).during(|| "make the snapshot's id")?;
        id[16 - SnapshotId::SEALED.len()..].copy_from_slice(&SnapshotId::SEALED);
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(Self { id: SnapshotId(id), created, pages, huge_pages })
    }
}

/// The only section of a diff directory's `diff` file.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Diff {
    pub(crate) parent: SnapshotId,
    /// Relative to the diff's own directory.
    pub(crate) parent_path: Vec<u8>,
    /// The pages that come from the diff's memory file, and not from the parent.
    #[serde(deserialize_with = "ordered_runs::<_, MAX_RUNS>")]
    pub(crate) runs: Vec<Pages>,
}

impl Section for Diff {
    const KIND: &'static str = "diff";
    const VERSION: u32 = 1;
}
