//! What the cache holds, and the removal of what nothing uses. Neither needs any free disk space.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{CURRENT, Cache, ENTRIES, Lock, WORK, WORK_MARK, empty_work, keyed_paths};

impl Cache {
    /// The directory of each root disk, layer, note and initramfs, and of each conversion that has
    /// not ended. Its modification time is that of its last use.
    pub fn contents(&self) -> Vec<PathBuf> {
        let entries = keyed_paths(&self.dir.join(ENTRIES)).flat_map(|slot| keyed_paths(&slot));
        let work = keyed_paths(&self.dir.join(WORK)).filter(|work| work.join(WORK_MARK).exists());
        let is_directory = |path: &PathBuf| path.symlink_metadata().is_ok_and(|it| it.is_dir());
        entries.chain(work).filter(is_directory).collect()
    }

    /// Whether a command, a sandbox or a built image is using one of [`Self::contents`].
    pub fn is_in_use(&self, path: &Path) -> bool {
        matches!(self.lock_if_idle(path), Ok(None))
    }

    /// Removes one of [`Self::contents`] unless it is in use, and returns whether it did.
    pub fn remove_if_idle(&self, path: &Path) -> io::Result<bool> {
        let Some(_lock) = self.lock_if_idle(path)? else { return Ok(false) };
        if path.starts_with(self.dir.join(WORK)) {
            return empty_work(path).and_then(|()| fs::remove_dir_all(path)).map(|()| true);
        }
        remove_entry(path).map(|()| true)
    }

    /// Removes an entry even if a sandbox has its file open. What stays can be pruned later.
    pub(super) fn remove_unless_held(&self, path: &Path) {
        if let Ok(Some(_lock)) = self.lock_unless_held(path) {
            let _ = remove_entry(path);
        }
    }

    fn lock_if_idle(&self, path: &Path) -> io::Result<Option<Lock>> {
        let lock = self.lock_unless_held(path)?;
        // A sandbox holds a lock on its root disk.
        let mut files = fs::read_dir(path).into_iter().flatten().flatten();
        let is_open = files.any(|file| file.path().is_file() && is_locked(&file.path()));
        Ok(lock.filter(|_| !is_open))
    }

    fn lock_unless_held(&self, path: &Path) -> io::Result<Option<Lock>> {
        let lock = match Lock::take(path, |directory| Ok(directory.try_lock()?)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            lock => lock?,
        };
        // A conversion may be about to publish this very entry again.
        let slot = path.parent().and_then(Path::file_name).unwrap_or_default();
        let is_being_replaced = is_locked(&self.dir.join(WORK).join(slot));
        // A build holds its layers until it has named them, so the names are read under the lock.
        Ok(lock.filter(|_| !is_being_replaced && !self.is_built_layer(path)))
    }
}

fn is_locked(path: &Path) -> bool {
    let locked = Lock::take(path, |directory| Ok(directory.try_lock()?));
    locked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

fn remove_entry(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path)?;
    let current = path.with_file_name(CURRENT);
    if !current.exists() {
        // A link that leads nowhere, and an empty slot, do no harm if they stay.
        let _ = fs::remove_file(current);
        let _ = path.parent().map(fs::remove_dir);
    }
    Ok(())
}
