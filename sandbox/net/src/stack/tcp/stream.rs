//! A connection with the guest, as a stream for async code.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use smoltcp::socket::tcp::{RecvError, Socket, State};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Tcp;
use super::connection::{Connection, Holder, SILENCE_TIMEOUT};

/// Dropped after a shutdown, it sends the rest and closes in order. Dropped before, it resets.
pub(crate) struct GuestStream {
    tcp: Rc<Tcp>,
    connection: Rc<Connection>,
    is_shut_down: bool,
}

impl GuestStream {
    pub(super) fn new(tcp: Rc<Tcp>, connection: Rc<Connection>) -> Self {
        Self { tcp, connection, is_shut_down: false }
    }

    /// Waits for the end of the handshake.
    pub(super) async fn established(self) -> io::Result<Self> {
        let poll = |context: &mut Context<'_>| {
            self.connection.with_socket(|socket| match socket.state() {
                State::SynSent | State::SynReceived => {
                    socket.register_send_waker(context.waker());
                    Poll::Pending
                }
                // Data may have come before a reset.
                State::Closed | State::Listen if !socket.can_recv() => {
                    Poll::Ready(Err(io::Error::from(ErrorKind::ConnectionRefused)))
                }
                _ => {
                    socket.set_timeout(None);
                    Poll::Ready(Ok(()))
                }
            })
        };
        poll_fn(poll).await?;
        Ok(self)
    }

    /// The size of each of its two buffers.
    pub(super) fn buffer_len(&self) -> usize {
        self.connection.with_socket(|socket| socket.send_capacity())
    }

    /// Shows `read` some of the bytes that have come, and drops as many as it returns. At the end
    /// of the stream it returns 0 without that call.
    pub(super) fn poll_receive(
        &self,
        context: &mut Context<'_>,
        read: impl FnOnce(&mut Context<'_>, &[u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let received = self.connection.with_socket(|socket| {
            socket.register_recv_waker(context.waker());
            socket.recv(|bytes| match bytes {
                [] => (0, Poll::Pending),
                _ => with_count(read(context, bytes)),
            })
        });
        match received {
            Ok(outcome) => self.schedule_if_ready(outcome),
            Err(RecvError::Finished) => Poll::Ready(Ok(0)),
            Err(RecvError::InvalidState) => Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
        }
    }

    /// Gives `write` some free space, and sends as many bytes of it as that returns.
    pub(super) fn poll_send(
        &self,
        context: &mut Context<'_>,
        write: impl FnOnce(&mut Context<'_>, &mut [u8]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let sent = self.connection.with_socket(|socket| {
            socket.register_send_waker(context.waker());
            socket.send(|space| match space {
                [] => (0, Poll::Pending),
                _ => with_count(write(context, space)),
            })
        });
        match sent {
            Ok(outcome) => self.schedule_if_ready(outcome),
            Err(_) => Poll::Ready(Err(ErrorKind::BrokenPipe.into())),
        }
    }

    /// Sends a FIN after the bytes that are waiting.
    pub(super) fn shut_down(&mut self) {
        self.is_shut_down = true;
        self.connection.with_socket(Socket::close);
        self.tcp.schedule(&self.connection);
    }

    /// Makes its drop a reset, even after a shutdown.
    pub(super) fn abort(mut self) {
        self.is_shut_down = false;
    }

    fn schedule_if_ready<T>(&self, outcome: Poll<T>) -> Poll<T> {
        if outcome.is_ready() {
            self.tcp.schedule(&self.connection);
        }
        outcome
    }
}

fn with_count(outcome: Poll<io::Result<usize>>) -> (usize, Poll<io::Result<usize>>) {
    (if let Poll::Ready(Ok(count)) = outcome { count } else { 0 }, outcome)
}

impl AsyncRead for GuestStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = |_: &mut Context<'_>, bytes: &[u8]| {
            let count = bytes.len().min(buffer.remaining());
            buffer.put_slice(&bytes[..count]);
            Poll::Ready(Ok(count))
        };
        self.poll_receive(context, read).map_ok(drop)
    }
}

impl AsyncWrite for GuestStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(context, |_, space| {
            let count = bytes.len().min(space.len());
            space[..count].copy_from_slice(&bytes[..count]);
            Poll::Ready(Ok(count))
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut_down();
        Poll::Ready(Ok(()))
    }
}

impl Drop for GuestStream {
    fn drop(&mut self) {
        let holder = if self.is_shut_down { Holder::Finished } else { Holder::Aborted };
        self.connection.holder.set(holder);
        // The probes tell a guest that reads slowly from one that has forgotten the connection.
        self.connection.with_socket(|socket| {
            socket.set_timeout(Some(SILENCE_TIMEOUT));
            socket.set_keep_alive(Some(SILENCE_TIMEOUT / 4));
        });
        self.tcp.schedule(&self.connection);
    }
}
