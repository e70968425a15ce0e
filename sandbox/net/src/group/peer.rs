//! The socket to another member's network process, and the frames that wait for it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use calve_protocol::group::{MAX_BACKLOG_LEN, Member, Peer};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::task::spawn_local;

use crate::readiness::{Watched, watch};

/// What a waiting frame costs beside its bytes, so that small ones are bounded too.
const FRAME_OVERHEAD: usize = 64;

pub(super) struct PeerLink {
    pub(super) member: Member,
    socket: Watched,
    /// The same socket. It is watched only while it is full, or each frame that the member took
    /// would wake this process.
    sender: Rc<OwnedFd>,
    /// A task sends these for as long as there are any.
    backlog: RefCell<VecDeque<Box<[u8]>>>,
    backlog_len: Cell<usize>,
}

impl PeerLink {
    pub(super) fn new(Peer { member, link }: Peer) -> io::Result<Self> {
        let socket = OwnedFd::from(link.into_file()?);
        let (sender, socket) = (socket.try_clone()?.into(), watch(socket, Interest::READABLE)?);
        Ok(Self { member, socket, sender, backlog: RefCell::default(), backlog_len: 0.into() })
    }

    /// Replaces `frame` with the next one, cut to its capacity. Returns false once there are no more.
    pub(super) async fn receive(&self, frame: &mut Vec<u8>) -> bool {
        frame.clear();
        let receive = |socket: &Rc<OwnedFd>| {
            Ok(rustix::net::recv(socket, spare_capacity(frame), RecvFlags::DONTWAIT)?.0)
        };
        self.socket.async_io(Interest::READABLE, receive).await.is_ok_and(|len| len > 0)
    }

    /// If the member takes no frames, those beyond its backlog are lost, as on a wire. Waiting would
    /// let it hold up all of this guest's traffic.
    pub(super) fn send(self: &Rc<Self>, frame: &[u8]) {
        let is_first = self.backlog_len.get() == 0;
        let len = self.backlog_len.get() + frame.len() + FRAME_OVERHEAD;
        if is_first && self.try_send(frame) || len > MAX_BACKLOG_LEN {
            return;
        }
        self.backlog.borrow_mut().push_back(frame.into());
        self.backlog_len.set(len);
        if is_first {
            spawn_local(self.clone().drain());
        }
    }

    async fn drain(self: Rc<Self>) {
        if let Ok(sender) = watch(self.sender.clone(), Interest::WRITABLE) {
            let _ = sender.async_io(Interest::WRITABLE, |_| self.send_backlog()).await;
        }
        // If the socket cannot be watched, they are lost.
        self.backlog.take();
        self.backlog_len.set(0);
    }

    fn send_backlog(&self) -> io::Result<()> {
        let mut backlog = self.backlog.borrow_mut();
        while let Some(frame) = backlog.front() {
            if !self.try_send(frame) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            self.backlog_len.update(|len| len - frame.len() - FRAME_OVERHEAD);
            backlog.pop_front();
        }
        Ok(())
    }

    /// Returns false if the socket is full. After any other failure the frame is lost.
    fn try_send(&self, frame: &[u8]) -> bool {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        rustix::net::send(&self.sender, frame, flags) != Err(Errno::AGAIN)
    }
}
