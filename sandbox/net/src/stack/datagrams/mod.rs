//! Sorts the guest's UDP datagrams and pings into flows, one for each pair of ends.

mod relay;

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use calve_protocol::network::{GATEWAY_V6, MAX_DATAGRAM_FLOWS};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, UdpPacket};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub(crate) use self::relay::{relay_ping, relay_udp};
use super::link::{Link, MAX_PACKET_LEN};
use super::packet::{self, Ends, Packet};

/// RFC 4787 asks a NAT to keep a mapping for at least this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How many bytes may wait in one flow, and in all. Further datagrams are lost.
const MAX_QUEUED_IN_FLOW: usize = 256 << 10;
const MAX_QUEUED: usize = 4 << 20;
/// What a queued datagram costs besides its bytes.
const QUEUE_OVERHEAD: usize = 64;

/// The start of a UDP datagram or an ICMP message.
type Head = [u8; 8];
type Key = (IpProtocol, Ends);

pub(super) struct Datagrams {
    link: Rc<Link>,
    gateway: Ipv4Addr,
    flows: RefCell<HashMap<Key, Rc<Inbox>>>,
    /// How many [`DatagramFlow`]s exist. An evicted one counts until its task lets go of it.
    held: Cell<usize>,
    queued: Cell<usize>,
    /// Where the host's datagrams are received.
    scratch: RefCell<Vec<u8>>,
}

/// What the guest has sent in one flow.
struct Inbox {
    payloads: RefCell<VecDeque<Vec<u8>>>,
    queued: Cell<usize>,
    /// That of the last datagram, which an error quotes.
    head: Cell<Head>,
    last_used: Cell<Instant>,
    is_evicted: Cell<bool>,
    has_changed: Notify,
}

/// The datagrams between one of the guest's ports, or ping ids, and one destination.
///
/// The payload of a ping is its sequence number and its data.
pub(crate) struct DatagramFlow {
    datagrams: Rc<Datagrams>,
    key: Key,
    inbox: Rc<Inbox>,
}

impl Datagrams {
    pub(super) fn new(link: Rc<Link>, gateway: Ipv4Addr) -> Self {
        Self {
            link,
            gateway,
            flows: RefCell::default(),
            held: 0.into(),
            queued: 0.into(),
            scratch: vec![0; MAX_PACKET_LEN].into(),
        }
    }

    /// Returns the datagram's flow, if it is new.
    pub(super) fn receive_udp(self: &Rc<Self>, packet: &Packet<'_>) -> Option<DatagramFlow> {
        let udp = UdpPacket::new_checked(packet.payload).ok().filter(|udp| udp.dst_port() != 0)?;
        let key = (IpProtocol::Udp, packet.ends(udp.src_port(), udp.dst_port()));
        self.receive(key, *packet.payload.first_chunk()?, udp.payload())
    }

    /// Returns the flow of an echo request, if it is new. The gateway answers its own pings.
    pub(super) fn receive_ping(self: &Rc<Self>, packet: &Packet<'_>) -> Option<DatagramFlow> {
        let head @ [kind, code, _, _, high, low, _, _] = *packet.payload.first_chunk()?;
        if (kind, code) != (Icmp::of(packet.source).echo_request, 0) {
            return None;
        }
        let key = (packet.protocol, packet.ends(u16::from_be_bytes([high, low]), 0));
        let payload = &packet.payload[Icmp::ECHO_PAYLOAD_OFFSET..];
        if packet.destination == self.gateway_for(packet.source) {
            self.send(key, payload);
            return None;
        }
        self.receive(key, head, payload)
    }

    fn receive(self: &Rc<Self>, key: Key, head: Head, payload: &[u8]) -> Option<DatagramFlow> {
        let known = self.flows.borrow().get(&key).cloned();
        let (inbox, flow) = match known {
            Some(inbox) => (inbox, None),
            None => self.open(key).map(|flow| (flow.inbox.clone(), Some(flow)))?,
        };
        inbox.head.set(head);
        inbox.last_used.set(Instant::now());
        let cost = payload.len() + QUEUE_OVERHEAD;
        if inbox.queued.get() + cost <= MAX_QUEUED_IN_FLOW && self.queued.get() + cost <= MAX_QUEUED
        {
            inbox.payloads.borrow_mut().push_back(payload.into());
            inbox.queued.update(|queued| queued + cost);
            self.queued.update(|queued| queued + cost);
            inbox.has_changed.notify_one();
        }
        flow
    }

