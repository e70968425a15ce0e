//! From a builder to a running sandbox. A [`Plan`] checks the builder and opens the files of a boot
//! or of a snapshot, and launching it hands them to a supervisor.

mod boot;
mod host_tools;
mod join;
mod launch;
mod linux;
mod plan;
mod pool;
mod pool_socket;
mod resolver;
mod secrets;
mod shares;
mod successor;

pub(crate) use self::join::new_link;
pub(crate) use self::launch::identity_message;
pub(crate) use self::plan::Plan;
pub use self::pool::Pool;
pub(crate) use self::successor::{Purpose, Successor, Vacancy};
use crate::source::Source;
use crate::{Builder, Progress, Result, Sandbox};

impl Builder {
    /// Starts a sandbox, and returns once its guest has its own identity and takes commands.
    pub fn start(&self) -> Result<Sandbox> {
        self.start_with_progress(|_| {})
    }

    /// As [`Self::start`], and calls `progress` often during any download or conversion.
    pub fn start_with_progress(&self, mut progress: impl FnMut(Progress)) -> Result<Sandbox> {
        Plan::new(self, &mut progress)?.launch()
    }

    /// Does the part of [`Self::start`] that needs no VM: checks the settings, opens the snapshot,
    /// and downloads or converts what is not cached, with reports to `progress`.
    ///
    /// Call it before starting many sandboxes, to get an error that they would all have only once.
    pub fn prepare(&self, mut progress: impl FnMut(Progress)) -> Result<()> {
        match self.source {
            Source::Group(_) => self.prepare_group(),
            _ => Plan::new(self, &mut progress).map(drop),
        }
    }
}
