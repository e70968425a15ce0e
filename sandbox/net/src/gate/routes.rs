//! Asks the host's kernel where an address leads, as `ip route get` does.
//!
//! It is asked for each flow, because the host's addresses can change at any time.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();
/// The size of `struct rtmsg`, and the place of its `rtm_type`.
const MESSAGE_LEN: usize = 12;
const TYPE_OFFSET: usize = 7;

/// How the kernel says that it has no route, or no IPv6.
const NO_ROUTE: [Errno; 6] = [
    Errno::NETUNREACH,
    Errno::HOSTUNREACH,
    Errno::ACCESS,
    Errno::INVAL,
    Errno::OPNOTSUPP,
    Errno::AFNOSUPPORT,
];

#[derive(Debug, PartialEq)]
pub(super) enum Route {
    /// To the host itself, perhaps among others.
    Local,
    Remote,
    Nowhere,
}

pub(super) struct Routes(OwnedFd);

impl Routes {
    pub(super) fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?))
    }

    /// If the kernel cannot say, the address counts as the host's own, and so stays closed.
    pub(super) fn to(&self, address: IpAddr) -> Route {
        self.ask(address).unwrap_or(Route::Local)
    }

    fn ask(&self, address: IpAddr) -> Option<Route> {
        let (family, octets) = match address {
            IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
            IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
        };
        let attribute_len = 4 + octets.len();
        let request = [
            &((HEADER_LEN + MESSAGE_LEN + attribute_len) as u32).to_ne_bytes()[..],
            &libc::RTM_GETROUTE.to_ne_bytes(),
            &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
            &[0; 8],
            &[family as u8, 8 * octets.len() as u8],
            &[0; MESSAGE_LEN - 2],
            &(attribute_len as u16).to_ne_bytes(),
            &libc::RTA_DST.to_ne_bytes(),
            &octets,
        ];
        // The kernel has queued its one reply by the time that the write returns.
        rustix::io::write(&self.0, &request.concat()).ok()?;
        let mut reply = [0; 256];
        let len = rustix::io::read(&self.0, &mut reply).ok()?;
        let body = reply[..len].get(HEADER_LEN..)?;
        if u16::from_ne_bytes([reply[4], reply[5]]) == libc::RTM_NEWROUTE {
            let is_remote = *body.get(TYPE_OFFSET)? == libc::RTN_UNICAST;
            return Some(if is_remote { Route::Remote } else { Route::Local });
        }
        let code = -i32::from_ne_bytes(*body.first_chunk()?);
        NO_ROUTE.iter().any(|errno| errno.raw_os_error() == code).then_some(Route::Nowhere)
    }
}
