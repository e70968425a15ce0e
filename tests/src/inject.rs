//! Uses ptrace on a VMM that the test started: to try its filter, or to delay its end.

#![allow(unsafe_code)]

use std::io;

use anyhow::{Result, ensure};
use libc::{c_long, c_uint, pid_t, user_regs_struct};

use crate::expect::eventually;
use crate::process::Process;

/// The length of the `syscall` instruction.
const SYSCALL_LEN: u64 = 2;
const NO_CALL: u64 = u64::MAX;

/// Catches the thread in some system call, and has it make this one from the same instruction.
pub fn system_call(thread: &Process, number: c_long, arguments: [u64; 4]) -> Result<()> {
    let id = thread.pid().try_into()?;
    eventually("the thread is in a system call", || {
        ptrace(libc::PTRACE_SEIZE, id, None)?;
        ptrace(libc::PTRACE_INTERRUPT, id, None)?;
        // SAFETY: The status may be null.
        let stopped = unsafe { libc::waitpid(id, std::ptr::null_mut(), libc::__WALL) };
        ensure!(stopped == id, "cannot wait for the thread: {}", io::Error::last_os_error());

        // SAFETY: The structure is plain integers.
        let mut registers: user_regs_struct = unsafe { std::mem::zeroed() };
        ptrace(libc::PTRACE_GETREGS, id, Some(&mut registers))?;
        let is_in_call = registers.orig_rax != NO_CALL;
        if is_in_call {
            // The kernel must not restart the call that was interrupted.
            (registers.orig_rax, registers.rax) = (NO_CALL, number as u64);
            [registers.rdi, registers.rsi, registers.rdx, registers.r10] = arguments;
            registers.rip -= SYSCALL_LEN;
            ptrace(libc::PTRACE_SETREGS, id, Some(&mut registers))?;
        }
        ptrace(libc::PTRACE_DETACH, id, None)?;
        Ok(is_in_call)
    })
}

/// While this lives, the process's parent cannot learn that it has ended, as if that took long.
#[derive(Debug)]
pub struct DelayedExit(pid_t);

impl DelayedExit {
    /// Dropping the result kills the process, if it still runs.
    pub fn of(process: &Process) -> Result<Self> {
        let id = process.pid().try_into()?;
        ptrace(libc::PTRACE_SEIZE, id, None).map(|()| Self(id))
    }
}

impl Drop for DelayedExit {
    fn drop(&mut self) {
        // SAFETY: The calls take no pointer but the status, which may be null. Until this wait the
        // pid cannot be another process's.
        unsafe {
            libc::kill(self.0, libc::SIGKILL);
            libc::waitpid(self.0, std::ptr::null_mut(), libc::__WALL);
        }
    }
}

fn ptrace(request: c_uint, id: pid_t, registers: Option<&mut user_regs_struct>) -> Result<()> {
    let data = registers.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: The requests above take either no data or one set of registers.
    let result = unsafe { libc::ptrace(request, id, 0_usize, data) };
    ensure!(result == 0, "ptrace request {request:#x}: {}", io::Error::last_os_error());
    Ok(())
}
