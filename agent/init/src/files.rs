//! Opens, reads and lists paths.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Dir, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::failure::{self, Context, tolerate};
use crate::fd;

/// Holds the agent's own files, in RAM. It is not in `/run`, which users fill, empty and mount over.
pub(crate) const AGENT_DIRECTORY: &str = "/dev/.calve";

/// A path as a request has it.
pub(crate) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(crate) fn open(path: impl AsRef<Path>, flags: OFlags) -> Result<File> {
    open_at(CWD, path.as_ref(), flags, 0)
}

/// `mode` is for a file that this creates. A terminal never becomes the agent's controlling one.
pub(crate) fn open_at(start: impl AsFd, path: &Path, flags: OFlags, mode: u32) -> Result<File> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOCTTY;
    rustix::fs::openat(start, path, flags, Mode::from_raw_mode(mode)).map(File::from)
}

/// Does not block on a FIFO, which a user may have put in a file's place.
pub(crate) fn read(path: impl AsRef<Path>) -> Result<Vec<u8>> {
    fd::read_to_end(open(path, OFlags::RDONLY | OFlags::NONBLOCK)?)
}

/// The names in a directory, in no order.
pub(crate) fn list(path: impl AsRef<Path>) -> Result<Vec<OsString>> {
    names_in(open(path, OFlags::RDONLY | OFlags::DIRECTORY)?, |_| true)
}

/// For a file system that reports the types of its entries, as cgroup2 does.
pub(crate) fn subdirectories(directory: File) -> Result<Vec<OsString>> {
    names_in(directory, FileType::is_dir)
}

fn names_in(directory: File, is_wanted: fn(FileType) -> bool) -> Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::new(directory)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." && is_wanted(entry.file_type()) {
            names.push(name.into());
        }
    }
    Ok(names)
}

pub(crate) fn is_directory(path: &Path) -> Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::stat(path)?.st_mode).is_dir())
}

/// Returns whether it made the directory. It does nothing if the name exists.
pub(crate) fn make_directory(path: impl AsRef<Path>, mode: u32) -> failure::Result<bool> {
    let path = path.as_ref();
    let made = rustix::fs::mkdir(path, Mode::from_raw_mode(mode));
    tolerate(Errno::EXIST, made).or_cannot("make", path)
}
