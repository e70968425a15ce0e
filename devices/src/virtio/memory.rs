//! Guest RAM as a device sees it, with a dirty log for the pages that the device writes. KVM's
//! dirty log has only the vCPUs' writes.

use std::sync::Mutex;

use calve_memory::{PAGE_SIZE, PageSet, Pages, pages_at};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::lock;

#[derive(Debug)]
pub(super) struct Memory {
    pub(super) ram: GuestMemoryMmap,
    dirty: Mutex<Option<PageSet>>,
    /// Every page that has been freed. The guest may have used it again since.
    freed: Mutex<PageSet>,
    /// Those that were freed because the guest had reported them as unused.
    reported: Mutex<PageSet>,
}

impl Memory {
    pub(super) fn new(ram: GuestMemoryMmap) -> Self {
        Self { ram, dirty: Mutex::new(None), freed: Mutex::default(), reported: Mutex::default() }
    }

    pub(super) fn set_dirty_logging(&self, is_on: bool) {
        *lock(&self.dirty) = is_on.then(PageSet::default);
    }

    pub(super) fn take_dirty_pages(&self) -> PageSet {
        lock(&self.dirty).as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn freed_pages(&self) -> PageSet {
        lock(&self.freed).clone()
    }

    pub(super) fn reported_pages(&self) -> PageSet {
        lock(&self.reported).clone()
    }

    /// Call this after the ranges have changed: pre-copy may read them as soon as they are logged.
    pub(super) fn mark_dirty(&self, ranges: &[(GuestAddress, usize)]) {
        if let Some(dirty) = &mut *lock(&self.dirty) {
            for &(address, len) in ranges {
                dirty.insert(pages_at(&self.ram, address, len));
            }
        }
    }

    /// As [`Self::free`], and logs the range as dirty.
    pub(super) fn discard(&self, address: GuestAddress, len: usize) {
        self.free(address, len);
        self.mark_dirty(&[(address, len)]);
    }

    /// As [`Self::free`], for memory whose content the guest will never look at.
    pub(super) fn free_reported(&self, address: GuestAddress, len: usize) {
        let pages = self.free(address, len);
        lock(&self.reported).insert(pages);
    }

    /// Frees the whole pages in a range, and returns them. The guest next finds zeros there or, in a restored
    /// machine, perhaps the snapshot's bytes. No mapping is split.
    #[allow(unsafe_code)]
    fn free(&self, address: GuestAddress, len: usize) -> Pages {
        let Ok(slice) = self.ram.get_slice(address, len) else { return 0..0 };
        let start = slice.ptr_guard_mut().as_ptr();
        let skipped = start.align_offset(PAGE_SIZE);
        let whole_pages = len.saturating_sub(skipped) / PAGE_SIZE * PAGE_SIZE;
        if whole_pages == 0 {
            return 0..0;
        }
        // SAFETY: The range lies in guest RAM, which may change at any time anyway.
        unsafe { libc::madvise(start.add(skipped).cast(), whole_pages, libc::MADV_DONTNEED) };
        let pages = pages_at(&self.ram, GuestAddress(address.0 + skipped as u64), whole_pages);
        lock(&self.freed).insert(pages.clone());
        pages
    }
}
