//! A hostile guest. Whatever it sends, the stack must not panic, and must go on serving.
//!
//! An input is a script. Besides raw frames it has segments whose numbers are near those of a real
//! connection, which random bytes would never guess.

use calve_fuzz::Input;
use calve_protocol::network::GATEWAY_V6;
use smoltcp::wire::{IpProtocol, TcpControl, TcpPacket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_local;

use super::datagrams::{fragments, ping, udp};
use super::tcp::Peer;
use super::{
    GATEWAY_V4, GUEST_V4, Guest, PACKET_OFFSET, ROUTES, arp_request, solicitation, with_guest,
};
use crate::stack::packet::Packet;
use crate::stack::{Flow, TcpRequest};

const RAW: u8 = 0;
const SEGMENT: u8 = 1;
/// A segment with some of its bytes overwritten.
const DAMAGED: u8 = 2;
const SERVE: u8 = 3;
const READ: u8 = 4;
const FORWARD: u8 = 5;
const STEP_COUNT: u8 = 6;
const CONTROLS: [TcpControl; 5] =
    [TcpControl::None, TcpControl::Syn, TcpControl::Fin, TcpControl::Rst, TcpControl::Psh];
const MAX_STEPS: usize = 200;

#[test]
fn fuzz_frames() {
    let raw = |frame: &[u8]| [&[RAW][..], &(frame.len() as u16).to_le_bytes(), frame].concat();
    let mut samples = vec![raw(&arp_request(GUEST_V4, GATEWAY_V4)), raw(&solicitation(GATEWAY_V6))];
    for (index, route) in (0..).zip(ROUTES) {
        for manner in 0..4 {
            let segment =
                |control, len| [SEGMENT, index, control, len, 0, 0, 0, 0, 0, 0, 0xff, 0xff];
            let (serve, read) = ([SERVE, manner], [READ]);
            let (syn, data, fin) = (segment(1, 0), segment(0, 200), segment(2, 0));
            let steps = [&syn[..], &serve, &read, &data, &read, &data, &read, &fin, &read, &data];
            samples.push([&raw(&[manner % 2]), &steps.concat()[..]].concat());
        }
        // Data that lies past the buffer, straight after the handshake's window, which is unscaled.
        let syn = [SEGMENT, index, 1, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];
        let far_data = [SEGMENT, index, 0, 10, 0, 0x50, 4, 0, 0, 0, 0xff, 0xff];
        samples.push([&syn[..], &[SERVE, 2, READ], &far_data].concat());
        samples.push([raw(&udp(route, 7, b"data")), vec![SERVE, 0]].concat());
        samples.push([raw(&ping(route, b"data")), vec![SERVE, 1]].concat());
        samples.push(fragments(route, 1, &[0; 1300]).iter().flat_map(|it| raw(it)).collect());
    }
    calve_fuzz::check(&samples, 1000, |input| {
        with_guest(async |guest| run(&guest, Input(input)).await)
    });
}

async fn run(guest: &Guest, mut input: Input<'_>) {
    let mut peers = [0, 1].map(|index| Peer::new(ROUTES[index], 1000 + index as u16));
    for _ in 0..MAX_STEPS {
        if input.is_empty() {
            break;
        }
        match input.u8() % STEP_COUNT {
            RAW => {
                // The device sends no empty message, which would be the end of the link.
                let len = input.u16().into();
                if let frame @ [_, ..] = input.bytes(len) {
                    guest.send(frame).await;
                }
            }
            SEGMENT => guest.send(&segment(&mut peers, &mut input)).await,
            DAMAGED => {
                let mut frame = segment(&mut peers, &mut input);
                for _ in 0..input.u8() % 8 {
                    let index = usize::from(input.u8()) % frame.len();
                    frame[index] = input.u8();
                }
                guest.send(&frame).await;
            }
            SERVE => {
                let manner = input.u8();
                guest.flow().map(|flow| spawn_local(serve(flow, manner)));
            }
            READ => read(guest, &mut peers).await,
            FORWARD => {
                read(guest, &mut peers).await;
                let len = input.u8().into();
                guest.stack.deliver(input.bytes(len)).await;
            }
            STEP_COUNT.. => unreachable!(),
        }
    }
    read(guest, &mut peers).await;
    guest.send(&arp_request(GUEST_V4, GATEWAY_V4)).await;
    assert!(guest.receive().await.is_some());
}

fn segment(peers: &mut [Peer; 2], input: &mut Input<'_>) -> Vec<u8> {
    let peer = &mut peers[usize::from(input.u8()) % 2];
    let control = CONTROLS[usize::from(input.u8()) % CONTROLS.len()];
    let payload = vec![7; usize::from(input.u8()).pow(2)];
    let mut offset = || i32::from(input.u16().cast_signed()) << (input.u8() % 17);
    peer.next_sent.0 = peer.next_sent.0.wrapping_add(offset());
    let ack_offset = offset();
    peer.next_received.iter_mut().for_each(|next| next.0 = next.0.wrapping_add(ack_offset));
    peer.window = input.u16();
    peer.segment(control, &payload)
}

async fn read(guest: &Guest, peers: &mut [Peer; 2]) {
    while let Some(frame) = guest.receive().await {
        if let Some(packet) = Packet::parse(&frame[PACKET_OFFSET..])
            && packet.protocol == IpProtocol::Tcp
            && let Ok(segment) = TcpPacket::new_checked(packet.payload)
            && let Some(peer) = peers.iter_mut().find(|peer| peer.port == segment.dst_port())
        {
            peer.next_received = Some(segment.seq_number() + segment.segment_len());
        }
    }
}

async fn serve(flow: Flow, manner: u8) {
    match flow {
        Flow::Tcp(request) => drop(serve_connection(request, manner).await),
        Flow::Udp(flow) | Flow::Ping(flow) if manner % 2 == 1 => flow.refuse(),
        Flow::Udp(flow) | Flow::Ping(flow) => {
            while let Some(payload) = flow.receive().await {
                flow.send(&payload);
            }
        }
    }
}

async fn serve_connection(request: TcpRequest, manner: u8) -> std::io::Result<()> {
    let mut stream = request.accept().await?;
    match manner % 5 {
        0 => {
            let mut buffer = vec![0; 30_000];
            while let len @ 1.. = stream.read(&mut buffer).await? {
                stream.write_all(&buffer[..len]).await?;
            }
        }
        1 => stream.write_all(&vec![1; 300_000]).await?,
        2 => std::future::pending().await,
        3 => {}
        _ => return Ok(()),
    }
    stream.shutdown().await
}
