//! The locks by which processes take turns at a group.
//!
//! Each is a byte of one file in the home, so it ends with its process and leaves nothing behind.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use calve_protocol::{During, Result};

/// What a process has the turn to do.
#[derive(Clone, Copy, Debug)]
pub enum Turn {
    /// Start a member's VM. Two at once could choose one address, or miss each other.
    Join,
    /// List the members, or rename one. A list would miss a member that was being renamed.
    List,
    /// Save all members. Two at once could each hold a member that the other waits for.
    Save,
}

/// Dropping it ends the turn.
#[derive(Debug)]
pub struct GroupLock {
    _file: File,
}

impl GroupLock {
    /// Waits for a turn at a group of the home whose state is in `home`.
    pub fn take(home: &Path, group: &str, turn: Turn) -> Result<Self> {
        let directory = home.join("ids");
        let take = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
            let path = directory.join("groups");
            let file = File::options().append(true).create(true).mode(0o600).open(path)?;
            // Groups whose names have one hash only wait for each other.
            let offset = 3 * i64::from(crc32fast::hash(group.as_bytes())) + turn as i64;
            lock_byte(&file, offset).map(|()| Self { _file: file })
        };
        take().during(|| format!("lock the group {group:?} in {directory:?}"))
    }
}

#[allow(unsafe_code)]
fn lock_byte(file: &File, offset: i64) -> io::Result<()> {
    let range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: The call only reads `range`. rustix has no locks on part of a file.
    while unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLKW, &range) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}
