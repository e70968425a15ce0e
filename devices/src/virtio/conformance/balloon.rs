//! The balloon's queues.

use std::time::Duration;

use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use super::requests::Piece::Readable;
use super::requests::SPARE_PAGE;
use super::rig::Rig;
use super::ring::{Descriptor, WRITE};
use super::{Kind, on_each_transport};
use crate::config::{BalloonConfig, DeviceConfig};
use crate::virtio::Hinting;

const F_STATISTICS: u64 = 1 << 1;
const F_HINTING: u64 = 1 << 3;

/// Says which of four pages `action` left in place.
fn pages_kept(rig: &mut Rig, action: impl FnOnce(&mut Rig)) -> [bool; 4] {
    rig.memory.write_slice(&[1; 4 * 4096], GuestAddress(SPARE_PAGE)).unwrap();
    action(rig);
    let first_byte = |page: u64| rig.memory.read_obj::<u8>(GuestAddress(SPARE_PAGE + page * 4096));
    [0, 1, 2, 3].map(|page| first_byte(page).unwrap() == 1)
}

#[test]
fn inflating_frees_just_the_listed_pages_and_passes_over_those_outside_ram() {
    on_each_transport(|| {
        let first = (SPARE_PAGE / 4096) as u32;
        let list = [first + 3, u32::MAX, first, first + 2, first].map(u32::to_le_bytes).concat();
        let inflate = |rig: &mut Rig| _ = rig.exchange(0, &[Readable(list)]);
        assert_eq!(
            pages_kept(&mut Rig::live(Kind::Balloon.config()), inflate),
            [false, true, false, false]
        );
    });
}

#[test]
fn a_report_frees_only_whole_pages_and_its_queue_follows_the_features() {
    on_each_transport(|| {
        for (declined, queue) in [(0, 4), (F_HINTING, 3), (F_STATISTICS | F_HINTING, 2)] {
            let report = |rig: &mut Rig| {
                let range =
                    Descriptor { address: SPARE_PAGE + 1, len: 3 * 4096, flags: WRITE, next: 0 };
                rig.offer_chain(queue, vec![range]);
                rig.await_used(queue);
            };
            let mut rig = Rig::live_without(Kind::Balloon.config(), declined);
            assert_eq!(pages_kept(&mut rig, report), [true, false, false, true]);
        }
    });
}

#[test]
fn a_report_gives_a_snapshot_nothing_more_to_copy() {
    on_each_transport(|| {
        let (mut rig, first) = (Rig::live(Kind::Balloon.config()), SPARE_PAGE / 4096);
        rig.instance.core.set_dirty_logging(true);
        let range = Descriptor { address: SPARE_PAGE + 1, len: 3 * 4096, flags: WRITE, next: 0 };
        rig.offer_chain(4, vec![range]);
        rig.await_used(4);
        let dirty = rig.instance.core.take_dirty_pages();
        assert!(dirty.count() > 0 && !(first..first + 4).any(|page| dirty.contains(page)));
        let freed = rig.instance.core.reported_pages().runs();
        assert!(freed.into_iter().flatten().eq(first + 1..first + 3));
    });
}

#[test]
fn a_clone_goes_on_asking_for_statistics() {
    on_each_transport(|| {
        let statistics_interval = Duration::from_millis(5);
        let config = BalloonConfig { statistics_interval, ..BalloonConfig::default() };
        let mut rig = Rig::live(DeviceConfig::Balloon(config));
        for value in 1..=3_u64 {
            rig.offer(2, &[Readable([&4_u16.to_le_bytes()[..], &value.to_le_bytes()].concat())]);
            rig.turn();
            rig.become_clone();
            rig.await_used(2);
            let seen = rig.instance.core.with_balloon(|balloon| balloon.statistics()).unwrap();
            assert_eq!(seen.values, [(4, value)].into());
        }
    });
}

const HINTS: usize = 3;
const HOST_COMMAND: u32 = VIRTIO_MMIO_CONFIG + 8;

/// Returns the command that the driver then reads.
fn command_as_host(rig: &Rig, command: impl FnOnce(&mut Hinting)) -> u32 {
    rig.instance.core.with_balloon(|balloon| command(balloon.hinting().unwrap()));
    rig.get(HOST_COMMAND)
}

fn command_as_guest(rig: &mut Rig, command: u32) {
    rig.exchange(HINTS, &[Readable(command.to_le_bytes().into())]);
}

fn is_hint_taken(rig: &mut Rig) -> bool {
    let hint = |rig: &mut Rig| {
        rig.offer_chain(
            HINTS,
            vec![Descriptor { address: SPARE_PAGE, len: 4096, flags: WRITE, next: 0 }],
        );
        rig.await_used(HINTS);
    };
    !pages_kept(rig, hint)[0]
}

#[test]
fn only_hints_of_the_current_run_free_memory() {
    on_each_transport(|| {
        let mut rig = Rig::live(Kind::Balloon.config());
        command_as_guest(&mut rig, 0);
        assert!(!is_hint_taken(&mut rig));
        let first = command_as_host(&rig, |hinting| hinting.start(false));
        assert!(!is_hint_taken(&mut rig));
        command_as_guest(&mut rig, first);
        rig.become_clone();
        assert!(is_hint_taken(&mut rig));
        let second = command_as_host(&rig, |hinting| hinting.start(false));
        assert!(!is_hint_taken(&mut rig));
        command_as_guest(&mut rig, second);
        assert!(is_hint_taken(&mut rig));
        assert_eq!([first, second, command_as_host(&rig, Hinting::end)], [2, 3, 1]);
        assert!(!is_hint_taken(&mut rig));
        assert_eq!(rig.instance.core.counters().hinted.bytes, 2 * 4096);
    });
}

#[test]
fn a_run_ends_by_itself_only_if_asked_to_and_only_upon_its_own_stop() {
    on_each_transport(|| {
        let mut rig = Rig::live(Kind::Balloon.config());
        for ends_by_itself in [false, true] {
            let run = command_as_host(&rig, |hinting| hinting.start(ends_by_itself));
            command_as_guest(&mut rig, 0);
            command_as_guest(&mut rig, run);
            assert_eq!(rig.get(HOST_COMMAND), run);
            rig.take_interrupts();
            command_as_guest(&mut rig, 0);
            let expected = if ends_by_itself { (1, 1) } else { (run, 0) };
            assert_eq!((rig.get(HOST_COMMAND), rig.take_interrupts()), expected);
        }
    });
}

#[test]
fn the_generation_differs_after_any_number_of_changes() {
    on_each_transport(|| {
        let (rig, mut config) = (Rig::live(Kind::Balloon.config()), BalloonConfig::default());
        for changes in [1, 256, 1] {
            let before = rig.get(VIRTIO_MMIO_CONFIG_GENERATION);
            for _ in 0..changes {
                config.target_mib += 2;
                rig.instance.core.update(&DeviceConfig::Balloon(config.clone()));
            }
            assert_ne!(rig.get(VIRTIO_MMIO_CONFIG_GENERATION), before);
        }
    });
}
