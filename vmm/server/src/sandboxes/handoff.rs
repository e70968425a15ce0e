//! Passes paused sandboxes between servers, through a store.
//!
//! A pause pushes the sandbox as `ID`, and then writes `ID.ticket`. The ticket names the server whose
//! own copy is current and, while the sandbox is paused, holds its record. A server writes its own
//! name there before it resumes the sandbox, and drops its copy when it finds another's. A store has
//! no locks, so the proxy must send all requests for one id to one server at a time.

use std::io::ErrorKind;
use std::sync::Arc;

use calve_sandbox::{Builder, Network};
use calve_store::{Location, Store};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use super::Sandboxes;
use super::entry::Entry;
use super::life::suspend;
use super::record::{Record, TicketKey};
use super::start::{from_start, launch};
use crate::credentials::{ApiKey, is_id, new_id, random_bytes};
use crate::error::{During, Error};
use crate::fault::{Fault, Kind, Result};
use crate::state::{self, State};

const MAX_TICKET_LEN: usize = 4 << 20;

pub(super) struct Handoff {
    url: String,
    own_name: String,
    /// A ticket holds tokens and rules, which the store may neither read nor forge.
    pub(super) key: TicketKey,
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    holder: String,
    paused: Option<Record>,
}

/// Where a sandbox is.
pub(super) enum Found {
    Here(Arc<Entry>),
    InStore(Arc<Record>),
}

impl Found {
    pub(super) fn entry(&self) -> Option<&Arc<Entry>> {
        match self {
            Self::Here(entry) => Some(entry),
            Self::InStore(_) => None,
        }
    }

    pub(super) fn record(&self) -> Arc<Record> {
        match self {
            Self::Here(entry) => entry.record(),
            Self::InStore(record) => record.clone(),
        }
    }
}

impl Handoff {
    pub(super) fn new(
        url: &str,
        state: &State,
        api_key: &ApiKey,
    ) -> std::result::Result<Self, Error> {
        Store::from_env(Location::of_store(url)?)?;
        let file = state.file("name");
        let own_name = match std::fs::read_to_string(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let name = new_id();
                state::write_durably(&file, name.as_bytes()).map(|()| name)
            }
            read => read,
        };
        let key = api_key.derive("tickets").as_ref().try_into();
        Ok(Self {
            url: url.trim_end_matches('/').into(),
            own_name: own_name.during(|| format!("keep the server's name in {file:?}"))?,
            key: key.expect("SHA-256 gives a key of that length"),
        })
    }

    pub(super) fn snapshot_url(&self, id: &str) -> String {
        format!("{}/{id}", self.url)
    }

    fn ticket_store(&self, id: &str) -> calve_store::Result<Store> {
        Store::from_env(format!("{}/{id}.ticket", self.url).parse()?)
    }

    /// `own` is this server's record of the sandbox, whose key is tried too.
    fn read(&self, id: &str, own: Option<&Record>) -> Result<Option<Ticket>> {
        let read = self.ticket_store(id).and_then(|it| calve_store::read_note(&it, MAX_TICKET_LEN));
        let Some(sealed) = read.map_err(unavailable)? else { return Ok(None) };
        let open = |key: TicketKey| {
            let (nonce, rest) = sealed.split_first_chunk()?;
            let (nonce, mut rest) = (Nonce::assume_unique_for_key(*nonce), rest.to_vec());
            let plain = cipher(&key).open_in_place(nonce, Aad::from(id), &mut rest).ok()?;
            serde_json::from_slice(plain).ok()
        };
        let ticket = open(self.key).or_else(|| open(own?.ticket_key?));
        ticket.map(Some).ok_or_else(|| {
            Kind::Internal.because(format!(
                "the store's {id}.ticket is damaged, or was written with another API key; \
                 without it, the server that has the sandbox uses its own copy"
            ))
        })
    }

    fn write(&self, id: &str, holder: &str, paused: Option<&Record>) -> Result<()> {
        let ticket = Ticket { holder: holder.into(), paused: paused.cloned() };
        let mut bytes = serde_json::to_vec(&ticket).map_err(std::io::Error::from)?;
        let nonce = random_bytes::<NONCE_LEN>();
        cipher(&self.key)
            .seal_in_place_append_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(id),
                &mut bytes,
            )
            .map_err(|_| Kind::Internal.because("the sandbox's record is too long to seal"))?;
        let sealed = [&nonce[..], &bytes].concat();
        let written = self.ticket_store(id).and_then(|it| calve_store::write_note(&it, &sealed));
        written.map_err(unavailable)
    }
}

fn cipher(key: &TicketKey) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, key).expect("the key has that length"))
}

fn unavailable(error: calve_store::Error) -> Fault {
    Kind::Unavailable.because(error.to_string())
}

/// The caller of each of these has the sandbox's turn.
impl Sandboxes {
    fn handoff_of(&self, record: &Record) -> Option<&Handoff> {
        self.handoff.as_ref().filter(|_| record.is_stored())
    }

