//! The writable top layer: copy-on-write, and the order of writes that survives a crash.
//!
//! Two rules make it safe. A table reaches the file only after an `fdatasync` has covered the
//! data and refcounts that it points to. And a cluster of the file, once given to a place on the
//! disk, stays with that place, so no late write or stale table can show its bytes elsewhere.
//!
//! Locks are taken in this order: a cluster's, `write_back`, `allocator`, the map's.

use std::fs::File;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use vm_memory::VolatileSlice;
use vm_memory::bitmap::BitmapSlice;

use crate::allocator::Allocator;
use crate::buffers::Buffers;
use crate::error::Result;
use crate::file::{DataFile, Wait};
use crate::header::{BackingName, HeaderBlock, LayerInfo};
use crate::layer::{Layer, Source, Stack};
use crate::layout::{
    CLUSTER, Content, Layout, SUBCLUSTER, cluster_pieces, round_down, subcluster_mask,
};
use crate::map::ClusterMap;
use crate::{LayerId, POISONED, sys};

/// How many pages of tables (4 MiB in all) may wait for a flush before a write stores them.
const MAX_UNWRITTEN: usize = 1024;
const CLUSTER_LOCKS: usize = 32;

pub(crate) struct PrivateLayer {
    pub(crate) layer: Layer,
    parent: LayerInfo,
    backing_name: BackingName,
    /// `None` until the file has a header.
    allocator: Mutex<Option<Allocator>>,
    /// Held while subclusters change state. Clusters share locks by their number.
    cluster_locks: [Mutex<()>; CLUSTER_LOCKS],
    /// Keeps an older copy of a table from being written over a newer one, and a flush from
    /// finishing while another thread is still writing its changes.
    write_back: Mutex<()>,
}

impl PrivateLayer {
    /// An empty layer. The file is not touched before the first change or flush.
    pub(crate) fn new(file: File, parent: LayerInfo, backing_name: BackingName) -> Self {
        Self {
            layer: Layer { file: DataFile::new(file), map: ClusterMap::empty() },
            parent,
            backing_name,
            allocator: Mutex::new(None),
            cluster_locks: Default::default(),
            write_back: Mutex::new(()),
        }
    }

    /// Takes over the tables in the file, and repairs what a crash may have left.
    pub(crate) fn recover(&mut self, file_len: u64, position: usize) -> Result<()> {
        let layout = Layout::new(self.parent.size);
        let mut allocator = Allocator::scan(self.file(), file_len, layout, position)?;
        allocator.write_all(self.file())?;
        self.layer.map = ClusterMap::stored(layout.bounds(allocator.file_len()), position, None);
        self.allocator = Mutex::new(Some(allocator));
        Ok(())
    }

    pub(crate) fn write(
        &self,
        lower: &[Layer],
        mut offset: u64,
        mut buffers: Buffers<'_, impl BitmapSlice>,
    ) -> Result<()> {
        let end = offset + buffers.len();
        while offset < end {
            offset += match self.layer.run(offset..end, Wait::Yes)? {
                (Content::Data(host), len) => {
                    self.layer.file.write(host, buffers.take(len))?;
                    len
                }
                (_, len) => {
                    let len = len.min(CLUSTER - offset % CLUSTER);
                    self.write_new(lower, offset..offset + len, buffers.take(len))?;
                    len
                }
            };
        }
        Ok(())
    }

    /// Writes to subclusters of one cluster that this layer did not hold a moment ago.
    fn write_new(
        &self,
        lower: &[Layer],
        piece: Range<u64>,
        buffers: Buffers<'_, impl BitmapSlice>,
    ) -> Result<()> {
        let _cluster = self.begin_change(piece.start)?;
        let entry = self.with_allocator(|allocator| {
            self.layer.map.place(self.file(), allocator, piece.start)
        })?;

        let (head, _, tail) = split_at_subclusters(&piece);
        for edge in [head, tail] {
            if !edge.is_empty() && entry.data & subcluster_mask(&edge) == 0 {
                let start = round_down(edge.start, SUBCLUSTER);
                self.copy_up(lower, start, entry.host + start % CLUSTER)?;
            }
        }
        self.layer.file.write(entry.host + piece.start % CLUSTER, buffers)?;
        self.layer.map.mark_data(&piece);
        Ok(())
    }

    /// Copies what the disk shows in the subcluster at `offset` to `host` in this layer's file.
    fn copy_up(&self, lower: &[Layer], offset: u64, host: u64) -> Result<()> {
        let mut bytes = [0; SUBCLUSTER as usize];
        let slices = [VolatileSlice::from(&mut bytes[..])];
        self.over(lower).read(offset, Buffers::new(&slices), Wait::Yes)?;
        self.layer.file.write(host, Buffers::new(&slices))
    }

    pub(crate) fn discard(&self, lower: &[Layer], range: Range<u64>) -> Result<()> {
        let (_, whole, _) = split_at_subclusters(&range);
        self.zero_subclusters(lower, whole, true)
    }

