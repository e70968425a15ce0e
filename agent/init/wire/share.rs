//! What the agent and the host agree on about shared directories.

/// A flag of `MOUNT`: the share cannot be written.
pub const READ_ONLY: u8 = 1;
/// A flag of `MOUNT`: the device is virtio-fs, and not 9P.
pub const VIRTIO_FS: u8 = 2;
/// A flag of `MOUNT`: what is mounted at the path is the share's one file.
pub const ONE_FILE: u8 = 4;
/// A flag of `MOUNT`: the device has come since the boot, in the first MMIO slot that was empty.
pub const NEW_DEVICE: u8 = 8;
/// The name of a share's one file.
pub const FILE_NAME: &str = "file";

/// How many threads can wait for locks in one share.
pub const MAX_LOCK_WAITS: usize = 192;

/// An `ioctl` on a virtio-fs share. It blocks until some thread waits for a lock, and returns how
/// many do.
///
/// It reads and writes an array with two `u64` for each wait: the number of its FUSE request, and
/// its thread id. The waits that are passed in, up to the first zero, are interrupted.
pub const LOCK_WAITS_IOCTL: u32 = 3 << 30 | (16 * MAX_LOCK_WAITS as u32) << 16 | 0xca01;
