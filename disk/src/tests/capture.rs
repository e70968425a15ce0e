//! Captures in passes, of a disk that goes on changing.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use fastrand::Rng;
use rustix::io::Errno;

use super::fixture::{Directory, Model, noise, write};
use crate::layout::{CLUSTER, SECTOR, SUBCLUSTER};
use crate::sys::{Call, hook};
use crate::{Capture, Disk, Top};

fn setup(rng: &mut Rng) -> (Directory, Model, Arc<Disk>) {
    let (directory, model) = Directory::with_base(rng);
    let disk = directory.new_disk(&["base"], "top");
    (directory, model, disk)
}

fn begin(directory: &Directory, disk: &Arc<Disk>) -> Capture {
    disk.begin_capture(directory.create("captured"), "base").unwrap()
}

fn assert_captured(directory: &Directory, model: &Model) {
    model.assert_matches(&directory.open(&["base", "captured"], Top::None).unwrap());
    directory.assert_qemu_agrees("captured", model);
}

/// Yields before each system call, so that threads interleave even on one core.
fn interleaved<T>(run: impl FnOnce() -> T) -> T {
    let interleave = |_| {
        thread::yield_now();
        Ok(())
    };
    hook::with(interleave, run)
}

#[test]
fn changes_that_race_with_passes_are_captured() {
    for seed in 0..6 {
        let rng = &mut Rng::with_seed(seed);
        let (directory, mut model, disk) = setup(rng);
        model.exercise(rng, &disk, 5);
        disk.capture(&directory.create("earlier"), "base").unwrap();
        let disk = directory.new_disk(&["base", "earlier"], "next");

        let change = |mut part: Model, mut rng: Rng| {
            for step in 0..30 {
                let align = rng.choice([1, SECTOR, SUBCLUSTER]).unwrap();
                part.change(&mut rng, &disk, align).unwrap();
                if step == 15 {
                    disk.flush().unwrap();
                }
            }
            part.bytes
        };
        // Each writer has bytes of its own, but shares a subcluster with the next.
        let share = 3 * CLUSTER + SECTOR;
        let capture = thread::scope(|scope| {
            let parts = model.bytes.chunks(share as usize).zip(0..).map(|(bytes, number)| {
                let part = Model { origin: model.origin + number * share, bytes: bytes.to_vec() };
                let rng = rng.fork();
                scope.spawn(move || interleaved(|| change(part, rng)))
            });
            let writers: Vec<_> = parts.collect();
            let mut capture = begin(&directory, &disk);
            while !writers.iter().all(|writer| writer.is_finished()) {
                interleaved(|| capture.copy_changes()).unwrap();
                thread::yield_now();
            }
            model.bytes = writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect();
            capture
        });
        thread::spawn(|| capture.finish()).join().unwrap().unwrap();
        assert_captured(&directory, &model);
    }
}

#[test]
fn a_write_that_spans_the_first_pass_is_captured() {
    let (directory, mut model, disk) = setup(&mut Rng::with_seed(1));
    write(&disk, model.origin, b"a").unwrap();
    let capture = Rc::new(Cell::new(None));
    let (slot, shared, mut dest) =
        (capture.clone(), disk.clone(), Some(directory.create("captured")));
    let overtake = move |_| {
        if let Some(dest) = dest.take() {
            let mut capture = shared.begin_capture(dest, "base").unwrap();
            thread::scope(|scope| scope.spawn(|| capture.copy_changes()).join()).unwrap().unwrap();
            slot.set(Some(capture));
        }
        Ok(())
    };
    hook::with(overtake, || write(&disk, model.origin, b"b")).unwrap();
    model.bytes[0] = b'b';
    capture.take().unwrap().finish().unwrap();
    assert_captured(&directory, &model);
}

