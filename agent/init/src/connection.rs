//! Frames on one connection, from the host or from a child of the agent.

use std::os::fd::{AsFd, OwnedFd};

use calve_wire::{Fields, Frame, HEADER_BYTES, MAX_PAYLOAD_BYTES, VERSION, kind, parse_header};
use rustix::io::Errno;

use crate::failure::{Context, Failure, Result};
use crate::{child, fd};

pub(crate) struct Connection {
    pub(crate) socket: OwnedFd,
    /// The part of a frame that has arrived. Nothing after that frame is read.
    received: Vec<u8>,
}

/// A complete frame that has been received.
pub(crate) struct Message(Vec<u8>);

impl Message {
    pub(crate) fn kind(&self) -> u8 {
        self.0[0]
    }

    pub(crate) fn fields(&self) -> Fields<'_> {
        Fields(&self.0[HEADER_BYTES..])
    }

    /// A request's fields after the host's version. That is skipped, because every later host can
    /// speak this one.
    pub(crate) fn request_fields(&self) -> Fields<'_> {
        Fields(self.0.get(HEADER_BYTES + size_of::<u32>()..).unwrap_or_default())
    }
}

impl Connection {
    pub(crate) fn new(socket: OwnedFd) -> Self {
        Self { socket, received: Vec::new() }
    }

    /// Fails with `EAGAIN` while the frame is incomplete. Any other error ends the connection.
    pub(crate) fn receive(&mut self, max_payload_bytes: usize) -> rustix::io::Result<Message> {
        loop {
            let payload = parse_header(&self.received).map_or(0, |(_, length)| length);
            if payload > max_payload_bytes {
                return Err(Errno::MSGSIZE);
            }
            let missing = HEADER_BYTES + payload - self.received.len();
            if missing == 0 {
                return Ok(Message(std::mem::take(&mut self.received)));
            }
            if fd::read_into(&self.socket, &mut self.received, missing)? == 0 {
                return Err(Errno::PIPE);
            }
        }
    }

    /// Passes the type of each frame that has arrived to `handle`, and returns whether the
    /// connection is still open.
    pub(crate) fn drain(&mut self, mut handle: impl FnMut(u8)) -> bool {
        loop {
            match self.receive(MAX_PAYLOAD_BYTES) {
                Ok(message) => handle(message.kind()),
                Err(errno) => return errno == Errno::AGAIN,
            }
        }
    }

    /// Sends a connection's first reply, which always fits in the socket's buffer. If the peer has
    /// gone, the next read reports it.
    pub(crate) fn reply(&self, frame: Frame) {
        let _ = fd::write_all(&self.socket, &frame.finish());
    }

    /// Replies with `DONE` or `FAILED`.
    pub(crate) fn report(&self, result: Result) {
        match result {
            Ok(()) => self.reply(Frame::new(kind::DONE).u32(VERSION)),
            Err(failure) => self.fail(&failure),
        }
    }

    pub(crate) fn fail(&self, failure: &Failure) {
        self.reply(failure.to_frame(kind::FAILED));
    }

    /// Sends a frame on a connection that blocks.
    pub(crate) fn send(&self, frame: Frame) -> Result {
        fd::write_all(&self.socket, &frame.finish()).or_cannot("send", "the reply")
    }

    /// Runs `serve` in a child, where the connection blocks, and reports its result to the host.
    pub(crate) fn serve_in_child(mut self, serve: impl FnOnce(&mut Self) -> Result) {
        let forked = child::fork(|| {
            child::close_other_fds(&[self.socket.as_fd()]);
            let result = fd::set_blocking(&self.socket, true)
                .or_cannot("set up", "the connection")
                .and_then(|()| serve(&mut self));
            self.report(result);
            0
        });
        if let Err(failure) = forked.or_cannot("start", "a process for the request") {
            self.fail(&failure);
        }
    }

    /// The two ends of a new connection.
    #[cfg(test)]
    pub(crate) fn pair() -> (Self, Self) {
        let (left, right) = fd::socket_pair().unwrap();
        (Self::new(left), Self::new(right))
    }

    /// The type and payload of each frame that has arrived.
    #[cfg(test)]
    pub(crate) fn frames(&mut self) -> Vec<(u8, Vec<u8>)> {
        let messages = std::iter::from_fn(|| self.receive(MAX_PAYLOAD_BYTES).ok());
        messages.map(|message| (message.kind(), message.fields().0.into())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_can_arrive_a_byte_at_a_time() {
        let (host, mut agent) = Connection::pair();
        for byte in Frame::new(kind::DATA).array(b"abc").finish() {
            assert_eq!(agent.receive(3).err(), Some(Errno::AGAIN));
            fd::write_all(&host.socket, &[byte]).unwrap();
        }
        assert_eq!(agent.frames(), [(kind::DATA, b"abc".into())]);
    }

    #[test]
    fn the_bytes_after_a_frame_stay_in_the_socket() {
        let (host, mut agent) = Connection::pair();
        host.reply(Frame::new(kind::INPUT).u32(1));
        fd::write_all(&host.socket, b"raw input").unwrap();
        drop(host);
        assert_eq!(agent.receive(4).unwrap().kind(), kind::INPUT);
        assert_eq!(fd::read_to_end(&agent.socket).unwrap(), b"raw input");
        assert!(!agent.drain(drop));
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let (host, mut agent) = Connection::pair();
        fd::write_all(&host.socket, &calve_wire::header(kind::DATA, 11)).unwrap();
        assert_eq!(agent.receive(10).err(), Some(Errno::MSGSIZE));
    }
}
