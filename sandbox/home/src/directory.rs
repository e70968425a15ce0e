//! A sandbox's directory in the home, with its record, its sockets and its logs.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use calve_protocol::record::Record;
use calve_protocol::stop::StopReason;
use calve_protocol::{During, Result};
use calve_snapshot::directory::DirectoryWriter;

use crate::host::STAMP;

const RECORD: &str = "record.json";
const NEXT_RECORD: &str = "record.new";
/// The directory of its saved states, which also has the last record that was synced.
pub(crate) const SAVED: &str = "saved";
pub(crate) const SUSPENDED: &str = "suspended";
/// A link to where a snapshot is being written.
const SNAPSHOT_TARGET: &str = "saving";
/// The sticky bit marks a guest that waits for disk space. A full disk can still store that.
const WAITS_FOR_SPACE: u32 = libc::S_ISVTX;

/// The files of one of a sandbox's logs.
#[derive(Clone, Copy, Debug)]
pub struct LogFiles {
    /// The half that is full.
    pub older: &'static str,
    /// The half that is being written.
    pub newer: &'static str,
    /// A link whose text is the errno of the first write that failed.
    pub error: &'static str,
}

impl LogFiles {
    /// The log of the main process.
    pub const OUTPUT: Self = Self { older: "output.old", newer: "output", error: "output.error" };
    /// The log of the guest's console and of the worker.
    pub const CONSOLE: Self =
        Self { older: "console.old", newer: "console", error: "console.error" };
    /// The log of what the user network has refused.
    pub const DENIALS: Self =
        Self { older: "denials.old", newer: "denials", error: "denials.error" };
}

/// One sandbox's directory. It stays the same one even if the name is taken again.
#[derive(Debug)]
pub struct Directory {
    /// The open directory, which the supervisor keeps locked.
    pub handle: File,
    /// Where it was found. Only the last part is relied on, since the home can be moved.
    pub path: PathBuf,
}

impl Directory {
    /// The socket that leads to the guest's agent.
    pub const AGENT: &str = "agent";
    /// The agent's socket has this name until the guest has its identity. Otherwise any client
    /// could thaw a clone that is not unique yet.
    pub const STARTING_AGENT: &str = "agent.starting";
    /// The supervisor's control socket.
    pub const CONTROL: &str = "control";
    /// Its secrets, encrypted with a key that ends with this boot of the host.
    pub const SECRETS: &str = "secrets.sealed";
    /// That file, while it is being written.
    pub const NEXT_SECRETS: &str = "secrets.new";
    /// Each socket, and its name while a successor is trying to take the sandbox over.
    pub const PARKED_SOCKETS: [[&str; 2]; 2] =
        [[Self::AGENT, "agent.parked"], [Self::CONTROL, "control.parked"]];

