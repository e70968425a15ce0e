//! A guest's files, one path at a time.

mod content;
mod metadata;
mod watch;

use std::path::{Path, PathBuf};

pub use self::content::{FileReader, FileWriter, WriteMode};
pub use self::metadata::{FileKind, Metadata};
pub use self::watch::{Change, ChangeKind, Watcher};
use crate::{Result, Sandbox};

/// Acts on the files of a sandbox's guest. It needs no program there.
///
/// A relative path starts from the sandbox's working directory. A failure in the guest is
/// [`Error::Guest`](crate::Error::Guest), with the kind that `std::fs` would give. As in
/// [a copy](Sandbox::copy_in), it has root's rights and what it makes belongs to the sandbox's
/// user, unless you choose a [user](Self::user).
#[derive(Clone, Debug)]
pub struct Files<'a> {
    sandbox: &'a Sandbox,
    user: Option<String>,
    keeps_roots_rights: bool,
}

impl Sandbox {
    /// The guest's files.
    pub fn files(&self) -> Files<'_> {
        let user = self.connection.record.defaults.user.clone();
        Files { sandbox: self, user, keeps_roots_rights: true }
    }
}

impl Files<'_> {
    /// Acts as this user, with no more than its rights: a name or a uid, optionally followed by
    /// `:group`.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), keeps_roots_rights: false, ..self }
    }

    /// Acts with root's rights, and gives what it makes to this user.
    pub fn owner(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), keeps_roots_rights: true, ..self }
    }

    /// Makes a directory, and fails if the path exists.
    pub fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.call(|files| files.make_directory(&self.absolute(path), false))
    }

    /// Makes a directory and those that lead to it, unless they exist.
    pub fn create_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.call(|files| files.make_directory(&self.absolute(path), true))
    }

    /// Makes `link` a symlink that holds `target`, exactly as it is given.
    pub fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        self.call(|files| files.link(target.as_ref(), &self.absolute(link), true))
    }

    /// Makes `link` another name of the file `original`.
    pub fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        self.call(|files| files.link(&self.absolute(original), &self.absolute(link), false))
    }

    /// Gives `from` the name `to` in one step, which replaces a file or an empty directory there.
    /// Both must be on one file system.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.call(|files| files.rename(&self.absolute(from), &self.absolute(to)))
    }

    /// Removes a file, a symlink or an empty directory.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.call(|files| files.remove(&self.absolute(path), false))
    }

    /// Removes a path and all that is below it, and follows no symlink there. It refuses `/`, and a
    /// path that ends in `.` or `..`.
    pub fn remove_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.call(|files| files.remove(&self.absolute(path), true))
    }

    fn absolute(&self, path: impl AsRef<Path>) -> PathBuf {
        self.sandbox.guest_path(path)
    }

    fn call<T>(
        &self,
        operation: impl FnOnce(&calve_agent::Files) -> calve_agent::Result<T>,
    ) -> Result<T> {
        let connection = &self.sandbox.connection;
        let files = connection.agent().files(self.user.as_deref(), self.keeps_roots_rights);
        operation(&files).map_err(|error| connection.agent_error(error))
    }
}
