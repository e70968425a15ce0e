//! Sorts addresses into the classes that a policy treats differently.
//!
//! The blocks are those of IANA's special-purpose registries that are not globally reachable, and
//! the addresses at which clouds serve an instance its metadata and credentials.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// What kind of place an address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// On the internet.
    Public,
    /// In the RFC 1918, shared or unique local ranges.
    Private,
    /// Set aside, such as for documentation. Some networks use these as private addresses.
    Reserved,
    /// On the host's loopback interface.
    Loopback,
    /// On one of the host's links.
    LinkLocal,
    /// A cloud's service for its instances.
    Metadata,
    /// One of the host's own. Only the host's routes can tell, so [`classify`] never returns it.
    Host,
    /// Multicast, broadcast, unspecified, unassigned or a tunnel to IPv4. No rule opens it.
    Unusable,
}

impl Class {
    /// Whether only a rule for a single address opens it.
    pub fn is_sensitive(self) -> bool {
        matches!(self, Self::Loopback | Self::LinkLocal | Self::Metadata | Self::Host)
    }

    /// Completes the words "it is ...".
    pub fn description(self) -> &'static str {
        match self {
            Self::Public => "a public address",
            Self::Private => "a private address",
            Self::Reserved => "a reserved address",
            Self::Loopback => "the host's loopback",
            Self::LinkLocal => "a link-local address",
            Self::Metadata => "a cloud's metadata address",
            Self::Host => "one of the host's own addresses",
            Self::Unusable => "a multicast, unassigned or tunnel address",
        }
    }
}

const fn v4([a, b, c, d]: [u8; 4], prefix_len: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix_len))
}

const fn v6([a, b, c, d, e, f, g, h]: [u16; 8], prefix_len: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(a, b, c, d, e, f, g, h), prefix_len))
}

/// What the rule `public` stands for. A rule opens no closed block that is smaller than itself.
pub(super) const EVERYWHERE: [IpNet; 2] = [v4([0; 4], 0), v6([0; 8], 0)];

/// What the rule `private` stands for.
pub(super) const PRIVATE: [IpNet; 5] = [
    v4([10, 0, 0, 0], 8),
    v4([172, 16, 0, 0], 12),
    v4([192, 168, 0, 0], 16),
    v4([100, 64, 0, 0], 10),
    v6([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7),
];

const NAT64: IpNet = v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96);
const GLOBAL_UNICAST: IpNet = v6([0x2000, 0, 0, 0, 0, 0, 0, 0], 3);

/// Each block comes before any that contains it.
const BLOCKS: [(IpNet, Class); 32] = [
    (v4([169, 254, 169, 254], 32), Class::Metadata), // Most clouds
    (v4([168, 63, 129, 16], 32), Class::Metadata),   // Azure
    (v4([100, 100, 100, 200], 32), Class::Metadata), // Alibaba
    (v4([100, 96, 0, 96], 32), Class::Metadata),     // Volcengine
    (v4([100, 80, 80, 80], 32), Class::Metadata),    // UCloud
    (v4([192, 0, 0, 192], 32), Class::Metadata),     // Oracle
    (v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 32), Class::Metadata), // AWS
    (v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128), Class::Metadata), // Google
    (v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128), Class::Metadata), // Oracle
    (v6([0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1], 128), Class::Metadata), // Akamai
    (v6([0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42], 128), Class::Metadata), // Scaleway
    (v6([0xfd00, 0x100, 0, 0, 0, 0, 0x100, 0x200], 128), Class::Metadata), // Alibaba
    (v4([127, 0, 0, 0], 8), Class::Loopback),
    (v6([0, 0, 0, 0, 0, 0, 0, 1], 128), Class::Loopback),
    (v4([169, 254, 0, 0], 16), Class::LinkLocal),
    (v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10), Class::LinkLocal),
    (v4([0, 0, 0, 0], 8), Class::Unusable), // Linux takes 0.0.0.0 for its loopback
    (v4([224, 0, 0, 0], 4), Class::Unusable),
    (v4([255, 255, 255, 255], 32), Class::Unusable),
    (v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 32), Class::Unusable), // Teredo
    (v6([0x2002, 0, 0, 0, 0, 0, 0, 0], 16), Class::Unusable), // 6to4
    (v4([192, 0, 0, 0], 24), Class::Reserved),
    (v4([192, 0, 2, 0], 24), Class::Reserved),
    (v4([192, 88, 99, 0], 24), Class::Reserved),
    (v4([198, 18, 0, 0], 15), Class::Reserved),
    (v4([198, 51, 100, 0], 24), Class::Reserved),
    (v4([203, 0, 113, 0], 24), Class::Reserved),
    (v4([240, 0, 0, 0], 4), Class::Reserved),
    (v6([0x2001, 0, 0, 0, 0, 0, 0, 0], 23), Class::Reserved),
    (v6([0x2001, 0xdb8, 0, 0, 0, 0, 0, 0], 32), Class::Reserved),
    (v6([0x3fff, 0, 0, 0, 0, 0, 0, 0], 20), Class::Reserved),
    (v6([0xfec0, 0, 0, 0, 0, 0, 0, 0], 10), Class::Reserved),
];

