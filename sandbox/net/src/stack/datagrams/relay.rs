//! Carries a flow of datagrams on a socket of the host's.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto,
};
use tokio::io::Interest;

use super::{DatagramFlow, Icmp};
use crate::readiness::watch;

const WATCHED: Interest = Interest::READABLE.add(Interest::ERROR);

/// Sends the flow to `to`, and the answers back, until it is idle.
pub(crate) async fn relay_udp(flow: DatagramFlow, to: SocketAddr) {
    if exchange(&flow, to, None, &[]).await.is_err() {
        flow.refuse();
    }
}

/// The same for pings. The host allows them to the groups in `net.ipv4.ping_group_range`.
pub(crate) async fn relay_ping(flow: DatagramFlow, to: IpAddr) {
    let protocol = if to.is_ipv4() { ipproto::ICMP } else { ipproto::ICMPV6 };
    // The kernel fills in the checksum and an id of its own.
    let head: [u8; Icmp::ECHO_PAYLOAD_OFFSET] = [Icmp::of(to).echo_request, 0, 0, 0, 0, 0];
    if exchange(&flow, (to, 0).into(), Some(protocol), &head).await.is_err() {
        flow.refuse();
    }
}

/// On the host's socket, `head` goes before each payload, and as many bytes come before an answer.
async fn exchange(
    flow: &DatagramFlow,
    to: SocketAddr,
    protocol: Option<Protocol>,
    head: &[u8],
) -> io::Result<()> {
    let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, flags, protocol)?;
    // A connected socket takes answers from nowhere else.
    rustix::net::connect(&socket, &to)?;
    let socket = watch(socket, WATCHED)?;
    let outward = async {
        while let Some(payload) = flow.receive().await {
            match rustix::net::send(&socket, &[head, &payload].concat(), SendFlags::empty()) {
                Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::MSGSIZE) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    };
    let inward = async {
        loop {
            socket.async_io(WATCHED, |socket| pass_answer(flow, socket, head.len())).await?;
        }
    };
    tokio::select! {
        ended = outward => ended,
        failed = inward => failed,
    }
}

fn pass_answer(flow: &DatagramFlow, socket: &OwnedFd, head_len: usize) -> io::Result<()> {
    let mut buffer = flow.datagrams.scratch.borrow_mut();
    match rustix::net::recv(socket, &mut buffer[..], RecvFlags::empty()) {
        Ok((len, _)) => buffer.get(head_len..len).into_iter().for_each(|it| flow.send(it)),
        // The host has learned the path's MTU, and fragments from here on.
        Err(Errno::MSGSIZE) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
