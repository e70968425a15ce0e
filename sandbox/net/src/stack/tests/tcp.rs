//! Connections, and their relay to a server on the loopback.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use calve_devices::virtio::frame_socket::OFFLOADS_ON;
use calve_protocol::network::MAX_CONNECTIONS;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber, checksum};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_local;

use super::{Guest, ROUTES, ip_frame, packet_in, settle, with_guest};
use crate::stack::{Flow, GuestStream, TcpRequest, relay};

const SEGMENT_LEN: u16 = 1400;

/// The guest's end of a connection.
pub(super) struct Peer {
    route: (IpAddr, IpAddr),
    pub(super) port: u16,
    pub(super) next_sent: TcpSeqNumber,
    pub(super) next_received: Option<TcpSeqNumber>,
    pub(super) window: u16,
}

/// All that has come on a connection since it was last read.
#[derive(Debug, Default, PartialEq)]
struct Arrived {
    data: Vec<u8>,
    end: Option<TcpControl>,
}

impl Peer {
    pub(super) fn new(route: (IpAddr, IpAddr), port: u16) -> Self {
        // The sequence numbers wrap soon.
        let next_sent = TcpSeqNumber(i32::MAX - 2);
        Self { route, port, next_sent, next_received: None, window: u16::MAX }
    }

    pub(super) fn syn(&mut self) -> Vec<u8> {
        self.segment(TcpControl::Syn, &[])
    }

    pub(super) fn segment(&mut self, control: TcpControl, payload: &[u8]) -> Vec<u8> {
        let is_syn = control == TcpControl::Syn;
        let segment = TcpRepr {
            src_port: self.port,
            dst_port: 80,
            control,
            seq_number: self.next_sent,
            ack_number: self.next_received,
            window_len: self.window,
            window_scale: is_syn.then_some(7),
            max_seg_size: is_syn.then_some(SEGMENT_LEN),
            sack_permitted: is_syn,
            sack_ranges: [None; 3],
            timestamp: None,
            payload,
        };
        self.next_sent += segment.segment_len();
        let (mut bytes, (from, to)) = (vec![0; segment.buffer_len()], self.route);
        let ignored = ChecksumCapabilities::ignored();
        segment.emit(&mut TcpPacket::new_unchecked(&mut bytes), &from.into(), &to.into(), &ignored);
        ip_frame(from, to, IpProtocol::Tcp, &bytes)
    }

    async fn open(guest: &Guest, route: (IpAddr, IpAddr)) -> (Self, GuestStream) {
        let mut peer = Self::new(route, 1000);
        guest.send(&peer.syn()).await;
        let request = next_request(guest);
        assert_eq!(request.destination(), SocketAddr::new(route.1, 80));
        let accepted = spawn_local(request.accept());
        assert_eq!(peer.read(guest).await, Arrived::default());
        (peer, accepted.await.unwrap().unwrap())
    }

    /// Takes and acknowledges all that comes, as a driver would.
    async fn read(&mut self, guest: &Guest) -> Arrived {
        let mut arrived = Arrived::default();
        while let Some(frame) = guest.receive().await {
            let segment = completed(&frame);
            let segment = TcpPacket::new_checked(&segment[..]).unwrap();
            if segment.rst() {
                arrived.end = Some(TcpControl::Rst);
            } else if segment.segment_len() > 0 {
                assert!(self.next_received.is_none_or(|next| next == segment.seq_number()));
                self.next_received = Some(segment.seq_number() + segment.segment_len());
                arrived.data.extend(segment.payload());
                arrived.end = arrived.end.or(segment.fin().then_some(TcpControl::Fin));
                guest.send(&self.segment(TcpControl::None, &[])).await;
            }
        }
        arrived
    }
}

/// The segment in a frame, with what its virtio header asks for checked and done.
fn completed(frame: &[u8]) -> Vec<u8> {
    let packet = packet_in(frame);
    let field = |index: usize| usize::from(u16::from_le_bytes([frame[index], frame[index + 1]]));
    let mut bytes = packet.payload.to_vec();
    if frame[0] != 0 {
        assert_eq!((12 + field(6) + bytes.len(), field(8)), (frame.len(), 16));
        let sum = !checksum::data(&bytes);
        bytes[16..18].copy_from_slice(&sum.to_be_bytes());
    }
    let segment = TcpPacket::new_checked(&bytes[..]).unwrap();
    assert!(segment.verify_checksum(&packet.source.into(), &packet.destination.into()));
    let segmentation = match segment.payload().len() > SEGMENT_LEN.into() {
        true => (if packet.source.is_ipv4() { 1 } else { 4 }, SEGMENT_LEN.into()),
        false => (0, 0),
    };
    assert_eq!((frame[1], field(4)), segmentation);
    bytes
}

fn next_request(guest: &Guest) -> TcpRequest {
    let Some(Flow::Tcp(request)) = guest.flow() else { panic!("no connection has begun") };
    request
}

fn ended(data: &[u8], end: TcpControl) -> Arrived {
    Arrived { data: data.into(), end: Some(end) }
}

/// A connection that is relayed, and the server's end of it.
async fn relayed(guest: &Guest) -> (Peer, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    let (peer, stream) = Peer::open(guest, ROUTES[0]).await;
    spawn_local(relay(stream, host));
    let (server, _) = listener.accept().unwrap();
    server.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    (peer, server)
}

