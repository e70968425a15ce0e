//! Ethernet over a `SOCK_SEQPACKET` socket, to a process that does the networking.
//!
//! Each message is a frame behind its virtio header, as on a tap. The device also sends messages of
//! one byte, which say whether the driver takes TCP segments that are long and have no checksum.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use vm_memory::VolatileSlice;

use crate::virtio::buffers;

/// The length of the virtio header.
pub const HEADER_LEN: usize = super::HEADER_LEN;
/// The length of the longest message.
pub const MAX_LEN: usize = super::MAX_LEN;
/// The driver takes such segments.
pub const OFFLOADS_ON: u8 = 1;
/// It does not.
pub const OFFLOADS_OFF: u8 = 0;

/// The device's end of the socket.
#[derive(Debug)]
pub struct FrameSocket {
    socket: OwnedFd,
    /// The frame that found the socket full, and at most one message about offloads after it.
    unsent: VecDeque<Vec<u8>>,
}

impl FrameSocket {
    /// Takes a connected socket, and makes it non-blocking.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self { socket, unsent: VecDeque::new() })
    }

    /// `offloads` has the `TUN_F_*` flags of what the driver takes.
    pub(super) fn set_offloads(&mut self, offloads: u32) {
        const ALL: u32 = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
        self.unsent.retain(|message| message.len() > 1);
        self.unsent.push_back(vec![if offloads & ALL == ALL { OFFLOADS_ON } else { OFFLOADS_OFF }]);
        self.flush();
    }

    /// Sends what has had to wait, and says whether a frame can follow.
    pub(super) fn flush(&mut self) -> bool {
        while let Some(message) = self.unsent.front() {
            if rustix::io::write(&self.socket, message) == Err(rustix::io::Errno::AGAIN) {
                return false;
            }
            self.unsent.pop_front();
        }
        true
    }

    /// Sends a frame straight from guest memory. It is copied only if it has to wait.
    pub(super) fn send<'a>(&mut self, slices: impl Iterator<Item = VolatileSlice<'a>>) {
        let slices: Vec<_> = slices.collect();
        let len = slices.iter().map(VolatileSlice::len).sum();
        if len <= HEADER_LEN {
            return;
        }
        let sent = buffers::write_to(self.socket.as_fd(), slices.iter().copied());
        if sent.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            let (mut frame, mut copied) = (vec![0; len], 0);
            for slice in slices {
                copied += slice.copy_to(&mut frame[copied..]);
            }
            self.unsent.push_back(frame);
        }
    }
}

impl AsFd for FrameSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
