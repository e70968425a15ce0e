//! Copies between the host and a guest.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use crate::{Result, Sandbox};

/// The most that one copy out of a guest may write: as much as a guest's disk can hold.
const MAX_COPY_BYTES: u64 = 1 << 40;

impl Sandbox {
    /// Copies a file, link or directory into the guest, as `cp -r` would.
    ///
    /// In every copy, a relative path in the guest starts from the sandbox's working directory.
    /// New files in the guest belong to the sandbox's user, and a file that is replaced keeps its
    /// owner and mode. A directory entry that vanishes meanwhile, or is a device, a FIFO or a
    /// socket, is left out with a warning to the `log` crate.
    pub fn copy_in(&self, host: impl AsRef<Path>, guest: impl AsRef<Path>) -> Result<()> {
        let owner = self.connection.record.defaults.user.as_deref();
        self.log_warnings(self.connection.agent().copy_in(
            host.as_ref(),
            &self.guest_path(guest),
            owner,
        ))
    }

    /// Copies a file, link or directory out of the guest. Whatever the guest does, nothing is
    /// written outside the target, nor more than 1 TiB. The umask applies to new files.
    pub fn copy_out(&self, guest: impl AsRef<Path>, host: impl AsRef<Path>) -> Result<()> {
        self.log_warnings(self.connection.agent().copy_out(
            &self.guest_path(guest),
            host.as_ref(),
            MAX_COPY_BYTES,
        ))
    }

    /// Creates or replaces a file in the guest, as [a copy](Self::copy_in) does, and makes any
    /// missing directories that lead to it.
    pub fn write_file(&self, guest: impl AsRef<Path>, mut content: impl Read) -> Result<()> {
        let owner = self.connection.record.defaults.user.as_deref();
        self.log_warnings(self.connection.agent().write_file(
            &mut content,
            &self.guest_path(guest),
            owner,
        ))
    }

    /// Writes the content of a regular file in the guest, of at most 1 TiB, to `content`.
    pub fn read_file(&self, guest: impl AsRef<Path>, mut content: impl Write) -> Result<()> {
        let read = self.connection.agent().read_file(
            &self.guest_path(guest),
            &mut content,
            MAX_COPY_BYTES,
        );
        read.map_err(|error| self.connection.agent_error(error))
    }

    /// Removes the temporary files of every copy that this process is making, and blocks those
    /// copies and any later one for good. Call it just before exiting on a signal, from an ordinary
    /// thread and not from the signal's handler.
    pub fn abandon_copies() {
        calve_agent::Agent::abandon_copies();
    }

    pub(crate) fn guest_path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        // An empty path must fail, and not mean the working directory.
        if path.as_os_str().is_empty() {
            return path.into();
        }
        let workdir = self.connection.record.defaults.workdir.as_ref().map(|it| it.to_os_string());
        Path::new("/").join(workdir.unwrap_or_default()).join(path)
    }

    fn log_warnings(&self, copied: calve_agent::Result<Vec<String>>) -> Result<()> {
        for warning in copied.map_err(|error| self.connection.agent_error(error))? {
            log::warn!("{warning}");
        }
        Ok(())
    }
}