    pub(super) fn locate(&self, id: &str) -> Result<Found> {
        let here = match self.current(id) {
            Err(fault) if fault.kind == Kind::Gone => None,
            found => Some(found?),
        };
        let own = here.as_ref().map(|entry| entry.record());
        let may_be_elsewhere = own.as_ref().is_none_or(|it| it.is_paused() && it.is_stored());
        let handoff = self.handoff.as_ref().filter(|_| may_be_elsewhere && is_id(id));
        let Some(handoff) = handoff else { return here.map(Found::Here).ok_or_else(Fault::gone) };
        let ticket = match (here, handoff.read(id, own.as_deref())?) {
            (Some(entry), Some(ticket)) if ticket.holder != handoff.own_name => {
                self.discard(&entry, "another server has taken it")?;
                Some(ticket)
            }
            (Some(entry), ticket) => {
                // Another server may have changed that much.
                let retention = ticket.and_then(|it| it.paused).map(|it| it.terms.retention);
                if let Some(new) = retention.filter(|new| *new != entry.record().terms.retention) {
                    self.change(&entry, |record| record.terms.retention = new)?;
                }
                return Ok(Found::Here(entry));
            }
            (None, ticket) => ticket,
        };
        let record = ticket.and_then(|ticket| ticket.paused).filter(|record| !record.is_over());
        let record = record.ok_or_else(Fault::gone)?;
        Ok(Found::InStore(Arc::new(Record { has_moved: true, ..record })))
    }

    /// One that comes from the store is running, although its record says that it is paused.
    pub(super) fn bring_here(&self, id: &str) -> Result<Arc<Entry>> {
        let (found, Some(handoff)) = (self.locate(id)?, &self.handoff) else {
            return self.current(id);
        };
        let mut record = match found {
            Found::Here(entry) => return Ok(entry),
            Found::InStore(record) => Record::clone(&record),
        };
        record.terms.profile.has_network &= self.config.has_network;
        let (leases, has_network) =
            (self.take_leases(&record.terms)?, record.terms.profile.has_network);
        let builder = Builder::from_url(handoff.snapshot_url(id)).resume().without_streaming();
        let builder = builder.network(if has_network { Network::User } else { Network::None });
        let builder = record.terms.egress.rules(has_network)?.add_to(builder.reset_rules());
        self.adopt(launch(self.config.adopt(builder), id)?, record, leases)
    }

    /// Lets any server resume a sandbox that has just been pushed.
    pub(super) fn offer(&self, record: &Record) -> Result<()> {
        let Some(handoff) = self.handoff_of(record) else { return Ok(()) };
        handoff.write(&record.id, &handoff.own_name, Some(record))
    }

    /// Pushes and offers a paused sandbox, if a pause or a resume was cut off and left it only here.
    /// If the API key has changed, it seals the ticket anew.
    pub(super) fn complete_offer(&self, entry: &Entry) -> Result<()> {
        let record = entry.record();
        let Some(handoff) = self.handoff_of(&record).filter(|_| record.is_paused()) else {
            return Ok(());
        };
        let offered = match handoff.read(&record.id, Some(&record))? {
            Some(Ticket { holder, .. }) if holder != handoff.own_name => return Ok(()),
            Some(Ticket { paused: Some(_), .. }) if record.ticket_key == Some(handoff.key) => {
                return Ok(());
            }
            Some(Ticket { paused: Some(stored), .. }) => stored,
            Some(Ticket { paused: None, .. }) | None => {
                suspend(entry, Some(&handoff.snapshot_url(&record.id)))?;
                Record::clone(&record)
            }
        };
        self.offer(&Record { ticket_key: Some(handoff.key), ..offered })?;
        self.change(entry, |record| record.ticket_key = Some(handoff.key))
    }

    /// Changes the record in a ticket that has one.
    pub(super) fn amend_offer(&self, record: &Record) -> Result<()> {
        let Some(handoff) = self.handoff_of(record).filter(|_| record.is_paused()) else {
            return Ok(());
        };
        match handoff.read(&record.id, Some(record))? {
            Some(Ticket { holder, paused: Some(_) }) => {
                handoff.write(&record.id, &holder, Some(record))
            }
            _ => Ok(()),
        }
    }

    /// Keeps other servers from resuming it.
    pub(super) fn claim(&self, record: &Record) -> Result<()> {
        let Some(handoff) = self.handoff_of(record) else { return Ok(()) };
        handoff.write(&record.id, &handoff.own_name, None)
    }

    /// If it cannot be resumed here, the other servers get their offer back.
    pub(super) fn claim_and_resume(&self, entry: &Entry) -> Result<()> {
        let record = entry.record();
        let claim = || {
            let read = self.handoff_of(&record).map(|it| it.read(&record.id, Some(&record)));
            let offered = read.transpose()?.flatten().and_then(|ticket| ticket.paused);
            self.claim(&record).map(|()| offered)
        };
        // One that has just come from the store is running.
        let offered = claim().inspect_err(|_| drop(suspend(entry, None)))?;
        entry.sandbox.resume().map_err(|error| {
            if let Some(offered) = offered.filter(|_| entry.sandbox.info().is_suspended) {
                let _ = self.offer(&offered);
            }
            from_start(error)
        })
    }

    /// Whether the store's copy of a paused sandbox is past its retention too.
    pub(super) fn has_lapsed(&self, record: &Record) -> Result<bool> {
        let Some(handoff) = self.handoff_of(record) else { return Ok(false) };
        Ok(handoff.read(&record.id, Some(record))?.is_none_or(|ticket| match ticket.paused {
            Some(stored) => stored.is_over(),
            None => ticket.holder == handoff.own_name,
        }))
    }

    /// Removes a sandbox from the store. A ticket with no holder tells any old copy that it is dead.
    pub(super) fn withdraw(&self, record: &Record) -> Result<()> {
        let (Some(handoff), id) = (self.handoff_of(record), &record.id) else { return Ok(()) };
        // The ticket goes last, since only that leads a repeated kill to the snapshot.
        let store = handoff.snapshot_url(id).parse().and_then(Store::from_env);
        match store.and_then(|store| calve_store::remove(&store)) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(unavailable(error)),
            _ if record.has_moved => return handoff.write(id, "", None),
            _ => {}
        }
        handoff.ticket_store(id).and_then(|it| calve_store::remove_note(&it)).map_err(unavailable)
    }
}
