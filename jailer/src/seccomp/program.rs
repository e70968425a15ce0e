//! Writes a filter's instructions.
//!
//! The kernel's time to load a filter grows with its length, and every restore pays it. seccompiler
//! spends five or six instructions on each member of a list, where one will do.

use libc::{c_int, c_long};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, sock_filter};

// Offsets in `seccomp_data`.
const CALL: u32 = 0;
const ARGUMENTS: u32 = 16;

/// Holds if the low half of an argument, under the mask, is one of the values.
pub(super) struct Condition<'a> {
    pub(super) argument: u32,
    pub(super) mask: c_int,
    pub(super) values: &'a [c_int],
}

/// Rules that are tried in order. Between two of them, the call's number is loaded.
pub(super) struct Program(BpfProgram);

impl Program {
    pub(super) fn new() -> seccompiler::Result<Self> {
        // The kernel interprets a new filter for every call number, to cache the verdicts, until it
        // reads an argument. That takes longer than a clone would ever save by the cache.
        let mut steps = vec![load(ARGUMENTS)];
        // A filter with no rules is the check of the architecture and then a verdict.
        let (arch, no_rules) = (std::env::consts::ARCH.try_into()?, Default::default());
        let empty = SeccompFilter::new(no_rules, SeccompAction::Trap, SeccompAction::Allow, arch)?;
        steps.extend(BpfProgram::try_from(empty)?);
        steps.pop();
        steps.push(load(CALL));
        Ok(Self(steps))
    }

    pub(super) fn allow(&mut self, calls: &[c_long]) {
        let jump = |(remaining, &call): (usize, &c_long)| {
            jump_if(call as u32, remaining, usize::from(remaining == 0))
        };
        self.0.extend((0..calls.len()).rev().zip(calls).map(jump));
        self.0.push(verdict(libc::SECCOMP_RET_ALLOW));
    }

    pub(super) fn allow_if(&mut self, call: c_long, conditions: &[Condition<'_>]) {
        self.decide(call, conditions, libc::SECCOMP_RET_TRAP);
    }

    pub(super) fn allow_or_fail(
        &mut self,
        call: c_long,
        conditions: &[Condition<'_>],
        errno: c_int,
    ) {
        self.decide(call, conditions, libc::SECCOMP_RET_ERRNO | errno as u32);
    }

    pub(super) fn fail(&mut self, call: c_long, errno: c_int) {
        self.0
            .extend([jump_if(call as u32, 0, 1), verdict(libc::SECCOMP_RET_ERRNO | errno as u32)]);
    }

    fn decide(&mut self, call: c_long, conditions: &[Condition<'_>], otherwise: u32) {
        let mut steps = BpfProgram::new();
        for &Condition { argument, mask, values } in conditions {
            steps.push(load(ARGUMENTS + 8 * argument));
            let and = libc::BPF_ALU | libc::BPF_AND | libc::BPF_K;
            steps.extend((mask != !0).then(|| step(and, mask as u32)));
            // A match skips the other values and the refusal.
            let skips = (1..=values.len()).rev();
            steps.extend(values.iter().zip(skips).map(|(&it, skip)| jump_if(it as u32, skip, 0)));
            steps.push(verdict(otherwise));
        }
        steps.push(verdict(libc::SECCOMP_RET_ALLOW));
        self.0.push(jump_if(call as u32, 0, steps.len()));
        self.0.extend(steps);
    }

    /// Forbids every other call.
    pub(super) fn finish(mut self) -> BpfProgram {
        self.0.push(verdict(libc::SECCOMP_RET_TRAP));
        self.0
    }
}

fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset)
}

fn jump_if(value: u32, skip_if_equal: usize, skip_if_not: usize) -> sock_filter {
    let [jt, jf] =
        [skip_if_equal, skip_if_not].map(|skip| skip.try_into().expect("the lists are short"));
    sock_filter { jt, jf, ..step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value) }
}

fn verdict(action: u32) -> sock_filter {
    step(libc::BPF_RET | libc::BPF_K, action)
}
