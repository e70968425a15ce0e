//! Why a server could not start, or had to stop.

use std::io;

/// Why a server could not start, or had to stop. Each message includes that of its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot be used.
    #[error("{0}")]
    Config(String),
    /// A snapshot that was offered cannot be cloned.
    #[error("cannot serve the template {name:?}: {cause}")]
    Template {
        /// The template's name.
        name: String,
        /// What went wrong.
        #[source]
        cause: calve_sandbox::Error,
    },
    /// A sandbox could not be started or opened.
    #[error(transparent)]
    Sandbox(#[from] calve_sandbox::Error),
    /// The store's URL or settings cannot be used.
    #[error(transparent)]
    Store(#[from] calve_store::Error),
    /// A file or a socket could not be used.
    #[error("cannot {operation}: {cause}")]
    Io {
        /// What was being done, and to what.
        operation: String,
        /// Why that failed.
        #[source]
        cause: io::Error,
    },
}

/// Names the operation behind an I/O error.
pub(crate) trait During<T> {
    /// `operation` completes the words "cannot ...".
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T, Error>;
}

impl<T> During<T> for io::Result<T> {
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { operation: operation().into(), cause })
    }
}
