//! Holds the listeners of a sandbox that has no supervisor, and lends them to whoever needs them.
//!
//! It accepts no connection. Those wait in the listeners' backlogs until the sandbox has a VM again.

use std::io::{self, PipeReader, Write};
use std::net::SocketAddrV4;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use calve_home::saved::SavedStates;
use calve_protocol::channel;
use calve_protocol::ports::Listener;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::Shutdown;

use crate::Result;
use crate::error::from_protocol;

/// Each of its clients is sent the listeners.
const SOCKET: &str = "doorway";
const BORROW_TIMEOUT: Duration = Duration::from_secs(10);
/// More than a backlog holds.
const MAX_TURNED_AWAY: usize = 2048;

pub(super) struct Doorway {
    listeners: Vec<Listener>,
    socket: Arc<UnixListener>,
    /// It becomes readable once they have been lent.
    lent: PipeReader,
    /// A borrower has the turn, which the holder may be waiting for, so this thread does the lending.
    lender: Option<JoinHandle<()>>,
}

impl Doorway {
    /// Takes the place of any other. The caller must hold the lock on `states`.
    pub(super) fn open(states: &SavedStates, listeners: Vec<Listener>) -> io::Result<Self> {
        let _ = std::fs::remove_file(states.file(SOCKET));
        let socket = Arc::new(UnixListener::bind(states.file(SOCKET))?);
        let (lent, signal) = io::pipe()?;
        let (own_socket, own_listeners) = (socket.clone(), listeners.clone());
        let lend = move || {
            for (index, borrower) in own_socket.incoming().map_while(io::Result::ok).enumerate() {
                let _ = channel::send(&borrower, &own_listeners);
                if index == 0 {
                    let _ = (&signal).write(&[0]);
                }
            }
        };
        let lender = Some(thread::Builder::new().spawn(lend)?);
        Ok(Self { listeners, socket, lent, lender })
    }

    pub(super) fn is_borrowed_within(&self, timeout: Duration) -> bool {
        is_any_readable([&self.lent as &dyn AsFd], timeout)
    }

    /// Whether, within `timeout`, a connection has come or the listeners have been borrowed.
    pub(super) fn is_needed_within(&self, timeout: Duration) -> bool {
        is_any_readable(self.sockets().chain([&self.lent as &dyn AsFd]), timeout)
    }

    pub(super) fn has_callers(&self) -> bool {
        is_any_readable(self.sockets(), Duration::ZERO)
    }

    /// Resets the connections that wait.
    pub(super) fn turn_callers_away(&self) {
        for listener in &self.listeners {
            let callers = std::iter::from_fn(|| listener.accept().ok());
            callers.take(MAX_TURNED_AWAY).for_each(calve_agent::turn_away);
        }
    }

    fn sockets(&self) -> impl Iterator<Item = &dyn AsFd> {
        self.listeners.iter().map(|listener| &listener.socket as &dyn AsFd)
    }
}

impl Drop for Doorway {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Read);
        let _ = self.lender.take().map(JoinHandle::join);
    }
}

fn is_any_readable<'a>(fds: impl IntoIterator<Item = &'a dyn AsFd>, timeout: Duration) -> bool {
    let watch = |fd: &'a dyn AsFd| PollFd::from_borrowed_fd(fd.as_fd(), PollFlags::IN);
    let (mut polled, timeout) =
        (Vec::from_iter(fds.into_iter().map(watch)), Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref())).is_ok_and(|ready| ready > 0)
}

/// The listeners that any doorway holds. The caller must hold the lock on `states`.
pub(super) fn borrow(states: &SavedStates) -> Vec<Listener> {
    let receive = || {
        let socket = UnixStream::connect(states.file(SOCKET))?;
        socket.set_read_timeout(Some(BORROW_TIMEOUT))?;
        channel::receive(&socket)
    };
    receive().unwrap_or_default()
}

/// A listener for each of `published`: one of `known`, a doorway's, or else a new one.
pub(super) fn gather(
    states: &SavedStates,
    published: &[(SocketAddrV4, u16)],
    mut known: Vec<Listener>,
) -> Result<Vec<Listener>> {
    if known.len() < published.len() {
        known.extend(borrow(states));
    }
    known.retain(Listener::is_open);
    let find_or_bind = |&(address, guest_port): &(SocketAddrV4, u16)| match known
        .iter()
        .find(|it| (it.address, it.guest_port) == (address, guest_port))
    {
        Some(listener) => Ok(listener.clone()),
        None => Listener::bind(address, guest_port).map_err(from_protocol),
    };
    published.iter().map(find_or_bind).collect()
}
