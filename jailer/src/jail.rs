//! Takes away this process's view of the host's files, and its privileges.

use std::path::{Path, PathBuf};

use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{self, Gid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use crate::error::{During, Result};
use crate::{landlock, seccomp};

/// What the process will see as `/`.
#[derive(Debug)]
pub enum Root {
    /// A directory, in which it can read and write.
    Directory(PathBuf),
    /// Nothing. It keeps only the fds that it has.
    Empty,
}

/// A jail that this process can enter.
#[derive(Debug)]
pub struct Jail {
    /// What the process will see as `/`.
    pub root: Root,
    /// The uid and the only group that it will have, if they are to change.
    pub ids: Option<(u32, u32)>,
    /// Its resource limits, both soft and hard.
    pub limits: Vec<(Resource, u64)>,
}

/// Enters a new user namespace, in which a user who is not root can build a jail. The process must
/// have one thread.
pub fn unshare_user() -> Result<()> {
    unshare(UnshareFlags::NEWUSER).during(|| "create a user namespace")
}

/// Enters a new, empty network namespace.
pub fn unshare_network() -> Result<()> {
    unshare(UnshareFlags::NEWNET).during(|| "create a network namespace")
}

/// Leaves a supervisor, which must have one thread, only its rights over files and over its own
/// children. It can no longer run a program, use the network, mount or trace.
pub fn restrict_supervisor() -> Result<()> {
    let kept = CapabilitySet::DAC_OVERRIDE
        | CapabilitySet::DAC_READ_SEARCH
        | CapabilitySet::FOWNER
        | CapabilitySet::CHOWN
        | CapabilitySet::KILL;
    let held = thread::capabilities(None).during(|| "read this process's capabilities")?;
    let reduced = CapabilitySets {
        effective: held.effective & kept,
        permitted: held.permitted & kept,
        inheritable: CapabilitySet::empty(),
    };
    thread::set_capabilities(None, reduced).during(|| "drop capabilities")?;
    seccomp::install(seccomp::Profile::Supervisor, &[libc::FICLONE])
}

impl Jail {
    /// Enters the jail permanently. The process must have one thread; later ones inherit all of it.
    pub fn enter(&self) -> Result<()> {
        self.enter_with(false, None)
    }

    /// The same, for a process that goes on making TCP connections.
    pub fn enter_with_tcp(&self) -> Result<()> {
        self.enter_with(true, None)
    }

    /// The same, and the process reaches and creates files with this uid and gid.
    pub(crate) fn enter_with_file_ids(&self, file_ids: Option<(u32, u32)>) -> Result<()> {
        self.enter_with(false, file_ids)
    }

    fn enter_with(&self, may_connect: bool, file_ids: Option<(u32, u32)>) -> Result<()> {
        self.change_root()?;
        // A core dump would hold the guest's RAM. Linux ignores a limit of 0 if it pipes dumps to a
        // program, but takes 1 to mean none at all. This fails only under a hard limit of 0.
        let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(1), maximum: Some(1) });
        for &(resource, limit) in &self.limits {
            process::setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })
                .during(|| format!("set the resource limit {resource:?} to {limit}"))?;
        }
        self.drop_privileges(file_ids)?;
        landlock::restrict(matches!(self.root, Root::Directory(_)), may_connect)
    }

    fn change_root(&self) -> Result<()> {
        unshare(UnshareFlags::NEWNS).during(|| "create a mount namespace")?;
        // Mounts that the host adds later still appear here, and none made here appear on the host.
        mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
            .during(|| "detach the jail's mounts from the host's")?;
        let root = match &self.root {
            Root::Directory(path) => {
                mount::mount_bind_recursive(path, path).map(|()| path.as_path())
            }
            // Any directory will do as the mount point, and every host has this one.
            Root::Empty => mount::mount("calve", "/dev", "tmpfs", MountFlags::RDONLY, c"mode=555")
                .map(|()| Path::new("/dev")),
        };
        let root = root.during(|| "mount the jail's root")?;
        // This stacks the old root on the new one, which saves making a directory for it.
        process::chdir(root)
            .and_then(|()| process::pivot_root(".", "."))
            .and_then(|()| mount::unmount(".", UnmountFlags::DETACH))
            .during(|| format!("make {root:?} the root"))?;
        Ok(())
    }

    fn drop_privileges(&self, file_ids: Option<(u32, u32)>) -> Result<()> {
        for bit in 0..u64::BITS {
            let capability = CapabilitySet::from_bits_retain(1 << bit);
            match thread::remove_capability_from_bounding_set(capability) {
                // The kernel knows no more capabilities.
                Err(rustix::io::Errno::INVAL) => break,
                result => result.during(|| "empty the capability bounding set")?,
            }
        }
        if file_ids.is_some() {
            thread::set_keep_capabilities(true).during(|| "keep capabilities for a moment")?;
        }
        if let Some((uid, gid)) = self.ids {
            let (user, group) = (Uid::from_raw(uid), Gid::from_raw(gid));
            thread::set_thread_groups(&[])
                .and_then(|()| thread::set_thread_res_gid(group, group, group))
                .and_then(|()| thread::set_thread_res_uid(user, user, user))
                .during(|| format!("become uid {uid} and gid {gid}"))?;
        }
        if let Some(ids) = file_ids {
            set_file_ids(ids).during(|| "set the ids for access to files")?;
        }
        let none = CapabilitySet::empty();
        thread::set_capabilities(
            None,
            CapabilitySets { effective: none, permitted: none, inheritable: none },
        )
        .and_then(|()| thread::set_no_new_privs(true))
        .during(|| "drop all capabilities")
    }
}

/// Any change of the other ids resets these, so they come last.
#[allow(unsafe_code)]
fn set_file_ids((uid, gid): (u32, u32)) -> rustix::io::Result<()> {
    let held = thread::capabilities(None)?;
    thread::set_capabilities(None, CapabilitySets { effective: held.permitted, ..held })?;
    // SAFETY: Neither call takes a pointer. Each returns the old id, and so is made twice.
    let set = || unsafe { (libc::setfsuid(uid) as u32, libc::setfsgid(gid) as u32) };
    set();
    if set() != (uid, gid) {
        return Err(rustix::io::Errno::PERM);
    }
    thread::set_keep_capabilities(false)
}

#[allow(unsafe_code)]
fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: Only unsharing the fd table is unsound, and no caller asks for that.
    unsafe { thread::unshare_unsafe(flags) }
}
