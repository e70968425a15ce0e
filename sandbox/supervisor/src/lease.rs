//! Allocates the numbers that no two sandboxes on a host may share: uids and subnets.
//!
//! A lease is a lock and a socket, so it ends with its process and there is no table to repair.
//! The lock is in the home, and keeps its sandboxes apart even across containers. The socket has an
//! abstract name, and keeps apart the sandboxes of all the homes in one network namespace.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use calve_protocol::{During, Fd, Result, Subnet, random_u32};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// So few slots are ever taken that only an attack or a fault explains this many collisions.
const MAX_SLOT_ATTEMPTS: usize = 64;

/// The hold on a number.
#[derive(Debug)]
pub(crate) struct Lease {
    lock: Option<File>,
    socket: Option<OwnedFd>,
}

/// A number below [`Subnet::COUNT`], from which a sandbox gets its subnet and, under root, its uid.
#[derive(Debug)]
pub(crate) struct Slot {
    pub(crate) index: u32,
    pub(crate) lease: Lease,
}

impl Slot {
    /// Takes a free one at random, so that sandboxes which share neither a home nor a network
    /// namespace are still unlikely to meet.
    pub(crate) fn allocate(home: Option<&Path>) -> Result<Self> {
        for _ in 0..MAX_SLOT_ATTEMPTS {
            let slot = Self::take(home, random_u32()? % Subnet::COUNT);
            if let Some(slot) = slot.during(|| "allocate the sandbox's uid and address")? {
                return Ok(slot);
            }
        }
        Err(Errno::ADDRINUSE).during(|| "allocate the sandbox's uid and address")
    }

    /// The slot of a sandbox's `subnet`, by the `lease` that its last supervisor has passed on or
    /// else anew. If another sandbox has taken it meanwhile, it is any other.
    pub(crate) fn reclaim(home: &Path, subnet: Subnet, lease: &[Fd]) -> Result<Self> {
        let (index, operation) = (subnet.index(), || "keep the sandbox's uid and address");
        let Some((socket, lock)) = lease.split_last() else {
            let taken = Self::take(Some(home), index).during(operation)?;
            return taken.map_or_else(|| Self::allocate(Some(home)), Ok);
        };
        let lock =
            lock.first().map(|lock| lock.file().try_clone()).transpose().during(operation)?;
        let socket = Some(socket.file().try_clone().during(operation)?.into());
        Ok(Self { index, lease: Lease { lock, socket } })
    }

    fn take(home: Option<&Path>, index: u32) -> io::Result<Option<Self>> {
        let Some(socket) = bind_abstract(&format!("calve-slot-{index}"))? else { return Ok(None) };
        let lock = match home.map(|home| lock_byte(home, "slots", index)) {
            Some(Ok(Some(lock))) => Some(lock),
            Some(Ok(None)) => return Ok(None),
            // The socket has to do where there is no home, or its file system has no locks.
            Some(Err(_)) | None => None,
        };
        Ok(Some(Self { index, lease: Lease { lock, socket: Some(socket) } }))
    }
}

impl Lease {
    /// Takes the first of these subordinate uids that is free, and returns its index.
    pub(crate) fn of_subordinate_uid(home: &Path, uids: &[u32]) -> Option<(usize, Self)> {
        // A file for each uid, since that is what a detached sandbox of 0.1.0 holds.
        let lock = |uid: u32| lock_byte(home, &uid.to_string(), 0).ok().flatten();
        for (index, &uid) in uids.iter().enumerate() {
            if let Ok(Some(socket)) = bind_abstract(&format!("calve-uid-{uid}"))
                && let Some(lock) = lock(uid)
            {
                return Some((index, Self { lock: Some(lock), socket: Some(socket) }));
            }
        }
        // Any user can bind all of those names, and that must not cost a sandbox its own uid.
        let unmarked = |(index, &uid)| Some((index, Self { lock: Some(lock(uid)?), socket: None }));
        uids.iter().enumerate().find_map(unmarked)
    }

    /// The fds that a process must keep open to hold it.
    pub(crate) fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.lock.iter().map(AsFd::as_fd).chain(self.socket.iter().map(AsFd::as_fd))
    }
}

/// A socket that takes no connections. It is `None` if the name is taken.
fn bind_abstract(name: &str) -> io::Result<Option<OwnedFd>> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    match net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::ADDRINUSE) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Locks one byte of a file in the home for as long as the result is open in any process. It is
/// `None` if the byte is taken.
#[allow(unsafe_code)]
fn lock_byte(home: &Path, name: &str, offset: u32) -> io::Result<Option<File>> {
    let directory = home.join("ids");
    let open = || File::options().append(true).create(true).mode(0o600).open(directory.join(name));
    let file = open().or_else(|_| {
        DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
        open()
    })?;
    let range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: The call only reads `range`. rustix has no locks on part of a file.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &range) } == 0 {
        return Ok(Some(file));
    }
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        error => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Beyond every real slot and subordinate range, and no other test has this pid.
    fn unused_number() -> u32 {
        0xf000_0000 + 2 * std::process::id()
    }

    #[test]
    fn a_slot_is_taken_for_other_homes_and_other_network_namespaces_until_it_is_dropped() {
        let [home, other_home] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let take = |home: &Path, index| Slot::take(Some(home), index).unwrap();
        let index = unused_number();
        let mut slot = take(home.path(), index).unwrap();
        assert!(take(other_home.path(), index).is_none());
        assert!(take(home.path(), index + 1).is_some());

        // Another network namespace would not see the socket.
        slot.lease.socket = None;
        assert!(take(home.path(), index).is_none());
        drop(slot);
        assert!(take(home.path(), index).is_some());
    }

    #[test]
    fn homes_share_a_subordinate_uid_only_when_none_is_free() {
        let homes = [(); 3].map(|()| tempfile::tempdir().unwrap());
        let uids = [unused_number(), unused_number() + 1];
        let lease = |home: &tempfile::TempDir| Lease::of_subordinate_uid(home.path(), &uids);
        let leases = homes.each_ref().map(|home| lease(home).unwrap());
        assert_eq!(leases.each_ref().map(|(index, _)| *index), [0, 1, 0]);

        let second = lease(&homes[0]).unwrap();
        assert_eq!(second.0, 1);
        assert!(lease(&homes[0]).is_none());
    }
}
