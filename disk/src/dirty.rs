//! Which parts of a disk have changed: since a capture's last pass, or since the last increment.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::POISONED;
use crate::error::{Error, Result};
use crate::layout::{SUBCLUSTER, round_down};

#[derive(Default)]
pub(crate) struct DirtyRanges {
    /// Whether `changed` is `Some`, so that a disk with no capture never takes the lock.
    active: AtomicBool,
    /// The end of each range by its start. Ranges are whole subclusters, and never touch.
    changed: Mutex<Option<BTreeMap<u64, u64>>>,
}

impl DirtyRanges {
    /// Starts with all of a disk of `size` bytes counted as changed.
    pub(crate) fn start(&self, size: u64) -> Result<()> {
        let mut changed = self.changed.lock().expect(POISONED);
        if changed.is_some() {
            return Err(Error::Invalid(
                "the disk is already being captured; finish or drop that capture first".into(),
            ));
        }
        *changed = Some(BTreeMap::from([(0, size.next_multiple_of(SUBCLUSTER))]));
        self.active.store(true, Ordering::SeqCst);
        Ok(())
    }

    pub(crate) fn stop(&self) {
        let mut changed = self.changed.lock().expect(POISONED);
        self.active.store(false, Ordering::Relaxed);
        *changed = None;
    }

    /// Records a change after it has finished, so that a pass which copied half of it is repeated.
    ///
    /// A change that finds no capture here is thus already in place for the first pass. The map's
    /// lock orders the two, or for an overwrite the kernel's locks on the file.
    pub(crate) fn record(&self, range: Range<u64>) {
        if !self.active.load(Ordering::Relaxed) || range.is_empty() {
            return;
        }
        let Some(changed) = &mut *self.changed.lock().expect(POISONED) else { return };
        let mut start = round_down(range.start, SUBCLUSTER);
        let mut end = range.end.next_multiple_of(SUBCLUSTER);
        while let Some((&other_start, &other_end)) = changed.range(..=end).next_back()
            && other_end >= start
        {
            changed.remove(&other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        changed.insert(start, end);
    }

    /// The ranges that have changed so far.
    pub(crate) fn peek(&self) -> Vec<Range<u64>> {
        let changed = self.changed.lock().expect(POISONED);
        changed.iter().flatten().map(|(&start, &end)| start..end).collect()
    }

    /// Takes the ranges that have changed so far, which the caller must then copy.
    pub(crate) fn take(&self) -> Vec<Range<u64>> {
        let changed = self.changed.lock().expect(POISONED).as_mut().map(std::mem::take);
        changed.into_iter().flatten().map(|(start, end)| start..end).collect()
    }
}
