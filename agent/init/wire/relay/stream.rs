//! One TCP connection of a relay, with its credit in both directions.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::vec;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use super::Violation;
use super::buffer::{self, Buffer};
use crate::format::{MAX_PAYLOAD_BYTES, kind};

/// The credit that each end has when a stream opens.
pub(super) const NARROW_WINDOW: usize = 16 << 10;
/// A stream that has used half of that gets this much, if not too many others have.
pub(super) const WIDE_WINDOW: usize = 256 << 10;
const MAX_DATA_BYTES: usize = MAX_PAYLOAD_BYTES - size_of::<u32>();

/// What a stream has left to do after its turn.
pub(super) enum Progress {
    Waits,
    HasMore,
    Finished,
}

enum Phase {
    /// In the guest, the socket is connecting.
    Connecting(Dial),
    /// On the host, the socket is owed the outcome of that.
    AwaitsOutcome,
    Open,
}

/// The attempts to reach a port in the guest.
struct Dial {
    untried: vec::IntoIter<IpAddr>,
    port: u16,
    /// That of the first attempt says most, since the kernel may lack IPv6.
    first_error: Option<Errno>,
    reports_outcome: bool,
}

pub(super) struct Stream {
    id: u32,
    socket: OwnedFd,
    phase: Phase,
    pub(super) is_queued: bool,
    is_readable: bool,
    has_hung_up: bool,
    /// The connection has been reset. What it had delivered by then can still be read.
    is_broken: bool,
    /// How much more this end may send.
    credit: usize,
    has_sent_end: bool,
    /// How much more the peer may send. With the backlog, it is never more than the window.
    peers_credit: usize,
    window: usize,
    /// From the peer, and not yet taken by the socket.
    backlog: Buffer,
    has_received_end: bool,
    has_shut_down: bool,
}

impl Stream {
    pub(super) fn accepted(
        id: u32,
        socket: OwnedFd,
        reports_outcome: bool,
        epoll: &OwnedFd,
    ) -> Result<Self> {
        watch(id, &socket, epoll)?;
        Ok(Self::new(id, socket, if reports_outcome { Phase::AwaitsOutcome } else { Phase::Open }))
    }

    pub(super) fn connect(
        id: u32,
        addresses: Vec<IpAddr>,
        port: u16,
        reports_outcome: bool,
        epoll: &OwnedFd,
    ) -> Result<Self> {
        let untried = addresses.into_iter();
        let mut dial = Dial { untried, port, first_error: None, reports_outcome };
        Ok(Self::new(id, dial.try_next(id, epoll)?, Phase::Connecting(dial)))
    }

    fn new(id: u32, socket: OwnedFd, phase: Phase) -> Self {
        Self {
            id,
            socket,
            phase,
            is_queued: false,
            is_readable: true,
            has_hung_up: false,
            is_broken: false,
            credit: NARROW_WINDOW,
            has_sent_end: false,
            peers_credit: NARROW_WINDOW,
            window: NARROW_WINDOW,
            backlog: Buffer::default(),
            has_received_end: false,
            has_shut_down: false,
        }
    }

    pub(super) fn is_wide(&self) -> bool {
        self.window == WIDE_WINDOW
    }

    #[cfg(test)]
    pub(super) fn held_bytes(&self) -> usize {
        self.backlog.len()
    }

    pub(super) fn note_events(&mut self, flags: EventFlags) {
        if let Phase::Connecting(_) = self.phase {
            // An error may be just this attempt's, so the first reads find out the state.
            self.has_hung_up = true;
            return;
        }
        self.is_broken |= flags.contains(EventFlags::ERR);
        self.has_hung_up |= flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.is_readable |= self.has_hung_up || flags.contains(EventFlags::IN);
    }

    pub(super) fn on_opened(&mut self) {
        if let Phase::AwaitsOutcome = self.phase {
            self.phase = Phase::Open;
            self.backlog.push(&0_u32.to_le_bytes());
        }
    }

    pub(super) fn on_data(&mut self, data: &[u8]) -> std::result::Result<(), Violation> {
        self.check_may_send()?;
        self.peers_credit = self.peers_credit.checked_sub(data.len()).ok_or(Violation)?;
        let mut written = 0;
        if self.backlog.is_empty() && matches!(self.phase, Phase::Open) {
            let sent = buffer::send(&self.socket, data);
            self.is_broken |= sent.is_err();
            written = sent.unwrap_or(data.len());
        }
        self.backlog.push(&data[written..]);
        Ok(())
    }

    pub(super) fn on_end(&mut self) -> std::result::Result<(), Violation> {
        self.check_may_send()?;
        self.has_received_end = true;
        Ok(())
    }

    fn check_may_send(&self) -> std::result::Result<(), Violation> {
        let may_send = !self.has_received_end && !matches!(self.phase, Phase::AwaitsOutcome);
        if may_send { Ok(()) } else { Err(Violation) }
    }

    pub(super) fn on_credit(&mut self, bytes: u32) {
        self.credit = self.credit.saturating_add(bytes as usize);
    }

    /// Ends it at once. As in TCP, what the socket cannot send by then is lost.
    pub(super) fn reset(mut self, errno: u32) {
        match self.phase {
            Phase::AwaitsOutcome => refuse(self.socket, errno),
            Phase::Connecting(_) | Phase::Open => {
                let _ = self.backlog.send(&self.socket);
                let _ = resets_on_close(&self.socket, true);
            }
        }
    }

