//! RAM that is saved to images and mapped from them, compared with a model.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use calve_snapshot::HugePages;
use calve_snapshot::memory::{Image, WorkingSet, flatten, offset_of};
use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{Bytes, GuestAddress};

use super::*;

const MIB: u64 = 1 << 20;
const REGIONS: [Range<u64>; 2] = [0..9 * MIB, 64 * MIB..67 * MIB];
const PAGES: u64 = 12 * 256;

fn map(image: Option<Image>) -> Ram {
    map_over(image.map_or(Backing::Zeros, Backing::Image))
}

fn map_over(backing: Backing) -> Ram {
    Ram::map(&REGIONS, backing, HugePages::None, Arc::new(PageMap::open())).unwrap()
}

fn last_byte_of(page: u64) -> GuestAddress {
    let offset = offset_of(page + 1) - 1;
    GuestAddress(if offset < REGIONS[0].end { offset } else { offset + 55 * MIB })
}

/// Reads and writes the last byte of random pages, which is all that `model` holds.
fn scribble(ram: &Ram, model: &mut [u8], random: &mut fastrand::Rng, count: usize) -> PageSet {
    let mut written = PageSet::default();
    for _ in 0..count {
        let page = random.u64(..PAGES);
        assert_eq!(ram.memory().read_obj::<u8>(last_byte_of(page)).unwrap(), model[page as usize]);
        if random.bool() {
            model[page as usize] = random.u8(..3);
            ram.memory().write_obj(model[page as usize], last_byte_of(page)).unwrap();
            written.insert(pages_at(ram.memory(), last_byte_of(page), 1));
        }
    }
    written
}

fn assert_holds(file: &File, model: &[u8]) {
    let (mut expected, mut stored) =
        (vec![0; offset_of(PAGES) as usize], vec![1; offset_of(PAGES) as usize]);
    expected.chunks_mut(PAGE_SIZE).zip(model).for_each(|(page, &byte)| page[PAGE_SIZE - 1] = byte);
    file.read_exact_at(&mut stored, 0).unwrap();
    assert!(stored == expected);
}

#[test]
fn only_a_dense_chunk_of_a_full_image_stores_its_zeros() {
    let ram = map(None);
    for page in (0..127).chain(512..512 + 128) {
        ram.memory().write_obj(1_u8, last_byte_of(page)).unwrap();
    }
    let stored_pages = |parent: Option<&Image>| {
        let file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
        ImageWriter::new(&ram, &file, parent, false).unwrap().write_all(false).unwrap();
        file.metadata().unwrap().blocks() / 8
    };
    assert_eq!(stored_pages(None), 127 + 512);
    let empty = tempfile::tempfile().unwrap();
    empty.set_len(offset_of(PAGES)).unwrap();
    assert_eq!(stored_pages(Some(&Image::flat(empty))), 127 + 128);
}

#[test]
fn ram_starts_on_a_huge_page_boundary_whatever_backs_it() {
    let file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(&vec![1; offset_of(PAGES) as usize], 0).unwrap();
    // Another test's thread may take the gap, so one of a few tries has to succeed.
    for image in [None, Some(Image::flat(file))] {
        let is_aligned = |_| map(image.clone()).layout().1[0].1.is_multiple_of(2 << 20);
        assert!((0..4).any(is_aligned));
    }
}

#[test]
fn full_images_and_diffs_written_with_pre_copy_match_a_model() {
    let mut random = fastrand::Rng::with_seed(2);
    let (mut model, mut image) = (vec![0; PAGES as usize], None::<Image>);
    // A disk that discards can take seconds to drop a file with so many holes.
    let new_file = || File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
    for generation in 0..12 {
        let kind = if generation % 3 == 0 { Backing::OwnImage } else { Backing::Image };
        let (ram, file) = (map_over(image.clone().map_or(Backing::Zeros, kind)), new_file());
        let parent = image.filter(|_| generation % 4 != 0);
        scribble(&ram, &mut model, &mut random, 2500);
        let mut writer = ImageWriter::new(&ram, &file, parent.as_ref(), false).unwrap();
        writer.write_all(parent.is_some() && generation % 2 == 0).unwrap();
        writer.rewrite(&scribble(&ram, &mut model, &mut random, 300)).unwrap();
        let mut remainder = Remainder::with_capacity(100);
        assert!(remainder.take(&ram, &scribble(&ram, &mut model, &mut random, 100)));
        // What follows the pause must not get in.
        scribble(&ram, &mut model.clone(), &mut random, 100);
        let runs = writer.finish(remainder, &PageSet::default()).unwrap();
        assert!(runs.len() <= 512);

        let new = match parent {
            Some(parent) => parent.with_diff(file, &runs),
            None => {
                assert_holds(&file, &model);
                Image::flat(file)
            }
        };
        let flat = new_file();
        flatten(&new, PAGES, &flat).unwrap();
        assert_holds(&flat, &model);
        image = Some(new);
    }
}

