//! Checkpoints of a sandbox, and rolling it back or forward to them.

use std::time::SystemTime;

use calve_home::saved::{Place, SavedStates};
use calve_protocol::control::{Request, SavedCost};
use calve_protocol::printable;

use crate::error::from_protocol;
use crate::start::Purpose;
use crate::{Error, Result, Sandbox};

/// An instant of a sandbox that it can be rolled back to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// Its name among the sandbox's checkpoints.
    pub tag: String,
    /// When it was taken.
    pub created: SystemTime,
    /// The disk space that it took. It shares the rest of its RAM and its disk with earlier ones,
    /// and later ones may share this.
    pub stored_bytes: u64,
}

impl Sandbox {
    /// Saves the RAM, devices and disk as of one instant, under a `tag` that the sandbox does not
    /// have yet. Only what has changed since it was last saved or restored is stored. The sandbox
    /// pauses briefly and keeps running, and its checkpoints are removed with it.
    ///
    /// ```no_run
    /// let sandbox = calve_sandbox::Builder::from_snapshot("py.snap").start()?;
    /// sandbox.checkpoint("clean")?;
    /// for episode in 0..1000 {
    ///     sandbox.command("python3").args(["episode.py", &episode.to_string()]).status()?;
    ///     sandbox.rollback("clean")?;
    /// }
    /// # Ok::<(), calve_sandbox::Error>(())
    /// ```
    pub fn checkpoint(&self, tag: &str) -> Result<Checkpoint> {
        let mut transition = self.transition()?;
        transition.states.has(Place::Checkpoint(tag)).map_err(from_protocol)?;
        transition.wake()?;
        let SavedCost { cost, created, stored_bytes } =
            transition.request(&Request::Checkpoint { tag: tag.into() })?;
        for warning in cost.warnings {
            log::warn!("{}", printable(warning));
        }
        self.start_attendant()?;
        Ok(Checkpoint { tag: tag.into(), created, stored_bytes })
    }

    /// Puts the RAM, processes and disk back as they were at a checkpoint, and reseeds the guest as
    /// a clone is. The sandbox keeps its name, address, ports, settings, logs and all its checkpoints.
    ///
    /// It works on a sandbox that hangs, is suspended or has stopped. If it fails, the sandbox is as
    /// it was. A command that is under way fails with [`Error::Interrupted`].
    ///
    /// Going back to the same checkpoint again is fastest for a sandbox with no network, ports or
    /// shares, whose VMM then resets the guest in place.
    pub fn rollback(&self, tag: &str) -> Result<()> {
        let transition = self.transition()?;
        transition.check_deadline()?;
        if transition.rewind(tag) {
            drop(transition);
            return self.start_attendant();
        }
        let state = transition.load(Place::Checkpoint(tag))?.ok_or_else(|| self.lacks(tag))?;
        let rolled_back =
            transition.replace_vm(state, Purpose::Rollback).and_then(|it| it.commit());
        let was_running = transition.is_running();
        drop(transition);
        if rolled_back.is_err() && was_running {
            // This waits until the old VM is back.
            let _ = self.transition();
        }
        rolled_back.and(self.start_attendant())
    }

    /// Its checkpoints, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        let Some(states) = SavedStates::open(&self.connection.directory).map_err(from_protocol)?
        else {
            return Ok(Vec::new());
        };
        let all = states.checkpoints().map_err(from_protocol)?.into_iter();
        Ok(all
            .map(|(tag, it)| Checkpoint { tag, created: it.created, stored_bytes: it.stored_bytes })
            .collect())
    }

    /// Deletes a checkpoint, and frees what neither the sandbox nor another checkpoint needs.
    pub fn delete_checkpoint(&self, tag: &str) -> Result<()> {
        let deleted = self.transition()?.states.delete(Place::Checkpoint(tag));
        if deleted.map_err(from_protocol)? { Ok(()) } else { Err(self.lacks(tag)) }
    }

    fn lacks(&self, tag: &str) -> Error {
        Error::NoCheckpoint { sandbox: self.name().into(), tag: tag.into() }
    }
}
