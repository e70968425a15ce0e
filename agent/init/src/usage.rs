//! What the guest uses of its memory and its root disk, and giving free disk space back.

use std::os::fd::AsRawFd;

use calve_wire::{Frame, VERSION, kind};
use rustix::fs::OFlags;

use crate::failure::{Context, Result, check};
use crate::text::{lines, parse_decimal};
use crate::{files, procfs};

/// The reply to `USAGE`.
pub(crate) fn measure() -> Result<Frame> {
    let meminfo = files::read("/proc/meminfo").or_cannot("read", "/proc/meminfo")?;
    let memory = |name| {
        let kib = procfs::status_field(&meminfo, name).and_then(|it| it.strip_suffix(b" kB"));
        kib.and_then(parse_decimal::<u64>).unwrap_or(0) << 10
    };
    let disk = rustix::fs::statvfs("/").or_cannot("measure", "the root file system")?;
    let oom_kills = oom_kills();
    Ok(Frame::new(kind::DONE)
        .u32(VERSION)
        .u64(memory("MemTotal"))
        .u64(memory("MemFree"))
        .u64(memory("MemAvailable"))
        .u64(memory("Cached") + memory("Buffers"))
        .u64(disk.f_blocks * disk.f_frsize)
        .u64(disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize)
        .u64(disk.f_bavail * disk.f_frsize)
        .flag(oom_kills.is_some())
        .u64(oom_kills.unwrap_or(0)))
}

/// It is `None` if the kernel does not count them.
pub(crate) fn oom_kills() -> Option<u64> {
    let counters = files::read("/proc/vmstat").ok()?;
    parse_decimal(lines(&counters).find_map(|line| line.strip_prefix(b"oom_kill "))?)
}

/// Discards the free blocks of the root file system, which can take long.
#[allow(unsafe_code)]
pub(crate) fn trim() -> Result {
    const FITRIM: libc::Ioctl = 0xc018_5879_u32 as libc::Ioctl;
    const SUBJECT: &str = "the root file system";
    let root = files::open("/", OFlags::RDONLY).or_cannot("open", SUBJECT)?;
    // ext4 frees a removed file's blocks only when its journal commits.
    rustix::fs::syncfs(&root).or_cannot("sync", SUBJECT)?;
    // `struct fstrim_range`: the start, the length, and the shortest extent to discard.
    let mut range = [0, u64::MAX, 0];
    // SAFETY: the kernel reads and writes only the range.
    check(unsafe { libc::ioctl(root.as_raw_fd(), FITRIM, &mut range) })
        .map(drop)
        .or_cannot("trim", SUBJECT)
}
