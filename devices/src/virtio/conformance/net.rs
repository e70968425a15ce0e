//! Frames, and the buffers that they fill.

use virtio_bindings::virtio_net::*;

use super::kinds::ON_SOCKET;
use super::requests::Piece::{Readable, Writable};
use super::rig::Rig;
use super::{Kind, noise, on_each_transport};
use crate::config::{DeviceConfig, NetConfig};
use crate::virtio::frame_socket::{OFFLOADS_OFF, OFFLOADS_ON};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
const HEADER_LEN: usize = 12;
const MTU: u64 = 1 << VIRTIO_NET_F_MTU;

/// Sends the guest a frame, and returns it as it should arrive in that many buffers.
fn send_frame(rig: &Rig, len: usize, buffers: u16) -> Vec<u8> {
    let mut frame = [vec![0; HEADER_LEN], noise(len as u64, len)].concat();
    rig.host.wire.as_ref().unwrap().send(&frame).unwrap();
    frame[10..HEADER_LEN].copy_from_slice(&buffers.to_le_bytes());
    frame
}

fn add_buffers(rig: &mut Rig, count: usize, len: usize) {
    (0..count).for_each(|_| _ = rig.offer(RECEIVE, &[Writable(len)]));
}

#[test]
fn a_frame_fills_as_many_merged_buffers_as_it_needs() {
    on_each_transport(|| {
        let mut rig = Rig::live_without(Kind::Net.config(), MTU);
        add_buffers(&mut rig, 200, 1000);
        for (len, buffers) in [(60, 1), (988, 1), (989, 2), (1988, 2), (65_535, 66)] {
            let frame = send_frame(&rig, len, buffers);
            rig.run();
            assert_eq!(rig.rings[RECEIVE].finished(), buffers);
            assert!((0..buffers).flat_map(|_| rig.await_used(RECEIVE)).eq(frame), "{len}");
        }
    });
}

#[test]
fn a_frame_waits_for_enough_buffers_and_is_not_cut() {
    on_each_transport(|| {
        let mut rig = Rig::live_without(Kind::Net.config(), MTU);
        let frame = send_frame(&rig, 30_000, 8);
        for _ in 0..20 {
            add_buffers(&mut rig, 1, 4096);
            rig.run();
        }
        assert_eq!(rig.rings[RECEIVE].finished(), 8);
        assert!((0..8).flat_map(|_| rig.await_used(RECEIVE)).eq(frame));
    });
}

#[test]
fn buffers_that_the_parent_had_looked_at_go_to_the_clone() {
    on_each_transport(|| {
        let mut rig = Rig::live(Kind::Net.config());
        add_buffers(&mut rig, 18, 4096);
        let first = send_frame(&rig, 100, 1);
        assert_eq!(rig.await_used(RECEIVE), first);
        rig.become_clone();
        let second = send_frame(&rig, 200, 1);
        assert_eq!(rig.await_used(RECEIVE), second);
    });
}

#[test]
fn without_merging_a_frame_that_does_not_fit_is_dropped_whole() {
    on_each_transport(|| {
        let mut rig = Rig::live_without(Kind::Net.config(), 1 << VIRTIO_NET_F_MRG_RXBUF);
        add_buffers(&mut rig, 2, HEADER_LEN + 1514);
        send_frame(&rig, 1515, 1);
        let fitting = send_frame(&rig, 1514, 1);
        rig.run();
        assert_eq!(rig.rings[RECEIVE].finished(), 1);
        assert_eq!(rig.await_used(RECEIVE), fitting);
    });
}

#[test]
fn a_frame_in_pieces_leaves_whole_and_an_oversized_one_does_not_leave() {
    on_each_transport(|| {
        let mut rig = Rig::live(Kind::Net.config());
        let frame = noise(1, 1000);
        rig.exchange(TRANSMIT, &[Readable(vec![0; 70_000])]);
        rig.exchange(
            TRANSMIT,
            &frame.chunks(7).map(|piece| Readable(piece.into())).collect::<Vec<_>>(),
        );
        let mut sent = [0; 2000];
        let len = rig.host.wire.as_ref().unwrap().recv(&mut sent).unwrap();
        assert_eq!(sent[..len], frame);
    });
}

