//! Reads a log as it grows. A log is two files, and the newer replaces the older when it is full.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use crate::error::During;
use crate::{Log, Result, Sandbox};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

impl Sandbox {
    /// Copies a log to `out` from its start and then as it grows, until the sandbox stops or, for
    /// [`Log::Output`], its main process ends. If `out` falls more than 8 MiB behind, it may miss
    /// what the log has dropped meanwhile.
    pub fn follow_log(&self, log: Log, out: &mut impl Write) -> Result<()> {
        let [older, newer] =
            [log.files().older, log.files().newer].map(|name| self.connection.directory.file(name));
        let mut follower = Follower::default();
        loop {
            // The log is whole before its end is recorded.
            let info = self.info();
            let has_ended = info.stop.is_some() || log == Log::Output && info.exit_code.is_some();
            let copied = follower.catch_up(&older, &newer, out).and_then(|()| out.flush());
            copied.during(|| format!("pass on the log of {:?}", self.name()))?;
            if has_ended {
                return Ok(());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

#[derive(Default)]
struct Follower {
    /// The half that was read last, at its end.
    current: Option<File>,
}

impl Follower {
    fn catch_up(&mut self, older: &Path, newer: &Path, out: &mut impl Write) -> io::Result<()> {
        // If the halves change meanwhile, this order finds one of them twice, and skips none.
        let (newer, older) = (open(newer)?, open(older)?);
        let mut halves: Vec<_> = [older, newer].into_iter().flatten().collect();
        halves.dedup_by_key(|half| inode(half));
        let current = self.current.as_ref().map(inode);
        let seen = halves.iter().position(|half| Some(inode(half)) == current);
        if let Some(current) = &mut self.current {
            io::copy(current, out)?;
        }
        for half in halves.into_iter().skip(seen.map_or(0, |index| index + 1)) {
            io::copy(self.current.insert(half), out)?;
        }
        Ok(())
    }
}

fn inode(file: &File) -> Option<u64> {
    file.metadata().ok().map(|metadata| metadata.ino())
}

fn open(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every order of writing, changing halves and reading, unless the reader falls too far behind.
    #[test]
    fn nothing_is_repeated_or_skipped_as_the_halves_change() {
        'orders: for order in 0..3_u32.pow(6) {
            let directory = tempfile::tempdir().unwrap();
            let [older, newer] = ["older", "newer"].map(|name| directory.path().join(name));
            let (mut follower, mut written, mut read) = (Follower::default(), vec![], vec![]);
            let mut unread_changes = 0;
            for step in 0..6 {
                match order / 3_u32.pow(step) % 3 {
                    0 => {
                        let file = File::options().append(true).create(true).open(&newer);
                        file.unwrap().write_all(&[step as u8]).unwrap();
                        written.push(step as u8);
                    }
                    1 => unread_changes += u32::from(std::fs::rename(&newer, &older).is_ok()),
                    _ => {
                        follower.catch_up(&older, &newer, &mut read).unwrap();
                        unread_changes = 0;
                    }
                }
                if unread_changes > 1 {
                    continue 'orders;
                }
            }
            follower.catch_up(&older, &newer, &mut read).unwrap();
            assert_eq!(read, written, "order {order}");
        }
    }
}
