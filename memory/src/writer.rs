//! Copies RAM to a memory image in several passes, so that the guest can run during all but the
//! last.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use calve_snapshot::memory::{
    Image, ImageFile, MAX_RUNS, MappedBuffer, PAGE_SIZE, PageSet, Pages, chunk_buffer, chunks,
    is_zero, len_of, offset_of, runs_of,
};
use calve_snapshot::{During, Result};

use crate::pagemap::PageState;
use crate::{Backing, Ram};

const WRITING: &str = ImageFile::WRITING;

/// Writes a full image or, given a parent, only the pages that differ from it.
#[derive(Debug)]
pub struct ImageWriter<'a> {
    ram: &'a Ram,
    parent: Option<&'a Image>,
    output: ImageFile<'a>,
    /// The pages that the file holds. In a diff, the others are the parent's.
    listed: PageSet,
    freed: PageSet,
    buffer: MappedBuffer,
}

impl<'a> ImageWriter<'a> {
    /// Starts on an empty file. If that will be synced, its writeback starts early.
    pub fn new(
        ram: &'a Ram,
        file: &'a File,
        parent: Option<&'a Image>,
        will_be_synced: bool,
    ) -> Result<Self> {
        ram.download.wait()?;
        ram.check_backing()?;
        if let Some(parent) = parent {
            parent.check(ram.pages())?;
        }
        let mut output = ImageFile::create(file, ram.pages(), will_be_synced)?;
        if parent.is_none() {
            output = output.storing_dense_chunks_whole();
        }
        let (listed, freed) = Default::default();
        Ok(Self { ram, parent, output, listed, freed, buffer: chunk_buffer() })
    }

    /// Names pages that the guest has given back. Those that it has not written since are not
    /// stored, so the image has its parent's bytes there, or zeros.
    pub fn leave_out(&mut self, freed: PageSet) {
        self.freed = freed;
    }

    /// The first pass. Clean pages are not touched: they are zero, or are read from the files that
    /// back them. They need not even be read if `is_parent_the_backing`, or where the parent has
    /// them from the same files.
    pub fn write_all(&mut self, is_parent_the_backing: bool) -> Result<()> {
        let mut parent_buffer = chunk_buffer();
        let [backing, parent] = [self.ram.image(), self.parent].map(|it| it.and_then(Sources::of));
        for chunk in chunks(0..self.ram.pages()) {
            let is_shared = |(backing, parent): (&Sources<'_>, &Sources<'_>)| {
                backing.at(chunk.clone()).eq(parent.at(chunk.clone()))
            };
            let skips_clean = is_parent_the_backing
                || backing.as_ref().zip(parent.as_ref()).is_some_and(is_shared);
            self.write_chunk(chunk, skips_clean, &mut parent_buffer).during(|| WRITING)?;
        }
        Ok(())
    }

    fn write_chunk(
        &mut self,
        chunk: Pages,
        skips_clean: bool,
        parent_buffer: &mut [u8],
    ) -> io::Result<()> {
        let count = len_of(&chunk) / PAGE_SIZE;
        let is_dirty: Vec<_> = if let Backing::External = self.ram.backing {
            vec![true; count]
        } else {
            self.ram.states(chunk.clone())?.iter().map(|&state| state == PageState::Dirty).collect()
        };
        if skips_clean && !is_dirty.contains(&true) {
            return Ok(());
        }

        let mut has_data = match self.ram.image() {
            Some(image) if !skips_clean && is_dirty.contains(&false) => {
                image.read(chunk.clone(), &mut self.buffer)?
            }
            _ => vec![false; count],
        };
        for run in runs_of(chunk.start, &is_dirty) {
            let first = (run.start - chunk.start) as usize;
            self.ram.copy(run.clone(), &mut self.buffer[first * PAGE_SIZE..]);
            has_data[first..(run.end - chunk.start) as usize].fill(true);
        }
        let parent_has_data = match self.parent {
            Some(parent) => parent.read(chunk.clone(), parent_buffer)?,
            None => vec![false; count],
        };

        let mut selected = vec![false; count];
        for (index, page) in chunk.clone().enumerate() {
            let differs = (is_dirty[index] || !skips_clean && !self.freed.contains(page))
                && content(&self.buffer, &has_data, index)
                    != content(parent_buffer, &parent_has_data, index);
            if differs {
                self.listed.insert(page..page + 1);
                selected[index] = has_data[index];
            }
        }
        self.output.write_selected(chunk.start, &mut self.buffer, &selected)
    }

