//! Suspends a sandbox, and resumes it when it is asked to or is used.

use std::fs;
use std::sync::Arc;

use calve_home::Directory;
use calve_protocol::control::{Activity, Request, SavedCost};
use calve_store::Store;

use super::doorway;
use super::transition::Transition;
use crate::connection::Waker;
use crate::error::from_store;
use crate::{Error, Home, Phase, Progress, Result, Sandbox};

impl Sandbox {
    /// Saves what has changed in the sandbox, and ends its VM. It then holds no RAM, and outlasts a
    /// restart of the host. If this fails, the sandbox runs on.
    ///
    /// It must be [detached](Self::detach). Any use of its guest [resumes](Self::resume) it, and so
    /// does a connection to a published port. A command that is under way loses its connection with
    /// [`Error::Interrupted`], and goes on as a detached process.
    ///
    /// ```no_run
    /// let sandbox = calve_sandbox::Home::from_env()?.open("agent")?;
    /// sandbox.suspend()?;
    /// assert!(sandbox.info().is_suspended);
    /// sandbox.command("true").status()?;
    /// # Ok::<(), calve_sandbox::Error>(())
    /// ```
    pub fn suspend(&self) -> Result<()> {
        let transition = self.transition()?;
        let suspended = match transition.record.info.is_suspended {
            true => Ok(()),
            false => suspend(transition, None, false).map(drop),
        };
        suspended.and_then(|()| self.await_doorway())
    }

    /// As [`Self::suspend`], and also pushes that instant to `s3://BUCKET/NAME` or
    /// `file:///DIRECTORY/NAME`, from where [`Builder::resume`](crate::Builder::resume) takes it on
    /// any host. The sandbox stays here too, with its checkpoints and logs, until it is removed.
    pub fn suspend_to(&self, url: &str, progress: impl Fn(Progress) + Sync) -> Result<()> {
        let store_error = |error| from_store(url, error);
        let store = url.parse().and_then(Store::from_env).map_err(store_error)?;
        let pushed = suspend(self.transition()?, None, true).and_then(|transition| {
            let snapshot = transition.states.export();
            let report = |done_bytes, total_bytes| {
                progress(Progress { phase: Phase::Uploading, done_bytes, total_bytes });
            };
            let pushed = calve_store::push(&snapshot, &store, false, &report);
            let _ = fs::remove_dir_all(snapshot);
            pushed.map(drop).map_err(store_error)
        });
        pushed.and(self.await_doorway())
    }

    /// Lets a suspended sandbox go on, with the name, address, ports, shares, limits and processes
    /// that it had. Its clock is set and its kernel reseeded. If this fails, it stays suspended.
    pub fn resume(&self) -> Result<()> {
        self.transition()?.wake()?;
        self.start_attendant()
    }

    pub(super) fn transition(&self) -> Result<Transition<'_>> {
        Transition::begin(&self.home, &self.connection.directory, self.name())
    }

    /// Waits until a connection to a published port would wake the sandbox.
    fn await_doorway(&self) -> Result<()> {
        self.start_attendant()?;
        doorway::await_open(&self.connection.directory);
        Ok(())
    }
}

/// Suspends the sandbox, unless it has been used since `idle_since`.
pub(super) fn suspend(
    mut transition: Transition<'_>,
    idle_since: Option<Activity>,
    exports: bool,
) -> Result<Transition<'_>> {
    transition.wake()?;
    if !transition.record.info.is_detached {
        return Err(Error::Config(format!(
            "only a detached sandbox can be suspended, and {:?} would end with the program that \
             started it",
            transition.name()
        )));
    }
    transition.request::<Option<SavedCost>>(&Request::Suspend { idle_since, exports })?;
    Ok(transition)
}

impl Home {
    /// What a connection calls when it finds nobody at one of the sandbox's sockets.
    pub(crate) fn waker(&self, directory: &Arc<Directory>, name: &str) -> Waker {
        let (home, directory, name) = (self.clone(), directory.clone(), name.to_owned());
        Waker::new(move || {
            let mut transition = Transition::begin(&home, &directory, &name)?;
            if transition.record.info.is_suspended {
                transition.wake()?;
                home.start_attendant(&directory, &transition.record)?;
            }
            Ok(transition.states)
        })
    }
}
