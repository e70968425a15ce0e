//! Joins a connection with the guest to a socket of the host's.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::{Shutdown, sockopt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::stream::GuestStream;

/// The guest's own keep-alive probes end here, so the host's socket sends some in their place.
const KEEP_ALIVE_AFTER: Duration = Duration::from_secs(60);

/// Copies both ways until both have ended. A half-close or a reset passes to the other side.
pub(crate) async fn relay(guest: GuestStream, host: TcpStream) {
    let _ = configure(&host, guest.buffer_len());
    let mut relay =
        Relay { guest, host, is_uploading: true, is_downloading: true, has_host_failed: false };
    if poll_fn(|context| relay.poll(context)).await.is_err() {
        let _ = sockopt::set_socket_linger(&relay.host, Some(Duration::ZERO));
        relay.guest.abort();
    }
}

struct Relay {
    guest: GuestStream,
    host: TcpStream,
    is_uploading: bool,
    is_downloading: bool,
    /// What the server sent before it stopped reading still goes to the guest.
    has_host_failed: bool,
}

impl Relay {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_uploading {
            self.is_uploading = self.upload(context)?.is_pending();
        }
        if self.is_downloading {
            self.is_downloading = self.download(context)?.is_pending();
        }
        match (self.is_downloading, self.has_host_failed, self.is_uploading) {
            (false, true, _) => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            (false, false, false) => Poll::Ready(Ok(())),
            _ => Poll::Pending,
        }
    }

    fn upload(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { guest, host, has_host_failed, .. } = self;
        let mut write = |context: &mut Context<'_>, bytes: &[u8]| {
            let written = ready!(Pin::new(&mut *host).poll_write(context, bytes));
            *has_host_failed |= written.is_err();
            Poll::Ready(Ok(written.unwrap_or(bytes.len())))
        };
        while ready!(guest.poll_receive(context, &mut write))? > 0 {}
        let _ = rustix::net::shutdown(host, Shutdown::Write);
        Poll::Ready(Ok(()))
    }

    fn download(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { guest, host, has_host_failed, .. } = self;
        let mut read = |context: &mut Context<'_>, space: &mut [u8]| {
            let mut space = ReadBuf::new(space);
            Pin::new(&mut *host).poll_read(context, &mut space).map_ok(|()| space.filled().len())
        };
        while ready!(guest.poll_send(context, &mut read))? > 0 {}
        // After a failed write, the end of the stream may stand for a reset.
        if !*has_host_failed {
            guest.shut_down();
        }
        Poll::Ready(Ok(()))
    }
}

#[allow(unsafe_code)]
fn configure(host: &TcpStream, buffer_len: usize) -> io::Result<()> {
    host.set_nodelay(true)?;
    sockopt::set_socket_keepalive(host, true)?;
    sockopt::set_tcp_keepidle(host, KEEP_ALIVE_AFTER)?;
    // Otherwise the host's kernel would hold megabytes for each server that does not read.
    let unsent = buffer_len as libc::c_int;
    let (value, len) = ((&raw const unsent).cast(), size_of_val(&unsent) as libc::socklen_t);
    let (fd, level) = (host.as_raw_fd(), libc::IPPROTO_TCP);
    // SAFETY: The kernel reads only that integer.
    match unsafe { libc::setsockopt(fd, level, libc::TCP_NOTSENT_LOWAT, value, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
