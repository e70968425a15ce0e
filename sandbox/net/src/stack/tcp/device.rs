//! Shows the link to smoltcp as a device that carries IP packets, with virtio's offloads.

use std::num::NonZeroUsize;

use smoltcp::phy::{
    Checksum, ChecksumCapabilities, Device, DeviceCapabilities, Medium, RxToken, TxToken,
};
use smoltcp::time::Instant;
use smoltcp::wire::{ETHERNET_HEADER_LEN, IpProtocol, TcpPacket, checksum};
use virtio_bindings::virtio_net::{
    VIRTIO_NET_HDR_F_NEEDS_CSUM, VIRTIO_NET_HDR_GSO_NONE, VIRTIO_NET_HDR_GSO_TCPV4,
    VIRTIO_NET_HDR_GSO_TCPV6,
};

use crate::stack::link::{Link, MAX_PACKET_LEN, PLAIN, VirtioHeader};
use crate::stack::packet::Packet;

/// The segment size that every TCP takes.
pub(super) const DEFAULT_SEGMENT_LEN: u16 = 536;
const ETHERNET_MTU: usize = 1500;
const CHECKSUM_OFFSET: u16 = 16;

/// It lasts for one call into smoltcp.
#[derive(Clone, Copy)]
pub(super) struct GuestDevice<'a> {
    link: &'a Link,
    segment_len: u16,
    /// The packet that smoltcp is to process.
    pub(super) received: Option<&'a [u8]>,
}

pub(super) struct Received<'a>(&'a [u8]);

impl<'a> GuestDevice<'a> {
    pub(super) fn new(link: &'a Link, segment_len: u16) -> Self {
        Self { link, segment_len, received: None }
    }
}

impl<'a> Device for GuestDevice<'a> {
    type RxToken<'b>
        = Received<'a>
    where
        Self: 'b;
    type TxToken<'b>
        = Self
    where
        Self: 'b;

    fn receive(&mut self, _: Instant) -> Option<(Received<'a>, Self)> {
        Some((Received(self.received.take()?), *self))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self> {
        (!self.link.is_full()).then_some(*self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = ETHERNET_MTU;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities.checksum.ipv4 = Checksum::Tx;
        if self.link.has_offloads() {
            // smoltcp drops an IPv6 packet that is past the MTU, even one that is to be segmented.
            capabilities.max_transmission_unit = MAX_PACKET_LEN;
            capabilities.segmentation.tcpv4 = NonZeroUsize::new(MAX_PACKET_LEN);
            capabilities.segmentation.tcpv6 = NonZeroUsize::new(MAX_PACKET_LEN);
        }
        capabilities
    }
}

impl RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for GuestDevice<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        self.link.send(len, |packet| {
            let result = write(packet);
            (self.finish(packet).unwrap_or(PLAIN), result)
        })
    }
}

impl GuestDevice<'_> {
    /// Fills in a segment's checksum, or else leaves that and its splitting to the guest's driver.
    fn finish(&self, bytes: &mut [u8]) -> Option<VirtioHeader> {
        let packet = Packet::parse(bytes).filter(|packet| packet.protocol == IpProtocol::Tcp)?;
        let (source, destination) = (packet.source.into(), packet.destination.into());
        let (is_v4, len) = (packet.source.is_ipv4(), packet.payload.len());
        let ip_header_len = bytes.len() - len;
        let mut segment = TcpPacket::new_unchecked(&mut bytes[ip_header_len..]);
        if !self.link.has_offloads() {
            segment.fill_checksum(&source, &destination);
            return None;
        }
        let partial = checksum::pseudo_header(&source, &destination, IpProtocol::Tcp, len as u32);
        segment.set_checksum(partial);

        let tcp_header_len = u16::from(segment.header_len());
        let is_long = len - usize::from(tcp_header_len) > self.segment_len.into();
        let (segmentation, segment_len) = match (is_long, is_v4) {
            (false, _) => (VIRTIO_NET_HDR_GSO_NONE, 0),
            (true, true) => (VIRTIO_NET_HDR_GSO_TCPV4, self.segment_len),
            (true, false) => (VIRTIO_NET_HDR_GSO_TCPV6, self.segment_len),
        };
        let tcp_start = (ETHERNET_HEADER_LEN + ip_header_len) as u16;
        let fields = [tcp_start + tcp_header_len, segment_len, tcp_start, CHECKSUM_OFFSET];
        let mut header = PLAIN;
        header[..2].copy_from_slice(&[VIRTIO_NET_HDR_F_NEEDS_CSUM as u8, segmentation as u8]);
        header[2..10].copy_from_slice(fields.map(u16::to_le_bytes).as_flattened());
        Some(header)
    }
}
