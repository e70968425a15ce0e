//! The disk that a detached sandbox keeps when its VM ends: booting it, and reaching its files.

use std::ffi::OsStr;

use calve_home::saved::Place;

use super::transition::Transition;
use crate::error::During;
use crate::start::{Purpose, Successor};
use crate::{Error, Result, Sandbox};

impl Sandbox {
    /// Boots a sandbox that has stopped, on the disk that it left. It keeps its name, settings, logs
    /// and checkpoints. Unless `main` is empty, that is the program and the arguments of its new
    /// main process.
    ///
    /// It gets the kernel that it was booted with. A clone gets the default kernel.
    pub fn boot(&self, main: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        let transition = self.transition()?;
        if transition.record.stop().is_none() {
            let state = if transition.record.info.is_suspended { "suspended" } else { "running" };
            let name = transition.name();
            return Err(Error::Config(format!(
                "the sandbox {name:?} has not stopped; it is {state}"
            )));
        }
        transition.check_deadline()?;
        let (successor, guest) = self.boot_disk(&transition, Purpose::Boot)?;
        let mut main = main.into_iter();
        if let Some(program) = main.next() {
            guest.command(program).args(main).start_main()?;
        }
        successor.commit()?;
        self.start_attendant()
    }

    /// Calls `work` with a handle that can reach the sandbox's files, even if it has stopped.
    ///
    /// Its disk is then booted for the length of the call, in a jailed VM with no network and no
    /// shares, because the host must not parse a guest's file system. Other users of the sandbox
    /// wait meanwhile, so `work` must use only the handle that it is given.
    pub fn with_files<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        if self.info().stop_reason.is_none() {
            return work(self);
        }
        let transition = self.transition()?;
        if transition.record.stop().is_none() {
            drop(transition);
            return work(self);
        }
        let (_successor, guest) = self.boot_disk(&transition, Purpose::ReachFiles)?;
        let outcome = work(&guest);
        let synced = guest.connection.agent().trim(None);
        let synced = synced.map_err(crate::error::from_agent);
        outcome.and_then(|value| synced.map(|()| value))
    }

    fn boot_disk(
        &self,
        transition: &Transition<'_>,
        purpose: Purpose,
    ) -> Result<(Successor, Self)> {
        // Its supervisor stores the disk last of all.
        let waited = self.connection.directory.wait_until_dead();
        waited.during(|| format!("wait for {:?} to end", transition.name()))?;
        let Some(state) = transition.load(Place::Stopped)? else {
            let reason = transition.record.info.stop_reason.as_deref().unwrap_or_default();
            return Err(Error::Config(format!(
                "the sandbox {:?} has stopped ({reason}), and left no disk",
                transition.name()
            )));
        };
        let successor = transition.replace_vm(state, purpose)?;
        let connection = successor.connection();
        Ok((
            successor,
            Self { home: self.home.clone(), connection, image_command: Default::default() },
        ))
    }
}
