//! The host's sockets behind a sandbox's published ports.
//!
//! A client binds them, and they then pass from process to process for as long as the sandbox
//! lasts. So nothing else can take a port, and a connection waits while no process serves it.

use std::io;
use std::net::{SocketAddrV4, TcpListener};
use std::os::fd::OwnedFd;
use std::time::Duration;

use calve_agent::MAX_STREAMS;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use crate::error::{During, Error, Result};
use crate::fd::Fd;

/// One message has to carry all of a sandbox's listeners.
pub const MAX_PORTS: usize = 128;
/// What a worker's connections can take: the kernel's buffers, and 32 MiB for the relay's own.
pub const MAX_MEMORY_BYTES: u64 = (MAX_STREAMS * 2 * SOCKET_BUFFER_BYTES + (32 << 20)) as u64;
/// The most that the host's kernel keeps for each direction of a connection.
const SOCKET_BUFFER_BYTES: usize = 256 << 10;
const BACKLOG: i32 = 1024;
/// The guest's server cannot tell that a client has vanished, so the host probes silent ones.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

/// How connections reach the guest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// The worker relays them to the guest's agent.
    Agent,
    /// The network process connects to eth0, for an agent that cannot relay.
    Network,
}

/// A socket that listens on the host for one of the guest's ports. It does not block.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listener {
    /// Where it listens.
    pub address: SocketAddrV4,
    /// Where its connections go.
    pub guest_port: u16,
    /// How they get there. The supervisor sets this when it is asked to serve the port.
    pub route: Route,
    /// The socket.
    pub socket: Fd,
}

impl Listener {
    /// With the port 0, it takes any that is free.
    pub fn bind(address: SocketAddrV4, guest_port: u16) -> Result<Self> {
        check_guest_port(guest_port)?;
        let bind = || {
            let listener = listen(address)?;
            let address = SocketAddrV4::new(*address.ip(), listener.local_addr()?.port());
            io::Result::Ok(Self {
                address,
                guest_port,
                route: Route::Agent,
                socket: Fd::new(listener),
            })
        };
        bind().during(|| format!("publish a port at {address}"))
    }

    /// Takes a connection that waits.
    pub fn accept(&self) -> rustix::io::Result<OwnedFd> {
        net::accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
    }

    /// Stops listening and frees the port, whichever processes still have the socket.
    pub fn close(&self) {
        let _ = net::shutdown(&self.socket, Shutdown::Read);
    }

    /// Whether no process has [closed](Self::close) it.
    pub fn is_open(&self) -> bool {
        sockopt::socket_acceptconn(&self.socket) == Ok(true)
    }
}

/// A socket that does not block. The connections that it accepts are ready to be relayed.
pub fn listen(address: SocketAddrV4) -> io::Result<TcpListener> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    // Linux doubles these sizes.
    sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES / 2)?;
    sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES / 2)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Fails for a port on which nothing can listen.
pub fn check_guest_port(port: u16) -> Result<()> {
    if port == 0 {
        return Err(Error::Config("a port of the guest's is from 1 to 65535, not 0".into()));
    }
    Ok(())
}

/// Fails if a sandbox cannot have that many published ports.
pub fn check_count(count: usize) -> Result<()> {
    if count > MAX_PORTS {
        return Err(Error::Config(format!("a sandbox has at most {MAX_PORTS} published ports")));
    }
    Ok(())
}

/// What a sandbox's record says of these.
pub fn describe(listeners: &[Listener]) -> Vec<(SocketAddrV4, u16)> {
    listeners.iter().map(|listener| (listener.address, listener.guest_port)).collect()
}
