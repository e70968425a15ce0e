//! Reads and writes the IP packets of both versions.

use std::net::{IpAddr, SocketAddr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, IpRepr, Ipv4Packet, Ipv6Packet, checksum};

use super::link::{Link, MAX_PACKET_LEN, PLAIN};

/// Neighbor discovery requires this value, and nothing else minds it.
const HOP_LIMIT: u8 = 255;

/// A packet from the guest. Its checksums are not checked, since it has only crossed memory.
#[derive(Clone, Copy)]
pub(super) struct Packet<'a> {
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
    pub(super) protocol: IpProtocol,
    pub(super) fragment: Option<Fragment>,
    pub(super) payload: &'a [u8],
    /// All of it, with its IP header.
    pub(super) bytes: &'a [u8],
}

/// Where a packet's payload belongs in a longer one.
#[derive(Clone, Copy)]
pub(super) struct Fragment {
    pub(super) id: u32,
    pub(super) offset: usize,
    pub(super) is_last: bool,
}

/// The two ends of a flow.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ends {
    pub(super) guest: SocketAddr,
    pub(super) remote: SocketAddr,
}

impl<'a> Packet<'a> {
    /// Reads one of either version.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self::parse_v4(bytes).or_else(|| Self::parse_v6(bytes))
    }

    pub(super) fn parse_v4(bytes: &'a [u8]) -> Option<Self> {
        let ip = Ipv4Packet::new_checked(bytes).ok().filter(|ip| ip.version() == 4)?;
        let fragment = Fragment {
            id: ip.ident().into(),
            offset: ip.frag_offset().into(),
            is_last: !ip.more_frags(),
        };
        Some(Self {
            source: ip.src_addr().into(),
            destination: ip.dst_addr().into(),
            protocol: ip.next_header(),
            fragment: (fragment.offset > 0 || !fragment.is_last).then_some(fragment),
            payload: ip.payload(),
            bytes,
        })
    }

    /// Of the extension headers, it follows only a fragment's.
    pub(super) fn parse_v6(bytes: &'a [u8]) -> Option<Self> {
        let ip = Ipv6Packet::new_checked(bytes).ok().filter(|ip| ip.version() == 6)?;
        let (mut protocol, mut payload, mut fragment) = (ip.next_header(), ip.payload(), None);
        if protocol == IpProtocol::Ipv6Frag {
            let (&[next, _, high, low, a, b, c, d], rest) = payload.split_first_chunk()?;
            fragment = Some(Fragment {
                id: u32::from_be_bytes([a, b, c, d]),
                offset: u16::from_be_bytes([high, low & !7]).into(),
                is_last: low & 1 == 0,
            });
            (protocol, payload) = (next.into(), rest);
        }
        let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
        Some(Self { source, destination, protocol, fragment, payload, bytes })
    }

    pub(super) fn ends(&self, source_port: u16, destination_port: u16) -> Ends {
        Ends {
            guest: (self.source, source_port).into(),
            remote: (self.destination, destination_port).into(),
        }
    }
}

/// The header of a packet between two addresses of one version.
pub(super) fn header(from: IpAddr, to: IpAddr, protocol: IpProtocol, len: usize) -> IpRepr {
    IpRepr::new(from.into(), to.into(), protocol, len, HOP_LIMIT)
}

/// Sends the guest a packet whose payload is these parts in a row, and fills in its checksum.
///
/// It may be longer than the guest's MTU. Linux takes that from a virtio device.
pub(super) fn send(link: &Link, from: IpAddr, to: IpAddr, protocol: IpProtocol, parts: &[&[u8]]) {
    let ip = header(from, to, protocol, parts.iter().map(|part| part.len()).sum());
    if ip.buffer_len() > MAX_PACKET_LEN {
        return;
    }
    link.send(ip.buffer_len(), |buffer| {
        ip.emit(&mut *buffer, &ChecksumCapabilities::default());
        let payload = &mut buffer[ip.header_len()..];
        let mut filled = 0;
        for part in parts {
            payload[filled..][..part.len()].copy_from_slice(part);
            filled += part.len();
        }
        fill_checksum(&ip, payload);
        (PLAIN, ())
    });
}

fn fill_checksum(ip: &IpRepr, payload: &mut [u8]) {
    let protocol = ip.next_header();
    let offset = match protocol {
        IpProtocol::Tcp => 16,
        IpProtocol::Udp => 6,
        _ => 2,
    };
    let pseudo_header = match protocol {
        IpProtocol::Icmp => 0,
        _ => {
            checksum::pseudo_header(&ip.src_addr(), &ip.dst_addr(), protocol, payload.len() as u32)
        }
    };
    payload[offset..][..2].fill(0);
    let sum = match !checksum::combine(&[pseudo_header, checksum::data(payload)]) {
        // In UDP, zero means that there is none.
        0 if protocol == IpProtocol::Udp => u16::MAX,
        sum => sum,
    };
    payload[offset..][..2].copy_from_slice(&sum.to_be_bytes());
}
