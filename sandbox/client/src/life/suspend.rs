//! Suspends a sandbox, and resumes it when it is asked to or is used.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use calve_home::Directory;
use calve_protocol::control::{Activity, Request, SavedCost};
use calve_store::Store;

use super::doorway::Doorway;
use super::transition::Transition;
use crate::connection::Waker;
use crate::error::from_store;
use crate::{Error, Home, Phase, Progress, Result, Sandbox};

const ATTENDANT_TIMEOUT: Duration = Duration::from_secs(10);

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
        let doorway = transition.open_doorway(Vec::new());
        match transition.record.info.is_suspended {
            true => drop(transition),
            false => drop(suspend(transition, None, false)?),
        }
        self.leave_ports_to_attendant(doorway)
    }

    /// As [`Self::suspend`], and also pushes that instant to `s3://BUCKET/NAME` or
    /// `file:///DIRECTORY/NAME`, from where [`Builder::resume`](crate::Builder::resume) takes it on
    /// any host. The sandbox stays here too, with its checkpoints and logs, until it is removed.
    pub fn suspend_to(&self, url: &str, progress: impl Fn(Progress) + Sync) -> Result<()> {
        let store_error = |error| from_store(url, error);
        let store = url.parse().and_then(Store::from_env).map_err(store_error)?;
        let mut transition = self.transition()?;
        transition.wake()?;
        let doorway = transition.open_doorway(Vec::new());
        let pushed = suspend(transition, None, true).and_then(|transition| {
            let snapshot = transition.states.export();
            let report = |done_bytes, total_bytes| {
                progress(Progress { phase: Phase::Uploading, done_bytes, total_bytes });
            };
            let pushed = calve_store::push(&snapshot, &store, false, &report);
            let _ = fs::remove_dir_all(snapshot);
            pushed.map(drop).map_err(store_error)
        });
        pushed.and(self.leave_ports_to_attendant(doorway))
    }

    /// Lets a suspended sandbox go on, with the name, address, ports, shares, limits and processes
    /// that it had. Its clock is set and its kernel reseeded. If this fails, it stays suspended.
    pub fn resume(&self) -> Result<()> {
        self.transition()?.wake()?;
        self.start_attendant()
    }

    /// Makes commands, files, connections and updates through this handle fail with
    /// [`Error::Suspended`], where they would [resume](Self::resume) the sandbox.
    #[must_use]
    pub fn without_waking(mut self) -> Self {
        let (home, directory) = (self.home.clone(), self.connection.directory.clone());
        let name = self.name().to_owned();
        self.connection.waker = Some(Waker::new(move || {
            let transition = Transition::begin(&home, &directory, &name)?;
            match transition.record.info.is_suspended {
                true => Err(Error::Suspended(name.clone())),
                false => Ok(transition.states),
            }
        }));
        self
    }

    pub(super) fn transition(&self) -> Result<Transition<'_>> {
        Transition::begin(&self.home, &self.connection.directory, self.name())
    }

    /// Holds the ports until a connection to one would wake the sandbox. The caller must not have
    /// the turn.
    pub(super) fn leave_ports_to_attendant(&self, doorway: Result<Option<Doorway>>) -> Result<()> {
        self.start_attendant()?;
        let problem = match doorway {
            _ if !self.connection.directory.is_suspended() => return Ok(()),
            Ok(None) => return Ok(()),
            Ok(Some(doorway)) if doorway.is_borrowed_within(ATTENDANT_TIMEOUT) => return Ok(()),
            Ok(Some(_)) => "no process has taken its ports over".into(),
            Err(error) => error.to_string(),
        };
        log::warn!("a connection cannot wake {:?} yet: {problem}", self.name());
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
