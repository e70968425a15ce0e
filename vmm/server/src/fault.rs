//! Why a request failed, as its client is told.

use std::io::{self, ErrorKind};

use hyper::StatusCode;

/// The SDKs choose their exceptions by this, and decide whether to retry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Invalid,
    Unauthenticated,
    Forbidden,
    NotFound,
    Conflict,
    TooLarge,
    /// Waiting a moment helps.
    TooFast,
    /// Only giving something up helps.
    AtLimit,
    Internal,
    Unsupported,
    /// The sandbox is dead, paused or unknown.
    Gone,
    /// Nothing in the guest answers on that port.
    PortClosed,
    Unavailable,
    TimedOut,
    NoSpace,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Fault {
    pub(crate) kind: Kind,
    pub(crate) message: String,
}

pub(crate) type Result<T> = std::result::Result<T, Fault>;

impl Kind {
    pub(crate) fn because(self, message: impl Into<String>) -> Fault {
        Fault { kind: self, message: message.into() }
    }

    pub(crate) fn status(self) -> StatusCode {
        match self {
            Self::Invalid => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::Conflict => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooFast | Self::AtLimit => StatusCode::TOO_MANY_REQUESTS,
            Self::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Unsupported => StatusCode::NOT_IMPLEMENTED,
            Self::Gone | Self::PortClosed => StatusCode::BAD_GATEWAY,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            Self::NoSpace => StatusCode::INSUFFICIENT_STORAGE,
        }
    }

    fn in_guest(cause: &io::Error) -> Self {
        match cause.kind() {
            ErrorKind::NotFound => Self::NotFound,
            ErrorKind::AlreadyExists => Self::Conflict,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Self::Forbidden,
            ErrorKind::Unsupported => Self::Unsupported,
            ErrorKind::ArgumentListTooLong
            | ErrorKind::CrossesDevices
            | ErrorKind::DirectoryNotEmpty
            | ErrorKind::InvalidFilename
            | ErrorKind::InvalidInput
            | ErrorKind::IsADirectory
            | ErrorKind::NotADirectory => Self::Invalid,
            _ => Self::on_host(cause),
        }
    }

    fn on_host(cause: &io::Error) -> Self {
        match cause.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::NoSpace,
            _ => Self::Internal,
        }
    }
}

impl Fault {
    /// Python's SDK looks for these words.
    pub(crate) fn gone() -> Self {
        Kind::Gone.because("The sandbox was not found")
    }

    /// The same fault, but of the kind `to` if it was of the kind `from`.
    pub(crate) fn recast(self, from: Kind, to: Kind) -> Self {
        if self.kind == from { to.because(self.message) } else { self }
    }
}

pub(crate) fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Kind::Invalid.because(message))
}

/// For a field that E2B has, and that would change what happens.
pub(crate) fn unsupported<T>(feature: impl std::fmt::Display) -> Result<T> {
    invalid(format!("calve does not support {feature}"))
}

impl From<calve_sandbox::Error> for Fault {
    fn from(error: calve_sandbox::Error) -> Self {
        use calve_sandbox::Error;
        let kind = match &error {
            Error::NotFound(_)
            | Error::Stopped { .. }
            | Error::GuestEnded { .. }
            | Error::Suspended(_)
            | Error::Interrupted(_)
            | Error::Starting(_) => return Self::gone(),
            Error::Config(_) => Kind::Invalid,
            Error::Guest(cause) | Error::CannotRun(cause) => Kind::in_guest(cause),
            Error::Io { cause, .. } => Kind::on_host(cause),
            Error::TimedOut => Kind::TimedOut,
            Error::Store { .. } => Kind::Unavailable,
            _ => Kind::Internal,
        };
        kind.because(error.to_string())
    }
}

/// A request's body and a guest's file put their own errors into an [`io::Error`].
impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.downcast::<Self>().map_err(io::Error::downcast::<calve_sandbox::Error>) {
            Ok(fault) => fault,
            Err(Ok(from_sandbox)) => from_sandbox.into(),
            Err(Err(error)) => Kind::on_host(&error).because(error.to_string()),
        }
    }
}
