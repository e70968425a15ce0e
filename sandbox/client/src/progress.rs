//! Reports on the slow parts of a start.

/// How far the download or conversion of an image or a snapshot has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub phase: Phase,
    /// The bytes done in this phase. It can go back when a download is retried.
    pub done_bytes: u64,
    /// All the bytes of this phase, or 0 if that is not known.
    pub total_bytes: u64,
}

impl Progress {
    pub(crate) fn of_image(phase: calve_image::Phase, done_bytes: u64, total_bytes: u64) -> Self {
        let phase = match phase {
            calve_image::Phase::Wait => Phase::Waiting,
            calve_image::Phase::Download => Phase::Downloading,
            calve_image::Phase::Unpack => Phase::Unpacking,
            calve_image::Phase::Store => Phase::Storing,
        };
        Self { phase, done_bytes, total_bytes }
    }
}

/// A step in getting an image or a snapshot ready. What is already cached has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Another process is converting the same image, and this one will use its result.
    Waiting,
    /// An image is coming from its registry, or a snapshot from its store.
    Downloading,
    /// A directory, an archive or an image's layers are being copied into a root disk.
    Unpacking,
    /// The root disk is being written to the cache.
    Storing,
    /// A suspended sandbox is going to a store.
    Uploading,
}
