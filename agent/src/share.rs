//! Mounts shared directories.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use calve_wire::kind;
use calve_wire::share::{ONE_FILE, READ_ONLY, VIRTIO_FS};

use crate::request::request;
use crate::{Agent, Result};

/// The drivers that [`Agent::mount`] needs, for a kernel that has them as modules.
pub const NINEP_MODULES: &[&str] = &["9pnet_virtio", "9p"];
/// The same for [`Agent::mount_virtio_fs`].
pub const VIRTIO_FS_MODULES: &[&str] = &["virtiofs"];

impl Agent {
    /// Mounts the 9P device that has this tag.
    pub fn mount(
        &self,
        tag: &str,
        target: &Path,
        is_read_only: bool,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let flags = if is_read_only { READ_ONLY } else { 0 };
        self.mount_with(tag, target, flags, deadline)
    }

    /// Mounts the virtio-fs device that has this tag.
    pub fn mount_virtio_fs(
        &self,
        tag: &str,
        target: &Path,
        is_read_only: bool,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let flags = if is_read_only { VIRTIO_FS | READ_ONLY } else { VIRTIO_FS };
        self.mount_with(tag, target, flags, deadline)
    }

    /// Mounts the one file of the device that has this tag.
    pub fn mount_file(
        &self,
        tag: &str,
        target: &Path,
        is_read_only: bool,
        is_virtio_fs: bool,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let flags = u8::from(is_read_only) * READ_ONLY + u8::from(is_virtio_fs) * VIRTIO_FS;
        self.mount_with(tag, target, flags | ONE_FILE, deadline)
    }

    fn mount_with(
        &self,
        tag: &str,
        target: &Path,
        flags: u8,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let frame = request(kind::MOUNT).bytes(tag.as_bytes()).bytes(target.as_os_str().as_bytes());
        self.connector.call(frame.u8(flags), deadline)
    }
}
