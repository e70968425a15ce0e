//! What happens to a sandbox that exists: deadlines, rules, pausing, resuming and its end.

use std::sync::Arc;
use std::time::Duration;

use calve_protocol::lock;
use calve_sandbox::Update;
use serde_json::json;

use super::Sandboxes;
use super::entry::Entry;
use super::record::{Record, after, now};
use crate::fault::{Fault, Kind, Result};
use crate::logging;
use crate::network::Egress;

/// How long after its deadline a sandbox's supervisor ends it, if no server has.
pub(super) const GRACE: Duration = Duration::from_secs(5);
/// The least that a sandbox runs after traffic has resumed it.
const MIN_TIMEOUT_AFTER_TRAFFIC: Duration = Duration::from_secs(300);

impl Sandboxes {
    /// The sandbox, if this server has it. The caller has its turn.
    pub(super) fn current(&self, id: &str) -> Result<Arc<Entry>> {
        let entry = self.find(id)?;
        let info = entry.sandbox.info();
        if let Some(reason) = info.stop_reason {
            let remove = if entry.record().is_paused() { Self::discard } else { Self::end };
            return remove(self, &entry, &reason).and(Err(Fault::gone()));
        }
        // As after `calve suspend`.
        if info.is_suspended && !entry.record().is_paused() {
            self.change(&entry, |record| record.paused = Some(now()))?;
            lock(&entry.leases).memory = None;
        }
        Ok(entry)
    }

    pub(super) fn running(&self, id: &str) -> Result<Arc<Entry>> {
        Some(self.current(id)?).filter(|entry| !entry.record().is_paused()).ok_or_else(Fault::gone)
    }

    /// Calls `work` while nobody can pause or kill the sandbox, which must be running.
    pub(crate) fn while_running<T>(
        &self,
        id: &str,
        work: impl FnOnce(&Entry) -> Result<T>,
    ) -> Result<T> {
        let _turn = self.turns.take(id);
        work(&*self.running(id)?)
    }

    /// The record of a sandbox that is here, or that waits in the store.
    pub(crate) fn describe(&self, id: &str) -> Result<Arc<Record>> {
        if let Ok(entry) = self.find(id) {
            let record = entry.record();
            if !(record.is_paused() && record.is_stored()) {
                return if entry.has_stopped() { Err(Fault::gone()) } else { Ok(record) };
            }
        }
        let _turn = self.turns.take(id);
        self.locate(id).map(|found| found.record())
    }

    /// The sandbox for a request to its guest, which resumes it only if it was created so.
    pub(crate) fn awake(&self, entry: Arc<Entry>) -> Result<Arc<Entry>> {
        let record = entry.record();
        match (record.is_paused(), record.terms.resumes_on_traffic) {
            (false, _) => Ok(entry),
            (true, false) => Err(Fault::gone()),
            (true, true) => {
                let timeout = record.terms.timeout.max(MIN_TIMEOUT_AFTER_TRAFFIC);
                Ok(self.connect(&record.id, timeout.min(self.config.limits.timeout))?.0)
            }
        }
    }

    /// Has the sandbox run for at least `timeout` from now, and returns whether that resumed it.
    pub(crate) fn connect(&self, id: &str, timeout: Duration) -> Result<(Arc<Entry>, bool)> {
        let _turn = self.turns.take(id);
        let entry = self.bring_here(id)?;
        if !entry.record().is_paused() {
            if after(now(), timeout) > entry.record().ends {
                self.move_deadline(&entry, timeout)?;
            }
            return Ok((entry, false));
        }
        let memory = lock(&entry.leases).memory.take();
        let memory = match memory {
            Some(lease) => lease,
            None => self.take_memory(entry.record().terms.profile.memory_mib)?,
        };
        self.claim_and_resume(&entry)?;
        lock(&entry.leases).memory = Some(memory);
        self.change(&entry, |record| (record.paused, record.ends) = (None, after(now(), timeout)))?;
        set_time_to_live(&entry, timeout)?;
        logging::write("resumed", json!({"sandbox": id}));
        Ok((entry, true))
    }

    pub(crate) fn set_timeout(&self, id: &str, timeout: Duration) -> Result<()> {
        self.while_running(id, |entry| self.move_deadline(entry, timeout))
    }

    fn move_deadline(&self, entry: &Entry, timeout: Duration) -> Result<()> {
        let ends = after(now(), timeout);
        set_time_to_live(entry, timeout)?;
        self.change(entry, |record| record.ends = ends)
    }

