//! Copies all that is above a disk's base into an immutable layer, for a snapshot.
//!
//! It works like pre-copy of RAM: each pass copies what the guest has changed since the last one.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use crate::error::Result;
use crate::file::Wait;
use crate::header::BackingName;
use crate::immutable::Builder;
use crate::layer::{Source, Stack};
use crate::layout::cluster_pieces;
use crate::{Disk, LayerId};

/// A capture in progress, from [`Disk::begin_capture`].
///
/// Dropping it abandons the capture, and leaves a file that is not a layer.
pub struct Capture {
    disk: Arc<Disk>,
    builder: Builder,
    backing_name: BackingName,
}

impl Disk {
    /// Starts to copy all that is above the base into the empty file `dest`, as an immutable layer.
    ///
    /// The disk stays usable, and has one capture at a time. `backing_name` is the base's path, as
    /// in [`Top::New`](crate::Top::New). The caller syncs `dest` before it publishes the file.
    pub fn begin_capture(self: &Arc<Self>, dest: File, backing_name: &str) -> Result<Capture> {
        self.require_chain("captured")?.check_intact()?;
        let backing_name = BackingName::new(backing_name.into())?;
        let builder = Builder::new(dest, self.size())?;
        self.dirty.start(self.size())?;
        Ok(Capture { disk: Arc::clone(self), builder, backing_name })
    }
}

impl Capture {
    /// Copies what has changed since the last pass, or at first all above the base, while other
    /// threads go on using the disk. Returns the bytes copied, not counting zeroed ranges.
    ///
    /// If a pass fails, its ranges are left for the next.
    pub fn copy_changes(&mut self) -> Result<u64> {
        let changed = self.disk.dirty.take();
        self.copy(&changed)
            .inspect_err(|_| changed.into_iter().for_each(|range| self.disk.dirty.record(range)))
    }

    /// Copies what has changed since the last pass, and completes the layer.
    ///
    /// No change may be in progress, and a flush that is in progress is waited for.
    pub fn finish(mut self) -> Result<LayerId> {
        self.copy_changes()?;
        let chain = self.disk.require_chain("captured")?;
        chain.check_intact()?;
        self.builder.finish(Some((chain.base_id, &self.backing_name)))
    }

    fn copy(&mut self, ranges: &[Range<u64>]) -> Result<u64> {
        let Self { disk, builder, .. } = self;
        let chain = disk.require_chain("captured")?;
        let above_base = Stack { lower: &chain.lower[1..], ..chain.stack() };
        let mut copied = 0;
        for range in ranges {
            let range = range.start..range.end.min(disk.size());
            above_base.walk(range, Wait::Yes, |extent, source| match source {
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
                        file.copy(from, builder.file(), to, len)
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
