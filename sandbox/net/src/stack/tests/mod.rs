//! The stack, against a guest whose frames the tests write by hand.

mod datagrams;
mod fuzz;
mod tcp;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use calve_devices::virtio::frame_socket::{HEADER_LEN, MAX_LEN};
use calve_protocol::Subnet;
use calve_protocol::network::{GATEWAY_V6, GUEST_V6};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{ETHERNET_HEADER_LEN, Icmpv6Packet, IpProtocol};
use tokio::task::{LocalSet, spawn_local, yield_now};

use super::link::GATEWAY_MAC;
use super::packet::{self, Packet};
use super::{Flow, Stack};

const GUEST_V4: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
const GATEWAY_V4: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const GUEST_MAC: [u8; 6] = [6, 0, 10, 0, 0, 2];
/// The guest and a host that is reserved for examples, in each version.
const ROUTES: [(IpAddr, IpAddr); 2] = [
    (IpAddr::V4(GUEST_V4), IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1))),
    (IpAddr::V6(GUEST_V6), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1))),
];
const PACKET_OFFSET: usize = HEADER_LEN + ETHERNET_HEADER_LEN;

struct Guest {
    socket: OwnedFd,
    stack: Stack,
    flows: Rc<RefCell<VecDeque<Flow>>>,
}

fn with_guest(test: impl AsyncFnOnce(Guest)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::NONBLOCK);
        let (socket, link) =
            rustix::net::socketpair(AddressFamily::UNIX, kind, flags, None).unwrap();
        let stack = Stack::new(link, Subnet::of_guest(GUEST_V4)).unwrap();
        let guest = Guest { socket, stack: stack.clone(), flows: Rc::default() };
        let flows = guest.flows.clone();
        spawn_local(async move { stack.run(|flow| flows.borrow_mut().push_back(flow)).await });
        test(guest).await;
    });
}

/// Lets the stack's tasks do all that they can. Each turn polls the sockets.
async fn settle() {
    for _ in 0..6 {
        yield_now().await;
    }
}

fn frame(ethertype: u16, packet: &[u8]) -> Vec<u8> {
    [&[0; HEADER_LEN][..], &GATEWAY_MAC, &GUEST_MAC, &ethertype.to_be_bytes(), packet].concat()
}

fn ip_frame(from: IpAddr, to: IpAddr, protocol: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let ip = packet::header(from, to, protocol, payload.len());
    let mut header = vec![0; ip.header_len()];
    ip.emit(&mut header[..], &ChecksumCapabilities::default());
    frame(if from.is_ipv4() { 0x0800 } else { 0x86dd }, &[&header, payload].concat())
}

fn packet_in(frame: &[u8]) -> Packet<'_> {
    Packet::parse(&frame[PACKET_OFFSET..]).unwrap()
}

fn arp_request(from: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    let head = [0, 1, 8, 0, 6, 4, 0, 1];
    frame(0x0806, &[&head[..], &GUEST_MAC, &from.octets(), &[0; 6], &target.octets()].concat())
}

fn solicitation(target: Ipv6Addr) -> Vec<u8> {
    let message = [&[135, 0, 0, 0, 0, 0, 0, 0][..], &target.octets()].concat();
    let [from, to] = ["fe80::2", "ff02::1:ff00:1"].map(|address| address.parse().unwrap());
    ip_frame(from, to, IpProtocol::Icmpv6, &message)
}

impl Guest {
    async fn send(&self, frame: &[u8]) {
        rustix::net::send(&self.socket, frame, SendFlags::empty()).unwrap();
        settle().await;
    }

    fn try_receive(&self) -> Option<Vec<u8>> {
        let mut frame = vec![0; MAX_LEN];
        let (len, _) = rustix::net::recv(&self.socket, &mut frame[..], RecvFlags::empty()).ok()?;
        frame.truncate(len);
        Some(frame)
    }

    async fn receive(&self) -> Option<Vec<u8>> {
        settle().await;
        self.try_receive()
    }

    fn flow(&self) -> Option<Flow> {
        self.flows.borrow_mut().pop_front()
    }
}

#[test]
fn the_gateway_answers_for_its_own_addresses_only() {
    with_guest(async |guest| {
        guest.send(&arp_request(GUEST_V4, GATEWAY_V4)).await;
        let head = [0, 1, 8, 0, 6, 4, 0, 2];
        let reply = [&head[..], &GATEWAY_MAC, &GATEWAY_V4.octets(), &GUEST_MAC, &GUEST_V4.octets()];
        let ethernet = [&GUEST_MAC[..], &GATEWAY_MAC, &[8, 6], &reply.concat()].concat();
        assert_eq!(guest.receive().await.unwrap()[HEADER_LEN..], ethernet);

        guest.send(&solicitation(GATEWAY_V6)).await;
        let answer = guest.receive().await.unwrap();
        let message = packet_in(&answer).payload;
        let to = "fe80::2".parse().unwrap();
        assert!(Icmpv6Packet::new_checked(message).unwrap().verify_checksum(&GATEWAY_V6, &to));
        assert!(message[0] == 136 && message.ends_with(&GATEWAY_MAC));

        guest.send(&arp_request(GUEST_V4, [10, 0, 0, 3].into())).await;
        guest.send(&solicitation(GUEST_V6)).await;
        assert_eq!(guest.receive().await, None);
    });
}

#[test]
fn a_packet_with_a_forged_source_or_for_many_hosts_leads_nowhere() {
    with_guest(async |guest| {
        guest.stack.divert(|_, _| panic!("it was offered to another guest"));
        for (from, to) in [
            ("10.0.0.3", "192.0.2.1"),
            ("10.0.0.1", "192.0.2.1"),
            ("127.0.0.1", "192.0.2.1"),
            ("0.0.0.0", "192.0.2.1"),
            ("fe80::2", "2001:db8::1"),
            ("::ffff:10.0.0.2", "2001:db8::1"),
            ("10.0.0.2", "255.255.255.255"),
            ("10.0.0.2", "224.0.0.251"),
            ("10.0.0.2", "0.0.0.0"),
            (&GUEST_V6.to_string(), "ff02::fb"),
            (&GUEST_V6.to_string(), "::"),
        ] {
            let route = (from.parse().unwrap(), to.parse().unwrap());
            guest.send(&datagrams::udp(route, 1, b"x")).await;
            guest.send(&datagrams::ping(route, b"x")).await;
            guest.send(&tcp::Peer::new(route, 1).syn()).await;
            assert!(guest.flow().is_none() && guest.receive().await.is_none(), "{from} to {to}");
        }
    });
}
