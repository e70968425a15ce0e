//! A machine's RAM, and what it was mapped from.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use calve_snapshot::memory::{
    Extent, HUGE_PAGE_PAGES, Image, PAGE_SIZE, PageSet, Pages, chunks, is_on_tmpfs, len_of,
    offset_of,
};
use calve_snapshot::{During, Error, HugePages, Result};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap, MmapRegion,
};

use crate::download::Download;
use crate::holes::{Holes, Part};
use crate::pagemap::{PageMap, PageState};

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
pub(crate) const HUGE_PAGE_SIZE: usize = HUGE_PAGE_PAGES as usize * PAGE_SIZE;
/// For a mapping that takes the place of a part of RAM.
pub(crate) const OVERLAY: MapFlags =
    MapFlags::PRIVATE.union(MapFlags::FIXED).union(MapFlags::NORESERVE);

/// A mapping costs about as much to make and to remove as it does to copy this many pages.
const SHORT_EXTENT_PAGES: u64 = 4;

/// What RAM holds until it is written.
#[derive(Clone, Debug)]
pub enum Backing {
    /// Zeros.
    Zeros,
    /// A snapshot, whose pages it shares.
    Image(Image),
    /// A snapshot that nothing else maps, so that its diffs' shortest runs can be copied instead.
    OwnImage(Image),
    /// Whatever another process supplies on first use.
    External,
}

impl Backing {
    /// The snapshot's image, if that is what it is.
    pub fn image(&self) -> Option<&Image> {
        if let Self::Image(image) | Self::OwnImage(image) = self { Some(image) } else { None }
    }
}

/// A machine's RAM. A clone of this value is the same memory.
#[derive(Clone, Debug)]
pub struct Ram {
    memory: GuestMemoryMmap,
    pub(crate) backing: Backing,
    holes: Arc<Holes>,
    /// The pages that were read in and not mapped. If one is freed, it loses the backing's bytes.
    copied: Arc<Mutex<PageSet>>,
    is_hugetlb: bool,
    pub(crate) page_map: Arc<PageMap>,
    pub(crate) download: Arc<Download>,
}

impl Ram {
    /// Maps private memory for the given ranges of guest addresses.
    pub fn map(
        regions: &[Range<u64>],
        backing: Backing,
        huge_pages: HugePages,
        page_map: Arc<PageMap>,
    ) -> Result<Self> {
        let size: u64 = regions.iter().map(|region| region.end - region.start).sum();
        let image = backing.image();
        let is_hugetlb = huge_pages == HugePages::Reserved;
        if let Some(image) = image {
            image.check(size / PAGE_SIZE as u64)?;
            if is_hugetlb {
                let problem = "2 MiB pages cannot map a memory file; restore with other pages, or \
                               with userfaultfd";
                return Err(Error::Invalid(problem.into()));
            }
        }
        let pool = if is_hugetlb { " from the pool that vm.nr_hugepages sets" } else { "" };
        let operation = || format!("map {} MiB of guest memory{pool}", size >> 20);
        let memory = map_regions(regions, image, is_hugetlb).during(operation)?;
        let holes = Arc::new(Holes::of(image));
        let (copied, download) = Default::default();
        let ram = Self { memory, backing, holes, copied, is_hugetlb, page_map, download };
        ram.fill_in_diffs().during(operation)?;
        // For a file on a disk, this has a fault read and cache whole huge pages. What the guest
        // writes there is still copied a page at a time.
        let is_on_disk = |image: &Image| !image.files().iter().any(|file| is_on_tmpfs(file));
        if huge_pages == HugePages::Transparent || ram.image().is_some_and(is_on_disk) {
            ram.advise(0..ram.pages(), Advice::LinuxHugepage);
        }
        Ok(ram)
    }

