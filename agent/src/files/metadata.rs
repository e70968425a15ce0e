//! Descriptions of a guest's files.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use calve_wire::{Fields, kind};
use rustix::fs::FileType;

use super::{Files, parse_relative_path, refusal};
use crate::copy::next_deadline;
use crate::{Error, Result};

const MAX_ENTRIES: usize = 1_000_000;
/// The most that the descriptions in a listing may take.
const MAX_LISTING_BYTES: usize = 256 << 20;

/// What `lstat` says of a path. Its text is the guest's, and is not escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metadata {
    /// In a listing, its path below the directory.
    pub path: PathBuf,
    /// Its type and permissions, as `st_mode`.
    pub mode: u32,
    /// Its size in bytes.
    pub size: u64,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// The owner's name, if the guest has one.
    pub user: Option<String>,
    /// The group's name, if the guest has one.
    pub group: Option<String>,
    /// When its content last changed.
    pub modified: SystemTime,
    /// What a symlink holds.
    pub link_target: Option<PathBuf>,
    /// The path and mode of what a symlink finally leads to, if that exists.
    pub resolved: Option<(PathBuf, u32)>,
}

impl Files {
    /// Describes a path, without following a final symlink.
    pub fn stat(&self, path: &Path) -> Result<Metadata> {
        let mut connection =
            self.connector.open(self.request(kind::STAT, path), next_deadline())?;
        match connection.receive(next_deadline())? {
            (kind::METADATA, fields) => Metadata::parse(fields),
            (other, fields) => Err(refusal(other, fields)),
        }
    }

    /// The entries down to `depth` levels, by name, each directory before its own.
    pub fn list(&self, path: &Path, depth: u32) -> Result<Vec<Metadata>> {
        self.list_up_to(path, depth, MAX_ENTRIES)
    }

    /// The same with a lower limit on their number, and in proportion on their size.
    pub fn list_up_to(&self, path: &Path, depth: u32, limit: usize) -> Result<Vec<Metadata>> {
        let limit = limit.min(MAX_ENTRIES);
        let max_bytes = (MAX_LISTING_BYTES * limit / MAX_ENTRIES).max(1 << 20);
        let request = self.request(kind::LIST, path).u32(depth);
        let mut connection = self.connector.open(request, next_deadline())?;
        let (mut entries, mut bytes) = (Vec::new(), 0);
        while entries.len() <= limit && bytes <= max_bytes {
            match connection.receive(next_deadline())? {
                (kind::METADATA, fields) => {
                    // Callers put the directory's path before each entry's.
                    bytes += fields.0.len() + path.as_os_str().len();
                    entries.push(Metadata::parse(fields)?);
                }
                (kind::DONE, _) => return Ok(entries),
                (other, fields) => return Err(refusal(other, fields)),
            }
        }
        let mib = max_bytes >> 20;
        let problem = format!("the listing has more than {limit} entries or {mib} MiB");
        Err(Error::host(
            format!("list {path:?}"),
            io::Error::new(ErrorKind::QuotaExceeded, problem),
        ))
    }
}

impl Metadata {
    fn parse(mut fields: Fields) -> Result<Self> {
        let name =
            |bytes: &[u8]| (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes).into());
        let mut metadata = Self {
            path: parse_relative_path(&mut fields)?,
            mode: fields.u32()?,
            size: fields.u64()?,
            uid: fields.u32()?,
            gid: fields.u32()?,
            user: name(fields.bytes()?),
            group: name(fields.bytes()?),
            modified: time(fields.u64()?.cast_signed(), fields.u32()?)
                .ok_or_else(|| Error::Protocol("a file's time is out of range".into()))?,
            link_target: None,
            resolved: None,
        };
        if FileType::from_raw_mode(metadata.mode).is_symlink() {
            metadata.link_target = Some(OsStr::from_bytes(fields.bytes()?).into());
            let (path, mode) = (OsStr::from_bytes(fields.bytes()?), fields.u32()?);
            metadata.resolved = (mode != 0).then(|| (path.into(), mode));
        }
        Ok(metadata)
    }
}

fn time(seconds: i64, nanos: u32) -> Option<SystemTime> {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let second =
        if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    second?.checked_add(Duration::from_nanos(nanos.into()))
}
