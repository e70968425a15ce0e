//! The bytes of a guest's file, as a stream in either direction.

use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::path::Path;

use super::Files;
use crate::events::lost;
use crate::stop_watcher::StopWatcher;
use crate::{Error, Result};

/// What a write does with a file that exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WriteMode {
    /// The new content takes its place in one step once it is complete, with the old owner and
    /// mode. Where no new file can do that, as in `/proc` or for another user's file, this is
    /// `Overwrite`.
    #[default]
    Replace,
    /// It is emptied, and then written in place.
    Overwrite,
    /// The bytes go at its end.
    Append,
}

/// A guest's file that is being read. Each error holds an [`Error`], and has its cause's kind. The
/// guest decides how much there is, so limit what you collect.
#[derive(Debug)]
pub struct FileReader {
    reader: calve_agent::FileReader,
    part: Cursor<Vec<u8>>,
    stop_watcher: StopWatcher,
}

/// A guest's file that is being written, with errors as a [`FileReader`]'s. Each write is sent at
/// once, and only [`finish`](Self::finish) tells that all were stored.
#[derive(Debug)]
#[must_use = "a file is complete only after `finish`"]
pub struct FileWriter {
    writer: calve_agent::FileWriter,
    stop_watcher: StopWatcher,
}

impl Files<'_> {
    /// Opens a regular file, or a symlink to one.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        self.open_range(path, 0, u64::MAX)
    }

    /// The same, for at most `length` bytes from `offset`.
    pub fn open_range(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        length: u64,
    ) -> Result<FileReader> {
        let reader = self.call(|files| files.read(&self.absolute(path), offset, length))?;
        let stop_watcher = self.sandbox.connection.stop_watcher();
        Ok(FileReader { reader, part: Cursor::default(), stop_watcher })
    }

    /// Creates or [replaces](WriteMode::Replace) a regular file. It follows a symlink, and makes any
    /// missing directories that lead to the path.
    pub fn create(&self, path: impl AsRef<Path>) -> Result<FileWriter> {
        self.create_with(path, WriteMode::Replace, None)
    }

    /// The same with a choice of how to write. Without `permissions`, a file that exists keeps its
    /// own, and a new one gets `0o644`.
    pub fn create_with(
        &self,
        path: impl AsRef<Path>,
        mode: WriteMode,
        permissions: Option<u32>,
    ) -> Result<FileWriter> {
        let mode = match mode {
            WriteMode::Replace => calve_agent::WriteMode::Replace,
            WriteMode::Overwrite => calve_agent::WriteMode::Overwrite,
            WriteMode::Append => calve_agent::WriteMode::Append,
        };
        let writer = self.call(|files| files.write(&self.absolute(path), mode, permissions))?;
        Ok(FileWriter { writer, stop_watcher: self.sandbox.connection.stop_watcher() })
    }
}

impl Read for FileReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.part.position() == self.part.get_ref().len() as u64 {
            let part = self.reader.next_part().map_err(|error| to_io(&self.stop_watcher, error))?;
            self.part = Cursor::new(part);
        }
        self.part.read(buffer)
    }
}

impl FileWriter {
    /// Waits until the guest has the whole file. If the writer is dropped instead, a file that was
    /// to be replaced stays as it was.
    pub fn finish(self) -> Result<()> {
        self.writer.finish().map_err(|error| lost(&self.stop_watcher, error))
    }
}

impl Write for FileWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes).map_err(|error| to_io(&self.stop_watcher, error))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn to_io(stop_watcher: &StopWatcher, error: calve_agent::Error) -> io::Error {
    let error = lost(stop_watcher, error);
    let kind = match &error {
        // Callers try again after this kind, and a guest can choose it.
        Error::Guest(cause) if cause.kind() == ErrorKind::Interrupted => ErrorKind::Other,
        Error::Guest(cause) | Error::Agent(cause) | Error::Io { cause, .. } => cause.kind(),
        Error::TimedOut => ErrorKind::TimedOut,
        _ => ErrorKind::ConnectionAborted,
    };
    io::Error::new(kind, error)
}