    pub(crate) fn set_egress(&self, id: &str, egress: Egress) -> Result<()> {
        self.while_running(id, |entry| {
            let has_network = entry.record().terms.profile.has_network;
            let rules = egress.rules(has_network)?;
            if has_network {
                entry.sandbox.update(&rules.as_update())?;
            }
            self.change(entry, |record| record.terms.egress = egress)
        })
    }

    pub(crate) fn set_retention(&self, id: &str, retention: Option<u32>) -> Result<()> {
        let _turn = self.turns.take(id);
        let found = self.locate(id)?;
        if let Some(entry) = found.entry() {
            self.change(entry, |record| record.terms.retention = retention)?;
        }
        let mut record = Record::clone(&found.record());
        record.terms.retention = retention;
        self.amend_offer(&record)
    }

    pub(crate) fn pause(&self, id: &str) -> Result<()> {
        let _turn = self.turns.take(id);
        // Clients take a conflict to mean that it was paused already.
        let own = |fault: Fault| fault.recast(Kind::Conflict, Kind::Internal);
        if let Some(entry) = self.locate(id)?.entry() {
            if !entry.record().is_paused() {
                return self.pause_now(entry).map_err(own);
            }
            self.complete_offer(entry).map_err(own)?;
        }
        Err(Kind::Conflict.because("the sandbox is already paused"))
    }

    /// If it fails, the sandbox runs on.
    pub(super) fn pause_now(&self, entry: &Entry) -> Result<()> {
        self.state.check_space()?;
        self.change(entry, |record| {
            record.paused = Some(now());
            record.ticket_key = self.handoff.as_ref().map(|it| it.key).or(record.ticket_key);
        })?;
        let record = entry.record();
        let url = self.handoff.as_ref().map(|handoff| handoff.snapshot_url(&record.id));
        if let Err(fault) = suspend(entry, url.as_deref()).and_then(|()| self.offer(&record)) {
            // A write that seemed to fail may have reached the store.
            let _ = self.claim(&record);
            entry.sandbox.resume()?;
            self.change(entry, |record| record.paused = None)?;
            return restore_time_to_live(entry).and(Err(fault));
        }
        lock(&entry.leases).memory = None;
        entry.watches.clear();
        logging::write("paused", json!({"sandbox": record.id}));
        Ok(())
    }

    pub(crate) fn kill(&self, id: &str) -> Result<()> {
        let _turn = self.turns.take(id);
        let found = match self.current(id) {
            // The store need not answer for one that runs here.
            Ok(entry) if !entry.record().is_paused() => return self.end(&entry, "it was killed"),
            _ => self.locate(id)?,
        };
        self.withdraw(&found.record())?;
        found.entry().map_or(Ok(()), |entry| self.discard(entry, "it was killed"))
    }

    /// Removes a sandbox that no other server can have or take.
    pub(super) fn end(&self, entry: &Entry, reason: &str) -> Result<()> {
        self.remove_sandbox(entry, reason)?;
        if let Err(fault) = self.clear_away(entry.record()) {
            log::warn!("{} is not cleared away yet: {fault}", entry.record().id);
        }
        Ok(())
    }

    /// Removes what is left of a sandbox that has ended. If that fails, each sweep tries again.
    pub(super) fn clear_away(&self, record: Arc<Record>) -> Result<()> {
        let cleared = self.withdraw(&record).and_then(|()| self.remove_record(&record.id));
        cleared.inspect_err(|_| lock(&self.ended).push(record))
    }
}

fn set_time_to_live(entry: &Entry, timeout: Duration) -> Result<()> {
    if !entry.record().terms.pauses_at_end {
        entry.sandbox.update(&Update::new().time_to_live(timeout + GRACE))?;
    }
    Ok(())
}

pub(super) fn restore_time_to_live(entry: &Entry) -> Result<()> {
    set_time_to_live(
        entry,
        entry.record().ends.duration_since(now()).try_into().unwrap_or_default(),
    )
}

/// It does nothing to a sandbox that is suspended, unless there is a `url` to push it to.
pub(super) fn suspend(entry: &Entry, url: Option<&str>) -> Result<()> {
    match entry.sandbox.update(&Update::new().time_to_live(None)) {
        Ok(()) | Err(calve_sandbox::Error::Suspended(_)) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(match url {
        Some(url) => entry.sandbox.suspend_to(url, |_| {}),
        None => entry.sandbox.suspend(),
    }?)
}
