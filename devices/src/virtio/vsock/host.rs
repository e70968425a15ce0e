//! The host's side of vsock: Unix sockets, with Firecracker's way of naming a port.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::packet::Ports;

const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const EVENTS_AT_ONCE: usize = 64;
/// Past this, the client that has been silent for longest is dropped.
const MAX_PENDING_CLIENTS: usize = 256;
/// Longer than `CONNECT 4294967295\r\n`.
const MAX_LINE_LEN: usize = 32;

/// Connects to a port of the host's, for a VMM that cannot reach paths. The stream must not block.
pub struct VsockConnector(pub Box<dyn Fn(u32) -> io::Result<UnixStream> + Send + Sync>);

impl std::fmt::Debug for VsockConnector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("VsockConnector")
    }
}

/// Where the host's programs connect, and where the guest's connections go.
#[derive(Debug)]
pub struct VsockHost {
    listener: UnixListener,
    pub(super) path: Option<PathBuf>,
    connector: Option<VsockConnector>,
    /// One fd that the event loop watches for all the sockets.
    epoll: OwnedFd,
    /// Clients that have not yet said which port they want.
    pending_clients: VecDeque<UnixStream>,
}

/// What happened on the host.
pub(super) enum HostEvent {
    /// A client wants this port in the guest.
    Client(UnixStream, u32),
    /// A connection's socket has an event.
    Socket { ports: Ports, is_readable: bool, has_hung_up: bool },
}

/// The key of the listener or of a new client. No connection has the guest's port "any".
fn key_of_fd(fd: RawFd) -> Ports {
    Ports { host: fd as u32, guest: u32::MAX }
}

fn event_data(key: Ports) -> EventData {
    EventData::new_u64(u64::from(key.host) << 32 | u64::from(key.guest))
}

impl VsockHost {
    /// Clients connect to `listener` and send `CONNECT <port>\n`. The guest's connections go to
    /// `<path>_<port>`, and are refused if there is no path.
    pub fn new(listener: UnixListener, path: Option<PathBuf>) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let mut host =
            Self { listener, path, connector: None, epoll, pending_clients: VecDeque::new() };
        host.admit_all().map(|()| host)
    }

    /// Makes the guest's connections with `connector`, if there is one, and not by path.
    pub fn with_connector(self, connector: Option<VsockConnector>) -> Self {
        Self { connector, ..self }
    }

    /// Serves only `client`. The listener's wait in its backlog until [`Self::admit_all`].
    pub fn reserve_for(&mut self, client: UnixStream) -> io::Result<()> {
        epoll::delete(&self.epoll, &self.listener)?;
        client.set_nonblocking(true)?;
        self.await_connect_line(client)
    }

    /// Ends the reservation.
    pub fn admit_all(&mut self) -> io::Result<()> {
        let key = event_data(key_of_fd(self.listener.as_raw_fd()));
        Ok(epoll::add(&self.epoll, &self.listener, key, EventFlags::IN | EventFlags::ET)?)
    }

    fn await_connect_line(&mut self, client: UnixStream) -> io::Result<()> {
        let key = event_data(key_of_fd(client.as_raw_fd()));
        epoll::add(&self.epoll, &client, key, EventFlags::IN | EventFlags::RDHUP | EventFlags::ET)?;
        self.pending_clients.push_back(client);
        Ok(())
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Connects to the program that serves a port of the host's.
    pub(super) fn connect(&self, ports: Ports) -> io::Result<UnixStream> {
        if let Some(VsockConnector(connect)) = &self.connector {
            return connect(ports.host);
        }
        let mut path = self.path.clone().ok_or(io::ErrorKind::ConnectionRefused)?.into_os_string();
        path.push(format!("_{}", ports.host));
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket.into())
    }

    /// Reports the events of `stream` under `ports` until it is closed.
    pub(super) fn watch(&self, stream: &UnixStream, ports: Ports) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        Ok(epoll::add(&self.epoll, stream, event_data(ports), flags)?)
    }

    /// What has happened since the last call, and whether there may be more.
    pub(super) fn poll(&mut self) -> (Vec<HostEvent>, bool) {
        let mut ready = Vec::with_capacity(EVENTS_AT_ONCE);
        let _ = epoll::wait(&self.epoll, spare_capacity(&mut ready), Some(&Default::default()));
        let (mut events, may_be_more) = (Vec::new(), ready.len() >= EVENTS_AT_ONCE);
        for epoll::Event { flags, data, .. } in ready {
            let key = Ports { host: (data.u64() >> 32) as u32, guest: data.u64() as u32 };
            if key == key_of_fd(self.listener.as_raw_fd()) {
                self.accept();
            } else if key.guest == u32::MAX {
                events.extend(self.read_connect_line(key, flags.contains(EventFlags::RDHUP)));
            } else {
                let has_hung_up = flags.intersects(EventFlags::HUP | EventFlags::ERR);
                let is_readable = has_hung_up || flags.contains(EventFlags::IN);
                events.push(HostEvent::Socket { ports: key, is_readable, has_hung_up });
            }
        }
        (events, may_be_more)
    }

    fn accept(&mut self) {
        for _ in 0..EVENTS_AT_ONCE {
            let Ok(socket) = net::accept_with(&self.listener, SOCKET_FLAGS) else { return };
            // A client that cannot be watched is dropped.
            let _ = self.await_connect_line(socket.into());
            if self.pending_clients.len() > MAX_PENDING_CLIENTS {
                self.pending_clients.pop_front();
            }
        }
        // This makes a new edge, behind those of the clients that were just accepted.
        let key = event_data(key_of_fd(self.listener.as_raw_fd()));
        let _ = epoll::modify(&self.epoll, &self.listener, key, EventFlags::IN | EventFlags::ET);
    }

    /// Takes a client's first line, and nothing that follows it. A line that is wrong, or that
    /// the client `has_ended` without finishing, drops the client.
    fn read_connect_line(&mut self, key: Ports, has_ended: bool) -> Option<HostEvent> {
        let index =
            self.pending_clients.iter().position(|client| key_of_fd(client.as_raw_fd()) == key)?;
        let mut line = [0; MAX_LINE_LEN];
        let len = match net::recv(&self.pending_clients[index], &mut line, RecvFlags::PEEK) {
            Err(rustix::io::Errno::AGAIN) => return None,
            peeked => peeked.map_or(0, |(len, _)| len),
        };
        let end = line[..len].iter().position(|&byte| byte == b'\n');
        if end.is_none() && !has_ended && (1..MAX_LINE_LEN).contains(&len) {
            return None;
        }
        let mut client = self.pending_clients.remove(index)?;
        let line = &mut line[..=end?];
        client.read_exact(line).ok()?;
        let (verb, port) = str::from_utf8(line).ok()?.trim().split_once(' ')?;
        let port = port
            .trim()
            .parse()
            .ok()
            .filter(|&port| port != u32::MAX && verb.eq_ignore_ascii_case("connect"))?;
        epoll::delete(&self.epoll, &client).ok()?;
        Some(HostEvent::Client(client, port))
    }
}
