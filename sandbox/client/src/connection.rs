//! Reaches one sandbox's agent and supervisor, through the sockets in its directory.

use std::os::unix::net::UnixStream;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io};

use calve_agent::Agent;
use calve_home::Directory;
use calve_home::saved::SavedStates;
use calve_protocol::control::{Reply, Request};
use calve_protocol::record::Record;
use calve_protocol::{channel, lock};
use serde::de::DeserializeOwned;

use crate::error::{from_agent, from_wire};
use crate::owner::Owner;
use crate::stop_watcher::{StopWatcher, timeout_after};
use crate::{Error, Result};

/// Waits for whoever is saving or restoring a sandbox, and resumes it if it is suspended. Nobody
/// can suspend it again while the result lives.
#[derive(Clone)]
pub(crate) struct Waker(Arc<dyn Fn() -> Result<SavedStates> + Send + Sync + RefUnwindSafe>);

impl Waker {
    pub(crate) fn new(
        wake: impl Fn() -> Result<SavedStates> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        Self(Arc::new(wake))
    }

    /// It does nothing for a sandbox that has never been saved.
    fn wake(&self, directory: &Directory) -> Result<Option<SavedStates>> {
        directory.has_saved_states().then(&*self.0).transpose()
    }
}

impl fmt::Debug for Waker {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Waker").finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) directory: Arc<Directory>,
    /// The sandbox's record as it was when it was started or opened.
    pub(crate) record: Record,
    /// Only the handle that started the sandbox has it, until it detaches.
    pub(crate) owner: Option<Owner>,
    agent_socket: &'static str,
    pub(crate) waker: Option<Waker>,
    /// When the guest was last connected to.
    last_used: Arc<Mutex<SystemTime>>,
}

impl Connection {
    pub(crate) fn new(directory: Directory, record: Record, owner: Option<Owner>) -> Self {
        Self {
            directory: Arc::new(directory),
            record,
            owner,
            agent_socket: Directory::AGENT,
            waker: None,
            last_used: Arc::new(Mutex::new(SystemTime::now())),
        }
    }

    /// Another connection to a guest that no other client can reach yet. It owns nothing.
    pub(crate) fn while_starting(&self) -> Self {
        Self {
            directory: self.directory.clone(),
            record: self.record.clone(),
            owner: None,
            agent_socket: Directory::STARTING_AGENT,
            waker: None,
            last_used: Arc::new(Mutex::new(SystemTime::now())),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.record.info.name
    }

    /// Its first use resumes a suspended sandbox.
    pub(crate) fn agent(&self) -> Agent {
        let last_used = self.last_used.clone();
        let (directory, socket, waker) =
            (self.directory.clone(), self.agent_socket, self.waker.clone());
        Agent::new(move || {
            let connect = || {
                *lock(&last_used) = SystemTime::now();
                UnixStream::connect(directory.file(socket))
            };
            // A resume that was cut short can leave a socket whose VM is still on its way out.
            let first_try = match waker.is_some() && directory.is_suspended() {
                true => Err(io::ErrorKind::NotFound.into()),
                false => connect(),
            };
            first_try.or_else(|error| match waker.as_ref().map(|waker| waker.wake(&directory)) {
                None | Some(Ok(None) | Err(Error::NotFound(_))) => Err(error),
                Some(Ok(Some(_awake))) => connect(),
                Some(Err(error)) => Err(io::Error::other(error)),
            })
        })
    }

    pub(crate) fn agent_at(&self, socket: &'static str) -> Agent {
        let directory = self.directory.clone();
        Agent::new(move || UnixStream::connect(directory.file(socket)))
    }

    /// Sends a request to the supervisor, and returns the socket for its reply.
    pub(crate) fn send(&self, request: &Request) -> io::Result<UnixStream> {
        let socket = UnixStream::connect(self.directory.file(Directory::CONTROL))?;
        channel::send(&socket, request).map(|()| socket)
    }

    pub(crate) fn request<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.request_with(request, channel::receive)
    }

    pub(crate) fn request_with<T>(
        &self,
        request: &Request,
        receive: fn(&UnixStream) -> io::Result<Reply<T>>,
    ) -> Result<T> {
        match self.reach(request)?.and_then(|socket| receive(&socket)) {
            Ok(reply) => reply.map_err(from_wire),
            Err(cause) => {
                let operation = format!("reach the supervisor of {:?}", self.name());
                Err(self.stop_watcher().why_unreachable().unwrap_or(Error::Io { operation, cause }))
            }
        }
    }

    /// Sends a request. Any that does not just measure the sandbox resumes it.
    fn reach(&self, request: &Request) -> Result<io::Result<UnixStream>> {
        // From the start of a suspend, a sandbox counts as starting.
        if !self.directory.is_starting()
            && let Ok(socket) = self.send(request)
        {
            return Ok(Ok(socket));
        }
        let waker =
            self.waker.as_ref().filter(|_| !matches!(request, Request::Usage | Request::Activity));
        let _awake = match waker.map(|waker| waker.wake(&self.directory)) {
            None | Some(Err(Error::NotFound(_))) => None,
            Some(woken) => woken?,
        };
        if self.directory.is_suspended() {
            return Err(Error::Suspended(self.name().into()));
        }
        self.check_started().map(|()| self.send(request))
    }

    fn check_started(&self) -> Result<()> {
        let has_stopped = || match self.directory.current_record() {
            Ok(record) => record.is_none_or(|record| record.stop().is_some()),
            Err(_) => false,
        };
        if self.directory.is_starting() && !has_stopped() {
            return Err(Error::Starting(self.name().into()));
        }
        Ok(())
    }

    /// A lost connection usually means that the VM has stopped, and then that is what to report.
    pub(crate) fn agent_error(&self, error: calve_agent::Error) -> Error {
        use calve_agent::Error::{Disconnected, Host, NotListening};
        let error = match error {
            Host { operation, cause } => match cause.downcast::<Error>() {
                Ok(from_waker) => return from_waker,
                Err(cause) => Host { operation, cause },
            },
            other => other,
        };
        let stopped = match error {
            Disconnected => self.stop_watcher().why_disconnected(),
            NotListening | Host { .. } => {
                let stopped = || self.stop_watcher().why_unreachable_within(timeout_after(&error));
                self.check_started().err().or_else(stopped)
            }
            _ => None,
        };
        stopped.unwrap_or_else(|| from_agent(error))
    }

    pub(crate) fn stop_watcher(&self) -> StopWatcher {
        let message = self.owner.as_ref().map(|owner| owner.stop_message.clone());
        StopWatcher {
            name: self.name().into(),
            directory: self.directory.clone(),
            message,
            since: *lock(&self.last_used),
        }
    }
}

/// A timeout too long to add to the clock is no timeout.
pub(crate) fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    Instant::now().checked_add(timeout?)
}
