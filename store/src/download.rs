//! Fills a directory, a chunk at a time, until it is a snapshot. One process writes it at a time.
//!
//! A later process resumes where an earlier one stopped. It trusts the files only if their seal
//! matches, and otherwise reads them back.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use calve_snapshot::directory::{MEMORY, MEMORY_ARRIVING};
use calve_snapshot::sparse;
use rustix::fs::{SeekFrom, seek};

use crate::directory::{self, ARRIVED, MANIFEST, create_file, read_manifest};
use crate::error::cannot;
use crate::hash::Hash;
use crate::manifest::{Manifest, Piece};
use crate::{Error, Result, Store, audit, seal};

/// For each chunk, a file and an offset.
type LocalChunks = HashMap<Hash, (Arc<File>, u64)>;
/// A file's length and the time of its last write.
type Stamp = (u64, SystemTime);

pub(crate) struct Download {
    path: PathBuf,
    pub(crate) manifest: Manifest,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) files: Vec<File>,
    arrived: File,
    /// Where this host has chunks already, in other snapshots.
    local_chunks: LocalChunks,
    /// Its lock is held for each write.
    state: Mutex<WriteState>,
    /// How many writes have been synced. Its lock is held for each sync, because the kernel reports
    /// a lost write to only one caller.
    synced_writes: Mutex<u64>,
}

#[derive(Default)]
struct WriteState {
    /// For each piece, whether it has arrived.
    has_arrived: Vec<bool>,
    /// Each file's length and time after this process last wrote to it.
    stamps: Vec<Stamp>,
    /// Another process has written to a file since that was last read back.
    is_suspect: bool,
    writes: u64,
    unsynced_files: BTreeSet<usize>,
    /// Why nothing more may be served from these files.
    failure: Option<String>,
}

impl Download {
    /// Opens a prepared directory. Chunks that the finished ones in `others` have are copied from
    /// there.
    pub(crate) fn open(path: &Path, others: &[PathBuf]) -> Result<Self> {
        let (is_sealed, is_finished) = (seal::matches(path), directory::is_finished(path));
        let manifest = read_manifest(path)?;
        let open = || {
            let (mut files, memory) =
                (Vec::new(), if is_finished { MEMORY } else { MEMORY_ARRIVING });
            for listing in &manifest.files {
                let name = if listing.name == MEMORY { memory } else { &listing.name };
                let file = create_file(&path.join(name))?;
                if file.metadata()?.len() != listing.bytes {
                    file.set_len(listing.bytes)?;
                }
                files.push(file);
            }
            Ok((files, create_file(&path.join(ARRIVED))?, fs::read(path.join(ARRIVED))?))
        };
        let (files, arrived, marks) = open().map_err(cannot("write to", path))?;
        let download = Self {
            path: path.into(),
            pieces: manifest.pieces().collect(),
            manifest,
            files,
            arrived,
            local_chunks: others.iter().filter_map(|other| chunks_in(other)).flatten().collect(),
            state: Mutex::default(),
            synced_writes: Mutex::default(),
        };
        let is_marked = |index| is_finished || marks.get(index) == Some(&1);
        let mut has_arrived: Vec<_> = (0..download.pieces.len()).map(is_marked).collect();
        if !is_sealed {
            download.repair(&mut has_arrived).map_err(cannot("write to", path))?;
        }
        let stamps = download.files.iter().map(stamp).collect::<io::Result<_>>();
        let stamps = stamps.map_err(cannot("read", path))?;
        *download.state() = WriteState { has_arrived, stamps, ..WriteState::default() };
        Ok(download)
    }

    /// Reads back what an earlier process left, forgets the pieces that are wrong, and zeroes any
    /// data outside the pieces.
    fn repair(&self, has_arrived: &mut [bool]) -> io::Result<()> {
        for index in audit::damaged_pieces(&self.files, &self.pieces, has_arrived) {
            has_arrived[index] = false;
        }
        let has_pieces = has_arrived.contains(&true);
        for (file, listing) in self.files.iter().zip(&self.manifest.files) {
            let stray = audit::stray_chunks(file, listing, self.manifest.chunk_bytes)?;
            for chunk in &stray {
                file.write_all_at(&vec![0; (chunk.end - chunk.start) as usize], chunk.start)?;
            }
            if has_pieces || !stray.is_empty() {
                file.sync_data().inspect_err(|_| self.forget_pieces())?;
            }
        }
        self.arrived.write_all_at(&Vec::from_iter(has_arrived.iter().map(|&it| u8::from(it))), 0)
    }

    /// After a sync has failed, the page cache can show bytes that the disk lacks.
    fn forget_pieces(&self) {
        let _ = fs::remove_file(self.path.join(ARRIVED));
    }

