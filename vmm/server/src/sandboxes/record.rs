//! What the server knows about a sandbox, and keeps on disk.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::network::Egress;
use crate::templates::Profile;

pub(crate) type TicketKey = [u8; 32];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) id: String,
    /// It opens the commands, the files and the interpreter. Both tokens last for life.
    pub(crate) access_token: String,
    pub(crate) traffic_token: String,
    pub(crate) started: Timestamp,
    pub(crate) ends: Timestamp,
    /// It is set before a pause begins, and cleared once a resume is complete.
    pub(crate) paused: Option<Timestamp>,
    /// The digests of its create's `Idempotency-Key` and body.
    pub(crate) idempotency: Option<[String; 2]>,
    /// Whether it has ever been on another server, which may still have an old copy.
    pub(crate) has_moved: bool,
    /// What sealed its ticket when it was last pushed to a store. The API key may have changed since.
    pub(crate) ticket_key: Option<TicketKey>,
    pub(crate) terms: Terms,
}

/// What a sandbox was created with. A fork has its parent's.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) template_id: String,
    pub(crate) alias: Option<String>,
    pub(crate) profile: Profile,
    pub(crate) timeout: Duration,
    pub(crate) metadata: BTreeMap<String, String>,
    pub(crate) egress: Egress,
    pub(crate) ingress: Ingress,
    pub(crate) pauses_at_end: bool,
    pub(crate) resumes_on_traffic: bool,
    /// For how many seconds it is kept while it is paused.
    pub(crate) retention: Option<u32>,
}

/// Who reaches its own ports, and how.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ingress {
    pub(crate) is_public: bool,
    /// The `Host` that the guest sees.
    pub(crate) host_mask: Option<String>,
}

impl Record {
    pub(crate) fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    /// Whether it has ever been paused with a store.
    pub(crate) fn is_stored(&self) -> bool {
        self.ticket_key.is_some()
    }

    /// When it will be removed, if it stays paused.
    pub(crate) fn expires(&self) -> Option<Timestamp> {
        Some(after(self.paused?, Duration::from_secs(self.terms.retention?.into())))
    }

    /// Whether it is time to pause it or to remove it.
    pub(crate) fn is_due(&self) -> bool {
        let due = if self.is_paused() { self.expires() } else { Some(self.ends) };
        due.is_some_and(|due| due <= now())
    }

    /// Whether it is time to remove it.
    pub(crate) fn is_over(&self) -> bool {
        self.is_due() && (self.is_paused() || !self.terms.pauses_at_end)
    }
}

/// In whole milliseconds, as JavaScript has them.
pub(crate) fn now() -> Timestamp {
    Timestamp::from_millisecond(Timestamp::now().as_millisecond()).unwrap_or_default()
}

pub(crate) fn after(start: Timestamp, duration: Duration) -> Timestamp {
    start.checked_add(duration).unwrap_or(Timestamp::MAX)
}
