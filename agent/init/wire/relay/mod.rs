//! Carries many TCP connections over one connection to the agent, which is called the link.
//!
//! The host and the guest each run a [`Relay`]. The host opens the streams, and the guest connects
//! each to a port of its own. An end sends only as much of a stream as the other has given it credit
//! for. So the link can always be read, a slow stream holds up no other, and memory is bounded.

mod buffer;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};

use self::buffer::Buffer;
use self::stream::{Progress, Stream};
pub use self::stream::{refuse, turn_away};
use crate::format::{Fields, HEADER_BYTES, MAX_PAYLOAD_BYTES, Truncated, kind, parse_header};

/// How many streams the host keeps open at once.
pub const MAX_STREAMS: usize = 1024;
/// How many streams can have a wide window at once.
const MAX_WIDE_STREAMS: usize = 32;
/// The most that one [`Relay::advance`] reads from the link. No stream is served while this much
/// waits to be written to it.
const BATCH_BYTES: usize = 256 << 10;
const EVENTS_AT_ONCE: usize = 256;
/// Stands for the link among the streams' ids.
const LINK: u64 = u64::MAX;

/// Which end of the link a relay is.
pub enum Side {
    /// It opens the streams.
    Host,
    /// It connects each stream to the first of these addresses at which its port is open.
    Guest(Box<dyn Fn() -> Vec<IpAddr>>),
}

/// One end of a link. Dropping it resets the streams that have not ended.
pub struct Relay {
    side: Side,
    link: OwnedFd,
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    received: Buffer,
    unsent: Buffer,
    awaits_space: bool,
    streams: BTreeMap<u32, Stream>,
    /// The streams that may have something to do, in the order of their turns.
    ready: VecDeque<u32>,
    spare_wide_windows: usize,
    last_id: u32,
    /// All the bytes that it has written to the link.
    pub sent_bytes: u64,
    /// All the bytes that it has read from the link.
    pub received_bytes: u64,
}

/// The peer sent a frame that it must not.
struct Violation;

impl From<Truncated> for Violation {
    fn from(_: Truncated) -> Self {
        Self
    }
}

