//! Gives a guest what sets it apart from its clones: a clock, a seed, a name and an address.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use calve_wire::request::Identity;
use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::failure::{Context, Result, check, tolerate};
use crate::text::{hexadecimal, lines};
use crate::{fd, files, network};

const HOSTNAME: &str = "/etc/hostname";
const MACHINE_ID: &str = "/etc/machine-id";
const HOSTS: &str = "/etc/hosts";
const RESOLV_CONF: &str = "/etc/resolv.conf";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const MESSAGE: &str = "/run/calve/identity";

/// Ends the line of `/etc/hosts` that the next identity replaces.
const HOSTS_MARK: &[u8] = b" # calve";
/// `localhost` is IPv4 alone, for clients that try only one address and servers on `0.0.0.0`.
const LOOPBACK_HOSTS: [(&str, &str); 2] = [
    ("localhost", "127.0.0.1\tlocalhost\n"),
    ("ip6-localhost", "::1\tip6-localhost ip6-loopback\n"),
];
/// Debian's address for the name of a host that has no other.
const OWN_LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);

/// Returns a warning for each file that still has the parent's content. A clone has its parent's
/// identity as `earlier`.
pub(crate) fn apply(
    identity: &Identity,
    earlier: Option<&Identity>,
    urandom: &File,
    shared_files: &[PathBuf],
) -> Result<Vec<String>> {
    set_clock_and_seed(identity, urandom)?;
    let mut writer = Writer { shared_files, warnings: Vec::new() };
    set_name_and_address(identity, earlier, &mut writer)?;
    writer.write(MACHINE_ID, (hexadecimal(&identity.machine_id) + "\n").as_bytes());
    let mut random = [0; 16];
    rustix::io::read(urandom, &mut random).or_cannot("read", "/dev/urandom")?;
    writer.write(BOOT_ID, (uuid(random) + "\n").as_bytes());
    writer.write(MESSAGE, identity.message);
    Ok(writer.warnings)
}

/// For a guest that goes on as the same sandbox. Unless its name or address has changed since
/// `earlier`, no file or route is touched, because its user may have edited them.
pub(crate) fn refresh(
    identity: &Identity,
    earlier: &Identity,
    urandom: &File,
    shared_files: &[PathBuf],
) -> Result<Vec<String>> {
    set_clock_and_seed(identity, urandom)?;
    let mut writer = Writer { shared_files, warnings: Vec::new() };
    if (identity.hostname, &identity.network, identity.search_list)
        != (earlier.hostname, &earlier.network, earlier.search_list)
    {
        set_name_and_address(identity, Some(earlier), &mut writer)?;
        writer.write(MESSAGE, identity.message);
    }
    Ok(writer.warnings)
}

fn set_clock_and_seed(identity: &Identity, urandom: &File) -> Result {
    let time = Timespec { tv_sec: identity.seconds.cast_signed(), tv_nsec: identity.nanos.into() };
    clock_settime(ClockId::Realtime, time).or_cannot("set", "the clock")?;
    reseed(urandom, identity.entropy).or_cannot("reseed", "the kernel's RNG")
}

fn set_name_and_address(
    identity: &Identity,
    earlier: Option<&Identity>,
    writer: &mut Writer,
) -> Result {
    rustix::system::sethostname(identity.hostname).or_cannot("set", "the hostname")?;
    let network = identity.network.as_ref();
    // The copy of a group's member keeps its address, and its connections go on.
    if network.is_none() || earlier.is_none_or(|earlier| earlier.network != identity.network) {
        network::configure_eth0(network)?;
    }

    let _ = files::make_directory("/etc", 0o755);
    writer.write(HOSTNAME, &[identity.hostname, b"\n"].concat());
    let old_hosts = files::read(HOSTS).unwrap_or_default();
    let address = network.map_or(OWN_LOOPBACK, |network| network.address);
    writer.write(HOSTS, &updated_hosts(&old_hosts, address, identity.hostname));
    if let Some(network) = network.filter(|network| !network.nameservers.is_empty()) {
        writer.write(RESOLV_CONF, &resolv_conf(&network.nameservers, identity.search_list));
    }
    Ok(())
}

