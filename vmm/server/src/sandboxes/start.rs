//! Makes new sandboxes: from a template, or as forks of one that runs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use calve_sandbox::{Builder, Sandbox};
use serde_json::json;

use super::Sandboxes;
use super::entry::{Entry, Leases};
use super::life::GRACE;
use super::record::{Record, Terms, after, now};
use crate::credentials::{new_id, new_token};
use crate::fault::{Fault, Kind, Result};
use crate::logging;
use crate::templates::{Template, add_account};

/// By which `calve ps --label` finds the server's sandboxes.
const LABEL: &str = "calve.serve";

impl Sandboxes {
    /// A create with the same `idempotency` as one whose sandbox still exists returns that.
    pub(crate) fn create(
        &self,
        template: &Template,
        terms: Terms,
        env: &BTreeMap<String, String>,
        idempotency: Option<[String; 2]>,
    ) -> Result<Arc<Entry>> {
        let _turn = idempotency.as_ref().map(|[key, _]| self.turns.take(key));
        if let Some(earlier) = self.find_repeat(idempotency.as_ref())? {
            return Ok(earlier);
        }
        let mut builder = terms.egress.rules(terms.profile.has_network)?.add_to(template.builder());
        builder = builder.env("E2B_SANDBOX", "true").env("E2B_TEMPLATE_ID", &terms.template_id);
        for (name, value) in env {
            builder = builder.env(name, value);
        }
        let leases = self.take_leases(&terms)?;
        self.start(builder, terms, leases, idempotency, template.lacks_account)
    }

    fn find_repeat(&self, idempotency: Option<&[String; 2]>) -> Result<Option<Arc<Entry>>> {
        let Some([key, body]) = idempotency else { return Ok(None) };
        for entry in self.all() {
            match &entry.record().idempotency {
                Some([same, other]) if same == key && other != body => {
                    let message = "this Idempotency-Key was used for a different request";
                    return Err(Kind::Conflict.because(message));
                }
                Some([same, _]) if same == key && !entry.has_stopped() => return Ok(Some(entry)),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Starts `count` copies of one instant. Each can fail by itself.
    pub(crate) fn fork(
        &self,
        id: &str,
        count: usize,
        timeout: Duration,
    ) -> Result<Vec<Result<Arc<Entry>>>> {
        let turn = self.turns.take(id);
        let parent = self.running(id)?;
        let terms = Terms { timeout, ..parent.record().terms.clone() };
        let mut leases = vec![Ok(self.take_leases(&terms)?)];
        leases.extend((1..count).map(|_| self.take_leases(&terms)));
        let builder = self.config.adopt(parent.sandbox.fork()?.0.without_deadline());
        drop(turn);
        let start = |leases: Result<Leases>| {
            self.start(builder.clone(), terms.clone(), leases?, None, false)
        };
        Ok(std::thread::scope(|scope| {
            let spawn = |it| std::thread::Builder::new().spawn_scoped(scope, move || start(it));
            let mut forks = Vec::new();
            for thread in Vec::from_iter(leases.into_iter().map(spawn)) {
                let panicked = |_| Err(Kind::Internal.because("the fork's thread panicked"));
                let join =
                    |it: std::thread::ScopedJoinHandle<_>| it.join().unwrap_or_else(panicked);
                forks.push(thread.map_err(Fault::from).and_then(join));
            }
            forks
        }))
    }

    pub(super) fn take_leases(&self, terms: &Terms) -> Result<Leases> {
        self.state.check_space()?;
        let (place, memory) = (self.take_place()?, self.take_memory(terms.profile.memory_mib)?);
        Ok(Leases { _place: Some(place), memory: Some(memory) })
    }

    fn start(
        &self,
        builder: Builder,
        terms: Terms,
        leases: Leases,
        idempotency: Option<[String; 2]>,
        lacks_account: bool,
    ) -> Result<Arc<Entry>> {
        let started = now();
        let record = Record {
            id: format!("{}{}", self.config.id_prefix, new_id()),
            access_token: new_token(),
            traffic_token: new_token(),
            started,
            ends: after(started, terms.timeout),
            paused: None,
            idempotency,
            has_moved: false,
            ticket_key: None,
            terms,
        };
        let mut builder = builder.env("E2B_SANDBOX_ID", &record.id);
        if !record.terms.pauses_at_end {
            builder = builder.time_to_live(record.terms.timeout + GRACE);
        }
        let start = || {
            let sandbox = launch(builder, &record.id)?;
            if lacks_account {
                add_account(&sandbox)?;
            }
            self.adopt(sandbox, record, leases)
        };
        // Clients take the first for an unknown template, and would retry after the second.
        start().map_err(|it| {
            it.recast(Kind::NotFound, Kind::Internal).recast(Kind::Gone, Kind::Internal)
        })
    }

    /// Makes a sandbox that this process owns one of the server's.
    pub(super) fn adopt(
        &self,
        owned: Sandbox,
        record: Record,
        leases: Leases,
    ) -> Result<Arc<Entry>> {
        let handle = self.config.home.open(&record.id)?;
        self.write(&record, false)?;
        if let Err(error) = owned.detach() {
            let _ = std::fs::remove_file(self.directory.join(&record.id));
            return Err(error.into());
        }
        let fields = json!({"sandbox": record.id, "template": record.terms.template_id});
        logging::write("started", fields);
        Ok(self.insert(handle, record, leases))
    }
}

pub(super) fn launch(builder: Builder, id: &str) -> Result<Sandbox> {
    builder.name(id).label(LABEL, "").start().map_err(from_start)
}

/// A VM that does not start is the server's fault, and does not mean that the sandbox has gone.
pub(super) fn from_start(error: calve_sandbox::Error) -> Fault {
    use calve_sandbox::Error::{GuestEnded, Stopped};
    match error {
        GuestEnded { message, .. } | Stopped { message, .. } => Kind::Internal.because(message),
        other => other.into(),
    }
}
