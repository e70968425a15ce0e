//! A small internet for a test: two network namespaces, joined to each other and to nothing else.
//!
//! The test runs in one, as the host. The other has every address of [`NAMES`], and on each of them
//! the [servers](super::servers). The host's resolver is a stub on its loopback.

use std::net::{IpAddr, TcpListener};
use std::sync::Arc;

use calve_harness::Namespace;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::servers::Servers;
use crate::sandboxes::python;
use crate::sandboxes::unprivileged::with_subordinate_ids;

/// The host's own address, which looks public.
pub(crate) const HOST: &str = "93.184.215.2";
/// A port on which the host greets whoever connects, at any of its addresses.
pub(crate) const HOSTS_PORT: u16 = 7000;

/// What DNS knows. A name that begins with a dot stands for all those under it.
pub(crate) const NAMES: [(&str, &str); 12] = [
    ("a.test", "93.184.216.1"),
    ("shared.test", "93.184.216.1"),
    ("b.test", "93.184.216.2"),
    ("example.com", "93.184.216.2"),
    (".wild.test", "93.184.216.3"),
    ("db.test", "93.184.216.4"),
    ("proxy.test", "93.184.216.5"),
    ("dns.test", "93.184.216.53"),
    ("six.test", "2606:2800::6"),
    ("lan.test", "192.168.7.7"),
    ("carrier.test", "100.64.7.7"),
    ("link.test", "169.254.7.7"),
];

/// Only the host's `/etc/hosts` knows these.
const HOSTS_FILE: &str = "127.0.0.1 localhost local.test\n93.184.216.2 listed.test # A comment\n";

pub(crate) struct Internet {
    world: Namespace,
    servers: Arc<Servers>,
}

/// Runs `test` on such a host, where a user with no rights can open `/dev/kvm`.
pub(crate) fn with_internet(test: impl FnOnce(&Internet) -> Result<()> + Send) -> Result<()> {
    with_subordinate_ids("", || {
        let (host, world, root) = (Namespace::new()?, Namespace::new()?, Workspace::new()?);
        root.scratch.file("hosts", HOSTS_FILE)?;
        root.scratch.file("resolv.conf", "nameserver 127.0.0.53\n")?;
        // In the lab, a link into /run leads nowhere.
        root.sh("for file in hosts resolv.conf; do
            [[ -e /etc/$file || ! -v CALVE_LAB ]] || install -D $file $(realpath -m /etc/$file)
            mount --bind $file /etc/$file
        done")?;
        host.enter(|| {
            root.sh(&format!(
                "ip -batch - <<END
                link add near type veth peer name far netns {}
                address add {HOST}/24 dev near
                address add 2606:2800:1::2/64 dev near nodad
                link set lo up
                link set near up
                route add default via 93.184.215.1
                route add ::/0 via 2606:2800:1::1\nEND",
                world.path().display()
            ))?;
            fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647")?;
            let addresses = NAMES.map(|(_, address)| format!("address replace {address} dev lo"));
            let servers = Servers::new(&NAMES)?;
            world.enter(|| {
                root.sh(&format!(
                    "ip -batch - <<END
                    address add 93.184.215.1/24 dev far
                    address add 2606:2800:1::1/64 dev far nodad
                    link set lo up
                    link set far up
                    {}\nEND",
                    addresses.join("\n")
                ))?;
                servers.serve_world()
            })?;
            servers.serve_dns("127.0.0.53".parse()?)?;
            servers.serve_greeting(TcpListener::bind(("::", HOSTS_PORT))?);
            test(&Internet { world, servers })
        })
    })
}

impl Internet {
    /// A workspace with `./py`, of a user with no rights and no proxy. Its `ca.pem` has signed the
    /// servers' certificate, and its commands trust that.
    pub(crate) fn workspace(&self) -> Result<Workspace> {
        let mut workspace = python::nobodys_workspace()?;
        let authority = workspace.scratch.file("ca.pem", &self.servers.authority)?;
        workspace.launcher.push("env".into());
        for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy", "SSL_CERT_DIR"] {
            workspace.launcher.extend([format!("-u{name}"), format!("-u{}", name.to_uppercase())]);
        }
        workspace.launcher.push(format!("SSL_CERT_FILE={}", authority.display()));
        Ok(workspace)
    }

    /// Takes all that has reached the servers since the last call. An entry is `dns NAME`, or the
    /// server's address and port and then `connection`, `datagram` or the head of an HTTP request.
    pub(crate) fn seen(&self) -> Vec<String> {
        self.servers.take_seen()
    }

    /// Runs `action` on the servers' side, so that a test can start one of its own.
    pub(crate) fn in_world<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<T> {
        self.world.enter(action)
    }

    /// Has the web servers answer `path` with this body.
    pub(crate) fn publish(&self, path: &str, body: impl Into<Vec<u8>>) {
        self.servers.publish(path, body.into());
    }

    /// Starts an HTTP proxy at `proxy.test:3128` that wants this `Proxy-Authorization`. It also
    /// knows `hidden.test`, which DNS does not.
    pub(crate) fn start_proxy(&self, authorization: &'static str) -> Result<()> {
        let hidden: IpAddr = "93.184.216.2".parse()?;
        self.in_world(|| self.servers.serve_proxy(authorization, ("hidden.test", hidden)))
    }
}
