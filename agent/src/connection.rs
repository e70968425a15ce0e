//! Frames over one stream to the agent, with deadlines.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use calve_wire::{Fields, Frame, HEADER_BYTES, MAX_PAYLOAD_BYTES, MAX_REQUEST_BYTES, kind};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::request::request;
use crate::{Error, Result};

/// Longer than `OK 4294967295\n`.
const MAX_GREETING_BYTES: usize = 32;

/// Opens connections to one guest's agent.
#[derive(Clone)]
pub(crate) struct Connector(Arc<dyn Fn() -> io::Result<UnixStream> + Send + Sync>);

impl Connector {
    pub(crate) fn new(
        connect: impl Fn() -> io::Result<UnixStream> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(connect))
    }

    /// Sends a request on a new connection.
    pub(crate) fn open(&self, request: Frame, deadline: Option<Instant>) -> Result<Connection> {
        let stream = (self.0)().map_err(|cause| Error::host("connect to the guest", cause))?;
        Connection::open(stream, request, deadline)
    }

    /// Sends a request, and waits for it to succeed.
    pub(crate) fn call(&self, request: Frame, deadline: Option<Instant>) -> Result<()> {
        self.open(request, deadline)?.await_done(deadline).map(drop)
    }

    /// Asks for the agent's version, with a signal for process 0, which does not exist.
    pub(crate) fn version(&self, deadline: Option<Instant>) -> Result<u32> {
        self.open(request(kind::SIGNAL).u32(0).u32(0), deadline)?.await_done(deadline)
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Connector").finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) stream: Arc<UnixStream>,
    /// Keeps an incomplete frame across a timeout.
    received: Vec<u8>,
    consumed: usize,
}

impl Connection {
    /// Asks the VMM for the agent's port. The request follows at once, which saves a round trip.
    fn open(stream: UnixStream, request: Frame, deadline: Option<Instant>) -> Result<Self> {
        let request = request.finish();
        if request.len() > HEADER_BYTES + MAX_REQUEST_BYTES {
            let problem = format!("it is longer than {} MiB", MAX_REQUEST_BYTES >> 20);
            return Err(Error::invalid("send a request to the guest's agent", problem));
        }
        let mut connection = Self { stream: stream.into(), received: Vec::new(), consumed: 0 };
        let opening = [format!("CONNECT {}\n", calve_wire::PORT).as_bytes(), &request].concat();
        match connection.send(&opening, deadline) {
            // The peer has closed its end, and what it sent first says why.
            Ok(()) | Err(Error::Disconnected) => {}
            Err(error) => return Err(error),
        }
        match connection.read_greeting(deadline) {
            Err(Error::Disconnected) => Err(Error::NotListening),
            result => result.map(|()| connection),
        }
    }

    fn read_greeting(&mut self, deadline: Option<Instant>) -> Result<()> {
        loop {
            let start = &self.received[..self.received.len().min(MAX_GREETING_BYTES)];
            match start.iter().position(|&byte| byte == b'\n') {
                Some(end) if start.starts_with(b"OK ") => {
                    self.consumed = end + 1;
                    return Ok(());
                }
                None if start.len() < MAX_GREETING_BYTES => self.receive_more(deadline)?,
                _ => return Err(Error::Protocol("the connection did not begin with OK".into())),
            }
        }
    }

    pub(crate) fn send(&self, mut bytes: &[u8], deadline: Option<Instant>) -> Result<()> {
        while !bytes.is_empty() {
            match net::send(&self.stream, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait(PollFlags::OUT, deadline)?,
                Err(errno) => return Err(stream_error(errno)),
            }
        }
        Ok(())
    }

    /// The next frame's type and payload.
    pub(crate) fn receive(&mut self, deadline: Option<Instant>) -> Result<(u8, Fields<'_>)> {
        loop {
            if let Some((kind, length)) = self.whole_frame()? {
                let start = self.consumed + HEADER_BYTES;
                self.consumed = start + length;
                return Ok((kind, Fields(&self.received[start..self.consumed])));
            }
            self.receive_more(deadline)?;
        }
    }

    /// Whether [`receive`](Self::receive) would return at once. If not, the stream is not readable.
    pub(crate) fn has_frame(&mut self) -> Result<bool> {
        while self.whole_frame()?.is_none() {
            if !self.receive_available()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The type and payload length of the next frame, once all of it has arrived.
    fn whole_frame(&self) -> Result<Option<(u8, usize)>> {
        let unread = &self.received[self.consumed..];
        match calve_wire::parse_header(unread) {
            Some((_, length)) if length > MAX_PAYLOAD_BYTES => {
                Err(Error::Protocol(format!("a frame of {length} bytes is too long")))
            }
            header => Ok(header.filter(|(_, length)| HEADER_BYTES + length <= unread.len())),
        }
    }

    /// Waits for an operation to succeed, and returns the agent's version.
    pub(crate) fn await_done(&mut self, deadline: Option<Instant>) -> Result<u32> {
        self.await_done_with_fields(deadline).map(|(version, _)| version)
    }

    /// The same, with the fields that follow the version.
    pub(crate) fn await_done_with_fields(
        &mut self,
        deadline: Option<Instant>,
    ) -> Result<(u32, Fields<'_>)> {
        match self.receive(deadline)? {
            (kind::DONE, mut fields) => Ok((fields.u32()?, fields)),
            (other, fields) => Err(Error::from_frame(other, fields)),
        }
    }

    fn receive_more(&mut self, deadline: Option<Instant>) -> Result<()> {
        loop {
            self.wait(PollFlags::IN, deadline)?;
            if self.receive_available()? {
                return Ok(());
            }
        }
    }

    /// Returns whether there were any bytes.
    fn receive_available(&mut self) -> Result<bool> {
        self.received.drain(..std::mem::take(&mut self.consumed));
        self.received.reserve(HEADER_BYTES + MAX_PAYLOAD_BYTES);
        match net::recv(&self.stream, spare_capacity(&mut self.received), RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(Error::Disconnected),
            Ok(_) => Ok(true),
            Err(Errno::AGAIN) => Ok(false),
            Err(errno) => Err(stream_error(errno)),
        }
    }

    /// Fails after the deadline even if the stream is ready, since a guest can keep it so forever.
    fn wait(&self, event: PollFlags, deadline: Option<Instant>) -> Result<()> {
        loop {
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Err(Error::TimedOut);
            }
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            match poll(&mut [PollFd::new(&self.stream, event)], timeout.as_ref()) {
                Ok(0) | Err(Errno::INTR) => {}
                Ok(_) => return Ok(()),
                Err(errno) => return Err(stream_error(errno)),
            }
        }
    }
}

fn stream_error(errno: Errno) -> Error {
    match errno {
        Errno::PIPE | Errno::CONNRESET => Error::Disconnected,
        _ => Error::host("talk to the guest's agent", errno),
    }
}
