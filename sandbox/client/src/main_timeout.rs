//! Ends a main process that was started earlier, once a timeout has passed.

use std::time::Duration;

use calve_agent::Timeout;

use crate::connection::deadline_after;
use crate::{Child, Error, Result, Sandbox};

impl Sandbox {
    /// As [`Self::attach`], but the timeout ends the main process, as a command's does with this
    /// [`kill_after`](crate::Command::kill_after). It is called off if the child is dropped first.
    pub fn attach_with_timeout(&self, timeout: Duration, kill_after: Duration) -> Result<Child> {
        let (connection, deadline) = (&self.connection, deadline_after(Some(timeout)));
        let timeout = Some(Timeout { after: timeout, grace: kill_after });
        match connection.agent().attach_with_timeout(timeout, deadline) {
            Ok(Some(process)) => {
                Ok(Child::with_timeout(process, deadline, timeout, connection.stop_watcher()))
            }
            Ok(None) => {
                Err(Error::Config("the sandbox has no main process; give a command".into()))
            }
            Err(error) => Err(connection.agent_error(error)),
        }
    }
}
