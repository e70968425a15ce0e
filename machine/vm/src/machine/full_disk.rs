//! Lets a guest's writes wait for space on the host, where they would otherwise fail.

use std::io::PipeWriter;
use std::sync::Arc;

use calve_devices::virtio::Block;

use super::Machine;
use crate::{Error, Result};

impl Machine {
    /// Has the drives hold back the requests that find the host's disk full, and try them again
    /// by themselves. A drive then writes a byte to `alarm`, once between two calls of
    /// [`Self::waits_for_space`].
    pub fn hold_writes_when_full(&self, alarm: PipeWriter) {
        let alarm = Arc::new(alarm);
        for device in self.platform.virtio() {
            device.with_block(|block| block.hold_when_full(alarm.clone()));
        }
    }

    /// Whether a drive is holding requests back.
    pub fn waits_for_space(&self) -> bool {
        let drives = self.platform.virtio().iter();
        drives.filter(|device| device.with_block(Block::waits_for_space) == Some(true)).count() > 0
    }

    /// Pauses the machine, and returns once each request that was held back has been tried again.
    pub fn pause_and_retry_writes(&mut self) -> Result<()> {
        self.pause()?;
        for device in self.platform.virtio() {
            device.with_block(Block::retry_held);
        }
        self.quiesce_devices();
        Ok(())
    }

    /// Fails if a drive is holding requests back, since no snapshot has a place for them.
    pub fn check_has_space(&self) -> Result<()> {
        if !self.waits_for_space() {
            return Ok(());
        }
        let operation = "save a guest whose writes are waiting for the host's disk".into();
        Err(Error::Io { operation, cause: rustix::io::Errno::NOSPC.into() })
    }
}
