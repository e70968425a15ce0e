//! The network device. Frames move between a tap and guest memory without a copy.

pub mod frame_socket;
mod link;
pub mod metadata;
mod offloads;
mod receive_buffers;
mod tap;

use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use calve_snapshot::Section;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MTU};
use vm_memory::VolatileSlice;

pub use self::frame_socket::FrameSocket;
pub use self::link::Link;
use self::offloads::Accepted;
use self::receive_buffers::{copy_frame, deliver, find_buffers, slices_of};
pub use self::tap::{TAP_ATTACH_IOCTLS, TAP_IOCTLS, Tap};
use super::buffers::Buffers;
use super::limiter::{Limiter, SavedLimiter};
use super::{Backend, CoreHandle, DeviceCounters, Queues, Result, Wake, feature};
use crate::LogLimit;
use crate::config::{DeviceConfig, MetadataConfig, NetConfig};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

const HEADER_LEN: usize = 12;
/// With a VLAN tag.
const ETHERNET_HEADER_LEN: usize = 18;
const MAX_LEN: usize = HEADER_LEN + ETHERNET_HEADER_LEN + 65_535;
const MAX_FORMER_TAPS: usize = 8;

/// The network device.
pub struct Net {
    config: NetConfig,
    link: Link,
    metadata: Option<metadata::Service>,
    /// The MAC addresses of the taps that the guest's ancestors had, most recently used first. The
    /// guest's ARP cache may still hold one, and the new tap would drop frames sent to it.
    former_taps: Vec<[u8; 6]>,
    receive_limiter: Limiter,
    transmit_limiter: Limiter,
    may_have_frames: bool,
    accepted: Accepted,
    failures: LogLimit,
}

/// Its part of a snapshot.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedNet {
    id: String,
    tap_name: String,
    mac: Option<[u8; 6]>,
    mtu: Option<u16>,
    metadata: Option<SavedMetadata>,
    tap_macs: Vec<[u8; 6]>,
    receive_limiter: SavedLimiter,
    transmit_limiter: SavedLimiter,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct SavedMetadata {
    address: [u8; 4],
    needs_token: bool,
    is_text_only: bool,
}

impl Section for SavedNet {
    const KIND: &'static str = "net";
    const VERSION: u32 = 1;
}

impl SavedNet {
    pub(super) fn config(&self) -> NetConfig {
        NetConfig {
            id: self.id.clone(),
            tap_name: self.tap_name.clone(),
            mac: self.mac,
            mtu: self.mtu,
            metadata: self.metadata.map(|SavedMetadata { address, needs_token, is_text_only }| {
                MetadataConfig { address: address.into(), needs_token, is_text_only }
            }),
            receive_limit: self.receive_limiter.config(),
            transmit_limit: self.transmit_limiter.config(),
        }
    }
}

impl Net {
    /// A device that is new, or as it was saved.
    pub(super) fn new(
        config: NetConfig,
        link: Link,
        server: Option<Arc<dyn metadata::Server>>,
        saved: Option<&SavedNet>,
    ) -> Self {
        let current = link.tap().and_then(Tap::mac);
        let former_taps =
            saved.iter().flat_map(|saved| &saved.tap_macs).filter(|&&mac| Some(mac) != current);
        Self {
            former_taps: former_taps.take(MAX_FORMER_TAPS).copied().collect(),
            receive_limiter: Limiter::new(
                config.receive_limit,
                saved.map(|saved| &saved.receive_limiter),
            ),
            transmit_limiter: Limiter::new(
                config.transmit_limit,
                saved.map(|saved| &saved.transmit_limiter),
            ),
            metadata: config.metadata.map(|config| metadata::Service::new(config, server)),
            config: NetConfig { tap_name: link.tap().map_or("", Tap::name).into(), ..config },
            link,
            may_have_frames: false,
            accepted: Accepted::default(),
            failures: LogLimit::default(),
        }
    }

    pub(super) fn save(&self) -> SavedNet {
        SavedNet {
            id: self.config.id.clone(),
            tap_name: self.config.tap_name.clone(),
            mac: self.config.mac,
            mtu: self.config.mtu,
            metadata: self.config.metadata.map(
                |MetadataConfig { address, needs_token, is_text_only }| SavedMetadata {
                    address: address.octets(),
                    needs_token,
                    is_text_only,
                },
            ),
            tap_macs: self
                .link
                .tap()
                .and_then(Tap::mac)
                .into_iter()
                .chain(self.former_taps.iter().copied())
                .collect(),
            receive_limiter: self.receive_limiter.save(),
            transmit_limiter: self.transmit_limiter.save(),
        }
    }

    fn transmit(&mut self, queues: &mut Queues) -> Result<()> {
        while self.can_send(queues)
            && queues[TRANSMIT].peek()?.is_some()
            && self.transmit_limiter.admits(queues)
        {
            let frame = queues[TRANSMIT].take();
            if !self.metadata.as_mut().is_some_and(|service| service.intercept(&frame.readable)) {
                self.transmit_limiter.charge(frame.readable.len().saturating_sub(HEADER_LEN));
                if frame.readable.len() <= MAX_LEN {
                    self.send(&frame.readable);
                }
            }
            queues[TRANSMIT].complete(frame, 0);
        }
        Ok(())
    }

