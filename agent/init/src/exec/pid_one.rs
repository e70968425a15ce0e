//! Runs a main process that is an init system as process 1, in namespaces of its own.
//!
//! Later commands join those, to see its processes. Mounts pass both ways, so the agent sees the
//! same files.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use calve_wire::request::Command;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags as Propagation, UnmountFlags};
use rustix::process::Pid;
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::init_system::InitSystem;
use crate::failure::{Context, Failure, Result};
use crate::{child, fd, files, identity, procfs, ready};

const OWN_PID_NAMESPACE: &str = "/proc/self/ns/pid";
/// `SIGRTMIN+3`. At `SIGTERM`, systemd only executes itself again.
const SYSTEMD_HALT: i32 = 37;

/// Where a process starts.
pub(super) enum Namespaces {
    OfAgent,
    /// The agent's too, because the kernel cannot make others.
    Unavailable,
    New {
        is_for_systemd: bool,
    },
    OfInit {
        pids: File,
        mounts: File,
    },
}

impl Namespaces {
    /// `init` is the main process, if that is running as process 1.
    pub(super) fn choose(command: &Command, init: Option<Pid>) -> Result<Self> {
        if let Some(init) = init {
            let open = |name| files::open(procfs::path(init, name), OFlags::RDONLY);
            // It may have just exited.
            let both = open("ns/pid").ok().zip(open("ns/mnt").ok());
            return Ok(both.map_or(Self::OfAgent, |(pids, mounts)| Self::OfInit { pids, mounts }));
        }
        let Some(InitSystem { is_required, is_systemd }) = InitSystem::of(command) else {
            return Ok(Self::OfAgent);
        };
        if !Path::new(OWN_PID_NAMESPACE).exists() {
            let lacking = Failure::missing_kernel_option("PID_NS");
            return if is_required { Err(lacking) } else { Ok(Self::Unavailable) };
        }
        Ok(Self::New { is_for_systemd: is_systemd })
    }

    pub(super) fn are_new(&self) -> bool {
        matches!(self, Self::New { .. })
    }

    pub(super) fn stop_signal(&self) -> Option<i32> {
        matches!(self, Self::New { is_for_systemd: true }).then_some(SYSTEMD_HALT)
    }

    /// What the child must keep open until it has [entered](Self::enter).
    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::OfInit { mounts, .. } => Some(mounts.as_fd()),
            _ => None,
        }
    }

    /// As [`child::fork`], into the namespace of pids. No process can change its own.
    pub(super) fn fork(&self, child: impl FnOnce() -> u8) -> rustix::io::Result<Pid> {
        if let Self::OfAgent | Self::Unavailable = self {
            return child::fork(child);
        }
        let own = files::open(OWN_PID_NAMESPACE, OFlags::RDONLY)?;
        match self {
            Self::OfInit { pids, .. } => move_into_link_name_space(pids.as_fd(), None)?,
            _ => unshare(UnshareFlags::NEWPID)?,
        }
        let forked = child::fork(child);
        move_into_link_name_space(own.as_fd(), None).and(forked)
    }

    /// Enters the other namespaces, in a child that is in its cgroup and has its streams.
    pub(super) fn enter(&self) -> Result {
        match self {
            Self::OfAgent => Ok(()),
            Self::Unavailable => {
                let note =
                    b"calve: this init is not process 1, as the kernel lacks CONFIG_PID_NS\n";
                let _ = fd::write_all(rustix::stdio::stderr(), note);
                Ok(())
            }
            Self::OfInit { mounts, .. } => move_into_link_name_space(mounts.as_fd(), None)
                .or_cannot("enter", "the main process's mounts"),
            Self::New { is_for_systemd } => {
                make_mounts().or_cannot("make", "the mounts for process 1")?;
                if *is_for_systemd { prepare_for_systemd() } else { Ok(()) }
            }
        }
    }
}

/// Gives it a `/proc` with its own pids, and its own cgroup as the root of the hierarchy.
fn make_mounts() -> rustix::io::Result<()> {
    const CGROUPS: &str = "/sys/fs/cgroup";
    mount::mount_change("/", Propagation::SHARED | Propagation::REC)?;
    unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP)?;
    for own in ["/proc", "/sys"] {
        mount::mount_change(own, Propagation::PRIVATE | Propagation::REC)?;
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("proc", "/proc", "proc", flags, None)?;
    mount::unmount(CGROUPS, UnmountFlags::DETACH)?;
    mount::mount("cgroup2", CGROUPS, "cgroup2", flags, None)?;
    match identity::show_boot_id() {
        Err(Errno::NOENT) => Ok(()),
        shown => shown,
    }
}

/// What systemd's container interface asks for. With a read-only `/sys` it starts no udev.
fn prepare_for_systemd() -> Result {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount::mount_remount("/sys", flags | MountFlags::BIND | MountFlags::RDONLY, "")
        .or_cannot("remount", "/sys")?;
    mount::mount("tmpfs", "/run", "tmpfs", flags, c"mode=755").or_cannot("mount", "/run")?;
    ready::link_directory()
}

fn unshare(flags: UnshareFlags) -> rustix::io::Result<()> {
    // SAFETY: only unsharing the fd table is unsound, and no caller asks for that.
    unsafe { unshare_unsafe(flags) }
}
