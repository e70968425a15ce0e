//! Copies the densely written parts of a working set into private huge pages.
//!
//! One such copy and one fault replace hundreds of each. In return, the clone's private memory also
//! holds the pages in between.

#![allow(unsafe_code)]

use std::cmp::Reverse;
use std::io;
use std::os::unix::fs::FileExt;

use calve_snapshot::memory::{HUGE_PAGE_PAGES, Image, Pages, len_of, offset_of};
use rustix::mm::{self, Advice};

use crate::Ram;
use crate::pagemap::PageState;
use crate::ram::{HUGE_PAGE_SIZE, OVERLAY, READ_WRITE};

/// With fewer written pages than this, copying them one by one takes about as long.
const MIN_WRITTEN: u64 = HUGE_PAGE_PAGES / 4;

/// Returns the numbers of the huge pages that it has copied. Each of `written` lies in one, and
/// nothing has used the RAM yet. After an error, the RAM must not be used at all.
pub(super) fn copy_dense(ram: &Ram, image: &Image, written: &[Pages]) -> io::Result<Vec<u64>> {
    let mut copied = Vec::new();
    for number in choose(written) {
        let pages = number * HUGE_PAGE_PAGES..(number + 1) * HUGE_PAGE_PAGES;
        let is_aligned = |(span, address): &(Pages, *mut u8)| {
            *span == pages && address.addr().is_multiple_of(HUGE_PAGE_SIZE)
        };
        let Some((_, address)) = ram.spans(pages.clone()).find(is_aligned) else { continue };
        if !map_huge_page(ram, pages.clone(), address)? {
            for (piece, file) in image.pieces(pages) {
                // SAFETY: Nothing has seen what this replaces.
                unsafe { ram.overlay(piece, file) }?;
            }
            break;
        }
        // SAFETY: These bytes were just mapped, and nothing else uses them.
        let bytes = unsafe { std::slice::from_raw_parts_mut(address, HUGE_PAGE_SIZE) };
        for (piece, file) in image.pieces(pages.clone()) {
            let target = &mut bytes[len_of(&(pages.start..piece.start))..][..len_of(&piece)];
            image.files()[file].read_exact_at(target, offset_of(piece.start))?;
        }
        ram.note_copied(pages);
        copied.push(number);
    }
    Ok(copied)
}

/// The densest first, for as long as private memory grows by no more than half.
fn choose(written: &[Pages]) -> Vec<u64> {
    let number_of = |run: &Pages| run.start / HUGE_PAGE_PAGES;
    let count_of = |runs: &[Pages]| runs.iter().map(|run| run.end - run.start).sum::<u64>();
    let mut candidates: Vec<_> = written
        .chunk_by(|one, next| number_of(one) == number_of(next))
        .map(|runs| (number_of(&runs[0]), count_of(runs)))
        .filter(|&(_, count)| count >= MIN_WRITTEN)
        .collect();
    candidates.sort_by_key(|&(_, count)| Reverse(count));

    let (mut chosen, mut spare) = (Vec::new(), count_of(written) / 2);
    for (number, count) in candidates {
        let Some(left) = spare.checked_sub(HUGE_PAGE_PAGES.saturating_sub(count)) else { break };
        spare = left;
        chosen.push(number);
    }
    chosen
}

/// Maps zeros over `pages`, and returns whether the host had a huge page for them.
fn map_huge_page(ram: &Ram, pages: Pages, address: *mut u8) -> io::Result<bool> {
    // SAFETY: This replaces part of a mapping that `ram` owns and nothing uses yet.
    unsafe { mm::mmap_anonymous(address.cast(), HUGE_PAGE_SIZE, READ_WRITE, OVERLAY) }?;
    ram.advise(pages.clone(), Advice::LinuxHugepage);
    ram.advise(pages.start..pages.start + 1, Advice::LinuxPopulateWrite);
    Ok(ram.states(pages.end - 1..pages.end)? == [PageState::Dirty])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_densest_are_chosen_until_private_memory_would_grow_by_more_than_half() {
        let chosen = |counts: &[u64]| {
            let starts = (0..).step_by(HUGE_PAGE_PAGES as usize);
            choose(
                &starts.zip(counts).map(|(start, count)| start..start + count).collect::<Vec<_>>(),
            )
        };
        assert_eq!(chosen(&[127, 512, 300, 500, 512]), [1, 4, 3, 2]);
        assert_eq!(chosen(&[200, 400, 200]), [1]);
        assert!(chosen(&[300]).is_empty());
    }
}
