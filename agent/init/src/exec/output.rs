//! Passes a program's output on from its pipes or terminal, and then its status.

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use calve_wire::{Frame, HEADER_BYTES, MAX_PAYLOAD_BYTES, cause, kind};
use rustix::io::{Errno, Result};

use super::linger::{Linger, Survivors};
use crate::connection::Connection;
use crate::fd;
use crate::poll::Poll;

/// More than a terminal holds. Unlike a pipe, it cannot report how much that is.
const TERMINAL_BYTES: usize = 256 << 10;
/// With its header, a frame fills one vsock packet.
pub(super) const CHUNK_BYTES: usize = MAX_PAYLOAD_BYTES - HEADER_BYTES;

/// Where the frames go: to the host, or into a detached process's record.
pub(super) trait Sink {
    /// Has the next wait end when it can take more.
    fn watch_for_room(&self, poll: &mut Poll);
    fn may_have_room(&self, poll: &Poll) -> bool;
    /// Takes the start of what is left of a frame, or fails with `EAGAIN`.
    fn write(&mut self, frame: &[u8]) -> Result<usize>;
}

impl Sink for Connection {
    fn watch_for_room(&self, poll: &mut Poll) {
        poll.watch(&self.socket, Poll::WRITABLE);
    }

    fn may_have_room(&self, poll: &Poll) -> bool {
        poll.is_ready(&self.socket)
    }

    fn write(&mut self, frame: &[u8]) -> Result<usize> {
        rustix::io::write(&self.socket, frame)
    }
}

struct Stream {
    fd: OwnedFd,
    kind: u8,
    /// How much more to send. The cutoff limits it, so that a daemon cannot delay the status.
    remaining: usize,
}

pub(super) struct Output {
    pub(super) status: Option<ExitStatus>,
    /// One of [`cause`].
    pub(super) cause: u8,
    pub(super) has_sent_status: bool,
    /// How many bytes of output have been sent in whole frames.
    pub(super) offset: u64,
    streams: Vec<Stream>,
    is_terminal: bool,
    /// Set from the exit until the cutoff.
    linger: Option<Linger>,
    /// Nothing more is read from the program until this has been sent.
    frame: Vec<u8>,
    /// How much of `frame` has been sent.
    sent: usize,
}

impl Output {
    /// A terminal has no `stderr` of its own.
    pub(super) fn new(stdout: OwnedFd, stderr: Option<OwnedFd>) -> Self {
        let is_terminal = stderr.is_none();
        let mut streams = vec![Stream { fd: stdout, kind: kind::STDOUT, remaining: usize::MAX }];
        streams.extend(stderr.map(|fd| Stream { fd, kind: kind::STDERR, remaining: usize::MAX }));
        Self {
            status: None,
            cause: cause::NONE,
            has_sent_status: false,
            offset: 0,
            streams,
            is_terminal,
            linger: None,
            frame: Vec::new(),
            sent: 0,
        }
    }

    pub(super) fn record_exit(&mut self, status: ExitStatus) {
        self.status = Some(status);
        if self.streams.iter().all(|stream| Poll::is_now(&stream.fd, Poll::HANG_UP)) {
            self.limit_to_written();
        } else {
            self.linger = Some(Linger::new());
        }
    }

    /// After the exit, stops waiting for late output. The status follows what has been written.
    pub(super) fn cut_off(&mut self) {
        if self.linger.take().is_some() {
            self.limit_to_written();
        }
    }

    fn limit_to_written(&mut self) {
        for stream in &mut self.streams {
            stream.remaining = if self.is_terminal {
                TERMINAL_BYTES
            } else {
                rustix::io::ioctl_fionread(&stream.fd).unwrap_or(0) as usize
            };
        }
    }

    pub(super) fn is_cut_off(&self) -> bool {
        self.status.is_some() && self.linger.is_none()
    }

    /// If one connection got only a part of a frame, the next gets all of it.
    pub(super) fn rewind(&mut self) {
        self.sent = 0;
    }

    pub(super) fn discard(&mut self, discarded: &mut Vec<OwnedFd>) {
        discarded.extend(self.streams.drain(..).map(|stream| stream.fd));
    }

    pub(super) fn is_pending(&self) -> bool {
        self.has_frame_due() || is_any_readable(&self.streams)
    }

    fn has_frame_due(&self) -> bool {
        !self.frame.is_empty() || self.is_cut_off()
    }

    pub(super) fn watch(&self, poll: &mut Poll, sink: &dyn Sink) {
        if self.has_frame_due() {
            return sink.watch_for_room(poll);
        }
        for stream in &self.streams {
            poll.watch(&stream.fd, Poll::READABLE);
        }
        if let Some(linger) = &self.linger {
            poll.wake_within(linger.time_to_next_sample());
        }
    }

