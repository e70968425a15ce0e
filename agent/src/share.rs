//! Mounts shared directories.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use calve_wire::kind;
use calve_wire::share::{NEW_DEVICE, ONE_FILE, READ_ONLY, VIRTIO_FS};

use crate::request::request;
use crate::{Agent, Result};

/// The drivers that a mount of 9P needs, for a kernel that has them as modules.
pub const NINEP_MODULES: &[&str] = &["9pnet_virtio", "9p"];
/// The same for virtio-fs.
pub const VIRTIO_FS_MODULES: &[&str] = &["virtiofs"];

/// How a share is mounted.
#[derive(Clone, Copy, Debug, Default)]
pub struct MountOptions {
    /// Whether the guest may only read it.
    pub is_read_only: bool,
    /// Whether its device is virtio-fs, and not 9P.
    pub is_virtio_fs: bool,
    /// Whether to mount only its one file.
    pub is_file: bool,
    /// Whether its device is in the first slot that was empty when the guest booted.
    pub is_new: bool,
}

impl Agent {
    /// Mounts the device that has this tag.
    pub fn mount(
        &self,
        tag: &str,
        target: &Path,
        options: MountOptions,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let flags = u8::from(options.is_read_only) * READ_ONLY
            + u8::from(options.is_virtio_fs) * VIRTIO_FS
            + u8::from(options.is_file) * ONE_FILE
            + u8::from(options.is_new) * NEW_DEVICE;
        let frame = request(kind::MOUNT).bytes(tag.as_bytes()).bytes(target.as_os_str().as_bytes());
        self.connector.call(frame.u8(flags), deadline)
    }
}
