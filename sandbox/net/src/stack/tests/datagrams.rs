//! UDP, pings and fragments.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use calve_protocol::network::{GATEWAY_V6, MAX_DATAGRAM_FLOWS};
use smoltcp::wire::{IpProtocol, Ipv4Packet, UdpPacket, checksum};
use tokio::task::spawn_local;

use super::{GATEWAY_V4, Guest, PACKET_OFFSET, ROUTES, ip_frame, packet_in, with_guest};
use crate::stack::{DatagramFlow, Flow, relay_udp};

const PORT: u16 = 53;

fn udp_message(port: u16, payload: &[u8]) -> Vec<u8> {
    let fields = [port, PORT, 8 + payload.len() as u16, 0].map(u16::to_be_bytes);
    [fields.as_flattened(), payload].concat()
}

pub(super) fn udp((from, to): (IpAddr, IpAddr), port: u16, payload: &[u8]) -> Vec<u8> {
    ip_frame(from, to, IpProtocol::Udp, &udp_message(port, payload))
}

/// Its id is 0x0102, and its sequence number 0x0304.
pub(super) fn ping((from, to): (IpAddr, IpAddr), data: &[u8]) -> Vec<u8> {
    let (protocol, kind) =
        if from.is_ipv4() { (IpProtocol::Icmp, 8) } else { (IpProtocol::Icmpv6, 128) };
    ip_frame(from, to, protocol, &[&[kind, 0, 0, 0, 1, 2, 3, 4], data].concat())
}

pub(super) fn fragments((from, to): (IpAddr, IpAddr), id: u8, payload: &[u8]) -> Vec<Vec<u8>> {
    let message = udp_message(id.into(), payload);
    let fragment = |(index, piece): (usize, &[u8])| {
        let (offset, has_more) = (index as u16 * 1200, (index + 1) * 1200 < message.len());
        if from.is_ipv6() {
            let [high, low] = (offset | u16::from(has_more)).to_be_bytes();
            let header = [17, 0, high, low, 0, 0, 0, id];
            return ip_frame(from, to, IpProtocol::Ipv6Frag, &[&header, piece].concat());
        }
        let mut frame = ip_frame(from, to, IpProtocol::Udp, piece);
        let mut ip = Ipv4Packet::new_unchecked(&mut frame[PACKET_OFFSET..]);
        ip.set_ident(id.into());
        ip.set_frag_offset(offset);
        ip.set_more_frags(has_more);
        frame
    };
    message.chunks(1200).enumerate().map(fragment).collect()
}

fn next_flow(guest: &Guest) -> DatagramFlow {
    match guest.flow() {
        Some(Flow::Udp(flow) | Flow::Ping(flow)) => flow,
        _ => panic!("no flow of datagrams has begun"),
    }
}

/// The source and the payload of the next packet, whose checksum must be right.
async fn next_message(guest: &Guest) -> (IpAddr, Vec<u8>) {
    let frame = guest.receive().await.unwrap();
    let packet = packet_in(&frame);
    let (from, to, len) = (packet.source.into(), packet.destination.into(), packet.payload.len());
    let pseudo_header = match packet.protocol {
        IpProtocol::Icmp => 0,
        protocol => checksum::pseudo_header(&from, &to, protocol, len as u32),
    };
    assert_eq!(checksum::combine(&[pseudo_header, checksum::data(packet.payload)]), 0xffff);
    (packet.source, packet.payload.into())
}

#[test]
fn datagrams_between_two_ends_are_one_flow_and_an_answer_comes_from_the_destination() {
    for route in ROUTES {
        with_guest(async |guest| {
            for payload in ["one", ""] {
                guest.send(&udp(route, 7, payload.as_bytes())).await;
            }
            let flow = next_flow(&guest);
            assert!(guest.flow().is_none());
            assert_eq!(flow.destination(), SocketAddr::new(route.1, PORT));
            assert_eq!(
                [flow.receive().await.unwrap(), flow.receive().await.unwrap()],
                [&b"one"[..], b""]
            );
            flow.send(&[9; 5001]);
            let (source, message) = next_message(&guest).await;
            let answer = UdpPacket::new_checked(&message[..]).unwrap();
            assert_eq!((source, answer.src_port(), answer.dst_port()), (route.1, PORT, 7));
            assert_eq!(answer.payload(), [9; 5001]);
        });
    }
}

