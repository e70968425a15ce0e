//! Configures the network interfaces `lo` and `eth0`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_short, c_ulong};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use calve_wire::request::{Ipv6Network, Network};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use crate::failure::{Context, Failure, Result, check, tolerate};
use crate::{fd, files};

const DUPLICATE_DETECTION: &str = "/proc/sys/net/ipv6/conf/eth0/accept_dad";

pub(crate) fn bring_up_loopback() -> Result {
    let lo = Interface::named(c"lo").map_err(|_| Failure::missing_kernel_option("INET"))?;
    lo.set_up(true).or_cannot("bring up", "lo")
}

/// Resets eth0, and then gives it these settings if there are any.
pub(crate) fn configure_eth0(network: Option<&Network>) -> Result {
    const ANY: Ipv4Addr = Ipv4Addr::UNSPECIFIED;
    let eth0 = Interface::named(c"eth0").or_cannot("open", "a socket to configure eth0")?;
    // Going down drops routes, neighbours and the IPv6 addresses made from the old MAC.
    let exists = tolerate(Errno::NODEV, eth0.set_up(false)).or_cannot("take down", "eth0")?;
    if exists {
        eth0.set_address(ANY).or_cannot("remove", "the address of eth0")?;
    }
    let Some(network) = network else { return Ok(()) };
    if !exists {
        let problem = "the guest has no eth0: its kernel needs CONFIG_VIRTIO_NET";
        return Err(Failure::new(Errno::NODEV, problem));
    }
    let mask = netmask(network.prefix_len);
    eth0.set_mac(network.mac).or_cannot("set", "the MAC address of eth0")?;
    eth0.set_address(network.address).or_cannot("set", "the address of eth0")?;
    eth0.set_netmask(mask).or_cannot("set", "the netmask of eth0")?;
    // Nothing else is on that link, and the search for a duplicate address takes a second. The
    // file is missing if the kernel has no IPv6.
    let turn_off = |path| fd::write_all(files::open(path, OFlags::WRONLY)?, b"0");
    let ipv6 = network.ipv6.filter(|_| turn_off(DUPLICATE_DETECTION).is_ok());
    eth0.set_up(true).or_cannot("bring up", "eth0")?;
    // Unless something reads this, Linux takes up to a second to mark the link as running.
    let _ = files::read("/sys/class/net/eth0/carrier");
    if network.address & mask != network.gateway & mask {
        eth0.add_route(network.gateway, netmask(32), None)
            .or_cannot("add", "a route to the gateway")?;
    }
    eth0.add_route(ANY, netmask(0), Some(network.gateway)).or_cannot("add", "the default route")?;
    // That is the error if the guest's user has turned IPv6 off.
    let added = tolerate(Errno::ACCESS, ipv6.map_or(Ok(()), |ipv6| eth0.add_ipv6(ipv6)));
    added.map(drop).or_cannot("add", "the IPv6 address and route of eth0")
}

/// The address that eth0 has at present, which the guest's root may have changed.
pub(crate) fn address_of_eth0() -> Option<Ipv4Addr> {
    let eth0 = Interface::named(c"eth0").ok()?;
    let mut request = eth0.request();
    eth0.ioctl(libc::SIOCGIFADDR, &mut request).ok()?;
    // SAFETY: that call has set this field of the union.
    let [_, _, a, b, c, d, ..] = unsafe { request.ifr_ifru.ifru_addr }.sa_data.map(|it| it as u8);
    Some(Ipv4Addr::new(a, b, c, d))
}

fn netmask(prefix_len: u8) -> Ipv4Addr {
    Ipv4Addr::from_bits(!u32::MAX.checked_shr(prefix_len.into()).unwrap_or(0))
}

/// `struct in6_rtmsg`, whose fields the `libc` crate keeps private.
#[derive(Default)]
#[repr(C)]
struct Ipv6Route {
    destination: [u8; 16],
    source: [u8; 16],
    gateway: [u8; 16],
    kind: u32,
    destination_len: u16,
    source_len: u16,
    metric: u32,
    info: c_ulong,
    flags: u32,
    index: c_int,
}

struct Interface {
    socket: OwnedFd,
    name: &'static CStr,
}

impl Interface {
    /// The interface need not exist.
    fn named(name: &'static CStr) -> rustix::io::Result<Self> {
        let socket = rustix::net::socket_with(
            AddressFamily::INET,
            SocketType::DGRAM,
            fd::SOCKET_FLAGS,
            None,
        );
        Ok(Self { socket: socket?, name })
    }