#[test]
fn more_than_the_buffers_and_the_link_hold_arrives_whole_with_and_without_offloads() {
    let data = Vec::from_iter((0..700_000).map(|index| (index % 251) as u8));
    for (route, has_offloads) in ROUTES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        with_guest(async |guest| {
            if has_offloads {
                guest.send(&[OFFLOADS_ON]).await;
            }
            let (mut peer, mut stream) = Peer::open(&guest, route).await;
            guest.send(&peer.segment(TcpControl::Fin, &data[..60_000])).await;
            let mut request = Vec::new();
            stream.read_to_end(&mut request).await.unwrap();
            assert!(request == data[..60_000]);
            let reply = data.clone();
            spawn_local(async move {
                stream.write_all(&reply).await.unwrap();
                stream.shutdown().await.unwrap();
            });
            assert!(peer.read(&guest).await == ended(&data, TcpControl::Fin));
        });
    }
}

#[test]
fn a_refused_request_a_dropped_stream_and_an_unknown_connection_are_reset() {
    for route in ROUTES {
        with_guest(async |guest| {
            let mut refused = Peer::new(route, 1);
            guest.send(&refused.syn()).await;
            drop(next_request(&guest));
            let reset = completed(&guest.receive().await.unwrap());
            let reset = TcpPacket::new_checked(&reset[..]).unwrap();
            assert!(reset.rst() && reset.ack() && reset.ack_number() == refused.next_sent);

            let (mut peer, mut stream) = Peer::open(&guest, route).await;
            stream.write_all(b"last words").await.unwrap();
            drop(stream);
            assert_eq!(peer.read(&guest).await, ended(b"last words", TcpControl::Rst));

            guest.send(&peer.segment(TcpControl::None, b"late")).await;
            let reset = completed(&guest.receive().await.unwrap());
            let reset = TcpPacket::new_checked(&reset[..]).unwrap();
            assert!(reset.rst() && Some(reset.seq_number()) == peer.next_received);
        });
    }
}

#[test]
fn what_came_before_both_sides_closed_can_still_be_read() {
    with_guest(async |guest| {
        let (mut peer, mut stream) = Peer::open(&guest, ROUTES[0]).await;
        stream.shutdown().await.unwrap();
        assert_eq!(peer.read(&guest).await, ended(b"", TcpControl::Fin));
        guest.send(&peer.segment(TcpControl::Fin, b"unread")).await;
        let mut rest = Vec::new();
        stream.read_to_end(&mut rest).await.unwrap();
        assert_eq!(rest, b"unread");
    });
}

#[test]
fn a_connection_past_the_limit_is_reset_until_another_ends() {
    with_guest(async |guest| {
        let syn = |port: usize| Peer::new(ROUTES[0], port as u16).syn();
        for port in 1..=MAX_CONNECTIONS {
            guest.send(&syn(port)).await;
        }
        // A SYN that is sent again is not a new connection.
        guest.send(&syn(1)).await;
        assert_eq!(guest.receive().await, None);
        let mut extra = Peer::new(ROUTES[0], 9999);
        guest.send(&extra.syn()).await;
        assert_eq!(extra.read(&guest).await, ended(b"", TcpControl::Rst));
        assert_eq!(guest.flows.borrow().len(), MAX_CONNECTIONS);
        drop(guest.flow());
        guest.send(&syn(9999)).await;
        assert_eq!(guest.flows.borrow().len(), MAX_CONNECTIONS);
    });
}

#[test]
fn a_relay_passes_on_a_half_close_from_either_side() {
    with_guest(async |guest| {
        let (mut peer, mut server) = relayed(&guest).await;
        guest.send(&peer.segment(TcpControl::Fin, b"request")).await;
        assert_eq!(std::io::read_to_string(&server).unwrap(), "request");
        server.write_all(b"reply").unwrap();
        drop(server);
        assert_eq!(peer.read(&guest).await, ended(b"reply", TcpControl::Fin));

        let (mut peer, server) = relayed(&guest).await;
        server.shutdown(Shutdown::Write).unwrap();
        assert_eq!(peer.read(&guest).await, ended(b"", TcpControl::Fin));
        guest.send(&peer.segment(TcpControl::Fin, b"still heard")).await;
        assert_eq!(std::io::read_to_string(&server).unwrap(), "still heard");
    });
}

#[test]
fn a_relay_passes_on_a_reset_from_either_side_and_never_as_an_orderly_end() {
    with_guest(async |guest| {
        let (mut peer, mut server) = relayed(&guest).await;
        guest.send(&peer.segment(TcpControl::Rst, b"")).await;
        assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);

        // A server that closes with bytes unread sends a reset.
        let (mut peer, mut server) = relayed(&guest).await;
        guest.send(&peer.segment(TcpControl::None, b"a long upload")).await;
        server.write_all(b"too long").unwrap();
        drop(server);
        guest.send(&peer.segment(TcpControl::None, b"that goes on")).await;
        settle().await;
        assert_eq!(peer.read(&guest).await, ended(b"too long", TcpControl::Rst));
    });
}