#[test]
fn a_ping_keeps_its_id_and_the_gateway_answers_its_own() {
    for (route, gateway, reply) in
        [(ROUTES[0], GATEWAY_V4.into(), 0), (ROUTES[1], GATEWAY_V6.into(), 129)]
    {
        with_guest(async |guest| {
            guest.send(&ping(route, b"data")).await;
            let flow = next_flow(&guest);
            flow.send(&flow.receive().await.unwrap());
            guest.send(&ping((route.0, gateway), b"data")).await;
            for expected in [route.1, gateway] {
                let (source, message) = next_message(&guest).await;
                assert_eq!(
                    (source, message[0], &message[4..]),
                    (expected, reply, &b"\x01\x02\x03\x04data"[..])
                );
            }
            assert!(guest.flow().is_none());
        });
    }
}

#[test]
fn a_refusal_quotes_the_datagram() {
    for (route, kind) in ROUTES.into_iter().zip([[3, 3], [1, 4]]) {
        with_guest(async |guest| {
            let frame = udp(route, 7, b"");
            guest.send(&frame).await;
            next_flow(&guest).refuse();
            let (_, message) = next_message(&guest).await;
            assert_eq!((&message[..2], &message[8..]), (&kind[..], &frame[PACKET_OFFSET..]));
        });
    }
}

#[test]
fn interleaved_fragments_are_joined_and_a_datagram_with_a_gap_is_dropped() {
    let payload = |id: u8| Vec::from_iter((0..5000).map(|index| (index % 251) as u8 ^ id));
    for route in ROUTES {
        with_guest(async |guest| {
            let [first, second, mut broken] =
                [1, 2, 3].map(|id| fragments(route, id, &payload(id)));
            broken.remove(2);
            for frame in first.iter().zip(&second).flat_map(|(a, b)| [a, b]).chain(&broken) {
                guest.send(frame).await;
            }
            for id in [1, 2] {
                assert_eq!(next_flow(&guest).receive().await.unwrap(), payload(id));
            }
            assert!(guest.flow().is_none());
        });
    }
}

#[test]
fn at_the_limit_the_stalest_flow_ends_and_a_flood_holds_no_more_than_twice_the_limit() {
    with_guest(async |guest| {
        for port in 0..3 * MAX_DATAGRAM_FLOWS {
            guest.send(&udp(ROUTES[0], port as u16, b"x")).await;
        }
        assert_eq!(guest.flows.borrow().len(), 2 * MAX_DATAGRAM_FLOWS);
        let stalest = next_flow(&guest);
        assert_eq!([stalest.receive().await, stalest.receive().await], [Some(b"x".into()), None]);
        guest.flows.take();
        guest.send(&udp(ROUTES[0], 0, b"again")).await;
        assert_eq!(next_flow(&guest).receive().await.unwrap(), b"again");
    });
}

#[test]
fn a_relayed_flow_is_answered_by_a_server_and_refused_once_that_has_gone() {
    with_guest(async |guest| {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        guest.send(&udp(ROUTES[0], 7, b"question")).await;
        let relay = spawn_local(relay_udp(next_flow(&guest), server.local_addr().unwrap()));
        super::settle().await;
        let mut question = [0; 20];
        let (len, client) = server.recv_from(&mut question).unwrap();
        assert_eq!(&question[..len], b"question");
        server.send_to(b"answer", client).unwrap();
        assert_eq!(next_message(&guest).await.1[8..], *b"answer");
        drop(server);
        guest.send(&udp(ROUTES[0], 7, b"question")).await;
        relay.await.unwrap();
        assert_eq!(next_message(&guest).await.1[..2], [3, 3]);
    });
}
