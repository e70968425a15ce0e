//! `calve serve`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use calve_sandbox::{Home, Pool};
use calve_server::{BuildSettings, Config, Limits, Offer, Server, Transport};
use calve_store::units::{parse_duration, parse_mib};

use crate::flags::NetworkKind;
use crate::process::{OWN_PROGRAM, raise_open_file_limit};
use crate::{environment, status};

const REMOTE: &str = "Other hosts";
const LIMITS: &str = "Limits";
const BUILDS: &str = "Template builds";

/// Serve E2B's API, for programs that use its SDKs
#[derive(clap::Args)]
#[command(after_help = "\
It prints the three variables that a client needs, and runs until it is ended. Its sandboxes run on
without it, and the next server takes them over. The API key is CALVE_API_KEY, or else is made once
and kept in calve's home. The SDKs ask for the templates `base` and `code-interpreter-v1` by default.

Examples:
  calve serve --template base,code-interpreter-v1=py.snap
  calve serve --template base=s3://bucket/py:v3 --base-image 'python:*' --max-memory 32G")]
pub(super) struct Args {
    /// Offer a snapshot, by its directory or its URL, as a template with these names
    #[arg(long, value_name = "NAME[,NAME]=SNAPSHOT")]
    template: Vec<String>,
    /// Where to listen. The port 0 is any that is free
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7420")]
    listen: SocketAddr,
    /// How many clones of each template to keep ready
    #[arg(long, value_name = "N", default_value_t = 4)]
    pool: usize,
    /// The kind of network that sandboxes and builds have: user or none
    #[arg(long, value_name = "KIND", default_value = "user", hide_possible_values = true)]
    net: NetworkKind,
    /// Run the VMMs as your user, confined only by their seccomp filters
    #[arg(long)]
    no_jail: bool,

    /// Serve HTTPS with this PEM chain of certificates
    #[arg(long, help_heading = REMOTE, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, help_heading = REMOTE, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve plain HTTP on any address, because a proxy provides TLS
    #[arg(long, help_heading = REMOTE, conflicts_with = "tls_cert")]
    behind_proxy: bool,
    /// The URL at which clients reach the server [default: that of --listen]
    #[arg(long, help_heading = REMOTE)]
    url: Option<String>,
    /// What follows PORT-ID. in the names of guests' ports [default: the URL's host and port]
    #[arg(long, help_heading = REMOTE, value_name = "HOST[:PORT]")]
    domain: Option<String>,
    /// Also push paused sandboxes here, so that any server with this store and key can resume them
    #[arg(long, help_heading = REMOTE, value_name = "URL")]
    store: Option<String>,
    /// Begin each sandbox's id with these letters, by which a proxy can find this server
    #[arg(long, help_heading = REMOTE, value_name = "TEXT")]
    id_prefix: Option<String>,

    /// The most sandboxes, running or paused
    #[arg(long, help_heading = LIMITS, value_name = "N", default_value_t = 1000)]
    max_sandboxes: u64,
    /// The most RAM that the running guests may have together [default: the host's]
    #[arg(long, help_heading = LIMITS, value_name = "SIZE", value_parser = parse_mib)]
    max_memory: Option<u64>,
    /// Start and store nothing more while the home's disk has less than this free
    #[arg(long, help_heading = LIMITS, value_name = "SIZE", value_parser = parse_mib)]
    #[arg(default_value = "1G")]
    min_free_disk: u64,
    /// The longest timeout that a sandbox can be given
    #[arg(long, help_heading = LIMITS, value_name = "TIME", value_parser = parse_duration)]
    #[arg(default_value = "24h")]
    max_timeout: Duration,
    /// The most requests a second, to the control routes and to each sandbox
    #[arg(long, help_heading = LIMITS, value_name = "N", default_value_t = 2000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_rate: u32,

    /// Let clients build templates on this image. A final * stands for any text
    #[arg(long, help_heading = BUILDS, value_name = "IMAGE")]
    base_image: Vec<String>,
    /// Their kernel [default: the one that `calve run` boots]
    #[arg(long, help_heading = BUILDS, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The kernel's modules [default: in its build tree, beside it, or else the host's]
    #[arg(long, help_heading = BUILDS, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// How much their guests can write to their disks
    #[arg(long, help_heading = BUILDS, value_name = "SIZE", value_parser = parse_mib)]
    #[arg(default_value = "8G")]
    disk_size: u64,
}

pub(super) fn run(args: Args) -> Result<u8> {
    environment::hide();
    raise_open_file_limit();
    let server = Server::start(config(args)?)?;
    let (url, key) = (server.url(), server.api_key());
    let variables = [("API_URL", url), ("SANDBOX_URL", url), ("API_KEY", key)];
    let lines = variables.map(|(name, value)| format!("export E2B_{name}={value}"));
    super::print_result(&lines.join("\n"), None)?;
    server.run()?;
    Ok(status::SUCCESS)
}

fn config(args: Args) -> Result<Config> {
    ensure!(
        !matches!(args.net, NetworkKind::Tap),
        "nobody would connect a tap; give --net user or --net none"
    );
    ensure!(args.pool <= Pool::MAX_SIZE, "a pool has at most {} clones", Pool::MAX_SIZE);
    let mut offers = Vec::new();
    for text in &args.template {
        let (names, snapshot) = text.split_once('=').unwrap_or_default();
        ensure!(!snapshot.is_empty(), "--template takes NAME=SNAPSHOT, not {text:?}");
        let offer = |name: &str| Offer { name: name.into(), snapshot: snapshot.into() };
        offers.extend(names.split(',').map(offer));
    }
    let transport = match args.tls_cert.zip(args.tls_key) {
        Some((certificate, key)) => Transport::Tls { certificate, key },
        None if args.behind_proxy => Transport::Proxy,
        None => Transport::Loopback,
    };
    Ok(Config {
        home: Home::from_env()?.program(OWN_PROGRAM),
        listen: args.listen,
        url: args.url,
        domain: args.domain,
        transport,
        api_key: std::env::var_os("CALVE_API_KEY").map(|key| key.to_string_lossy().into_owned()),
        offers,
        pool_size: args.pool,
        has_network: matches!(args.net, NetworkKind::User),
        is_jailed: !args.no_jail,
        store: args.store,
        id_prefix: args.id_prefix.unwrap_or_default(),
        limits: Limits {
            sandboxes: args.max_sandboxes,
            memory_mib: args.max_memory,
            min_free_disk_mib: args.min_free_disk,
            timeout: args.max_timeout,
            rate: args.max_rate,
        },
        builds: BuildSettings {
            base_images: args.base_image,
            kernel: args.kernel,
            modules: args.modules,
            disk_size_mib: args.disk_size,
        },
    })
}
