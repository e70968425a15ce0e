//! Has a tmpfs keep part of a file in one huge page.
//!
//! KVM can then map all of that part for a clone with one fault, and the search for the file's
//! holes skips it in one step. File systems on disks choose large pages by the size of a write.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::{HUGE_PAGE_PAGES, PAGE_SIZE};

const HUGE_PAGE_SIZE: usize = HUGE_PAGE_PAGES as usize * PAGE_SIZE;
/// From Linux 6.1. It works whatever the mount's `huge=` option says.
const MADV_COLLAPSE: libc::c_int = 25;

/// Whether a file is on a tmpfs.
pub fn is_on_tmpfs(file: &File) -> bool {
    // A tmpfs has no block device, and so has the major number 0.
    file.metadata().is_ok_and(|file| rustix::fs::major(file.dev()) == 0)
        && rustix::fs::fstatfs(file).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC)
}

/// Makes a huge page of the 2 MiB at `offset`, which must hold some data. Its holes become zeros.
pub(super) fn collapse(file: &File, offset: u64) -> io::Result<()> {
    let (null, reserved_len) = (std::ptr::null_mut(), 2 * HUGE_PAGE_SIZE);
    // SAFETY: The file is mapped, at an aligned address, inside a reservation that is made and
    // removed here. Nothing reads or writes either mapping.
    unsafe {
        let reserved =
            mm::mmap_anonymous(null, reserved_len, ProtFlags::empty(), MapFlags::PRIVATE)?;
        let aligned = reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE_SIZE));
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        let collapsed = mm::mmap(aligned, HUGE_PAGE_SIZE, ProtFlags::READ, flags, file, offset)
            .map_err(io::Error::from)
            .and_then(|_| match libc::madvise(aligned, HUGE_PAGE_SIZE, MADV_COLLAPSE) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            });
        mm::munmap(reserved, reserved_len)?;
        collapsed
    }
}
