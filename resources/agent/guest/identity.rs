//! What makes a guest differ from its clones.

use alloc::vec::Vec;

use crate::boot::make_folder;
use crate::failure::{Context, Result};
use crate::network;
use crate::requests::Identity;
use crate::sys::files::{self, CREATE, NO_FOLLOW, NONBLOCKING, WRITE};
use crate::sys::{Errno, Fd, system};
use crate::text::{dotted, hexadecimal, split};

/// Ends the line of `/etc/hosts` that the next identity replaces.
const HOSTS_MARK: &[u8] = b" # calve";
/// Debian's address for the name of a host that has no other.
const OWN_LOOPBACK: [u8; 4] = [127, 0, 1, 1];

impl Identity<'_> {
    pub fn assume(&self, random_device: &Fd) -> Result {
        system::set_wall_clock(self.seconds, self.nanos).or_cannot("set", "the clock")?;
        system::reseed(random_device, self.entropy).or_cannot("reseed", "the random generator")?;
        system::set_hostname(self.hostname).or_cannot("set", "the hostname")?;
        network::configure(self.network.as_ref())?;

        make_folder("/etc", 0o755)?;
        overwrite("/etc/hostname", &[self.hostname, b"\n"].concat())?;
        overwrite("/etc/machine-id", &[&hexadecimal(&self.machine_id)[..], b"\n"].concat())?;
        overwrite("/etc/hosts", &self.hosts())?;
        if let Some(network) = self.network.as_ref().filter(|it| !it.nameservers.is_empty()) {
            let line = |&address| [b"nameserver ", &dotted(address)[..], b"\n"].concat();
            let lines: Vec<u8> = network.nameservers.iter().flat_map(line).collect();
            overwrite("/etc/resolv.conf", &lines)?;
        }
        overwrite("/run/calve/identity", self.message)
    }

    fn hosts(&self) -> Vec<u8> {
        let old = files::read("/etc/hosts").unwrap_or_default();
        let mut hosts = Vec::new();
        // Container images leave this file empty, for their runtime to fill.
        if old.trim_ascii().is_empty() {
            hosts.extend_from_slice(b"127.0.0.1\tlocalhost\n");
        } else {
            for line in split(old.trim_ascii_end(), b'\n').filter(|it| !it.ends_with(HOSTS_MARK)) {
                hosts.extend_from_slice(line);
                hosts.push(b'\n');
            }
        }
        let address = dotted(self.network.as_ref().map_or(OWN_LOOPBACK, |it| it.address));
        [&hosts[..], &address, b"\t", self.hostname, HOSTS_MARK, b"\n"].concat()
    }
}

/// Writes in place, because ext4 starts disk I/O for a file that was emptied or renamed over.
fn overwrite(path: &str, content: &[u8]) -> Result {
    let open =
        || files::open_with_mode(path.as_bytes(), WRITE | CREATE | NO_FOLLOW | NONBLOCKING, 0o644);
    let file = match open() {
        // Images link some of these files to where a service that is not running would put them.
        Err(Errno::LOOP) => files::remove(path).and_then(|()| open()),
        file => file,
    };
    file.and_then(|file| file.write_all(content).and_then(|()| file.truncate(content.len())))
        .or_cannot("write", path)
}
