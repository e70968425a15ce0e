//! Immutable layers whose files are still being downloaded.
//!
//! Such a file has its full length and its header from the start. Anywhere else, it reads as zeros
//! until the bytes have arrived, so every read of its tables and data asks its supplier first.

use std::ops::Range;

/// Fills one layer's file. The ranges are bytes of that file.
pub trait Supplier: Send + Sync {
    /// Whether all of `range` is known to have arrived. It never waits for the download.
    fn has(&self, range: Range<u64>) -> bool;

    /// Returns once all of `range` has arrived. If that cannot be, it must not return: a guest that
    /// got an I/O error would go on with a file system that seems damaged.
    fn wait_for(&self, range: Range<u64>);
}
