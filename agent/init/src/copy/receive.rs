//! Copies from the host. A file gets its name, and replaces an old one, only once it is complete.

use std::fs::{File, Permissions};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};

use calve_wire::{COPIED_MODE, Fields, MAX_PAYLOAD_BYTES, MAX_SYMLINKS, kind};
use rustix::fs::{AtFlags, CWD, FileType, OFlags, Stat, linkat, rename, unlink};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::invalid_path;
use crate::connection::{Connection, Message};
use crate::failure::{Context, Failure, Result, tolerate};
use crate::fd;
use crate::files::{self, as_path};
use crate::text::hexadecimal;
use crate::user::User;

const TEMPORARY_PREFIX: &str = ".calve-";

struct Receiver<'a> {
    connection: &'a mut Connection,
    /// The owner of new entries. Without one, they stay root's.
    owner: Option<User>,
}

pub(crate) fn receive(connection: &mut Connection, mut fields: Fields) -> Result {
    let target = as_path(fields.bytes()?);
    // A host of version 1 sends no user.
    let user = fields.bytes().unwrap_or_default();
    let owner = if user.is_empty() { None } else { Some(User::find(user)?) };
    let mut receiver = Receiver { connection, owner };
    let entry = receiver.next_frame()?;
    if files::is_directory(target) == Ok(true) {
        receiver.store_within(&entry, target)
    } else {
        receiver.store(&entry, target)
    }
}

impl Receiver<'_> {
    fn store_within(&mut self, entry: &Message, directory: &Path) -> Result {
        self.store(entry, &directory.join(as_path(entry.fields().bytes()?)))
    }

    fn store(&mut self, entry: &Message, path: &Path) -> Result {
        let mut fields = entry.fields();
        let _name = fields.bytes()?;
        match entry.kind() {
            kind::DIRECTORY => self.store_directory(path, fields.u32()? & COPIED_MODE),
            kind::FILE => self.store_file(&follow_symlinks(path)?, fields.u32()? & COPIED_MODE),
            kind::SYMLINK => self.store_symlink(path, fields.bytes()?),
            _ => Err(Failure::unsupported("this kind of file")),
        }
    }

    fn store_directory(&mut self, path: &Path, mode: u32) -> Result {
        if files::make_directory(path, mode)? {
            self.set_owner(path).or_cannot("set the owner of", path)?;
        } else if !files::is_directory(path).or_cannot("enter", path)? {
            return Err(invalid_path(path, "exists and is not a directory"));
        }
        loop {
            let entry = self.next_frame()?;
            if entry.kind() == kind::END {
                return Ok(());
            }
            self.store_within(&entry, path)?;
        }
    }

    fn store_symlink(&self, path: &Path, target: &[u8]) -> Result {
        replaced_file(path)?;
        let temporary = temporary_beside(path)?;
        rustix::fs::symlink(target, &temporary).or_cannot("write", path)?;
        let result = self.set_owner(&temporary).and_then(|()| std::fs::rename(&temporary, path));
        if result.is_err() {
            let _ = unlink(&temporary);
        }
        result.or_cannot("write", path)
    }

    fn store_file(&mut self, path: &Path, new_mode: u32) -> Result {
        let old = replaced_file(path)?;
        // Nobody else may open a replacement until it has the old file's owner and mode.
        let mode = if old.is_some() { 0o600 } else { new_mode };
        let staged = StagedFile::create(temporary_beside(path)?, mode).or_cannot("write", path)?;
        self.fill(&staged.file, path)?;
        self.set_access(&staged.file, old).or_cannot("set the owner and mode of", path)?;
        staged.publish(path).or_cannot("write", path)
    }

    fn fill(&mut self, mut file: &File, path: &Path) -> Result {
        loop {
            let frame = self.next_frame()?;
            match frame.kind() {
                kind::DATA => fd::write_all(file, frame.fields().0).or_cannot("write", path)?,
                kind::HOLE => {
                    let end = file.seek(SeekFrom::Current(frame.fields().u64()?.cast_signed()));
                    end.and_then(|end| file.set_len(end)).or_cannot("write", path)?;
                }
                kind::END => return Ok(()),
                _ => {}
            }
        }
    }

    fn set_access(&self, file: &File, old: Option<Stat>) -> io::Result<()> {
        if let Some(old) = old {
            keep_access(file, &old)?;
        } else if let Some(owner) = &self.owner {
            if_it_has_owners(fchown(file, Some(owner.uid), Some(owner.gid)))?;
        }
        Ok(())
    }

    fn set_owner(&self, path: &Path) -> io::Result<()> {
        let Some(owner) = &self.owner else { return Ok(()) };
        if_it_has_owners(lchown(path, Some(owner.uid), Some(owner.gid)))
    }

    fn next_frame(&mut self) -> Result<Message> {
        self.connection.receive(MAX_PAYLOAD_BYTES).or_cannot("receive", "the copy")
    }
}