    /// Takes its turn, in which it appends at most one `DATA` frame to `frames`. After an error it
    /// has to be reset.
    pub(super) fn serve(
        &mut self,
        frames: &mut Buffer,
        spare_wide_windows: &mut usize,
        epoll: &OwnedFd,
    ) -> Result<Progress> {
        if !self.finish_connecting(frames, epoll)? {
            return Ok(Progress::Waits);
        }
        self.is_broken |= self.write().is_err();
        self.give_credit(frames, spare_wide_windows);
        let has_more = self.read(frames)?;
        if has_more {
            Ok(Progress::HasMore)
        } else if self.is_broken {
            Err(Errno::CONNRESET)
        } else if self.has_sent_end && self.has_shut_down {
            Ok(Progress::Finished)
        } else {
            Ok(Progress::Waits)
        }
    }

    /// Returns whether the socket is connected.
    fn finish_connecting(&mut self, frames: &mut Buffer, epoll: &OwnedFd) -> Result<bool> {
        let Phase::Connecting(dial) = &mut self.phase else { return Ok(true) };
        let errno = match net::getpeername(&self.socket) {
            // TCP connects a socket to itself if it happens to be given the port that it calls.
            Ok(peer) if peer == net::getsockname(&self.socket).ok() => Errno::CONNREFUSED,
            Ok(_) => return Ok(self.become_open(frames)),
            Err(_) => match sockopt::socket_error(&self.socket)? {
                Ok(()) => return Ok(false),
                // The server has accepted it, and may have answered before it closed.
                Err(Errno::CONNRESET | Errno::PIPE) => {
                    self.is_broken = true;
                    return Ok(self.become_open(frames));
                }
                Err(errno) => errno,
            },
        };
        dial.first_error.get_or_insert(errno);
        self.socket = dial.try_next(self.id, epoll)?;
        Ok(false)
    }

    fn become_open(&mut self, frames: &mut Buffer) -> bool {
        if let Phase::Connecting(Dial { reports_outcome: true, .. }) = self.phase {
            frames.push_frame(kind::OPENED, &[self.id]);
        }
        self.phase = Phase::Open;
        true
    }

    fn write(&mut self) -> Result<()> {
        self.backlog.send(&self.socket)?;
        if self.backlog.is_empty() {
            self.backlog = Buffer::default();
            if self.has_received_end && !std::mem::replace(&mut self.has_shut_down, true) {
                resets_on_close(&self.socket, false)?;
                net::shutdown(&self.socket, Shutdown::Write)?;
            }
        }
        Ok(())
    }

    fn give_credit(&mut self, frames: &mut Buffer, spare_wide_windows: &mut usize) {
        let taken = self.peers_credit + self.backlog.len();
        if taken > self.window / 2 || self.has_received_end {
            return;
        }
        if !self.is_wide() && *spare_wide_windows > 0 {
            *spare_wide_windows -= 1;
            self.window = WIDE_WINDOW;
        }
        frames.push_frame(kind::CREDIT, &[self.id, (self.window - taken) as u32]);
        self.peers_credit += self.window - taken;
    }

    /// Returns whether it could read more at once.
    fn read(&mut self, frames: &mut Buffer) -> Result<bool> {
        let limit = self.credit.min(MAX_DATA_BYTES);
        if limit == 0 || self.has_sent_end || !(self.is_readable || self.is_broken) {
            return Ok(false);
        }
        match frames.receive_frame(self.id, &self.socket, limit) {
            // A failed write has taken the error that this read would have given.
            Ok(0) if self.is_broken => return Ok(false),
            Ok(0) => {
                frames.push_frame(kind::END, &[self.id]);
                self.has_sent_end = true;
                return Ok(false);
            }
            Ok(count) => {
                self.credit -= count;
                self.is_readable = count == limit || self.has_hung_up;
            }
            Err(Errno::AGAIN) => (self.is_readable, self.has_hung_up) = (false, false),
            Err(errno) => return Err(errno),
        }
        Ok(self.is_readable)
    }
}

impl Dial {
    /// A socket that has begun to connect to the next address.
    fn try_next(&mut self, id: u32, epoll: &OwnedFd) -> Result<OwnedFd> {
        for address in &mut self.untried {
            match start_connecting(SocketAddr::new(address, self.port)) {
                Ok(socket) => return watch(id, &socket, epoll).map(|()| socket),
                Err(errno) => self.first_error = self.first_error.or(Some(errno)),
            }
        }
        Err(self.first_error.unwrap_or(Errno::CONNREFUSED))
    }
}

fn start_connecting(address: SocketAddr) -> Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

/// From here on, even if this process is killed, a stream that is cut short cannot look complete.
fn watch(id: u32, socket: &OwnedFd, epoll: &OwnedFd) -> Result<()> {
    resets_on_close(socket, true)?;
    let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
    epoll::add(epoll, socket, EventData::new_u64(id.into()), flags)
}

fn resets_on_close(socket: &OwnedFd, resets: bool) -> Result<()> {
    sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO))
}

/// Gives `errno` to a socket that is owed [an outcome](super::Relay::open), and closes it.
pub fn refuse(socket: OwnedFd, errno: u32) {
    let _ = resets_on_close(&socket, false);
    let _ = buffer::send(&socket, &errno.max(1).to_le_bytes());
}

/// Closes a TCP connection that cannot be served, so that its client gets an error.
pub fn turn_away(socket: OwnedFd) {
    let _ = resets_on_close(&socket, true);
}
