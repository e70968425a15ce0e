//! Listens on the published ports of a suspended sandbox, and passes on the connections that wake
//! it. The bytes are only copied, and never parsed.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Shutdown, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use calve_home::Directory;
use calve_home::saved::SavedStates;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// It takes connections while the ports are held. One asks for them back, and ends when they are.
const SOCKET: &str = "doorway";
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_WAITING: usize = 128;

/// A connection that waits for the sandbox, and the address that it came to.
pub(super) struct Caller(TcpStream, SocketAddrV4);

pub(super) struct Doorway {
    ports: Vec<(TcpListener, SocketAddrV4)>,
    control: UnixListener,
}

impl Doorway {
    /// Takes the ports. The caller must hold the lock on `states`.
    pub(super) fn open(
        states: &SavedStates,
        published: &[(SocketAddrV4, u16)],
    ) -> io::Result<Self> {
        let mut ports = Vec::new();
        for &(address, _) in published {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            ports.push((listener, address));
        }
        let _ = fs::remove_file(states.file(SOCKET));
        let control = UnixListener::bind(states.file(SOCKET))?;
        Ok(Self { ports, control })
    }

    /// Whether, within `timeout`, a connection has come or the ports are wanted back.
    pub(super) fn is_needed_within(&self, timeout: Duration) -> bool {
        let fds =
            self.ports.iter().map(|(listener, _)| listener.as_fd()).chain([self.control.as_fd()]);
        let mut polled: Vec<_> =
            fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        poll(&mut polled, Timespec::try_from(timeout).ok().as_ref()).is_ok_and(|ready| ready > 0)
    }

    /// Frees the ports, and returns the connections that have come.
    pub(super) fn into_callers(self, directory: &Directory) -> Vec<Caller> {
        let mut callers = Vec::new();
        for (listener, address) in self.ports {
            let accepted = listener.incoming().map_while(Result::ok).take(MAX_WAITING);
            callers.extend(accepted.map(|stream| Caller(stream, address)));
        }
        if let Ok(Some(states)) = SavedStates::open(directory) {
            let _ = fs::remove_file(states.file(SOCKET));
        }
        drop(self.control);
        callers
    }
}

impl Caller {
    /// Connects it to the sandbox, which has the port again, until both sides have finished.
    pub(super) fn relay(self) -> io::Result<()> {
        let Self(caller, mut address) = self;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST);
        }
        let guest = TcpStream::connect(address)?;
        let pass_on = |mut from: &TcpStream, mut to: &TcpStream| {
            let _ = to.set_nodelay(true);
            let how =
                if io::copy(&mut from, &mut to).is_ok() { Shutdown::Write } else { Shutdown::Both };
            let _ = to.shutdown(how);
        };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || pass_on(&caller, &guest))?;
            pass_on(&guest, &caller);
            Ok(())
        })
    }
}

/// Gets the ports back from any doorway. The caller must hold the lock on `states`.
pub(crate) fn close(states: &SavedStates) {
    if let Ok(mut socket) = UnixStream::connect(states.file(SOCKET)) {
        let _ = socket.set_read_timeout(Some(CLOSE_TIMEOUT));
        let _ = socket.read(&mut [0]);
    }
}

/// Waits while the sandbox is suspended and nothing listens on its ports.
pub(super) fn await_open(directory: &Directory) {
    let Ok(Some(states)) = SavedStates::open(directory) else { return };
    let deadline = Instant::now() + OPEN_TIMEOUT;
    while let Ok(Some(record)) = directory.current_record()
        && record.info.is_suspended
        && !record.info.settings.published.is_empty()
        && !states.file(SOCKET).exists()
    {
        if Instant::now() >= deadline {
            let name = record.info.name;
            return log::warn!(
                "the ports of {name:?} are not free, so a connection cannot wake it yet"
            );
        }
        thread::sleep(Duration::from_millis(2));
    }
}
