//! Joins the fragments of a datagram that is longer than the guest's MTU.
//!
//! The link keeps their order, so a datagram with a gap or an overlap is given up.

use std::collections::VecDeque;
use std::net::IpAddr;

use smoltcp::wire::IpProtocol;

use super::link::MAX_PACKET_LEN;
use super::packet::{Fragment, Packet};

/// Only the fragments that different vCPUs send are interleaved.
const MAX_UNFINISHED: usize = 8;

type Key = (IpAddr, IpProtocol, u32);

/// The datagrams whose last fragment has yet to come, the oldest first.
#[derive(Default)]
pub(super) struct Reassembly(VecDeque<(Key, Vec<u8>)>);

impl Reassembly {
    /// Returns the whole payload, if this fragment completes it.
    pub(super) fn add(&mut self, packet: &Packet<'_>, fragment: Fragment) -> Option<Vec<u8>> {
        let key = (packet.destination, packet.protocol, fragment.id);
        let index = self.0.iter().position(|(unfinished, _)| *unfinished == key);
        let earlier = index.and_then(|index| self.0.remove(index)).filter(|_| fragment.offset > 0);
        let mut payload = earlier.map(|(_, payload)| payload).unwrap_or_default();
        if fragment.offset != payload.len() || payload.len() + packet.payload.len() > MAX_PACKET_LEN
        {
            return None;
        }
        payload.extend_from_slice(packet.payload);
        if fragment.is_last {
            return Some(payload);
        }
        if self.0.len() == MAX_UNFINISHED {
            self.0.pop_front();
        }
        self.0.push_back((key, payload));
        None
    }
}
