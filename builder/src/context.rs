//! The build's directory on the host, less what its ignore file leaves out.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use calve_wire::layer::{Header, Kind, join};
use rustix::fs::{FileType, Mode, OFlags, major, minor};

use crate::pattern::Exclusions;
use crate::source::{Found, Reading, Source};

pub(crate) struct Context {
    root: PathBuf,
    ignored: Exclusions,
    /// The identities of calve's own directories, which would otherwise be copied into themselves.
    outputs: Vec<[u64; 2]>,
}

impl Context {
    pub(crate) fn new(root: &Path, ignored: Exclusions, outputs: &[PathBuf]) -> io::Result<Self> {
        let outputs = outputs.iter().flat_map(fs::metadata).map(|stat| identity(&stat)).collect();
        Ok(Self { root: root.canonicalize()?, ignored, outputs })
    }

    fn on_host(&self, path: &[u8]) -> PathBuf {
        self.root.join(OsStr::from_bytes(path))
    }

    fn holds_anything(&self, directory: &[u8]) -> io::Result<bool> {
        for name in self.names(directory)? {
            if self.stat(&join(directory, &name))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Source for Context {
    fn stat(&self, path: &[u8]) -> io::Result<Option<Found>> {
        let is_ignored = self.ignored.excludes(path);
        if is_ignored && !self.ignored.may_spare_below(path) {
            return Ok(None);
        }
        let place = self.on_host(path);
        let stat = match place.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            stat => stat?,
        };
        // An ignored directory stays for the sake of the exceptions in it.
        if !path.is_empty() && self.outputs.contains(&identity(&stat))
            || is_ignored && !(stat.is_dir() && self.holds_anything(path)?)
        {
            return Ok(None);
        }
        let kind = match FileType::from_raw_mode(stat.mode()) {
            FileType::Directory => Kind::Directory,
            FileType::RegularFile => Kind::File(stat.len()),
            FileType::Symlink => Kind::Symlink(fs::read_link(place)?.into_os_string().into_vec()),
            FileType::CharacterDevice => Kind::CharDevice(major(stat.rdev()), minor(stat.rdev())),
            FileType::BlockDevice => Kind::BlockDevice(major(stat.rdev()), minor(stat.rdev())),
            FileType::Fifo => Kind::Fifo,
            FileType::Socket | FileType::Unknown => return Ok(None),
        };
        let header = Header::new(kind, stat.mode() & 0o7777, stat.mtime());
        Ok(Some(Found { header, identity: identity(&stat), changed: changed(&stat) }))
    }

    fn names(&self, directory: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let entries = fs::read_dir(self.on_host(directory))?;
        let names = entries.map(|entry| Ok(entry?.file_name().into_vec()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable();
        Ok(names)
    }

    fn read(&self, path: &[u8], found: &Found, reading: &mut Reading) -> io::Result<()> {
        // The name may lead to a FIFO by now, or by a symlink to a file outside the context.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(self.on_host(path), flags, Mode::empty())?);
        let check = || match file.metadata()? {
            now if identity(&now) == found.identity && changed(&now) == found.changed => Ok(()),
            _ => Err(io::Error::other("it changed while it was being copied; build again")),
        };
        check()?;
        let outcome = reading(&mut &file);
        check().and(outcome)
    }
}

fn identity(stat: &Metadata) -> [u64; 2] {
    [stat.dev(), stat.ino()]
}

fn changed(stat: &Metadata) -> [i64; 2] {
    [stat.ctime(), stat.ctime_nsec()]
}
