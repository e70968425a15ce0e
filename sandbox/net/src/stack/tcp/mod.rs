//! The far end of each of the guest's TCP connections.
//!
//! Each connection has a smoltcp interface of its own, and a table finds it. One interface for all
//! would search every socket for every segment.

mod connection;
mod device;
mod relay;
mod stream;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use calve_protocol::network::MAX_CONNECTIONS;
use smoltcp::wire::{IpProtocol, TCP_HEADER_LEN, TcpPacket};
use tokio::sync::Notify;

use self::connection::{Buffers, Connection, Outcome};
pub(crate) use self::relay::relay;
pub(crate) use self::stream::GuestStream;
use super::link::Link;
use super::packet::{self, Ends, Packet};
use crate::heap;

/// The link loses nothing and smoltcp's shortest timeout is a second, so one coarse timer serves all.
const TICK: Duration = Duration::from_millis(200);
/// A SYN is kept while its destination is dialled.
const MAX_SYN_LEN: usize = 2048;
/// The ports from which the gateway connects start here.
const FIRST_PORT: u16 = 1024;

pub(super) struct Tcp {
    link: Rc<Link>,
    /// A connection is `None` while its [`TcpRequest`] has no answer.
    table: RefCell<HashMap<Ends, Option<Rc<Connection>>>>,
    /// The connections that may have something to send.
    scheduled: RefCell<VecDeque<Rc<Connection>>>,
    needs_tick: Notify,
    /// Each request and connection holds a clone, for as long as it holds memory.
    slots: Rc<()>,
    buffers: Buffers,
    last_port: Cell<u16>,
    has_reported_limit: Cell<bool>,
}

/// A SYN that has no answer yet. Dropping it sends a reset.
pub(crate) struct TcpRequest {
    tcp: Rc<Tcp>,
    ends: Ends,
    /// The whole packet.
    syn: Vec<u8>,
    reset: [u8; TCP_HEADER_LEN],
    /// It moves to the connection.
    slot: Option<Rc<()>>,
}

impl Tcp {
    pub(super) fn new(link: Rc<Link>) -> Self {
        Self {
            link,
            table: RefCell::default(),
            scheduled: RefCell::default(),
            needs_tick: Notify::new(),
            slots: Rc::default(),
            buffers: Buffers::default(),
            // A resumed guest may still remember the ports that an earlier gateway used.
            last_port: Cell::new(RandomState::new().hash_one(()) as u16),
            has_reported_limit: false.into(),
        }
    }

    /// Takes a segment, and returns the request if it opens a connection.
    pub(super) fn receive(self: &Rc<Self>, packet: &Packet<'_>) -> Option<TcpRequest> {
        let segment = TcpPacket::new_checked(packet.payload).ok()?;
        let ends = packet.ends(segment.src_port(), segment.dst_port());
        if let Some(known) = self.table.borrow().get(&ends) {
            if let Some(connection) = known {
                connection.receive(&self.link, packet);
                self.schedule(connection);
            }
            return None;
        }
        if segment.rst() {
            return None;
        }
        let reset = reset_for(&segment);
        let is_request = segment.syn() && !segment.ack() && packet.bytes.len() <= MAX_SYN_LEN;
        // The reset also ends the connections that a resumed guest had with an earlier gateway.
        let Some(slot) = is_request.then(|| self.take_slot()).flatten() else {
            self.send_header(ends, &reset);
            return None;
        };
        self.table.borrow_mut().insert(ends, None);
        let syn = packet.bytes.into();
        Some(TcpRequest { tcp: self.clone(), ends, syn, reset, slot: Some(slot) })
    }

    pub(super) async fn connect(
        self: &Rc<Self>,
        gateway: IpAddr,
        guest: SocketAddr,
    ) -> io::Result<GuestStream> {
        let slot = self.take_slot().ok_or(ErrorKind::QuotaExceeded)?;
        // There are more ports than slots, so one is free.
        let ends = loop {
            self.last_port.update(|port| port.wrapping_add(1).max(FIRST_PORT));
            let ends = Ends { guest, remote: (gateway, self.last_port.get()).into() };
            if !self.table.borrow().contains_key(&ends) {
                break ends;
            }
        };
        let connection = Connection::new(&self.link, ends, slot, &self.buffers);
        connection.connect()?;
        self.add(connection).established().await
    }

