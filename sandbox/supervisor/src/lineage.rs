//! The files that a sandbox was last saved to or restored from, over which its next save is a diff.
//!
//! Each save adds a file of RAM and a layer of disk. A restore has to open and map them all, so now
//! and then a save leaves the smallest out, and stores their content again in its own.

use std::cmp::Reverse;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use calve_home::saved::Layers;
use calve_protocol::Fd;
use calve_protocol::launch::VmSource;
use calve_protocol::snapshot::MemoryFds;
use calve_snapshot::SnapshotId;
use calve_snapshot::memory::{Extent, Image};

const MAX_LAYERS: usize = 12;

pub(crate) struct Lineage {
    pub(crate) layers: Layers,
    /// Those of a fork have never been synced.
    pub(crate) are_durable: bool,
    /// The disk's files when the VM started, which lie under its overlay.
    pub(crate) under_overlay: Vec<Fd>,
    pub(crate) family: Option<SnapshotId>,
    /// The directory in the cache, if they may still be arriving from a store.
    pub(crate) streamed_from: Option<PathBuf>,
    /// If the VM was restored from one of the sandbox's saved states, that one.
    pub(crate) origin: Option<Origin>,
}

/// A saved state that the VM can be rewound to.
pub(crate) struct Origin {
    /// Its file of vCPUs and devices, which no other state shares.
    pub(crate) state: File,
    pub(crate) layers: Layers,
    pub(crate) exit_code: Option<i32>,
    /// Whether the lineage has had other files since.
    pub(crate) is_superseded: bool,
}

impl Lineage {
    /// It shares no fd with `source`, since the worker keeps those open.
    pub(crate) fn of(
        source: &VmSource,
        image: Option<&Image>,
        are_durable: bool,
    ) -> io::Result<Self> {
        let restore = match source {
            VmSource::Boot(_) => None,
            VmSource::Restore(restore) => Some(restore),
        };
        let memory = image.map(MemoryFds::of);
        let disk = source.disk_files().into_iter().map(|fd| fd.file().try_clone().map(Fd::new));
        let disk = disk.collect::<io::Result<Vec<_>>>()?;
        let layers = Layers { memory, disk };
        let saved = restore.filter(|it| it.is_saved_state);
        let state = saved.map(|it| it.snapshot.state.file().try_clone()).transpose()?;
        Ok(Self {
            under_overlay: layers.disk.clone(),
            origin: state.map(|state| Origin {
                state,
                layers: layers.clone(),
                exit_code: None,
                is_superseded: false,
            }),
            layers,
            are_durable,
            family: restore.and_then(|it| Some(it.working_sets.cache.as_ref()?.1)),
            streamed_from: restore.and_then(|it| Some(it.streamed_from.as_ref()?.to_path_buf())),
        })
    }

    /// Those of its files that the next save is a diff over.
    pub(crate) fn to_build_on(&self) -> Layers {
        let Layers { memory, mut disk } = self.layers.clone();
        let size = |fd: &Fd| fd.file().metadata().map_or(0, |it| it.blocks());
        disk.truncate(disk_layers_to_keep(&Vec::from_iter(disk.iter().map(size))));
        Layers { memory: memory.map(thin_memory), disk }
    }
}

/// Leaves out the diffs that supply no page and, if there are still many, the smaller half. Any
/// image will do as a parent, because a diff is made by comparing pages.
fn thin_memory(MemoryFds { files, extents }: MemoryFds) -> MemoryFds {
    let mut pages = vec![0; files.len()];
    for extent in &extents {
        pages[extent.file] += extent.pages.end - extent.pages.start;
    }
    let mut kept: Vec<_> = (1..files.len()).filter(|&file| pages[file] > 0).collect();
    if kept.len() + 1 >= MAX_LAYERS {
        kept.sort_by_key(|&file| Reverse(pages[file]));
        kept.truncate(MAX_LAYERS / 2);
    }
    kept.insert(0, 0);
    let renumber = |Extent { pages, file }| {
        Some(Extent { pages, file: kept.iter().position(|&other| other == file)? })
    };
    let extents = extents.into_iter().filter_map(renumber).collect();
    MemoryFds { files: kept.iter().map(|&file| files[file].clone()).collect(), extents }
}

/// How many of a disk's files to build on, given their sizes from the base up. A layer is stored
/// again only with others that are as large together, so that happens ever more rarely to it.
fn disk_layers_to_keep(sizes: &[u64]) -> usize {
    if sizes.len() < MAX_LAYERS {
        return sizes.len();
    }
    let outweighs_the_rest = |&index: &usize| sizes[index] > sizes[index + 1..].iter().sum();
    (1..MAX_LAYERS - 3).rev().find(outweighs_the_rest).unwrap_or(0) + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_equal_layers_are_each_stored_only_a_few_times() {
        let (mut sizes, mut stored) = (vec![1 << 20], 0);
        for _ in 0..1000 {
            let merged: u64 = sizes.drain(disk_layers_to_keep(&sizes)..).sum();
            sizes.push(merged + 1);
            stored += merged + 1;
            assert!(sizes.len() <= MAX_LAYERS);
        }
        assert!(stored < 10_000, "{stored}");
    }

    #[test]
    fn thinning_keeps_the_flat_file_and_the_largest_diffs_with_their_own_pages() {
        let file_of_len = |len| {
            let file = tempfile::tempfile().unwrap();
            file.set_len(len).unwrap();
            Fd::new(file)
        };
        let extent = |file: u64| Extent { pages: 100 * file..101 * file, file: file as usize };
        let files = (0..20).map(file_of_len).collect();
        let thin = thin_memory(MemoryFds { files, extents: (1..15).map(extent).collect() });
        let len = |file: usize| thin.files[file].file().metadata().unwrap().len();
        assert_eq!((thin.files.len(), len(0)), (MAX_LAYERS / 2 + 1, 0));
        let found: Vec<_> = thin.extents.iter().map(|it| (it.pages.start, len(it.file))).collect();
        assert_eq!(found, Vec::from_iter((9..15).map(|file| (100 * file, file))));
    }
}
