//! The crate's errors.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;

/// Why a process could not be confined. It must not go on to run a guest.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant's fields")]
pub enum Error {
    /// The command line is wrong.
    #[error(transparent)]
    Usage(#[from] UsageError),
    /// `calve-jailer` was not started as root.
    #[error("only root can build this jail; run it with sudo")]
    NotRoot,
    /// `--exec-file` is some other program.
    #[error("--exec-file {path:?} is not calve, and this jailer cannot confine any other program")]
    NotCalve { path: PathBuf },
    /// Another user could make `--exec-file` run their code as root.
    #[error(
        "another user could change --exec-file {path:?}, which starts as root; make root its \
         owner, with mode 755"
    )]
    UntrustedProgram { path: PathBuf },
    /// A directory on the way to the jail belongs to another user.
    #[error(
        "another user could replace the jail's path at {path:?}: it belongs to uid {uid}; \
         {TRUSTED_PATH_REMEDY}"
    )]
    ForeignDirectory { path: PathBuf, uid: u32 },
    /// Other users can write to a directory on the way to the jail.
    #[error(
        "another user could replace the jail's path at {path:?}: others can write to it; \
         {TRUSTED_PATH_REMEDY}"
    )]
    WritableDirectory { path: PathBuf },
    /// No mounted cgroup hierarchy, or none of the version that was asked for, has the controller.
    #[error(
        "no cgroup{} hierarchy has the controller {controller:?}; `calve doctor` shows what this \
         host has",
        version.map(|number| format!(" v{number}")).unwrap_or_default()
    )]
    NoController { controller: String, version: Option<u8> },
    /// A v2 cgroup that has processes cannot enable a controller for its children.
    #[error(
        "the cgroup {path:?} has processes of its own, so cgroup v2 does not let its children use \
         {controller:?}; move them to a child, or choose another --parent-cgroup"
    )]
    CgroupHasProcesses { path: PathBuf, controller: String },
    /// A v2 cgroup that enables controllers for its children cannot be joined.
    #[error(
        "the cgroup {path:?} enables controllers for its children, so it cannot hold processes \
         itself; add a --cgroup setting to get a child of it, or name a leaf cgroup"
    )]
    CgroupIsNotLeaf { path: PathBuf },
    /// The parent that sandboxes would go beneath is missing, or is another user's.
    #[error("{path:?} is not a cgroup that you can write to")]
    CgroupNotWritable { path: PathBuf },
    /// The caller's cgroup has no parent that could take sandboxes.
    #[error("the parent of your cgroup {own:?} is out of reach or has processes of its own")]
    NoSiblingCgroup { own: PathBuf },
    /// systemd manages the caller's cgroup, and has not delegated it.
    #[error("systemd has not delegated {own:?} to you")]
    CgroupNotDelegated { own: PathBuf },
    /// The caller has no right to move a process into the parent that it chose.
    #[error("you cannot move a process from {own:?} to {parent:?}: {cause}")]
    CannotMoveProcess {
        own: PathBuf,
        parent: PathBuf,
        #[source]
        cause: Box<Error>,
    },
    /// One of systemd's programs failed.
    #[error("{program} failed with {status} ({stderr})")]
    Systemd { program: String, status: ExitStatus, stderr: String },
    /// The kernel refused the Landlock rules.
    #[error("cannot apply the Landlock rules: {0}")]
    Landlock(#[from] landlock::RulesetError),
    /// The kernel refused the seccomp filter.
    #[error("cannot install the seccomp filter: {0}")]
    Seccomp(#[from] seccompiler::Error),
    /// A system call failed. `operation` says what was being done, and to what.
    #[error("cannot {operation}: {cause}")]
    Io {
        operation: String,
        #[source]
        cause: io::Error,
    },
}

const TRUSTED_PATH_REMEDY: &str =
    "keep jails in directories that belong to root and that only root can write";

/// What is wrong with a command line.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant's fields")]
pub enum UsageError {
    /// A flag is unknown, or lacks its value.
    #[error(transparent)]
    Syntax(#[from] lexopt::Error),
    /// A required flag is absent.
    #[error("{flag} is required")]
    Missing { flag: &'static str },
    /// A flag cannot take this value.
    #[error("{flag} takes {expected}, not {value:?}")]
    Invalid { flag: &'static str, expected: &'static str, value: OsString },
}

/// The result of a step of confinement.
pub type Result<T> = std::result::Result<T, Error>;

/// Names the operation behind an I/O error.
pub(crate) trait During<T> {
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for std::result::Result<T, E> {
    fn during<S: Into<String>>(self, operation: impl FnOnce() -> S) -> Result<T> {
        self.map_err(|cause| Error::Io { operation: operation().into(), cause: cause.into() })
    }
}
