//! Operations on one path in the guest, as one of its users.

mod content;
mod metadata;
mod watch;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use calve_wire::{Fields, Frame, is_single_component, kind};

pub use self::content::{FileReader, FileWriter, WriteMode};
pub use self::metadata::Metadata;
pub use self::watch::{Change, ChangeKind, Watcher};
use crate::connection::{Connection, Connector};
use crate::copy::next_deadline;
use crate::error::escape;
use crate::request::request;
use crate::{Agent, Error, Result};

/// The guest's files, as one user sees them. Paths must be absolute.
#[derive(Clone, Debug)]
pub struct Files {
    connector: Connector,
    user: String,
    keeps_roots_rights: bool,
}

impl Agent {
    /// `user` is `USER` or `USER:GROUP`, by default root. With `keeps_roots_rights`, it only
    /// decides who owns what is made.
    pub fn files(&self, user: Option<&str>, keeps_roots_rights: bool) -> Files {
        let user = user.unwrap_or_default().into();
        Files { connector: self.connector.clone(), user, keeps_roots_rights }
    }
}

impl Files {
    /// With `makes_parents`, it also succeeds if the directory exists.
    pub fn make_directory(&self, path: &Path, makes_parents: bool) -> Result<()> {
        self.call(self.request(kind::MAKE_DIRECTORY, path).flag(makes_parents)).map(drop)
    }

    /// Makes `path` a symlink to `target`, or else another name of that file.
    pub fn link(&self, target: &Path, path: &Path, is_symbolic: bool) -> Result<()> {
        let request = self.request(kind::LINK, path).bytes(target.as_os_str().as_bytes());
        self.call(request.flag(is_symbolic)).map(drop)
    }

    /// As `rename(2)`.
    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.call(self.request(kind::MOVE, from).bytes(to.as_os_str().as_bytes())).map(drop)
    }

    /// Without `is_recursive`, a directory must be empty.
    pub fn remove(&self, path: &Path, is_recursive: bool) -> Result<()> {
        self.call(self.request(kind::REMOVE, path).flag(is_recursive)).map(drop)
    }

    fn request(&self, operation: u8, path: &Path) -> Frame {
        let start = request(operation).bytes(self.user.as_bytes()).flag(self.keeps_roots_rights);
        start.bytes(path.as_os_str().as_bytes())
    }

    /// Waits for the first `DONE`.
    fn call(&self, request: Frame) -> Result<Connection> {
        let mut connection = self.connector.open(request, next_deadline())?;
        match connection.receive(next_deadline())? {
            (kind::DONE, _) => Ok(connection),
            (other, fields) => Err(refusal(other, fields)),
        }
    }
}

fn refusal(frame: u8, fields: Fields) -> Error {
    Error::from_frame(frame, fields).or_too_old("do this to a file")
}

/// Reads a path that cannot lead out of the directory that it is joined to. It may be empty.
fn parse_relative_path(fields: &mut Fields) -> Result<PathBuf> {
    let bytes = fields.bytes()?;
    if !bytes.is_empty() && !bytes.split(|&byte| byte == b'/').all(is_single_component) {
        let path = escape(bytes);
        return Err(Error::Protocol(format!("\"{path}\" cannot be a path in a directory")));
    }
    Ok(OsStr::from_bytes(bytes).into())
}
