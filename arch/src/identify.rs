//! Tells from its first bytes what a file that was given as a kernel really is.

use std::io::{self, BufReader, Read};

use lzma_rust2::XzReader;

/// How many bytes [`identify`] looks at.
pub(crate) const HEAD_LEN: usize = 4096;

#[derive(Debug, PartialEq)]
pub(crate) enum Image {
    X86Elf,
    Bz,
    Compressed(Compression),
    /// Not a kernel for x86-64. The text completes "it is".
    Other(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Compression {
    Gzip,
    Xz,
    Zstd,
}

impl Compression {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Xz => "xz",
            Self::Zstd => "zstd",
        }
    }

    /// The first `limit` bytes of what `source` unpacks to.
    pub(crate) fn unpack(self, source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
        const MAX_XZ_MEMORY_KIB: u32 = 128 << 10;
        let (source, mut bytes) = (BufReader::new(source), Vec::new());
        let mut read = |decoder: &mut dyn Read| decoder.take(limit).read_to_end(&mut bytes);
        match self {
            Self::Gzip => read(&mut flate2::bufread::GzDecoder::new(source))?,
            Self::Xz => read(&mut XzReader::new_mem_limit(source, false, MAX_XZ_MEMORY_KIB))?,
            Self::Zstd => read(&mut zstd::Decoder::with_buffer(source)?.single_frame())?,
        };
        Ok(bytes)
    }
}

pub(crate) fn identify(head: &[u8]) -> Image {
    let has =
        |offset: usize, magic: &[u8]| head.get(offset..).is_some_and(|at| at.starts_with(magic));
    let text = String::from_utf8_lossy(head).to_ascii_lowercase();
    Image::Other(match () {
        () if has(0x202, b"HdrS") => return Image::Bz,
        () if has(0, b"\x7fELF") => match () {
            () if has(18, &[183, 0]) => "an ELF file for arm64",
            () if !has(4, &[2]) => "a 32-bit ELF file",
            () if !has(18, &[62, 0]) => "an ELF file for another architecture",
            () => return Image::X86Elf,
        },
        () if head.is_empty() => "empty",
        () if has(0x38, b"ARM\x64") => "an arm64 kernel image",
        () if has(0x38, b"RSC\x05") => "a RISC-V kernel image",
        () if has(0, b"MZ") => "an EFI program",
        () if has(0, b"\x1f\x8b") => return Image::Compressed(Compression::Gzip),
        () if has(0, b"\xfd7zXZ") => return Image::Compressed(Compression::Xz),
        () if has(0, b"\x28\xb5\x2f\xfd") => return Image::Compressed(Compression::Zstd),
        () if has(0, b"07070") => "a cpio archive, as an initrd is",
        () if has(0x438, b"\x53\xef") => "an ext4 file system",
        () if text.contains("<html") || text.contains("<!doctype html") => {
            "an HTML page, perhaps from a failed download"
        }
        () if text.starts_with("<?xml") => "an XML document, perhaps from a failed download",
        () if text.starts_with("version https://git-lfs") => "a Git LFS pointer",
        () => "in no format that calve knows",
    })
}
