//! The server's directory in the home, and writes to it that a kill cannot tear.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use calve_sandbox::Home;

use crate::error::{During, Error};
use crate::fault::{self, Kind};

/// How long a server that was just killed may take to let go.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);
const TEMPORARY_PREFIX: &str = ".partial-";

/// The directory, which only one server at a time can have.
pub(crate) struct State {
    path: PathBuf,
    min_free_mib: u64,
    _lock: File,
}

impl State {
    pub(crate) fn open(home: &Home, min_free_mib: u64) -> Result<Self, Error> {
        let path = home.directory().join("server");
        let open = || create_directory(&path).and_then(|()| File::open(&path));
        let (lock, started) = (open().during(|| format!("create {path:?}"))?, Instant::now());
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { path, min_free_mib, _lock: lock }),
                Err(TryLockError::Error(cause)) => {
                    return Err(cause).during(|| format!("lock {path:?}"));
                }
                Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_TIMEOUT => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(TryLockError::WouldBlock) => {
                    return Err(Error::Config(format!(
                        "another server is using {path:?}; give each its own CALVE_HOME"
                    )));
                }
            }
        }
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Creates a directory within it, and returns its path and the names that it has.
    pub(crate) fn directory(&self, name: &str) -> Result<(PathBuf, Vec<String>), Error> {
        let path = self.file(name);
        let list = || {
            create_directory(&path)?;
            let mut names = Vec::new();
            for entry in fs::read_dir(&path)? {
                let name = entry?.file_name().to_string_lossy().into_owned();
                match name.starts_with(TEMPORARY_PREFIX) {
                    true => fs::remove_file(path.join(name))?,
                    false => names.push(name),
                }
            }
            Ok(names)
        };
        let names = list().during(|| format!("read {path:?}"))?;
        Ok((path, names))
    }

    /// Refuses to store more on a disk that is nearly full.
    pub(crate) fn check_space(&self) -> fault::Result<()> {
        let found = rustix::fs::statvfs(&self.path).map_err(io::Error::from)?;
        if found.f_bavail.saturating_mul(found.f_frsize) >> 20 >= self.min_free_mib {
            return Ok(());
        }
        Err(Kind::NoSpace.because(format!(
            "the server has less than {} MiB of disk space free (--min-free-disk)",
            self.min_free_mib
        )))
    }
}

fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// A private file beside `path`, which the next server removes if this one leaves it.
pub(crate) fn temporary_beside(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(parent(path))
}

/// Replaces a file in one step.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = temporary_beside(path)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

/// The same, for what has to outlast a power cut.
pub(crate) fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = temporary_beside(path)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(parent(path))?.sync_all()
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
