//! State files as bytes.

use std::fs::File;
use std::io::{Read, Write};

use calve_snapshot::{StateReader, StateWriter};
use rustix::fs::{MemfdFlags, memfd_create};

/// A file on which flushes cost nothing.
pub(super) fn file_in_ram() -> File {
    memfd_create("test", MemfdFlags::CLOEXEC).unwrap().into()
}

/// The file with the sections that `save` adds.
pub(super) fn write(save: impl FnOnce(&mut StateWriter)) -> Vec<u8> {
    let (mut state, mut file, mut bytes) = (StateWriter::default(), file_in_ram(), Vec::new());
    save(&mut state);
    state.write_to(&file).unwrap();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

pub(super) fn read(bytes: &[u8]) -> calve_snapshot::Result<StateReader> {
    let mut file = file_in_ram();
    file.write_all(bytes).unwrap();
    StateReader::read_from(&file)
}
