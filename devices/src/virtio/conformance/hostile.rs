//! Drivers and state files that break the rules. After each, a reset must give a working device.

use fastrand::Rng;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use super::rig::{EVENT_IDX, LIVE, Piece, RAM_LEN, Rig};
use super::ring::{Descriptor, INDIRECT, NEXT, SIZE, WRITE};
use super::{Kind, for_each_kind, heap};

const SEEDS: u64 = 200;

#[track_caller]
fn assert_recovers(rig: &mut Rig, kind: Kind) {
    rig.set_up(rig.offered());
    rig.exchange(kind.queue(), &kind.request());
    heap::assert_bounded();
}

/// Often a value at which some check turns.
fn edgy(rng: &mut Rng) -> u64 {
    let edge = [0, 12, 44, 256, 4096, RAM_LEN, 1 << 31, 1 << 32, 1 << 63][rng.usize(..9)];
    match rng.u8(..4) {
        0 => rng.u64(..),
        1 => rng.u64(..RAM_LEN),
        _ => edge.wrapping_add_signed(rng.i64(-2..=2)),
    }
}

/// A turn's work is bounded, but a ring that overlaps its own buffers can supply turns for ever.
fn take_turns(rig: &mut Rig) {
    (0..4).for_each(|_| _ = rig.turn());
}

#[test]
fn each_kind_of_broken_chain_stops_the_device_until_a_reset() {
    for_each_kind(|kind| {
        let mut rig = Rig::live(kind.config());
        let good = rig.place(&Piece::Data(vec![0; 64]));
        let own_table = rig.rings[kind.queue()].descriptors;
        let table = Descriptor { flags: INDIRECT, ..good };
        for (what, chain) in [
            ("a loop", vec![Descriptor { flags: NEXT, next: 0, ..good }]),
            ("a link out of the table", vec![Descriptor { flags: NEXT, next: SIZE, ..good }]),
            ("past RAM", vec![Descriptor { address: RAM_LEN - 63, ..good }]),
            ("an address that wraps", vec![Descriptor { address: u64::MAX - 8, ..good }]),
            ("a huge length", vec![Descriptor { len: u32::MAX, ..good }]),
            ("the wrong order", vec![Descriptor { flags: WRITE | NEXT, next: 1, ..good }, good]),
            ("a table past RAM", vec![Descriptor { address: RAM_LEN, ..table }]),
            ("a table in a table", vec![Descriptor { address: own_table, ..table }]),
            ("an empty table", vec![Descriptor { len: 0, ..table }]),
            ("a ragged table", vec![Descriptor { len: 17, ..table }]),
        ] {
            rig.set_up(rig.offered());
            let ring = &mut rig.rings[kind.queue()];
            (0..).zip(chain).for_each(|(index, descriptor)| ring.set_descriptor(index, descriptor));
            ring.offer_head(0);
            rig.take_interrupts();
            rig.kick();
            rig.run();
            assert!(rig.needs_reset(), "{what}");
            assert_eq!(rig.get(VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_CONFIG, "{what}");
            assert_eq!(rig.take_interrupts(), 1, "{what}");
        }
        assert_recovers(&mut rig, kind);
    });
}

#[test]
fn a_queue_that_is_misplaced_or_overfull_stops_the_device_until_a_reset() {
    for_each_kind(|kind| {
        let mut rig = Rig::new(kind.config());
        for wrong in [
            (VIRTIO_MMIO_QUEUE_NUM, 0),
            (VIRTIO_MMIO_QUEUE_NUM, 3),
            (VIRTIO_MMIO_QUEUE_NUM, 512),
            (VIRTIO_MMIO_QUEUE_NUM, 0x1_0100),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, 0x4008),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0),
            (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, u32::MAX),
            (VIRTIO_MMIO_QUEUE_USED_LOW, RAM_LEN as u32 - 8),
        ] {
            let mut writes = rig.plan_set_up(rig.offered());
            writes.insert(writes.len() - 1, wrong);
            rig.set_all(&writes);
            assert!(rig.needs_reset(), "{wrong:x?}");
        }
        rig.set_up(rig.offered());
        let ring = &rig.rings[kind.queue()];
        ring.store(ring.available + 2, SIZE + 1);
        rig.kick();
        rig.run();
        assert!(rig.needs_reset());
        rig.set_all(&[(VIRTIO_MMIO_QUEUE_SEL, 0), (VIRTIO_MMIO_QUEUE_READY, 0)]);
        assert_eq!(rig.get(VIRTIO_MMIO_QUEUE_READY), 0);
        assert_recovers(&mut rig, kind);
    });
}

#[test]
fn one_long_request_offered_over_and_over_takes_bounded_memory() {
    for_each_kind(|kind| {
        let mut rig = Rig::live(kind.config());
        let mut pieces = kind.request();
        pieces.resize(SIZE.into(), Piece::Room(1));
        for queue in 0..rig.rings.len() {
            rig.offer_indirect(queue, &pieces);
        }
        for _ in 0..20 {
            take_turns(&mut rig);
            for ring in &mut rig.rings {
                (0..SIZE / 2).for_each(|_| ring.offer_head(0));
            }
            rig.kick();
        }
        assert_recovers(&mut rig, kind);
    });
}

