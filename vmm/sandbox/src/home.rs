//! Where sandboxes are kept track of. There is no daemon: a sandbox lives while its supervisor
//! holds the lock on its folder, and whoever finds a folder unlocked may clear it away.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::error::{During, Error, Result};
use crate::folder::Folder;
use crate::record::{Info, Record};
use crate::sandbox::Sandbox;

const MAX_NAME_LEN: usize = 63;

/// The folders in which sandboxes and converted images are kept.
#[derive(Clone, Debug)]
pub struct Home {
    pub(crate) state: PathBuf,
    pub(crate) cache: PathBuf,
}

impl Home {
    /// Everything in one folder.
    pub fn at(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let state = std::path::absolute(folder).during(|| format!("resolve {folder:?}"))?;
        Ok(Self { cache: state.clone(), state })
    }

    /// `$CALVE_HOME`, or else `calve` in XDG's folders for state and for caches.
    pub fn from_env() -> Result<Self> {
        if let Some(folder) = std::env::var_os("CALVE_HOME").filter(|folder| !folder.is_empty()) {
            return Self::at(folder);
        }
        let folders = xdg_folder("XDG_STATE_HOME", ".local/state").zip(user_cache());
        let (state, cache) =
            folders.ok_or_else(|| Error::Config("set HOME or CALVE_HOME".into()))?;
        Ok(Self { state, cache })
    }

    /// Every sandbox, oldest first. This also clears away what killed processes left behind.
    pub fn list(&self) -> Result<Vec<Info>> {
        let folders = self.folders().during(|| format!("read {:?}", self.sandboxes()))?;
        let mut all: Vec<Info> = folders.filter_map(|it| Some(self.swept(&it)?.info)).collect();
        all.sort_by_key(|info| info.started);
        Ok(all)
    }

    /// Only clears away, and so need not read the records of those that run.
    pub(crate) fn sweep(&self) {
        let ended = self.folders().into_iter().flatten().filter(|folder| !folder.is_live());
        ended.for_each(|folder| drop(self.swept(&folder)));
    }

    fn folders(&self) -> io::Result<impl Iterator<Item = Folder>> {
        self.create()?;
        let entries = fs::read_dir(self.sandboxes())?;
        Ok(entries.filter_map(|entry| Folder::open(entry.ok()?.path()).ok()))
    }

    fn swept(&self, folder: &Folder) -> Option<Record> {
        let _lock = self.lock_to_clear(folder);
        folder.sweep()
    }

    /// Every start waits for this lock, so what may be large or on a hung mount goes first.
    fn lock_to_clear(&self, folder: &Folder) -> io::Result<File> {
        if !folder.is_live() {
            folder.remove_half_written();
        }
        self.lock(File::lock)
    }

    /// A handle to a sandbox that exists. Dropping it leaves the sandbox as it is.
    pub fn open(&self, name: &str) -> Result<Sandbox> {
        check_name(name)?;
        let (folder, record) = self.sweep_one(name).ok_or_else(|| Error::NotFound(name.into()))?;
        Ok(Sandbox::new(self.clone(), folder, record, None))
    }

    /// The sandbox of this name, once whatever was abandoned under it has been cleared away.
    pub(crate) fn sweep_one(&self, name: &str) -> Option<(Folder, Record)> {
        let folder = Folder::open(self.sandboxes().join(name)).ok()?;
        self.swept(&folder).map(|record| (folder, record))
    }

    /// Makes a sandbox's folder, locked for as long as the result lives.
    pub(crate) fn claim(&self, name: &str) -> Result<Folder> {
        let path = self.sandboxes().join(name);
        let create = || {
            // A sweep must not come between the folder and its lock.
            let _lock = self.lock(File::lock_shared)?;
            DirBuilder::new().mode(0o700).create(&path)?;
            let folder = Folder::open(path.clone())?;
            folder.handle.lock().map(|()| folder)
        };
        match create() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.sweep_one(name);
                create().map_err(|_| Error::AlreadyExists(name.into()))
            }
            result => result.during(|| format!("create {path:?}")),
        }
    }

    /// Removes a sandbox whose supervisor has gone.
    pub(crate) fn clear(&self, folder: &Folder) -> Result<()> {
        let _lock = self.lock_to_clear(folder);
        if folder.is_live() {
            Ok(())
        } else {
            folder.remove().during(|| format!("remove {:?}", folder.path))
        }
    }

    pub(crate) fn sandboxes(&self) -> PathBuf {
        self.state.join("sandboxes")
    }

    fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.sandboxes())
    }

    fn lock(&self, lock: fn(&File) -> io::Result<()>) -> io::Result<File> {
        let open = || File::open(self.sandboxes());
        let folder = open().or_else(|_| self.create().and_then(|()| open()))?;
        lock(&folder).map(|()| folder)
    }
}

/// Where `tools/kernel/build` leaves its kernel, whatever the home is.
pub(crate) fn user_cache() -> Option<PathBuf> {
    xdg_folder("XDG_CACHE_HOME", ".cache")
}

fn xdg_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let chosen = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(std::env::home_dir()?.join(in_home)))?.join("calve"))
}

/// A name becomes a folder and a hostname.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character));
    if is_plain && name.len() <= MAX_NAME_LEN {
        return Ok(());
    }
    Err(Error::Config(format!(
        "a sandbox's name has up to {MAX_NAME_LEN} letters, digits and `-_.`, and begins with a letter or a digit; \
         {name:?} does not"
    )))
}
