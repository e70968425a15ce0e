//! A snapshot as open files, which is how it passes between processes.

use std::io;

use calve_snapshot::memory::{Extent, Image};
use serde::{Deserialize, Serialize};

use crate::error::{During, Result};
use crate::fd::Fd;

/// The files that a clone is restored from, all open for reading only.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotFds {
    /// The root disk, if the sandbox has one.
    pub disk: Option<DiskFds>,
    /// The state of the vCPUs and the devices.
    pub state: Fd,
    /// The guest's RAM.
    pub memory: MemoryFds,
}

/// A snapshot's root disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskFds {
    /// The image that the first sandbox of the family was booted from.
    pub base: Fd,
    /// What has been written over it since.
    pub layer: Fd,
    /// Later layers, each over the one before. Only a sandbox's own saved states have any.
    pub increments: Vec<Fd>,
}

impl DiskFds {
    /// Its files, from the base up.
    pub fn fds(&self) -> impl Iterator<Item = &Fd> {
        [&self.base, &self.layer].into_iter().chain(&self.increments)
    }
}

/// A snapshot's RAM: the parts of an [`Image`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemoryFds {
    /// The memory file of the full snapshot, and that of each diff over it.
    pub files: Vec<Fd>,
    /// The pages that come from the diffs.
    pub extents: Vec<Extent>,
}

impl MemoryFds {
    /// Shares the files of `image`.
    pub fn of(image: &Image) -> Self {
        let files = image.files().iter().cloned().map(Fd::from).collect();
        Self { files, extents: image.extents().into() }
    }

    /// Checks the extents, and puts the image back together.
    pub fn into_image(self) -> Result<Image> {
        let files: io::Result<_> = self.files.into_iter().map(Fd::into_file).collect();
        let files = files.during(|| "duplicate the fd of a memory file")?;
        Ok(Image::from_parts(files, self.extents)?)
    }
}

impl SnapshotFds {
    /// Every file: any disk's base and layers, the state, and then the memory files.
    pub fn fds(&self) -> impl Iterator<Item = &Fd> {
        let disk = self.disk.iter().flat_map(DiskFds::fds);
        disk.chain([&self.state]).chain(&self.memory.files)
    }

    /// The reverse of [`Self::fds`], for a disk with one layer. It is `None` if there are too few.
    pub(crate) fn from_fds(fds: Vec<Fd>, has_disk: bool, extents: Vec<Extent>) -> Option<Self> {
        let mut fds = fds.into_iter();
        let disk = if has_disk {
            Some(DiskFds { base: fds.next()?, layer: fds.next()?, increments: Vec::new() })
        } else {
            None
        };
        let state = fds.next()?;
        Some(Self { disk, state, memory: MemoryFds { files: fds.collect(), extents } })
    }
}
