//! The server's sandboxes. Each is a detached sandbox of the library's, and a record on disk.
//!
//! The server may be killed between any two steps, so these hold:
//!
//! - A record is written before its sandbox is detached, and removed after that has been. Until then
//!   the sandbox ends with the server, so none is ever left without a record.
//! - A sandbox that is to be killed at its deadline also has a time to live, just after that. So it
//!   ends even if no server runs.
//! - A record says `paused` from before that time to live is lifted until after a resume is complete.
//!   The next server suspends any such sandbox that it finds running, and pushes it if the store lacks it.
//! - The record of a sandbox that has ended stays until the store has no copy of that either.
//!
//! Whoever changes a sandbox or its record has the turn with its id.

mod entry;
mod handoff;
mod life;
mod reaper;
mod record;
mod start;
mod usage;
mod watches;

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use calve_protocol::lock;
use serde_json::json;

pub(crate) use self::entry::Entry;
use self::entry::Leases;
use self::handoff::Handoff;
pub(crate) use self::record::{Ingress, Record, Terms};
pub(crate) use self::watches::Watch;
use crate::config::Config;
use crate::credentials::{ApiKey, is_id};
use crate::error::{During, Error};
use crate::fault::{Fault, Kind, Result};
use crate::limits::{Lease, Quota};
use crate::logging;
use crate::state::{self, State};
use crate::turns::Turns;

pub(crate) const ACCESS_TOKEN: &str = "x-access-token";
pub(crate) const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";

pub(crate) struct Sandboxes {
    config: Arc<Config>,
    state: Arc<State>,
    directory: PathBuf,
    entries: Mutex<HashMap<String, Arc<Entry>>>,
    pub(crate) places: Quota,
    pub(crate) memory: Quota,
    turns: Turns,
    reapers: Quota,
    handoff: Option<Handoff>,
    /// The sandboxes that have ended here, and may still have an old copy in the store.
    ended: Mutex<Vec<Arc<Record>>>,
}

impl Sandboxes {
    /// Takes over the sandboxes of the server before.
    pub(crate) fn open(
        config: &Arc<Config>,
        state: &Arc<State>,
        api_key: &ApiKey,
    ) -> std::result::Result<Self, Error> {
        let (directory, names) = state.directory("sandboxes")?;
        let host = rustix::system::sysinfo();
        let host_mib = (host.totalram * u64::from(host.mem_unit)) >> 20;
        let handoff = config.store.as_deref().map(|url| Handoff::new(url, state, api_key));
        let sandboxes = Self {
            config: config.clone(),
            state: state.clone(),
            directory,
            entries: Mutex::default(),
            places: Quota::new(config.limits.sandboxes),
            memory: Quota::new(config.limits.memory_mib.unwrap_or(host_mib)),
            turns: Turns::default(),
            reapers: Quota::new(reaper::MAX_THREADS),
            handoff: handoff.transpose()?,
            ended: Mutex::default(),
        };
        names.iter().filter(|name| is_id(name)).try_for_each(|id| sandboxes.take_over(id))?;
        Ok(sandboxes)
    }

