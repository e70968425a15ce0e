//! A tap interface, and the host's end of it as a packet socket.
#![allow(unsafe_code)]

use std::fs;
use std::io::{self, ErrorKind};
use std::mem::zeroed;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use calve_probe::ETHER_TYPE;
use libc::{c_int, c_short, ifreq};
use rustix::net::netdevice::name_to_index;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::{Namespace, TIMEOUT};

/// A tap that is up and waits for a VMM in its namespace to open it by name.
///
/// The host sends and receives Ethernet frames of the probe's [`ETHER_TYPE`] through it.
#[derive(Debug)]
pub struct Tap {
    socket: OwnedFd,
}

impl Tap {
    /// How many frames of up to 1514 bytes can wait in each direction before one is dropped.
    pub const BACKLOG: usize = 32_000;

    /// Makes the interface, unless it exists. A new one has no owner, and some kernels keep such a
    /// tap from a jailed VMM.
    pub fn new(namespace: &Namespace, name: &str) -> Result<Self> {
        ensure!(name.len() < libc::IFNAMSIZ, "{name:?} is too long for an interface's name");
        let tap = namespace.enter(|| {
            let (family, flags) = (AddressFamily::PACKET, SocketFlags::CLOEXEC);
            let tap =
                Self { socket: rustix::net::socket_with(family, SocketType::RAW, flags, None)? };
            if name_to_index(&tap.socket, name).is_err() {
                create(name)?;
            }
            tap.bring_up(name)?;
            tap.bind(name)?;
            tap.set_timeout(TIMEOUT)?;
            Ok(tap)
        });
        tap.with_context(|| format!("cannot make the tap {name}"))
    }

    /// Sets how long [`receive`](Self::receive) waits.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        Ok(sockopt::set_socket_timeout(&self.socket, Timeout::Recv, Some(timeout))?)
    }

    /// Sends a frame to the guest. It fails if no VMM has the tap open or the backlog is full.
    pub fn send(&self, frame: &[u8]) -> Result<()> {
        rustix::net::send(&self.socket, frame, SendFlags::empty())
            .context("cannot send a frame")?;
        Ok(())
    }

    /// Waits for a frame from the guest.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let received = rustix::net::recv(&self.socket, &mut *buffer, RecvFlags::empty());
        Ok(&buffer[..received.context("no frame came")?.0])
    }

    fn bring_up(&self, name: &str) -> Result<()> {
        // Otherwise the host's own neighbour discovery would reach the guest.
        match fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1") {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        let mut request = request_for(name);
        // The queue's length shares this member of the union.
        request.ifr_ifru.ifru_metric = Self::BACKLOG as c_int;
        interface_ioctl(&self.socket, libc::SIOCSIFTXQLEN, &mut request)?;
        request.ifr_ifru.ifru_flags = libc::IFF_UP as c_short;
        Ok(interface_ioctl(&self.socket, libc::SIOCSIFFLAGS, &mut request)?)
    }

    fn bind(&self, name: &str) -> Result<()> {
        // The kernel charges up to a page for each frame.
        sockopt::set_socket_recv_buffer_size_force(&self.socket, Self::BACKLOG * 4096)?;
        let (socket, on): (_, c_int) = (self.socket.as_raw_fd(), 1);
        // The queueing discipline starts some time after a VMM opens the tap, and until then
        // it drops frames silently.
        // SAFETY: the option's value is an int, of the size given.
        check_status(unsafe {
            let (value, size) = ((&raw const on).cast(), size_of_val(&on) as u32);
            libc::setsockopt(socket, libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS, value, size)
        })?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: ETHER_TYPE.to_be(),
            sll_ifindex: name_to_index(&self.socket, name)? as c_int,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the address is of the socket's family, and of the size given.
        check_status(unsafe {
            libc::bind(socket, (&raw const address).cast(), size_of_val(&address) as u32)
        })?;
        Ok(())
    }
}

/// In a process of its own. A child that another thread was starting would inherit the tap's fd
/// until its `exec`, and keep the VMM from attaching.
fn create(name: &str) -> Result<()> {
    let mut command = Command::new("ip");
    let output = command.args(["tuntap", "add", name, "mode", "tap"]).output();
    let output = output.context("cannot run ip, which is in iproute2")?;
    ensure!(output.status.success(), "{command:?} gave {output:?}");
    Ok(())
}

fn request_for(name: &str) -> ifreq {
    // SAFETY: an `ifreq` is plain data, for which zero is valid.
    let mut request: ifreq = unsafe { zeroed() };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    request
}

fn interface_ioctl(file: impl AsFd, number: libc::c_ulong, request: &mut ifreq) -> io::Result<()> {
    // SAFETY: each ioctl that this module passes takes an `ifreq` and follows no pointer in it.
    check_status(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), number as _, &raw mut *request) })
}

fn check_status(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
