//! The public error type, and its conversions from the errors of the private crates.

use std::io::{self, ErrorKind};

use calve_protocol::{WireError, io_error_with_message, stop};
use calve_vm::Exit;

/// Why an operation failed, by what the caller can do about it.
///
/// Messages are for people, and may change in any release. Each includes the message of its
/// [source](std::error::Error::source), so it is complete by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, an argument or a file that was given cannot be used. Change it.
    #[error("{0}")]
    Config(String),
    /// There is no sandbox of this name.
    #[error("there is no sandbox called {0:?}")]
    NotFound(String),
    /// A sandbox has this name already. Choose another, or remove that one.
    #[error("a sandbox called {0:?} exists; `calve rm {0}` removes it")]
    AlreadyExists(String),
    /// The sandbox of this name is being started by another caller. Try again shortly.
    #[error("the sandbox {0:?} is still starting")]
    Starting(String),
    /// The sandbox's supervisor or VMM reported a failure that no other variant describes.
    #[error("{0}")]
    Failed(String),
    /// The guest ended its VM during the operation, for example with a panic. Use another sandbox.
    #[error("{message}")]
    #[non_exhaustive]
    GuestEnded {
        /// How the guest ended.
        exit: Exit,
        /// The same for people. For the sandbox's owner, it includes the end of the console.
        message: String,
    },
    /// The sandbox had already stopped, or something other than its guest stopped it during the
    /// operation. Use another.
    #[error("{message}")]
    #[non_exhaustive]
    Stopped {
        /// Why it stopped.
        reason: StopReason,
        /// The same for people. For the sandbox's owner, it may include the end of the console.
        message: String,
    },
    /// The guest did not start in time. The message has the end of its console.
    #[error("{0}")]
    StartTimedOut(String),
    /// An operation in the guest failed, and the sandbox is unharmed. The cause's kind says how:
    /// `NotFound` for a missing file, say, or `Unsupported` if the snapshot's agent is too old.
    #[error("{0}")]
    Guest(#[source] io::Error),
    /// The guest could not run the program. The cause's kind is `NotFound` if it is missing.
    #[error("{0}")]
    CannotRun(#[source] io::Error),
    /// The guest's agent hung up or broke its protocol while the VM ran on. Use another sandbox.
    #[error("{0}")]
    Agent(#[source] io::Error),
    /// The caller's timeout expired, or the guest stalled.
    #[error("the time limit passed")]
    TimedOut,
    /// An image could not be pulled from its registry.
    #[error("cannot pull {reference:?}: {cause}")]
    #[non_exhaustive]
    Registry {
        /// The image, as it was given to [`Builder::from_image`](crate::Builder::from_image).
        reference: String,
        /// Its kind is `NotFound` if there is no such image for this platform, `PermissionDenied`
        /// if the login is refused, and `ConnectionAborted` if trying again later may work.
        #[source]
        cause: io::Error,
    },
    /// A snapshot could not be fetched from its store.
    #[error("{cause}")]
    #[non_exhaustive]
    Store {
        /// The URL, as it was given to [`Builder::from_url`](crate::Builder::from_url).
        url: String,
        /// Its kind is `NotFound` if there is no such snapshot, `PermissionDenied` if the
        /// credentials are refused, `NotConnected` or `TimedOut` if the store is unreachable, and
        /// `StorageFull` if the snapshot does not fit in the cache. A failure to fetch a chunk
        /// is `Other`.
        #[source]
        cause: io::Error,
    },
    /// A system call on the host failed. Remove the cause and try again.
    #[error("cannot {operation}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done, and to what.
        operation: String,
        /// The system's error.
        #[source]
        cause: io::Error,
    },
    /// The sandbox of this name is suspended, and the operation does not resume it.
    #[error("the sandbox {0:?} is suspended")]
    Suspended(String),
    /// The sandbox of this name was suspended or rolled back during the operation. After a suspend,
    /// a command goes on as a detached process.
    #[error("the sandbox {0:?} was suspended or rolled back meanwhile")]
    Interrupted(String),
    /// The sandbox has no checkpoint with this tag.
    #[error("the sandbox {sandbox:?} has no checkpoint called {tag:?}")]
    #[non_exhaustive]
    NoCheckpoint {
        /// The sandbox's name.
        sandbox: String,
        /// The tag.
        tag: String,
    },
    /// No sandbox is in a group of this name.
    #[error("there is no group called {0:?}")]
    NoGroup(String),
    /// A group has this name already. Choose another, or remove that one.
    #[error("a group called {0:?} exists; `calve rm --group {0}` removes it")]
    GroupExists(String),
}

impl Error {
    /// Says which member of a group has failed.
    pub(crate) fn of_member(mut self, hostname: &str) -> Self {
        match &mut self {
            Self::Config(message)
            | Self::Failed(message)
            | Self::StartTimedOut(message)
            | Self::GuestEnded { message, .. }
            | Self::Stopped { message, .. } => {
                *message = format!("the member {hostname:?}: {message}")
            }
            Self::Io { operation, .. } => *operation += &format!(" (for the member {hostname:?})"),
            _ => {}
        }
        self
    }
}

/// Why a sandbox stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// The guest ended its VM.
    Guest(Exit),
    /// The sandbox was removed, its owner dropped it, or its directory in the home was deleted.
    Removed,
    /// Its [time to live](crate::Builder::time_to_live) passed.
    Expired,
    /// Its VMM could not build the VM or keep it running, or crashed.
    VmmFailed,
    /// This signal killed its VMM. If it had no cgroup, `SIGKILL` may come from the host's
    /// out-of-memory killer.
    VmmKilled(i32),
    /// Its supervisor was killed, or the host restarted.
    SupervisorKilled,
    /// Another release of calve started the sandbox, and only its message says why it stopped.
    Unknown,
    /// The host's out-of-memory killer ended its VMM.
    HostOutOfMemory,
}