    fn take_over(&self, id: &str) -> std::result::Result<(), Error> {
        let path = self.directory.join(id);
        let bytes = fs::read(&path).during(|| format!("read {path:?}"))?;
        let record = serde_json::from_slice::<Record>(&bytes);
        let forget = || match &record {
            Ok(record) if record.is_stored() && !record.is_paused() => {
                lock(&self.ended).push(Arc::new(record.clone()));
                Ok(())
            }
            _ => fs::remove_file(&path).during(|| format!("remove {path:?}")),
        };
        let sandbox = match self.config.home.open(id) {
            Err(calve_sandbox::Error::NotFound(_)) => return forget(),
            opened => opened?,
        };
        let info = sandbox.info();
        if !info.is_detached || info.stop.is_some() {
            return sandbox.remove().map_err(Error::from).and_then(|()| forget());
        }
        let record = match record {
            Ok(record) => record,
            Err(error) => {
                log::warn!("{path:?} is damaged, so its sandbox is kept but not served: {error}");
                return Ok(());
            }
        };
        let memory = (!record.is_paused()).then_some(record.terms.profile.memory_mib);
        let memory = memory.map(|mib| self.memory.take_anyway(mib));
        let leases = Leases { _place: Some(self.places.take_anyway(1)), memory };
        let entry = self.insert(sandbox, record, leases);
        let settled = match entry.record().is_paused() {
            true => life::suspend(&entry, None),
            false if info.is_suspended => Ok(()),
            false => life::restore_time_to_live(&entry),
        };
        if let Err(fault) = settled {
            log::warn!("cannot finish pausing or resuming {id}: {fault}");
        }
        Ok(())
    }

    fn insert(
        &self,
        sandbox: calve_sandbox::Sandbox,
        record: Record,
        leases: Leases,
    ) -> Arc<Entry> {
        let id = record.id.clone();
        let entry = Arc::new(Entry::new(sandbox, record, leases, self.config.limits.rate));
        lock(&self.entries).insert(id, entry.clone());
        entry
    }

    /// It does not block, and so does not know of a guest that has just ended.
    pub(crate) fn find(&self, id: &str) -> Result<Arc<Entry>> {
        let entry = lock(&self.entries).get(id).cloned();
        entry.filter(|entry| !entry.record().is_over()).ok_or_else(Fault::gone)
    }

    pub(crate) fn all(&self) -> Vec<Arc<Entry>> {
        let mut all = Vec::from_iter(lock(&self.entries).values().cloned());
        all.retain(|entry| !entry.record().is_over());
        all
    }

    pub(crate) fn take_memory(&self, mib: u64) -> Result<Lease> {
        self.memory.take(mib).ok_or_else(|| {
            Kind::AtLimit.because(format!(
                "{mib} MiB more would take the running guests past {} MiB (--max-memory)",
                self.memory.limit()
            ))
        })
    }

    fn take_place(&self) -> Result<Lease> {
        self.places.take(1).ok_or_else(|| {
            Kind::AtLimit.because(format!(
                "the server has {} sandboxes, running or paused (--max-sandboxes)",
                self.places.limit()
            ))
        })
    }

    fn write(&self, record: &Record, is_durable: bool) -> Result<()> {
        let bytes = serde_json::to_vec(record).map_err(std::io::Error::from)?;
        let write = if is_durable { state::write_durably } else { state::write };
        Ok(write(&self.directory.join(&record.id), &bytes)?)
    }

    /// Changes a record on disk, and then in memory.
    fn change(&self, entry: &Entry, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = Record::clone(&entry.record());
        change(&mut record);
        // Only a paused sandbox outlasts the host.
        self.write(&record, record.is_paused())?;
        *lock(&entry.record) = Arc::new(record);
        Ok(())
    }

    /// Removes this server's copy of a sandbox, and its record.
    fn discard(&self, entry: &Entry, reason: &str) -> Result<()> {
        self.remove_sandbox(entry, reason).and_then(|()| self.remove_record(&entry.record().id))
    }

    fn remove_sandbox(&self, entry: &Entry, reason: &str) -> Result<()> {
        let id = &entry.record().id;
        match self.config.home.open(id).and_then(calve_sandbox::Sandbox::remove) {
            Ok(()) | Err(calve_sandbox::Error::NotFound(_)) => {}
            Err(error) => return Err(error.into()),
        }
        lock(&self.entries).remove(id);
        *lock(&entry.leases) = Leases::default();
        logging::write("removed", json!({"sandbox": id, "reason": reason}));
        Ok(())
    }

    fn remove_record(&self, id: &str) -> Result<()> {
        match fs::remove_file(self.directory.join(id)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}
