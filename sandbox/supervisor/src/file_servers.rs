//! Starts and ends the file servers, a process for each share.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Component;

use calve_protocol::manifest::Share;
use calve_protocol::{During, Result};
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::process::{self, Pid, Signal, WaitOptions};

/// The servers of one sandbox. Each ends when its device's socket closes, or with the supervisor.
pub(crate) struct FileServers(Vec<Pid>);

impl FileServers {
    /// Starts a server for each share, on the socket at the same index, and does not wait for them.
    /// This process must have one thread.
    pub(crate) fn start(shares: &[Share], sockets: Vec<UnixStream>) -> Result<Self> {
        let supervisor = process::getpid();
        let mut servers = Self(Vec::new());
        for (share, socket) in shares.iter().zip(sockets) {
            let host = share.host.to_path_buf();
            let directory = host.parent().filter(|_| share.is_file).unwrap_or(&host);
            let root = calve_p9::open_root(directory).during(|| format!("share {host:?}"))?;
            for inner in shares {
                if !share.is_read_only && !share.is_file && is_mounted_in(inner, share, shares) {
                    create_mount_point(&root, share, inner);
                }
            }
            match calve_jailer::fork(false, &mut Vec::new())? {
                Some(pid) => servers.0.extend(Pid::from_raw(pid as i32)),
                None => calve_p9::run(share, root, &socket, supervisor),
            }
        }
        Ok(servers)
    }
}

impl Drop for FileServers {
    /// Returns once they have gone, and the guest's locks with them.
    fn drop(&mut self) {
        for &pid in &self.0 {
            let _ = process::kill_process(pid, Signal::KILL);
        }
        for &pid in &self.0 {
            let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty()));
        }
    }
}

/// Whether `outer` is the nearest share above `inner` in the guest.
fn is_mounted_in(inner: &Share, outer: &Share, all: &[Share]) -> bool {
    let path = inner.guest_path();
    let above = all.iter().map(Share::guest_path).filter(|it| path.starts_with(it) && *it != path);
    above.max() == Some(outer.guest_path())
}

/// A clone may be given a directory that lacks the mount point, and its guest would then drop the
/// inner mount. What cannot be created here is left for the guest to report.
fn create_mount_point(root: &OwnedFd, outer: &Share, inner: &Share) {
    let mut parent = None;
    let path = inner.guest_path();
    let mut components = path.components().skip(outer.guest_path().components().count()).peekable();
    while let Some(component) = components.next() {
        let Component::Normal(name) = component else { return };
        let at = parent.as_ref().unwrap_or(root);
        let _ = match components.peek() {
            None if inner.is_file => {
                fs::mknodat(at, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
            }
            _ => fs::mkdirat(at, name, Mode::from_raw_mode(0o755)),
        };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let Ok(opened) = fs::openat(at, name, flags, Mode::empty()) else { return };
        parent = Some(opened);
    }
}
