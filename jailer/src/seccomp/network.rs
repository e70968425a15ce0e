//! The system calls of a sandbox's network process. It has one thread and opens no file, and its
//! only new sockets are ordinary ones for TCP, UDP and pings.

use libc::c_long;

use super::program::{Condition, Program};

const ALLOWED: &[c_long] = &[
    // Sockets that are already open. The supervisor's messages bring fds.
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_accept4,
    libc::SYS_getsockname,
    libc::SYS_getpeername,
    libc::SYS_shutdown,
    libc::SYS_close,
    // The files that it has opened beforehand.
    libc::SYS_pread64,
    // Events and the clock.
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_ctl,
    libc::SYS_futex,
    libc::SYS_clock_gettime,
    // Memory.
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_madvise,
    // Keys and sequence numbers.
    libc::SYS_getrandom,
    // A panic's message, signals and the exit.
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_restart_syscall,
    libc::SYS_exit_group,
];

pub(super) fn complete(mut program: Program) -> Program {
    let is = |argument, values| Condition { argument, mask: !0, values };
    let lacks = |argument, mask| Condition { argument, mask, values: &[0] };
    program.allow_if(libc::SYS_sendto, &[lacks(3, libc::MSG_OOB)]);
    program.allow(ALLOWED);
    program.allow_if(libc::SYS_sendmsg, &[lacks(2, libc::MSG_OOB)]);

    let mask = !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
    let kinds = Condition { argument: 1, mask, values: &[libc::SOCK_STREAM, libc::SOCK_DGRAM] };
    let protocols = is(2, &[0, libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6]);
    program
        .allow_if(libc::SYS_socket, &[is(0, &[libc::AF_INET, libc::AF_INET6]), kinds, protocols]);
    program.allow(&[libc::SYS_connect]);
    let options = [
        libc::SO_KEEPALIVE,
        libc::SO_LINGER,
        libc::TCP_NODELAY,
        libc::TCP_KEEPIDLE,
        libc::TCP_NOTSENT_LOWAT,
    ];
    let levels = is(1, &[libc::SOL_SOCKET, libc::IPPROTO_TCP]);
    program.allow_if(libc::SYS_setsockopt, &[levels, is(2, &options)]);
    program.allow_if(libc::SYS_getsockopt, &[is(1, &[libc::SOL_SOCKET]), is(2, &[libc::SO_ERROR])]);

    program.allow_if(libc::SYS_mmap, &[lacks(2, libc::PROT_EXEC)]);
    program.allow_or_fail(libc::SYS_prctl, &[is(0, &[libc::PR_SET_NAME])], libc::EINVAL);
    // A panic's backtrace tries to open files.
    program.fail(libc::SYS_openat, libc::EACCES);
    program.allow_if(libc::SYS_tgkill, &[is(0, &[std::process::id() as libc::c_int])]);
    program
}
