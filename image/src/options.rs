//! The options of a conversion, and its progress reports.

use std::path::PathBuf;

/// How to make a root disk.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The least free space in the file system: 8 GiB. An ext4 image keeps the space that it has.
    pub free_bytes: u64,
    /// Whether to refuse an ext4 image, since that cannot be given `free_bytes`.
    pub must_be_sized: bool,
    /// The file with credentials for registries. By default it is `config.json` in
    /// `$DOCKER_CONFIG`, or else in `~/.docker`.
    pub docker_config: Option<PathBuf>,
    /// When to ask an image's registry.
    pub pull: Pull,
    /// The most files, directories, links and whiteouts in all layers together: 2,000,000.
    pub max_entries: u64,
    /// The most bytes in all layers together, once they are decompressed: 128 GiB.
    pub max_unpacked_bytes: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            free_bytes: 8 << 30,
            must_be_sized: false,
            docker_config: None,
            pull: Pull::Missing,
            max_entries: 2_000_000,
            max_unpacked_bytes: 128 << 30,
        }
    }
}

/// When an image's registry is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pull {
    /// Each time. Only the layers that the cache lacks are downloaded.
    Always,
    /// If this host has no image of that name.
    Missing,
    /// Not at all.
    Never,
}

/// Called often with the phase, the bytes done and their total. A cache hit never calls it.
pub type Progress<'a> = dyn FnMut(Phase, u64, u64) + 'a;

/// A step of a conversion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Another conversion of the same source has to end first. Both counts are zero.
    Wait,
    /// Layers come from the registry. The count goes back when one is tried again.
    Download,
    /// The source is read. An archive that holds layers has this phase a second time, for them.
    Unpack,
    /// The disk goes into the cache. Only the start and the end are reported.
    Store,
}
