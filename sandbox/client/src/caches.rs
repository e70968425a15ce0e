//! What the home's caches hold, and its removal.
//!
//! A new kind needs a variant of [`CacheKind`], a place in [`CacheKind::ALL`], and a [`Contents`].

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use calve_home::saved::{Place, SavedStates};

use crate::error::{During, from_image, from_protocol};
use crate::{Home, Result};

/// One of the caches in a [`Home`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheKind {
    /// Root disks that were converted from directories, archives and registries, and initramfs
    /// archives.
    Images,
    /// Snapshots that came from stores.
    Snapshots,
    /// The working sets that calve has learned from clones.
    WorkingSets,
    /// The checkpoints of every sandbox. Unlike the others, they cannot be made again.
    Checkpoints,
}

/// One image, snapshot, working set or checkpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheEntry {
    /// The cache that it is in.
    pub kind: CacheKind,
    /// Its directory, whose layout may change in any release.
    pub path: PathBuf,
    /// The disk space that it takes.
    pub bytes: u64,
    /// When it was last used.
    pub last_used: SystemTime,
    /// Whether a sandbox or a command was using it when it was listed.
    pub is_in_use: bool,
}

impl CacheKind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Images, Self::Snapshots, Self::WorkingSets, Self::Checkpoints];

    /// The name by which `calve df` and `calve prune` know it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Images => "images",
            Self::Snapshots => "snapshots",
            Self::WorkingSets => "working-sets",
            Self::Checkpoints => "checkpoints",
        }
    }
}

impl Home {
    /// What one cache holds on this host, the least recently used first. Files that calve did not
    /// put there are left out.
    pub fn cached(&self, kind: CacheKind) -> Result<Vec<CacheEntry>> {
        if kind == CacheKind::Checkpoints {
            return self.prune_checkpoints(|_| false).map(|(kept, _)| kept);
        }
        let Some(contents) = self.contents(kind)? else { return Ok(Vec::new()) };
        let mut entries = Vec::new();
        for (path, is_in_use) in contents.list()? {
            let last_used = match path.metadata().and_then(|it| it.modified()) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                time => time.during(|| format!("read {path:?}"))?,
            };
            entries.push(CacheEntry { kind, bytes: disk_space(&path), path, last_used, is_in_use });
        }
        entries.sort_by_key(|entry| entry.last_used);
        Ok(entries)
    }

    /// Removes the entries of one cache that nothing is using and that `is_chosen` accepts, and
    /// returns them. It is safe while sandboxes start and run, and needs no free disk space.
    ///
    /// ```no_run
    /// use calve_sandbox::{CacheKind, Home};
    ///
    /// let removed = Home::from_env()?.prune(CacheKind::Images, |entry| entry.bytes > 1 << 30)?;
    /// println!("removed {} large images", removed.len());
    /// # Ok::<(), calve_sandbox::Error>(())
    /// ```
    pub fn prune(
        &self,
        kind: CacheKind,
        mut is_chosen: impl FnMut(&CacheEntry) -> bool,
    ) -> Result<Vec<CacheEntry>> {
        if kind == CacheKind::Checkpoints {
            return self.prune_checkpoints(is_chosen).map(|(_, removed)| removed);
        }
        let Some(contents) = self.contents(kind)? else { return Ok(Vec::new()) };
        let mut removed = Vec::new();
        for entry in self.cached(kind)? {
            if !entry.is_in_use && is_chosen(&entry) && contents.remove_if_idle(&entry.path)? {
                removed.push(entry);
            }
        }
        Ok(removed)
    }

    /// Returns the checkpoints that are kept, and those that are removed.
    fn prune_checkpoints(
        &self,
        mut is_chosen: impl FnMut(&CacheEntry) -> bool,
    ) -> Result<(Vec<CacheEntry>, Vec<CacheEntry>)> {
        let (registry, mut kept, mut removed) = (self.registry()?, Vec::new(), Vec::new());
        let mut prune = || {
            for record in registry.list()? {
                let Some((directory, _)) = registry.find(&record.info.name)? else { continue };
                let Some(mut states) = SavedStates::open(&directory)? else { continue };
                for (tag, summary) in states.checkpoints()? {
                    let entry = CacheEntry {
                        kind: CacheKind::Checkpoints,
                        path: states.path_of(Place::Checkpoint(&tag))?,
                        bytes: summary.stored_bytes,
                        last_used: summary.created,
                        is_in_use: false,
                    };
                    if !is_chosen(&entry) {
                        kept.push(entry);
                        continue;
                    }
                    states = states.locked()?;
                    removed.extend(states.delete(Place::Checkpoint(&tag))?.then_some(entry));
                }
            }
            Ok(())
        };
        prune().map_err(from_protocol)?;
        kept.sort_by_key(|entry| entry.last_used);
        Ok((kept, removed))
    }

    /// `None` if that cache has never been used.
    fn contents(&self, kind: CacheKind) -> Result<Option<Box<dyn Contents>>> {
        let directory = self.cache_of(kind.name());
        if !directory.try_exists().during(|| format!("read {directory:?}"))? {
            return Ok(None);
        }
        Ok(Some(match kind {
            CacheKind::Images => Box::new(calve_image::Cache::new(directory).map_err(from_image)?),
            CacheKind::Snapshots => Box::new(calve_store::Cache::without_limit(directory)),
            CacheKind::WorkingSets => Box::new(WorkingSets(directory)),
            CacheKind::Checkpoints => return Ok(None),
        }))
    }
}

