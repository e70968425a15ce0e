//! A directory as a store. It may be on a file system that many hosts mount.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use calve_snapshot::{Access, keep_access};
use rustix::fs::{
    AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, futimens, mkdirat, openat, renameat,
    statat, unlinkat,
};
use rustix::io::Errno;

use super::readers::Readers;
use super::{Listed, Moved, Objects, PARTIAL_PREFIX, Page, read_up_to};
use crate::error::{Retry, cannot};
use crate::{Result, keys};

pub(super) struct Directory {
    root: PathBuf,
    name: String,
    writer: OnceLock<Writer>,
    /// Set up by the first move or removal. Unlike a writer, it needs no free disk space.
    synced_root: OnceLock<File>,
}

/// Set up by the first write. Others may write to the store, so no symlink below its root is
/// followed.
struct Writer {
    root: File,
    access: Access,
    readers: Readers,
}

impl Directory {
    pub(super) fn new(root: &Path, name: &str) -> Self {
        Self {
            root: root.into(),
            name: name.into(),
            writer: OnceLock::new(),
            synced_root: OnceLock::new(),
        }
    }

    /// The directory that holds `key`, and the name within it. No symlink is followed.
    fn existing_directory_of<'a>(&self, key: &'a str) -> io::Result<(File, &'a str)> {
        let root = match self.synced_root.get() {
            Some(root) => root,
            None => {
                // A name that was just deleted must not come back once its chunks have gone.
                let root = File::open(&self.root)?;
                root.sync_all()?;
                self.synced_root.get_or_init(|| root)
            }
        };
        let (mut directory, mut parts) = (root.try_clone()?, key.split('/'));
        let name = parts.next_back().unwrap_or(key);
        for part in parts {
            directory = open_directory(&directory, part)?;
        }
        Ok((directory, name))
    }

    fn list_files(&self, directory: &str, start: &str) -> io::Result<Vec<Listed>> {
        let entries = match fs::read_dir(self.root.join(directory)) {
            Err(error) if error.kind() == ErrorKind::NotFound && !directory.is_empty() => {
                return Ok(Vec::new());
            }
            entries => entries?,
        };
        let mut files = Vec::new();
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name();
            let Some(name) = name.to_str().filter(|name| name.starts_with(start)) else { continue };
            // A reader follows a symlink, so one can be a name.
            let file = match fs::metadata(entry.path()) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => file?,
            };
            if file.is_file() {
                let key = format!("{directory}{name}");
                files.push(Listed { key, bytes: file.len(), modified: file.modified()? });
            }
        }
        Ok(files)
    }

    fn writer(&self) -> io::Result<&Writer> {
        if let Some(writer) = self.writer.get() {
            return Ok(writer);
        }
        let nearest = self.root.ancestors().find(|path| path.exists()).unwrap_or(&self.root);
        let mode = Access::of(nearest).directory_mode();
        DirBuilder::new().recursive(true).mode(mode).create(&self.root)?;
        let (root, access) = (File::open(&self.root)?, Access::of(&self.root));
        let (template, partial) = create_partial(&root, access)?;
        unlinkat(&root, partial, AtFlags::empty())?;
        if open_object(&root, &self.name).is_some() {
            keep_access(&template, &self.root.join(&self.name))?;
        }
        Ok(self.writer.get_or_init(|| Writer { root, access, readers: Readers(template) }))
    }
}

impl Objects for Directory {
    fn get(&self, key: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        let path = self.root.join(key);
        // A FIFO would block for ever.
        let flags = OFlags::NONBLOCK.bits() as i32;
        let file = File::options().read(true).custom_flags(flags).open(&path);
        match file.and_then(|file| read_up_to(file, limit)) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(cause) => {
                let retry = match cause.kind() {
                    ErrorKind::NotFound => return Ok(None),
                    ErrorKind::PermissionDenied
                    | ErrorKind::IsADirectory
                    | ErrorKind::NotADirectory
                    | ErrorKind::InvalidFilename => Retry::Never,
                    _ => Retry::UntilTimeout,
                };
                Err(cannot("read", &path)(cause).with_retry(retry))
            }
        }
    }

    /// Updates the file's times, which a job that removes old files goes by.
    fn renew(&self, key: &str) -> Result<bool> {
        let renew = || {
            let writer = self.writer()?;
            let (directory, name) = writer.directory_of(key)?;
            let Some(file) = open_object(&directory, name) else { return Ok(false) };
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            Ok(file.metadata()?.len() > 0
                && writer.readers.can_read(&file)?
                && futimens(&file, &Timestamps { last_access: now, last_modification: now })
                    .is_ok())
        };
        renew().map_err(cannot("write", self.root.join(key)))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let put = self.writer().and_then(|writer| writer.replace(key, bytes));
        put.map_err(cannot("write", self.root.join(key)))
    }

    fn list(&self, prefix: &str, _: Option<&str>) -> Result<Page> {
        let (directory, start) = prefix.split_at(prefix.rfind('/').map_or(0, |end| end + 1));
        let objects = self.list_files(directory, start);
        Ok(Page {
            objects: objects.map_err(cannot("list", self.root.join(directory)))?,
            ..Page::default()
        })
    }

    fn move_or_copy(&self, from: &str, to: &str) -> Result<Moved> {
        let rename = || {
            let (directory, old) = self.existing_directory_of(from)?;
            let new = to.rsplit('/').next().unwrap_or(to);
            let exists = |name| statat(&directory, name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
            // A chunk that a push has written since may have more readers.
            let moved = if exists(new) {
                if exists(old) { Moved::Copied } else { Moved::Renamed }
            } else {
                match renameat(&directory, old, &directory, new) {
                    Err(Errno::NOENT) if !exists(new) => Moved::Missing,
                    Ok(()) | Err(Errno::NOENT) => Moved::Renamed,
                    Err(error) => return Err(error.into()),
                }
            };
            directory.sync_all().map(|()| moved)
        };
        rename().map_err(cannot("rename", self.root.join(from)))
    }

    fn remove(&self, key: &str) -> Result<()> {
        let remove = || {
            let (directory, name) = self.existing_directory_of(key)?;
            match unlinkat(&directory, name, AtFlags::empty()) {
                Ok(()) | Err(Errno::NOENT) if name == key => directory.sync_all(),
                Ok(()) | Err(Errno::NOENT) => Ok(()),
                Err(error) => Err(error.into()),
            }
        };
        remove().map_err(cannot("remove", self.root.join(key)))
    }
}

