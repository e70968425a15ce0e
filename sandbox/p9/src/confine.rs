//! Confines a file server to its directory, with namespaces, few capabilities, Landlock and
//! seccomp.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use calve_agent::SHARED_FILE_NAME;
use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::mount::{
    self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::process;
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::error::{During, StartError};
use super::tree;

/// The system calls that a server may make with any arguments.
const ALLOWED: &[libc::c_long] = &[
    // The device's socket.
    libc::SYS_recvfrom,
    libc::SYS_sendto,
    libc::SYS_write,
    // Open files.
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_pwritev2,
    libc::SYS_getdents64,
    libc::SYS_lseek,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_syncfs,
    libc::SYS_flock,
    libc::SYS_close,
    // Names and attributes.
    libc::SYS_statx,
    libc::SYS_fstatfs,
    libc::SYS_readlinkat,
    libc::SYS_mkdirat,
    libc::SYS_symlinkat,
    libc::SYS_linkat,
    libc::SYS_unlinkat,
    libc::SYS_renameat2,
    libc::SYS_utimensat,
    // Memory, and exiting.
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_madvise,
    libc::SYS_exit_group,
];

/// The directories through which a confined server reaches files.
pub(super) struct Roots {
    pub(super) share: OwnedFd,
    /// `/proc/self/fd`.
    pub(super) proc_fds: OwnedFd,
}

/// Confines this process, which must have one thread, to the directory `root`, or else to
/// `only_file` in that.
///
/// A host may forbid namespaces. The server then relies on Landlock and on the checks in `tree`.
pub(super) fn enter(
    root: OwnedFd,
    only_file: Option<&OsStr>,
    is_read_only: bool,
) -> Result<Roots, StartError> {
    let in_namespaces = || {
        // The current directory, unlike an fd, moves to a new mount namespace with the process.
        process::fchdir(&root)?;
        enter_namespaces()?;
        only_file.map_or(Ok(()), isolate_file)?;
        change_root(is_read_only)
    };
    let roots = match in_namespaces() {
        Ok(roots) => {
            drop(root);
            roots
        }
        Err(cause) if only_file.is_some() => return Err(StartError::OneFile(cause)),
        Err(_) => {
            Roots { share: root, proc_fds: tree::open_proc_fds().during("open /proc/self/fd")? }
        }
    };
    // The guest has already applied its own umask to every mode that it sends.
    process::umask(Mode::empty());
    drop_capabilities(is_read_only).during("drop capabilities")?;
    calve_jailer::restrict_to_directory(roots.share.as_fd(), is_read_only)?;
    Ok(roots)
}

#[allow(unsafe_code)]
fn enter_namespaces() -> io::Result<()> {
    let (uid, gid) = (process::geteuid(), process::getegid());
    if !uid.is_root() {
        // This also lets the guest's root bypass the modes of the user's own files.
        calve_jailer::unshare_user().map_err(io::Error::other)?;
        std::fs::write("/proc/self/setgroups", "deny")?;
        std::fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
        std::fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
    }
    // SAFETY: Only unsharing the fd table is unsound.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    // Mounts that the host adds later still appear here, and none made here appear on the host.
    Ok(mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}

/// Moves from the current directory to a read-only one, in which only this file of it is mounted.
fn isolate_file(name: &OsStr) -> io::Result<()> {
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let file = mount::open_tree(CWD, name, copy | OpenTreeFlags::AT_SYMLINK_NOFOLLOW)?;
    if tree::kind(&tree::stat(&file)?) != FileType::RegularFile {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
    }
    mount::mount("tmpfs", "/dev", "tmpfs", MountFlags::empty(), c"mode=755")?;
    process::chdir("/dev")?;
    fs::mknodat(CWD, SHARED_FILE_NAME, FileType::RegularFile, Mode::empty(), 0)?;
    mount::move_mount(&file, "", CWD, SHARED_FILE_NAME, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    Ok(mount::mount_remount(".", MountFlags::RDONLY, "")?)
}

/// Makes the current directory the root. `..` leads nowhere from it, nor from `/proc/self/fd`.
fn change_root(is_read_only: bool) -> io::Result<Roots> {
    let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let proc_fds = mount::open_tree(CWD, "/proc/self/fd", copy)?;
    let tree = mount::open_tree(CWD, ".", copy | OpenTreeFlags::AT_RECURSIVE)?;
    restrict_mounts(&tree, is_read_only);
    let root = fs::openat(&tree, ".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    // Any directory will do as the mount point, and every host has this one.
    mount::move_mount(&tree, "", CWD, "/dev", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    process::fchdir(&root)?;
    process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(Roots { share: root, proc_fds })
}

/// Makes the mounts nodev, nosuid, noexec and, if asked, read-only. Before Linux 5.12 this has no
/// effect.
#[allow(unsafe_code)]
fn restrict_mounts(tree: &OwnedFd, is_read_only: bool) {
    let read_only = if is_read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    let set =
        read_only | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC;
    let attributes = libc::mount_attr { attr_set: set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (flags, len) = (libc::AT_EMPTY_PATH | libc::AT_RECURSIVE, size_of_val(&attributes));
    // SAFETY: The kernel only reads the string and the structure.
    unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &attributes,
            len,
        )
    };
}

fn drop_capabilities(is_read_only: bool) -> rustix::io::Result<()> {
    // With `CAP_FSETID`, a setuid program would keep that bit when the guest overwrites it.
    let needed = if is_read_only {
        CapabilitySet::DAC_READ_SEARCH
    } else {
        CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER
    };
    let kept = thread::capabilities(None)?.effective & needed;
    let inheritable = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable },
    )?;
    thread::set_no_new_privs(true)
}

/// Installs the seccomp filter. Any call that it does not allow kills the process.
pub(super) fn install_seccomp_filter() -> seccompiler::Result<()> {
    seccompiler::apply_filter(&compile()?)
}

fn compile() -> seccompiler::Result<BpfProgram> {
    const SET_ID: u32 = libc::S_ISUID | libc::S_ISGID;
    let rule = |argument, mask: u32, value: u32| {
        let (width, is) = (SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask.into()));
        SeccompRule::new(vec![SeccompCondition::new(argument, width, is, value.into())?])
    };
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    // Even a compromised server can make no setuid program and no device.
    rules.insert(libc::SYS_openat, vec![rule(3, SET_ID, 0)?]);
    rules.insert(libc::SYS_fchmodat, vec![rule(2, SET_ID, 0)?]);
    let kinds = [libc::S_IFREG, libc::S_IFIFO, libc::S_IFSOCK];
    let kinds = kinds.into_iter().map(|kind| rule(2, libc::S_IFMT | SET_ID, kind));
    rules.insert(libc::SYS_mknodat, kinds.collect::<Result<_, _>>()?);
    // A debug build asks `F_GETFD` of what it closes.
    let commands = [libc::F_OFD_SETLK, libc::F_OFD_GETLK, libc::F_DUPFD_CLOEXEC, libc::F_GETFD];
    let commands = commands.into_iter().map(|command| rule(1, !0, command as u32));
    rules.insert(libc::SYS_fcntl, commands.collect::<Result<_, _>>()?);
    rules.insert(libc::SYS_mmap, vec![rule(2, libc::PROT_EXEC as u32, 0)?]);

    let (otherwise, arch) = (SeccompAction::KillProcess, std::env::consts::ARCH.try_into()?);
    Ok(SeccompFilter::new(rules, otherwise, SeccompAction::Allow, arch)?.try_into()?)
}
