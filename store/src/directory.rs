//! The directory that a stored snapshot is downloaded into: its manifest, and the snapshot's files.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::Path;

use calve_memory::page_server::SOCKET;
use calve_snapshot::directory::{DirectoryReader, MEMORY, MEMORY_ARRIVING};
use rustix::fs::{AtFlags, Mode, OFlags, unlinkat};
use rustix::io::Errno;

use crate::error::cannot;
use crate::hash::Hash;
use crate::manifest::{self, Manifest};
use crate::seal::SEAL;
use crate::{Error, Result, audit};

pub(crate) const MANIFEST: &str = "manifest";
/// A byte for each piece: 1 once it has been written.
pub(crate) const ARRIVED: &str = "arrived";

/// Empties or creates `directory`, and writes the manifest of the snapshot that will fill it.
pub(crate) fn prepare(directory: &Path, manifest: &[u8]) -> Result<()> {
    let prepare = || {
        remove(directory)?;
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        create_file(&directory.join(MANIFEST))?.write_all_at(manifest, 0)?;
        create_file(&directory.join(MEMORY_ARRIVING)).map(drop)
    };
    prepare().map_err(cannot("create", directory))
}

/// Whether it has the manifest with this hash.
pub(crate) fn has_manifest(directory: &Path, hash: &Hash) -> bool {
    let path = directory.join(MANIFEST);
    path.metadata().is_ok_and(|it| it.is_file() && it.len() <= manifest::MAX_LEN as u64)
        && fs::read(path).is_ok_and(|json| Hash::of(&json) == *hash)
}

/// Whether it has a memory file, complete or not. It has none if a process was killed while it
/// created or removed the directory.
pub(crate) fn has_memory(directory: &Path) -> bool {
    // In this order, because the first is renamed to the second.
    directory.join(MEMORY_ARRIVING).exists() || is_finished(directory)
}

pub(crate) fn is_finished(directory: &Path) -> bool {
    directory.join(MEMORY).exists()
}

/// The names of those of its files that have another name too.
pub(crate) fn linked_files(directory: &Path) -> impl Iterator<Item = String> {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    let linked =
        files.filter(|file| file.metadata().is_ok_and(|it| it.is_file() && it.nlink() > 1));
    linked.map(|file| file.file_name().to_string_lossy().into())
}

pub(crate) fn read_manifest(directory: &Path) -> Result<Manifest> {
    let path = directory.join(MANIFEST);
    Manifest::parse(&fs::read(&path).map_err(cannot("read", &path))?)
}

/// Reads every byte of a finished download of the manifest with this hash.
pub(crate) fn verify(directory: &Path, hash: &Hash) -> Result<()> {
    let damaged = |name: &str, how: &str| {
        Err(Error::invalid_data(format!("{:?} is damaged: {how}", directory.join(name))))
    };
    if !has_manifest(directory, hash) {
        return damaged(MANIFEST, "it is missing, or does not match its hash");
    }
    let (manifest, reader) = (read_manifest(directory)?, DirectoryReader::open(directory)?);
    let mut names = reader.names()?;
    names.extend(reader.has(MEMORY_ARRIVING).then(|| MEMORY_ARRIVING.into()));
    for name in names {
        if !manifest.files.iter().any(|listing| listing.name == name) {
            return damaged(&name, "the snapshot has no such file");
        }
    }
    let mut files = Vec::new();
    for listing in &manifest.files {
        let file = reader.file(&listing.name)?;
        let unreadable = cannot("read", directory.join(&listing.name));
        let len = file.metadata().map_err(&unreadable)?.len();
        if len != listing.bytes {
            return damaged(&listing.name, &format!("it has {len} bytes of {}", listing.bytes));
        }
        let stray = audit::stray_chunks(&file, listing, manifest.chunk_bytes);
        if let Some(chunk) = stray.map_err(unreadable)?.first() {
            return damaged(&listing.name, &format!("bytes {chunk:?} should be zeros"));
        }
        files.push(file);
    }
    let pieces: Vec<_> = manifest.pieces().collect();
    let wrong = audit::damaged_pieces(&files, &pieces, &vec![true; pieces.len()]);
    let Some(piece) = wrong.first().map(|&number| &pieces[number]) else { return Ok(()) };
    let how = format!("the chunk at byte {} does not match its hash", piece.offset);
    damaged(&manifest.files[piece.file].name, &how)
}

/// Removes the files that a download makes, and then the directory unless it holds others.
pub(crate) fn remove(directory: &Path) -> io::Result<()> {
    let handle = match open(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        handle => handle?,
    };
    // The manifest and the seal go last, because they show whose directory this is.
    let mut names = [MEMORY, MEMORY_ARRIVING, ARRIVED, SOCKET].map(String::from).to_vec();
    for entry in fs::read_dir(directory)? {
        names.extend(entry?.file_name().into_string().ok().filter(|it| manifest::is_stored(it)));
    }
    for name in names.iter().map(String::as_str).chain([SEAL, MANIFEST]) {
        match unlinkat(&handle, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
    }
    match fs::remove_dir(directory) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        removed => removed,
    }
}

/// Opens a directory, but not through a symlink.
pub(crate) fn open(directory: &Path) -> io::Result<File> {
    open_unless_link(directory, OFlags::DIRECTORY)
}

/// Opens a file for reading and writing, and creates it if it is missing.
pub(crate) fn create_file(path: &Path) -> io::Result<File> {
    open_unless_link(path, OFlags::RDWR | OFlags::CREATE)
}

fn open_unless_link(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::from(0o600))?.into())
}
