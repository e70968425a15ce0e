//! One client's turn at saving a sandbox or replacing its VM. The others wait for it.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use calve_home::Directory;
use calve_home::saved::{Place, SavedState, SavedStates};
use calve_protocol::control::{Reply, Request};
use calve_protocol::ports::Listener;
use calve_protocol::record::Record;
use calve_protocol::takeover::{Handover, Rewind, Rewound};
use calve_protocol::{Fd, channel, printable};
use serde::de::DeserializeOwned;

use super::doorway::{self, Doorway};
use crate::error::{During, from_protocol, from_wire};
use crate::start::{Purpose, Successor, Vacancy, identity_message};
use crate::stop_watcher::has_stopped;
use crate::{Error, Home, Result};

/// How long a supervisor may take to finish the work of a client that was killed.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(300);
/// A VMM that takes longer to roll back in place is stuck, and is replaced.
const REWIND_TIMEOUT: Duration = Duration::from_secs(30);
const SETTLE_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct Transition<'a> {
    home: &'a Home,
    directory: &'a Directory,
    pub(super) states: SavedStates,
    /// The sandbox's record when the turn began.
    pub(super) record: Record,
}

impl<'a> Transition<'a> {
    /// Waits for the turn, and for the sandbox to be running, suspended or stopped.
    pub(super) fn begin(home: &'a Home, directory: &'a Directory, name: &str) -> Result<Self> {
        current_record(directory, name)?;
        let states = SavedStates::create(directory).and_then(SavedStates::locked);
        let (states, deadline) = (states.map_err(from_protocol)?, Instant::now() + SETTLE_TIMEOUT);
        loop {
            let is_starting = directory.is_starting();
            let is_reachable = directory.file(Directory::AGENT).exists();
            let has_vm = (is_starting || is_reachable) && directory.is_live().unwrap_or(false);
            let record = current_record(directory, name)?;
            // The VM of a resume whose client was killed either ends or takes over.
            let is_settled = if record.info.is_suspended { !has_vm } else { is_reachable };
            if is_settled || record.stop().is_some() {
                return Ok(Self { home, directory, states, record });
            }
            if Instant::now() >= deadline {
                return Err(Error::Starting(record.info.name));
            }
            std::thread::sleep(SETTLE_INTERVAL);
        }
    }

    /// A new VM would be removed at once, and the disk and the checkpoints with it.
    pub(super) fn check_deadline(&self) -> Result<()> {
        if self.record.info.settings.time_left() != Some(Duration::ZERO) {
            return Ok(());
        }
        Err(Error::Config(format!(
            "the time to live of {:?} has passed; `calve cp` can still copy its files",
            self.name()
        )))
    }

    pub(super) fn name(&self) -> &str {
        &self.record.info.name
    }

    pub(super) fn is_running(&self) -> bool {
        !self.record.info.is_suspended && self.record.stop().is_none()
    }

    /// Holds the sandbox's ports, if it has any, so that they stay taken while it has no supervisor.
    /// `known` are listeners that the caller has for them.
    pub(super) fn open_doorway(&self, mut known: Vec<Listener>) -> Result<Option<Doorway>> {
        let published = &self.record.info.settings.published;
        if published.is_empty() || self.record.stop().is_some() {
            return Ok(None);
        }
        if self.is_running() {
            known = self.request(&Request::Listeners)?;
        }
        let listeners = doorway::gather(&self.states, published, known)?;
        Doorway::open(&self.states, listeners).map(Some).during(|| "hold the sandbox's ports")
    }

    /// Resumes the sandbox if it is suspended, and fails if it has stopped.
    pub(super) fn wake(&mut self) -> Result<()> {
        if let Some(stop) = self.record.stop() {
            return Err(has_stopped(self.name(), &stop));
        }
        if self.record.info.is_suspended {
            let state = self.load(Place::Suspended)?.ok_or(ErrorKind::NotFound);
            let state = state.during(|| format!("open the saved state of {:?}", self.name()))?;
            self.replace_vm(state, Purpose::Resume)?.commit()?;
            self.record = current_record(self.directory, self.name())?;
        }
        Ok(())
    }

