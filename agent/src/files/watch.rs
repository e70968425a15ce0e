//! The changes within a guest's directory.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::Instant;

use calve_wire::{change, kind};

use super::{Files, parse_relative_path};
use crate::connection::Connection;
use crate::{Error, Result};

/// A watch, which ends when this is dropped.
#[derive(Debug)]
pub struct Watcher {
    connection: Connection,
    has_ended: bool,
}

/// One change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// What happened.
    pub kind: ChangeKind,
    /// The path below the watched directory, which is empty for that itself.
    pub path: PathBuf,
    /// Whether it happened to a directory.
    pub is_directory: bool,
}

/// What happened to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// It was made.
    Created,
    /// It was written.
    Modified,
    /// It was removed.
    Removed,
    /// A rename took the name away.
    MovedFrom,
    /// A rename gave an entry the name.
    MovedTo,
    /// Its mode, owner or times changed.
    Attributes,
    /// The guest's kernel dropped some changes.
    Overflow,
}

impl Files {
    /// Returns once the watch is in place.
    pub fn watch(&self, path: &Path, is_recursive: bool) -> Result<Watcher> {
        let connection = self.call(self.request(kind::WATCH, path).flag(is_recursive))?;
        Ok(Watcher { connection, has_ended: false })
    }
}

impl Watcher {
    /// Waits for the next change. It is `None` once the directory itself has gone.
    pub fn next(&mut self, deadline: Option<Instant>) -> Result<Option<Change>> {
        if self.has_ended {
            return Ok(None);
        }
        let mut fields = match self.connection.receive(deadline)? {
            (kind::CHANGE, fields) => fields,
            (kind::DONE, _) => {
                self.has_ended = true;
                return Ok(None);
            }
            (other, fields) => return Err(Error::from_frame(other, fields)),
        };
        let kind = match fields.u8()? {
            change::CREATED => ChangeKind::Created,
            change::MODIFIED => ChangeKind::Modified,
            change::REMOVED => ChangeKind::Removed,
            change::MOVED_FROM => ChangeKind::MovedFrom,
            change::MOVED_TO => ChangeKind::MovedTo,
            change::ATTRIBUTES => ChangeKind::Attributes,
            change::OVERFLOW => ChangeKind::Overflow,
            other => return Err(Error::Protocol(format!("{other} is no kind of change"))),
        };
        let is_directory = fields.flag()?;
        Ok(Some(Change { kind, is_directory, path: parse_relative_path(&mut fields)? }))
    }

    /// Whether [`next`](Self::next) would return at once. If not, the fd becomes readable when it
    /// may.
    pub fn is_ready(&mut self) -> Result<bool> {
        Ok(self.has_ended || self.connection.has_frame()?)
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.stream.as_fd()
    }
}
