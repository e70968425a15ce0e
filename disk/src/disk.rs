//! The disk as a block device sees it.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use vm_memory::VolatileSlice;
use vm_memory::bitmap::BitmapSlice;

use crate::buffers::Buffers;
use crate::chain::Chain;
use crate::dirty::DirtyRanges;
use crate::error::{Error, Result};
use crate::file::{DataFile, Wait};
use crate::layer::{Layer, Source};
use crate::private::PrivateLayer;
use crate::{LayerId, Supplier, Top, sys};

/// A raw image or a chain of layers, which many threads may use at once.
///
/// Requests need no alignment. As on hardware, those that overlap and run at the same time take
/// effect in no particular order, and one that fails may have taken effect in part.
pub struct Disk {
    size: u64,
    storage: Storage,
    pub(crate) dirty: DirtyRanges,
    pub(crate) last_increment: Mutex<Option<LayerId>>,
    pub(crate) since_increment: DirtyRanges,
}

enum Storage {
    Raw { file: DataFile, read_only: bool },
    Layered(Box<Chain>),
}

/// Where changes go.
enum Target<'a> {
    Raw(&'a DataFile),
    Private(&'a PrivateLayer, &'a [Layer]),
}

impl Disk {
    /// A disk that is exactly the bytes of a regular file or a block device, whatever they are.
    pub fn raw(file: File, read_only: bool) -> Result<Self> {
        let size = sys::len(&file)?;
        Ok(Self::new(size, Storage::Raw { file: DataFile::new(file), read_only }))
    }

    /// A disk made of the immutable layers `lower`, base first, and `top` over them.
    ///
    /// Only headers are read, unless an existing top has tables to check.
    pub fn layered(lower: Vec<File>, top: Top) -> Result<Self> {
        Self::supplied(lower.into_iter().map(|file| (file, None)).collect(), top)
    }

    /// Like [`layered`](Self::layered), but a file that has a [`Supplier`] is still arriving.
    pub fn supplied(lower: Vec<(File, Option<Arc<dyn Supplier>>)>, top: Top) -> Result<Self> {
        let chain = Chain::open(lower, top)?;
        Ok(Self::new(chain.last_immutable.size, Storage::Layered(Box::new(chain))))
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The id of a layered disk's base.
    pub fn base_id(&self) -> Option<LayerId> {
        self.chain().map(|chain| chain.base_id)
    }

    /// The id of a layered disk's topmost immutable layer, which may be the base.
    pub fn last_immutable_id(&self) -> Option<LayerId> {
        self.chain().map(|chain| chain.last_immutable.id)
    }

    /// The file of a layered disk's base. If it has a [`Supplier`], parts of it may be missing.
    pub fn base_file(&self) -> Option<&File> {
        self.chain().map(|chain| chain.lower[0].file.as_file())
    }

    /// Fills `slices` from `offset` on, and marks them dirty in their bitmaps.
    pub fn read_at<B: BitmapSlice>(&self, offset: u64, slices: &[VolatileSlice<B>]) -> Result<()> {
        self.read(offset, slices, Wait::Yes)
    }

    /// Like [`read_at`](Self::read_at), but fails with [`Error::WouldBlock`] rather than wait for
    /// the storage, a lock or a table. The slices may then be partly filled.
    pub fn try_read_at<B: BitmapSlice>(
        &self,
        offset: u64,
        slices: &[VolatileSlice<B>],
    ) -> Result<()> {
        self.read(offset, slices, Wait::No)
    }

    /// Writes `slices` from `offset` on.
    pub fn write_at<B: BitmapSlice>(&self, offset: u64, slices: &[VolatileSlice<B>]) -> Result<()> {
        let buffers = Buffers::new(slices);
        self.change(offset, buffers.len(), |target, _| match target {
            Target::Raw(file) => file.write(offset, buffers),
            Target::Private(private, lower) => private.write(lower, offset, buffers),
        })
    }

    /// Makes every change that finished before this call durable.
    pub fn flush(&self) -> Result<()> {
        match self.target() {
            Ok(Target::Raw(file)) => file.sync(),
            Ok(Target::Private(private, _)) => private.flush(),
            Err(_) => Ok(()),
        }
    }

    /// Makes every change that finished before this call outlast this process, but not the host.
    pub fn flush_to_cache(&self) -> Result<()> {
        match self.target() {
            Ok(Target::Private(private, _)) => private.flush_to_cache(),
            Ok(Target::Raw(_)) | Err(_) => Ok(()),
        }
    }

    /// Gives storage back to the host where it can. Each byte then reads as zero or as before.
    pub fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.change(offset, len, |target, range| match target {
            Target::Raw(file) => sys::punch_hole(file.as_file(), &range).map(drop),
            Target::Private(private, lower) => private.discard(lower, range),
        })
    }