#[test]
fn a_pass_copies_only_what_changed() {
    let rng = &mut Rng::with_seed(2);
    let (directory, mut model, disk) = setup(rng);
    model.bytes = noise(rng, model.bytes.len() as u64);
    write(&disk, model.origin, &model.bytes).unwrap();
    let mut capture = begin(&directory, &disk);
    assert_eq!(capture.copy_changes().unwrap(), model.bytes.len() as u64);
    assert_eq!(capture.copy_changes().unwrap(), 0);

    for offset in [1, SUBCLUSTER, 2, 5 * CLUSTER] {
        write(&disk, model.origin + offset, b"x").unwrap();
        model.bytes[offset as usize] = b'x';
    }
    disk.discard(model.origin + CLUSTER, CLUSTER).unwrap();
    model.bytes[CLUSTER as usize..][..CLUSTER as usize].fill(0);
    assert_eq!(capture.copy_changes().unwrap(), 3 * SUBCLUSTER);

    let calls = Rc::new(Cell::new(0));
    let counter = calls.clone();
    let count = move |_| {
        counter.set(counter.get() + 1);
        Ok(())
    };
    hook::with(count, || capture.finish()).unwrap();
    assert_eq!(calls.get(), 2, "only the refcount table and the header are left to write");
    assert_captured(&directory, &model);
}

#[test]
fn only_the_first_pass_asks_the_file_system_to_share_blocks() {
    let rng = &mut Rng::with_seed(8);
    let (directory, mut model, disk) = setup(rng);
    let mut capture = begin(&directory, &disk);
    for is_first in [true, false] {
        model.exercise(rng, &disk, 30);
        let has_asked = Rc::new(Cell::new(false));
        let flag = has_asked.clone();
        let note = move |call| {
            flag.set(flag.get() || call == Call::CopyRange);
            Ok(())
        };
        assert!(hook::with(note, || capture.copy_changes()).unwrap() > 0);
        assert_eq!(has_asked.get(), is_first);
    }
    capture.finish().unwrap();
    assert_captured(&directory, &model);
}

#[test]
fn a_failed_pass_loses_nothing() {
    let rng = &mut Rng::with_seed(3);
    let (directory, mut model, disk) = setup(rng);
    let mut capture = begin(&directory, &disk);
    for calls in [&[Call::CopyRange, Call::Write][..], &[Call::Write]] {
        model.exercise(rng, &disk, 10);
        hook::failing(calls, Errno::NOSPC, || capture.copy_changes()).unwrap_err();
    }
    capture.finish().unwrap();
    assert_captured(&directory, &model);
}

#[test]
fn a_disk_has_one_capture_at_a_time() {
    let rng = &mut Rng::with_seed(4);
    let (directory, mut model, disk) = setup(rng);
    model.exercise(rng, &disk, 10);
    let mut first = begin(&directory, &disk);
    first.copy_changes().unwrap();
    disk.begin_capture(directory.create("second"), "base").unwrap_err();
    drop(first);
    directory.open(&["base", "captured"], Top::None).unwrap_err();

    begin(&directory, &disk).finish().unwrap();
    assert_captured(&directory, &model);
}

#[test]
fn an_increment_shows_the_disk_over_any_earlier_layer() {
    for seed in 0..4 {
        let rng = &mut Rng::with_seed(seed);
        let (directory, mut model, mut disk) = setup(rng);
        let mut chain = vec!["base".to_owned()];
        for step in 0..12 {
            model.exercise(rng, &disk, 3);
            if rng.u8(..4) == 0 {
                chain.truncate(rng.usize(1..=chain.len()));
            }
            let (name, below) = (format!("increment{step}"), &chain[chain.len() - 1]);
            let parent = directory.read_only(below);
            disk.begin_increment(directory.create(&name), &parent, below)
                .unwrap()
                .finish()
                .unwrap();
            // One that could not be published is forgotten.
            if rng.u8(..4) == 0 {
                continue;
            }
            chain.push(name);
            let names: Vec<_> = chain.iter().map(String::as_str).collect();
            model.assert_matches(&directory.open(&names, Top::None).unwrap());
            if rng.u8(..4) == 0 {
                disk = directory.new_disk(&names, &format!("top{step}"));
            }
        }
    }
}

#[test]
fn an_increment_over_the_last_one_copies_only_what_has_changed_since() {
    let rng = &mut Rng::with_seed(0);
    let (directory, _, disk) = setup(rng);
    for (below, name, len) in [("base", "first", 4 * CLUSTER), ("first", "second", 3)] {
        write(&disk, 0, &noise(rng, len)).unwrap();
        let parent = directory.read_only(below);
        let mut capture = disk.begin_increment(directory.create(name), &parent, below).unwrap();
        assert_eq!(capture.copy_changes().unwrap(), len.next_multiple_of(SUBCLUSTER));
        capture.finish().unwrap();
    }
}