    pub(crate) fn write_zeroes(
        &self,
        lower: &[Layer],
        range: Range<u64>,
        may_unmap: bool,
    ) -> Result<()> {
        let (head, whole, tail) = split_at_subclusters(&range);
        let mut zeros = [0; SUBCLUSTER as usize];
        for edge in [head, tail] {
            let slices = [VolatileSlice::from(&mut zeros[..(edge.end - edge.start) as usize])];
            self.write(lower, edge.start, Buffers::new(&slices))?;
        }
        self.zero_subclusters(lower, whole, may_unmap)
    }

    fn zero_subclusters(&self, lower: &[Layer], range: Range<u64>, unmap: bool) -> Result<()> {
        self.over(lower).walk(range, Wait::Yes, |extent, source| match source {
            // Discarding all of a large, empty disk, as mkfs does, must not build its tables.
            Source::Absent | Source::Zero => Ok(()),
            Source::File(..) => {
                cluster_pieces(extent).try_for_each(|piece| self.zero_piece(piece, unmap))
            }
        })
    }

    fn zero_piece(&self, piece: Range<u64>, unmap: bool) -> Result<()> {
        let _cluster = self.begin_change(piece.start)?;
        self.with_allocator(|allocator| {
            self.layer.map.prepare(self.file(), allocator, piece.start)
        })?;
        let entry = self.layer.map.mark_zero(&piece);
        if unmap && entry.host != 0 {
            let host = entry.host + piece.start % CLUSTER;
            sys::punch_hole(self.file(), &(host..host + (piece.end - piece.start)))?;
        }
        Ok(())
    }

    pub(crate) fn flush(&self) -> Result<()> {
        // Even an untouched layer gets its header, so that other tools can open it from now on.
        self.with_allocator(|_| Ok(()))?;
        self.write_tables()?;
        self.layer.file.sync()
    }

    /// Writes the tables with no sync, which is enough while the host's cache lasts.
    pub(crate) fn flush_to_cache(&self) -> Result<()> {
        self.write_tables_after(|| Ok(()))
    }

    /// Writes the tables that changed, once all that they point to is durable.
    fn write_tables(&self) -> Result<()> {
        self.write_tables_after(|| self.layer.file.sync())
    }

    fn write_tables_after(&self, barrier: impl FnOnce() -> Result<()>) -> Result<()> {
        let _write_back = self.write_back.lock().expect(POISONED);
        // A copy, because entries that change during the sync point to data that it may miss.
        let changes = self.layer.map.take_changes();
        if changes.is_empty() {
            return Ok(());
        }
        self.with_allocator(|allocator| allocator.write(self.file()))
            .and_then(|()| barrier())
            .and_then(|()| changes.write(self.file()))
            .inspect_err(|_| self.layer.map.return_changes(&changes))
    }

    /// Writes the tables out if too many have changed, and locks the cluster at `offset`.
    fn begin_change(&self, offset: u64) -> Result<MutexGuard<'_, ()>> {
        if self.layer.map.unwritten() >= MAX_UNWRITTEN {
            self.write_tables()?;
        }
        Ok(self.cluster_locks[(offset / CLUSTER) as usize % CLUSTER_LOCKS].lock().expect(POISONED))
    }

    fn with_allocator<T>(&self, action: impl FnOnce(&mut Allocator) -> Result<T>) -> Result<T> {
        match &mut *self.allocator.lock().expect(POISONED) {
            Some(allocator) => action(allocator),
            unformatted => action(unformatted.insert(self.format()?)),
        }
    }

    fn format(&self) -> Result<Allocator> {
        let LayerInfo { id: parent, size, .. } = self.parent;
        let info =
            LayerInfo { id: LayerId::random()?, parent: Some(parent), size, immutable_len: None };
        HeaderBlock::encode(&info, Some(&self.backing_name)).write(self.file())?;
        // Otherwise a crash could leave data with no header, and that would look like a raw
        // image given by mistake, which must not be overwritten.
        self.layer.file.sync()?;
        let mut allocator = Allocator::new(Layout::new(size));
        allocator.write_all(self.file())?;
        Ok(allocator)
    }

    fn over<'a>(&'a self, lower: &'a [Layer]) -> Stack<'a> {
        Stack { lower, top: Some(&self.layer) }
    }

    fn file(&self) -> &File {
        self.layer.file.as_file()
    }
}

impl Drop for PrivateLayer {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // A failure loses only unflushed writes. Callers who need to know flush first.
            let _ = self.write_tables();
        }
    }
}

/// Splits a range into its whole subclusters and what lies before and after them.
fn split_at_subclusters(range: &Range<u64>) -> (Range<u64>, Range<u64>, Range<u64>) {
    let start = range.start.next_multiple_of(SUBCLUSTER).min(range.end);
    let end = round_down(range.end, SUBCLUSTER).max(start);
    (range.start..start, start..end, end..range.end)
}
