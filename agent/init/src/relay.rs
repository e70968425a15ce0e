//! Connects the host's published ports and streams to the guest's servers.
//!
//! The relay is a thread of the agent, because `kill -1` or a lack of memory would end a process.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::thread;

use calve_wire::relay::{Relay, Side};
use rustix::io::Errno;

use crate::connection::Connection;
use crate::failure::{Context, check, errno_of};
use crate::{child, network};

const STACK_BYTES: usize = 128 << 10;

/// Serves `RELAY` until the connection ends.
#[allow(unsafe_code)]
pub(crate) fn start(connection: Connection) {
    let (link, (report, outcome)) = (connection.socket.as_raw_fd(), mpsc::channel());
    let run = move || {
        // With an fd table of its own, no child of the agent inherits its sockets. Linux would also
        // wait for RCU each time that it enlarges a shared one.
        // SAFETY: this thread passes no fd to another, and uses only `link` of those that it had.
        let unshared = check(unsafe { libc::unshare(libc::CLONE_FILES) });
        let _ = report.send(unshared);
        if unshared.is_ok() {
            // SAFETY: `link` was open when the table was copied, and nothing else owns this copy.
            serve(Connection::new(unsafe { OwnedFd::from_raw_fd(link) }));
        }
    };
    let spawned = thread::Builder::new().stack_size(STACK_BYTES).spawn(run).map_err(errno_of);
    let started = spawned.and_then(|_| outcome.recv().unwrap_or(Err(Errno::CANCELED)));
    if let Err(failure) = started.or_cannot("start", "a thread to relay ports") {
        connection.fail(&failure);
    }
}

fn serve(connection: Connection) {
    child::close_other_fds(&[connection.socket.as_fd()]);
    connection.report(Ok(()));
    if let Ok(mut relay) = Relay::new(connection.socket, Side::Guest(Box::new(addresses))) {
        while relay.advance(None).is_ok() {}
    }
}

/// eth0 comes first, so that a server which listens everywhere does not take the host's clients
/// for local ones, which it may trust more.
fn addresses() -> Vec<IpAddr> {
    let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    network::address_of_eth0().map(IpAddr::V4).into_iter().chain(loopback).collect()
}
