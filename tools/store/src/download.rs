//! A folder that fills, a chunk at a time, until it is a snapshot. One process writes it at a time,
//! and the next goes on where a killed one stopped.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use calve_snapshot::folder::{MEMORY, MEMORY_ARRIVING};
use calve_snapshot::sparse;
use rustix::fs::{AtFlags, Mode, OFlags, unlinkat};

use crate::error::cannot;
use crate::hash::Hash;
use crate::manifest::{Manifest, Piece};
use crate::{Result, Store};

pub(crate) const MANIFEST: &str = "manifest";
/// The id of the host's boot, and then a byte for each piece: 1 once it has been written. Nothing
/// is synced until the end, so another boot cannot trust it.
const ARRIVED: &str = "arrived";

/// For each chunk, a file and an offset.
type Places = HashMap<Hash, (Arc<File>, u64)>;

pub(crate) struct Download {
    folder: PathBuf,
    pub(crate) manifest: Manifest,
    pub(crate) pieces: Vec<Piece>,
    /// For each piece, whether an earlier process has written it.
    pub(crate) was_there: Vec<bool>,
    pub(crate) files: Vec<File>,
    arrived: File,
    boot_id_len: u64,
    /// Where this host has chunks already, in other snapshots.
    nearby: Places,
}

impl Download {
    /// Whether `folder` has been prepared for the manifest with this hash.
    pub(crate) fn is_prepared(folder: &Path, hash: &Hash) -> bool {
        fs::read(folder.join(MANIFEST)).is_ok_and(|json| Hash::of(&json) == *hash)
    }

    /// Starts afresh.
    pub(crate) fn prepare(folder: &Path, manifest: &[u8]) -> Result<()> {
        let prepare = || {
            Self::remove(folder)?;
            DirBuilder::new().mode(0o700).create(folder)?;
            create(&folder.join(MEMORY_ARRIVING))?;
            create(&folder.join(MANIFEST))?.write_all_at(manifest, 0)
        };
        prepare().map_err(cannot("create", folder))
    }

    /// What a killed removal leaves is not taken for a snapshot, or for part of one.
    pub(crate) fn remove(folder: &Path) -> io::Result<()> {
        let unlink = |name| Ok(unlinkat(open_folder(folder)?, name, AtFlags::empty())?);
        let unless_gone = |outcome: io::Result<()>| match outcome {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other,
        };
        [MANIFEST, MEMORY].into_iter().try_for_each(|mark| unless_gone(unlink(mark)))?;
        unless_gone(fs::remove_dir_all(folder))
    }

    pub(crate) fn is_finished(folder: &Path) -> bool {
        folder.join(MEMORY).exists()
    }

    /// Opens a prepared folder. Chunks that the finished ones in `others` have are copied from there.
    pub(crate) fn open(folder: &Path, others: &[PathBuf]) -> Result<Self> {
        let manifest = read_manifest(folder)?;
        let pieces: Vec<_> = manifest.pieces().collect();
        let is_finished = Self::is_finished(folder);
        let open = || {
            let memory = if is_finished { MEMORY } else { MEMORY_ARRIVING };
            let files = manifest.files.iter().map(|listing| {
                let name = if listing.name == MEMORY { memory } else { &listing.name };
                let file = create(&folder.join(name))?;
                file.set_len(listing.bytes).map(|()| file)
            });
            let files = files.collect::<io::Result<_>>()?;
            let (arrived, boot_id) =
                (create(&folder.join(ARRIVED))?, fs::read("/proc/sys/kernel/random/boot_id")?);
            let marks = fs::read(folder.join(ARRIVED))?;
            let marks = marks.strip_prefix(&boot_id[..]).unwrap_or_default();
            arrived.set_len(if marks.is_empty() { 0 } else { arrived.metadata()?.len() })?;
            arrived.write_all_at(&boot_id, 0)?;
            let was_there = |index| is_finished || marks.get(index) == Some(&1);
            let was_there = (0..pieces.len()).map(was_there).collect();
            Ok((files, arrived, boot_id.len() as u64, was_there))
        };
        let (files, arrived, boot_id_len, was_there) =
            open().map_err(cannot("write to", folder))?;
        let nearby = others.iter().filter_map(|other| chunks_in(other)).flatten().collect();
        let folder = folder.into();
        Ok(Self { folder, manifest, pieces, was_there, files, arrived, boot_id_len, nearby })
    }

    /// Writes one piece, and only ever bytes that have been verified.
    pub(crate) fn fetch(&self, store: &Store, index: usize) -> Result<()> {
        let Piece { file, offset, len, ref hash } = self.pieces[index];
        let copied = self.nearby.get(hash).and_then(|(file, offset)| {
            let mut bytes = vec![0; len];
            let is_read = file.read_exact_at(&mut bytes, *offset).is_ok();
            (is_read && Hash::of(&bytes) == *hash).then_some(bytes)
        });
        let bytes = copied.map_or_else(|| store.chunk(hash, len), Ok)?;
        if bytes.len() != len {
            let flaw =
                format!("its manifest is malformed: chunk {hash} is too short for its place");
            return Err(store.blame(crate::Error::new(flaw)));
        }
        sparse::write(&self.files[file], &bytes, offset)
            .and_then(|()| self.arrived.write_all_at(&[1], self.boot_id_len + index as u64))
            .map_err(cannot("write to", &self.folder))
    }

    /// Once every piece is there, makes the folder a snapshot that outlasts a power cut.
    pub(crate) fn finish(&self) -> Result<()> {
        if Self::is_finished(&self.folder) {
            return Ok(());
        }
        let sync = |path: &Path| File::open(path)?.sync_all();
        let finish = || {
            // A sync that fails may have lost any of the writes, and the next would not say so.
            let synced = self.files.iter().try_for_each(File::sync_all);
            synced.inspect_err(|_| drop(fs::remove_file(self.folder.join(ARRIVED))))?;
            sync(&self.folder.join(MANIFEST))?;
            sync(&self.folder)?;
            fs::rename(self.folder.join(MEMORY_ARRIVING), self.folder.join(MEMORY))?;
            self.folder.ancestors().take(2).try_for_each(sync)
        };
        finish().map_err(cannot("write to", &self.folder))
    }
}

pub(crate) fn read_manifest(folder: &Path) -> Result<Manifest> {
    let path = folder.join(MANIFEST);
    Manifest::parse(&fs::read(&path).map_err(cannot("read", &path))?)
}

fn chunks_in(folder: &Path) -> Option<Places> {
    let manifest = read_manifest(folder).ok()?;
    let files = manifest.files.iter().map(|it| File::open(folder.join(&it.name)).map(Arc::new));
    let files = files.collect::<io::Result<Vec<_>>>().ok()?;
    Some(manifest.pieces().map(|it| (it.hash, (files[it.file].clone(), it.offset))).collect())
}

/// Refuses a link to one.
pub(crate) fn open_folder(path: &Path) -> io::Result<File> {
    open_unless_link(path, OFlags::DIRECTORY)
}

fn create(path: &Path) -> io::Result<File> {
    open_unless_link(path, OFlags::RDWR | OFlags::CREATE)
}

fn open_unless_link(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::from(0o600))?.into())
}
