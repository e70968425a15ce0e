//! Intercepts the system calls that change files, in processes that the test starts.
//!
//! A seccomp filter sends them here. Unlike strace, that counts the calls of all threads and
//! processes together, and costs the other calls nothing.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use libc::{c_long, seccomp_notif, seccomp_notif_resp, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};

/// What a call does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// Makes a file, a directory or a link.
    Create,
    /// Changes a file's bytes, length or mode.
    Write,
    /// Makes a file or a directory durable.
    Sync,
    /// Moves or exchanges a name.
    Rename,
    /// Removes a name.
    Remove,
}

/// Which arguments name the file. Of a rename, it is the one that moves.
#[derive(Clone, Copy)]
enum Operand {
    Fd(usize),
    Path(usize),
    /// A directory's fd, and then a path.
    PathAt(usize),
}

const CALLS: &[(c_long, &str, Change, Operand)] = {
    use {Change::*, Operand::*};
    &[
        (libc::SYS_open, "open", Create, Path(0)),
        (libc::SYS_openat, "openat", Create, PathAt(0)),
        (libc::SYS_mkdir, "mkdir", Create, Path(0)),
        (libc::SYS_mkdirat, "mkdirat", Create, PathAt(0)),
        (libc::SYS_link, "link", Create, Path(1)),
        (libc::SYS_linkat, "linkat", Create, PathAt(2)),
        (libc::SYS_write, "write", Write, Fd(0)),
        (libc::SYS_writev, "writev", Write, Fd(0)),
        (libc::SYS_pwrite64, "pwrite", Write, Fd(0)),
        (libc::SYS_pwritev, "pwritev", Write, Fd(0)),
        (libc::SYS_pwritev2, "pwritev2", Write, Fd(0)),
        (libc::SYS_sendfile, "sendfile", Write, Fd(0)),
        (libc::SYS_copy_file_range, "copy_file_range", Write, Fd(2)),
        (libc::SYS_ftruncate, "ftruncate", Write, Fd(0)),
        (libc::SYS_fallocate, "fallocate", Write, Fd(0)),
        (libc::SYS_fchmod, "fchmod", Write, Fd(0)),
        (libc::SYS_fsync, "fsync", Sync, Fd(0)),
        (libc::SYS_fdatasync, "fdatasync", Sync, Fd(0)),
        (libc::SYS_rename, "rename", Rename, Path(0)),
        (libc::SYS_renameat, "renameat", Rename, PathAt(0)),
        (libc::SYS_renameat2, "renameat2", Rename, PathAt(0)),
        (libc::SYS_unlink, "unlink", Remove, Path(0)),
        (libc::SYS_unlinkat, "unlinkat", Remove, PathAt(0)),
        (libc::SYS_rmdir, "rmdir", Remove, Path(0)),
    ]
};

/// A call that has not been carried out yet.
pub(super) struct Call {
    pub(super) thread: u32,
    pub(super) name: &'static str,
    pub(super) change: Change,
    pub(super) path: PathBuf,
}

/// Runs `start`. In the processes that it starts, and in theirs, each call waits for `decide`, and
/// fails with the error number that it returns, if any.
pub(super) fn intercept<T: Send>(
    decide: impl FnMut(Call) -> Option<i32> + Send + 'static,
    start: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    // This thread ends with the last of those processes.
    thread::spawn(move || receiver.recv().map(|listener| serve(&listener, decide)));
    let filtered = move || {
        sender.send(install_filter().context("cannot install a seccomp listener")?)?;
        start()
    };
    thread::scope(|scope| scope.spawn(filtered).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn install_filter() -> io::Result<OwnedFd> {
    let step = |code: u32, jt: usize, k| sock_filter { code: code as u16, jt: jt as u8, jf: 0, k };
    let mut program = vec![step(libc::BPF_LD | libc::BPF_ABS, 0, 0)];
    for (index, (number, ..)) in CALLS.iter().enumerate() {
        program.push(step(libc::BPF_JMP | libc::BPF_JEQ, CALLS.len() - index, *number as u32));
    }
    let verdicts = [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF];
    program.extend(verdicts.map(|verdict| step(libc::BPF_RET, 0, verdict)));
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: The program outlives the call, which returns a new fd.
    unsafe {
        match libc::syscall(libc::SYS_seccomp, mode, flags, &program) {
            -1 => Err(io::Error::last_os_error()),
            listener => Ok(OwnedFd::from_raw_fd(listener as i32)),
        }
    }
}

fn serve(listener: &OwnedFd, mut decide: impl FnMut(Call) -> Option<i32>) {
    loop {
        let mut waits = [PollFd::new(listener, PollFlags::IN)];
        if poll(&mut waits, None).is_ok() && waits[0].revents().contains(PollFlags::HUP) {
            return;
        }
        // SAFETY: The structure is plain integers.
        let mut notification: seccomp_notif = unsafe { std::mem::zeroed() };
        let fd = listener.as_raw_fd();
        // SAFETY: The request takes that structure. It fails if the caller has gone meanwhile.
        if unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification) } != 0 {
            continue;
        }
        let (error, flags) = match describe(&notification).and_then(&mut decide) {
            Some(errno) => (-errno, 0),
            None => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let answer = seccomp_notif_resp { id: notification.id, val: 0, error, flags };
        // SAFETY: As above.
        unsafe { libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
    }
}

fn describe(notification: &seccomp_notif) -> Option<Call> {
    let (thread, arguments) = (notification.pid, notification.data.args);
    let &(_, name, change, operand) =
        CALLS.iter().find(|(number, ..)| *number as i32 == notification.data.nr)?;
    let fd_path = |index: usize| match arguments[index] as i32 {
        libc::AT_FDCWD => fs::read_link(format!("/proc/{thread}/cwd")).ok(),
        number => fs::read_link(format!("/proc/{thread}/fd/{number}")).ok(),
    };
    let path_from = |directory: Option<PathBuf>, index: usize| {
        let mut bytes = [0; 1024];
        let memory = File::open(format!("/proc/{thread}/mem")).ok()?;
        memory.read_at(&mut bytes, arguments[index]).ok()?;
        let path =
            Path::new(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes()));
        // A sandbox's files are named through the fd of their directory.
        let Ok(mut rest) = path.strip_prefix("/proc/self/fd").map(Path::components) else {
            return Some(directory?.join(path));
        };
        let fd = Path::new(&format!("/proc/{thread}/fd")).join(rest.next()?);
        Some(fs::read_link(fd).ok()?.join(rest))
    };
    let creates = |flags: usize| arguments[flags] as i32 & libc::O_CREAT != 0;
    let path = match operand {
        _ if name == "open" && !creates(1) || name == "openat" && !creates(2) => None,
        Operand::Fd(index) => fd_path(index),
        Operand::Path(index) => path_from(fs::read_link(format!("/proc/{thread}/cwd")).ok(), index),
        Operand::PathAt(index) => path_from(fd_path(index), index + 1),
    }?;
    Some(Call { thread, name, change, path })
}