    fn can_send(&mut self, queues: &mut Queues) -> bool {
        let can_send = self.link.can_send();
        if !can_send {
            queues.serve_again_in(Duration::from_micros(200));
        }
        can_send
    }

    fn send(&mut self, frame: &Buffers) {
        let Some(mut destination) = self.new_destination(frame) else {
            return self.link.send(frame.slices(0, MAX_LEN));
        };
        let rest = frame.slices(HEADER_LEN + destination.len(), MAX_LEN);
        let destination = VolatileSlice::from(&mut destination[..]);
        self.link.send(frame.slices(0, HEADER_LEN).chain([destination]).chain(rest));
    }

    /// The tap's address, if the frame is meant for a former tap.
    fn new_destination(&mut self, frame: &Buffers) -> Option<[u8; 6]> {
        if self.former_taps.is_empty() {
            return None;
        }
        let destination = frame.read_array(HEADER_LEN).ok()?;
        let position = self.former_taps.iter().position(|&mac| mac == destination)?;
        self.former_taps[..=position].rotate_right(1);
        self.link.tap()?.mac()
    }

    fn receive(&mut self, queues: &mut Queues) -> Result<()> {
        while self.may_have_frames && self.receive_limiter.admits(queues) {
            let queue = &mut queues[RECEIVE];
            let Some(span) = find_buffers(queue, self.accepted.wanted_space)? else { break };
            // The tap cuts a frame to fit, so one spare byte shows when it did.
            let (mut overflow, mut capacity) = ([0], 0);
            let slices = slices_of(queue, span)?.take(libc::UIO_MAXIOV as usize - 1);
            let slices = slices.inspect(|slice| capacity += slice.len());
            let received = self.link.receive(slices.chain([(&mut overflow[..]).into()]));
            let first = &queue.peek()?.expect("buffers were found").writable;
            match received {
                Ok(len)
                    if (HEADER_LEN..=capacity).contains(&len)
                        && self.accepted.admit(first, len) =>
                {
                    self.receive_limiter.charge(len - HEADER_LEN);
                    deliver(queue, len)?;
                }
                Ok(1..) => queue.spend_turn(),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    self.failures.warn(format_args!(
                        "the interface {:?} cannot receive: {error}",
                        self.config.id
                    ));
                    self.may_have_frames = false;
                }
                _ => self.may_have_frames = false,
            }
        }
        Ok(())
    }

    fn receive_metadata(&mut self, queues: &mut Queues) -> Result<()> {
        let Some(service) = &mut self.metadata else { return Ok(()) };
        let (queue, now) = (&mut queues[RECEIVE], Instant::now());
        while service.has_frame(now) {
            // The driver kicks when it adds a buffer.
            let Some(span) = find_buffers(queue, self.accepted.wanted_space)? else {
                return Ok(());
            };
            match service.take_frame(span.len - HEADER_LEN) {
                Some(frame) => {
                    let len = copy_frame(&frame, slices_of(queue, span)?);
                    deliver(queue, len)?;
                }
                None => queue.spend_turn(),
            }
        }
        if let Some(due) = service.next_due() {
            queues.serve_again_in(due - now);
        }
        Ok(())
    }
}

impl Backend for Net {
    fn device_id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn queue_count(&self) -> usize {
        2
    }

    fn features(&self) -> u64 {
        offloads::features()
            | feature(VIRTIO_NET_F_MRG_RXBUF, true)
            | feature(VIRTIO_NET_F_MAC, self.config.mac.is_some())
            | feature(VIRTIO_NET_F_MTU, self.config.mtu.is_some())
    }

    fn config_space(&self) -> Vec<u8> {
        let mtu = self.config.mtu.unwrap_or_default().to_le_bytes();
        [&self.config.mac.unwrap_or_default()[..], &[0; 4], &mtu].concat()
    }

    fn config(&self) -> DeviceConfig {
        DeviceConfig::Net(self.config.clone())
    }

    fn update(&mut self, config: &DeviceConfig) {
        if let DeviceConfig::Net(config) = config {
            (self.config.receive_limit, self.config.transmit_limit) =
                (config.receive_limit, config.transmit_limit);
            self.receive_limiter.update(config.receive_limit);
            self.transmit_limiter.update(config.transmit_limit);
        }
    }

    fn activate(&mut self, features: u64, _core: CoreHandle) {
        self.accepted = Accepted::new(features, self.config.mtu);
        if let Err(error) = self.link.set_offloads(self.accepted.offloads) {
            let tap = &self.config.tap_name;
            self.failures.warn(format_args!("cannot set offloads on the tap {tap:?}: {error}"));
        }
    }

    fn reset(&mut self) {
        self.metadata.iter_mut().for_each(metadata::Service::reset);
    }

    fn host_fd(&self) -> Option<BorrowedFd<'_>> {
        self.link.fd()
    }

    fn serve(&mut self, wake: Wake, queues: &mut Queues) -> Result<()> {
        self.may_have_frames |= wake == Wake::Host;
        self.transmit(queues)?;
        self.receive_metadata(queues)?;
        self.receive(queues)
    }

    fn counters(&self) -> DeviceCounters {
        let (to_guest, from_guest) = (self.receive_limiter.flow, self.transmit_limiter.flow);
        let throttled = to_guest.throttled + from_guest.throttled;
        let host_failures = self.failures.count;
        DeviceCounters { to_guest, from_guest, throttled, host_failures, ..Default::default() }
    }
}
