//! Forks, and sets up what a child inherits: signal masks and fds.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::time::Duration;

use rustix::io::Result;
use rustix::process::{Pid, Resource, Rlimit};

use crate::failure::check;

/// The limit on the fds of every process.
const MAX_FDS: RawFd = 1 << 16;
/// What a program can raise it to, which is all that Linux allows by default.
const HARD_MAX_FDS: u64 = 1 << 20;

pub(crate) fn is_init() -> bool {
    rustix::process::getpid().is_init()
}

/// Runs `child` in a new process, which exits with the code that it returns.
pub(crate) fn fork(child: impl FnOnce() -> u8) -> Result<Pid> {
    // SAFETY: the only other threads watch the locks of shares and relay ports. They take no lock
    // but the allocator's, which the C library releases in the child.
    match Pid::from_raw(check(unsafe { libc::fork() })?) {
        Some(pid) => Ok(pid),
        None => exit(child()),
    }
}

/// Exits without the clean-up that belongs to a forked child's parent.
pub(crate) fn exit(code: u8) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

/// Closes all fds but the standard streams and `kept`. The caller must never return to the owners
/// of the others, which holds in the child of [`fork`].
pub(crate) fn close_other_fds(kept: &[BorrowedFd]) {
    let mut first = 3;
    while first < MAX_FDS {
        let later = kept.iter().map(AsRawFd::as_raw_fd).filter(|&number| number >= first);
        let end = later.min().unwrap_or(MAX_FDS);
        // SAFETY: nothing uses these fds again.
        if first < end && unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) } != 0 {
            // Linux before 5.9 has no `close_range`.
            for number in first..end {
                // SAFETY: as above.
                unsafe { libc::close(number) };
            }
        }
        first = end + 1;
    }
}

pub(crate) fn raise_fd_limit() -> Result<()> {
    let limit = Rlimit { current: Some(MAX_FDS as u64), maximum: Some(HARD_MAX_FDS) };
    rustix::process::setrlimit(Resource::Nofile, limit)
}

pub(crate) fn block_all_signals() -> Result<()> {
    set_signal_mask(&signal_set(libc::sigfillset))
}

pub(crate) fn unblock_all_signals() -> Result<()> {
    set_signal_mask(&signal_set(libc::sigemptyset))
}

fn set_signal_mask(mask: &libc::sigset_t) -> Result<()> {
    // SAFETY: it only reads the mask.
    check(unsafe { libc::sigprocmask(libc::SIG_SETMASK, mask, null_mut()) }).map(drop)
}

/// A signalfd that is readable after a child has changed state, provided that `SIGCHLD` is blocked.
pub(crate) fn sigchld_fd() -> Result<OwnedFd> {
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: it only reads the set, and returns an fd that nothing else owns.
    unsafe { Ok(OwnedFd::from_raw_fd(check(libc::signalfd(-1, &only_sigchld(), flags))?)) }
}

/// Waits for `SIGCHLD`, which must be blocked. Returns whether it came within `timeout`.
pub(crate) fn wait_for_sigchld(timeout: Duration) -> bool {
    let timeout =
        libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
    // SAFETY: it only reads the set and the timeout.
    unsafe { libc::sigtimedwait(&only_sigchld(), null_mut(), &timeout) != -1 }
}

fn only_sigchld() -> libc::sigset_t {
    let mut set = signal_set(libc::sigemptyset);
    // SAFETY: the set is initialized.
    unsafe { libc::sigaddset(&mut set, libc::SIGCHLD) };
    set
}

fn signal_set(initialize: unsafe extern "C" fn(*mut libc::sigset_t) -> c_int) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: any bytes are a valid set, and both functions write only within it.
    unsafe {
        initialize(set.as_mut_ptr());
        set.assume_init()
    }
}
