//! The system calls that a VMM and its helpers may make. Any other raises `SIGSYS` and is not carried out.
//!
//! The lists also hold what glibc, from 2.33 on, and Rust's library call on their own, even if
//! only after a failure.

mod network;
mod program;
#[cfg(test)]
mod tests;

use libc::{c_int, c_long};

use self::program::{Condition, Program};
use crate::error::Result;

/// The kind of process that a filter is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Profile {
    /// A sandbox's VMM, which gets all its fds from its supervisor.
    Supervised,
    /// A VMM that opens files and sockets by their paths, and may have the terminal.
    Standalone,
    /// A sandbox's supervisor.
    Supervisor,
    /// A sandbox's network process.
    Network,
}

/// For every VMM, with any arguments.
const COMMON: &[c_long] = &[
    // Fds that are already open.
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_readv,
    libc::SYS_writev,
    libc::SYS_close,
    // Disks and snapshots.
    libc::SYS_preadv,
    libc::SYS_preadv2,
    libc::SYS_pwritev,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_lseek,
    libc::SYS_fstat,
    libc::SYS_fstatfs,
    libc::SYS_statx,
    libc::SYS_flock,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
    libc::SYS_copy_file_range,
    libc::SYS_sync_file_range,
    libc::SYS_fdatasync,
    // Clients of vsock, published ports, gdb and the API.
    libc::SYS_accept4,
    libc::SYS_recvfrom,
    libc::SYS_shutdown,
    // Fds from the process outside the jail.
    libc::SYS_recvmsg,
    // Events, and the timers of devices.
    libc::SYS_ppoll,
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_create1,
    libc::SYS_eventfd2,
    libc::SYS_timerfd_create,
    libc::SYS_timerfd_settime,
    // Memory. glibc's advice changes with its version and its tunables.
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_madvise,
    // Threads. A channel yields only under contention, and glibc has `rseq` from 2.35.
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_rseq,
    libc::SYS_set_robust_list,
    libc::SYS_exit,
    libc::SYS_exit_group,
    // Signals, `abort` and a panic's message. The kernel restarts a wait after SIGSTOP.
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_restart_syscall,
    // The clock, where the vDSO cannot read it; the generation ID and entropy.
    libc::SYS_clock_gettime,
    libc::SYS_getrandom,
];

const STANDALONE: &[c_long] = &[
    // Kernels, disks and snapshots. A panic's backtrace opens files too.
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_fsync,
    libc::SYS_rename,
    libc::SYS_renameat2,
    libc::SYS_unlink,
    // A state file that gains a working set keeps its mode and owner.
    libc::SYS_fchmod,
    libc::SYS_fchown,
    // Who may read a new file depends on ACLs.
    libc::SYS_getxattr,
    libc::SYS_fsetxattr,
    libc::SYS_fremovexattr,
    // Which hugetlb pages are in use.
    libc::SYS_mincore,
    // `realpath`, which falls back on `faccessat` where a container hides its successor.
    libc::SYS_getcwd,
    libc::SYS_readlink,
    libc::SYS_faccessat2,
    libc::SYS_faccessat,
    // Removing the directory that a killed snapshot left. Some glibcs have no plain `fstat`.
    libc::SYS_newfstatat,
    libc::SYS_getdents64,
    libc::SYS_unlinkat,
    // Vsock, and a userfaultfd's server.
    libc::SYS_bind,
    libc::SYS_listen,
    libc::SYS_connect,
    // The console on a terminal.
    libc::SYS_pipe2,
    libc::SYS_getpgid,
];

/// What a supervisor needs besides a standalone VMM's calls: to write snapshots wherever its user
/// can, and to end its children and clean up.
const SUPERVISOR: &[c_long] = &[
    libc::SYS_setsockopt,
    libc::SYS_fcntl,
    libc::SYS_mkdir,
    libc::SYS_mkdirat,
    libc::SYS_rmdir,
    libc::SYS_renameat,
    libc::SYS_linkat,
    libc::SYS_symlink,
    libc::SYS_symlinkat,
    libc::SYS_readlinkat,
    libc::SYS_statfs,
    libc::SYS_chmod,
    libc::SYS_fgetxattr,
    libc::SYS_geteuid,
    libc::SYS_getegid,
    libc::SYS_uname,
    libc::SYS_poll,
    libc::SYS_clock_nanosleep,
    libc::SYS_pidfd_send_signal,
    libc::SYS_wait4,
    libc::SYS_waitid,
    libc::SYS_utimensat,
];

