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

/// A rollback that the running VMM carries out itself, if it was restored from that checkpoint.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rewind {
    /// The checkpoint's tag.
    pub tag: String,
    /// The guest's hostname.
    pub hostname: String,
    /// What its readers of `/run/calve/cloned` get.
    pub message: String,
    /// Whether its programs keep their random state.
    pub keeps_random_state: bool,
    /// The two ends of a connection by which the worker reaches the agent before any client does.
    /// Neither it nor the supervisor may make such a pair.
    pub socket_pair: [Fd; 2],
}

/// The guest's warnings if it has been rewound, or `None` if it needs a new VM and runs on.
pub type Rewound = Option<Vec<String>>;

/// Tells a supervisor that its successor has the sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Committed;