/// Gives a file the owner and mode of the one that it replaces.
pub(crate) fn keep_access(file: &File, old: &Stat) -> io::Result<()> {
    if_it_has_owners(fchown(file, Some(old.st_uid), Some(old.st_gid)))?;
    // The mode comes last, because a change of owner clears setuid.
    file.set_permissions(Permissions::from_mode(old.st_mode & 0o7777))
}

/// A file system that has no owners refuses a `chown` with `EPERM`.
fn if_it_has_owners(chowned: io::Result<()>) -> io::Result<()> {
    match chowned {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::PERM) => Ok(()),
        result => result,
    }
}

/// A file that has no name yet or, where the file system cannot do that, a temporary one.
pub(crate) struct StagedFile {
    pub(crate) file: File,
    temporary: PathBuf,
    /// Whether the file has that name, which is then removed when this is dropped.
    has_temporary_name: bool,
}

impl StagedFile {
    pub(crate) fn create(temporary: PathBuf, mode: u32) -> rustix::io::Result<Self> {
        let directory = directory_of(&temporary).join(".");
        if let Ok(file) = files::open_at(CWD, &directory, OFlags::WRONLY | OFlags::TMPFILE, mode) {
            return Ok(Self { file, temporary, has_temporary_name: false });
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let file = files::open_at(CWD, &temporary, flags, mode)?;
        Ok(Self { file, temporary, has_temporary_name: true })
    }

    pub(crate) fn publish(mut self, path: &Path) -> rustix::io::Result<()> {
        if !self.has_temporary_name {
            if tolerate(Errno::EXIST, self.link(path))? {
                return Ok(());
            }
            // Only a rename replaces a file atomically.
            self.link(&self.temporary)?;
            self.has_temporary_name = true;
        }
        rename(&self.temporary, path)?;
        self.has_temporary_name = false;
        Ok(())
    }

    /// The first way needs no `/proc`, and the second no privilege.
    fn link(&self, path: &Path) -> rustix::io::Result<()> {
        match linkat(&self.file, "", CWD, path, AtFlags::EMPTY_PATH) {
            Err(Errno::NOENT) => {
                let unnamed = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                linkat(CWD, unnamed, CWD, path, AtFlags::SYMLINK_FOLLOW)
            }
            result => result,
        }
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if self.has_temporary_name {
            let _ = unlink(&self.temporary);
        }
    }
}

/// Where a write to `path` would go. Nothing need be there yet.
pub(crate) fn follow_symlinks(path: &Path) -> Result<PathBuf> {
    let mut current = path.to_owned();
    for _ in 0..=MAX_SYMLINKS {
        let Ok(target) = current.read_link() else { return Ok(current) };
        current = directory_of(&current).join(target);
    }
    Err(Failure::cannot(Errno::LOOP, "write", path))
}

/// The regular file at `path`, if there is one. A directory or a device is never replaced.
fn replaced_file(path: &Path) -> Result<Option<Stat>> {
    let stat = match rustix::fs::lstat(path) {
        Err(Errno::NOENT) => return Ok(None),
        stat => stat.or_cannot("write", path)?,
    };
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Ok(Some(stat)),
        FileType::Symlink => Ok(None),
        _ => Err(invalid_path(path, "exists and is not a file")),
    }
}

/// The name is random because clones have the same pids, and may share a directory.
pub(crate) fn temporary_beside(path: &Path) -> Result<PathBuf> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty()).or_cannot("write", path)?;
    Ok(directory_of(path).join(format!("{TEMPORARY_PREFIX}{}", hexadecimal(&random))))
}

/// Whether [`temporary_beside`] could have chosen this name.
pub(crate) fn is_temporary_name(name: &[u8]) -> bool {
    let digits = name.strip_prefix(TEMPORARY_PREFIX.as_bytes());
    digits.is_some_and(|it| it.len() == 16 && it.iter().all(u8::is_ascii_hexdigit))
}

/// All up to the last slash. Unlike `Path::parent`, it keeps `a` in `a/` and in `a/.`.
fn directory_of(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    as_path(&bytes[..bytes.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_paths_directory_ends_at_its_last_slash() {
        for (path, directory) in [("/a/b", "/a/"), ("/a/", "/a/"), ("/a/.", "/a/"), ("a", "")] {
            assert_eq!(directory_of(path.as_ref()).as_os_str(), directory);
        }
    }
}
