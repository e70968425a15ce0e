//! How far the download of a machine's RAM and disks has come, so that a snapshot can wait for the rest.

use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use calve_snapshot::{During, Result};

#[derive(Debug, Default)]
pub(crate) struct Download {
    progress: Mutex<Progress>,
    changed: Condvar,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Progress {
    /// A machine that is not streamed is always complete.
    #[default]
    Complete,
    Running,
    /// A thread is waiting for all of it.
    Awaited,
    /// The rest could not be fetched for that thread, for this reason.
    Stalled(String),
}

impl Download {
    pub(crate) fn set(&self, progress: Progress) {
        *self.lock() = progress;
        self.changed.notify_all();
    }

    pub(crate) fn is_complete(&self) -> bool {
        *self.lock() == Progress::Complete
    }

    pub(crate) fn is_awaited(&self) -> bool {
        *self.lock() == Progress::Awaited
    }

    /// Waits until the memory file and the disks' files may be read. Until then, a hole in one need
    /// not mean zeros.
    pub(crate) fn wait(&self) -> Result<()> {
        if self.is_complete() {
            return Ok(());
        }
        let mut progress = self.lock();
        if *progress != Progress::Complete {
            *progress = Progress::Awaited;
        }
        let progress = self.changed.wait_while(progress, |it| *it == Progress::Awaited);
        if let Progress::Stalled(reason) = &*progress.unwrap_or_else(PoisonError::into_inner) {
            let cause = io::Error::other(reason.clone());
            return Err(cause).during(|| "fetch the rest of the guest's RAM and disks");
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