fn resolv_conf(nameservers: &[Ipv4Addr], search_list: &[u8]) -> Vec<u8> {
    let lines: String = nameservers.iter().map(|it| format!("nameserver {it}\n")).collect();
    let search: &[&[u8]] = &[b"search ", search_list, b"\n"];
    [lines.into_bytes(), if search_list.is_empty() { Vec::new() } else { search.concat() }].concat()
}

/// Writes the files of an identity, and has a warning for each that it could not.
struct Writer<'a> {
    /// These are the host's, and are left alone.
    shared_files: &'a [PathBuf],
    warnings: Vec<String>,
}

impl Writer<'_> {
    fn write(&mut self, path: &str, content: &[u8]) {
        if self.shared_files.iter().any(|shared| shared == Path::new(path)) {
            return;
        }
        let written = overwrite(path.as_ref(), content).or_else(|_| mount_over(path, content));
        // A file that is missing does not hold the parent's identity.
        if let Err(failure) = tolerate(Errno::NOENT, written).or_cannot("write or mount over", path)
        {
            self.warnings.push(failure.to_string());
        }
    }
}

/// Mounts a writable copy over each file of the identity. An agent of version 1 fails `IDENTIFY` if
/// it cannot write one, so the host runs this program as a command in such a guest.
pub(crate) fn make_files_writable() -> Result {
    for path in [HOSTNAME, MACHINE_ID, HOSTS, RESOLV_CONF, MESSAGE] {
        if let Ok(content) = files::read(path) {
            mount_over(path, &content).or_cannot("mount over", path)?;
        }
    }
    Ok(())
}

/// Credits the entropy, and has the RNG use it from its next output on.
#[allow(unsafe_code)]
fn reseed(urandom: &File, entropy: [u8; 32]) -> rustix::io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    /// `struct rand_pool_info`.
    #[repr(C)]
    struct PoolInfo {
        bits: u32,
        length: u32,
        bytes: [u8; 32],
    }
    let info = PoolInfo { bits: 256, length: 32, bytes: entropy };
    // SAFETY: the first request only reads `info`, and the second takes no argument.
    unsafe {
        check(libc::ioctl(urandom.as_raw_fd(), RNDADDENTROPY, &info))?;
        check(libc::ioctl(urandom.as_raw_fd(), RNDRESEEDCRNG, 0)).map(drop)
    }
}

fn updated_hosts(old: &[u8], address: Ipv4Addr, hostname: &[u8]) -> Vec<u8> {
    let mut hosts = Vec::new();
    // Container images leave these out, for their runtime to add.
    for (name, line) in LOOPBACK_HOSTS {
        let entries = lines(old).filter_map(|line| line.split(|&byte| byte == b'#').next());
        if entries.flat_map(|it| it.split(u8::is_ascii_whitespace)).all(|it| it != name.as_bytes())
        {
            hosts.extend_from_slice(line.as_bytes());
        }
    }
    if !old.trim_ascii().is_empty() {
        for line in lines(old.trim_ascii_end()).filter(|line| !line.ends_with(HOSTS_MARK)) {
            hosts.extend_from_slice(line);
            hosts.push(b'\n');
        }
    }
    [&hosts, address.to_string().as_bytes(), b"\t", hostname, HOSTS_MARK, b"\n"].concat()
}

/// A UUID of version 4, as the kernel writes one.
fn uuid(mut random: [u8; 16]) -> String {
    random[6] = random[6] & 0x0f | 0x40;
    random[8] = random[8] & 0x3f | 0x80;
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hexadecimal(&random[group])).join("-")
}

