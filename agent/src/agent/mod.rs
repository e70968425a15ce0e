//! The operations on a guest as a whole.

mod repair;

use std::io;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use calve_wire::request::Timeout;
use calve_wire::{Frame, kind};

use crate::connection::Connector;
use crate::process::Started;
use crate::request::request;
use crate::{Error, Exec, Frozen, Identified, Identity, Process, RandomState, Result};

const RESUMING: &str = "be suspended or rolled back";

/// The agent in one guest. Operations can run at the same time, from any threads.
#[derive(Clone, Debug)]
pub struct Agent {
    pub(crate) connector: Connector,
}

impl Agent {
    /// `connect` gives a fresh stream to the VMM's vsock listener.
    pub fn new(connect: impl Fn() -> io::Result<UnixStream> + Send + Sync + 'static) -> Self {
        Self { connector: Connector::new(connect) }
    }

    /// Makes the guest unique and then thaws it. Call it after a boot, and first in each clone.
    pub fn identify_with(
        &self,
        identity: &Identity,
        random_state: RandomState,
        deadline: Option<Instant>,
    ) -> Result<Identified> {
        let attempt =
            || self.send_identity(identity.encode(kind::IDENTIFY, random_state)?, deadline);
        match attempt() {
            Err(error) if repair::applies_to(self, &error, deadline) => {
                repair::run(self, deadline)?;
                attempt()
            }
            result => result,
        }
    }

    /// In place of [`identify_with`](Self::identify_with), for a guest that was frozen and saved,
    /// and now goes on as the same sandbox. It is reseeded as a clone is, because one saved state
    /// can be resumed twice, and readers of `/run/calve/cloned` get the message.
    ///
    /// The machine id, the boot id and the ready call stay as they are. So do `/etc`, eth0 and
    /// `/run/calve/identity`, unless the hostname or the network has changed. Each command that was
    /// running goes on as a detached process, with the id that it had.
    pub fn resume(
        &self,
        identity: &Identity,
        random_state: RandomState,
        deadline: Option<Instant>,
    ) -> Result<Identified> {
        self.send_identity(identity.encode(kind::RESUME, random_state)?, deadline)
            .map_err(|error| error.or_too_old(RESUMING))
    }

    /// Fails if [`resume`](Self::resume) would be refused. Call it before giving up a running VM.
    pub fn check_can_resume(&self, deadline: Option<Instant>) -> Result<()> {
        match self.connector.version(deadline).map_err(|error| error.or_too_old(RESUMING))? {
            ..2 => Err(Error::too_old(RESUMING)),
            _ => Ok(()),
        }
    }

    fn send_identity(&self, request: Frame, deadline: Option<Instant>) -> Result<Identified> {
        let mut connection = self.connector.open(request, deadline)?;
        let (version, fields) = connection.await_done_with_fields(deadline)?;
        Identified::parse(version, fields)
    }

    /// Stops every user process, and waits until the main process's output has been sent to
    /// whoever is attached, who has to keep reading. Even after a failure they stay stopped until
    /// [`thaw`](Self::thaw), and until then the pages to wipe stay where they are.
    pub fn freeze_for_snapshot(&self, deadline: Option<Instant>) -> Result<Frozen> {
        let mut connection = self.connector.open(request(kind::FREEZE), deadline)?;
        let (_version, fields) = connection.await_done_with_fields(deadline)?;
        Frozen::parse(fields)
    }

    /// Lets user processes run again. Readers of `/run/calve/ready` stay blocked.
    pub fn thaw(&self, deadline: Option<Instant>) -> Result<()> {
        self.connector.call(request(kind::THAW), deadline)
    }

    /// Waits until a process has `/run/calve/ready` open. Fails if the main process exits first.
    pub fn wait_until_ready(&self, deadline: Option<Instant>) -> Result<()> {
        self.connector.call(request(kind::AWAIT_READY), deadline)
    }

    /// Starts a program.
    pub fn exec(&self, exec: &Exec, deadline: Option<Instant>) -> Result<Process> {
        self.start_process(exec.encode()?, deadline)
    }

    pub(crate) fn start_process(
        &self,
        request: Frame,
        deadline: Option<Instant>,
    ) -> Result<Process> {
        self.open_process(request, deadline)?.ok_or_else(|| {
            Error::Protocol("it answered a command without starting a process".into())
        })
    }

    /// Takes over the main process's output and status, or returns `None` if there never was one.
    pub fn attach(&self, deadline: Option<Instant>) -> Result<Option<Process>> {
        self.attach_with_timeout(None, deadline)
    }

    /// The same, and the agent ends the main process if this connection outlasts `timeout`.
    pub fn attach_with_timeout(
        &self,
        timeout: Option<Timeout>,
        deadline: Option<Instant>,
    ) -> Result<Option<Process>> {
        self.open_process(Timeout::append(timeout, request(kind::ATTACH)), deadline)
    }

    fn open_process(&self, request: Frame, deadline: Option<Instant>) -> Result<Option<Process>> {
        let mut connection = self.connector.open(request, deadline)?;
        let started = match connection.receive(deadline)? {
            (kind::STARTED, fields) => Started::parse(fields)?,
            (kind::DONE, _) => return Ok(None),
            (other, fields) => return Err(Error::from_frame(other, fields)),
        };
        Ok(Some(Process::new(self.connector.clone(), started, connection)))
    }
}
