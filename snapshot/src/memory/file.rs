//! Writes an image file, in which pages of zeros are holes.
//!
//! The exception is an aligned 2 MiB of a full image that is dense with data. That is stored whole,
//! so that the host can cache it in a huge page and read it from a disk in one piece.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};

use super::huge_cache::{collapse, is_on_tmpfs};
use super::{
    HUGE_PAGE_PAGES, Image, PAGE_SIZE, PageSet, Pages, chunk_buffer, chunks, is_zero, len_of,
    offset_of, runs_of,
};
use crate::error::{During, Result};

/// The pages with data that make 2 MiB dense. A Linux guest's image grows by about a tenth.
const DENSE_PAGES: usize = HUGE_PAGE_PAGES as usize / 4;

/// Writes an image of `pages` pages, with all its diffs applied, to an empty file.
pub fn flatten(image: &Image, pages: u64, file: &File) -> Result<()> {
    image.check(pages)?;
    let mut output = ImageFile::create(file, pages, true)?.storing_dense_chunks_whole();
    let mut buffer = chunk_buffer();
    for chunk in chunks(0..pages) {
        output.copy(image, chunk, |_| true, &mut buffer).during(|| ImageFile::WRITING)?;
    }
    Ok(())
}

/// An image file that is being written. A page may be written several times.
#[derive(Debug)]
pub struct ImageFile<'a> {
    file: &'a File,
    will_be_synced: bool,
    /// The pages that have been given data, and so need a hole punched if they become zeros.
    stored: PageSet,
    stores_dense_chunks_whole: bool,
    /// The pages of those chunks, in which no hole is punched.
    whole: PageSet,
    /// Whether to ask for a huge page under each of those chunks. The first refusal ends that.
    collapses: bool,
}

impl<'a> ImageFile<'a> {
    /// The operation that errors name.
    pub const WRITING: &'static str = "write the memory file";

    /// Gives an empty file the size of `pages` pages. If it will be synced, writeback starts early.
    pub fn create(file: &'a File, pages: u64, will_be_synced: bool) -> Result<Self> {
        file.set_len(offset_of(pages)).during(|| Self::WRITING)?;
        Ok(Self {
            file,
            will_be_synced,
            stored: PageSet::default(),
            stores_dense_chunks_whole: false,
            whole: PageSet::default(),
            collapses: false,
        })
    }

    /// For a full image, in which a page that is not selected is zeros.
    #[must_use]
    pub fn storing_dense_chunks_whole(self) -> Self {
        Self { stores_dense_chunks_whole: true, collapses: is_on_tmpfs(self.file), ..self }
    }

    /// Copies the wanted pages of one chunk from `image`, through `buffer`.
    pub fn copy(
        &mut self,
        image: &Image,
        chunk: Pages,
        is_wanted: impl Fn(u64) -> bool,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        let mut selected = image.read(chunk.clone(), buffer)?;
        for (page, is_selected) in chunk.clone().zip(&mut selected) {
            *is_selected &= is_wanted(page);
        }
        self.write_selected(chunk.start, buffer, &selected)
    }

    /// Writes those pages of `bytes`, which begin at page `first`, whose flag is set. It may clear
    /// the others in `bytes`.
    pub fn write_selected(
        &mut self,
        first: u64,
        bytes: &mut [u8],
        selected: &[bool],
    ) -> io::Result<()> {
        if self.stores_dense_chunks_whole && is_dense(first, bytes, selected) {
            self.write_whole(first, bytes, selected)?;
        } else {
            for run in runs_of(first, selected) {
                self.write(run.start, part_of(bytes, first, &run))?;
            }
        }
        if self.will_be_synced && selected.contains(&true) {
            start_writeback(self.file, offset_of(first), selected.len() * PAGE_SIZE);
        }
        Ok(())
    }

    fn write_whole(&mut self, first: u64, bytes: &mut [u8], selected: &[bool]) -> io::Result<()> {
        let pages = first..first + HUGE_PAGE_PAGES;
        let bytes = &mut bytes[..len_of(&pages)];
        for (page, &is_selected) in bytes.chunks_mut(PAGE_SIZE).zip(selected) {
            if !is_selected {
                page.fill(0);
            }
        }
        if self.collapses {
            // With only one page there, the kernel has next to nothing to copy.
            self.file.write_all_at(&bytes[..PAGE_SIZE], offset_of(first))?;
            self.collapses = collapse(self.file, offset_of(first)).is_ok();
        }
        self.whole.insert(pages);
        self.file.write_all_at(bytes, offset_of(first))
    }

    /// Writes `bytes` from page `first` on.
    pub fn write(&mut self, first: u64, bytes: &[u8]) -> io::Result<()> {
        let has_data: Vec<_> = (first..)
            .zip(bytes.chunks(PAGE_SIZE))
            .map(|(page, bytes)| self.whole.contains(page) || !is_zero(bytes))
            .collect();
        for run in runs_of(first, &has_data) {
            self.file.write_all_at(part_of(bytes, first, &run), offset_of(run.start))?;
            self.stored.insert(run);
        }
        let was_cleared: Vec<_> = (first..)
            .zip(has_data)
            .map(|(page, has_data)| !has_data && self.stored.contains(page))
            .collect();
        for run in runs_of(first, &was_cleared) {
            let (offset, len) = (offset_of(run.start), len_of(&run));
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            if fallocate(self.file, punch, offset, len as u64).is_err() {
                self.file.write_all_at(&vec![0; len], offset)?;
            }
        }
        Ok(())
    }
}

fn is_dense(first: u64, bytes: &[u8], selected: &[bool]) -> bool {
    let pages = bytes.chunks(PAGE_SIZE).zip(selected);
    let mut with_data = pages.filter(|&(page, &is_selected)| is_selected && !is_zero(page));
    first.is_multiple_of(HUGE_PAGE_PAGES)
        && selected.len() as u64 == HUGE_PAGE_PAGES
        && with_data.nth(DENSE_PAGES - 1).is_some()
}

/// The bytes of `run`, in a buffer that begins at page `first`.
fn part_of<'a>(bytes: &'a [u8], first: u64, run: &Pages) -> &'a [u8] {
    &bytes[len_of(&(first..run.start))..][..len_of(run)]
}

/// Lets the disk work while the next chunk is copied. The final fsync reports any failure.
#[allow(unsafe_code)]
fn start_writeback(file: &File, offset: u64, len: usize) {
    let flags = libc::SYNC_FILE_RANGE_WRITE;
    // SAFETY: The call takes no pointer.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset as i64, len as i64, flags) };
}