#[test]
fn random_register_accesses_do_no_harm() {
    for_each_kind(|kind| {
        let mut rig = Rig::new(kind.config());
        for mut rng in (0..SEEDS).map(Rng::with_seed) {
            // Among the writes of a real set-up, so that many devices do go live.
            for write in rig.plan_set_up(rig.offered()).into_iter().chain([(0, 0); 20]) {
                rig.set_all(&[write]);
                let offset = if rng.u8(..8) == 0 { rng.u64(..0x1000) } else { 4 * rng.u64(..0x44) };
                let mut bytes = edgy(&mut rng).to_le_bytes();
                let bytes = &mut bytes[..[4, 4, 4, 4, 0, 1, 2, 8][rng.usize(..8)]];
                match rng.u8(..3) {
                    0 => rig.plugged.device.read(offset, bytes),
                    1 => assert!(rig.plugged.device.write(offset, bytes).is_none()),
                    _ => _ = rig.turn(),
                }
            }
            rig.become_clone();
            assert_recovers(&mut rig, kind);
        }
    });
}

/// A valid request or a receive buffer, with a few bytes or one descriptor changed.
fn offer_mutant(rig: &mut Rig, kind: Kind, rng: &mut Rng) {
    let queue = if rng.bool() { kind.queue() } else { rng.usize(..rig.rings.len()) };
    let is_receiving = queue != kind.queue() && rng.u8(..8) > 0;
    let pieces = if is_receiving { vec![Piece::Room(rng.usize(..9000))] } else { kind.request() };
    let mut chain: Vec<_> = pieces.iter().map(|piece| rig.place(piece)).collect();
    for _ in 0..rng.u8(..3) {
        let address = GuestAddress(chain[0].address + rng.u64(..44));
        let _ = rig.memory.write_obj(if rng.bool() { rng.u8(..16) } else { rng.u8(..) }, address);
    }
    let victim = rng.choice(&mut chain).unwrap();
    match rng.u8(..48) {
        0 => victim.address = edgy(rng),
        1 => victim.len = edgy(rng) as u32,
        2 => victim.flags = rng.u16(..8),
        _ => {}
    }
    rig.offer_chain(queue, chain);
}

#[test]
fn random_rings_do_no_harm() {
    for_each_kind(|kind| {
        let mut rig = Rig::new(kind.config());
        let mut survivors = 0;
        for mut rng in (0..SEEDS).map(Rng::with_seed) {
            rig.set_up(rig.offered() & (rng.u64(..) | 1 << 32));
            for _ in 0..40 {
                let ring = rng.choice(&mut rig.rings).unwrap();
                match rng.u8(..64) {
                    0 => ring.offer_head(edgy(&mut rng) as u16),
                    1 => ring.store(ring.descriptors + 2 * rng.u64(..0x1800), rng.u16(..)),
                    2 => rig.become_clone(),
                    3..16 => {
                        let frame = vec![1; rng.usize(..20_000)];
                        rig.host.wire.iter().for_each(|wire| _ = wire.send(&frame));
                        rig.kick();
                        take_turns(&mut rig);
                    }
                    _ => offer_mutant(&mut rig, kind, &mut rng),
                }
            }
            take_turns(&mut rig);
            survivors += u64::from(rig.get(VIRTIO_MMIO_STATUS) == LIVE);
            assert_recovers(&mut rig, kind);
        }
        assert!((1..SEEDS).contains(&survivors), "the rings are all harmless or all fatal");
    });
}

#[test]
fn a_random_saved_state_is_refused_or_does_no_harm() {
    for_each_kind(|kind| {
        let mut rig = Rig::live_without(kind.config(), EVENT_IDX);
        rig.exchange(kind.queue(), &kind.request());
        let (state, mut accepted) = (rig.save(), 0);
        for mut rng in (0..5 * SEEDS).map(Rng::with_seed) {
            let mut mutant = state[..state.len() - 4].to_vec();
            for _ in 0..rng.u8(1..4) {
                let (at, bytes) = (rng.usize(..mutant.len()), edgy(&mut rng).to_le_bytes());
                let len = [1, 1, 4, 8][rng.usize(..4)];
                mutant[at..].iter_mut().zip(&bytes[..len]).for_each(|(to, from)| *to = *from);
            }
            mutant.extend(crc32fast::hash(&mutant).to_le_bytes());
            if rig.restore(&mutant).is_ok() {
                accepted += 1;
                rig.offer(kind.queue(), &kind.request());
                take_turns(&mut rig);
                rig.set(VIRTIO_MMIO_STATUS, 0);
                assert_eq!(rig.get(VIRTIO_MMIO_STATUS), 0);
            }
        }
        assert!(accepted >= 20, "only {accepted} states got as far as a device");
        heap::assert_bounded();
    });
}
