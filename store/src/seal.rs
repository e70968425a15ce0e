//! A list of the inode, size and times of each file in a cache entry, from when its content was
//! known to be right. While the list matches, the entry is used without being read.
//!
//! It is never synced: without it, the entry is only read once more.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use calve_memory::page_server::SOCKET;

pub(crate) const SEAL: &str = "seal";
const FIRST_LINE: &str = "calve cache entry\n";
const TICK_PAUSE: Duration = Duration::from_millis(2);
/// Some file systems keep times in whole seconds.
const MAX_TICK_PAUSES: u32 = 1000;
/// Saved states are hard links to an entry's files, and each link that comes or goes sets a ctime.
/// While that goes on, the entry is read again only this often.
const RELINKING_GRACE: Duration = Duration::from_secs(60);
/// Comes between a line's other fields and its ctime, if the file has several names.
const LINKS: &str = " links ";

/// Seals the directory as it is. A failure leaves a seal that does not match.
pub(crate) fn write(directory: &Path) {
    let write = || {
        let (list, last_change) = list(directory)?;
        let _ = fs::remove_file(directory.join(SEAL));
        let seal = File::create_new(directory.join(SEAL))?;
        // File times advance in ticks, and a further change within this one would not show.
        for _ in 0..MAX_TICK_PAUSES {
            seal.write_all_at(list.as_bytes(), 0)?;
            let now = seal.metadata()?;
            if (now.ctime(), now.ctime_nsec()) > last_change {
                break;
            }
            sleep(TICK_PAUSE);
        }
        io::Result::Ok(())
    };
    let _ = write();
}

/// Makes the seal match nothing.
pub(crate) fn invalidate(directory: &Path) {
    let seal = File::options().write(true).open(directory.join(SEAL));
    let _ = seal.and_then(|seal| seal.set_len(FIRST_LINE.len() as u64));
}

/// Whether no file has changed, come or gone since the directory was sealed.
pub(crate) fn matches(directory: &Path) -> bool {
    let Ok((list, _)) = list(directory) else { return false };
    // A ctime may have had more digits.
    let sealed = read(directory, 2 * list.len());
    let sealed = String::from_utf8_lossy(&sealed);
    sealed.lines().count() == list.lines().count()
        && sealed
            .lines()
            .zip(list.lines())
            .all(|(old, new)| old == new || is_only_relinked(old, new) && is_recent(directory))
}

/// Whether two lines are of a file that had several names and has another number of them, and differ
/// in nothing else but the ctime.
fn is_only_relinked(old: &str, new: &str) -> bool {
    fn split(line: &str) -> Option<(&str, &str)> {
        let (fields, rest) = line.rsplit_once(LINKS)?;
        Some((fields, rest.split_once(' ')?.0))
    }
    split(old).zip(split(new)).is_some_and(|(old, new)| old.0 == new.0 && old.1 != new.1)
}

fn is_recent(directory: &Path) -> bool {
    let sealed = directory.join(SEAL).metadata().and_then(|seal| seal.modified());
    sealed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < RELINKING_GRACE))
}

/// Whether the directory was ever sealed.
pub(crate) fn exists(directory: &Path) -> bool {
    read(directory, FIRST_LINE.len()) == FIRST_LINE.as_bytes()
}

fn read(directory: &Path, limit: usize) -> Vec<u8> {
    let (path, mut bytes) = (directory.join(SEAL), Vec::new());
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(limit as u64).read_to_end(&mut bytes));
    }
    bytes
}

/// The seal's text, and the time of the last change.
fn list(directory: &Path) -> io::Result<(String, (i64, i64))> {
    let (mut lines, mut last_change) = (Vec::new(), (0, 0));
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        if name != SEAL && name != SOCKET {
            let stat = entry.metadata()?;
            let (modified, changed) =
                ((stat.mtime(), stat.mtime_nsec()), (stat.ctime(), stat.ctime_nsec()));
            let links =
                if stat.nlink() > 1 { format!("{LINKS}{}", stat.nlink()) } else { "".into() };
            lines.push(format!(
                "{name:?} {} {} {modified:?}{links} {changed:?}\n",
                stat.ino(),
                stat.len()
            ));
            last_change = last_change.max(changed);
        }
    }
    lines.sort();
    Ok((FIRST_LINE.to_owned() + &lines.concat(), last_change))
}