/// An image in which the last byte of each of `pages` is `value`, over any `parent`.
fn image_with(parent: Option<&Image>, pages: impl Iterator<Item = u64>, value: u8) -> Image {
    let (ram, file) = (map(parent.cloned()), tempfile::tempfile().unwrap());
    pages.for_each(|page| ram.memory().write_obj(value, last_byte_of(page)).unwrap());
    let mut writer = ImageWriter::new(&ram, &file, parent, false).unwrap();
    writer.write_all(false).unwrap();
    let runs = writer.finish(Remainder::default(), &PageSet::default()).unwrap();
    match parent {
        Some(parent) => parent.clone().with_diff(file, &runs),
        None => Image::flat(file),
    }
}

#[test]
fn freed_pages_are_not_stored_unless_they_have_been_written_since() {
    let base = image_with(None, 0..10, 1);
    let checkpoint = image_with(Some(&base), 0..10, 2);
    // Freeing a page of a clone of `base` leaves it just as if it had never been written.
    let (ram, file) = (map(Some(base)), tempfile::tempfile().unwrap());
    ram.memory().write_obj(3_u8, last_byte_of(4)).unwrap();
    let mut writer = ImageWriter::new(&ram, &file, Some(&checkpoint), false).unwrap();
    writer.leave_out(std::iter::once(0..9).collect());
    writer.write_all(false).unwrap();
    assert_eq!(writer.finish(Remainder::default(), &PageSet::default()).unwrap(), [4..5, 9..10]);
}

#[test]
fn only_the_short_runs_of_an_image_that_is_not_shared_are_copied() {
    let diff = image_with(Some(&image_with(None, 0..20, 1)), (2..6).chain(10..15), 2);
    assert_eq!(map(Some(diff.clone())).dirty_pages().unwrap().count(), 0);
    let ram = map_over(Backing::OwnImage(diff));
    assert!(ram.dirty_pages().unwrap().runs().into_iter().flatten().eq(2..6));
    let byte = |page| ram.memory().read_obj::<u8>(last_byte_of(page)).unwrap();
    assert_eq!([1, 2, 5, 6, 10, 14, 15].map(byte), [1, 2, 2, 1, 2, 2, 1]);
}

#[test]
fn untouched_ram_stays_untouched() {
    let (ram, file) = (map(None), tempfile::tempfile().unwrap());
    ImageWriter::new(&ram, &file, None, false).unwrap().write_all(false).unwrap();
    assert_eq!(ram.dirty_pages().unwrap().count(), 0);
}

#[test]
fn an_image_truncated_after_mapping_is_not_saved_as_zeros() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(offset_of(PAGES)).unwrap();
    let ram = map(Some(Image::flat(file.try_clone().unwrap())));
    file.set_len(MIB).unwrap();
    let error = ImageWriter::new(&ram, &tempfile::tempfile().unwrap(), None, false)
        .unwrap_err()
        .to_string();
    assert!(error.contains("1048576 bytes") && error.contains("12582912 bytes"), "{error}");
}

#[test]
fn a_working_set_makes_private_only_what_was_written() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(offset_of(PAGES)).unwrap();
    let image = Image::flat(file);
    let trial = map(Some(image.clone()));
    let written = scribble(&trial, &mut [0; PAGES as usize], &mut fastrand::Rng::with_seed(3), 500);
    let clone = map(Some(image));
    clone.prefetch(&trial.working_set().unwrap()).unwrap();
    assert_eq!(clone.dirty_pages().unwrap().runs(), written.runs());
}

#[test]
fn a_dense_working_set_changes_no_byte_of_a_chain() {
    let mut random = fastrand::Rng::with_seed(4);
    let new_file = || File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
    let (mut model, mut image) = (vec![0; PAGES as usize], None::<Image>);
    for count in [600, 200] {
        let (ram, file) = (map(image.clone()), new_file());
        scribble(&ram, &mut model, &mut random, count);
        let mut writer = ImageWriter::new(&ram, &file, image.as_ref(), false).unwrap();
        writer.write_all(false).unwrap();
        let runs = writer.finish(Remainder::default(), &PageSet::default()).unwrap();
        image = Some(match image {
            Some(parent) => parent.with_diff(file, &runs),
            None => Image::flat(file),
        });
    }
    let written: PageSet = (0..PAGES).step_by(4).map(|page| page..page + 3).collect();
    let clone = map(image);
    clone.prefetch(&WorkingSet::new(&written, &written)).unwrap();
    assert!((written.count()..=PAGES).contains(&clone.dirty_pages().unwrap().count()));
    for (page, byte) in (0..).zip(model) {
        assert_eq!(clone.memory().read_obj::<u8>(last_byte_of(page)).unwrap(), byte, "{page}");
    }
}
