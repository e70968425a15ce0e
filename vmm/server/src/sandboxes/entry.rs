//! One sandbox while the server runs: its record, its handle, and what is kept only in memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use calve_protocol::lock;
use calve_sandbox::Sandbox;

use super::record::Record;
use super::usage::History;
use super::watches::Watches;
use crate::limits::{Admission, Lease, Rate};
use crate::turns::Turns;

pub(crate) struct Entry {
    /// No use of it resumes the sandbox.
    pub(crate) sandbox: Sandbox,
    pub(super) record: Mutex<Arc<Record>>,
    pub(super) leases: Mutex<Leases>,
    /// When its deadline may next be acted on. It is `None` while that is being done.
    pub(super) next_attempt: Mutex<Option<Instant>>,
    /// The requests that have shown a token. Signed URLs and visitors of its site count apart, so
    /// that they cannot hold up its owner.
    pub(crate) owners_requests: Admission,
    pub(crate) signed_requests: Admission,
    pub(crate) port_rate: Rate,
    /// The agent's id for the latest process that had each pid.
    pub(crate) process_ids: Mutex<HashMap<u32, u32>>,
    /// It is held while a directory's entries are collected, which can take much memory.
    pub(crate) listing: Mutex<()>,
    pub(crate) watches: Watches,
    pub(crate) interpreter_turns: Turns,
    pub(crate) usage: History,
}

/// Its parts of the server's limits.
#[derive(Default)]
pub(super) struct Leases {
    pub(super) _place: Option<Lease>,
    pub(super) memory: Option<Lease>,
}

impl Entry {
    pub(super) fn new(sandbox: Sandbox, record: Record, leases: Leases, rate: u32) -> Self {
        Self {
            sandbox: sandbox.without_waking(),
            record: Mutex::new(Arc::new(record)),
            leases: Mutex::new(leases),
            next_attempt: Mutex::new(Some(Instant::now())),
            owners_requests: Admission::new(rate),
            signed_requests: Admission::new(rate),
            port_rate: Rate::new(rate),
            process_ids: Mutex::default(),
            listing: Mutex::default(),
            watches: Watches::default(),
            interpreter_turns: Turns::default(),
            usage: History::default(),
        }
    }

    pub(crate) fn record(&self) -> Arc<Record> {
        lock(&self.record).clone()
    }

    /// Whether its VM has ended, or it has been removed behind the server's back.
    pub(crate) fn has_stopped(&self) -> bool {
        // Between two supervisors it can look so, and then the record says that it is paused.
        let was_paused = self.record().is_paused();
        self.sandbox.info().stop.is_some() && !was_paused && !self.record().is_paused()
    }
}
