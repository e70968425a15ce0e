//! Bytes on their way from one socket to another. No call here waits.

use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvFlags, SendFlags};

use crate::format::{HEADER_BYTES, header, kind};

/// The header of `DATA`, and the stream's id.
const DATA_PREFIX_BYTES: usize = HEADER_BYTES + size_of::<u32>();
/// With its header, a packet of this size fits in one page.
const SMALL_PACKET_BYTES: usize = 2048;

#[derive(Default)]
pub(super) struct Buffer {
    storage: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.storage[self.start..self.end]
    }

    pub(super) fn len(&self) -> usize {
        self.end - self.start
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn consume(&mut self, count: usize) {
        self.start += count;
        if self.is_empty() {
            (self.start, self.end) = (0, 0);
        }
    }

    /// The `count` bytes after its end.
    fn space(&mut self, count: usize) -> &mut [u8] {
        if self.end + count > self.storage.len() && self.start > 0 {
            self.storage.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.len());
        }
        if self.end + count > self.storage.len() {
            self.storage.resize(self.end + count, 0);
        }
        &mut self.storage[self.end..][..count]
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.space(bytes.len()).copy_from_slice(bytes);
        self.end += bytes.len();
    }

    /// Appends a frame whose payload is these numbers.
    pub(super) fn push_frame(&mut self, kind: u8, numbers: &[u32]) {
        self.push(&header(kind, size_of_val(numbers)));
        for number in numbers {
            self.push(&number.to_le_bytes());
        }
    }

    /// Appends what one read gives, and returns how much that is.
    pub(super) fn receive(&mut self, socket: &OwnedFd, limit: usize) -> Result<usize> {
        let (count, _) = net::recv(socket, self.space(limit), RecvFlags::DONTWAIT)?;
        self.end += count;
        Ok(count)
    }

    /// The same, as a `DATA` frame of the stream `id`. At the socket's end it appends nothing.
    pub(super) fn receive_frame(
        &mut self,
        id: u32,
        socket: &OwnedFd,
        limit: usize,
    ) -> Result<usize> {
        let (prefix, data) = self.space(DATA_PREFIX_BYTES + limit).split_at_mut(DATA_PREFIX_BYTES);
        let (count, _) = net::recv(socket, data, RecvFlags::DONTWAIT)?;
        if count > 0 {
            let header = header(kind::DATA, size_of::<u32>() + count);
            prefix.copy_from_slice([header, id.to_le_bytes()].as_flattened());
            self.end += DATA_PREFIX_BYTES + count;
        }
        Ok(count)
    }

    /// Writes as much as the socket takes, and returns how much that is.
    pub(super) fn send(&mut self, socket: &OwnedFd) -> Result<usize> {
        let count = send(socket, self.bytes())?;
        self.consume(count);
        Ok(count)
    }

    /// The same for vsock, which fails if the guest lacks contiguous memory for a large packet.
    /// That must not end the link, and every stream with it.
    pub(super) fn send_to_link(&mut self, link: &OwnedFd) -> Result<usize> {
        for limit in [self.len(), self.len().min(SMALL_PACKET_BYTES)] {
            match send(link, &self.bytes()[..limit]) {
                Err(Errno::NOMEM | Errno::NOBUFS) => {}
                sent => return sent.inspect(|&count| self.consume(count)),
            }
        }
        Ok(0)
    }
}

/// Writes as much as the socket takes, and returns how much that is.
pub(super) fn send(socket: &OwnedFd, bytes: &[u8]) -> Result<usize> {
    if bytes.is_empty() {
        return Ok(0);
    }
    match net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        sent => sent,
    }
}
