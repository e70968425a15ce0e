//! The changes within a guest's directory.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Files;
use crate::Result;
use crate::connection::deadline_after;
use crate::events::lost;
use crate::stop_watcher::StopWatcher;

/// A watch of a directory, which ends when this is dropped.
///
/// With an event loop, call [`next`](Self::next) with a timeout of zero until it fails with
/// [`Error::TimedOut`](crate::Error::TimedOut), and then wait until the fd is readable.
#[derive(Debug)]
pub struct Watcher {
    watcher: calve_agent::Watcher,
    stop_watcher: StopWatcher,
}

/// One change within a watched directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// What happened.
    pub kind: ChangeKind,
    /// The path below the watched directory. It is empty for that directory itself.
    pub path: PathBuf,
    /// Whether that is a directory.
    pub is_directory: bool,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It was made. For an entry of a new directory, this can come twice.
    Created,
    /// It was written.
    Modified,
    /// It was removed. For the watched directory, which may also have been moved, this comes last.
    Removed,
    /// A rename took the name away.
    MovedFrom,
    /// A rename gave an entry the name.
    MovedTo,
    /// Its mode, owner or times changed.
    Attributes,
    /// Changes came faster than they were read, and some were lost. List the directory again.
    Overflow,
}

impl Files<'_> {
    /// Watches a directory with inotify, and returns once the watch is in place. A recursive one
    /// takes in every directory below it that the user can read, and those that are made later.
    pub fn watch(&self, path: impl AsRef<Path>, is_recursive: bool) -> Result<Watcher> {
        let watcher = self.call(|files| files.watch(&self.absolute(path), is_recursive))?;
        Ok(Watcher { watcher, stop_watcher: self.sandbox.connection.stop_watcher() })
    }
}

impl Watcher {
    /// Waits for the next change, and returns `None` once the directory has gone.
    /// [`Error::TimedOut`](crate::Error::TimedOut) after `timeout` loses nothing.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<Option<Change>> {
        let next = self.watcher.is_ready().and_then(|is_ready| {
            self.watcher.next(if is_ready { None } else { deadline_after(timeout) })
        });
        Ok(next.map_err(|error| lost(&self.stop_watcher, error))?.map(Change::of))
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }
}

impl Change {
    fn of(change: calve_agent::Change) -> Self {
        use calve_agent::ChangeKind as Agent;
        let kind = match change.kind {
            Agent::Created => ChangeKind::Created,
            Agent::Modified => ChangeKind::Modified,
            Agent::Removed => ChangeKind::Removed,
            Agent::MovedFrom => ChangeKind::MovedFrom,
            Agent::MovedTo => ChangeKind::MovedTo,
            Agent::Attributes => ChangeKind::Attributes,
            Agent::Overflow => ChangeKind::Overflow,
        };
        Self { kind, path: change.path, is_directory: change.is_directory }
    }
}
