//! The one way to write a new snapshot: create its files, have a machine fill them, publish them.
//!
//! The machine needs only the open [`SnapshotFiles`], so it can be in another, jailed, process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::SnapshotId;
use crate::chain::Chain;
use crate::directory::{self, DirectoryWriter};
use crate::error::{During, Result};
use crate::loose::{LooseFiles, backing_name, layer_path};
use crate::memory::{Image, Pages};

/// Where a snapshot goes, and what it is a diff over.
#[derive(Debug)]
pub enum Destination<'a> {
    /// A directory that holds all of the snapshot's files.
    Directory {
        /// Where it will be.
        path: &'a Path,
        /// The snapshot directory that it is a diff over.
        parent: Option<Chain>,
    },
    /// Files with paths of their own, as in Firecracker's API. Layers go beside the state file.
    Loose {
        /// Where the state file will be.
        state: &'a Path,
        /// Where the memory file will be.
        memory: &'a Path,
        /// Whether to write only the dirty pages, over those of the memory file that is replaced.
        is_diff: bool,
    },
    /// Files with no names, which are never synced and last only while they are open.
    Unnamed {
        /// The directory whose file system holds them.
        directory: &'a Path,
        /// Whether it is a diff over the snapshot that the machine was restored from.
        is_diff: bool,
    },
}

/// The immutable base of a copy-on-write drive.
#[derive(Debug)]
pub struct DiskBase<'a> {
    /// The drive's id.
    pub id: String,
    /// The base.
    pub file: &'a File,
    /// Where it was found. Only loose files refer to this.
    pub path: PathBuf,
}

/// The files that a machine writes a snapshot to.
#[derive(Debug)]
pub struct SnapshotFiles {
    /// For everything but RAM and disks.
    pub state: File,
    /// For RAM.
    pub memory: File,
    /// For each copy-on-write drive, by its id.
    pub layers: BTreeMap<String, LayerFile>,
    /// Which pages go into `memory`.
    pub contents: Contents,
    /// Whether the files will be synced, so that it pays to start their writeback early.
    pub will_be_synced: bool,
}

/// The file for what a copy-on-write drive has over its base.
#[derive(Debug)]
pub struct LayerFile {
    /// The empty file.
    pub file: File,
    /// The path by which its qcow2 header names the file below it.
    pub base_name: String,
    /// The earlier layer that it lies over, if it is not to lie over the base.
    pub parent: Option<File>,
}

/// Which pages of RAM a snapshot stores.
#[derive(Debug)]
pub enum Contents {
    /// All of them.
    Full,
    /// Those that differ from this snapshot.
    Diff(SnapshotId, Image),
    /// Those that differ from the snapshot that the machine was restored from.
    DiffFromOrigin,
    /// Those that were dirtied since the last snapshot, zeros included, as in Firecracker's diffs.
    DirtyPages,
}

/// A snapshot that is being written. Dropping it removes its files.
#[derive(Debug)]
pub struct SnapshotWriter {
    // The files are closed first, because NFS cannot remove a directory that holds an open one.
    files: SnapshotFiles,
    publisher: Publisher,
}

#[derive(Debug)]
enum Publisher {
    Directory(DirectoryWriter),
    Loose(LooseFiles),
    Unnamed,
}

