//! Guest RAM as a device sees it, with a dirty log for the pages that the device writes. KVM's
//! dirty log has only the vCPUs' writes.

use std::sync::Mutex;

use calve_memory::{PAGE_SIZE, PageSet, pages_at};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::lock;

#[derive(Debug)]
pub(super) struct Memory {
    pub(super) ram: GuestMemoryMmap,
    dirty: Mutex<Option<PageSet>>,
}

impl Memory {
    pub(super) fn new(ram: GuestMemoryMmap) -> Self {
        Self { ram, dirty: Mutex::new(None) }
    }

    pub(super) fn set_dirty_logging(&self, is_on: bool) {
        *lock(&self.dirty) = is_on.then(PageSet::default);
    }

    pub(super) fn take_dirty_pages(&self) -> PageSet {
        lock(&self.dirty).as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Call this after the ranges have changed: pre-copy may read them as soon as they are logged.
    pub(super) fn mark_dirty(&self, ranges: &[(GuestAddress, usize)]) {
        if let Some(dirty) = &mut *lock(&self.dirty) {
            for &(address, len) in ranges {
                dirty.insert(pages_at(&self.ram, address, len));
            }
        }
    }

    /// Frees the whole pages in a range. The guest next finds zeros there or, in a restored
    /// machine, perhaps the snapshot's bytes. No mapping is split.
    #[allow(unsafe_code)]
    pub(super) fn discard(&self, address: GuestAddress, len: usize) {
        let Ok(slice) = self.ram.get_slice(address, len) else { return };
        let start = slice.ptr_guard_mut().as_ptr();
        let skipped = start.align_offset(PAGE_SIZE);
        let whole_pages = len.saturating_sub(skipped) / PAGE_SIZE * PAGE_SIZE;
        if whole_pages > 0 {
            // SAFETY: The range lies in guest RAM, which may change at any time anyway.
            unsafe { libc::madvise(start.add(skipped).cast(), whole_pages, libc::MADV_DONTNEED) };
            self.mark_dirty(&[(address, len)]);
        }
    }
}