    /// A resolver takes a new port for each query, so at the limit the stalest flow makes way.
    fn open(self: &Rc<Self>, key: Key) -> Option<DatagramFlow> {
        if self.held.get() >= 2 * MAX_DATAGRAM_FLOWS {
            return None;
        }
        let mut flows = self.flows.borrow_mut();
        if flows.len() >= MAX_DATAGRAM_FLOWS {
            let (&stalest, _) = flows.iter().min_by_key(|(_, inbox)| inbox.last_used.get())?;
            let evicted = flows.remove(&stalest)?;
            evicted.is_evicted.set(true);
            evicted.has_changed.notify_one();
        }
        let inbox = Rc::new(Inbox {
            payloads: RefCell::default(),
            queued: 0.into(),
            head: Cell::default(),
            last_used: Instant::now().into(),
            is_evicted: false.into(),
            has_changed: Notify::new(),
        });
        flows.insert(key, inbox.clone());
        self.held.update(|held| held + 1);
        Some(DatagramFlow { datagrams: self.clone(), key, inbox })
    }

    fn send(&self, (protocol, Ends { guest, remote }): Key, payload: &[u8]) {
        let send = |parts: &[&[u8]]| {
            packet::send(&self.link, remote.ip(), guest.ip(), protocol, parts);
        };
        let guest_port = guest.port().to_be_bytes();
        if protocol != IpProtocol::Udp {
            send(&[&[Icmp::of(guest.ip()).echo_reply, 0, 0, 0], &guest_port, payload]);
        } else if let Ok(len) = u16::try_from(size_of::<Head>() + payload.len()) {
            send(&[
                &remote.port().to_be_bytes(),
                &guest_port,
                &len.to_be_bytes(),
                &[0; 2],
                payload,
            ]);
        }
    }

    fn gateway_for(&self, guest: IpAddr) -> IpAddr {
        if guest.is_ipv4() { self.gateway.into() } else { GATEWAY_V6.into() }
    }
}

impl DatagramFlow {
    /// Where the guest sends it. A ping's port is 0.
    pub(crate) fn destination(&self) -> SocketAddr {
        self.key.1.remote
    }

    /// The guest's next payload, or `None` once the flow is idle or evicted.
    pub(crate) async fn receive(&self) -> Option<Vec<u8>> {
        let inbox = &self.inbox;
        loop {
            if let Some(payload) = inbox.payloads.borrow_mut().pop_front() {
                let cost = payload.len() + QUEUE_OVERHEAD;
                inbox.queued.update(|queued| queued - cost);
                self.datagrams.queued.update(|queued| queued - cost);
                return Some(payload);
            }
            let deadline = inbox.last_used.get() + IDLE_TIMEOUT;
            if inbox.is_evicted.get() || deadline <= Instant::now() {
                return None;
            }
            let _ = timeout_at(deadline, inbox.has_changed.notified()).await;
        }
    }

    /// Sends the guest a payload from the destination.
    pub(crate) fn send(&self, payload: &[u8]) {
        self.inbox.last_used.set(Instant::now());
        self.datagrams.send(self.key, payload);
    }

    /// Ends it with an ICMP error, so that the guest need not wait for a timeout.
    pub(crate) fn refuse(self) {
        let (protocol, Ends { guest, remote }) = self.key;
        let icmp = Icmp::of(guest.ip());
        let code = if protocol == IpProtocol::Udp { icmp.no_such_port } else { icmp.prohibited };
        let ip = packet::header(guest.ip(), remote.ip(), protocol, size_of::<Head>());
        let mut quoted = vec![0; ip.header_len()];
        ip.emit(&mut quoted[..], &ChecksumCapabilities::default());
        let head = [icmp.unreachable, code, 0, 0, 0, 0, 0, 0];
        let gateway = self.datagrams.gateway_for(guest.ip());
        let parts: [&[u8]; _] = [&head, &quoted, &self.inbox.head.get()];
        packet::send(&self.datagrams.link, gateway, guest.ip(), icmp.protocol, &parts);
    }
}

impl Drop for DatagramFlow {
    fn drop(&mut self) {
        if !self.inbox.is_evicted.get() {
            self.datagrams.flows.borrow_mut().remove(&self.key);
        }
        self.datagrams.held.update(|held| held - 1);
        self.datagrams.queued.update(|queued| queued - self.inbox.queued.get());
    }
}

/// The numbers in which ICMP (RFC 792 and 1812) and ICMPv6 (RFC 4443) differ.
struct Icmp {
    protocol: IpProtocol,
    echo_request: u8,
    echo_reply: u8,
    unreachable: u8,
    no_such_port: u8,
    prohibited: u8,
}

impl Icmp {
    /// After the type, the code, the checksum and the id.
    const ECHO_PAYLOAD_OFFSET: usize = 6;

    fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self {
                protocol: IpProtocol::Icmp,
                echo_request: 8,
                echo_reply: 0,
                unreachable: 3,
                no_such_port: 3,
                prohibited: 13,
            },
            IpAddr::V6(_) => Self {
                protocol: IpProtocol::Icmpv6,
                echo_request: 128,
                echo_reply: 129,
                unreachable: 1,
                no_such_port: 4,
                prohibited: 1,
            },
        }
    }
}
