//! The snapshots that this host has from stores: a directory for each, named by its manifest's
//! hash.
//!
//! Whoever uses one holds a shared lock on its memory file, and its page server holds the lock on
//! the directory. They are added and removed under the lock on the cache. A directory counts as one
//! of them only if it has a seal, or the manifest that its name promises.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use calve_snapshot::directory::{DirectoryReader, MEMORY, MEMORY_ARRIVING};

use crate::directory::{self, MANIFEST, read_manifest};
use crate::entry::is_locked;
use crate::error::cannot;
use crate::hash::Hash;
use crate::{Entry, Error, Result, Store, manifest, seal, settings};

/// How many snapshots are searched for the chunks of a new one.
const RECENT: usize = 4;

/// A directory of snapshots, with a limit on its size.
#[derive(Debug)]
pub struct Cache {
    directory: PathBuf,
    limit: u64,
}

impl Cache {
    /// The cache in `directory`, which is created on first use. `CALVE_CACHE_SIZE` limits it.
    pub fn from_env(directory: PathBuf) -> Result<Self> {
        Ok(Self::new(directory, settings::cache_limit()?))
    }

    /// The same, for a caller that adds nothing to it.
    pub fn without_limit(directory: PathBuf) -> Self {
        Self::new(directory, u64::MAX)
    }

    pub(crate) fn new(directory: PathBuf, limit: u64) -> Self {
        Self { directory, limit }
    }

    /// Finds the snapshot that the store's name points to, or else makes space for it. An entry
    /// that has been damaged is started afresh.
    pub fn entry(&self, store: &Store) -> Result<Entry> {
        let hash = store.resolve()?;
        let directory = self.directory.join(hash.as_str());
        let mut lock = self.lock()?;
        if !is_usable(&directory, &hash) {
            // Clones that map its files keep them.
            directory::remove(&directory).map_err(cannot("remove", &directory))?;
            drop(lock);
            let (manifest, json) = store.manifest(&hash)?;
            lock = self.lock()?;
            if !is_usable(&directory, &hash) {
                let bytes = manifest.bytes() + json.len() as u64;
                self.evict_for(bytes).map_err(|error| store.with_location(error))?;
                directory::prepare(&directory, &json)?;
            }
        }
        let in_use = DirectoryReader::open(&directory)?.cached_memory()?;
        let _ =
            File::open(&directory).and_then(|directory| directory.set_modified(SystemTime::now()));
        drop(lock);
        Ok(Entry::new(store.location().clone(), directory, in_use))
    }

    /// The directory of the snapshot that the store's name points to, if all of it has arrived.
    pub fn find(&self, store: &Store) -> Result<Option<PathBuf>> {
        let directory = self.directory.join(store.resolve()?.as_str());
        let is_finished = directory.exists() && !directory.join(MEMORY_ARRIVING).exists();
        Ok(is_finished.then_some(directory))
    }

    /// Whether `path` is the directory of one of a cache's snapshots.
    pub fn is_entry(path: &Path) -> bool {
        hash_in_name(path)
            .is_some_and(|it| seal::exists(path) || directory::has_manifest(path, &it))
    }

    /// Reads every byte of one of a cache's snapshots. After a failure, so does its next use.
    pub fn verify(path: &Path) -> Result<()> {
        let hash = hash_in_name(path)
            .ok_or_else(|| Error::invalid_input(format!("{path:?} is not a cache entry")))?;
        if !directory::is_finished(path) && directory::has_memory(path) {
            return Err(Error::other(format!("{path:?} has not all arrived; pull it first")));
        }
        directory::verify(path, &hash).inspect_err(|_| seal::invalidate(path))
    }

    /// The directory of each snapshot, and whether it is in use. Its modification time is that of
    /// its last use.
    pub fn contents(&self) -> io::Result<Vec<(PathBuf, bool)>> {
        let _lock = self.lock_directory()?;
        Ok(self.all().into_iter().map(|path| (path.clone(), is_in_use(&path))).collect())
    }

