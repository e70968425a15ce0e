//! Gives root's taps in a jail's network namespace to the user that stands in for root.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// Makes `ids` the owner and the group of each free tap that root has or that nobody owns.
pub(crate) fn give_to(ids: (u32, u32)) -> io::Result<()> {
    let interfaces = fs::read_to_string("/proc/thread-self/net/dev")?;
    // Without this capability, the kernel attaches to no other user's tap and makes no new one.
    let held = thread::capabilities(None)?;
    let effective = held.effective - CapabilitySet::NET_ADMIN;
    thread::set_capabilities(None, CapabilitySets { effective, ..held })?;
    let names = interfaces.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    let given = names.filter_map(attach).try_for_each(|tap| set_owner(&tap, ids));
    thread::set_capabilities(None, held)?;
    given
}

/// `None` for any other kind of interface.
fn attach(name: &str) -> Option<File> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun").ok()?;
    // SAFETY: Zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    // SAFETY: The kernel reads and writes only the request.
    (unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &mut request) } == 0).then_some(tun)
}

fn set_owner(tap: &File, (uid, gid): (u32, u32)) -> io::Result<()> {
    for (request, id) in [(libc::TUNSETOWNER, uid), (libc::TUNSETGROUP, gid)] {
        // SAFETY: Both requests take a number, and no pointer.
        if unsafe { libc::ioctl(tap.as_raw_fd(), request, libc::c_ulong::from(id)) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}