    fn fill_in_diffs(&self) -> io::Result<()> {
        let image = match &self.backing {
            Backing::Zeros | Backing::External => return Ok(()),
            Backing::Image(image) => return self.map_diffs_and_holes(image),
            Backing::OwnImage(image) => image,
        };
        let (long, short) = image.split_off_short(SHORT_EXTENT_PAGES);
        self.map_diffs_and_holes(&long)?;
        for Extent { pages, file } in short {
            for (pages, address) in self.spans(pages) {
                // SAFETY: The span lies in a live mapping, and nothing uses this RAM yet.
                let bytes = unsafe { std::slice::from_raw_parts_mut(address, len_of(&pages)) };
                if read_if_cached(&image.files()[file], bytes, offset_of(pages.start))? {
                    self.note_copied(pages);
                } else {
                    // SAFETY: Nothing has seen what this replaces.
                    unsafe { self.overlay(pages, file) }?;
                }
            }
        }
        Ok(())
    }

    pub(crate) fn note_copied(&self, pages: Pages) {
        self.copied.lock().unwrap_or_else(PoisonError::into_inner).insert(pages);
    }

    /// Those of the `freed` pages that may not have gone back to what the backing holds.
    pub fn changed_by_freeing(&self, freed: &PageSet) -> PageSet {
        self.copied.lock().unwrap_or_else(PoisonError::into_inner).intersection(freed)
    }

    /// Gives `pages` the bytes that its image has there. They stay mapped, and private.
    ///
    /// # Safety
    /// No vCPU, device or other thread may use this RAM meanwhile.
    pub unsafe fn revert(&self, pages: &PageSet) -> Result<()> {
        let revert = || {
            let image = self.image().ok_or(io::ErrorKind::InvalidInput)?;
            for (piece, file) in pages.runs().into_iter().flat_map(|run| image.pieces(run)) {
                for (pages, address) in self.spans(piece) {
                    // SAFETY: The span lies in a live mapping, and the caller vouches for the rest.
                    let bytes = unsafe { std::slice::from_raw_parts_mut(address, len_of(&pages)) };
                    image.files()[file].read_exact_at(bytes, offset_of(pages.start))?;
                }
            }
            io::Result::Ok(())
        };
        revert().during(|| "read the memory file")
    }

    /// Maps the pages of diffs, and any holes, over the flat file.
    fn map_diffs_and_holes(&self, image: &Image) -> io::Result<()> {
        for (pages, file) in image.pieces(0..self.pages()) {
            for part in self.holes.split(pages, file)? {
                if file != 0 || matches!(part, Part::Hole(_)) {
                    // SAFETY: Nothing uses this RAM yet.
                    unsafe { self.map_part(part, file) }?;
                }
            }
        }
        Ok(())
    }

    /// Maps `pages` again, from one of its image's files.
    ///
    /// # Safety
    /// Nothing may have read or written those pages.
    pub(crate) unsafe fn overlay(&self, pages: Pages, file: usize) -> io::Result<()> {
        let mut parts = self.holes.split(pages, file)?.into_iter();
        // SAFETY: The caller vouches for the pages, and each is mapped only once.
        parts.try_for_each(|part| unsafe { self.map_part(part, file) })
    }

    /// # Safety
    /// As for [`Self::overlay`].
    unsafe fn map_part(&self, part: Part, file: usize) -> io::Result<()> {
        let file = &self.image().ok_or(io::ErrorKind::InvalidInput)?.files()[file];
        let (Part::Data(pages) | Part::Hole(pages)) = &part;
        for (pages, address) in self.spans(pages.clone()) {
            let (address, len, offset) = (address.cast(), len_of(&pages), offset_of(pages.start));
            // SAFETY: This replaces, in one step, part of a mapping that `memory` owns.
            unsafe {
                match part {
                    Part::Data(_) => mm::mmap(address, len, READ_WRITE, OVERLAY, file, offset),
                    Part::Hole(_) => mm::mmap_anonymous(address, len, READ_WRITE, OVERLAY),
                }
            }?;
        }
        // One write to a hole must not cost the clone 2 MiB.
        if let Part::Hole(pages) = part
            && len_of(&pages) >= HUGE_PAGE_SIZE
        {
            self.advise(pages, Advice::LinuxNoHugepage);
        }
        Ok(())
    }

    /// The memory, addressed as the guest does.
    pub fn memory(&self) -> &GuestMemoryMmap {
        &self.memory
    }

