//! Finds the pages that are written: by the guest, which KVM logs, and by devices, which it misses.
//! Nothing is logged until a snapshot needs it.

use calve_snapshot::memory::PageSet;

use crate::{Machine, Result};

#[derive(Default)]
pub(crate) struct Tracking {
    is_logging: bool,
    /// What was written since [`Machine::track_changes`], as far as the logs have been read.
    pub(crate) changes: Option<PageSet>,
}

impl Machine {
    /// Starts the logs, or stops them unless changes are being tracked.
    pub(crate) fn log_writes(&mut self, is_wanted: bool) -> Result<()> {
        let is_wanted = is_wanted || self.tracking.changes.is_some();
        if is_wanted != self.tracking.is_logging {
            // After a failure KVM may log only some of RAM, which is as good as none.
            self.tracking.is_logging = false;
            self.buses.virtio.iter().for_each(|device| device.log_writes(is_wanted));
            self.vm.log_writes(is_wanted)?;
            self.tracking.is_logging = is_wanted;
        }
        Ok(())
    }

    /// The pages written since the last call. Those of requests in flight come when they end.
    pub(crate) fn take_written(&mut self) -> Result<PageSet> {
        self.read_logs(true)
    }

    /// The same for a last call, which spares the guest a fault on each of those pages.
    pub(crate) fn take_last_written(&mut self) -> Result<PageSet> {
        self.read_logs(false)
    }

    fn read_logs(&mut self, clears: bool) -> Result<PageSet> {
        let mut pages = PageSet::default();
        if self.tracking.is_logging {
            pages = self.vm.written(clears)?;
            self.buses.virtio.iter().for_each(|device| pages.merge(&device.take_written()));
            self.tracking.changes.iter_mut().for_each(|changes| changes.merge(&pages));
        }
        Ok(pages)
    }

    /// Until tracking starts, the page map knows all that was ever written.
    pub(crate) fn changes(&mut self) -> Result<PageSet> {
        self.take_written()?;
        Ok(self.tracking.changes.clone().map_or_else(|| self.ram.written_pages(), Ok)?)
    }
}
