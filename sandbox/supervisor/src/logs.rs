//! Logs that a guest cannot grow without bound.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;

use calve_home::{Directory, LogFiles};

/// A log is two files of up to this size. When the newer is full, it replaces the older.
const HALF_LEN: usize = 8 << 20;
/// Enough for an oops and the panic that follows it.
const TAIL_LEN: usize = 8 << 10;

pub(crate) struct LogWriter<'a> {
    directory: &'a Directory,
    files: LogFiles,
    /// Most sandboxes never write to their console, so the file is created on first use.
    file: Option<File>,
    len: usize,
    tail: Vec<u8>,
    /// Whether it also goes to the owner's standard error.
    pub(crate) is_shown: bool,
}

impl<'a> LogWriter<'a> {
    pub(crate) fn new(directory: &'a Directory, files: LogFiles) -> Self {
        Self { directory, files, file: None, len: 0, tail: Vec::new(), is_shown: false }
    }

    /// A full disk does not stop the guest. It loses the bytes, and whoever reads the log is told.
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        if self.is_shown {
            let _ = io::stderr().write_all(bytes);
        }
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_LEN));
        if let Err(error) = self.store(bytes) {
            // A short link takes no block of a disk that is full.
            let errno = error.raw_os_error().unwrap_or(libc::EIO).to_string();
            let _ = symlink(errno, self.directory.file(self.files.error));
        }
    }

    /// The last of what was written.
    pub(crate) fn tail(&self) -> &[u8] {
        &self.tail
    }

    fn store(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.len >= HALF_LEN {
            fs::rename(
                self.directory.file(self.files.newer),
                self.directory.file(self.files.older),
            )?;
            (self.file, self.len) = (None, 0);
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                // An earlier supervisor of the sandbox may have begun it.
                let path = self.directory.file(self.files.newer);
                let file = File::options().append(true).create(true).open(path)?;
                self.len = file.metadata()?.len() as usize;
                self.file.insert(file)
            }
        };
        file.write_all(bytes)?;
        self.len += bytes.len();
        Ok(())
    }
}

impl Write for LogWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_keeps_its_end_in_two_files_of_bounded_size() {
        let home = tempfile::tempdir().unwrap();
        let directory = Directory::open(home.path().into()).unwrap().unwrap();
        let mut log = LogWriter::new(&directory, LogFiles::CONSOLE);
        for mib in 0..26 {
            log.append(&vec![mib; 1 << 20]);
        }
        assert_eq!(log.tail(), [25; TAIL_LEN]);
        let kept = [LogFiles::CONSOLE.older, LogFiles::CONSOLE.newer]
            .map(|name| fs::read(directory.file(name)).unwrap());
        assert_eq!(kept.map(|half| (half[0], half.len())), [(16, HALF_LEN), (24, 2 << 20)]);
        assert_eq!(fs::read_dir(&home).unwrap().count(), 2);
    }
}