    /// Removes one of [`Self::contents`] unless it is in use, and returns whether it did.
    pub fn remove_if_idle(&self, path: &Path) -> io::Result<bool> {
        let _lock = self.lock_directory()?;
        if !Self::is_entry(path) || is_in_use(path) {
            return Ok(false);
        }
        directory::remove(path).map(|()| true)
    }

    fn lock(&self) -> Result<File> {
        self.lock_directory().map_err(cannot("use the cache", &self.directory))
    }

    fn lock_directory(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let directory = File::open(&self.directory)?;
        directory.lock().map(|()| directory)
    }

    /// The directories that are named as its snapshots are.
    fn hashed_paths(&self) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let entries = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        entries.map(|entry| entry.path()).filter(|path| hash_in_name(path).is_some())
    }

    /// Its snapshots, the most recently used first.
    fn all(&self) -> Vec<PathBuf> {
        let mut all: Vec<_> = self.hashed_paths().filter(|path| Self::is_entry(path)).collect();
        all.sort_by_cached_key(|directory| {
            Reverse(directory.metadata().and_then(|it| it.modified()).ok())
        });
        all
    }

    pub(crate) fn recent(&self) -> Vec<PathBuf> {
        self.all().into_iter().filter(|it| directory::is_finished(it)).take(RECENT).collect()
    }

    /// Removes idle snapshots until `bytes` more fit. If they cannot fit, it removes none.
    fn evict_for(&self, bytes: u64) -> Result<()> {
        // A kill can leave an entry's directory empty, and this removes no other kind.
        for path in self.hashed_paths() {
            let _ = fs::remove_dir(path);
        }
        let (busy, idle): (Vec<_>, Vec<_>) =
            self.all().into_iter().partition(|directory| is_in_use(directory));
        let in_use: u64 = busy.iter().map(|directory| size(directory)).sum();
        let mut taken = in_use + bytes;
        if taken > self.limit {
            let [bytes, limit, in_use] = [bytes, self.limit, in_use].map(|it| it.div_ceil(1 << 20));
            return Err(Error::new(
                ErrorKind::StorageFull,
                format!(
                    "it needs {bytes} MiB, and the cache has {limit} MiB, of which {in_use} are in use; \
                 raise CALVE_CACHE_SIZE"
                ),
            ));
        }
        for directory in idle {
            taken += size(&directory);
            if taken > self.limit || !directory::has_memory(&directory) {
                directory::remove(&directory).map_err(cannot("remove", &directory))?;
            }
        }
        Ok(())
    }
}

fn hash_in_name(path: &Path) -> Option<Hash> {
    path.file_name()?.to_str()?.to_owned().try_into().ok()
}

/// Whether `directory` has the snapshot with this hash, or the start of it. The page server checks
/// the files of one that is unfinished.
fn is_usable(directory: &Path, hash: &Hash) -> bool {
    if !directory::is_finished(directory) {
        return directory::has_memory(directory) && directory::has_manifest(directory, hash);
    }
    if seal::matches(directory) {
        return true;
    }
    // Through a second name, such as calve 0.1 gave to a disk, a file could change under a clone.
    // Saved states give the RAM and the disks of a sealed entry such names, and only read them.
    let is_in_saved_state =
        |name: String| (name == MEMORY || manifest::is_disk(&name)) && seal::exists(directory);
    let is_intact = directory::linked_files(directory).all(is_in_saved_state)
        && directory::verify(directory, hash).is_ok();
    if is_intact {
        seal::write(directory);
    }
    is_intact
}

/// The disk space that a snapshot takes, or will take once it has arrived.
pub(crate) fn size(directory: &Path) -> u64 {
    if !directory::is_finished(directory) {
        let json_len = directory.join(MANIFEST).metadata().map_or(0, |file| file.len());
        return json_len + read_manifest(directory).map_or(0, |manifest| manifest.bytes());
    }
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

/// A page server does not count: with no user left, it is about to exit.
fn is_in_use(directory: &Path) -> bool {
    // NFS gives an exclusive lock only on a file that is open for writing.
    let open = |name| File::options().read(true).write(true).open(directory.join(name));
    open(MEMORY_ARRIVING).or_else(|_| open(MEMORY)).is_ok_and(|memory| is_locked(&memory))
}