/// Mounts a file in RAM over one that cannot be written. The next identity writes to that file.
fn mount_over(path: &str, content: &[u8]) -> rustix::io::Result<()> {
    let source = replacement_for(path);
    tolerate(Errno::EXIST, rustix::fs::mkdir(files::AGENT_DIRECTORY, Mode::from_raw_mode(0o755)))?;
    overwrite(&source, content)?;
    rustix::mount::mount_bind(&source, path)
}

fn replacement_for(path: &str) -> PathBuf {
    Path::new(files::AGENT_DIRECTORY).join(Path::new(path).file_name().unwrap_or_default())
}

/// Mounts the guest's own boot id over the kernel's, in a new mount of `/proc`.
pub(crate) fn show_boot_id() -> rustix::io::Result<()> {
    rustix::mount::mount_bind(replacement_for(BOOT_ID), BOOT_ID)
}

/// Writes in place, because ext4 starts disk I/O for a file that was emptied or renamed over.
fn overwrite(path: &Path, content: &[u8]) -> rustix::io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let open = || files::open_at(CWD, path, flags, 0o644);
    let file = match open() {
        // Images link some of these files to where a service that is not running would put them.
        Err(Errno::LOOP) => rustix::fs::unlink(path).and_then(|()| open()),
        file => file,
    }?;
    fd::write_all(&file, content)?;
    // Even to the same length, ext4 would do all the work of a truncation.
    if rustix::fs::fstat(&file)?.st_size as usize > content.len() {
        rustix::fs::ftruncate(&file, content.len() as u64)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn hosts(old: &str, hostname: &str) -> String {
        String::from_utf8(updated_hosts(old.as_bytes(), OWN_LOOPBACK, hostname.as_bytes())).unwrap()
    }

    const LOOPBACK: &str = "127.0.0.1\tlocalhost\n::1\tip6-localhost ip6-loopback\n";

    #[test]
    fn a_hosts_file_gets_the_loopbacks_names_that_it_lacks() {
        for (old, new) in [
            (" \n", LOOPBACK),
            ("# localhost\n", &format!("{LOOPBACK}# localhost\n")),
            ("::1 localhost ip6-localhost\n", "::1 localhost ip6-localhost\n"),
        ] {
            assert_eq!(hosts(old, "a"), format!("{new}127.0.1.1\ta # calve\n"));
        }
    }

    #[test]
    fn a_clone_replaces_only_its_parents_line_of_the_hosts_file() {
        let parent = hosts("10.0.0.9 db", "parent") + "10.0.0.8 added\n";
        let expected = format!("{LOOPBACK}10.0.0.9 db\n10.0.0.8 added\n127.0.1.1\tb # calve\n");
        assert_eq!(hosts(&parent, "b"), expected);
    }

    #[test]
    fn the_resolver_gets_a_search_list_only_if_there_is_one() {
        assert_eq!(resolv_conf(&[OWN_LOOPBACK], b""), b"nameserver 127.0.1.1\n");
        assert_eq!(resolv_conf(&[OWN_LOOPBACK], b"a b"), b"nameserver 127.0.1.1\nsearch a b\n");
    }

    #[test]
    fn a_boot_id_is_a_uuid_of_version_4() {
        assert_eq!(uuid([0xff; 16]), "ffffffff-ffff-4fff-bfff-ffffffffffff");
        assert_eq!(uuid([0x01; 16]), "01010101-0101-4101-8101-010101010101");
    }

    #[test]
    fn overwriting_shortens_a_file_and_replaces_a_symlink() {
        let directory = tempfile::tempdir().unwrap();
        let (file, link) = (directory.path().join("file"), directory.path().join("link"));
        fs::write(&file, "a long name").unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        overwrite(&file, b"short").unwrap();
        overwrite(&link, b"other").unwrap();
        assert_eq!([file, link].map(|path| fs::read_to_string(path).unwrap()), ["short", "other"]);
    }
}
