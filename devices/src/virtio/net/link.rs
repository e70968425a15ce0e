//! What a network interface is plugged into.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use vm_memory::VolatileSlice;

use super::{FrameSocket, Tap};
use crate::virtio::buffers;

/// The host's side of a network interface. Frames cross it with a virtio header in front.
#[derive(Debug)]
pub enum Link {
    /// A tap, with no copy in between.
    Tap(Tap),
    /// A process that does the networking.
    Socket(FrameSocket),
    /// Nothing: frames from the guest are dropped.
    Unplugged,
}

impl Link {
    pub(super) fn tap(&self) -> Option<&Tap> {
        if let Self::Tap(tap) = self { Some(tap) } else { None }
    }

    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Tap(tap) => Some(tap.as_fd()),
            Self::Socket(socket) => Some(socket.as_fd()),
            Self::Unplugged => None,
        }
    }

    /// Says which offloads the driver takes, as `TUN_F_*` flags.
    pub(super) fn set_offloads(&mut self, offloads: u32) -> io::Result<()> {
        match self {
            Self::Tap(tap) => tap.set_offloads(offloads)?,
            Self::Socket(socket) => socket.set_offloads(offloads),
            Self::Unplugged => {}
        }
        Ok(())
    }

    /// Whether it can take a frame now.
    pub(super) fn can_send(&mut self) -> bool {
        if let Self::Socket(socket) = self { socket.flush() } else { true }
    }

    /// As on a wire, a frame that is malformed or finds the link down is just lost.
    pub(super) fn send<'a>(&mut self, frame: impl Iterator<Item = VolatileSlice<'a>>) {
        match self {
            Self::Tap(tap) => drop(buffers::write_to(tap.as_fd(), frame)),
            Self::Socket(socket) => socket.send(frame),
            Self::Unplugged => {}
        }
    }

    /// Reads one frame, cut to fit.
    pub(super) fn receive<'a>(
        &mut self,
        slices: impl Iterator<Item = VolatileSlice<'a>>,
    ) -> io::Result<usize> {
        buffers::read_from(self.fd().ok_or(io::ErrorKind::WouldBlock)?, slices)
    }
}
