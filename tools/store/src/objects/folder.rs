//! A folder as a store. It may be on a file system that many hosts mount.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;

use super::{Objects, read_up_to};
use crate::Result;
use crate::error::{Retry, cannot};

pub(super) struct Folder(pub(super) PathBuf);

impl Objects for Folder {
    fn get(&self, key: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        let path = self.0.join(key);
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
                    _ => Retry::Patiently,
                };
                Err(cannot("read", &path)(cause).retry(retry))
            }
        }
    }

    fn has(&self, key: &str) -> Result<bool> {
        let path = self.0.join(key);
        fs::exists(&path).map_err(cannot("look for", &path))
    }

    /// Others may write to the store, so no link below its root is followed.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let put = || {
            let mut parts = key.split('/');
            let name = parts.next_back().unwrap_or(key);
            fs::create_dir_all(&self.0)?;
            replace(&parts.try_fold(File::open(&self.0)?, enter)?, name, bytes)
        };
        put().map_err(cannot("write", self.0.join(key)))
    }
}

/// Opens a folder within `parent`, which is made if need be.
fn enter(parent: File, name: &str) -> io::Result<File> {
    match mkdirat(&parent, name, Mode::from(0o777)) {
        Ok(()) => parent.sync_all()?,
        Err(Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(&parent, name, flags, Mode::empty()).map(File::from).map_err(|error| match error {
        Errno::NOTDIR | Errno::LOOP => {
            io::Error::other(format!("{name:?} is a symbolic link or a file, and not a folder"))
        }
        other => other.into(),
    })
}

fn replace(folder: &File, name: &str, bytes: &[u8]) -> io::Result<()> {
    // Another host may be writing the same chunk.
    let partial = format!(".calve-partial-{:016x}", fastrand::u64(..));
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(openat(folder, &partial, flags, Mode::from(0o666))?);
    let mut publish = || {
        file.write_all(bytes)?;
        file.sync_all()?;
        io::Result::Ok(renameat(folder, &partial, folder, name)?)
    };
    publish().inspect_err(|_| _ = unlinkat(folder, &partial, AtFlags::empty()))?;
    folder.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn nothing_is_written_through_a_link() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (store, precious) = (Folder(root.path().into()), outside.path().join("x"));
        fs::write(&precious, "precious").unwrap();
        store.put("a/b/first", b"1").unwrap();
        symlink(&precious, root.path().join("a/b/x")).unwrap();
        symlink(outside.path(), root.path().join("a/c")).unwrap();

        store.put("a/b/x", b"new").unwrap();
        assert_eq!(store.get("a/b/x", 9).unwrap().unwrap(), b"new");
        assert!(store.put("a/c/x", b"new").unwrap_err().message.contains("symbolic link"));
        assert_eq!(fs::read(precious).unwrap(), b"precious");
        assert_eq!(fs::read_dir(root.path().join("a/b")).unwrap().count(), 2);
    }
}
