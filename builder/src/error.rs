//! The crate's one error type.

use std::fmt::Display;
use std::io;
use std::os::unix::process::ExitStatusExt;

use calve_sandbox::ProcessExit;

/// Why a build failed. Each message includes that of its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// One of the other errors, and the line that it is about.
    #[error("{file}, line {line}: {cause}")]
    At {
        /// The Dockerfile or the ignore file.
        file: String,
        /// Where the instruction or the pattern starts, from 1.
        line: usize,
        /// What is wrong there.
        #[source]
        cause: Box<Error>,
    },
    /// Docker would refuse it too.
    #[error("{0}")]
    Invalid(String),
    /// Docker has this feature, and calve does not.
    #[error("calve does not support {0}")]
    Unsupported(String),
    /// The command of a RUN failed.
    #[error("the command {}", ending(.0))]
    RunFailed(ProcessExit),
    /// The image's command ended before it was ready for a snapshot.
    #[error("the image's command {} before it was ready", ending(.0))]
    EndedEarly(ProcessExit),
    /// The image's command was not ready in time.
    #[error("the image's command was not ready in time")]
    NotReady,
    /// The guest could not prepare a step or save its changes. The message is the guest's, escaped.
    #[error("{0}")]
    Guest(String),
    /// An image could not be pulled, unpacked or stored.
    #[error(transparent)]
    Image(#[from] calve_image::Error),
    /// A sandbox could not be started or used.
    #[error(transparent)]
    Sandbox(#[from] calve_sandbox::Error),
    /// A file could not be read or copied.
    #[error("cannot {operation}: {cause}")]
    Io {
        /// What was being done, and to what.
        operation: String,
        /// Why that failed.
        #[source]
        cause: io::Error,
    },
}

/// The result of a build.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The error without its line.
    pub fn without_line(&self) -> &Self {
        if let Self::At { cause, .. } = self { cause } else { self }
    }

    /// Gives it a line, unless it has one. [`Self::in_file`] adds the file.
    pub(crate) fn at(self, line: usize) -> Self {
        match self {
            Self::At { .. } => self,
            _ => Self::At { file: String::new(), line, cause: Box::new(self) },
        }
    }

    pub(crate) fn in_file(mut self, name: impl Display) -> Self {
        if let Self::At { file, .. } = &mut self
            && file.is_empty()
        {
            *file = name.to_string();
        }
        self
    }
}

fn ending(exit: &ProcessExit) -> String {
    match (exit.status.code(), exit.status.signal()) {
        _ if exit.is_out_of_memory => "ran out of memory (see --mem)".into(),
        (Some(code), _) => format!("exited with status {code}"),
        (None, signal) => format!("was ended by signal {}", signal.unwrap_or_default()),
    }
}

pub(crate) fn invalid<T>(problem: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(problem.into()))
}

pub(crate) fn unsupported<T>(feature: impl Into<String>) -> Result<T> {
    Err(Error::Unsupported(feature.into()))
}

/// A name or a word for a message: short, and with nothing in it that a terminal would obey.
pub(crate) fn quoted(text: impl AsRef<[u8]>) -> String {
    const SHOWN: usize = 200;
    let text = text.as_ref();
    let rest = if text.len() > SHOWN { "..." } else { "" };
    format!("{:?}{rest}", String::from_utf8_lossy(&text[..text.len().min(SHOWN)]))
}

/// Names the operation behind an I/O error.
pub(crate) trait During<T> {
    /// `operation` completes the words "cannot ...".
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T>;
}

impl<T> During<T> for io::Result<T> {
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::Io { operation: operation().into(), cause })
    }
}
