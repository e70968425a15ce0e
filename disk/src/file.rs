//! A file that serves a guest's requests. It remembers a failed sync, and a lack of `RWF_NOWAIT`.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use vm_memory::bitmap::BitmapSlice;

use crate::POISONED;
use crate::buffers::{Buffers, Transfer};
use crate::error::{Error, Result};
use crate::supplier::Supplier;
use crate::sys::{self, Call};

/// Whether a read may wait for the storage, a lock or a table.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    Yes,
    No,
}

pub(crate) struct DataFile {
    file: File,
    supplier: Option<Arc<dyn Supplier>>,
    lacks_nowait: AtomicBool,
    /// Linux reports a failed writeback to one `fdatasync` only, and then forgets the pages.
    /// The lock is held across the call so that a second one cannot succeed in the meantime.
    /// Reads and writes never take it.
    sync_failure: Mutex<Option<Errno>>,
}

impl DataFile {
    pub(crate) fn new(file: File) -> Self {
        Self::supplied_by(file, None)
    }

    pub(crate) fn supplied_by(file: File, supplier: Option<Arc<dyn Supplier>>) -> Self {
        let lacks_nowait = AtomicBool::new(false);
        Self { file, supplier, lacks_nowait, sync_failure: Mutex::new(None) }
    }

    pub(crate) fn as_file(&self) -> &File {
        &self.file
    }

    pub(crate) fn read(
        &self,
        mut offset: u64,
        mut buffers: Buffers<'_, impl BitmapSlice>,
        wait: Wait,
    ) -> Result<()> {
        let transfer = match wait {
            Wait::Yes => Transfer::Read,
            Wait::No if self.lacks_nowait.load(Ordering::Relaxed) => return Err(Error::WouldBlock),
            Wait::No => Transfer::ReadCached,
        };
        if let Some(supplier) = &self.supplier {
            let range = offset..offset + buffers.len();
            match wait {
                Wait::Yes => supplier.wait_for(range),
                Wait::No if supplier.has(range) => {}
                Wait::No => return Err(Error::WouldBlock),
            }
        }
        while buffers.len() > 0 {
            match (buffers.transfer(transfer, &self.file, offset), wait) {
                // Some kernels return 0 for uncached data. A read that waits tells which it is.
                (Ok(0) | Err(Errno::AGAIN), Wait::No) => return Err(Error::WouldBlock),
                (Ok(0), Wait::Yes) => return Err(sys::truncated(offset)),
                (Ok(count), _) => offset += buffers.take(count).len(),
                (Err(errno), Wait::No) if sys::is_unsupported(errno) => {
                    self.lacks_nowait.store(true, Ordering::Relaxed);
                    return Err(Error::WouldBlock);
                }
                (Err(errno), _) => return Err(Error::io("read", errno)),
            }
        }
        Ok(())
    }

    /// Copies `len` bytes at `from` to `dest` at `to`.
    pub(crate) fn copy(&self, from: u64, dest: &File, to: u64, len: u64) -> Result<()> {
        self.copy_by(sys::Copying::MayShare, from, (dest, to), len)
    }

    /// The same, in a chosen way.
    pub(crate) fn copy_by(
        &self,
        copying: sys::Copying,
        from: u64,
        to: (&File, u64),
        len: u64,
    ) -> Result<()> {
        if let Some(supplier) = &self.supplier {
            supplier.wait_for(from..from + len);
        }
        sys::copy((&self.file, from), to, len, copying)
    }

    pub(crate) fn write(
        &self,
        mut offset: u64,
        mut buffers: Buffers<'_, impl BitmapSlice>,
    ) -> Result<()> {
        while buffers.len() > 0 {
            match buffers.transfer(Transfer::Write, &self.file, offset) {
                Ok(0) => return Err(Error::io("write", ErrorKind::WriteZero)),
                Ok(count) => offset += buffers.take(count).len(),
                Err(errno) => return Err(Error::io("write", errno)),
            }
        }
        Ok(())
    }

    /// Makes all earlier writes durable. After one failure it fails for good.
    pub(crate) fn sync(&self) -> Result<()> {
        let mut failure = self.sync_failure.lock().expect(POISONED);
        if failure.is_none() {
            *failure = Call::Sync.run(|| rustix::fs::fdatasync(&self.file)).err();
        }
        report_loss(*failure)
    }

    /// Fails if the file is known to have lost writes.
    pub(crate) fn check_intact(&self) -> Result<()> {
        report_loss(*self.sync_failure.lock().expect(POISONED))
    }
}

fn report_loss(failure: Option<Errno>) -> Result<()> {
    failure.map_or(Ok(()), |errno| Err(Error::DataLost { cause: errno.into() }))
}
