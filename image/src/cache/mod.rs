//! The cache's directories, and the locks that make them safe to share and to abandon.
//!
//! ```text
//! entries/SLOT/KEY/      a finished result, which never changes; its users share a lock on it
//! entries/SLOT/current   a symlink to the newest KEY
//! work/SLOT/             where the next result is made; its lock is the right to change the slot
//! names/NAME             the configuration and the layers of the image that has a name
//! ```
//!
//! A slot stands for a source, and a key for one state of that source. The cache may have been
//! given a directory with other files in it, and removes only what it made.

mod contents;
mod layers;
pub(crate) mod names;

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::layers::Layer;
pub(crate) use self::layers::{LayerId, ids_of};
use crate::digest::Key;
use crate::error::Context;
use crate::{Error, seal};

const ENTRIES: &str = "entries";
const WORK: &str = "work";
const WORK_MARK: &str = "calve-work";
const CURRENT: &str = "current";
const RECORD: &str = "record.json";

/// A directory of root disks, layers and initramfs archives, which any number of processes can share.
#[derive(Clone, Debug)]
pub struct Cache {
    dir: PathBuf,
}

impl Cache {
    /// Uses `dir`, which is created if it is missing and made private to its owner.
    pub fn new(dir: impl AsRef<Path>) -> Result<Self, Error> {
        let dir = dir.as_ref();
        Self::open(dir).map_err(|cause| Error::new(format!("use the cache {dir:?}"), cause))
    }

    fn open(dir: &Path) -> io::Result<Self> {
        create_directory(dir)?;
        let stat = fs::metadata(dir)?;
        if stat.uid() != rustix::process::geteuid().as_raw() {
            let reason =
                format!("it belongs to user {}; choose a directory of your own", stat.uid());
            return Err(io::Error::new(ErrorKind::PermissionDenied, reason));
        }
        if stat.mode() & 0o077 != 0 {
            fs::set_permissions(dir, Permissions::from_mode(0o700))?;
        }
        Ok(Self { dir: dir.canonicalize()? })
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// The slot for the results made from `source`. Every use of the cache starts here, and so this
    /// also clears away the work of processes that were killed.
    pub(crate) fn slot(&self, source: Key) -> Slot {
        for work in keyed_paths(&self.dir.join(WORK)) {
            let is_empty = || fs::read_dir(&work).is_ok_and(|mut files| files.next().is_none());
            if work.join(WORK_MARK).exists() || is_empty() {
                self.slot_named(work.file_name().unwrap_or_default()).clean_up();
            }
        }
        self.slot_named(source.finish())
    }

    fn slot_named(&self, name: impl AsRef<Path>) -> Slot {
        Slot { dir: self.dir.join(ENTRIES).join(&name), work: self.dir.join(WORK).join(&name) }
    }
}

pub(crate) struct Slot {
    dir: PathBuf,
    work: PathBuf,
}

impl Slot {
    /// The entry that was published last.
    pub(crate) fn current(&self) -> Option<Entry> {
        let key = fs::read_link(self.dir.join(CURRENT)).ok()?;
        let entry = Entry(Lock::take(&self.dir.join(key), File::lock_shared).ok()??);
        // This only tells `calve prune` of the use.
        let _ = entry.0.directory.set_modified(SystemTime::now());
        if self.stale().next().is_some() {
            self.clean_up();
        }
        Some(entry)
    }

    /// Waits until nobody else works on this slot.
    pub(crate) fn lock(&self, on_wait: &mut dyn FnMut()) -> io::Result<Work<'_>> {
        loop {
            let wait = |directory: &File| match directory.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    on_wait();
                    directory.lock()
                }
                other => Ok(other?),
            };
            if let Some(work) = self.work(wait).with_context(|| self.work.display())? {
                return Ok(work);
            }
        }
    }

    fn work(&self, lock: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Option<Work<'_>>> {
        create_directory(self.work.parent().unwrap_or(&self.work))?;
        match DirBuilder::new().mode(0o700).create(&self.work) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let Some(lock) = Lock::take(&self.work, lock)? else { return Ok(None) };
        let work = Work { slot: self, _lock: lock };
        File::create(self.work.join(WORK_MARK))?;
        empty_work(&self.work)?;
        Ok(Some(work))
    }

    /// Removes the slot's stale entries and scratch files, unless another process is working on it.
    fn clean_up(&self) {
        let _ = self.work(|directory| Ok(directory.try_lock()?));
    }

    fn stale(&self) -> impl Iterator<Item = PathBuf> {
        let current = fs::read_link(self.dir.join(CURRENT)).unwrap_or_default();
        keyed_paths(&self.dir).filter(move |path| path.file_name() != current.file_name())
    }
}

