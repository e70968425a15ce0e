//! Runs the generated filters in an interpreter, and compares their verdicts with the lists.

use libc::{
    SECCOMP_RET_ALLOW as ALLOW, SECCOMP_RET_ERRNO as ERRNO, SECCOMP_RET_KILL_PROCESS as KILL,
    SECCOMP_RET_TRAP as TRAP,
};
use seccompiler::BpfProgram;

use super::*;

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const AUDIT_ARCH_I386: u32 = 0x4000_0003;
const X32_SYSCALL_BIT: c_long = 0x4000_0000;
/// Well above the highest number that Linux has assigned.
const CALL_NUMBERS: std::ops::Range<c_long> = 0..1024;
/// `KVM_RUN`, `KVM_IRQ_LINE`, and `KVM_GET_REGS`, which has the top bit of a `c_int` set.
const IOCTLS: [u64; 3] = [0xae80, 0x4008_ae61, 0x8090_ae81];
const PROFILES: [Profile; 3] = [Profile::Supervised, Profile::Standalone, Profile::Supervisor];

struct Filter(BpfProgram);

impl Filter {
    fn of(profile: Profile) -> Self {
        Self(compile(profile, &IOCTLS).unwrap().finish())
    }

    /// The verdict on a call with these first arguments, and zeros after them.
    fn verdict(&self, call: c_long, arguments: &[u64]) -> u32 {
        self.verdict_on(AUDIT_ARCH_X86_64, call, arguments)
    }

    fn verdict_on(&self, arch: u32, call: c_long, arguments: &[u64]) -> u32 {
        const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
        const AND: u32 = libc::BPF_ALU | libc::BPF_AND | libc::BPF_K;
        const JUMP_IF_EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
        const RETURN: u32 = libc::BPF_RET | libc::BPF_K;

        // `struct seccomp_data`, as 32-bit words.
        let mut data = vec![call as u32, arch, 0, 0];
        for &argument in arguments {
            data.extend([argument as u32, (argument >> 32) as u32]);
        }
        data.resize(16, 0);

        let (mut accumulator, mut next) = (0, 0);
        loop {
            let instruction = &self.0[next];
            next += 1;
            match u32::from(instruction.code) {
                LOAD => accumulator = data[instruction.k as usize / 4],
                AND => accumulator &= instruction.k,
                JUMP_IF_EQUAL if accumulator == instruction.k => next += instruction.jt as usize,
                JUMP_IF_EQUAL => next += instruction.jf as usize,
                RETURN => return instruction.k,
                code => panic!("the interpreter lacks the instruction {code:#x}"),
            }
        }
    }

    /// Asserts the verdict on a call for each set of arguments.
    #[track_caller]
    fn expect(&self, verdict: u32, call: c_long, cases: &[&[c_int]]) {
        for case in cases {
            let arguments: Vec<_> = case.iter().map(|&argument| argument as u64).collect();
            assert_eq!(self.verdict(call, &arguments), verdict, "call {call} with {case:?}");
        }
    }
}

#[test]
fn only_the_listed_calls_are_allowed_with_any_arguments() {
    for (profile, listed) in [
        (Profile::Supervised, COMMON.to_vec()),
        (Profile::Standalone, [COMMON, STANDALONE].concat()),
        (Profile::Supervisor, [COMMON, STANDALONE, SUPERVISOR].concat()),
    ] {
        let filter = Filter::of(profile);
        for call in CALL_NUMBERS {
            let expected = match call {
                _ if listed.contains(&call) => ALLOW,
                libc::SYS_clone3 => ERRNO | libc::ENOSYS as u32,
                libc::SYS_prctl => ERRNO | libc::EINVAL as u32,
                _ => TRAP,
            };
            // No condition holds for these arguments.
            assert_eq!(filter.verdict(call, &[u64::MAX; 6]), expected, "{profile:?}, call {call}");
        }
    }
}

/// A wrong jump could compare an argument as if it were the call's number.
#[test]
fn no_argument_opens_a_call_that_has_no_rule() {
    use libc::*;
    let conditional = [
        SYS_ioctl,
        SYS_fcntl,
        SYS_kill,
        SYS_socket,
        SYS_sendto,
        SYS_sendmsg,
        SYS_mmap,
        SYS_mprotect,
        SYS_clone,
        SYS_prctl,
        SYS_tgkill,
        SYS_rt_sigaction,
    ];
    for profile in PROFILES {
        let filter = Filter::of(profile);
        for call in CALL_NUMBERS.filter(|call| !conditional.contains(call)) {
            let expected = filter.verdict(call, &[u64::MAX; 6]);
            for argument in [0, 1, SYS_close as u64, SYS_exit_group as u64, IOCTLS[0]] {
                assert_eq!(filter.verdict(call, &[argument; 6]), expected, "call {call}");
            }
        }
    }
}

