//! System calls on plain buffers, with their retries and fallbacks.

#[cfg(test)]
pub(crate) mod hook;

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;

use rustix::fs::{FallocateFlags, FileType, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::rand::GetRandomFlags;

use crate::error::{Error, Result};
use crate::layout::{CLUSTER, SUBCLUSTER};

pub(crate) static ZEROS: [u8; SUBCLUSTER as usize] = [0; SUBCLUSTER as usize];

/// The calls that tests make fail, or simulate a crash at.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Call {
    Read,
    ReadCached,
    Write,
    SetLen,
    Sync,
    Fallocate,
    CopyRange,
}

impl Call {
    pub(crate) fn run<T>(
        self,
        call: impl FnMut() -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        #[cfg(test)]
        hook::before(self)?;
        retry_on_intr(call)
    }
}

/// Whether the kernel or the file lacks an operation, or lacks it at this alignment.
pub(crate) fn is_unsupported(errno: Errno) -> bool {
    matches!(errno, Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL)
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// The length of a regular file or a block device.
pub(crate) fn len(file: &File) -> Result<u64> {
    let stat = rustix::fs::fstat(file).map_err(|errno| Error::io("stat", errno))?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Ok(stat.st_size as u64),
        FileType::BlockDevice => {
            rustix::fs::seek(file, SeekFrom::End(0)).map_err(|errno| Error::io("measure", errno))
        }
        other => Err(Error::Invalid(format!(
            "a disk must be a regular file or a block device, not a {other:?}"
        ))),
    }
}

/// Refuses to fill a file that has content, which somebody may need.
pub(crate) fn require_empty(file: &File) -> Result<()> {
    match len(file)? {
        0 => Ok(()),
        len => Err(Error::Invalid(format!(
            "the file for a new disk image already holds {len} bytes; give an empty one"
        ))),
    }
}

pub(crate) fn set_len(file: &File, len: u64) -> Result<()> {
    Call::SetLen
        .run(|| rustix::fs::ftruncate(file, len))
        .map_err(|errno| Error::io("resize", errno))
}

/// Fills `buffer` as far as the file goes, and returns how far that is.
pub(crate) fn read_up_to(file: &File, buffer: &mut [u8], offset: u64) -> Result<usize> {
    let mut done = 0;
    while done < buffer.len() {
        let read = || rustix::io::pread(file, &mut buffer[done..], offset + done as u64);
        match Call::Read.run(read).map_err(|errno| Error::io("read", errno))? {
            0 => break,
            count => done += count,
        }
    }
    Ok(done)
}

pub(crate) fn read_exact(file: &File, buffer: &mut [u8], offset: u64) -> Result<()> {
    match read_up_to(file, buffer, offset)? {
        count if count == buffer.len() => Ok(()),
        count => Err(truncated(offset + count as u64)),
    }
}

pub(crate) fn truncated(offset: u64) -> Error {
    let detail = format!("it was truncated while in use, and has no byte {offset}");
    Error::io("read", std::io::Error::new(ErrorKind::UnexpectedEof, detail))
}

pub(crate) fn write_all(file: &File, bytes: &[u8], offset: u64) -> Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        let write = || rustix::io::pwrite(file, &bytes[done..], offset + done as u64);
        match Call::Write.run(write).map_err(|errno| Error::io("write", errno))? {
            0 => return Err(Error::io("write", ErrorKind::WriteZero)),
            count => done += count,
        }
    }
    Ok(())
}

/// Gives storage back to the host, leaving zeros. Returns false if the file cannot do that.
pub(crate) fn punch_hole(file: &File, range: &Range<u64>) -> Result<bool> {
    fallocate(file, FallocateFlags::PUNCH_HOLE, range)
}

pub(crate) fn write_zeroes(file: &File, range: Range<u64>, may_unmap: bool) -> Result<()> {
    if (may_unmap && punch_hole(file, &range)?)
        || fallocate(file, FallocateFlags::ZERO_RANGE, &range)?
    {
        return Ok(());
    }
    let zeros = vec![0; CLUSTER as usize];
    range.clone().step_by(zeros.len()).try_for_each(|offset| {
        write_all(file, &zeros[..CLUSTER.min(range.end - offset) as usize], offset)
    })
}

fn fallocate(file: &File, mode: FallocateFlags, range: &Range<u64>) -> Result<bool> {
    let mode = mode | FallocateFlags::KEEP_SIZE;
    let len = range.end - range.start;
    match Call::Fallocate.run(|| rustix::fs::fallocate(file, mode, range.start, len)) {
        Ok(()) => Ok(true),
        Err(errno) if is_unsupported(errno) => Ok(false),
        Err(errno) => Err(Error::io("zero a part of", errno)),
    }
}

/// How [`copy`] moves its bytes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Copying {
    /// Within the kernel where it can, which shares the blocks on a file system with reflinks.
    MayShare,
    /// Through the page cache. To share blocks, XFS and Btrfs first wait until they are on disk.
    Buffered,
}

pub(crate) fn copy(
    (source, mut from): (&File, u64),
    (dest, mut to): (&File, u64),
    len: u64,
    copying: Copying,
) -> Result<()> {
    let end = from + len;
    while from < end && copying == Copying::MayShare {
        let left = (end - from) as usize;
        let copy =
            || rustix::fs::copy_file_range(source, Some(&mut from), dest, Some(&mut to), left);
        // File systems refuse it in many ways. A real fault shows again in the plain copy below.
        if !matches!(Call::CopyRange.run(copy), Ok(1..)) {
            break;
        }
    }
    let mut buffer = vec![0; CLUSTER.min(end - from) as usize];
    while from < end {
        let chunk = &mut buffer[..CLUSTER.min(end - from) as usize];
        read_exact(source, chunk, from)?;
        write_all(dest, chunk, to)?;
        from += chunk.len() as u64;
        to += chunk.len() as u64;
    }
    Ok(())
}

/// The first offset from `offset` on that may hold data, if there is one.
pub(crate) fn next_data(file: &File, offset: u64) -> Option<u64> {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Ok(found) => Some(found.max(offset)),
        Err(Errno::NXIO) => None,
        // The file cannot tell, so it has to be read.
        Err(_) => Some(offset),
    }
}

pub(crate) fn random() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    // The kernel never cuts a request this small short.
    retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .map_err(|errno| Error::io("generate an id for", errno))?;
    Ok(bytes)
}
