//! Has a running sandbox serve published ports, and opens streams to its guest's ports.

use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::time::{Duration, Instant};

use calve_agent::MAX_STREAMS;
use calve_protocol::control::Request;
use calve_protocol::ports::{self, Listener, Route};
use calve_protocol::{Fd, io_error_with_message, random_u32};
use rustix::io::Errno;
use serde::de::IgnoredAny;

use crate::connection::{Connection, deadline_after};
use crate::error::{During, from_protocol};
use crate::{Error, Result, Sandbox};

/// How long a guest may take to say which agent it has.
const AGENT_TIMEOUT: Duration = Duration::from_secs(120);

impl Sandbox {
    /// Connects to a TCP server in the guest, as [a published port](Self::publish) does. It needs
    /// neither a network nor a port on the host, and it resumes a suspended sandbox.
    ///
    /// If nothing listens there, it fails with [`Error::Guest`] of the kind `ConnectionRefused`. The
    /// stream is an ordinary one over the host's loopback, so its addresses mean nothing. It is
    /// reset if the sandbox is suspended, rolled back or removed.
    ///
    /// ```no_run
    /// use std::io::Write;
    ///
    /// let sandbox = calve_sandbox::Home::from_env()?.open("web")?;
    /// let mut stream = sandbox.connect(8000, None)?;
    /// stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    /// println!("{}", std::io::read_to_string(stream)?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn connect(&self, guest_port: u16, timeout: Option<Duration>) -> Result<TcpStream> {
        ports::check_guest_port(guest_port).map_err(from_protocol)?;
        let deadline = deadline_after(timeout);
        let (stream, relayed) = connected_pair(random_u32().map_err(from_protocol)?)
            .during(|| "make a connection on the host's loopback")?;
        let socket = Fd::new(relayed);
        self.connection.request::<IgnoredAny>(&Request::Connect { socket, guest_port })?;
        match read_outcome(&stream, deadline) {
            Ok(0) => Ok(stream),
            Ok(errno) => Err(refusal(guest_port, errno)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(Error::TimedOut),
            Err(_) => Err(self.connection.agent_error(calve_agent::Error::Disconnected)),
        }
    }
}

impl Connection {
    /// The request that has the supervisor serve these. The guest's agent is at `agent_socket`.
    pub(crate) fn request_to_publish(
        &self,
        agent_socket: &'static str,
        listeners: Vec<Listener>,
    ) -> Result<Request> {
        let can_relay = self.agent_at(agent_socket).can_relay(deadline_after(Some(AGENT_TIMEOUT)));
        let can_relay = can_relay.map_err(|error| self.agent_error(error))?;
        let route = if can_relay { Route::Agent } else { Route::Network };
        Ok(Request::Publish { listeners, route })
    }
}

/// Takes the host's ports for a new sandbox.
pub(crate) fn bind_all(published: &[(SocketAddrV4, u16)]) -> Result<Vec<Listener>> {
    ports::check_count(published.len()).map_err(from_protocol)?;
    let bind = |&(address, guest_port)| Listener::bind(address, guest_port).map_err(from_protocol);
    published.iter().map(bind).collect()
}

/// The caller's end and the worker's. Unlike a pair of Unix sockets, it can carry a reset.
fn connected_pair(random: u32) -> io::Result<(TcpStream, TcpStream)> {
    // Connections that have ended keep their ports for a minute, so one address would run out.
    let [a, b, ..] = random.to_le_bytes();
    let listener = ports::listen(SocketAddrV4::new(Ipv4Addr::new(127, a, b, 1), 0))?;
    listener.set_nonblocking(false)?;
    let stream = TcpStream::connect(listener.local_addr()?)?;
    stream.set_nodelay(true)?;
    loop {
        // Anyone on this host could have connected first.
        let (accepted, peer) = listener.accept()?;
        if peer == stream.local_addr()? {
            return Ok((stream, accepted));
        }
    }
}

/// The errno with which the stream begins.
fn read_outcome(mut stream: &TcpStream, deadline: Option<Instant>) -> io::Result<i32> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    stream.set_read_timeout(left.map(|left| left.max(Duration::from_micros(1))))?;
    let mut errno = [0; 4];
    stream.read_exact(&mut errno)?;
    stream.set_read_timeout(None).map(|()| i32::from_le_bytes(errno))
}

fn refusal(guest_port: u16, errno: i32) -> Error {
    let cause = if errno == Errno::NOSYS.raw_os_error() {
        "the guest's agent is too old for that, as it is in a snapshot from calve 0.1.0; boot a new \
         sandbox to get the current one"
            .into()
    } else if errno == Errno::MFILE.raw_os_error() {
        format!("the sandbox has {MAX_STREAMS} connections, which is the limit")
    } else {
        io::Error::from_raw_os_error(errno).to_string()
    };
    let message = format!("cannot connect to the guest's port {guest_port}: {cause}");
    Error::Guest(io_error_with_message(errno, message))
}
