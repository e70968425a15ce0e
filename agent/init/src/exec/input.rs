//! Passes bytes from a connection of their own to a program's standard input.

use std::os::fd::OwnedFd;

use calve_wire::MAX_PAYLOAD_BYTES;
use rustix::event::PollFlags;
use rustix::io::Errno;

use crate::connection::Connection;
use crate::failure::{Failure, Result};
use crate::fd;
use crate::poll::Poll;

/// Ctrl-D.
const END_OF_FILE: u8 = 4;

pub(super) struct Input {
    sink: Option<OwnedFd>,
    source: Option<Connection>,
    /// Nothing more is read from the host until this has been written.
    unwritten: Vec<u8>,
    has_ended: bool,
    is_terminal: bool,
    is_within_line: bool,
    /// It was closed before all that it had been given was written.
    has_lost_bytes: bool,
}

impl Input {
    pub(super) fn new(sink: OwnedFd, is_terminal: bool) -> Self {
        Self {
            sink: Some(sink),
            source: None,
            unwritten: Vec::new(),
            has_ended: false,
            is_terminal,
            is_within_line: false,
            has_lost_bytes: false,
        }
    }

    pub(super) fn connect(&mut self, connection: Connection) {
        if self.has_ended || self.source.is_some() {
            return connection.fail(&closed());
        }
        connection.report(Ok(()));
        self.source = Some(connection);
    }

    /// Forgets a connection that was reset, without ending the input.
    pub(super) fn disconnect(&mut self) {
        self.source = None;
    }

    /// Whether all that it was given has been written, or lost.
    pub(super) fn is_idle(&self) -> bool {
        self.unwritten.is_empty()
    }

    pub(super) fn has_lost_bytes(&self) -> bool {
        self.has_lost_bytes
    }

    /// Takes bytes that come without a connection, while it is idle.
    pub(super) fn push(&mut self, bytes: Vec<u8>) -> Result {
        if self.has_ended {
            return Err(closed());
        }
        self.is_within_line = !matches!(bytes.last(), Some(b'\n' | b'\r'));
        self.unwritten = bytes;
        self.write();
        Ok(())
    }

    pub(super) fn watch(&self, poll: &mut Poll) {
        if let Some((fd, event)) = self.awaited() {
            poll.watch(fd, event);
        }
    }

    fn awaited(&self) -> Option<(&OwnedFd, PollFlags)> {
        if self.unwritten.is_empty() {
            Some((&self.source.as_ref()?.socket, Poll::READABLE))
        } else {
            Some((self.sink.as_ref()?, Poll::WRITABLE))
        }
    }

    pub(super) fn advance(&mut self, poll: &Poll) {
        if !self.awaited().is_some_and(|(fd, _)| poll.is_ready(fd)) {
            return;
        }
        if let Some(source) = &self.source
            && self.unwritten.is_empty()
        {
            match fd::read_into(&source.socket, &mut self.unwritten, MAX_PAYLOAD_BYTES) {
                Err(Errno::AGAIN) => {}
                Ok(1..) => {
                    self.is_within_line = !matches!(self.unwritten.last(), Some(b'\n' | b'\r'));
                }
                Ok(0) | Err(_) => {
                    self.source = None;
                    return self.end_unless_connected();
                }
            }
        }
        self.write();
    }

    /// Input that has a connection ends when that does, once all of it has been passed on.
    pub(super) fn end_unless_connected(&mut self) {
        if self.source.is_some() || self.has_ended {
            return;
        }
        self.has_ended = true;
        if self.is_terminal {
            // Within a line, the first Ctrl-D only delivers that line.
            self.unwritten.resize(1 + usize::from(self.is_within_line), END_OF_FILE);
        }
        self.write();
    }

    pub(super) fn close(&mut self) {
        self.sink = None;
        self.source = None;
        self.has_lost_bytes |= !self.unwritten.is_empty();
        self.unwritten = Vec::new();
        self.has_ended = true;
    }

    fn write(&mut self) {
        let Some(sink) = &self.sink else { return };
        match rustix::io::write(sink, &self.unwritten) {
            Ok(count) => drop(self.unwritten.drain(..count)),
            // A full terminal that no program has open reports the hang-up only to `poll`.
            Err(Errno::AGAIN) if !Poll::is_now(sink, Poll::HANG_UP) => {}
            Err(_) => self.close(),
        }
        if self.has_ended && self.unwritten.is_empty() {
            self.close();
        }
    }
}

pub(super) fn closed() -> Failure {
    Failure::new(Errno::PIPE, "the process takes no more input")
}

#[cfg(test)]
mod tests {
    use calve_wire::kind;

    use super::*;

    /// What the program reads if the host sends `text` and closes its connection.
    fn delivered(text: &[u8], is_terminal: bool) -> Vec<u8> {
        let (program, sink) = fd::socket_pair().unwrap();
        let (mut host, connection) = Connection::pair();
        let mut input = Input::new(sink, is_terminal);
        input.connect(connection);
        assert_eq!(host.frames()[0].0, kind::DONE);
        fd::write_all(&host.socket, text).unwrap();
        drop(host);
        // `NO_INPUT` must not cut off input that has a connection.
        input.end_unless_connected();
        for _ in 0..2 {
            input.advance(&Poll::once(|poll| input.watch(poll)));
        }
        fd::read_to_end(program).unwrap()
    }

    #[test]
    fn a_pipe_is_closed_after_all_of_the_input() {
        assert_eq!(delivered(b"abc", false), b"abc");
    }

    #[test]
    fn a_terminal_gets_a_second_ctrl_d_within_a_line() {
        assert_eq!(delivered(b"abc\n", true), b"abc\n\x04");
        assert_eq!(delivered(b"abc", true), b"abc\x04\x04");
    }

    #[test]
    fn input_that_has_ended_refuses_a_connection() {
        let (_program, sink) = fd::socket_pair().unwrap();
        let (mut host, connection) = Connection::pair();
        let mut input = Input::new(sink, false);
        input.end_unless_connected();
        input.connect(connection);
        assert_eq!(host.frames()[0].0, kind::FAILED);
    }
}
