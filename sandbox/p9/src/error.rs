//! The crate's errors. A guest's request fails only with an error number, which is not one of
//! these.

use std::io;

use rustix::io::Errno;

/// Why a directory cannot be shared. The caller adds the path to the message.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum OpenError {
    /// The path was resolved when the share was chosen, so a link in it was put there later.
    #[error("a part of its path has become a symbolic link; share the link's target instead")]
    Symlink,
    /// Writing its files would control the host's kernel.
    #[error("it is on one of the kernel's own file systems, such as proc or sysfs")]
    KernelFileSystem,
    /// It is missing, is not a directory, or is out of this user's reach.
    #[error(transparent)]
    Io(Errno),
}

impl From<OpenError> for io::Error {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Symlink => Self::new(io::ErrorKind::InvalidInput, error),
            OpenError::KernelFileSystem => Self::new(io::ErrorKind::PermissionDenied, error),
            OpenError::Io(errno) => errno.into(),
        }
    }
}

/// Why a server could not confine itself, and so does not serve.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error("cannot {operation}: {cause}")]
    Io {
        operation: &'static str,
        #[source]
        cause: Errno,
    },
    #[error(transparent)]
    Jail(#[from] calve_jailer::Error),
    #[error("cannot install the seccomp filter: {0}")]
    Seccomp(#[from] seccompiler::Error),
    #[error("cannot share a single file, which needs a mount namespace: {0}")]
    OneFile(#[source] io::Error),
    #[error("the sandbox's supervisor has exited")]
    SupervisorExited,
}

/// Names the operation behind an error number.
pub(crate) trait During<T> {
    fn during(self, operation: &'static str) -> Result<T, StartError>;
}

impl<T> During<T> for Result<T, Errno> {
    fn during(self, operation: &'static str) -> Result<T, StartError> {
        self.map_err(|cause| StartError::Io { operation, cause })
    }
}
