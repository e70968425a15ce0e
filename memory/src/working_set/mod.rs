//! Measures the working set of a clone, and prefetches it for later ones.

mod huge_pages;

use std::fs::File;
use std::io::IoSliceMut;

use calve_snapshot::memory::{HUGE_PAGE_PAGES, Image, Pages, WorkingSet, chunks, offset_of};
use calve_snapshot::{During, Result};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::Advice;

use crate::pagemap::PageState;
use crate::{PageMap, Ram};

/// How many pages are tried to tell whether the image is in the host's page cache.
const SAMPLES: usize = 8;
const MANY_RUNS: usize = 8;

impl Ram {
    /// The pages that have been used since it was mapped.
    pub fn working_set(&self) -> Result<WorkingSet> {
        let (page_map, spans) = self.layout();
        page_map.working_set(&spans).during(|| "read the page map")
    }

    /// What [`PageMap::working_set`] needs.
    pub fn layout(&self) -> (&PageMap, Vec<(Pages, usize)>) {
        let spans = self.spans(0..self.pages()).map(|(pages, address)| (pages, address.addr()));
        (&self.page_map, spans.collect())
    }

    /// Starts reading what is not cached, and copies the pages that will be written anyway: each
    /// would cost the guest two faults. Pages that are only read stay shared, unless they lie among
    /// many written ones. Nothing may have used this RAM yet, and after an error nothing may.
    pub fn prefetch(&self, working_set: &WorkingSet) -> Result<()> {
        let Some(image) = self.image() else { return Ok(()) };
        if !is_cached(working_set, image, self.pages()) {
            for run in &working_set.used {
                // The kernel cuts a long request short.
                for chunk in chunks(run.start..run.end.min(self.pages())) {
                    self.advise(chunk, Advice::WillNeed);
                }
            }
        }
        let written = split_at_huge_pages(&working_set.written, self.pages());
        // While it is being downloaded, only a fault may read the file.
        let huge = if self.download.is_complete() {
            huge_pages::copy_dense(self, image, &written).during(|| "read the memory file")?
        } else {
            Vec::new()
        };
        let number_of = |run: &Pages| run.start / HUGE_PAGE_PAGES;
        for runs in written.chunk_by(|one, next| number_of(one) == number_of(next)) {
            if huge.contains(&number_of(&runs[0])) || self.rewrite_if_cached_whole(runs) {
                continue;
            }
            for run in runs {
                self.advise(run.clone(), Advice::LinuxPopulateWrite);
            }
        }
        Ok(())
    }

    /// Makes many short runs in one huge page private by storing a byte of each page back, since a
    /// fault costs a third less than a system call does. Reading those bytes takes only one fault
    /// if the host has cached the 2 MiB whole. Otherwise this does nothing, and returns false.
    #[allow(unsafe_code)]
    fn rewrite_if_cached_whole(&self, runs: &[Pages]) -> bool {
        if runs.len() < MANY_RUNS || !self.download.is_complete() {
            return false;
        }
        let first = runs[0].start / HUGE_PAGE_PAGES * HUGE_PAGE_PAGES;
        let last = first + HUGE_PAGE_PAGES - 1;
        self.advise(first..first + 1, Advice::LinuxPopulateRead);
        if !self.states(last..last + 1).is_ok_and(|states| states == [PageState::Read]) {
            return false;
        }
        let pages = runs.iter().cloned().flatten();
        let addresses = pages.flat_map(|page| self.spans(page..page + 1)).map(|(_, it)| it);
        // SAFETY: Each byte lies in a live mapping that nothing else uses, and keeps its value.
        unsafe {
            let bytes: Vec<_> = addresses.map(|it| (it, it.read_volatile())).collect();
            for (address, byte) in bytes {
                address.write_volatile(byte);
            }
        }
        true
    }
}

/// The first pages of `runs` that exist and may be copied, in runs that each lie in one huge page.
fn split_at_huge_pages(runs: &[Pages], ram_pages: u64) -> Vec<Pages> {
    let (mut parts, mut budget) = (Vec::new(), WorkingSet::MAX_COPIED_PAGES as u64);
    for run in runs {
        let (mut start, end) = (run.start, run.end.min(ram_pages));
        while start < end && budget > 0 {
            let next = end.min((start + 1).next_multiple_of(HUGE_PAGE_PAGES)).min(start + budget);
            parts.push(start..next);
            budget -= next - start;
            start = next;
        }
    }
    parts
}

/// Tries the last page of a few of the used ranges, without waiting for the disk.
fn is_cached(working_set: &WorkingSet, image: &Image, pages: u64) -> bool {
    let step = working_set.used.len().div_ceil(SAMPLES).max(1);
    let samples = working_set.used.iter().step_by(step);
    for run in samples.filter(|run| (1..=pages).contains(&run.end)) {
        for (page, file) in image.pieces(run.end - 1..run.end) {
            if !is_page_cached(&image.files()[file], offset_of(page.start)) {
                return false;
            }
        }
    }
    true
}

fn is_page_cached(file: &File, offset: u64) -> bool {
    match preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) {
        Err(Errno::AGAIN) => false,
        // overlayfs, NFS and FUSE cannot tell. Nor can tmpfs, which has nothing to read ahead.
        Err(Errno::OPNOTSUPP) => {
            rustix::fs::fstatfs(file).is_ok_and(|stat| stat.f_type == libc::TMPFS_MAGIC)
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_system_that_cannot_tell_what_is_cached_is_read_ahead_unless_it_is_in_ram() {
        assert!(!is_page_cached(&File::open("/proc/self/cmdline").unwrap(), 0));
        let memfd = rustix::fs::memfd_create("page", rustix::fs::MemfdFlags::CLOEXEC);
        let mut in_ram = File::from(memfd.unwrap());
        in_ram.write_all(b"x").unwrap();
        assert!(is_page_cached(&in_ram, 0));
    }
}
