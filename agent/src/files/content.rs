//! The bytes of a guest's file, as a stream in either direction.

use std::path::Path;

use calve_wire::{Frame, MAX_PAYLOAD_BYTES, kind, write_mode};

use super::Files;
use crate::connection::Connection;
use crate::copy::next_deadline;
use crate::{Error, Result};

/// What a write does with a file that exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteMode {
    /// A complete new file takes its place, where that is possible.
    Replace,
    /// It is emptied, and written in place.
    Overwrite,
    /// It grows.
    Append,
}

/// A regular file that is being read.
#[derive(Debug)]
pub struct FileReader {
    /// It is `None` after the end.
    connection: Option<Connection>,
    remaining: u64,
}

/// A regular file that is being written.
#[derive(Debug)]
pub struct FileWriter {
    connection: Connection,
    /// The errno and message of the failure that ended it, which every later call repeats.
    failure: Option<(i32, String)>,
}

impl Files {
    /// Opens at most `length` bytes from `offset`.
    pub fn read(&self, path: &Path, offset: u64, length: u64) -> Result<FileReader> {
        let connection = self.call(self.request(kind::READ, path).u64(offset).u64(length))?;
        Ok(FileReader { connection: Some(connection), remaining: length })
    }

    /// Opens a file, and makes any directories that lead to it. Without `permissions`, a file that
    /// exists keeps its own.
    pub fn write(
        &self,
        path: &Path,
        how: WriteMode,
        permissions: Option<u32>,
    ) -> Result<FileWriter> {
        let request = self.request(kind::WRITE, path).u8(match how {
            WriteMode::Replace => write_mode::REPLACE,
            WriteMode::Overwrite => write_mode::OVERWRITE,
            WriteMode::Append => write_mode::APPEND,
        });
        let request = request.flag(permissions.is_some()).u32(permissions.unwrap_or(0));
        Ok(FileWriter { connection: self.call(request)?, failure: None })
    }
}

impl FileReader {
    /// The next bytes, which are empty only at the end.
    pub fn next_part(&mut self) -> Result<Vec<u8>> {
        let Some(connection) = &mut self.connection else { return Ok(Vec::new()) };
        match connection.receive(next_deadline())? {
            (kind::DATA, data) if (1..=self.remaining).contains(&(data.0.len() as u64)) => {
                self.remaining -= data.0.len() as u64;
                Ok(data.0.into())
            }
            (kind::DONE, _) => {
                self.connection = None;
                Ok(Vec::new())
            }
            (other, fields) => Err(Error::from_frame(other, fields)),
        }
    }
}

impl FileWriter {
    /// Sends bytes. A failure to store them may show only in a later call.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let mut parts = bytes.chunks(MAX_PAYLOAD_BYTES);
        parts.try_for_each(|part| self.send(Frame::new(kind::DATA).array(part)))
    }

    /// Waits until the guest has stored it all. Without this, a file is not replaced.
    pub fn finish(mut self) -> Result<()> {
        self.send(Frame::new(kind::END))?;
        self.connection.await_done(next_deadline()).map(drop)
    }

    fn send(&mut self, frame: Frame) -> Result<()> {
        if let Some((errno, message)) = self.failure.clone() {
            return Err(Error::Guest { errno, message });
        }
        let error = match self.connection.send(&frame.finish(), next_deadline()) {
            Ok(()) => return Ok(()),
            // An agent that fails sends the reason before it closes the connection.
            Err(lost @ Error::Disconnected) => {
                self.connection.await_done(next_deadline()).err().unwrap_or(lost)
            }
            Err(error) => error,
        };
        // A part of a frame may have been sent, so nothing can follow it.
        let errno = match &error {
            Error::Guest { errno, .. } => *errno,
            _ => rustix::io::Errno::PIPE.raw_os_error(),
        };
        self.failure = Some((errno, error.to_string()));
        Err(error)
    }
}
