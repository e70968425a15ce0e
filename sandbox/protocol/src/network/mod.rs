//! What a supervisor asks of its network process, and the addresses and limits of the user network.

pub mod policy;

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use self::policy::Policy;
use crate::fd::Fd;
use crate::group::Peer;

/// The gateway's IPv6 address. It is the same for every guest, and no packet leaves with it.
pub const GATEWAY_V6: Ipv6Addr = Ipv6Addr::new(0xfdca, 0x17e5, 0xa9d0, 0, 0, 0, 0, 1);
/// Every guest's IPv6 address.
pub const GUEST_V6: Ipv6Addr = Ipv6Addr::new(0xfdca, 0x17e5, 0xa9d0, 0, 0, 0, 0, 2);
/// The length of the prefix that those two share.
pub const PREFIX_LEN_V6: u8 = 126;

/// How many TCP connections a guest may have through its gateway. A further one is reset.
pub const MAX_CONNECTIONS: usize = 2048;
/// How many of them at a time have two large buffers. The others have two small ones.
pub const MAX_LARGE_CONNECTIONS: usize = 64;
/// The size of a large buffer. It is a full TCP window with a scale, because smoltcp scales the
/// handshake's window too, and with any other size would accept data that does not fit.
pub const LARGE_BUFFER_LEN: usize = (u16::MAX as usize) << 2;
/// The size of a small buffer.
pub const SMALL_BUFFER_LEN: usize = 16 << 10;
/// How many flows of UDP and pings a guest may have. A further one replaces the stalest.
pub const MAX_DATAGRAM_FLOWS: usize = 512;
/// What a network process needs at all those limits: 94 MiB of TCP buffers, and the rest.
pub const MAX_MEMORY_BYTES: u64 = 128 << 20;

/// A request to a network process. Its answer is a [`Reply`](crate::control::Reply) of nothing.
#[derive(Debug, Serialize, Deserialize)]
pub enum NetRequest {
    /// Passes frames to and from another member of the group.
    Link(Peer),
    /// Replaces the rules, and ends the flows that the new ones deny.
    SetPolicy(Policy),
    /// Passes the connections that come to a TCP listener on to a port of the guest's.
    Listen {
        /// The listener.
        listener: Fd,
        /// The port.
        guest_port: u16,
    },
}
