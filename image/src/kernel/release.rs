//! Which release of Linux a kernel file is.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use memchr::memmem;

use super::MAX_SEARCHED;
use crate::Error;
use crate::error::invalid;
use crate::stream::{decompress, read_up_to};

const BANNER: &[u8] = b"Linux version ";
const MAX_RELEASE: usize = 64;
/// Covers all that a bzImage's header can point to.
const CHUNK: u64 = 128 << 10;

/// What `uname -r` prints under a bzImage or an ELF kernel, compressed or not, or `None` if it is
/// not Linux.
pub fn kernel_release(kernel: &Path) -> Result<Option<String>, Error> {
    read(kernel).map_err(|cause| Error::new(format!("read the kernel {kernel:?}"), cause))
}

pub(super) fn read(kernel: &Path) -> io::Result<Option<String>> {
    // Opening a FIFO would wait for a writer.
    if !kernel.metadata()?.is_file() {
        return Err(invalid("it is not a regular file"));
    }
    let mut file = File::open(kernel)?;
    let mut image = decompress(&mut file)?.take(MAX_SEARCHED);
    let mut window = read_up_to(&mut image, CHUNK)?;
    if !window.starts_with(b"\x7fELF") {
        return Ok(from_boot_header(&window));
    }
    loop {
        let mut banners = memmem::find_iter(&window, BANNER);
        if let Some(release) = banners.find_map(|at| first_word(&window[at + BANNER.len()..])) {
            return Ok(Some(release));
        }
        // A banner may lie across two chunks.
        window.drain(..window.len().saturating_sub(BANNER.len() + MAX_RELEASE));
        if (&mut image).take(CHUNK).read_to_end(&mut window)? == 0 {
            return Ok(None);
        }
    }
}

/// The x86 boot protocol's `kernel_version` field points to the text, less 0x200.
fn from_boot_header(image: &[u8]) -> Option<String> {
    let header = image.get(0x202..0x210)?.strip_prefix(b"HdrS")?;
    match u16::from_le_bytes(*header.last_chunk()?) {
        0 => None,
        pointer => first_word(image.get(0x200 + usize::from(pointer)..)?),
    }
}

/// The first word of `text`, if it looks like a release and is safe as a directory's name.
fn first_word(text: &[u8]) -> Option<String> {
    let len = text.iter().take(MAX_RELEASE + 1).position(|byte| !byte.is_ascii_graphic())?;
    let word = str::from_utf8(&text[..len]).ok()?;
    let is_release = word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.');
    (is_release && !word.contains('/')).then(|| word.to_owned())
}
