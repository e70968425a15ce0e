//! Finds dirty pages: those that the guest writes, which KVM logs, and those that devices write,
//! which it misses. Nothing is logged until a snapshot needs it.

use std::sync::Arc;

use calve_arch::{Platform, Vm};
use calve_memory::{PageSet, Ram};

use crate::Result;

pub(crate) struct DirtyLog {
    vm: Arc<Vm>,
    platform: Arc<Platform>,
    is_on: bool,
    /// Whether KVM's log outlasts a snapshot. While nobody clears it, it costs only huge pages.
    keeps_kvm_log: bool,
    /// What was dirtied since [`Self::set_checkpoint`], as far as the logs have been read.
    since_checkpoint: Option<PageSet>,
}

impl DirtyLog {
    pub(crate) fn new(vm: Arc<Vm>, platform: Arc<Platform>, keeps_kvm_log: bool) -> Self {
        Self { vm, platform, is_on: false, keeps_kvm_log, since_checkpoint: None }
    }

    /// Starts the logs, or stops them unless there is a checkpoint.
    pub(crate) fn set(&mut self, is_wanted: bool) -> Result<()> {
        let is_wanted = is_wanted || self.since_checkpoint.is_some();
        if is_wanted == self.is_on {
            // A log that stays on starts from empty too.
            return self.take().map(drop);
        }
        // After a failure KVM may log only some of RAM, which is as good as none.
        self.is_on = false;
        for device in self.platform.virtio() {
            device.set_dirty_logging(is_wanted);
        }
        if is_wanted || !self.keeps_kvm_log {
            self.vm.set_dirty_logging(is_wanted)?;
        }
        self.is_on = is_wanted;
        Ok(())
    }

    /// The pages dirtied since the last call. Those of requests in flight come when they end.
    pub(crate) fn take(&mut self) -> Result<PageSet> {
        self.read(true)
    }

    /// Like [`Self::take`] for a last call, which spares the guest a fault on each of those pages.
    pub(crate) fn take_last(&mut self) -> Result<PageSet> {
        self.read(false)
    }

    fn read(&mut self, clears: bool) -> Result<PageSet> {
        if !self.is_on {
            return Ok(PageSet::default());
        }
        let mut pages = self.vm.dirty_pages(clears)?;
        for device in self.platform.virtio() {
            pages.merge(&device.take_dirty_pages());
        }
        if let Some(since_checkpoint) = &mut self.since_checkpoint {
            since_checkpoint.merge(&pages);
        }
        Ok(pages)
    }

    /// Logs from this instant on, for [`Self::since_checkpoint`]. The machine must be paused.
    pub(crate) fn set_checkpoint(&mut self) -> Result<()> {
        self.set(true)?;
        self.take()?;
        self.since_checkpoint = Some(PageSet::default());
        Ok(())
    }

    /// Before the first checkpoint, the page map knows all that was ever dirtied.
    pub(crate) fn since_checkpoint(&mut self, ram: &Ram) -> Result<PageSet> {
        self.take()?;
        self.known_since_checkpoint(ram)
    }

    /// The same, and leaves KVM's log as it is.
    pub(crate) fn peek_since_checkpoint(&mut self, ram: &Ram) -> Result<PageSet> {
        self.take_last()?;
        self.known_since_checkpoint(ram)
    }

    fn known_since_checkpoint(&self, ram: &Ram) -> Result<PageSet> {
        match &self.since_checkpoint {
            Some(pages) => Ok(pages.clone()),
            None => Ok(ram.dirty_pages()?),
        }
    }

    /// Takes the devices that have replaced the old ones, once RAM is as it was at the checkpoint.
    /// KVM's log is not cleared, so the guest writes to the same pages again without a fault.
    pub(crate) fn rewind(&mut self, platform: Arc<Platform>) {
        for device in platform.virtio() {
            device.set_dirty_logging(self.is_on);
        }
        self.platform = platform;
        self.since_checkpoint.iter_mut().for_each(|pages| *pages = PageSet::default());
    }

    pub(crate) fn has_checkpoint(&self) -> bool {
        self.since_checkpoint.is_some()
    }
}
