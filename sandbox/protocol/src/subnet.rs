//! The /30 that connects a guest to its gateway.

use std::net::Ipv4Addr;

/// One of the /30 networks in 10.0.0.0/8. Its first host is the gateway, and its second the guest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Subnet {
    guest: Ipv4Addr,
}

impl Subnet {
    /// How many there are.
    pub const COUNT: u32 = 1 << 22;
    /// The length of each one's prefix.
    pub const PREFIX_LEN: u8 = 30;

    /// The one at `index`, which is below [`Self::COUNT`].
    pub fn nth(index: u32) -> Self {
        Self::of_guest(Ipv4Addr::from_bits(10 << 24 | index << 2 | 2))
    }

    /// The reverse of [`Self::nth`].
    pub fn index(self) -> u32 {
        (self.guest.to_bits() >> 2) % Self::COUNT
    }

    /// The one in which the guest has this address.
    pub fn of_guest(guest: Ipv4Addr) -> Self {
        Self { guest }
    }

    /// The guest's address.
    pub fn guest(self) -> Ipv4Addr {
        self.guest
    }

    /// The address of the host's end.
    pub fn gateway(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.guest.to_bits() - 1)
    }

    /// The mask of [`Self::PREFIX_LEN`] bits.
    pub fn netmask(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(u32::MAX << (32 - Self::PREFIX_LEN))
    }

    /// The guest's MAC address, which is locally administered and ends in its IP address.
    pub fn guest_mac(self) -> [u8; 6] {
        let [a, b, c, d] = self.guest.octets();
        [0x06, 0, a, b, c, d]
    }
}