    /// Makes a range read as zeros. With `may_unmap`, its storage may go back to the host.
    pub fn write_zeroes(&self, offset: u64, len: u64, may_unmap: bool) -> Result<()> {
        self.change(offset, len, |target, range| match target {
            Target::Raw(file) => sys::write_zeroes(file.as_file(), range, may_unmap),
            Target::Private(private, lower) => private.write_zeroes(lower, range, may_unmap),
        })
    }

    /// Makes the empty file `dest` a sparse raw image of a layered disk with no change in progress.
    pub fn export_raw(&self, dest: &File) -> Result<()> {
        let chain = self.require_chain("exported")?;
        chain.check_intact()?;
        sys::require_empty(dest)?;
        sys::set_len(dest, self.size)?;
        chain.stack().walk(0..self.size, Wait::Yes, |extent, source| match source {
            Source::File(file, offset) => {
                file.copy(offset, dest, extent.start, extent.end - extent.start)
            }
            Source::Absent | Source::Zero => Ok(()),
        })
    }

    fn new(size: u64, storage: Storage) -> Self {
        Self {
            size,
            storage,
            dirty: DirtyRanges::default(),
            last_increment: Mutex::default(),
            since_increment: DirtyRanges::default(),
        }
    }

    fn change(
        &self,
        offset: u64,
        len: u64,
        apply: impl FnOnce(Target<'_>, Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let range = self.range(offset, len)?;
        let result = apply(self.target()?, range.clone());
        // Also after a failure, which may have taken effect in part.
        // A capture that begins between these two finds the change in the first.
        self.since_increment.record(range.clone());
        self.dirty.record(range);
        result
    }

    fn read<B: BitmapSlice>(
        &self,
        offset: u64,
        slices: &[VolatileSlice<B>],
        wait: Wait,
    ) -> Result<()> {
        let buffers = Buffers::new(slices);
        self.range(offset, buffers.len())?;
        let result = match &self.storage {
            Storage::Raw { file, .. } => file.read(offset, buffers, wait),
            Storage::Layered(chain) => chain.stack().read(offset, buffers, wait),
        };
        // Also after a failure, which may have filled some of them.
        for slice in slices {
            slice.bitmap().mark_dirty(0, slice.len());
        }
        result
    }

    fn range(&self, offset: u64, len: u64) -> Result<Range<u64>> {
        match offset.checked_add(len) {
            Some(end) if end <= self.size => Ok(offset..end),
            _ => Err(Error::OutOfRange { offset, len, size: self.size }),
        }
    }

    fn target(&self) -> Result<Target<'_>> {
        match &self.storage {
            Storage::Raw { file, read_only } => (!read_only).then_some(Target::Raw(file)),
            Storage::Layered(chain) => {
                chain.private.as_ref().map(|private| Target::Private(private, &chain.lower))
            }
        }
        .ok_or(Error::ReadOnly)
    }

    fn chain(&self) -> Option<&Chain> {
        match &self.storage {
            Storage::Raw { .. } => None,
            Storage::Layered(chain) => Some(chain),
        }
    }

    pub(crate) fn require_chain(&self, action: &str) -> Result<&Chain> {
        self.chain().ok_or_else(|| {
            Error::Invalid(format!("a raw disk cannot be {action}; import it as a base first"))
        })
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk")
            .field("size", &self.size)
            .field("read_only", &self.target().is_err())
            .field("base_id", &self.base_id())
            .finish_non_exhaustive()
    }
}
