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
use calve_snapshot::directory::MEMORY;

pub(crate) const SEAL: &str = "seal";
const FIRST_LINE: &str = "calve cache entry\n";
const TICK_PAUSE: Duration = Duration::from_millis(2);
/// Some file systems keep times in whole seconds.
const MAX_TICK_PAUSES: u32 = 1000;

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
            .all(|(old, new)| old == new || is_only_linked(directory, old, new))
}

/// A sandbox's checkpoints are hard links to its snapshot's RAM and disks, and each sets their ctime.
fn is_only_linked(directory: &Path, old: &str, new: &str) -> bool {
    let is_shared = |name: &&str| *name == MEMORY || name.ends_with(".qcow2");
    let without_ctime = |line| str::rsplit_once(line, '(').map(|(rest, _)| rest);
    let file = new
        .split('"')
        .nth(1)
        .filter(is_shared)
        .and_then(|name| directory.join(name).metadata().ok());
    without_ctime(old) == without_ctime(new) && file.is_some_and(|file| file.nlink() > 1)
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
            lines.push(format!(
                "{name:?} {} {} {modified:?} {changed:?}\n",
                stat.ino(),
                stat.len()
            ));
            last_change = last_change.max(changed);
        }
    }
    lines.sort();
    Ok((FIRST_LINE.to_owned() + &lines.concat(), last_change))
}