    /// A later pass, over pages that were dirtied since the first began.
    pub fn rewrite(&mut self, pages: &PageSet) -> Result<()> {
        self.listed.merge(pages);
        for chunk in pages.runs().into_iter().flat_map(chunks) {
            self.ram.copy(chunk.clone(), &mut self.buffer);
            self.output.write(chunk.start, &self.buffer[..len_of(&chunk)]).during(|| WRITING)?;
        }
        Ok(())
    }

    /// Writes what was set aside during the pause, and then zeros over the `wiped` pages. Returns
    /// the runs of pages that a diff holds.
    pub fn finish(mut self, remainder: Remainder, wiped: &PageSet) -> Result<Vec<Pages>> {
        self.listed.merge(&remainder.pages);
        let mut offset = 0;
        for run in remainder.pages.runs() {
            let bytes = &remainder.bytes[offset..][..len_of(&run)];
            self.output.write(run.start, bytes).during(|| WRITING)?;
            offset += bytes.len();
        }
        self.listed.merge(wiped);
        for chunk in wiped.runs().into_iter().flat_map(chunks) {
            let zeros = &mut self.buffer[..len_of(&chunk)];
            zeros.fill(0);
            self.output.write(chunk.start, zeros).during(|| WRITING)?;
        }
        let runs = self.listed.cover(MAX_RUNS);
        if let Some(parent) = self.parent {
            // The gaps that were closed to get so few runs must hold what the parent does.
            let is_gap = |page| !self.listed.contains(page);
            for chunk in runs.iter().cloned().flat_map(chunks) {
                if chunk.clone().any(is_gap) {
                    self.output.copy(parent, chunk, is_gap, &mut self.buffer).during(|| WRITING)?;
                }
            }
            parent.check(self.ram.pages())?;
        }
        // A file that was truncated during the copy would have looked like a hole.
        self.ram.check_backing()?;
        Ok(runs)
    }
}

/// An image, and the device and inode of each of its files.
struct Sources<'a>(&'a Image, Vec<(u64, u64)>);

impl<'a> Sources<'a> {
    fn of(image: &'a Image) -> Option<Self> {
        let files = image.files().iter().map(|file| file.metadata().map(|it| (it.dev(), it.ino())));
        Some(Self(image, files.collect::<io::Result<_>>().ok()?))
    }

    /// Splits `pages` by the file that holds them.
    fn at(&self, pages: Pages) -> impl Iterator<Item = (Pages, (u64, u64))> {
        self.0.pieces(pages).into_iter().map(|(pages, file)| (pages, self.1[file]))
    }
}

/// The last dirty pages, which are copied during the pause and written after it.
#[derive(Debug, Default)]
pub struct Remainder {
    bytes: MappedBuffer,
    pages: PageSet,
}

impl Remainder {
    /// Allocates and populates its buffer, so that no page fault lengthens the pause.
    pub fn with_capacity(pages: u64) -> Self {
        Self {
            bytes: MappedBuffer::populated(offset_of(pages) as usize),
            pages: PageSet::default(),
        }
    }

    /// Copies `pages` if they fit, and returns whether they did.
    pub fn take(&mut self, ram: &Ram, pages: &PageSet) -> bool {
        if offset_of(pages.count()) > self.bytes.len() as u64 {
            return false;
        }
        let mut filled = 0;
        for run in pages.runs() {
            ram.copy(run.clone(), &mut self.bytes[filled..]);
            filled += len_of(&run);
        }
        self.pages = pages.clone();
        true
    }
}

/// Writes exactly `pages`, zeros too, to a file of RAM's size. This is Firecracker's kind of diff,
/// in which only the holes tell what is left out.
pub fn write_pages(ram: &Ram, pages: &PageSet, file: &File) -> Result<()> {
    ram.check_backing()?;
    file.set_len(offset_of(ram.pages())).during(|| WRITING)?;
    let mut buffer = chunk_buffer();
    for chunk in pages.runs().into_iter().flat_map(chunks) {
        ram.copy(chunk.clone(), &mut buffer);
        file.write_all_at(&buffer[..len_of(&chunk)], offset_of(chunk.start)).during(|| WRITING)?;
    }
    Ok(())
}

/// A page of a buffer in which only some pages were filled in, or `None` for zeros.
fn content<'a>(buffer: &'a [u8], has_data: &[bool], index: usize) -> Option<&'a [u8]> {
    let page = &buffer[index * PAGE_SIZE..][..PAGE_SIZE];
    (has_data[index] && !is_zero(page)).then_some(page)
}