/// The exclusive lock on a slot, and a scratch directory that is removed when this is dropped.
pub(crate) struct Work<'a> {
    slot: &'a Slot,
    _lock: Lock,
}

impl Work<'_> {
    pub(crate) fn scratch(&self) -> &Path {
        &self.slot.work
    }

    pub(crate) fn create(&self, name: &str) -> io::Result<File> {
        let path = self.scratch().join(name);
        File::create_new(&path).with_context(|| path.display())
    }

    /// Makes the scratch file `name` and `record` the slot's current entry.
    pub(crate) fn publish(
        self,
        key: &str,
        name: &str,
        record: &impl Serialize,
    ) -> io::Result<Entry> {
        let (draft, place) = (self.scratch().join("entry"), self.slot.dir.join(key));
        create_directory(&draft)?;
        fs::rename(self.scratch().join(name), draft.join(name))?;
        fs::write(draft.join(RECORD), serde_json::to_vec(record)?)?;
        for file in [name, RECORD] {
            fs::set_permissions(draft.join(file), Permissions::from_mode(0o444))?;
            File::open(draft.join(file))?.sync_all()?;
        }
        seal::create(&draft, &[name, RECORD])?;
        File::open(&draft)?.sync_all()?;
        create_directory(&self.slot.dir)?;

        // The key is taken if the source went back to a state that is still in use, or if its
        // entry is damaged.
        if !seal::is_intact(&place) {
            let _ = fs::remove_dir_all(&place);
            fs::rename(&draft, &place)?;
        }
        symlink(key, self.scratch().join(CURRENT))?;
        fs::rename(self.scratch().join(CURRENT), self.slot.dir.join(CURRENT))?;
        File::open(&self.slot.dir)?.sync_all()?;
        let lock = Lock::take(&place, File::lock_shared)?;
        lock.map(Entry).ok_or(ErrorKind::NotFound).with_context(|| place.display())
    }
}

impl Drop for Work<'_> {
    fn drop(&mut self) {
        // Whatever cannot be removed now is found again by a later run.
        for stale in self.slot.stale() {
            if let Ok(Some(_unused)) = Lock::take(&stale, |directory| Ok(directory.try_lock()?)) {
                let _ = fs::remove_dir_all(&stale);
            }
        }
        let _ = empty_work(self.scratch()).and_then(|()| fs::remove_dir_all(self.scratch()));
    }
}

/// A finished result, which stays in the cache for as long as this lives.
#[derive(Debug)]
pub(crate) struct Entry(Lock);

impl Entry {
    pub(crate) fn has_key(&self, key: &str) -> bool {
        self.0.path.ends_with(key)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path.join(name)
    }

    /// What was published with the file `name`, if both are still as they were.
    pub(crate) fn record<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        if !(self.path(name).exists() && seal::is_intact(&self.0.path)) {
            return None;
        }
        serde_json::from_slice(&fs::read(self.path(RECORD)).ok()?).ok()
    }
}

/// A lock on a directory, which the kernel releases if the process dies.
#[derive(Debug)]
struct Lock {
    directory: File,
    path: PathBuf,
}

impl Lock {
    /// `None` if the directory was removed before the lock was granted.
    fn take(path: &Path, lock: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Option<Self>> {
        let directory = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        match lock(&directory) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(None),
            other => other?,
        }
        let locked = directory.metadata()?.ino();
        let still_there = fs::metadata(path).is_ok_and(|stat| stat.ino() == locked);
        Ok(still_there.then(|| Self { directory, path: path.into() }))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked has yet to exec.
        let _ = self.directory.unlock();
    }
}

fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The paths in `dir` that are named as slots and keys are.
fn keyed_paths(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| Key::is_name(&entry.file_name())).map(|entry| entry.path())
}

/// Removes all in a work directory but its mark, so that a kill leaves it marked.
fn empty_work(work: &Path) -> io::Result<()> {
    for entry in fs::read_dir(work)? {
        let path = entry?.path();
        if !path.ends_with(WORK_MARK) {
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path))?;
        }
    }
    Ok(())
}
