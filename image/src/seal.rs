//! Shows that the files of a cache entry are as they were published.
//!
//! While a file's inode, size and times are the same, it is not read. If they differ, as after the
//! cache was copied, its checksum decides.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::digest::{Key, wait_for_next_tick};
use crate::ext4;
use crate::source::directory::data_ranges;
use crate::stream::BUFFER;

const SEAL: &str = "seal.json";
const PAGE: usize = ext4::BLOCK as usize;
/// Saved states are hard links to a base, and each link that comes or goes sets its ctime. While
/// that goes on, the file is read again only this often.
const RELINKING_GRACE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct SealedFile {
    name: String,
    stat: String,
    #[serde(default)]
    stat_without_ctime: String,
    #[serde(default)]
    links: u64,
    checksum: u32,
}

/// Seals these files of `dir`, which must not change from now on.
pub(crate) fn create(dir: &Path, names: &[&str]) -> io::Result<()> {
    let files = names.iter().map(|name| fingerprint(dir, name)).collect::<io::Result<Vec<_>>>()?;
    fs::write(dir.join(SEAL), serde_json::to_vec(&files)?)?;
    File::open(dir.join(SEAL))?.sync_all()
}

/// Whether `dir` has a seal, and each file that it names is unchanged.
pub(crate) fn is_intact(dir: &Path) -> bool {
    check(dir).unwrap_or(false)
}

fn check(dir: &Path) -> io::Result<bool> {
    let mut files: Vec<SealedFile> = serde_json::from_slice(&fs::read(dir.join(SEAL))?)?;
    let mut is_outdated = false;
    for sealed in &mut files {
        let stat = dir.join(&sealed.name).symlink_metadata()?;
        let is_excused = is_only_relinked(sealed, &stat) && is_recent(dir);
        if !is_excused && Key::new().stat(&stat).finish() != sealed.stat {
            let found = fingerprint(dir, &sealed.name)?;
            if found.checksum != sealed.checksum {
                return Ok(false);
            }
            (*sealed, is_outdated) = (found, true);
        }
    }
    if is_outdated {
        // Without this the next use only reads the files again.
        let _ = renew(dir, &files);
    }
    Ok(true)
}

/// Whether a file had several names and has another number of them, and is otherwise as it was.
fn is_only_relinked(sealed: &SealedFile, stat: &fs::Metadata) -> bool {
    sealed.links.min(stat.nlink()) > 1
        && sealed.links != stat.nlink()
        && sealed.stat_without_ctime == without_ctime(stat)
}

fn is_recent(dir: &Path) -> bool {
    let sealed = dir.join(SEAL).metadata().and_then(|seal| seal.modified());
    sealed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < RELINKING_GRACE))
}

/// Others may be reading the seal, or renewing it too.
fn renew(dir: &Path, files: &[SealedFile]) -> io::Result<()> {
    let draft = dir.join(format!("{SEAL}.{}", rustix::thread::gettid().as_raw_nonzero()));
    let written = fs::write(&draft, serde_json::to_vec(files)?)
        .and_then(|()| File::open(&draft)?.sync_all())
        .and_then(|()| fs::rename(&draft, dir.join(SEAL)));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn fingerprint(dir: &Path, name: &str) -> io::Result<SealedFile> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(dir.join(name), flags, Mode::empty())?);
    let stat = file.metadata()?;
    wait_for_next_tick(&stat);
    let checksum = checksum(&file, stat.len())?;
    Ok(SealedFile {
        name: name.into(),
        stat: Key::new().stat(&stat).finish(),
        stat_without_ctime: without_ctime(&stat),
        links: stat.nlink(),
        checksum,
    })
}

fn without_ctime(stat: &fs::Metadata) -> String {
    format!("{} {} {}.{}", stat.ino(), stat.len(), stat.mtime(), stat.mtime_nsec())
}

/// Leaves out pages of zeros, because a copy may have more holes or fewer.
fn checksum(file: &File, len: u64) -> io::Result<u32> {
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; BUFFER]);
    let mut offset = 0;
    for data in data_ranges(file, len)? {
        offset = offset.max(data.start - data.start % PAGE as u64);
        let end = data.end.next_multiple_of(PAGE as u64).min(len);
        while offset < end {
            let piece = &mut buffer[..(end - offset).min(BUFFER as u64) as usize];
            file.read_exact_at(piece, offset)?;
            for page in piece.chunks(PAGE) {
                if *page != [0; PAGE][..page.len()] {
                    hasher.update(&offset.to_le_bytes());
                    hasher.update(page);
                }
                offset += page.len() as u64;
            }
        }
    }
    hasher.update(&len.to_le_bytes());
    Ok(hasher.finalize())
}