#[test]
fn no_profile_can_run_a_program_trace_mount_or_change_its_identity() {
    use libc::*;
    for profile in PROFILES {
        for call in [
            SYS_execve,
            SYS_execveat,
            SYS_fork,
            SYS_vfork,
            SYS_ptrace,
            SYS_process_vm_readv,
            SYS_mount,
            SYS_chroot,
            SYS_unshare,
            SYS_setns,
            SYS_setuid,
            SYS_capset,
            SYS_bpf,
            SYS_seccomp,
            SYS_io_uring_setup,
            SYS_userfaultfd,
        ] {
            Filter::of(profile).expect(TRAP, call, &[&[]]);
        }
    }
}

#[test]
fn a_supervised_vmm_cannot_open_anything() {
    let filter = Filter::of(Profile::Supervised);
    for call in [libc::SYS_open, libc::SYS_openat, libc::SYS_openat2, libc::SYS_connect] {
        filter.expect(TRAP, call, &[&[]]);
    }
    filter.expect(TRAP, libc::SYS_socket, &[&[libc::AF_UNIX, libc::SOCK_STREAM]]);
}

#[test]
fn calls_by_another_abi_are_refused() {
    for profile in PROFILES {
        let filter = Filter::of(profile);
        for call in CALL_NUMBERS {
            assert_eq!(filter.verdict_on(AUDIT_ARCH_I386, call, &[]), KILL);
            assert_eq!(filter.verdict(call | X32_SYSCALL_BIT, &[]), TRAP);
        }
    }
}

#[test]
fn only_the_listed_ioctls_are_allowed() {
    let allowed = [&IOCTLS[..], &[libc::FIONBIO]].concat();
    // Every type and number without a size, and every request that is one bit from an allowed one.
    let mut requests: Vec<u64> = (0..=0xffff).collect();
    for request in &allowed {
        requests.push(*request);
        requests.extend((0..32).map(|bit| request ^ (1 << bit)));
    }
    for profile in PROFILES {
        let filter = Filter::of(profile);
        for &request in &requests {
            let expected = if allowed.contains(&request) { ALLOW } else { TRAP };
            assert_eq!(filter.verdict(libc::SYS_ioctl, &[3, request]), expected, "{request:#x}");
        }
        // The kernel ignores the high half, which a C library may fill by sign extension.
        assert_eq!(filter.verdict(libc::SYS_ioctl, &[3, 0xffff_ffff_8090_ae81]), ALLOW);
        assert_eq!(filter.verdict(libc::SYS_ioctl, &[3, IOCTLS[0] << 32]), TRAP);
    }
}

#[test]
fn memory_cannot_be_made_executable() {
    let writable = libc::PROT_READ | libc::PROT_WRITE;
    for filter in PROFILES.map(Filter::of) {
        for call in [libc::SYS_mmap, libc::SYS_mprotect] {
            filter.expect(ALLOW, call, &[&[0, 4096, writable], &[0, 4096, libc::PROT_NONE]]);
            filter.expect(TRAP, call, &[&[0, 4096, writable | libc::PROT_EXEC]]);
        }
    }
}

#[test]
fn clone_makes_only_threads_in_the_same_namespaces() {
    let thread = libc::CLONE_VM | libc::CLONE_SIGHAND | libc::CLONE_THREAD;
    for filter in PROFILES.map(Filter::of) {
        filter.expect(ALLOW, libc::SYS_clone, &[&[thread]]);
        filter.expect(TRAP, libc::SYS_clone, &[&[libc::SIGCHLD], &[libc::CLONE_VM]]);
        for namespace in [libc::CLONE_NEWUSER, libc::CLONE_NEWNET, libc::CLONE_NEWNS] {
            filter.expect(TRAP, libc::SYS_clone, &[&[thread | namespace]]);
        }
    }
}

