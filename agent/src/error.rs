//! The errors of the client, and the escaping of a guest's text.

use std::io;

use calve_wire::{Fields, Truncated, kind};
use rustix::io::Errno;

/// How much of a guest's text goes into a message.
const MAX_TEXT_BYTES: usize = 1024;

/// The result of an operation on the agent.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation failed. Text from the guest has been escaped, so it is safe to print.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The connection was refused, as it is while the guest boots. Nothing was done.
    #[error("the guest's agent is not listening")]
    NotListening,
    /// The connection ended before the operation did.
    #[error("the connection to the guest's agent was lost")]
    Disconnected,
    /// The deadline passed.
    #[error("the guest's agent did not answer in time")]
    TimedOut,
    /// The agent sent something that it must not.
    #[error("the guest's agent broke the protocol: {0}")]
    Protocol(String),
    /// The operation failed in the guest.
    #[error("{message}")]
    Guest {
        /// `ENOSYS` if the agent does not know the operation.
        errno: i32,
        /// The complete message, with the description of `errno`.
        message: String,
    },
    /// The program is missing, or cannot be run.
    #[error("{message}")]
    CannotExec {
        /// What `execve` failed with.
        errno: i32,
        /// The complete message, with the description of `errno`.
        message: String,
    },
    /// An argument is not valid, so the request was not sent.
    #[error("{0}")]
    Invalid(String),
    /// Something failed on the host.
    #[error("cannot {operation}: {cause}")]
    Host {
        /// What was being done.
        operation: String,
        /// What went wrong.
        #[source]
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn host(operation: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self::Host { operation: operation.into(), cause: cause.into() }
    }

    pub(crate) fn invalid(operation: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid(format!("cannot {}: {}", operation.into(), problem.into()))
    }

    /// Says what an agent that does not know a request cannot do.
    pub(crate) fn or_too_old(self, action: &str) -> Self {
        match self {
            Self::Guest { errno, .. } if errno == Errno::NOSYS.raw_os_error() => {
                Self::too_old(action)
            }
            other => other,
        }
    }

    pub(crate) fn too_old(action: &str) -> Self {
        let message = format!(
            "the guest's agent is too old to {action}, as it is in a snapshot from calve 0.1.0; \
             boot a new sandbox to get the current one"
        );
        Self::Guest { errno: Errno::NOSYS.raw_os_error(), message }
    }

    /// The error for a frame that is not the one that the operation expects.
    pub(crate) fn from_frame(frame: u8, mut fields: Fields) -> Self {
        if !matches!(frame, kind::FAILED | kind::CANNOT_EXEC) {
            return Self::Protocol(format!("it sent an unexpected frame of type {frame}"));
        }
        let (Ok(errno), Ok(text)) = (fields.u32(), fields.bytes()) else { return Truncated.into() };
        let (errno, mut message) = (errno.cast_signed(), escape(text));
        // A final colon stands for the errno's description.
        if message.ends_with(':') {
            message = format!("{message} {}", io::Error::from_raw_os_error(errno));
        }
        match frame {
            kind::FAILED => Self::Guest { errno, message },
            _ => Self::CannotExec { errno, message },
        }
    }
}

impl From<Truncated> for Error {
    fn from(_: Truncated) -> Self {
        Self::Protocol("a frame lacks some of its fields".into())
    }
}

/// Makes a guest's text short, and harmless to a terminal.
pub(crate) fn escape(text: &[u8]) -> String {
    let mut escaped = String::new();
    for chunk in text[..text.len().min(MAX_TEXT_BYTES)].utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' => escaped.push(character),
                _ => escaped.extend(character.escape_debug()),
            }
        }
        escaped.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    if text.len() > MAX_TEXT_BYTES { escaped + "..." } else { escaped }
}
