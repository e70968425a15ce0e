//! Exit statuses. Scripts rely on them.

use std::fmt;
use std::io::{self, ErrorKind};

use calve_protocol::stop::exit_code;
use calve_sandbox::Error::{CannotRun, GuestEnded, Io, StartTimedOut, TimedOut};
use calve_sandbox::{Exit, ProcessExit};
use serde_json::{Value, json};

use crate::process::{describe, report, report_unless_blocked};

pub(crate) const SUCCESS: u8 = 0;
/// The VMM failed or its guest crashed, or `doctor` found that calve cannot run.
pub(crate) const FAILURE: u8 = 1;

// For `calve run`, which leaves the low numbers to the guest. `git bisect run` reads them as "bad".
const GUEST_REBOOTED: u8 = 120;
const GUEST_TRIPLE_FAULT: u8 = 121;
const GUEST_PANICKED: u8 = 122;
/// Not 0, because the command never finished.
const POWERED_OFF_DURING_COMMAND: u8 = 123;

// For every subcommand, as with `timeout` and `docker run`.
pub(crate) const TIMED_OUT: u8 = 124;
pub(crate) const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NO_SUCH_PROGRAM: u8 = 127;
const KILLED: u8 = 128 + libc::SIGKILL as u8;
const BROKEN_PIPE: u8 = 128 + libc::SIGPIPE as u8;

// The same as Firecracker's.
pub(crate) const FORBIDDEN_SYSTEM_CALL: u8 = 148;
pub(crate) const BUS_ERROR: u8 = 149;
pub(crate) const SEGMENTATION_FAULT: u8 = 150;
pub(crate) const BAD_CONFIGURATION: u8 = 152;
pub(crate) const BAD_ARGUMENTS: u8 = 153;

/// The status for a VM that has ended.
pub(crate) fn of_exit(exit: &Exit) -> u8 {
    match exit {
        Exit::PowerOff => SUCCESS,
        Exit::Reboot => GUEST_REBOOTED,
        Exit::TripleFault => GUEST_TRIPLE_FAULT,
        Exit::Panic => GUEST_PANICKED,
        Exit::Status(status) => *status,
        _ => OWN_FAILURE,
    }
}

/// The status for a VM that ended before its command did.
pub(crate) fn of_exit_during_command(exit: &Exit) -> u8 {
    match exit {
        Exit::PowerOff => POWERED_OFF_DURING_COMMAND,
        exit => of_exit(exit),
    }
}

/// The reader of calve's output has closed the pipe, as in `calve exec ... | head`.
#[derive(Debug)]
pub(crate) struct BrokenPipe;

impl fmt::Display for BrokenPipe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the reader of the output has closed the pipe")
    }
}

impl std::error::Error for BrokenPipe {}

/// The guest's kernel killed the command, or a child of it.
#[derive(Debug)]
struct OutOfMemory;

impl fmt::Display for OutOfMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the guest ran out of memory, and its kernel killed the command")
    }
}

impl std::error::Error for OutOfMemory {}

/// The error for a write to a [`Stream`](crate::output::Stream) that failed.
pub(crate) fn write_error(operation: &str, cause: io::Error) -> anyhow::Error {
    match cause.kind() {
        ErrorKind::BrokenPipe => BrokenPipe.into(),
        // One with an errno comes from a socket, and not from the command's deadline.
        ErrorKind::TimedOut if cause.raw_os_error().is_none() => TimedOut.into(),
        _ => anyhow::Error::new(cause).context(format!("cannot {operation}")),
    }
}

/// The status for a guest's command whose output was passed on.
pub(crate) fn of_command(end: calve_sandbox::Result<ProcessExit>) -> anyhow::Result<u8> {
    match end {
        Ok(exit) if exit.has_timed_out => Err(TimedOut.into()),
        Ok(exit) if exit.is_out_of_memory => Err(OutOfMemory.into()),
        Ok(exit) => Ok(exit_code(exit.status) as u8),
        Err(Io { operation, cause, .. }) => Err(write_error(&operation, cause)),
        Err(error) => Err(error.into()),
    }
}

/// How a command ended. The status alone is ambiguous, because a command can exit with any number.
pub(crate) fn to_json(end: &anyhow::Result<u8>) -> Value {
    let error = match end {
        Ok(status) => return json!({"outcome": "exited", "exit_code": status, "error": null}),
        Err(error) if error.is::<OutOfMemory>() => {
            let mut object = to_json(&Ok(KILLED));
            object["out_of_memory"] = true.into();
            return object;
        }
        Err(error) => error,
    };
    let outcome = match error.downcast_ref() {
        Some(TimedOut) => "timed_out",
        Some(CannotRun(_)) => "cannot_run",
        Some(GuestEnded { .. }) => "guest_ended",
        _ => "failed",
    };
    json!({"outcome": outcome, "exit_code": of_run_error(error), "error": describe(error)})
}

/// Prints the error, unless it is a broken pipe, which the status alone reports.
pub(crate) fn report_error(error: &anyhow::Error) {
    match of_error(error) {
        BROKEN_PIPE => {}
        TIMED_OUT => report_unless_blocked(describe(error)),
        _ => report(describe(error)),
    }
}

/// The status for a subcommand that was to run a command in a guest, and failed.
pub(crate) fn of_run_error(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(GuestEnded { exit, .. }) => of_exit_during_command(exit),
        _ => of_error(error),
    }
}

/// The status for a subcommand that failed.
pub(crate) fn of_error(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(TimedOut | StartTimedOut(_)) => TIMED_OUT,
        Some(CannotRun(cause)) if cause.kind() == ErrorKind::NotFound => NO_SUCH_PROGRAM,
        Some(CannotRun(_)) => CANNOT_RUN,
        _ if error.is::<OutOfMemory>() => KILLED,
        _ if error.is::<BrokenPipe>() => BROKEN_PIPE,
        _ => OWN_FAILURE,
    }
}
