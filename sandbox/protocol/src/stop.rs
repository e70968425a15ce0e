//! Why a sandbox stopped, and the exit codes of its processes.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use calve_vm::Exit;
use serde::{Deserialize, Serialize};

use crate::crash::Crash;
use crate::wire_error::WireError;

/// The last message of a worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerExit {
    /// The guest ended its VM.
    Guest(GuestExit),
    /// The VM could not be built, or could not go on.
    Failed(WireError),
    /// The worker caught a fatal signal.
    Crashed(Crash),
}

/// How a guest ended its own VM.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuestExit {
    /// It powered off.
    PowerOff,
    /// It asked for a reset.
    Reboot,
    /// It faulted while it could not handle faults.
    TripleFault,
    /// Its kernel panicked.
    Panic,
    /// It gave this status.
    Status(u8),
}

/// Why a sandbox stopped. A sandbox's record holds it, so variants are only ever added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum StopReason {
    /// The guest ended its VM.
    Guest {
        /// How it did.
        exit: GuestExit,
    },
    /// The worker reported that it could not build the VM, or keep it running.
    VmmFailed {
        /// What it reported.
        error: WireError,
    },
    /// The worker caught a fatal signal.
    VmmCrashed {
        /// Which one.
        crash: Crash,
    },
    /// The worker exited without a last message.
    VmmExited {
        /// Its exit status.
        status: u8,
    },
    /// A signal ended the worker.
    VmmKilled {
        /// The signal's number.
        signal: i32,
    },
    /// The host's out-of-memory killer ended the worker.
    HostOutOfMemory,
    /// The owner closed its socket. One that still listens has given up waiting for the guest.
    OwnerLeft,
    /// A client removed it.
    Removed,
    /// Its time to live passed.
    Expired,
    /// Someone deleted its directory in the home.
    DirectoryDeleted,
    /// Its supervisor ended without recording a reason.
    SupervisorKilled,
    /// Another release recorded the reason, and only its text is understood.
    #[serde(other)]
    Unknown,
}

impl From<Exit> for WorkerExit {
    fn from(exit: Exit) -> Self {
        Self::Guest(match exit {
            Exit::PowerOff => GuestExit::PowerOff,
            Exit::Reboot => GuestExit::Reboot,
            Exit::TripleFault => GuestExit::TripleFault,
            Exit::Panic => GuestExit::Panic,
            Exit::Status(status) => GuestExit::Status(status),
            failure => return Self::Failed(WireError::Failed(failure.to_string())),
        })
    }
}

impl GuestExit {
    /// The same as the public type.
    pub fn to_exit(self) -> Exit {
        match self {
            Self::PowerOff => Exit::PowerOff,
            Self::Reboot => Exit::Reboot,
            Self::TripleFault => Exit::TripleFault,
            Self::Panic => Exit::Panic,
            Self::Status(status) => Exit::Status(status),
        }
    }
}

impl From<WorkerExit> for StopReason {
    fn from(exit: WorkerExit) -> Self {
        match exit {
            WorkerExit::Guest(exit) => Self::Guest { exit },
            WorkerExit::Failed(error) => Self::VmmFailed { error },
            WorkerExit::Crashed(crash) => Self::VmmCrashed { crash },
        }
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Guest { exit } => return exit.to_exit().fmt(formatter),
            Self::VmmFailed { error } => return error.fmt(formatter),
            Self::VmmCrashed { crash } => return crash.fmt(formatter),
            Self::VmmExited { status } => {
                return write!(formatter, "its VMM exited with status {status}");
            }
            Self::VmmKilled { signal: libc::SIGKILL } => {
                "its VMM was killed, perhaps for lack of memory"
            }
            Self::VmmKilled { signal } => {
                return write!(formatter, "its VMM was killed by signal {signal}");
            }
            Self::HostOutOfMemory => "its VMM was killed for lack of memory on the host",
            Self::OwnerLeft => "its guest did not answer",
            Self::Removed => "it was removed",
            Self::Expired => "its time to live has passed",
            Self::DirectoryDeleted => "its directory in CALVE_HOME was deleted",
            Self::SupervisorKilled => "its supervisor was killed, or the host restarted",
            Self::Unknown => "another release of calve recorded why",
        })
    }
}

/// The end of a sandbox, as a client learns of it. It displays as a reason and any console.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stop {
    /// Why it stopped.
    pub reason: StopReason,
    /// The same for people.
    pub message: String,
    /// The last lines of its console, if they may explain the reason. Only the owner gets them.
    pub console: String,
}

impl From<StopReason> for Stop {
    fn from(reason: StopReason) -> Self {
        Self { message: reason.to_string(), reason, console: String::new() }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)?;
        if !self.console.is_empty() {
            write!(formatter, ". Its console ended with:\n{}", self.console)?;
        }
        Ok(())
    }
}

/// A command's exit code as a shell gives it: its own, or 128 plus the signal that ended it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
}
