//! The guest's gateway, which turns its frames into flows: TCP connections, UDP exchanges and pings.
//!
//! Every frame is hostile. One that is malformed, or whose source is not the guest's address, is
//! dropped. Nothing here decides where a flow may go, and each kind has a limit on its number and
//! on its buffers.

mod datagrams;
mod fragments;
mod link;
mod neighbors;
mod packet;
mod tcp;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use calve_devices::virtio::frame_socket::{HEADER_LEN, MAX_LEN};
use calve_protocol::Subnet;
use calve_protocol::network::GUEST_V6;
use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol};
use tokio::task::spawn_local;

use self::datagrams::Datagrams;
pub(crate) use self::datagrams::{DatagramFlow, relay_ping, relay_udp};
use self::fragments::Reassembly;
use self::link::Link;
use self::packet::Packet;
use self::tcp::Tcp;
pub(crate) use self::tcp::{GuestStream, TcpRequest, relay};

/// Something that the guest has begun to send.
pub(crate) enum Flow {
    Tcp(TcpRequest),
    Udp(DatagramFlow),
    Ping(DatagramFlow),
}

type Route = Box<dyn Fn(Ipv4Addr, &[u8]) -> bool>;

/// A handle on the gateway.
#[derive(Clone)]
pub(crate) struct Stack(Rc<Shared>);

struct Shared {
    subnet: Subnet,
    link: Rc<Link>,
    tcp: Rc<Tcp>,
    datagrams: Rc<Datagrams>,
    reassembly: RefCell<Reassembly>,
    route: RefCell<Option<Route>>,
}

impl Stack {
    /// `socket` leads to the guest's network device.
    pub(crate) fn new(socket: OwnedFd, subnet: Subnet) -> io::Result<Self> {
        let link = Rc::new(Link::new(socket, subnet.guest_mac())?);
        Ok(Self(Rc::new(Shared {
            subnet,
            tcp: Rc::new(Tcp::new(link.clone())),
            datagrams: Rc::new(Datagrams::new(link.clone(), subnet.gateway())),
            link,
            reassembly: RefCell::default(),
            route: RefCell::default(),
        })))
    }

    /// Gives each new flow to `serve`, until the device has gone.
    pub(crate) async fn run(&self, mut serve: impl FnMut(Flow)) {
        spawn_local(self.0.tcp.clone().transmit());
        spawn_local(self.0.tcp.clone().run_timers());
        let mut buffer = vec![0; MAX_LEN];
        while let Some(frame) = self.0.link.receive(&mut buffer).await {
            if let Some(flow) = self.0.receive(frame) {
                serve(flow);
            }
        }
    }

    /// Connects from the gateway to a port of the guest's.
    pub(crate) async fn connect(&self, guest_port: u16) -> io::Result<GuestStream> {
        let guest = SocketAddr::from((self.0.subnet.guest(), guest_port));
        self.0.tcp.connect(self.0.subnet.gateway().into(), guest).await
    }

    /// Shows `route` each IPv4 frame whose source is true, with its destination and its virtio
    /// header. If it returns true, it has taken the frame.
    pub(crate) fn divert(&self, route: impl Fn(Ipv4Addr, &[u8]) -> bool + 'static) {
        self.0.route.replace(Some(Box::new(route)));
    }

    /// Gives the guest a frame that [`Self::divert`] took from another guest, once it has space.
    pub(crate) async fn deliver(&self, frame: &[u8]) {
        self.0.link.forward(frame).await;
    }
}

impl Shared {
    fn receive(&self, frame: &[u8]) -> Option<Flow> {
        let ethernet = EthernetFrame::new_checked(frame.get(HEADER_LEN..)?).ok()?;
        let packet = match ethernet.ethertype() {
            EthernetProtocol::Ipv4 => Packet::parse_v4(ethernet.payload())?,
            EthernetProtocol::Ipv6 => Packet::parse_v6(ethernet.payload())?,
            EthernetProtocol::Arp => {
                neighbors::answer_arp(&self.link, self.subnet, ethernet.payload());
                return None;
            }
            EthernetProtocol::Unknown(_) => return None,
        };
        // A solicitation may come from the guest's link-local address.
        if neighbors::answer_solicitation(&self.link, &packet) || !self.is_routable(&packet) {
            return None;
        }
        if let IpAddr::V4(destination) = packet.destination {
            self.link.set_guest_mac(ethernet.src_addr().0);
            if self.route.borrow().as_ref().is_some_and(|route| route(destination, frame)) {
                return None;
            }
        }
        match (packet.fragment, packet.protocol) {
            (None, IpProtocol::Tcp) => self.tcp.receive(&packet).map(Flow::Tcp),
            (None, _) => self.receive_datagram(&packet),
            (Some(fragment), _) => {
                let payload = self.reassembly.borrow_mut().add(&packet, fragment)?;
                self.receive_datagram(&Packet { payload: &payload, ..packet })
            }
        }
    }

    fn receive_datagram(&self, packet: &Packet<'_>) -> Option<Flow> {
        match (packet.protocol, packet.destination) {
            (IpProtocol::Udp, _) => self.datagrams.receive_udp(packet).map(Flow::Udp),
            (IpProtocol::Icmp, IpAddr::V4(_)) | (IpProtocol::Icmpv6, IpAddr::V6(_)) => {
                self.datagrams.receive_ping(packet).map(Flow::Ping)
            }
            _ => None,
        }
    }

    /// Whether it is from the guest's own address to one other host.
    fn is_routable(&self, packet: &Packet<'_>) -> bool {
        let Packet { source, destination, .. } = *packet;
        (source == self.subnet.guest() || source == GUEST_V6)
            && destination != source
            && destination != Ipv4Addr::BROADCAST
            && !destination.is_multicast()
            && !destination.is_unspecified()
    }
}
