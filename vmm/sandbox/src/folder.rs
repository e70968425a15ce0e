//! A sandbox's folder in the home, with its record, its sockets and its logs.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use calve_snapshot::folder::FolderWriter;

use crate::error::{During, Result};
use crate::record::Record;

const RECORD: &str = "record.json";
/// A link to where a snapshot is being written.
const SNAPSHOT_TARGET: &str = "saving";

/// One sandbox's folder. It stays the same folder even if the name is taken again.
#[derive(Debug)]
pub(crate) struct Folder {
    pub(crate) handle: File,
    pub(crate) path: PathBuf,
}

impl Folder {
    pub(crate) const AGENT: &str = "agent";
    pub(crate) const CONTROL: &str = "control";

    pub(crate) fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self { handle: File::open(&path)?, path })
    }

    /// A path to a file in it, short enough for a socket however long the home's is.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }

    pub(crate) fn read_record(&self) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.file(RECORD)).ok()?).ok()
    }

    pub(crate) fn write_record(&self, record: &Record) -> Result<()> {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        let (new, current) = (self.file("record.new"), self.file(RECORD));
        let write = || {
            // A file that is cut to nothing or renamed over another makes ext4 write it out at once.
            let _ = fs::remove_file(&new);
            fs::write(&new, serde_json::to_vec(record)?)?;
            renameat_with(CWD, &new, CWD, &current, RenameFlags::EXCHANGE)
                .or_else(|_| fs::rename(&new, &current))
        };
        write().during(|| format!("write to {:?}", self.path))
    }

    pub(crate) fn is_live(&self) -> bool {
        File::open(self.file(".")).is_ok_and(|folder| folder.try_lock_shared().is_err())
    }

    /// Its record as things stand.
    pub(crate) fn current_record(&self) -> Option<Record> {
        let is_live = self.is_live();
        let mut record = self.read_record()?;
        if !is_live {
            record
                .info
                .stop_reason
                .get_or_insert_with(|| "its supervisor was killed, or the host restarted".into());
        }
        Some(record)
    }

    /// Its record, unless it is half made or abandoned; an abandoned one is removed. The caller
    /// holds the home's lock.
    pub(crate) fn sweep(&self) -> Option<Record> {
        if self.is_live() {
            // Until it has a monitor, its supervisor takes no requests.
            return self.read_record().filter(|record| record.info.pid != 0);
        }
        let record = self.current_record().filter(|record| record.info.is_detached);
        let _ = if record.is_some() { self.remove_outside() } else { self.remove() };
        record
    }

    /// Runs `save`, so that if this process is killed, the next sweep removes what it has written.
    pub(crate) fn while_saving_to<T>(&self, target: &Path, save: impl FnOnce() -> T) -> T {
        let _ = std::os::unix::fs::symlink(target, self.file(SNAPSHOT_TARGET));
        let outcome = save();
        let _ = fs::remove_file(self.file(SNAPSHOT_TARGET));
        outcome
    }

    /// Removes what the sandbox has beyond its folder.
    pub(crate) fn remove_outside(&self) -> io::Result<()> {
        self.remove_half_written();
        self.remove_cgroups()
    }

    /// Removes the snapshot that a killed supervisor was writing.
    pub(crate) fn remove_half_written(&self) {
        if let Ok(target) = fs::read_link(self.file(SNAPSHOT_TARGET)) {
            // A writer removes what an earlier one abandoned, and then its own.
            drop(FolderWriter::create(&target));
            let _ = fs::remove_file(self.file(SNAPSHOT_TARGET));
        }
    }

    /// A monitor whose supervisor was killed takes a moment to follow, so this waits a little.
    fn remove_cgroups(&self) -> io::Result<()> {
        let remove = |path: &PathBuf| {
            for _ in 0..1000 {
                match fs::remove_dir(path) {
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                        std::thread::sleep(std::time::Duration::from_millis(5));
                    }
                    _ => return Ok(()),
                }
            }
            Err(io::Error::from(ErrorKind::ResourceBusy))
        };
        self.read_record().iter().flat_map(|record| &record.cgroups).try_for_each(remove)
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        use std::os::unix::fs::MetadataExt;
        self.remove_outside()?;
        // If it is gone already, the name may be another sandbox's by now.
        if self.handle.metadata()?.nlink() == 0 { Ok(()) } else { fs::remove_dir_all(&self.path) }
    }
}