    fn set_up(&self, is_up: bool) -> rustix::io::Result<()> {
        const UP: c_short = libc::IFF_UP as c_short;
        let mut request = self.request();
        self.ioctl(libc::SIOCGIFFLAGS, &mut request)?;
        // SAFETY: that call has set this field of the union.
        let flags = unsafe { request.ifr_ifru.ifru_flags };
        request.ifr_ifru.ifru_flags = if is_up { flags | UP } else { flags & !UP };
        self.ioctl(libc::SIOCSIFFLAGS, &mut request)
    }

    fn set_mac(&self, mac: [u8; 6]) -> rustix::io::Result<()> {
        self.set(libc::SIOCSIFHWADDR, socket_address(libc::ARPHRD_ETHER, &mac))
    }

    /// 0.0.0.0 removes the address.
    fn set_address(&self, address: Ipv4Addr) -> rustix::io::Result<()> {
        self.set(libc::SIOCSIFADDR, ipv4_socket_address(address))
    }

    fn set_netmask(&self, mask: Ipv4Addr) -> rustix::io::Result<()> {
        self.set(libc::SIOCSIFNETMASK, ipv4_socket_address(mask))
    }

    fn add_route(
        &self,
        destination: Ipv4Addr,
        mask: Ipv4Addr,
        gateway: Option<Ipv4Addr>,
    ) -> rustix::io::Result<()> {
        // SAFETY: zeros are a valid `rtentry`.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = ipv4_socket_address(destination);
        route.rt_genmask = ipv4_socket_address(mask);
        route.rt_gateway = ipv4_socket_address(gateway.unwrap_or(Ipv4Addr::UNSPECIFIED));
        route.rt_flags = libc::RTF_UP | if gateway.is_some() { libc::RTF_GATEWAY } else { 0 };
        route.rt_dev = self.name.as_ptr().cast_mut();
        // SAFETY: the kernel only reads the route and the name that it points to.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCADDRT as _, &route) })
            .map(drop)
    }

    fn add_ipv6(&self, network: Ipv6Network) -> rustix::io::Result<()> {
        let (family, kind) = (AddressFamily::INET6, SocketType::DGRAM);
        let socket = rustix::net::socket_with(family, kind, fd::SOCKET_FLAGS, None)?;
        let name = self.name.to_str().map_err(|_| Errno::INVAL)?;
        let index = rustix::net::netdevice::name_to_index(&socket, name)?.cast_signed();
        let address = libc::in6_ifreq {
            ifr6_addr: libc::in6_addr { s6_addr: network.address.octets() },
            ifr6_prefixlen: network.prefix_len.into(),
            ifr6_ifindex: index,
        };
        let route = Ipv6Route {
            gateway: network.gateway.octets(),
            flags: (libc::RTF_UP | libc::RTF_GATEWAY).into(),
            index,
            ..Ipv6Route::default()
        };
        // SAFETY: the kernel only reads the two structures.
        unsafe {
            check(libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFADDR as _, &address))?;
            check(libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT as _, &route)).map(drop)
        }
    }

    fn set(&self, command: c_ulong, address: libc::sockaddr) -> rustix::io::Result<()> {
        let mut request = self.request();
        request.ifr_ifru.ifru_addr = address;
        self.ioctl(command, &mut request)
    }

    fn request(&self) -> libc::ifreq {
        // SAFETY: zeros are a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name = zero_padded(self.name.to_bytes());
        request
    }

    fn ioctl(&self, command: c_ulong, request: &mut libc::ifreq) -> rustix::io::Result<()> {
        // SAFETY: the commands in this file read and write only the request.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), command as _, request) }).map(drop)
    }
}

fn ipv4_socket_address(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    // The port comes first.
    socket_address(AddressFamily::INET.as_raw(), &[0, 0, a, b, c, d])
}

fn socket_address(family: u16, data: &[u8]) -> libc::sockaddr {
    libc::sockaddr { sa_family: family, sa_data: zero_padded(data) }
}

fn zero_padded<const N: usize>(bytes: &[u8]) -> [c_char; N] {
    std::array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_of_any_length_has_a_netmask() {
        let masks = [0, 1, 30, 32].map(|length| netmask(length).to_string());
        assert_eq!(masks, ["0.0.0.0", "128.0.0.0", "255.255.255.252", "255.255.255.255"]);
    }
}
