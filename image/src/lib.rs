//! Builds what a sandbox boots from: a root disk, from a directory, an archive or a registry, and
//! an initramfs with the modules that the kernel needs. `docs/guides/images.md` is the user's
//! guide.
//!
//! It runs in the user's process, outside any jail, and trusts no archive, registry or kernel file.
//! So archives are never unpacked on the host. Their names go into a tree in memory and their data
//! straight into the blocks of an ext4 image, which also means that nothing here needs root.
//!
//! ```no_run
//! use calve_image::{Cache, Options};
//!
//! let cache = Cache::new("/var/cache/calve/images")?;
//! let image = cache.pull("python:3.13-slim", &Options::default(), &mut |_, _, _| {})?;
//! println!("{} runs {:?}", image.base.display(), image.config.cmd);
//! # Ok::<(), calve_image::Error>(())
//! ```

mod cache;
mod digest;
mod error;
mod ext4;
#[cfg(test)]
mod fuzz;
mod images;
mod kernel;
mod options;
mod registry;
mod rootfs;
mod seal;
mod signal;
mod source;
mod stream;

pub use cache::{Cache, Layer};
pub use error::Error;
pub use images::{Layered, Named, Registered, full_name};
pub use kernel::{
    CORE_OPTIONS, CachedInitramfs, DEBIAN_MIRROR, ExtraFile, Modules, SYMLINK,
    download_debian_kernel, kernel_release,
};
pub use options::{Options, Phase, Progress, Pull};
pub use rootfs::Image;
pub use signal::parse_signal;
pub use source::oci::Config;
pub use source::unpacked::{FileInfo, FileKind, Unpacked, Visit, read_archive};
