//! Tells the guest its gateway's MAC address, by ARP and by IPv6's neighbor discovery.

use calve_protocol::Subnet;
use calve_protocol::network::GATEWAY_V6;
use smoltcp::wire::{ArpOperation, ArpPacket, ArpRepr, EthernetAddress, IpProtocol};

use super::link::{GATEWAY_MAC, Link, PLAIN};
use super::packet::{self, Packet};

// From RFC 4861.
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const ROUTER_SOLICITED_OVERRIDE: u8 = 0xe0;
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

pub(super) fn answer_arp(link: &Link, subnet: Subnet, bytes: &[u8]) {
    let Ok(ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr,
        source_protocol_addr,
        target_protocol_addr,
        ..
    }) = ArpPacket::new_checked(bytes).and_then(|request| ArpRepr::parse(&request))
    else {
        return;
    };
    if source_protocol_addr != subnet.guest() || target_protocol_addr != subnet.gateway() {
        return;
    }
    link.set_guest_mac(source_hardware_addr.0);
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: EthernetAddress(GATEWAY_MAC),
        source_protocol_addr: target_protocol_addr,
        target_hardware_addr: source_hardware_addr,
        target_protocol_addr: source_protocol_addr,
    };
    link.send(reply.buffer_len(), |buffer| {
        reply.emit(&mut ArpPacket::new_unchecked(buffer));
        (PLAIN, ())
    });
}

/// Returns whether the packet was a solicitation for the gateway.
pub(super) fn answer_solicitation(link: &Link, packet: &Packet<'_>) -> bool {
    let target = GATEWAY_V6.octets();
    let is_for_gateway = packet.protocol == IpProtocol::Icmpv6
        && packet.source.is_ipv6()
        && packet.fragment.is_none()
        && packet.payload.first() == Some(&SOLICITATION)
        && packet.payload.get(8..24) == Some(&target);
    if is_for_gateway {
        let head = [ADVERTISEMENT, 0, 0, 0, ROUTER_SOLICITED_OVERRIDE, 0, 0, 0];
        let parts: [&[u8]; _] = [&head, &target, &TARGET_MAC_OPTION, &GATEWAY_MAC];
        packet::send(link, GATEWAY_V6.into(), packet.source, IpProtocol::Icmpv6, &parts);
    }
    is_for_gateway
}