const NEW_NAMESPACES: c_int = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;

/// glibc sets its handler when the first thread starts.
const SIGSETXID: c_int = 33;

/// Confines the calling thread, and every thread that it starts, to the allow-list.
///
/// `ioctls` are the only requests that `ioctl` may make, besides making a socket non-blocking.
pub fn install(profile: Profile, ioctls: &[u64]) -> Result<()> {
    Ok(seccompiler::apply_filter(&compile(profile, ioctls)?.finish())?)
}

fn compile(profile: Profile, ioctls: &[u64]) -> seccompiler::Result<Program> {
    let is = |argument, values| Condition { argument, mask: !0, values };
    let lacks = |argument, mask| Condition { argument, mask, values: &[0] };
    let mut program = Program::new()?;

    // The kernel reads only the low half of a request.
    let requests: Vec<_> =
        ioctls.iter().chain(&[libc::FIONBIO]).map(|&request| request as c_int).collect();
    program.allow_if(libc::SYS_ioctl, &[is(1, &requests)]);
    // A debug build asks `F_GETFD` of what it closes, reading a directory takes the next two, and a
    // lease says whether a diff can be merged in place.
    const F_SETSIG: c_int = 10;
    let commands = [
        libc::F_DUPFD_CLOEXEC,
        libc::F_GETFD,
        libc::F_GETFL,
        libc::F_SETFD,
        libc::F_SETLEASE,
        F_SETSIG,
    ];
    match profile {
        Profile::Supervised => {
            program.allow(COMMON);
            program.allow_if(libc::SYS_fcntl, &[is(1, &commands[..2])]);
            // This is how it resets a connection to a published port.
            let is_linger = [is(1, &[libc::SOL_SOCKET]), is(2, &[libc::SO_LINGER])];
            program.allow_if(libc::SYS_setsockopt, &is_linger);
        }
        Profile::Standalone => {
            program.allow(&[COMMON, STANDALONE].concat());
            program.allow_if(libc::SYS_fcntl, &[is(1, &commands)]);
        }
        Profile::Supervisor => {
            program.allow(&[COMMON, STANDALONE, SUPERVISOR].concat());
            program.allow_if(libc::SYS_kill, &[is(1, &[libc::SIGKILL])]);
        }
        Profile::Network => {
            program.allow_if(libc::SYS_fcntl, &[is(1, &commands[..2])]);
            return Ok(network::complete(program));
        }
    }
    if profile != Profile::Supervised {
        let mask = !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        let is_stream = Condition { argument: 1, mask, values: &[libc::SOCK_STREAM] };
        program.allow_if(libc::SYS_socket, &[is(0, &[libc::AF_UNIX]), is_stream]);
    }
    // With `MSG_FASTOPEN`, a TCP socket that has been shut down connects to any address.
    let forbidden_flags = libc::MSG_OOB | libc::MSG_FASTOPEN;
    program.allow_if(libc::SYS_sendto, &[lacks(3, forbidden_flags)]);
    program.allow_if(libc::SYS_sendmsg, &[lacks(2, forbidden_flags)]);
    program.allow_if(libc::SYS_mmap, &[lacks(2, libc::PROT_EXEC)]);
    program.allow_if(libc::SYS_mprotect, &[lacks(2, libc::PROT_EXEC)]);

    let mask = libc::CLONE_THREAD | NEW_NAMESPACES;
    let is_thread = Condition { argument: 0, mask, values: &[libc::CLONE_THREAD] };
    program.allow_if(libc::SYS_clone, &[is_thread]);
    // A filter cannot read `clone3`'s flags. Told that the call does not exist, glibc uses `clone`.
    program.fail(libc::SYS_clone3, libc::ENOSYS);
    // With a tunable, glibc names its mappings until it is told that the kernel cannot.
    program.allow_or_fail(libc::SYS_prctl, &[is(0, &[libc::PR_SET_NAME])], libc::EINVAL);

    let own_pid = [std::process::id() as c_int];
    let signals = [libc::SIGRTMIN(), SIGSETXID, libc::SIGABRT];
    program.allow_if(libc::SYS_tgkill, &[is(0, &own_pid)]);
    program.allow_if(libc::SYS_rt_sigaction, &[is(0, &signals)]);
    Ok(program)
}