    /// The snapshot whose pages it shares.
    pub fn image(&self) -> Option<&Image> {
        self.backing.image()
    }

    /// Its size in pages.
    pub fn pages(&self) -> u64 {
        self.memory.iter().map(|region| region.len() / PAGE_SIZE as u64).sum()
    }

    /// Fails if a file under it has been truncated since it was mapped.
    pub fn check_backing(&self) -> Result<()> {
        self.image().map_or(Ok(()), |image| image.check(self.pages()))
    }

    /// Splits `pages` by region, and gives each part's address in this process.
    pub fn spans(&self, pages: Pages) -> impl Iterator<Item = (Pages, *mut u8)> {
        let mut end = 0;
        self.memory.iter().filter_map(move |region| {
            let start = end;
            end += region.len() / PAGE_SIZE as u64;
            let part = pages.start.max(start)..pages.end.min(end);
            (!part.is_empty())
                .then(|| (part.clone(), region.as_ptr().wrapping_add(len_of(&(start..part.start)))))
        })
    }

    /// The guest addresses of `pages`, split by region.
    pub fn guest_addresses(&self, pages: Pages) -> impl Iterator<Item = Range<u64>> {
        let mut end = 0;
        self.memory.iter().filter_map(move |region| {
            let start = end;
            end += region.len() / PAGE_SIZE as u64;
            let address = |page: u64| region.start_addr().0 + offset_of(page - start);
            let part = pages.start.max(start)..pages.end.min(end);
            (!part.is_empty()).then(|| address(part.start)..address(part.end))
        })
    }

    /// The pages with these guest frame numbers. Frames that are not RAM are left out.
    pub fn pages_at_frames(&self, frames: &[Range<u64>]) -> PageSet {
        let mut set = PageSet::default();
        let mut first_page = 0;
        for region in self.memory.iter() {
            let first_frame = region.start_addr().0 / PAGE_SIZE as u64;
            let count = region.len() / PAGE_SIZE as u64;
            let page = |frame: u64| first_page + frame.saturating_sub(first_frame).min(count);
            for run in frames {
                set.insert(page(run.start)..page(run.end));
            }
            first_page += count;
        }
        set
    }

    /// The pages that may differ from its backing.
    pub fn dirty_pages(&self) -> Result<PageSet> {
        let mut set = PageSet::default();
        for chunk in self.spans(0..self.pages()).flat_map(|(span, _)| chunks(span)) {
            let states = self.states(chunk.clone()).during(|| "read the page map")?;
            for (page, state) in chunk.zip(states) {
                if state == PageState::Dirty {
                    set.insert(page..page + 1);
                }
            }
        }
        Ok(set)
    }

    pub(crate) fn states(&self, pages: Pages) -> io::Result<Vec<PageState>> {
        let mut states = Vec::new();
        for (pages, address) in self.spans(pages) {
            let (address, count) = (address as usize, len_of(&pages) / PAGE_SIZE);
            states.extend(if self.is_hugetlb {
                PageMap::hugetlb_states(address, count)?
            } else {
                self.page_map.states(address, count)?
            });
        }
        Ok(states)
    }

    /// Copies pages out. If the guest is running, they may be torn.
    pub(crate) fn copy(&self, pages: Pages, buffer: &mut [u8]) {
        for (part, address) in self.spans(pages.clone()) {
            let target = &mut buffer[len_of(&(pages.start..part.start))..][..len_of(&part)];
            // SAFETY: The span lies in a live mapping, and nothing is assumed about its bytes.
            unsafe { vm_memory::VolatileSlice::new(address, target.len()) }.copy_to(target);
        }
    }

    /// Gives the kernel advice that does not change what the pages hold, and that it may ignore.
    pub(crate) fn advise(&self, pages: Pages, advice: Advice) {
        for (pages, address) in self.spans(pages) {
            // SAFETY: The span lies in a live mapping, whose content stays as it is.
            let _ = unsafe { mm::madvise(address.cast(), len_of(&pages), advice) };
        }
    }
}

