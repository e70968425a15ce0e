//! The bytes of a kernel or an initrd. They are read by position, because machines that boot at
//! the same time may share a file.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

/// Small enough to stay in the CPU's cache between a read and its copy.
const PIECE_LEN: u64 = 128 << 10;

pub(super) enum Source<'a> {
    File { file: &'a File, len: u64 },
    Unpacked(Vec<u8>),
}

impl<'a> Source<'a> {
    /// None if it is not a regular file.
    pub(super) fn of(file: &'a File) -> io::Result<Option<Self>> {
        let metadata = file.metadata()?;
        Ok(metadata.is_file().then_some(Self::File { file, len: metadata.len() }))
    }

    pub(super) fn len(&self) -> u64 {
        match self {
            Self::File { len, .. } => *len,
            Self::Unpacked(bytes) => bytes.len() as u64,
        }
    }

    pub(super) fn reader(&self, offset: u64) -> impl Read {
        Reader { source: self, offset }
    }

    /// The `len` bytes at `offset`, or as many as there are.
    pub(super) fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.len().saturating_sub(offset).min(len as u64) as usize];
        self.reader(offset).read_exact(&mut bytes).map(|()| bytes)
    }

    pub(super) fn copy(&self, part: Range<u64>, to: &GuestMemoryMmap, at: u64) -> io::Result<()> {
        let (len, mut reader) = (part.end - part.start, self.reader(part.start));
        let mut buffer = vec![0; len.min(PIECE_LEN) as usize];
        (0..len).step_by(PIECE_LEN as usize).try_for_each(|done| {
            let piece = &mut buffer[..(len - done).min(PIECE_LEN) as usize];
            reader.read_exact(piece)?;
            to.write_slice(piece, GuestAddress(at + done)).map_err(io::Error::other)
        })
    }
}

struct Reader<'a> {
    source: &'a Source<'a>,
    offset: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let offset = self.offset.min(self.source.len());
        let count = match self.source {
            Source::File { file, .. } => file.read_at(buffer, offset)?,
            Source::Unpacked(bytes) => (&bytes[offset as usize..]).read(buffer)?,
        };
        self.offset = offset + count as u64;
        Ok(count)
    }
}