#[test]
fn a_socket_is_told_the_offloads_and_loses_no_frame_while_it_is_full() {
    let config = || DeviceConfig::Net(NetConfig::new(ON_SOCKET));
    let receive = |rig: &Rig| {
        let mut message = vec![0; 70_000];
        let len = rig.host.wire.as_ref().unwrap().recv(&mut message).ok()?;
        Some(message[..len].to_vec())
    };
    on_each_transport(|| {
        let rig = Rig::live_without(config(), 1 << VIRTIO_NET_F_GUEST_TSO6);
        assert_eq!(receive(&rig).unwrap(), [OFFLOADS_OFF]);
        let mut rig = Rig::live(config());
        assert_eq!(receive(&rig).unwrap(), [OFFLOADS_ON]);
        rig.become_clone();
        assert_eq!(receive(&rig).unwrap(), [OFFLOADS_ON]);

        // The guest cannot pass a frame off as such a message.
        rig.offer(TRANSMIT, &[Readable(vec![OFFLOADS_OFF])]);
        let frames = Vec::from_iter((0..10).map(|seed| noise(seed, 60_000)));
        frames.iter().for_each(|frame| _ = rig.offer(TRANSMIT, &[Readable(frame.clone())]));
        let mut arrived = Vec::new();
        for _ in 0..5000 {
            rig.run();
            arrived.extend(receive(&rig));
            if arrived.len() == frames.len() {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        assert!(arrived == frames);
    });
}

#[test]
fn a_driver_gets_only_the_frames_and_flags_that_it_agreed_to() {
    const CHECKSUM: u64 = 1 << VIRTIO_NET_F_GUEST_CSUM;
    const PLAIN: u8 = VIRTIO_NET_HDR_GSO_NONE as u8;
    let [unfinished, verified, tcp4, tcp6] = [
        VIRTIO_NET_HDR_F_NEEDS_CSUM,
        VIRTIO_NET_HDR_F_DATA_VALID,
        VIRTIO_NET_HDR_GSO_TCPV4,
        VIRTIO_NET_HDR_GSO_TCPV6,
    ]
    .map(|value| value as u8);
    on_each_transport(|| {
        for (declined, flags, segmentation, len, arriving_flags) in [
            (0, 0, PLAIN, 9018, Some(0)),
            (0, 0, PLAIN, 9019, None),
            (0, unfinished, tcp4, 20_000, Some(unfinished)),
            (0, verified, PLAIN, 60, Some(verified)),
            (CHECKSUM, verified, PLAIN, 60, Some(0)),
            (CHECKSUM, unfinished, PLAIN, 60, None),
            (1 << VIRTIO_NET_F_GUEST_TSO4, unfinished, tcp4, 2000, None),
            (1 << VIRTIO_NET_F_GUEST_TSO4, unfinished, tcp6, 2000, Some(unfinished)),
        ] {
            let mut rig = Rig::live_without(Kind::Net.config(), declined);
            add_buffers(&mut rig, 1, 70_000);
            let frame = [vec![flags, segmentation], vec![0; HEADER_LEN - 2 + len]].concat();
            rig.host.wire.as_ref().unwrap().send(&frame).unwrap();
            rig.run();
            let arrived = rig.rings[RECEIVE].take().map(|frame| frame[0]);
            assert_eq!(arrived, arriving_flags, "{declined:#x} {flags} {segmentation} {len}");
        }
    });
}

#[test]
fn a_frame_that_needs_more_pieces_than_one_read_takes_is_dropped_whole() {
    on_each_transport(|| {
        let mut rig = Rig::live_without(Kind::Net.config(), 1 << VIRTIO_NET_F_GUEST_CSUM);
        (0..10).for_each(|_| rig.offer_indirect(RECEIVE, &vec![Writable(4); 250]));
        send_frame(&rig, 5000, 5);
        let fitting = send_frame(&rig, 100, 1);
        assert_eq!(rig.await_used(RECEIVE), fitting);
    });
}