    /// Sends what the connections have to send, as fast as the guest takes it.
    pub(super) async fn transmit(self: Rc<Self>) {
        loop {
            self.link.drain().await;
            let next = self.scheduled.borrow_mut().pop_front();
            match next {
                Some(connection) => self.flush(&connection),
                None => self.link.has_work.notified().await,
            }
        }
    }

    /// Serves retransmissions and timeouts. It sleeps while there are none.
    pub(super) async fn run_timers(self: Rc<Self>) {
        loop {
            self.needs_tick.notified().await;
            tokio::time::sleep(TICK).await;
            let table = self.table.borrow();
            table.values().flatten().filter(|it| it.has_timer()).for_each(|it| self.schedule(it));
            heap::trim();
        }
    }

    /// Sending waits for its own task, so that one segment can both acknowledge data and say that
    /// it has been read.
    fn schedule(&self, connection: &Rc<Connection>) {
        if !connection.is_scheduled.replace(true) {
            self.scheduled.borrow_mut().push_back(connection.clone());
            self.link.has_work.notify_one();
        }
    }

    fn flush(&self, connection: &Rc<Connection>) {
        connection.is_scheduled.set(false);
        match connection.send(&self.link) {
            Outcome::Idle => {}
            Outcome::LinkIsFull => self.schedule(connection),
            Outcome::HasTimer => self.needs_tick.notify_one(),
            Outcome::HasEnded => {
                self.table.borrow_mut().remove(&connection.ends);
                self.needs_tick.notify_one();
            }
        }
    }

    fn add(self: &Rc<Self>, connection: Connection) -> GuestStream {
        let connection = Rc::new(connection);
        self.table.borrow_mut().insert(connection.ends, Some(connection.clone()));
        self.schedule(&connection);
        GuestStream::new(self.clone(), connection)
    }

    fn take_slot(&self) -> Option<Rc<()>> {
        if Rc::strong_count(&self.slots) <= MAX_CONNECTIONS {
            return Some(self.slots.clone());
        }
        if !self.has_reported_limit.replace(true) {
            log::warn!("refusing a TCP connection: a sandbox may have {MAX_CONNECTIONS} at once");
        }
        None
    }

    fn send_header(&self, Ends { guest, remote }: Ends, header: &[u8]) {
        packet::send(&self.link, remote.ip(), guest.ip(), IpProtocol::Tcp, &[header]);
    }
}

impl TcpRequest {
    pub(crate) fn destination(&self) -> SocketAddr {
        self.ends.remote
    }

    /// Completes the handshake.
    pub(crate) async fn accept(mut self) -> io::Result<GuestStream> {
        let (tcp, slot) = (&self.tcp, self.slot.clone().ok_or(ErrorKind::NotConnected)?);
        let connection = Connection::new(&tcp.link, self.ends, slot, &tcp.buffers);
        connection.accept(&tcp.link, &Packet::parse(&self.syn).ok_or(ErrorKind::InvalidData)?)?;
        let stream = tcp.add(connection);
        self.slot = None;
        stream.established().await
    }
}

impl Drop for TcpRequest {
    fn drop(&mut self) {
        if self.slot.is_some() {
            self.tcp.table.borrow_mut().remove(&self.ends);
            self.tcp.send_header(self.ends, &self.reset);
        }
    }
}

/// The answer to a segment that no connection takes, as RFC 9293 gives it in section 3.10.7.1.
fn reset_for(segment: &TcpPacket<&[u8]>) -> [u8; TCP_HEADER_LEN] {
    let mut reset = TcpPacket::new_unchecked([0; TCP_HEADER_LEN]);
    reset.set_src_port(segment.dst_port());
    reset.set_dst_port(segment.src_port());
    reset.set_header_len(TCP_HEADER_LEN as u8);
    reset.set_rst(true);
    if segment.ack() {
        reset.set_seq_number(segment.ack_number());
    } else {
        reset.set_ack(true);
        reset.set_ack_number(segment.seq_number() + segment.segment_len());
    }
    reset.into_inner()
}