impl SnapshotWriter {
    /// Creates the files for a machine with `pages` pages of RAM and these copy-on-write drives.
    pub fn create(
        destination: Destination<'_>,
        pages: u64,
        bases: &[DiskBase<'_>],
    ) -> Result<Self> {
        match destination {
            Destination::Directory { path, parent } => Self::directory(path, parent, pages, bases),
            Destination::Loose { state, memory, is_diff } => {
                Self::loose(state, memory, is_diff.then_some(pages), bases)
            }
            Destination::Unnamed { directory, is_diff } => Self::unnamed(directory, is_diff, bases),
        }
    }

    fn directory(
        path: &Path,
        parent: Option<Chain>,
        pages: u64,
        bases: &[DiskBase<'_>],
    ) -> Result<Self> {
        let mut directory = DirectoryWriter::create(path)?;
        let (state, memory) = directory.add_state_and_memory(parent.as_ref(), pages)?;
        let mut layers = BTreeMap::new();
        for DiskBase { id, file, .. } in bases {
            let file = directory.add_disk(id, file)?;
            layers.insert(
                id.clone(),
                LayerFile { file, base_name: directory::disk_base(id), parent: None },
            );
        }
        let contents = match parent {
            Some(parent) => Contents::Diff(parent.info().id, parent.image),
            None => Contents::Full,
        };
        let files = SnapshotFiles { state, memory, layers, contents, will_be_synced: true };
        Ok(Self { files, publisher: Publisher::Directory(directory) })
    }

    /// A diff has the number of pages of RAM.
    fn loose(
        state_path: &Path,
        memory_path: &Path,
        diff_of: Option<u64>,
        bases: &[DiskBase<'_>],
    ) -> Result<Self> {
        let (mut loose, state) = LooseFiles::create(state_path)?;
        let memory = loose.add(memory_path)?;
        let mut layers = BTreeMap::new();
        for base in bases {
            let path = layer_path(state_path, &base.id);
            let base_name = backing_name(&path, &base.path).to_string_lossy().into();
            layers.insert(
                base.id.clone(),
                LayerFile { file: loose.add(&path)?, base_name, parent: None },
            );
        }
        diff_of.map(|pages| loose.keep_older_pages(pages)).transpose()?;
        let contents = if diff_of.is_some() { Contents::DirtyPages } else { Contents::Full };
        let files = SnapshotFiles { state, memory, layers, contents, will_be_synced: true };
        Ok(Self { files, publisher: Publisher::Loose(loose) })
    }

    fn unnamed(directory: &Path, is_diff: bool, bases: &[DiskBase<'_>]) -> Result<Self> {
        let create = || tempfile::tempfile_in(directory).during(|| "create the snapshot's files");
        let mut layers = BTreeMap::new();
        for DiskBase { id, .. } in bases {
            let base_name = directory::disk_base(id);
            layers.insert(id.clone(), LayerFile { file: create()?, base_name, parent: None });
        }
        let contents = if is_diff { Contents::DiffFromOrigin } else { Contents::Full };
        let (state, memory) = (create()?, create()?);
        let files = SnapshotFiles { state, memory, layers, contents, will_be_synced: false };
        Ok(Self { files, publisher: Publisher::Unnamed })
    }

    /// The files for the machine to fill.
    pub fn files(&self) -> &SnapshotFiles {
        &self.files
    }

    /// Adds a sandbox's manifest. Only a directory has a place for one; elsewhere it is left out.
    pub fn add_manifest(&mut self, json: &[u8]) -> Result<()> {
        let Publisher::Directory(directory) = &mut self.publisher else { return Ok(()) };
        let mut file = directory.add(directory::MANIFEST)?;
        file.write_all(json).during(|| format!("write {:?}", directory.target()))
    }

    /// Makes the filled files durable and gives them their names. If that fails, an older snapshot
    /// stays. `runs` are the pages that the machine has written to a diff.
    pub fn publish(self, runs: Vec<Pages>) -> Result<()> {
        self.publish_if(runs, || true)
    }

    /// Like [`Self::publish`], but a directory is abandoned if `is_still_wanted` returns false just
    /// before its rename.
    pub fn publish_if(
        self,
        runs: Vec<Pages>,
        is_still_wanted: impl FnOnce() -> bool,
    ) -> Result<()> {
        drop(self.files);
        match self.publisher {
            Publisher::Directory(mut directory) => {
                directory.add_page_list(runs)?;
                directory.publish_if(is_still_wanted)
            }
            Publisher::Loose(loose) => loose.publish(runs),
            Publisher::Unnamed => Ok(()),
        }
    }
}
