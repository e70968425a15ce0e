//! The errors of the supervisor, the worker and the code that they share with the client.

use std::io;

use crate::wire_error::WireError;

/// Why a step in a sandbox's life failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something that the user asked for cannot be used as given.
    #[error("{0}")]
    Config(String),
    /// A sandbox has this name already.
    #[error("a sandbox called {0:?} exists")]
    AlreadyExists(String),
    /// A system call failed.
    #[error("cannot {operation}: {cause}")]
    Io {
        /// What was being done, and to what.
        operation: String,
        /// What the system said.
        #[source]
        cause: io::Error,
    },
    /// The host does not allow the namespaces that a jail is made of.
    #[error(
        "cannot build the jail: {0}. `calve doctor` says what this host lacks; --no-jail runs \
         without one"
    )]
    NoJail(#[source] Box<Error>),
    /// A process, a cgroup or a filter could not be set up.
    #[error(transparent)]
    Jailer(#[from] calve_jailer::Error),
    /// The VM could not be built or saved.
    #[error(transparent)]
    Machine(#[from] calve_vm::Error),
    /// A snapshot's files could not be read or written.
    #[error(transparent)]
    Snapshot(#[from] calve_snapshot::Error),
    /// The guest's agent did not do what a snapshot needs of it.
    #[error("cannot {operation}: {cause}")]
    Agent {
        /// What it was asked for.
        operation: &'static str,
        /// Why that failed.
        #[source]
        cause: calve_agent::Error,
    },
    /// The worker ended while it had a task. The guest's reason is there if it is known.
    #[error("the sandbox stopped meanwhile{}", .0.iter().map(|exit| format!(": {exit}")).collect::<String>())]
    Stopped(Option<calve_vm::Exit>),
    /// The worker's answer does not fit its task.
    #[error("the sandbox's VMM gave an answer that does not fit the request")]
    UnexpectedAnswer,
    /// The worker failed at a task.
    #[error(transparent)]
    Worker(WireError),
}

/// The result of a step in a sandbox's life.
pub type Result<T> = std::result::Result<T, Error>;

/// Names the operation behind an I/O error.
pub trait During<T> {
    /// `operation` completes the words "cannot ...".
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for std::result::Result<T, E> {
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::Io { operation: operation().into(), cause: cause.into() })
    }
}

impl From<Error> for WireError {
    fn from(error: Error) -> Self {
        match error {
            Error::Config(message) | Error::Snapshot(calve_snapshot::Error::Invalid(message)) => {
                Self::Config(message)
            }
            Error::Machine(error) if error.is_bad_config() => Self::Config(error.to_string()),
            Error::AlreadyExists(name) => Self::AlreadyExists(name),
            Error::Io { operation, cause }
            | Error::Jailer(calve_jailer::Error::Io { operation, cause })
            | Error::Machine(calve_vm::Error::Io { operation, cause })
            | Error::Snapshot(calve_snapshot::Error::Io { operation, cause }) => {
                Self::io(operation, &cause)
            }
            Error::Worker(error) => error,
            other => Self::Failed(other.to_string()),
        }
    }
}