    /// Returns `None` if there is no directory at that path. It follows no link.
    pub fn open(path: PathBuf) -> io::Result<Option<Self>> {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        match File::options().read(true).custom_flags(flags).open(&path) {
            Ok(handle) => Ok(Some(Self { handle, path })),
            Err(error) if is_absent(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// A path to a file in it, short enough for a socket however long the home's is.
    pub fn file(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }

    /// Its record as it was written.
    pub fn read_record(&self) -> io::Result<Option<Record>> {
        let json = match fs::read(self.file(RECORD)) {
            Err(error) if is_absent(&error) => return Ok(None),
            json => json?,
        };
        let parse = |json: &[u8]| serde_json::from_slice::<Record>(json).ok();
        // A power cut can leave the newest one empty.
        let synced = || parse(&fs::read(self.file(SAVED).join(RECORD)).ok()?);
        let Some(mut record) = parse(&json).or_else(synced) else { return Ok(None) };
        record.info.is_suspended =
            record.info.is_detached && record.info.stop_reason.is_none() && self.is_suspended();
        record.info.waits_for_space =
            self.handle.metadata().is_ok_and(|own| own.mode() & WAITS_FOR_SPACE != 0);
        Ok(Some(record))
    }

    /// Shows clients whether the guest is paused because the host's disk is full.
    pub fn set_waits_for_space(&self, waits: bool) {
        let mode = if waits { 0o700 | WAITS_FOR_SPACE } else { 0o700 };
        let _ = fs::set_permissions(self.file("."), Permissions::from_mode(mode));
    }

    /// Replaces its record in one step.
    pub fn write_record(&self, record: &Record) -> Result<()> {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        let (new, current) = (self.file(NEXT_RECORD), self.file(RECORD));
        let write = || {
            // ext4 writes a file out at once if it is truncated or renamed over another. Removing
            // and exchanging avoid that wait.
            let _ = fs::remove_file(&new);
            fs::write(&new, serde_json::to_vec(record)?)?;
            renameat_with(CWD, &new, CWD, &current, RenameFlags::EXCHANGE)
                .or_else(|_| fs::rename(&new, &current))
        };
        write().during(|| format!("write to {:?}", self.path))
    }

    /// Makes the directory and its record outlast a power cut, for the sake of its saved states. No
    /// other record may be written meanwhile.
    pub fn sync_record(&self) -> Result<()> {
        let [synced, next] = [RECORD, NEXT_RECORD].map(|name| self.file(SAVED).join(name));
        let sync = || {
            let record = File::open(self.file(RECORD))?;
            let inode = record.metadata()?.ino();
            if synced.metadata().is_ok_and(|it| it.ino() == inode) {
                return Ok(());
            }
            [&record, &self.handle, &File::open(self.file(".."))?]
                .into_iter()
                .try_for_each(File::sync_all)?;
            let _ = fs::remove_file(&next);
            fs::hard_link(self.file(RECORD), &next)?;
            fs::rename(&next, &synced)
        };
        sync().during(|| format!("write to {:?}", self.path))
    }

    /// Whether anyone has ever begun to save its sandbox there.
    pub fn has_saved_states(&self) -> bool {
        self.file(SAVED).exists()
    }

    /// Whether it has a state that its sandbox has yet to resume from.
    pub fn is_suspended(&self) -> bool {
        self.file(SAVED).join(SUSPENDED).exists()
    }

    /// Whether a supervisor holds its lock. This needs no new fd, so it is right when they run out.
    pub fn is_live(&self) -> io::Result<bool> {
        match self.handle.try_lock_shared() {
            Ok(()) => self.handle.unlock().map(|()| false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Waits until its supervisor has exited.
    pub fn wait_until_dead(&self) -> io::Result<()> {
        use rustix::fs::{FlockOperation, flock};
        rustix::io::retry_on_intr(|| flock(&self.handle, FlockOperation::LockShared))?;
        self.handle.unlock()
    }

    /// Whether its guest has yet to get its identity.
    pub fn is_starting(&self) -> bool {
        self.file(Self::STARTING_AGENT).exists()
    }

    /// Whether someone has deleted it, so that no command can reach its supervisor any more.
    pub fn is_unreachable(&self) -> bool {
        self.file(Self::CONTROL).symlink_metadata().is_err_and(|error| is_absent(&error))
    }

    /// Its record, which says that it has stopped if it has no supervisor and is not suspended.
    pub fn current_record(&self) -> io::Result<Option<Record>> {
        let is_live = self.is_live()?;
        let mut record = self.read_record()?;
        if let Some(record) = record.as_mut().filter(|record| !is_live && !record.info.is_suspended)
        {
            record.set_stopped(StopReason::SupervisorKilled);
        }
        Ok(record)
    }

    /// Runs `save`, so that if this process is killed, the next sweep removes what it has written.
    pub fn while_saving_to<T>(&self, target: &Path, save: impl FnOnce() -> T) -> T {
        let _ = std::os::unix::fs::symlink(target, self.file(SNAPSHOT_TARGET));
        let outcome = save();
        let _ = fs::remove_file(self.file(SNAPSHOT_TARGET));
        outcome
    }

    /// Removes the snapshot that a killed supervisor was writing.
    pub(crate) fn remove_half_written(&self) {
        if let Ok(target) = fs::read_link(self.file(SNAPSHOT_TARGET)) {
            // A writer removes what an earlier one abandoned, and then its own.
            drop(DirectoryWriter::create(&target));
            let _ = fs::remove_file(self.file(SNAPSHOT_TARGET));
        }
    }

    /// Removes the files that calve makes, and frees the name. Any other file is kept.
    pub fn remove(&self) -> io::Result<()> {
        match fs::remove_dir_all(self.file(SAVED)) {
            // NFS keeps a name for a file that is still open.
            Err(error) if is_absent(&error) || error.kind() == ErrorKind::DirectoryNotEmpty => {}
            removed => removed?,
        }
        let sockets = Self::PARKED_SOCKETS.into_iter().flatten().chain([Self::STARTING_AGENT]);
        let logs = [LogFiles::OUTPUT, LogFiles::CONSOLE, LogFiles::DENIALS]
            .map(|log| [log.older, log.newer, log.error]);
        let rest = [Self::NEXT_SECRETS, Self::SECRETS, SNAPSHOT_TARGET, NEXT_RECORD, RECORD, STAMP];
        for name in logs.into_iter().flatten().chain(sockets).chain(rest) {
            match fs::remove_file(self.file(name)) {
                Err(error) if !is_absent(&error) => return Err(error),
                _ => {}
            }
        }
        let Some(place) = self.place() else { return Ok(()) };
        match fs::remove_dir(place) {
            // NFS keeps a name for a file that is still open. A later sweep tries again.
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => self.free_name(),
            Err(error) if is_absent(&error) => Ok(()),
            outcome => outcome,
        }
    }

    /// Hides it under another name, so that a new sandbox can have its own. It still has to be
    /// [removed](Self::remove), which a sweep does if its supervisor is killed first.
    pub fn free_name(&self) -> io::Result<()> {
        match self.place() {
            Some(place) => fs::rename(place, self.file("..").join(self.hidden_name()?)),
            None => Ok(()),
        }
    }

    /// A path to its entry in the registry. It has none once it is deleted, and then its name may
    /// be another sandbox's.
    pub(crate) fn place(&self) -> Option<PathBuf> {
        let own = self.handle.metadata().ok().filter(|own| own.nlink() > 0)?;
        let names = [self.name(), self.hidden_name().ok()?].into_iter();
        let names = names.chain(std::iter::once_with(|| self.name_after_rename()).flatten());
        names
            .map(|name| self.file("..").join(name))
            .find(|place| place.symlink_metadata().is_ok_and(|it| it.ino() == own.ino()))
    }

    fn name_after_rename(&self) -> Option<String> {
        let link = format!("/proc/self/fd/{}", self.handle.as_raw_fd());
        let path = rustix::fs::readlinkat(rustix::fs::CWD, link, Vec::new()).ok()?;
        Some(Path::new(OsStr::from_bytes(path.as_bytes())).file_name()?.to_str()?.into())
    }

    fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    fn hidden_name(&self) -> io::Result<String> {
        let name = self.name();
        if is_hidden(&name) {
            return Ok(name);
        }
        Ok(format!(".{}-{name}", self.handle.metadata()?.ino()))
    }
}

/// Whether an entry of the registry is that of a sandbox which has been removed, or is in a pool.
pub(crate) fn is_hidden(entry: &str) -> bool {
    entry.starts_with('.')
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ESTALE))
}
