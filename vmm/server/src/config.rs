//! What the operator decides.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use calve_sandbox::{Builder, Home};

/// A server's settings.
pub struct Config {
    /// Where its sandboxes and its own state are kept.
    pub home: Home,
    /// The address to listen on. With the port 0 it takes any that is free.
    pub listen: SocketAddr,
    /// The URL at which clients reach it, if that is not its address.
    pub url: Option<String>,
    /// What follows `PORT-ID.` in the names of the guests' ports. By default, the URL's host.
    pub domain: Option<String>,
    /// What protects its connections.
    pub transport: Transport,
    /// The API key. By default it is made once, and kept in the home.
    pub api_key: Option<String>,
    /// The snapshots that clients may clone.
    pub offers: Vec<Offer>,
    /// How many clones of each template to keep ready.
    pub pool_size: usize,
    /// Whether sandboxes and builds may reach the internet.
    pub has_network: bool,
    /// Whether VMMs are jailed.
    pub is_jailed: bool,
    /// The store through which other servers can resume its paused sandboxes.
    pub store: Option<String>,
    /// The start of its sandboxes' ids, by which a proxy can route.
    pub id_prefix: String,
    /// How much clients may use.
    pub limits: Limits,
    /// What clients may build, and how.
    pub builds: BuildSettings,
}

/// What protects a server's connections.
#[derive(Clone, Debug)]
pub enum Transport {
    /// Nothing, so it listens only on loopback.
    Loopback,
    /// A proxy in front of it.
    Proxy,
    /// Its own TLS.
    Tls {
        /// A PEM file with the chain of certificates.
        certificate: PathBuf,
        /// A PEM file with the private key.
        key: PathBuf,
    },
}

/// A snapshot, as a template with this name.
#[derive(Clone, Debug)]
pub struct Offer {
    /// The name that clients ask for.
    pub name: String,
    /// The snapshot's directory, or its URL in a store.
    pub snapshot: PathBuf,
}

/// How much all clients together may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Sandboxes, running or paused.
    pub sandboxes: u64,
    /// The RAM of the running guests and builds. By default, the host's.
    pub memory_mib: Option<u64>,
    /// With less disk space free, nothing new is stored.
    pub min_free_disk_mib: u64,
    /// The furthest that a sandbox's deadline can be from now.
    pub timeout: Duration,
    /// Requests a second, for the control routes and for each sandbox.
    pub rate: u32,
}

/// What clients may build, and how.
#[derive(Clone, Debug)]
pub struct BuildSettings {
    /// The images that a template may start from. A final `*` stands for any text.
    pub base_images: Vec<String>,
    /// The kernel, if it is not the default one.
    pub kernel: Option<PathBuf>,
    /// Its modules, if they are not in the usual places.
    pub modules: Option<PathBuf>,
    /// How much a guest can write to its disk.
    pub disk_size_mib: u64,
}

impl Config {
    /// Gives a builder what all of the server's sandboxes have in common.
    pub(crate) fn adopt(&self, builder: Builder) -> Builder {
        let builder = builder.home(self.home.clone());
        if self.is_jailed { builder } else { builder.without_jail() }
    }
}
