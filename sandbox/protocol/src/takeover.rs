//! How a fresh supervisor takes over a sandbox that exists: to resume it, roll it back or boot it.
//!
//! The successor changes nothing that matters until its launcher has given the guest an identity
//! and sent [`Request::Commit`](crate::control::Request::Commit). If either of them fails or is
//! killed before that, the sandbox is as it was.

use serde::{Deserialize, Serialize};

use crate::fd::Fd;
use crate::ports::Listener;
use crate::record::Record;

/// The locks and sockets that make a process a sandbox's supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Handover {
    /// The sandbox's directory, with its lock.
    pub directory: Fd,
    /// The lease of its address, if a supervisor still holds that.
    pub lease: Vec<Fd>,
    /// The socket to its owner, unless it is detached.
    pub owner: Option<Fd>,
    /// The sockets of its published ports. Whoever had them keeps them too, in case the successor
    /// fails.
    pub listeners: Vec<Listener>,
}

/// What a successor needs, beside what every supervisor does.
#[derive(Debug, Serialize, Deserialize)]
pub struct Takeover {
    /// The sandbox's record so far.
    pub record: Record,
    /// What it takes over.
    pub handover: Handover,
    /// The socket on which a running supervisor waits for [`Committed`], with its VM stopped. If
    /// the socket closes first, that VM goes on.
    pub predecessor: Option<Fd>,
    /// For a boot, the file that has taken the disk's writes so far.
    pub overlay: Option<Fd>,
    /// The exit code of the main process, if that had ended when the state was saved.
    pub exit_code: Option<i32>,
}

/// Tells a supervisor that its successor has the sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Committed;
