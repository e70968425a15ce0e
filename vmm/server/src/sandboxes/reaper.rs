//! Acts on deadlines, and clears away sandboxes whose VMs have ended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use calve_protocol::lock;

use super::Sandboxes;
use super::entry::Entry;
use crate::fault::Result;

/// How many sandboxes are paused or removed at once.
pub(super) const MAX_THREADS: u64 = 16;
const RETRY_DELAY: Duration = Duration::from_secs(30);

impl Sandboxes {
    pub(crate) fn enforce_deadlines(self: &Arc<Self>) {
        let entries = Vec::from_iter(lock(&self.entries).values().cloned());
        for entry in entries.into_iter().filter(|entry| entry.record().is_due()) {
            let Some(lease) = self.reapers.take(1) else { return };
            if lock(&entry.next_attempt).take_if(|next| *next <= Instant::now()).is_none() {
                continue;
            }
            let (sandboxes, own) = (self.clone(), entry.clone());
            let spawned = std::thread::Builder::new().spawn(move || {
                let delay = sandboxes.reap(&own).map_or_else(
                    |fault| {
                        log::warn!("cannot act on the deadline of {}: {fault}", own.record().id);
                        RETRY_DELAY
                    },
                    |()| Duration::ZERO,
                );
                *lock(&own.next_attempt) = Some(Instant::now() + delay);
                drop(lease);
            });
            if spawned.is_err() {
                *lock(&entry.next_attempt) = Some(Instant::now());
            }
        }
    }

    fn reap(&self, entry: &Arc<Entry>) -> Result<()> {
        let id = &entry.record().id;
        let _turn = self.turns.take(id);
        let is_current = lock(&self.entries).get(id).is_some_and(|it| Arc::ptr_eq(it, entry));
        let record = entry.record();
        if !is_current || !record.is_due() {
            return Ok(());
        }
        if !record.is_over() {
            return self.running(id).map_or(Ok(()), |entry| self.pause_now(&entry));
        }
        if !record.is_paused() {
            return self.end(entry, "its timeout passed");
        }
        // Another server may have given it longer.
        if self.has_lapsed(&record)? {
            self.withdraw(&record)?;
        }
        self.discard(entry, "its retention passed")
    }

    /// For a server that has just started.
    pub(crate) fn complete_offers(&self) {
        for id in self.all().iter().map(|entry| entry.record().id.clone()) {
            let _turn = self.turns.take(&id);
            if let Ok(Err(fault)) = self.find(&id).map(|entry| self.complete_offer(&entry)) {
                log::warn!("{id} may be missing from the store: {fault}");
            }
        }
    }

    pub(crate) fn sweep(&self) {
        for entry in self.all() {
            let id = &entry.record().id;
            if let Some(_turn) = self.turns.take_within(id, Duration::ZERO) {
                let _ = self.current(id);
            }
        }
        let ended = std::mem::take(&mut *lock(&self.ended));
        for record in ended {
            let _ = self.clear_away(record);
        }
    }
}