    fn state(&self) -> MutexGuard<'_, WriteState> {
        self.state.lock().expect("no thread panics while it holds the lock")
    }

    fn synced_writes(&self) -> MutexGuard<'_, u64> {
        self.synced_writes.lock().expect("no thread panics while it holds the lock")
    }

    pub(crate) fn file_with_inode(&self, inode: u64) -> Option<usize> {
        self.files.iter().position(|file| file.metadata().is_ok_and(|it| it.ino() == inode))
    }

    /// For each piece, whether it has arrived.
    pub(crate) fn arrivals(&self) -> Vec<bool> {
        self.state().has_arrived.clone()
    }

    /// Writes one piece, and only ever bytes that have been verified.
    pub(crate) fn fetch(&self, store: &Store, index: usize) -> Result<()> {
        self.check_health()?;
        self.write(index, &self.get(store, index)?).map_err(cannot("write to", &self.path))
    }

    fn get(&self, store: &Store, index: usize) -> Result<Vec<u8>> {
        let piece = &self.pieces[index];
        let place = self.local_chunks.get(&piece.hash);
        let copied = place.and_then(|(file, offset)| audit::read_piece(file, *offset, piece));
        copied.map_or_else(|| store.piece(piece), Ok)
    }

    fn write(&self, index: usize, bytes: &[u8]) -> io::Result<()> {
        let Piece { file: number, offset, .. } = self.pieces[index];
        let (file, mut state) = (&self.files[number], self.state());
        state.is_suspect |= stamp(file)? != state.stamps[number];
        let written = match seek(file, SeekFrom::Data(offset)) {
            Ok(data) if data < offset + bytes.len() as u64 => file.write_all_at(bytes, offset),
            _ => sparse::write(file, bytes, offset),
        };
        state.stamps[number] = stamp(file)?;
        written?;
        state.unsynced_files.insert(number);
        state.writes += 1;
        self.arrived.write_all_at(&[1], index as u64)?;
        state.has_arrived[index] = true;
        Ok(())
    }

    /// Makes all that has arrived durable. Callers that wait meanwhile share the next sync.
    pub(crate) fn sync(&self) -> Result<()> {
        let wanted = self.state().writes;
        let mut synced_writes = self.synced_writes();
        if *synced_writes < wanted {
            let mut state = self.state();
            let (writes, files) = (state.writes, std::mem::take(&mut state.unsynced_files));
            drop(state);
            if let Err(cause) = self.sync_files(files) {
                self.state().failure = Some(cannot("write to", &self.path)(cause).to_string());
            }
            *synced_writes = writes;
        }
        self.check_health()
    }

    fn sync_files(&self, numbers: impl IntoIterator<Item = usize>) -> io::Result<()> {
        let synced = numbers.into_iter().try_for_each(|number| self.files[number].sync_data());
        synced.inspect_err(|_| self.forget_pieces())
    }

    /// Fails once the disk has lost a write, or [`Self::confirm`] has failed.
    pub(crate) fn check_health(&self) -> Result<()> {
        self.state().failure.clone().map_or(Ok(()), |reason| Err(Error::other(reason)))
    }

    /// Fails if another process has removed a file or damaged what has arrived. The files are read
    /// only if one was written to.
    pub(crate) fn confirm(&self) -> Result<()> {
        let mut state = self.state();
        if state.failure.is_none() && !self.is_intact(&mut state).unwrap_or(false) {
            state.failure = Some(format!(
                "something else changed {:?} during the download; run the command again",
                self.path
            ));
        }
        drop(state);
        self.check_health()
    }

    fn is_intact(&self, state: &mut WriteState) -> io::Result<bool> {
        let stamps = self.files.iter().map(stamp).collect::<io::Result<Vec<_>>>()?;
        let is_suspect = state.is_suspect || stamps != state.stamps;
        for (file, listing) in self.files.iter().zip(&self.manifest.files) {
            let own = file.metadata()?;
            let is_at =
                |name: &str| self.path.join(name).metadata().is_ok_and(|it| it.ino() == own.ino());
            // In this order, because the first is renamed to the second.
            let is_in_place =
                listing.name == MEMORY && is_at(MEMORY_ARRIVING) || is_at(&listing.name);
            if !is_in_place || own.len() != listing.bytes {
                return Ok(false);
            }
            if is_suspect
                && !audit::stray_chunks(file, listing, self.manifest.chunk_bytes)?.is_empty()
            {
                return Ok(false);
            }
        }
        if is_suspect
            && !audit::damaged_pieces(&self.files, &self.pieces, &state.has_arrived).is_empty()
        {
            return Ok(false);
        }
        (state.stamps, state.is_suspect) = (stamps, false);
        Ok(true)
    }

    /// Once every piece is there, makes the directory a snapshot that outlasts a power cut.
    pub(crate) fn finish(&self) -> Result<()> {
        self.sync()?;
        self.confirm()?;
        if directory::is_finished(&self.path) {
            return Ok(());
        }
        let sync = |path: &Path| File::open(path)?.sync_all();
        let finish = || {
            self.files.iter().try_for_each(File::sync_all).inspect_err(|_| self.forget_pieces())?;
            sync(&self.path.join(MANIFEST))?;
            sync(&self.path)?;
            fs::rename(self.path.join(MEMORY_ARRIVING), self.path.join(MEMORY))?;
            self.path.ancestors().take(2).try_for_each(sync)
        };
        finish().map_err(cannot("write to", &self.path))
    }

    /// Spares the next process from reading back the pieces. No write is made while the result
    /// lives.
    pub(crate) fn seal(&self) -> impl Sized {
        let (_no_other_sync, mut state) = (self.synced_writes(), self.state());
        if state.failure.is_none()
            && self.sync_files(std::mem::take(&mut state.unsynced_files)).is_ok()
            && self.is_intact(&mut state).unwrap_or(false)
        {
            seal::write(&self.path);
        }
        state
    }
}

fn stamp(file: &File) -> io::Result<Stamp> {
    let stat = file.metadata()?;
    Ok((stat.len(), stat.modified()?))
}

fn chunks_in(path: &Path) -> Option<LocalChunks> {
    let manifest = read_manifest(path).ok()?;
    let files = manifest.files.iter().map(|it| File::open(path.join(&it.name)).map(Arc::new));
    let files = files.collect::<io::Result<Vec<_>>>().ok()?;
    Some(manifest.pieces().map(|it| (it.hash, (files[it.file].clone(), it.offset))).collect())
}