    pub(super) fn load(&self, place: Place<'_>) -> Result<Option<SavedState>> {
        self.states.load(place).map_err(from_protocol)
    }

    /// Asks the supervisor of a sandbox that runs.
    pub(super) fn request<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let reply = self.send(request).and_then(|socket| channel::receive::<Reply<T>>(&socket));
        reply.during(|| format!("reach the supervisor of {:?}", self.name()))?.map_err(from_wire)
    }

    fn send(&self, request: &Request) -> std::io::Result<UnixStream> {
        let socket = UnixStream::connect(self.directory.file(Directory::CONTROL))?;
        channel::send(&socket, request).map(|()| socket)
    }

    /// Rolls back in place, and returns whether it did. Whatever kept it from that, a new VM is the
    /// way that is left, and has its own errors.
    pub(super) fn rewind(&self, tag: &str) -> bool {
        let Record { info, defaults, .. } = &self.record;
        if !self.is_running() || info.restored.is_none() || info.address.is_some() {
            return false;
        }
        let ask = || -> Rewound {
            let message = identity_message(&info.name, None, None, defaults.env.iter()).ok()?;
            let (one, other) = UnixStream::pair().ok()?;
            let request = Request::Rewind(Rewind {
                tag: tag.into(),
                hostname: info.name.clone(),
                message: format!("{message}\n"),
                keeps_random_state: info.settings.relaunch.keeps_random_state,
                socket_pair: [one, other].map(Fd::new),
            });
            let socket = self.send(&request).ok()?;
            socket.set_read_timeout(Some(REWIND_TIMEOUT)).ok()?;
            channel::receive::<Reply<Rewound>>(&socket).ok()?.ok()?
        };
        let Some(warnings) = ask() else { return false };
        for warning in warnings {
            log::warn!("{}", printable(warning));
        }
        true
    }

    /// Starts a VM from `state`, beside any that the sandbox has.
    pub(super) fn replace_vm(&self, state: SavedState, purpose: Purpose) -> Result<Successor> {
        let handed_over = if self.is_running() { self.ask_for_handover()? } else { None };
        let mut vacancy = match handed_over {
            Some((handover, socket)) => Vacancy {
                record: current_record(self.directory, self.name())?,
                handover,
                predecessor: Some(Fd::new(OwnedFd::from(socket))),
            },
            None => {
                let locked =
                    self.home.registry()?.take_over(self.directory).map_err(from_protocol)?;
                let (directory, record) =
                    locked.ok_or_else(|| Error::NotFound(self.name().into()))?;
                let handover = Handover {
                    directory: Fd::new(directory),
                    lease: Vec::new(),
                    owner: None,
                    listeners: Vec::new(),
                };
                Vacancy { record, handover, predecessor: None }
            }
        };
        if purpose != Purpose::ReachFiles {
            let known = std::mem::take(&mut vacancy.handover.listeners);
            let published = &vacancy.record.info.settings.published;
            vacancy.handover.listeners = doorway::gather(&self.states, published, known)?;
        }
        Successor::start(self.home, vacancy, state, purpose)
    }

    /// Returns `None` if the sandbox has just stopped.
    fn ask_for_handover(&self) -> Result<Option<(Handover, UnixStream)>> {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let ask = || {
            let socket = self.send(&Request::HandOver)?;
            std::io::Result::Ok((channel::receive::<Reply<Handover>>(&socket)?, socket))
        };
        match ask() {
            Err(error)
                if matches!(
                    error.kind(),
                    BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof
                ) =>
            {
                Ok(None)
            }
            asked => {
                let (reply, socket) =
                    asked.during(|| format!("reach the supervisor of {:?}", self.name()))?;
                Ok(Some((reply.map_err(from_wire)?, socket)))
            }
        }
    }
}

/// The record of a sandbox that has been neither removed nor outlived by its deadline.
pub(super) fn current_record(directory: &Directory, name: &str) -> Result<Record> {
    let record = directory.current_record().during(|| format!("read the record of {name:?}"))?;
    let is_kept = |record: &Record| record.info.is_detached || record.stop().is_none();
    let record = record.filter(|record| is_kept(record) && !record.has_expired_asleep());
    record.ok_or_else(|| Error::NotFound(name.into()))
}
