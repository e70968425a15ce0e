//! Copies all that is above a disk's base into an immutable layer, for a snapshot. An increment
//! copies only what is above an earlier layer.
//!
//! It works like pre-copy of RAM: each pass copies what the guest has changed since the last one.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::file::Wait;
use crate::header::{BackingName, inspect};
use crate::immutable::Builder;
use crate::layer::{Source, Stack};
use crate::layout::cluster_pieces;
use crate::sys::Copying;
use crate::{Disk, LayerId, POISONED};

/// A capture in progress, from [`Disk::begin_capture`].
///
/// Dropping it abandons the capture, and leaves a file that is not a layer.
pub struct Capture {
    disk: Arc<Disk>,
    builder: Builder,
    backing_name: BackingName,
    parent: LayerId,
    /// How many of the disk's immutable layers the parent already shows.
    shared_layers: usize,
    is_increment: bool,
    /// What changes after the first pass is not on disk yet, and the guest may be paused for it.
    copying: Copying,
}

impl Disk {
    /// Starts to copy all that is above the base into the empty file `dest`, as an immutable layer.
    ///
    /// The disk stays usable, and has one capture at a time. `backing_name` is the base's path, as
    /// in [`Top::New`](crate::Top::New). The caller syncs `dest` before it publishes the file.
    pub fn begin_capture(self: &Arc<Self>, dest: File, backing_name: &str) -> Result<Capture> {
        let chain = self.require_chain("captured")?;
        chain.check_intact()?;
        let backing_name = BackingName::new(backing_name.into())?;
        let builder = Builder::new(dest, self.size())?;
        self.dirty.start(self.size())?;
        let (disk, parent) = (Arc::clone(self), chain.base_id);
        Ok(Capture {
            disk,
            builder,
            backing_name,
            parent,
            shared_layers: 1,
            is_increment: false,
            copying: Copying::MayShare,
        })
    }

    /// Like [`Self::begin_capture`], for a layer over `parent`. That must be one of the disk's own
    /// immutable layers, or an earlier increment of this very disk.
    ///
    /// Over the last increment, it holds only what has changed since then.
    pub fn begin_increment(
        self: &Arc<Self>,
        dest: File,
        parent: &File,
        backing_name: &str,
    ) -> Result<Capture> {
        let id_of = |file| {
            let info = inspect(file)?;
            info.map(|it| it.id).ok_or_else(|| Error::Invalid("the parent is not a layer".into()))
        };
        let mut capture = self.begin_capture(dest, backing_name)?;
        let lower = &self.require_chain("captured")?.lower;
        (capture.parent, capture.shared_layers) = (id_of(parent)?, lower.len());
        capture.is_increment = true;
        for (index, layer) in lower.iter().enumerate() {
            if id_of(layer.file.as_file())? == capture.parent {
                capture.shared_layers = index + 1;
            }
        }
        if *self.last_increment.lock().expect(POISONED) == Some(capture.parent) {
            self.dirty.take();
            self.since_increment.peek().into_iter().for_each(|range| self.dirty.record(range));
        }
        Ok(capture)
    }
}

impl Capture {
    /// Copies what has changed since the last pass, or at first all above the base, while other
    /// threads go on using the disk. Returns the bytes copied, not counting zeroed ranges.
    ///
    /// If a pass fails, its ranges are left for the next.
    pub fn copy_changes(&mut self) -> Result<u64> {
        let changed = self.disk.dirty.take();
        let copied = self.copy(&changed);
        self.copying = Copying::Buffered;
        copied.inspect_err(|_| changed.into_iter().for_each(|range| self.disk.dirty.record(range)))
    }

    /// Copies what has changed since the last pass, and completes the layer.
    ///
    /// No change may be in progress, and a flush that is in progress is waited for.
    pub fn finish(mut self) -> Result<LayerId> {
        self.copy_changes()?;
        let disk = &self.disk;
        disk.require_chain("captured")?.check_intact()?;
        let id = self.builder.finish(Some((self.parent, &self.backing_name)))?;
        if self.is_increment {
            disk.since_increment.stop();
            disk.since_increment.start(disk.size())?;
            disk.since_increment.take();
            *disk.last_increment.lock().expect(POISONED) = Some(id);
        }
        Ok(id)
    }

    fn copy(&mut self, ranges: &[Range<u64>]) -> Result<u64> {
        let Self { disk, builder, shared_layers, copying, .. } = self;
        let chain = disk.require_chain("captured")?;
        let above_parent = Stack { lower: &chain.lower[*shared_layers..], ..chain.stack() };
        let mut copied = 0;
        for range in ranges {
            let range = range.start..range.end.min(disk.size());
            above_parent.walk(range, Wait::Yes, |extent, source| match source {
                // Nothing ever becomes absent again, so no earlier pass has to be undone.
                Source::Absent => Ok(()),
                Source::Zero => {
                    cluster_pieces(extent).try_for_each(|piece| builder.add_zeros(&piece))
                }
                Source::File(file, offset) => {
                    cluster_pieces(extent.clone()).try_for_each(|piece| {
                        let from = offset + (piece.start - extent.start);
                        let (to, len) = (builder.add_data(&piece)?, piece.end - piece.start);
                        copied += len;
                        file.copy_by(*copying, from, (builder.file(), to), len)
                    })
                }
            })?;
        }
        // In every pass, so that the last one writes only the tables that it changed itself.
        builder.write_tables()?;
        Ok(copied)
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").field("disk", &self.disk).finish_non_exhaustive()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.disk.dirty.stop();
    }
}
