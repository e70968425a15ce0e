//! The trees that files are copied from: the context, or the layers of a stage.

use std::io::{self, Read};

use calve_image::{FileInfo, FileKind, Unpacked};
use calve_wire::layer::{Header, Kind};

use crate::paths;

/// A file in a source.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub(crate) header: Header,
    /// What it shares only with its hard links.
    pub(crate) identity: [u64; 2],
    /// Its change time in seconds and nanoseconds, if the source can change.
    pub(crate) changed: [i64; 2],
}

impl Found {
    pub(crate) fn is_directory(&self) -> bool {
        self.header.kind == Kind::Directory
    }
}

/// Gets the content of a file.
pub(crate) type Reading<'a> = dyn FnMut(&mut dyn Read) -> io::Result<()> + 'a;

/// Each path that it is given leads through directories alone, and through no symlink.
pub(crate) trait Source {
    fn stat(&self, path: &[u8]) -> io::Result<Option<Found>>;

    /// The names in a directory, in order. [`Self::stat`] may not find them all.
    fn names(&self, directory: &[u8]) -> io::Result<Vec<Vec<u8>>>;

    /// Fails if the regular file is no longer as it was `found`.
    fn read(&self, path: &[u8], found: &Found, reading: &mut Reading) -> io::Result<()>;

    /// Takes any path, and follows its symlinks as if the source were the root.
    fn follow(&self, path: &[u8]) -> io::Result<Option<(Vec<u8>, Found)>> {
        match paths::resolve(path, &|path| Ok(self.stat(path)?.map(|it| it.header.kind)))? {
            (path, Some(_)) => Ok(self.stat(&path)?.map(|found| (path, found))),
            (_, None) => Ok(None),
        }
    }
}

impl Source for Unpacked {
    fn stat(&self, path: &[u8]) -> io::Result<Option<Found>> {
        let found =
            |(info, id)| Found { header: header_of(info), identity: [0, id], changed: [0; 2] };
        Ok(Unpacked::stat(self, path).map(found))
    }

    fn names(&self, directory: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        Ok(Unpacked::names(self, directory))
    }

    fn read(&self, path: &[u8], _: &Found, reading: &mut Reading) -> io::Result<()> {
        reading(&mut self.open(path)?)
    }
}

pub(crate) fn header_of(
    FileInfo { kind, permissions, uid, gid, mtime, xattrs }: FileInfo,
) -> Header {
    let kind = match kind {
        FileKind::Directory => Kind::Directory,
        FileKind::File(size) => Kind::File(size),
        FileKind::Symlink(target) => Kind::Symlink(target),
        FileKind::HardLink(target) => Kind::HardLink(target),
        FileKind::CharDevice(major, minor) => Kind::CharDevice(major, minor),
        FileKind::BlockDevice(major, minor) => Kind::BlockDevice(major, minor),
        FileKind::Fifo => Kind::Fifo,
    };
    Header { kind, permissions, uid, gid, mtime, xattrs }
}
