//! Makes glibc's allocator give memory back, so that a network that was busy is small when idle.
#![allow(unsafe_code)]

/// Gives each large buffer a mapping of its own, whose pages cost nothing until they are used.
/// Left alone, glibc raises this threshold when the first such buffer is freed.
pub(crate) fn map_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: It takes no pointer.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 64 << 10);
    }
}

/// Returns the heap's free pages to the kernel.
pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: It takes no pointer.
    unsafe {
        libc::malloc_trim(0);
    }
}
