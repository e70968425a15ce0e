//! Files with holes. Other processes may share a file's position, so it is never relied on.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, copy_file_range, seek};

use crate::memory::{MappedBuffer, PAGE_SIZE, chunk_buffer, is_zero, runs_of};

const PAGE: u64 = PAGE_SIZE as u64;

/// Calls `visit` for each part of `range` that is not a hole, widened to whole pages.
pub fn for_each_data(
    file: &File,
    range: Range<u64>,
    visit: impl FnMut(Range<u64>) -> io::Result<()>,
) -> io::Result<()> {
    resume_data(file, range, &mut (0..0), visit)
}

/// Like [`for_each_data`], for one of many ranges of a file. `known` caches the data that was found
/// last, because to find its end the kernel may look at every page of it, far beyond `range`.
pub(crate) fn resume_data(
    file: &File,
    range: Range<u64>,
    known: &mut Range<u64>,
    mut visit: impl FnMut(Range<u64>) -> io::Result<()>,
) -> io::Result<()> {
    let mut position = range.start;
    while position < range.end {
        if !known.contains(&position) {
            let data = match seek(file, SeekFrom::Data(position)) {
                Ok(data) if data < range.end => data,
                Ok(_) | Err(rustix::io::Errno::NXIO) => break,
                Err(error) => return Err(error.into()),
            };
            let hole = seek(file, SeekFrom::Hole(data))?.max(data + 1);
            *known = data / PAGE * PAGE..hole.next_multiple_of(PAGE);
        }
        let data = known.start.max(position)..known.end.min(range.end);
        position = data.end;
        visit(data)?;
    }
    Ok(())
}

/// Calls `visit` with the offset and the bytes of all that is not a hole, a MiB at a time, and
/// returns the file's length.
pub(crate) fn read_data(
    file: &File,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<u64> {
    let len = file.metadata()?.len();
    let mut buffer = MappedBuffer::new(len.min(1 << 20) as usize);
    for_each_data(file, 0..len, |data| {
        data.clone().step_by(1 << 20).try_for_each(|offset| {
            let piece = &mut buffer[..(data.end - offset).min(1 << 20) as usize];
            file.read_exact_at(piece, offset)?;
            visit(offset, piece)
        })
    })?;
    Ok(len)
}

/// Copies a file to an empty one, and keeps its holes.
pub fn copy(from: &File, to: &File) -> io::Result<()> {
    to.set_len(read_data(from, |offset, bytes| to.write_all_at(bytes, offset))?)
}

/// Like [`copy`], but with reflinks the two files share their blocks until one is written.
pub fn reflink_or_copy(from: &File, to: &File) -> io::Result<()> {
    rustix::fs::ioctl_ficlone(to, from).or_else(|_| copy(from, to))
}

/// Copies the data in `range` to a hole, with only the calls that a VMM's seccomp filter allows. With
/// reflinks the files share its blocks.
pub(crate) fn copy_range(from: &File, to: &File, range: Range<u64>) -> io::Result<()> {
    let mut buffer = None;
    for_each_data(from, range, |data| {
        let (mut read, mut written) = (data.start, data.start);
        while read < data.end {
            let left = (data.end - read) as usize;
            if let Ok(1..) = copy_file_range(from, Some(&mut read), to, Some(&mut written), left) {
                continue;
            }
            // File systems refuse it in many ways. A real fault shows again in the plain copy.
            let buffer = buffer.get_or_insert_with(chunk_buffer);
            let len = left.min(buffer.len());
            from.read_exact_at(&mut buffer[..len], read)?;
            to.write_all_at(&buffer[..len], read)?;
            (read, written) = (read + len as u64, read + len as u64);
        }
        Ok(())
    })
}

/// Writes to a hole, and leaves out the pages of zeros.
pub fn write(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let has_data: Vec<_> = bytes.chunks(PAGE_SIZE).map(|page| !is_zero(page)).collect();
    runs_of(0, &has_data).try_for_each(|run| {
        let (start, end) = (run.start * PAGE, (run.end * PAGE).min(bytes.len() as u64));
        file.write_all_at(&bytes[start as usize..end as usize], offset + start)
    })
}
