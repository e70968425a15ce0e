//! One direction of a request: pieces of guest memory that read as one run of bytes.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use vm_memory::{GuestAddress, GuestMemoryBackend, VolatileSlice};

use super::memory::Memory;
use super::{Result, Violation};

/// Pieces of guest memory, all known to lie in RAM.
#[derive(Debug)]
pub(super) struct Buffers {
    memory: Arc<Memory>,
    pieces: Vec<(GuestAddress, usize)>,
    len: usize,
}

impl Buffers {
    pub(super) fn new(memory: Arc<Memory>) -> Self {
        Self { memory, pieces: Vec::new(), len: 0 }
    }

    pub(super) fn push(&mut self, address: GuestAddress, len: usize) -> Result<()> {
        if len > 0 {
            self.memory
                .ram
                .get_slice(address, len)
                .map_err(|_| Violation("a buffer lies outside RAM"))?;
            self.pieces.push((address, len));
            self.len += len;
        }
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Up to `len` bytes from `offset` on.
    pub(super) fn slices(
        &self,
        mut offset: usize,
        mut len: usize,
    ) -> impl Iterator<Item = VolatileSlice<'_>> {
        self.pieces.iter().filter_map(move |&(address, piece_len)| {
            let skipped = offset.min(piece_len);
            let taken = len.min(piece_len - skipped);
            (offset, len) = (offset - skipped, len - taken);
            let start = GuestAddress(address.0 + skipped as u64);
            (taken > 0).then(|| self.memory.ram.get_slice(start, taken).expect("`push` checked it"))
        })
    }

    /// Fills as much of `bytes` as there is from `offset` on, and says how much that was.
    pub(super) fn read(&self, offset: usize, bytes: &mut [u8]) -> usize {
        let mut done = 0;
        for slice in self.slices(offset, bytes.len()) {
            done += slice.copy_to(&mut bytes[done..]);
        }
        done
    }

    /// The structure at `offset`, copied so that the guest cannot change it while it is checked.
    pub(super) fn read_array<const N: usize>(&self, offset: usize) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        if self.read(offset, &mut bytes) == N {
            Ok(bytes)
        } else {
            Err(Violation("a request is too short"))
        }
    }

    /// Writes as much of `bytes` as fits from `offset` on, and says how much that was.
    pub(super) fn write(&self, offset: usize, bytes: &[u8]) -> usize {
        let mut done = 0;
        for slice in self.slices(offset, bytes.len()) {
            slice.copy_from(&bytes[done..]);
            done += slice.len();
        }
        done
    }

    /// Adds the pieces to the dirty log.
    pub(super) fn mark_dirty(&self) {
        self.memory.mark_dirty(&self.pieces);
    }

    /// Gives the whole pages among the pieces back to the host.
    pub(super) fn discard(&self) {
        self.pieces.iter().for_each(|&(address, len)| self.memory.discard(address, len));
    }

    /// The same for memory whose content the guest will never look at, and returns its length. The
    /// pieces are forgotten, so they stay out of the dirty log and no snapshot copies them again.
    pub(super) fn free(&mut self) -> usize {
        for (address, len) in self.pieces.drain(..) {
            self.memory.free_reported(address, len);
        }
        std::mem::take(&mut self.len)
    }
}

/// Reads from an fd straight into `slices`.
pub(super) fn read_from<'a>(
    fd: BorrowedFd<'_>,
    slices: impl Iterator<Item = VolatileSlice<'a>>,
) -> io::Result<usize> {
    transfer(libc::readv, fd, slices)
}

/// Writes `slices` straight to an fd.
pub(super) fn write_to<'a>(
    fd: BorrowedFd<'_>,
    slices: impl Iterator<Item = VolatileSlice<'a>>,
) -> io::Result<usize> {
    transfer(libc::writev, fd, slices)
}

#[allow(unsafe_code)]
fn transfer<'a>(
    call: unsafe extern "C" fn(libc::c_int, *const libc::iovec, libc::c_int) -> isize,
    fd: BorrowedFd<'_>,
    slices: impl Iterator<Item = VolatileSlice<'a>>,
) -> io::Result<usize> {
    let vector = |slice: VolatileSlice<'_>| libc::iovec {
        iov_base: slice.ptr_guard_mut().as_ptr().cast(),
        iov_len: slice.len(),
    };
    let vectors: Vec<_> = slices.take(libc::UIO_MAXIOV as usize).map(vector).collect();
    // SAFETY: Each vector is a slice that stays valid, and may change under us, throughout `'a`.
    let count = unsafe { call(fd.as_raw_fd(), vectors.as_ptr(), vectors.len() as libc::c_int) };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}
