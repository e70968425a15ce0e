//! One connection's TCP state, which smoltcp keeps.

use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::LazyLock;

use calve_protocol::network::{LARGE_BUFFER_LEN, MAX_LARGE_CONNECTIONS, SMALL_BUFFER_LEN};
use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{HardwareAddress, TcpPacket, TcpRepr};

use super::device::{DEFAULT_SEGMENT_LEN, GuestDevice};
use crate::stack::link::Link;
use crate::stack::packet::{Ends, Packet};

/// How long the guest may stay silent in a handshake, or once the other side has finished.
pub(super) const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// Counts the connections that have large buffers.
#[derive(Default)]
pub(super) struct Buffers(Rc<()>);

pub(super) struct Connection {
    pub(super) ends: Ends,
    pub(super) is_scheduled: Cell<bool>,
    pub(super) holder: Cell<Holder>,
    interface: RefCell<Interface>,
    sockets: RefCell<SocketSet<'static>>,
    handle: SocketHandle,
    /// The guest's maximum segment size.
    segment_len: Cell<u16>,
    has_timer: Cell<bool>,
    /// It is then left alone, since the end of TIME-WAIT would discard what has not been read.
    has_ended: Cell<bool>,
    _counted: (Rc<()>, Option<Rc<()>>),
}

/// What has become of the stream that reads and writes a connection.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Holder {
    Present,
    /// It was shut down and dropped.
    Finished,
    /// It was only dropped.
    Aborted,
}

/// What a connection needs after it has sent what it could.
pub(super) enum Outcome {
    Idle,
    LinkIsFull,
    HasTimer,
    HasEnded,
}

impl Connection {
    pub(super) fn new(link: &Link, ends: Ends, slot: Rc<()>, buffers: &Buffers) -> Self {
        let is_large = Rc::strong_count(&buffers.0) <= MAX_LARGE_CONNECTIONS;
        let len = if is_large { LARGE_BUFFER_LEN } else { SMALL_BUFFER_LEN };
        let buffer = || SocketBuffer::new(vec![0; len]);
        let mut socket = Socket::new(buffer(), buffer());
        // The guest and the host's socket each delay and coalesce for their own side.
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.set_timeout(Some(SILENCE_TIMEOUT));
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle = sockets.add(socket);

        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = RandomState::new().hash_one(ends);
        let mut device = GuestDevice::new(link, DEFAULT_SEGMENT_LEN);
        let mut interface = Interface::new(config, &mut device, now());
        interface.set_any_ip(true);
        Self {
            ends,
            is_scheduled: false.into(),
            holder: Holder::Present.into(),
            interface: interface.into(),
            sockets: sockets.into(),
            handle,
            segment_len: DEFAULT_SEGMENT_LEN.into(),
            has_timer: false.into(),
            has_ended: false.into(),
            _counted: (slot, is_large.then(|| buffers.0.clone())),
        }
    }

    pub(super) fn with_socket<T>(&self, action: impl FnOnce(&mut Socket<'static>) -> T) -> T {
        action(self.sockets.borrow_mut().get_mut(self.handle))
    }

    /// Begins a handshake with the guest.
    pub(super) fn connect(&self) -> io::Result<()> {
        let (Ends { guest, remote }, mut interface) = (self.ends, self.interface.borrow_mut());
        self.with_socket(|socket| socket.connect(interface.context(), guest, remote))
            .map_err(|_| ErrorKind::InvalidInput.into())
    }

    /// Goes on with the handshake that the guest has begun.
    pub(super) fn accept(&self, link: &Link, syn: &Packet<'_>) -> io::Result<()> {
        let _ = self.with_socket(|socket| socket.listen(self.ends.remote));
        self.receive(link, syn);
        match self.with_socket(|socket| socket.state()) {
            State::SynReceived => Ok(()),
            _ => Err(ErrorKind::InvalidData.into()),
        }
    }

    pub(super) fn receive(&self, link: &Link, packet: &Packet<'_>) {
        if let Some(len) = announced_segment_len(packet) {
            self.segment_len.set(len);
        }
        let mut device = GuestDevice::new(link, self.segment_len.get());
        device.received = Some(packet.bytes);
        let mut sockets = self.sockets.borrow_mut();
        self.interface.borrow_mut().poll_ingress_single(now(), &mut device, &mut sockets);
    }

    pub(super) fn has_timer(&self) -> bool {
        self.has_timer.get()
    }

    pub(super) fn send(&self, link: &Link) -> Outcome {
        if self.has_ended.get() {
            return Outcome::Idle;
        }
        // The data goes before any reset, so that the guest can read a server's last words.
        self.send_segments(link);
        if !link.is_full() && self.with_socket(|socket| self.must_reset(socket)) {
            self.with_socket(Socket::abort);
            self.send_segments(link);
        }
        if link.is_full() {
            return Outcome::LinkIsFull;
        }
        // A reset in the handshake takes a socket back to listening.
        let state = self.with_socket(|socket| socket.state());
        if matches!(state, State::Closed | State::TimeWait | State::Listen) {
            self.has_ended.set(true);
            return Outcome::HasEnded;
        }
        let due = self.interface.borrow_mut().poll_at(now(), &self.sockets.borrow());
        self.has_timer.set(due.is_some());
        if due.is_some() { Outcome::HasTimer } else { Outcome::Idle }
    }

    fn must_reset(&self, socket: &Socket<'_>) -> bool {
        match self.holder.get() {
            Holder::Present => false,
            // Nothing will read that.
            Holder::Finished => socket.is_open() && socket.can_recv() && socket.may_recv(),
            Holder::Aborted => socket.is_open(),
        }
    }

    fn send_segments(&self, link: &Link) {
        let mut device = GuestDevice::new(link, self.segment_len.get());
        let (mut interface, mut sockets) = (self.interface.borrow_mut(), self.sockets.borrow_mut());
        let now = now();
        while interface.poll_egress(now, &mut device, &mut sockets) != PollResult::None {}
    }
}

fn announced_segment_len(packet: &Packet<'_>) -> Option<u16> {
    let segment = TcpPacket::new_checked(packet.payload).ok().filter(TcpPacket::syn)?;
    let (source, destination) = (packet.source.into(), packet.destination.into());
    let parsed = TcpRepr::parse(&segment, &source, &destination, &ChecksumCapabilities::ignored());
    parsed.ok()?.max_seg_size.map(|len| len.max(DEFAULT_SEGMENT_LEN))
}

fn now() -> Instant {
    static START: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    Instant::from_micros(START.elapsed().as_micros() as i64)
}