    /// Sends at most a frame of each stream, and returns whether the sink is still needed.
    pub(super) fn advance(
        &mut self,
        poll: &Poll,
        sink: &mut dyn Sink,
        survivors: &Survivors,
        discarded: &mut Vec<OwnedFd>,
    ) -> bool {
        let may_progress = self.linger.is_some()
            || self.has_frame_due() && sink.may_have_room(poll)
            || self.streams.iter().any(|stream| poll.is_ready(&stream.fd));
        if !may_progress {
            return true;
        }
        let result = self.flush(sink).and_then(|()| {
            if let Some(linger) = &mut self.linger
                && linger.is_over(survivors, || is_any_readable(&self.streams))
            {
                self.cut_off();
            }
            self.send(sink, discarded)
        });
        matches!(result, Ok(()) | Err(Errno::AGAIN))
    }

    /// No frame may be waiting.
    fn send(&mut self, sink: &mut dyn Sink, discarded: &mut Vec<OwnedFd>) -> Result<()> {
        for _ in 0..self.streams.len() {
            // The streams take turns, so that neither starves the other.
            let mut stream = self.streams.remove(0);
            match self.read(&mut stream) {
                Ok(1..) if stream.remaining > 0 => self.streams.push(stream),
                Err(Errno::AGAIN) if !self.is_cut_off() => self.streams.push(stream),
                _ => discarded.push(stream.fd),
            }
            self.flush(sink)?;
        }
        if let Some(status) = self.status
            && self.streams.is_empty()
        {
            self.linger = None;
            let exit = Frame::new(kind::EXIT).u32(status.into_raw().cast_unsigned());
            self.frame = exit.u8(self.cause).finish();
        }
        self.flush(sink)
    }

    fn read(&mut self, stream: &mut Stream) -> Result<usize> {
        self.frame.resize(HEADER_BYTES, 0);
        let result = fd::read_into(&stream.fd, &mut self.frame, stream.remaining.min(CHUNK_BYTES));
        if let Ok(count @ 1..) = result {
            self.frame[..HEADER_BYTES].copy_from_slice(&calve_wire::header(stream.kind, count));
            stream.remaining -= count;
        } else {
            self.frame.clear();
        }
        result
    }

    /// Fails with `EPIPE` once it has sent the status, which ends the connection.
    fn flush(&mut self, sink: &mut dyn Sink) -> Result<()> {
        while self.sent < self.frame.len() {
            self.sent += sink.write(&self.frame[self.sent..])?;
        }
        let was_last = self.frame.first() == Some(&kind::EXIT);
        if !was_last {
            self.offset += self.frame.len().saturating_sub(HEADER_BYTES) as u64;
        }
        self.frame.clear();
        self.sent = 0;
        self.has_sent_status |= was_last;
        if was_last { Err(Errno::PIPE) } else { Ok(()) }
    }
}

fn is_any_readable(streams: &[Stream]) -> bool {
    streams.iter().any(|stream| Poll::is_now(&stream.fd, Poll::READABLE))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An output, and the program's ends of its stdout and stderr.
    fn piped() -> (Output, [OwnedFd; 2]) {
        let [stdout, stderr] = [(); 2].map(|()| fd::pipe().unwrap());
        fd::set_blocking(&stdout.0, false).and(fd::set_blocking(&stderr.0, false)).unwrap();
        (Output::new(stdout.0, Some(stderr.0)), [stdout.1, stderr.1])
    }

    fn send_some(output: &mut Output, discarded: &mut Vec<OwnedFd>) -> Vec<(u8, Vec<u8>)> {
        let (mut host, mut agent) = Connection::pair();
        let _ = output.send(&mut agent, discarded);
        host.frames()
    }

    #[test]
    fn the_status_follows_all_of_the_output() {
        let (mut output, [stdout, stderr]) = piped();
        fd::write_all(stdout, b"out").and(fd::write_all(stderr, b"err")).unwrap();
        output.record_exit(ExitStatus::from_raw(3 << 8));
        let expected = [
            (kind::STDOUT, b"out".into()),
            (kind::STDERR, b"err".into()),
            (kind::EXIT, vec![0, 3, 0, 0, 0]),
        ];
        assert_eq!(send_some(&mut output, &mut Vec::new()), expected);
        assert!(output.has_sent_status);
    }

    #[test]
    fn late_output_is_sent_until_the_cutoff_and_its_pipe_then_stays_open() {
        let (mut output, [daemon, _]) = piped();
        let mut discarded = Vec::new();
        output.record_exit(ExitStatus::from_raw(0));
        fd::write_all(&daemon, b"late").unwrap();
        assert_eq!(send_some(&mut output, &mut discarded), [(kind::STDOUT, b"late".into())]);

        fd::write_all(&daemon, b"last").unwrap();
        output.cut_off();
        fd::write_all(&daemon, b"dropped").unwrap();
        let expected = [(kind::STDOUT, b"last".into()), (kind::EXIT, vec![0; 5])];
        assert_eq!(send_some(&mut output, &mut discarded), expected);
        assert!(!Poll::is_now(&daemon, Poll::HANG_UP));
    }
}
