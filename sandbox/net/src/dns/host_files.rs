//! The host's `/etc/hosts` and `/etc/resolv.conf`.
//!
//! They are opened before the process is confined, and read only when a name is looked up.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use calve_protocol::network::policy::HostName;
use resolv_conf::{Config, ScopedIp};

use crate::gate::DNS_PORT;

/// After this long they are read again, in case they have been edited in place.
const MAX_AGE: Duration = Duration::from_secs(10);
const MAX_FILE_LEN: usize = 4 << 20;
/// As in the C library.
const MAX_SERVERS: usize = 3;

pub(super) struct HostConfig {
    pub(super) hosts: HashMap<HostName, Vec<IpAddr>>,
    pub(super) servers: Vec<SocketAddr>,
}

pub(super) struct HostFiles {
    hosts: Option<File>,
    resolv_conf: Option<File>,
    /// The index of each interface that a link-local server is written with.
    scopes: HashMap<String, u32>,
    last_read: RefCell<Option<(Instant, Rc<HostConfig>)>>,
}

impl HostFiles {
    /// A file that is missing counts as empty.
    pub(super) fn open() -> Self {
        let [hosts, resolv_conf] = ["/etc/hosts", "/etc/resolv.conf"].map(|it| File::open(it).ok());
        let mut scopes = HashMap::new();
        for server in Config::parse_with_errors(&read(resolv_conf.as_ref())).0.nameservers {
            if let ScopedIp::V6(_, Some(scope)) = server
                && let Some(index) = scope.parse().ok().or_else(|| interface_index(&scope))
            {
                scopes.insert(scope, index);
            }
        }
        Self { hosts, resolv_conf, scopes, last_read: RefCell::default() }
    }

    pub(super) fn config(&self) -> Rc<HostConfig> {
        let mut last_read = self.last_read.borrow_mut();
        last_read.take_if(|(time, _)| time.elapsed() > MAX_AGE);
        let parse = || HostConfig {
            hosts: parse_hosts(&read(self.hosts.as_ref())),
            servers: parse_servers(&read(self.resolv_conf.as_ref()), &self.scopes),
        };
        last_read.get_or_insert_with(|| (Instant::now(), Rc::new(parse()))).1.clone()
    }
}

fn interface_index(name: &str) -> Option<u32> {
    let socket = std::os::unix::net::UnixDatagram::unbound().ok()?;
    rustix::net::netdevice::name_to_index(socket, name).ok()
}

fn read(file: Option<&File>) -> Vec<u8> {
    let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
    while let Some(Ok(len @ 1..)) = file.map(|file| file.read_at(&mut chunk, bytes.len() as u64)) {
        bytes.extend(&chunk[..len]);
        if bytes.len() >= MAX_FILE_LEN {
            bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').unwrap_or(0));
            break;
        }
    }
    bytes.strip_prefix("\u{feff}".as_bytes()).map(Vec::from).unwrap_or(bytes)
}

fn parse_hosts(bytes: &[u8]) -> HashMap<HostName, Vec<IpAddr>> {
    let mut hosts = HashMap::<_, Vec<_>>::new();
    for line in String::from_utf8_lossy(bytes).lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(Ok(address)) = words.next().map(str::parse) else { continue };
        for name in words.filter_map(HostName::new) {
            hosts.entry(name).or_default().push(address);
        }
    }
    hosts
}

/// With none listed, they are the host's loopback addresses.
fn parse_servers(bytes: &[u8], scopes: &HashMap<String, u32>) -> Vec<SocketAddr> {
    let servers = Config::parse_with_errors(bytes).0.get_nameservers_or_local();
    let with_port = |server| match server {
        ScopedIp::V4(address) => (address, DNS_PORT).into(),
        ScopedIp::V6(address, scope) => {
            let index = scope.and_then(|scope| scopes.get(&scope).copied()).unwrap_or(0);
            SocketAddr::V6(SocketAddrV6::new(address, DNS_PORT, 0, index))
        }
    };
    servers.into_iter().take(MAX_SERVERS).map(with_port).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn saved(text: &str) -> Vec<u8> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes()).unwrap();
        read(Some(&file))
    }

    #[test]
    fn files_with_a_bom_crlf_and_mistakes_are_read() {
        let hosts = parse_hosts(&saved("10.0.0.1\ta B # c\nnonsense d\n::1 a\n"));
        let of = |name| hosts.get(&HostName::new(name).unwrap()).map(|it| format!("{it:?}"));
        let expected = [Some("[10.0.0.1, ::1]"), Some("[10.0.0.1]"), None, None];
        assert_eq!(["a", "b", "c", "d"].map(of), expected.map(|it| it.map(String::from)));

        let text = saved("nameserver 127.0.0.53\noptions later\nnameserver fe80::1%lan\n");
        let servers = parse_servers(&text, &[("lan".into(), 7)].into());
        assert_eq!(format!("{servers:?}"), "[127.0.0.53:53, [fe80::1%7]:53]");
    }
}
