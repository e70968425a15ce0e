//! What the fuzz targets share.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

pub(super) fn file_of(bytes: &[u8]) -> File {
    let file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    file
}