impl Writer {
    /// The directory that holds `key`, which is created if it is missing, and the name within it.
    fn directory_of<'a>(&self, key: &'a str) -> io::Result<(File, &'a str)> {
        let (mut directory, mut parts) = (self.root.try_clone()?, key.split('/'));
        let name = parts.next_back().unwrap_or(key);
        for part in parts {
            directory = self.enter(&directory, part)?;
            self.readers.admit_to_directory(&directory)?;
        }
        Ok((directory, name))
    }

    fn enter(&self, parent: &File, name: &str) -> io::Result<File> {
        match mkdirat(parent, name, Mode::from(self.access.directory_mode())) {
            Ok(()) => parent.sync_all()?,
            Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        open_directory(parent, name)
    }

    fn replace(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        let (directory, name) = self.directory_of(key)?;
        let (mut file, partial) = create_partial(&directory, Access::Private)?;
        let mut publish = || {
            // Other names may rely on an old chunk, and have more readers.
            match open_object(&directory, name) {
                Some(old) if self.readers.can_read(&old)? => {
                    // Through this path, `keep_access` checks who could have put the old file
                    // there.
                    let path = format!("/proc/self/fd/{}/{name}", directory.as_raw_fd());
                    self.readers.admit_to_file(&file)?;
                    keep_access(&file, path.as_ref())?;
                }
                _ => self.readers.admit_to_file(&file)?,
            }
            file.write_all(bytes)?;
            file.sync_all()?;
            io::Result::Ok(renameat(&directory, &partial, &directory, name)?)
        };
        publish().inspect_err(|_| _ = unlinkat(&directory, &partial, AtFlags::empty()))?;
        directory.sync_all()
    }
}

fn open_directory(parent: &File, name: &str) -> io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::empty()).map(File::from).map_err(|error| match error {
        Errno::NOTDIR | Errno::LOOP => {
            io::Error::other(format!("{name:?} is a symbolic link or a file, and not a directory"))
        }
        other => other.into(),
    })
}

/// A regular file that this user can read.
fn open_object(directory: &File, name: &str) -> Option<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(openat(directory, name, flags, Mode::empty()).ok()?);
    file.metadata().is_ok_and(|it| it.is_file()).then_some(file)
}

/// Its name is random, because another host may be writing the same chunk.
fn create_partial(directory: &File, access: Access) -> io::Result<(File, String)> {
    let name = format!("{PARTIAL_PREFIX}{}", keys::new_tag());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok((openat(directory, &name, flags, Mode::from(access.file_mode()))?.into(), name))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn nothing_is_written_through_a_link() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (store, precious) = (Directory::new(root.path(), "name"), outside.path().join("x"));
        fs::write(&precious, "precious").unwrap();
        store.put("a/b/first", b"1").unwrap();
        symlink(&precious, root.path().join("a/b/x")).unwrap();
        symlink(outside.path(), root.path().join("a/c")).unwrap();

        store.put("a/b/x", b"new").unwrap();
        assert_eq!(store.get("a/b/x", 9).unwrap().unwrap(), b"new");
        assert!(store.put("a/c/x", b"new").unwrap_err().message.contains("symbolic link"));
        assert!(store.remove("a/c/x").is_err() && store.move_or_copy("a/c/x", "a/c/y").is_err());
        assert_eq!(fs::read(precious).unwrap(), b"precious");
        assert_eq!(fs::read_dir(root.path().join("a/b")).unwrap().count(), 2);
    }
}