impl StopReason {
    pub(crate) fn of(reason: &stop::StopReason) -> Self {
        use stop::StopReason as Wire;
        match reason {
            Wire::Guest { exit } => Self::Guest(exit.to_exit()),
            Wire::Removed | Wire::OwnerLeft | Wire::DirectoryDeleted => Self::Removed,
            Wire::Expired => Self::Expired,
            Wire::VmmFailed { .. } | Wire::VmmCrashed { .. } | Wire::VmmExited { .. } => {
                Self::VmmFailed
            }
            Wire::VmmKilled { signal } => Self::VmmKilled(*signal),
            Wire::HostOutOfMemory => Self::HostOutOfMemory,
            Wire::SupervisorKilled => Self::SupervisorKilled,
            Wire::Unknown => Self::Unknown,
        }
    }
}

/// The result of an operation on a sandbox.
pub type Result<T> = std::result::Result<T, Error>;

/// Names the operation behind an I/O error.
pub(crate) trait During<T> {
    /// `operation` completes the words "cannot ...".
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for std::result::Result<T, E> {
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::Io { operation: operation().into(), cause: cause.into() })
    }
}

// These are not `From` impls, which would put the private crates' types in the public interface.

pub(crate) fn from_snapshot(error: calve_snapshot::Error) -> Error {
    from_protocol(error.into())
}

pub(crate) fn from_image(error: calve_image::Error) -> Error {
    use calve_image::Error::{Io, NoSpace};
    match error {
        Io { operation, cause } | NoSpace { operation, cause } => Error::Io { operation, cause },
        unusable => Error::Config(unusable.to_string()),
    }
}

pub(crate) fn from_registry(reference: &str, error: calve_image::Error) -> Error {
    use calve_image::Error::{Denied, Network, NotFound};
    match error {
        NotFound { cause, .. } | Denied { cause, .. } | Network { cause, .. } => {
            Error::Registry { reference: reference.into(), cause }
        }
        other => from_image(other),
    }
}

pub(crate) fn from_store(url: &str, error: calve_store::Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidInput => Error::Config(error.to_string()),
        kind => Error::Store { url: url.into(), cause: io::Error::new(kind, error) },
    }
}

pub(crate) fn from_agent(error: calve_agent::Error) -> Error {
    use calve_agent::Error as Agent;
    match error {
        Agent::TimedOut => Error::TimedOut,
        Agent::Invalid(message) => Error::Config(message),
        Agent::Host { operation, cause } => Error::Io { operation, cause },
        Agent::Guest { errno, message } => Error::Guest(io_error_with_message(errno, message)),
        Agent::CannotExec { errno, message } => {
            Error::CannotRun(io_error_with_message(errno, message))
        }
        Agent::NotListening => Error::Agent(io::Error::new(ErrorKind::ConnectionRefused, error)),
        Agent::Disconnected => Error::Agent(io::Error::new(ErrorKind::ConnectionAborted, error)),
        Agent::Protocol(_) => Error::Agent(io::Error::new(ErrorKind::InvalidData, error)),
    }
}

/// For the errors of the code that runs in both the client and the supervisor.
pub(crate) fn from_protocol(error: calve_protocol::Error) -> Error {
    use calve_protocol::Error::{Io, Snapshot};
    match error {
        Io { operation, cause } | Snapshot(calve_snapshot::Error::Io { operation, cause }) => {
            Error::Io { operation, cause }
        }
        other => from_wire(other.into()),
    }
}

pub(crate) fn from_wire(error: WireError) -> Error {
    match error {
        WireError::Config(message) => Error::Config(message),
        WireError::AlreadyExists(name) => Error::AlreadyExists(name),
        WireError::Io { operation, errno, message } => {
            Error::Io { operation, cause: io_error_with_message(errno, message) }
        }
        WireError::Failed(message) => Error::Failed(message),
    }
}