/// Fills `bytes`, unless that would wait for a disk, and returns whether it did.
fn read_if_cached(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<bool> {
    match preadv2(file, &mut [IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT) {
        Ok(count) => Ok(count == bytes.len()),
        // A tmpfs has no need of the flag.
        Err(Errno::OPNOTSUPP) => file.read_exact_at(bytes, offset).map(|()| true),
        Err(_) => Ok(false),
    }
}

/// Maps each region from the image's flat file or, without an image, as anonymous memory.
fn map_regions(
    regions: &[Range<u64>],
    image: Option<&Image>,
    is_hugetlb: bool,
) -> io::Result<GuestMemoryMmap> {
    // Huge pages are reserved at once, which turns a later SIGBUS into an error here.
    let reservation =
        if is_hugetlb { libc::MAP_HUGETLB | libc::MAP_HUGE_2MB } else { libc::MAP_NORESERVE };
    let source = if image.is_none() { libc::MAP_ANONYMOUS } else { 0 };
    let flags = libc::MAP_PRIVATE | reservation | source;
    let mut mapped = Vec::new();
    let mut offset = 0;
    for region in regions {
        let len = region.end - region.start;
        let mapping = map_aligned(len as usize, || {
            let file = image.map(|image| FileOffset::from_arc(image.files()[0].clone(), offset));
            MmapRegion::build(file, len as usize, libc::PROT_READ | libc::PROT_WRITE, flags)
                .map_err(io::Error::other)
        })?;
        let region = GuestRegionMmap::new(mapping, GuestAddress(region.start));
        mapped.push(region.ok_or(io::ErrorKind::InvalidInput)?);
        offset += len;
    }
    GuestMemoryMmap::from_regions(mapped).map_err(io::Error::other)
}

/// Tries to have `map` put its `len` bytes on a 2 MiB boundary, without which KVM can use no huge
/// page. Linux does that unasked only for some kinds of memory, and vm-memory takes no address. So
/// this leaves an aligned gap of just that size for the kernel to find.
fn map_aligned(len: usize, map: impl Fn() -> io::Result<MmapRegion>) -> io::Result<MmapRegion> {
    const MAX_TRIES: usize = 8;
    // Each miss stays mapped meanwhile, or the kernel would choose its gap again.
    let (mut mapping, mut misses) = (map()?, Vec::new());
    while !mapping.as_ptr().addr().is_multiple_of(HUGE_PAGE_SIZE) && misses.len() < MAX_TRIES {
        let Ok(next) = map_into_gap(len, &map) else { break };
        misses.push(std::mem::replace(&mut mapping, next));
    }
    Ok(mapping)
}

fn map_into_gap(len: usize, map: impl Fn() -> io::Result<MmapRegion>) -> io::Result<MmapRegion> {
    let (null, reserved_len) = (std::ptr::null_mut(), len + HUGE_PAGE_SIZE + PAGE_SIZE);
    // SAFETY: Each of the reservation's three parts is unmapped once, and nothing uses them.
    unsafe {
        let start = mm::mmap_anonymous(null, reserved_len, ProtFlags::empty(), MapFlags::PRIVATE)?;
        let before = HUGE_PAGE_SIZE - start.addr() % HUGE_PAGE_SIZE;
        mm::munmap(start.byte_add(before), len)?;
        let mapping = map();
        mm::munmap(start, before)?;
        mm::munmap(start.byte_add(before + len), reserved_len - before - len)?;
        mapping
    }
}

/// The pages under `len` bytes at a guest address, if those lie in one region.
pub fn pages_at(memory: &GuestMemoryMmap, address: GuestAddress, len: usize) -> Pages {
    let earlier: u64 = memory
        .iter()
        .filter(|region| region.last_addr() < address)
        .map(|region| region.len())
        .sum();
    let Some(region) = memory.find_region(address) else { return 0..0 };
    let within = address.0 - region.start_addr().0;
    let end = within.saturating_add(len as u64).min(region.len());
    (earlier + within) / PAGE_SIZE as u64..(earlier + end).div_ceil(PAGE_SIZE as u64)
}
