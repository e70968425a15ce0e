//! Descriptions of a guest's files.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::FileType;

use super::Files;
use crate::Result;

const PERMISSION_BITS: u32 = 0o7777;

/// The description of a path, and not of what a symlink there leads to. The guest supplies it, so
/// its text may hold anything.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// Its absolute path. In a listing, that is always below the directory.
    pub path: PathBuf,
    /// What it is.
    pub kind: FileKind,
    /// Its size in bytes.
    pub size: u64,
    /// Its permissions, with the setuid, setgid and sticky bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// The owner's name in the guest's `/etc/passwd`.
    pub user: Option<String>,
    /// The group's name in the guest's `/etc/group`.
    pub group: Option<String>,
    /// When its content last changed.
    pub modified: SystemTime,
    /// What a symlink holds.
    pub link_target: Option<PathBuf>,
    /// The path that a symlink finally leads to, unless it dangles.
    pub resolved_path: Option<PathBuf>,
    /// What is at that path.
    pub resolved_kind: Option<FileKind>,
    /// The permissions of that.
    pub resolved_mode: Option<u32>,
}

/// What is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A device, a FIFO or a socket.
    Special,
}

impl Files<'_> {
    /// Describes a path, without following a final symlink.
    pub fn stat(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let path = self.absolute(path);
        let found = self.call(|files| files.stat(&path))?;
        Ok(Metadata::of(path.components().collect(), found))
    }

    /// Describes a directory's entries by name, each directory before its own, down to `depth`
    /// levels: 1 for the directory alone. It follows no symlink among them, and fails past
    /// 1,000,000 entries.
    pub fn list(&self, path: impl AsRef<Path>, depth: u32) -> Result<Vec<Metadata>> {
        self.list_up_to(path, depth, usize::MAX)
    }

    /// The same, but it fails past `limit` entries, so that a guest cannot make it collect much. The
    /// error is then [`Error::Io`](crate::Error::Io), with a cause of the kind `QuotaExceeded`.
    pub fn list_up_to(
        &self,
        path: impl AsRef<Path>,
        depth: u32,
        limit: usize,
    ) -> Result<Vec<Metadata>> {
        let path = self.absolute(path);
        let entries = self.call(|files| files.list_up_to(&path, depth, limit))?;
        let top: PathBuf = path.components().collect();
        Ok(entries.into_iter().map(|entry| Metadata::of(top.join(&entry.path), entry)).collect())
    }
}

impl Metadata {
    fn of(path: PathBuf, found: calve_agent::Metadata) -> Self {
        let (resolved_path, resolved_mode) = found.resolved.unzip();
        Self {
            path,
            kind: FileKind::of(found.mode),
            size: found.size,
            mode: found.mode & PERMISSION_BITS,
            uid: found.uid,
            gid: found.gid,
            user: found.user,
            group: found.group,
            modified: found.modified,
            link_target: found.link_target,
            resolved_path,
            resolved_kind: resolved_mode.map(FileKind::of),
            resolved_mode: resolved_mode.map(|mode| mode & PERMISSION_BITS),
        }
    }
}

impl FileKind {
    fn of(mode: u32) -> Self {
        match FileType::from_raw_mode(mode) {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Directory,
            FileType::Symlink => Self::Symlink,
            _ => Self::Special,
        }
    }
}