/// A cache, as the directories of its entries.
trait Contents {
    /// Each entry, and whether it is in use.
    fn list(&self) -> Result<Vec<(PathBuf, bool)>>;

    /// Returns whether it removed the entry, which may have come into use since it was listed.
    fn remove_if_idle(&self, path: &Path) -> Result<bool>;
}

impl Contents for calve_image::Cache {
    fn list(&self) -> Result<Vec<(PathBuf, bool)>> {
        Ok(self.contents().into_iter().map(|path| (path.clone(), self.is_in_use(&path))).collect())
    }

    fn remove_if_idle(&self, path: &Path) -> Result<bool> {
        Self::remove_if_idle(self, path).during(|| format!("remove {path:?}"))
    }
}

impl Contents for calve_store::Cache {
    fn list(&self) -> Result<Vec<(PathBuf, bool)>> {
        self.contents().during(|| "read the cache of snapshots")
    }

    fn remove_if_idle(&self, path: &Path) -> Result<bool> {
        Self::remove_if_idle(self, path).during(|| format!("remove {path:?}"))
    }
}

/// It has a directory for each snapshot, which is named by its id and locked during an update.
struct WorkingSets(PathBuf);

impl WorkingSets {
    const ID_DIGITS: usize = 32;

    fn lock_if_idle(path: &Path) -> Option<File> {
        File::open(path).ok().filter(|directory| directory.try_lock().is_ok())
    }
}

impl Contents for WorkingSets {
    fn list(&self) -> Result<Vec<(PathBuf, bool)>> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.0).during(|| format!("read {:?}", self.0))?.flatten() {
            let name = entry.file_name().into_encoded_bytes();
            let is_id = name.len() == Self::ID_DIGITS && name.iter().all(u8::is_ascii_hexdigit);
            if is_id && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                // Closing is not enough while a child that another thread forked has yet to exec.
                let is_idle = Self::lock_if_idle(&entry.path()).map(|it| it.unlock()).is_some();
                found.push((entry.path(), !is_idle));
            }
        }
        Ok(found)
    }

    fn remove_if_idle(&self, path: &Path) -> Result<bool> {
        let Some(_lock) = Self::lock_if_idle(path) else { return Ok(false) };
        match fs::remove_dir_all(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            removed => removed.map(|()| true).during(|| format!("remove {path:?}")),
        }
    }
}

/// Of the files in a directory and below it. One that vanishes meanwhile takes none.
fn disk_space(directory: &Path) -> u64 {
    let mut bytes = 0;
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        bytes += match entry.metadata() {
            Ok(found) if found.is_dir() => disk_space(&entry.path()),
            found => found.map_or(0, |file| file.blocks() * 512),
        };
    }
    bytes
}