#[test]
fn only_unix_streams_can_be_made_and_they_carry_no_out_of_band_data() {
    use libc::{AF_INET, AF_UNIX, AF_VSOCK, MSG_NOSIGNAL, MSG_OOB, SOCK_DGRAM, SOCK_STREAM};
    for filter in [Profile::Standalone, Profile::Supervisor].map(Filter::of) {
        let with_flags = SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        filter.expect(ALLOW, libc::SYS_socket, &[&[AF_UNIX, SOCK_STREAM], &[AF_UNIX, with_flags]]);
        let others: [&[_]; 3] =
            [&[AF_UNIX, SOCK_DGRAM], &[AF_INET, SOCK_STREAM], &[AF_VSOCK, SOCK_STREAM]];
        filter.expect(TRAP, libc::SYS_socket, &others);
    }
    for filter in PROFILES.map(Filter::of) {
        filter.expect(ALLOW, libc::SYS_sendto, &[&[3, 1, 1, MSG_NOSIGNAL]]);
        filter.expect(TRAP, libc::SYS_sendto, &[&[3, 0, 0, MSG_NOSIGNAL | MSG_OOB]]);
        filter.expect(ALLOW, libc::SYS_sendmsg, &[&[3, 1, MSG_NOSIGNAL]]);
        filter.expect(TRAP, libc::SYS_sendmsg, &[&[3, 0, MSG_OOB]]);
    }
}

#[test]
fn a_sandboxs_vmm_cannot_make_a_published_port_call_out_or_listen_elsewhere() {
    use libc::{IPPROTO_TCP, MSG_FASTOPEN, SO_LINGER, SOL_SOCKET, TCP_FASTOPEN_CONNECT};
    let filter = Filter::of(Profile::Supervised);
    for call in [libc::SYS_connect, libc::SYS_bind, libc::SYS_listen, libc::SYS_sendmmsg] {
        filter.expect(TRAP, call, &[&[3]]);
    }
    filter.expect(TRAP, libc::SYS_sendto, &[&[3, 1, 1, MSG_FASTOPEN]]);
    filter.expect(TRAP, libc::SYS_sendmsg, &[&[3, 1, MSG_FASTOPEN]]);
    filter.expect(ALLOW, libc::SYS_setsockopt, &[&[3, SOL_SOCKET, SO_LINGER]]);
    let others: [&[_]; 3] = [
        &[3, IPPROTO_TCP, TCP_FASTOPEN_CONNECT],
        &[3, IPPROTO_TCP, SO_LINGER],
        &[3, SOL_SOCKET, libc::SO_REUSEPORT],
    ];
    filter.expect(TRAP, libc::SYS_setsockopt, &others);
}

#[test]
fn only_a_supervisor_can_signal_another_process() {
    let own_pid = std::process::id() as c_int;
    for profile in PROFILES {
        let filter = Filter::of(profile);
        filter.expect(ALLOW, libc::SYS_tgkill, &[&[own_pid, 5, libc::SIGRTMIN()]]);
        filter.expect(TRAP, libc::SYS_tgkill, &[&[own_pid + 1, own_pid, libc::SIGRTMIN()]]);
        let on_sigkill = if profile == Profile::Supervisor { ALLOW } else { TRAP };
        filter.expect(on_sigkill, libc::SYS_kill, &[&[5, libc::SIGKILL]]);
        filter.expect(TRAP, libc::SYS_kill, &[&[5, libc::SIGSTOP]]);
    }
}

#[test]
fn the_handler_of_sigsys_cannot_be_replaced() {
    for filter in PROFILES.map(Filter::of) {
        filter.expect(ALLOW, libc::SYS_rt_sigaction, &[&[libc::SIGRTMIN()], &[libc::SIGABRT]]);
        filter.expect(TRAP, libc::SYS_rt_sigaction, &[&[libc::SIGSYS]]);
    }
}

#[test]
fn a_vmm_has_only_the_fcntl_and_prctl_commands_that_it_needs() {
    for (profile, on_getfl) in [(Profile::Supervised, TRAP), (Profile::Standalone, ALLOW)] {
        let filter = Filter::of(profile);
        filter.expect(ALLOW, libc::SYS_fcntl, &[&[3, libc::F_DUPFD_CLOEXEC], &[3, libc::F_GETFD]]);
        filter.expect(on_getfl, libc::SYS_fcntl, &[&[3, libc::F_GETFL]]);
        filter.expect(TRAP, libc::SYS_fcntl, &[&[3, libc::F_SETFL], &[3, libc::F_SETOWN]]);
        filter.expect(ALLOW, libc::SYS_prctl, &[&[libc::PR_SET_NAME]]);
        filter.expect(ERRNO | libc::EINVAL as u32, libc::SYS_prctl, &[&[libc::PR_SET_DUMPABLE]]);
    }
}
