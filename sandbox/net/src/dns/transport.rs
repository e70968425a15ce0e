//! Sends one DNS message to a server, and frames messages on TCP.

use std::io;
use std::net::SocketAddr;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;

use crate::readiness::watch;

const MAX_DATAGRAM_LEN: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

impl Transport {
    /// Returns the first reply that has the query's id. The caller sets the timeout.
    pub(super) async fn exchange(self, server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
        if self == Self::Tcp {
            let mut stream = TcpStream::connect(server).await?;
            write_message(&mut stream, query).await?;
            return read_message(&mut stream, usize::MAX).await;
        }
        // A new socket has a new random port, which makes a forged reply hard to aim.
        let family = if server.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(family, SocketType::DGRAM, flags, None)?;
        rustix::net::connect(&socket, &server)?;
        rustix::net::send(&socket, query, SendFlags::empty())?;
        let interest = Interest::READABLE | Interest::ERROR;
        let socket = watch(socket, interest)?;
        let receive = |socket: &_| {
            let mut reply = [0; MAX_DATAGRAM_LEN];
            let (len, _) = rustix::net::recv(socket, &mut reply, RecvFlags::empty())?;
            Ok(reply[..len].to_vec())
        };
        loop {
            let reply = socket.async_io(interest, receive).await?;
            if reply.get(..2) == query.get(..2) {
                return Ok(reply);
            }
        }
    }
}

pub(super) async fn read_message(
    stream: &mut (impl AsyncRead + Unpin),
    max_len: usize,
) -> io::Result<Vec<u8>> {
    let len = stream.read_u16().await?.into();
    if len > max_len {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; len];
    stream.read_exact(&mut message).await.map(|_| message)
}

pub(super) async fn write_message(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &[u8],
) -> io::Result<()> {
    let len = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&len.to_be_bytes(), message].concat()).await
}
