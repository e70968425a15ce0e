//! Scripts for `fuzz_virtio` to start from.

use virtio_bindings::virtio_blk::*;

use super::forgery;
use super::steps::*;
use crate::config::{DeviceConfig, ShareProtocol};
use crate::virtio::conformance::requests::Piece::{self, Readable, Writable};
use crate::virtio::conformance::requests::SPARE_PAGE;
use crate::virtio::conformance::requests::{block, vsock};
use crate::virtio::conformance::ring::{Descriptor, WRITE};
use crate::virtio::conformance::{Kind, metadata};

/// Up to 255 bytes, and then zeros.
fn data(bytes: &[u8]) -> Vec<u8> {
    let (given, zeros) = bytes.split_at(bytes.len().min(if bytes.len() > 255 { 48 } else { 255 }));
    [&(zeros.len() as u16).to_le_bytes()[..], &[given.len() as u8], given].concat()
}

fn offer(queue: usize, pieces: &[Piece]) -> Vec<u8> {
    let encode = |piece: &Piece| match piece {
        Readable(bytes) => [vec![0], data(bytes)].concat(),
        Writable(len) => vec![1, *len as u8, (len >> 8) as u8],
    };
    let start = [OFFER, queue as u8, pieces.len() as u8 - 1];
    start.into_iter().chain(pieces.iter().flat_map(encode)).collect()
}

fn repeat(count: u8, step: Vec<u8>) -> Vec<u8> {
    [vec![REPEAT, count - 1], step].concat()
}

fn send(socket: u8, bytes: &[u8]) -> Vec<u8> {
    [vec![SEND, socket], data(bytes), vec![RUN]].concat()
}

fn drive() -> Vec<Vec<u8>> {
    let ranges = || Readable([block::range(1, 2, 0), block::range(8, 16, 0)].concat());
    let requests = [
        (VIRTIO_BLK_T_IN, Writable(1024)),
        (VIRTIO_BLK_T_FLUSH, Readable(Vec::new())),
        (VIRTIO_BLK_T_GET_ID, Writable(20)),
        (VIRTIO_BLK_T_DISCARD, ranges()),
        (VIRTIO_BLK_T_WRITE_ZEROES, ranges()),
    ];
    requests.map(|(kind, data)| offer(0, &block::request(kind, 3, data))).into()
}

fn net() -> Vec<Vec<u8>> {
    vec![
        repeat(20, offer(0, &[Writable(4096)])),
        send(0, &[0; 6012]),
        offer(1, &[Readable(metadata::arp_request(metadata::ADDRESS))]),
        vec![RUN, RECEIVE, 0, 0, 1],
    ]
}

/// A connection from each side, and a clone that has lost the second.
fn sockets() -> Vec<Vec<u8>> {
    use vsock::*;
    const CHOSEN_PORT: u32 = 1 << 30;
    let say = |port, operation, flags, bytes: &[u8]| {
        [offer(TRANSMIT, &[Readable(packet(port, operation, flags, bytes))]), vec![RUN]].concat()
    };
    vec![
        repeat(16, offer(vsock::RECEIVE, &[Writable(20), Writable(4096)])),
        repeat(2, offer(EVENTS, &[Writable(4)])),
        say(HOST_PORT, REQUEST, 0, &[]),
        vec![ACCEPT, 0],
        repeat(6, say(HOST_PORT, DATA, 0, &[0; 50_000])),
        vec![super::steps::RECEIVE, 0, 0xff, 0xff],
        send(0, b"answer"),
        say(HOST_PORT, CREDIT_REQUEST, 0, &[]),
        say(HOST_PORT, SHUTDOWN, NO_SEND, &[]),
        vec![HANG_UP, 0, 2, RUN, CONNECT, 0, 13],
        [&b"CONNECT 1024\n"[..], &[RUN]].concat(),
        say(CHOSEN_PORT, RESPONSE, 0, &[]),
        say(CHOSEN_PORT, CREDIT_UPDATE, 0, &[]),
        vec![CLONE, RUN],
        offer(EVENTS, &[Writable(4)]),
    ]
}

fn balloon() -> Vec<Vec<u8>> {
    let command = |id: u32| offer(3, &[Readable(id.to_le_bytes().into())]);
    vec![
        offer(1, &Kind::Balloon.request()),
        offer(2, &[Readable(vec![4, 0, 1, 2, 3, 4, 5, 6, 7, 8])]),
        vec![RUN, UPDATE, 1, HINT, 1],
        command(2),
        offer(3, &[Writable(9000)]),
        command(0),
        offer(4, &[Writable(9000), Writable(9000)]),
        vec![RUN],
    ]
}

/// Scripts that keep the rules, and how many requests each queue then gives back.
pub(super) fn well_behaved() -> Vec<(Vec<u8>, Vec<usize>)> {
    let mut samples = Vec::new();
    for (device, (kind, config)) in (0..).zip(devices()) {
        let (steps, used) = match config {
            DeviceConfig::Drive(_) => (drive(), vec![7]),
            DeviceConfig::Net(config) => {
                (net(), vec![2 + usize::from(config.metadata.is_some()), 3])
            }
            DeviceConfig::Vsock(_) => (sockets(), vec![9, 13, 1]),
            DeviceConfig::Balloon(_) => (balloon(), vec![2, 1, 1, 3, 1]),
            DeviceConfig::Share(_, ShareProtocol::VirtioFs) => {
                (vec![offer(0, &kind.request()[..1])], vec![1, 2])
            }
            _ => (Vec::new(), vec![2]),
        };
        let direct = offer(kind.queue(), &kind.request());
        let indirect = [&[OFFER_INDIRECT], &direct[1..]].concat();
        let steps = [steps.concat(), direct, vec![TURN, PAUSE], indirect, vec![CLONE]].concat();
        for transport in [0, 1] {
            samples.push(([&[device, transport, 0, 0, 0, 0], &steps[..]].concat(), used.clone()));
        }
    }
    samples
}

/// Scripts that go on to forge each section and to write in the rings.
pub(super) fn hostile() -> Vec<Vec<u8>> {
    let descriptor = Descriptor { address: SPARE_PAGE, len: 64, flags: WRITE, next: 0 }.encode();
    let scribbles = [
        &[SET_DESCRIPTOR, 0, 200][..],
        &descriptor,
        &[OFFER_HEAD, 0, 200, 0, RUN, SCRIBBLE, 0, 0, 0, 0, 1, 0, STOP_QUEUE, 1, UPDATE, 2],
        &[SET_UP, 0, 0x80, 0, 0x20],
    ];
    let go_on = |(script, _): (Vec<u8>, _)| {
        // Section 0 is the core's, 1 the device's and 2 that of PCI.
        let forged = |section| [&[FORGE][..], &forgery(section, 40, 1), &[RUN]].concat();
        let middle =
            if script[1] == 0 { scribbles.concat() } else { [0, 1, 2].map(forged).concat() };
        [&script[..], &middle, &script[6..]].concat()
    };
    well_behaved().into_iter().map(go_on).collect()
}