impl Relay {
    /// `link` has just carried the request `RELAY` and its reply.
    pub fn new(link: OwnedFd, side: Side) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &link, EventData::new_u64(LINK), EventFlags::IN)?;
        Ok(Self {
            side,
            link,
            epoll,
            events: Vec::with_capacity(EVENTS_AT_ONCE),
            received: Buffer::default(),
            unsent: Buffer::default(),
            awaits_space: false,
            streams: BTreeMap::new(),
            ready: VecDeque::new(),
            spare_wide_windows: MAX_WIDE_STREAMS,
            last_id: 0,
            sent_bytes: 0,
            received_bytes: 0,
        })
    }

    /// Whether the host may open another stream.
    pub fn has_room(&self) -> bool {
        // A guest that resets streams and reads nothing must not make frames pile up.
        self.streams.len() < MAX_STREAMS && self.unsent.len() < 2 * BATCH_BYTES
    }

    /// Relays a TCP connection to a port of the guest's. If `reports_outcome`, the socket first gets
    /// a `u32`: 0 if the port is open, or else an errno and nothing more.
    pub fn open(&mut self, socket: OwnedFd, port: u16, reports_outcome: bool) {
        let mut id = self.last_id.wrapping_add(1);
        while self.streams.contains_key(&id) {
            id = id.wrapping_add(1);
        }
        self.last_id = id;
        if let Ok(stream) = Stream::accepted(id, socket, reports_outcome, &self.epoll) {
            self.unsent.push_frame(kind::OPEN, &[id, port.into(), reports_outcome.into()]);
            self.streams.insert(id, stream);
            self.mark_ready(id);
        }
    }

    /// Whether [`advance`](Self::advance) has work even if this relay's fd is not readable.
    pub fn is_busy(&self) -> bool {
        let can_write = !self.unsent.is_empty() && !self.awaits_space;
        can_write || !self.ready.is_empty() && self.unsent.len() < BATCH_BYTES
    }

    /// Waits up to `timeout` for work, and does a bounded amount of it. After an error the link is
    /// of no more use.
    pub fn advance(&mut self, timeout: Option<Duration>) -> Result<()> {
        let timeout = if self.is_busy() { Some(Duration::ZERO) } else { timeout };
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
        while let Some(epoll::Event { flags, data, .. }) = self.events.pop() {
            if data.u64() == LINK {
                self.read_link()?;
            } else if let Some(stream) = self.streams.get_mut(&(data.u64() as u32)) {
                stream.note_events(flags);
                self.mark_ready(data.u64() as u32);
            }
        }
        self.serve_streams();
        self.write_link()
    }

    fn mark_ready(&mut self, id: u32) {
        if let Some(stream) = self.streams.get_mut(&id)
            && !std::mem::replace(&mut stream.is_queued, true)
        {
            self.ready.push_back(id);
        }
    }

    fn remove(&mut self, id: u32) -> Option<Stream> {
        let stream = self.streams.remove(&id)?;
        self.spare_wide_windows += usize::from(stream.is_wide());
        if stream.is_queued {
            self.ready.retain(|&queued| queued != id);
        }
        Some(stream)
    }

    fn read_link(&mut self) -> Result<()> {
        match self.received.receive(&self.link, BATCH_BYTES) {
            Ok(0) => return Err(Errno::PIPE),
            Ok(count) => self.received_bytes += count as u64,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
            Err(errno) => return Err(errno),
        }
        let mut received = std::mem::take(&mut self.received);
        while let Some((kind, length)) = parse_header(received.bytes()) {
            if length > MAX_PAYLOAD_BYTES {
                return Err(Errno::PROTO);
            }
            let Some(payload) = received.bytes()[HEADER_BYTES..].get(..length) else { break };
            self.handle(kind, Fields(payload)).map_err(|Violation| Errno::PROTO)?;
            received.consume(HEADER_BYTES + length);
        }
        self.received = received;
        Ok(())
    }

    fn handle(&mut self, kind: u8, mut fields: Fields) -> std::result::Result<(), Violation> {
        let id = fields.u32()?;
        if kind == kind::OPEN {
            return self.connect(id, fields);
        }
        // The peer may not yet know that the stream has been reset.
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        match kind {
            kind::OPENED => stream.on_opened(),
            kind::DATA => stream.on_data(fields.0)?,
            kind::END => stream.on_end()?,
            kind::CREDIT => stream.on_credit(fields.u32()?),
            kind::RESET => {
                let errno = fields.u32()?;
                self.remove(id).into_iter().for_each(|stream| stream.reset(errno));
            }
            _ => {}
        }
        self.mark_ready(id);
        Ok(())
    }

    fn connect(&mut self, id: u32, mut fields: Fields) -> std::result::Result<(), Violation> {
        let Side::Guest(addresses) = &self.side else { return Err(Violation) };
        let port = u16::try_from(fields.u32()?).map_err(|_| Violation)?;
        let reports_outcome = fields.u32()? != 0;
        // A stream that the host is done with stays here until its server has read it all.
        let stream = match self.streams.len() < 2 * MAX_STREAMS {
            true => Stream::connect(id, addresses(), port, reports_outcome, &self.epoll),
            false => Err(Errno::MFILE),
        };
        self.remove(id);
        match stream {
            Ok(stream) => drop(self.streams.insert(id, stream)),
            Err(errno) => self.send_reset(id, errno),
        }
        // Within one kernel, it has usually connected or been refused by now.
        self.mark_ready(id);
        Ok(())
    }

    fn send_reset(&mut self, id: u32, errno: Errno) {
        self.unsent.push_frame(kind::RESET, &[id, errno.raw_os_error().cast_unsigned()]);
    }

    fn serve_streams(&mut self) {
        while self.unsent.len() < BATCH_BYTES
            && let Some(id) = self.ready.pop_front()
        {
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            stream.is_queued = false;
            match stream.serve(&mut self.unsent, &mut self.spare_wide_windows, &self.epoll) {
                Ok(Progress::Waits) => {}
                Ok(Progress::HasMore) => self.mark_ready(id),
                Ok(Progress::Finished) => drop(self.remove(id)),
                Err(errno) => {
                    self.send_reset(id, errno);
                    let errno = errno.raw_os_error().cast_unsigned();
                    self.remove(id).into_iter().for_each(|stream| stream.reset(errno));
                }
            }
        }
    }

    fn write_link(&mut self) -> Result<()> {
        self.sent_bytes += self.unsent.send_to_link(&self.link)? as u64;
        if self.awaits_space == self.unsent.is_empty() {
            self.awaits_space = !self.awaits_space;
            let space = if self.awaits_space { EventFlags::OUT } else { EventFlags::empty() };
            let key = EventData::new_u64(LINK);
            epoll::modify(&self.epoll, &self.link, key, EventFlags::IN | space)?;
        }
        Ok(())
    }
}

/// It is readable when one of the relay's sockets has an event.
impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
