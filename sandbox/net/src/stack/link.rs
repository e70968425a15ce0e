//! The socket to the guest's network device, on which each message is one frame.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use calve_devices::virtio::frame_socket::{HEADER_LEN, MAX_LEN, OFFLOADS_OFF, OFFLOADS_ON};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use smoltcp::wire::{ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol};
use tokio::io::Interest;
use tokio::sync::Notify;

use crate::readiness::{Watched, watch};

/// The same for every guest, so that a clone's neighbor cache is right.
pub(super) const GATEWAY_MAC: [u8; 6] = [0x06, 0, 0, 0, 0, 1];
/// The longest IP packet.
pub(super) const MAX_PACKET_LEN: usize = 65_535;
/// How many bytes may wait for a guest that takes no frames. Further ones are lost, as on a wire.
const MAX_BACKLOG_LEN: usize = 1 << 20;
const PACKET_OFFSET: usize = HEADER_LEN + ETHERNET_HEADER_LEN;

/// The header that tells a driver what has been left for it to do.
pub(super) type VirtioHeader = [u8; HEADER_LEN];
pub(super) const PLAIN: VirtioHeader = [0; HEADER_LEN];

pub(super) struct Link {
    socket: Watched,
    /// The same socket. It is watched only while it is full, or each frame that the device took
    /// would wake this process.
    sender: Rc<OwnedFd>,
    guest_mac: Cell<[u8; 6]>,
    has_offloads: Cell<bool>,
    /// Where a frame is put together.
    scratch: RefCell<Vec<u8>>,
    backlog: RefCell<VecDeque<Vec<u8>>>,
    backlog_len: Cell<usize>,
    /// Wakes the task that calls [`Self::drain`].
    pub(super) has_work: Notify,
    has_drained: Notify,
}

impl Link {
    pub(super) fn new(socket: OwnedFd, guest_mac: [u8; 6]) -> io::Result<Self> {
        Ok(Self {
            sender: socket.try_clone()?.into(),
            socket: watch(socket, Interest::READABLE)?,
            guest_mac: guest_mac.into(),
            has_offloads: false.into(),
            scratch: vec![0; MAX_LEN].into(),
            backlog: RefCell::default(),
            backlog_len: 0.into(),
            has_work: Notify::new(),
            has_drained: Notify::new(),
        })
    }

    pub(super) fn set_guest_mac(&self, mac: [u8; 6]) {
        self.guest_mac.set(mac);
    }

    /// Whether the guest's driver takes long TCP segments with no checksum.
    pub(super) fn has_offloads(&self) -> bool {
        self.has_offloads.get()
    }

    /// Whether a frame would have to wait.
    pub(super) fn is_full(&self) -> bool {
        self.backlog_len.get() > 0
    }

    /// The next frame, or `None` once the device has gone.
    pub(super) async fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        loop {
            let receive = |socket: &Rc<OwnedFd>| {
                Ok(rustix::net::recv(socket, &mut *buffer, RecvFlags::DONTWAIT)?.0)
            };
            let len = self.socket.async_io(Interest::READABLE, receive).await.ok()?;
            match buffer[..len] {
                [] => return None,
                [OFFLOADS_ON] => self.has_offloads.set(true),
                [OFFLOADS_OFF] => self.has_offloads.set(false),
                _ => return Some(&buffer[..len]),
            }
        }
    }

    /// Sends an IP or ARP packet, all of whose `len` bytes `fill` writes. That length is at most
    /// [`MAX_PACKET_LEN`].
    pub(super) fn send<T>(
        &self,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> (VirtioHeader, T),
    ) -> T {
        let frame = &mut self.scratch.borrow_mut()[..PACKET_OFFSET + len];
        let (header, result) = fill(&mut frame[PACKET_OFFSET..]);
        let protocol = match frame.get(PACKET_OFFSET).map(|first| first >> 4) {
            Some(4) => EthernetProtocol::Ipv4,
            Some(6) => EthernetProtocol::Ipv6,
            _ => EthernetProtocol::Arp,
        };
        frame[..HEADER_LEN].copy_from_slice(&header);
        let mut ethernet = EthernetFrame::new_unchecked(&mut frame[HEADER_LEN..]);
        ethernet.set_dst_addr(EthernetAddress(self.guest_mac.get()));
        ethernet.set_src_addr(EthernetAddress(GATEWAY_MAC));
        ethernet.set_ethertype(protocol);
        self.send_or_queue(frame);
        result
    }

    /// Sends on another guest's IPv4 frame, as a router would.
    pub(super) async fn forward(&self, frame: &[u8]) {
        while self.is_full() {
            self.has_drained.notified().await;
        }
        if let (Some(&header), Some(packet)) = (frame.first_chunk(), frame.get(PACKET_OFFSET..))
            && packet.len() <= MAX_PACKET_LEN
            && packet.first().is_some_and(|first| first >> 4 == 4)
        {
            self.send(packet.len(), |buffer| {
                buffer.copy_from_slice(packet);
                (header, ())
            });
        }
    }

    /// Sends the frames that are waiting, as the device makes space for them.
    pub(super) async fn drain(&self) {
        if !self.is_full() {
            return;
        }
        if let Ok(sender) = watch(self.sender.clone(), Interest::WRITABLE) {
            let _ = sender.async_io(Interest::WRITABLE, |_| self.send_backlog()).await;
        }
        // If the socket cannot be watched, they are lost.
        self.backlog.take();
        self.backlog_len.set(0);
        self.has_drained.notify_waiters();
    }

    fn send_backlog(&self) -> io::Result<()> {
        let mut backlog = self.backlog.borrow_mut();
        while let Some(frame) = backlog.front() {
            if !self.try_send(frame) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            self.backlog_len.update(|len| len - frame.len());
            backlog.pop_front();
        }
        Ok(())
    }

    fn send_or_queue(&self, frame: &[u8]) {
        let is_sent = !self.is_full() && self.try_send(frame);
        if !is_sent && self.backlog_len.get() + frame.len() <= MAX_BACKLOG_LEN {
            self.backlog.borrow_mut().push_back(frame.into());
            self.backlog_len.update(|len| len + frame.len());
            self.has_work.notify_one();
        }
    }

    /// Returns false if the socket is full. After any other failure the frame is lost.
    fn try_send(&self, frame: &[u8]) -> bool {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        rustix::net::send(&self.sender, frame, flags) != Err(Errno::AGAIN)
    }
}