/// The IPv4 address that a mapped or a NAT64 address leads to, or else the address itself.
pub fn unwrapped(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if NAT64.contains(&address) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// An address's class, and the prefix length of the block that gives it that class.
pub fn classify(address: IpAddr) -> (Class, u8) {
    let inner = unwrapped(address);
    let mut blocks = BLOCKS.into_iter().chain(PRIVATE.map(|block| (block, Class::Private)));
    match blocks.find(|(block, _)| block.contains(&inner)) {
        // The translator would reach its own loopback or network, which no rule means.
        Some(_) if NAT64.contains(&address) => (Class::Unusable, 0),
        Some((block, class)) => (class, block.prefix_len()),
        None if inner.is_ipv4() || GLOBAL_UNICAST.contains(&inner) => (Class::Public, 0),
        None => (Class::Unusable, 0),
    }
}

/// The class of the smallest block that holds all of `range`. It is public if none does.
pub(super) fn classify_range(range: IpNet) -> Class {
    let mut blocks = BLOCKS.into_iter().chain(PRIVATE.map(|block| (block, Class::Private)));
    let has_public = |range: IpNet| {
        range.addr().is_ipv4() || GLOBAL_UNICAST.contains(&range) || range.contains(&GLOBAL_UNICAST)
    };
    match blocks.find(|(block, _)| block.contains(&range)) {
        Some((_, class)) => class,
        None if has_public(range) => Class::Public,
        None => Class::Unusable,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_its_class_however_it_is_spelled() {
        for (class, addresses) in [
            (Class::Public, "1.1.1.1 9.255.255.255 11.0.0.0 100.128.0.0 172.32.0.0 198.20.0.0"),
            (Class::Public, "2606:4700::1 2001:200::1 ::ffff:1.1.1.1 64:ff9b::1.1.1.1"),
            (Class::Private, "10.0.0.0 172.31.255.255 192.168.1.1 100.64.0.1 fd12::1"),
            (Class::Private, "::ffff:10.0.0.1 100.100.100.201"),
            (Class::Reserved, "192.0.2.1 198.19.255.254 240.0.0.1 2001:db8::1 3fff::1 fec0::1"),
            (Class::Loopback, "127.0.0.1 127.255.0.3 ::1 ::ffff:127.0.0.1"),
            (Class::LinkLocal, "169.254.0.1 169.254.170.2 fe80::1 fe80::a9fe:a9fe"),
            (Class::Metadata, "169.254.169.254 ::ffff:a9fe:a9fe 168.63.129.16 100.100.100.200"),
            (Class::Metadata, "fd00:ec2::254 fd00:ec2::23 fd20:ce::254 192.0.0.192"),
            (Class::Unusable, "0.0.0.0 0.1.2.3 224.0.0.1 255.255.255.255 :: ff02::1 100::1"),
            (Class::Unusable, "::127.0.0.1 ::ffff:0:127.0.0.1 ::ffff:0.0.0.0 5f00::1"),
            (Class::Unusable, "64:ff9b::10.0.0.1 64:ff9b::168.63.129.16 64:ff9b:1::1.1.1.1"),
            (Class::Unusable, "2002:7f00:1:: 2002:101:101:: 2001:0:101:101::80ff:fffe"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(classify(address.parse().unwrap()).0, class, "{address}");
            }
        }
    }

    #[test]
    fn no_block_hides_a_later_one() {
        let all: Vec<_> = BLOCKS.map(|(block, _)| block).into_iter().chain(PRIVATE).collect();
        for (index, block) in all.iter().enumerate() {
            assert!(!all[..index].iter().any(|earlier| earlier.contains(block)), "{block}");
        }
    }
}
