//! Sets a server up from its settings and its state, and keeps its background work going.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio_rustls::TlsAcceptor;
use url::Url;

use crate::app::App;
use crate::builds::Builds;
use crate::config::{Config, Transport};
use crate::credentials::{ApiKey, MAX_ID_PREFIX_LEN, is_id_character};
use crate::error::{During, Error};
use crate::limits::{Quota, Rate};
use crate::listener::{self, MAX_CONNECTIONS};
use crate::logging;
use crate::sandboxes::Sandboxes;
use crate::state::State;
use crate::templates::Templates;

const DEADLINE_INTERVAL: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const POOL_INTERVAL: Duration = Duration::from_secs(1);
const UPLOAD_INTERVAL: Duration = Duration::from_secs(3600);

/// A server of E2B's API that is listening, and has taken over what an earlier one left.
pub struct Server {
    app: Arc<App>,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Server {
    /// Checks the settings and each template, and starts the pools.
    pub fn start(config: Config) -> Result<Self, Error> {
        check(&config)?;
        let tls = match &config.transport {
            Transport::Tls { certificate, key } => Some(listener::load_tls(certificate, key)?),
            Transport::Loopback | Transport::Proxy => None,
        };
        let state = Arc::new(State::open(&config.home, config.limits.min_free_disk_mib)?);
        let api_key = ApiKey::new(config.api_key.as_deref(), &state.file("api-key"))?;
        let listening = || format!("listen on {}", config.listen);
        let socket = listener::bind(config.listen).during(listening)?;
        let (url, domain) = public_names(&config, socket.local_addr().during(listening)?)?;
        logging::start().during(|| "start a thread")?;

        let config = Arc::new(config);
        let sandboxes = Arc::new(Sandboxes::open(&config, &state, &api_key)?);
        let templates = Arc::new(Templates::open(&config, &state)?);
        templates.tend_pools();
        let app = Arc::new(App {
            builds: Arc::new(Builds::open(&config, &state, &templates)?),
            connections: Quota::new(MAX_CONNECTIONS),
            control_rate: Rate::new(config.limits.rate),
            search_rate: Rate::new(config.limits.rate),
            telemetry: Default::default(),
            config,
            state,
            api_key,
            url,
            domain,
            sandboxes,
            templates,
        });
        Ok(Self { app, socket, tls })
    }

    /// The URL at which clients reach it.
    pub fn url(&self) -> &str {
        &self.app.url
    }

    /// The key that clients must send.
    pub fn api_key(&self) -> &str {
        self.app.api_key.expose()
    }

    /// Serves until the process ends. It returns only if it cannot begin.
    pub fn run(self) -> Result<(), Error> {
        self.spawn(|app| app.sandboxes.complete_offers())?;
        self.repeat(DEADLINE_INTERVAL, |app| app.sandboxes.enforce_deadlines())?;
        self.repeat(SWEEP_INTERVAL, |app| app.sandboxes.sweep())?;
        self.repeat(POOL_INTERVAL, |app| app.templates.tend_pools())?;
        self.repeat(UPLOAD_INTERVAL, |app| app.builds.uploads.prune())?;
        let sandboxes = self.app.sandboxes.all().len();
        logging::write("listening", json!({"url": self.app.url, "sandboxes": sandboxes}));
        listener::serve(self.app, self.socket, self.tls).during(|| "accept connections")
    }

    fn repeat(&self, interval: Duration, work: fn(&App)) -> Result<(), Error> {
        self.spawn(move |app| {
            loop {
                work(app);
                std::thread::sleep(interval);
            }
        })
    }

    fn spawn(&self, work: impl FnOnce(&App) + Send + 'static) -> Result<(), Error> {
        let app = self.app.clone();
        std::thread::Builder::new().spawn(move || work(&app)).map(drop).during(|| "start a thread")
    }
}

fn check(config: &Config) -> Result<(), Error> {
    let (address, prefix) = (config.listen.ip(), &config.id_prefix);
    let problem = if !address.is_loopback() && matches!(config.transport, Transport::Loopback) {
        format!(
            "on {address}, the API key would cross the network in the clear; give --tls-cert and \
             --tls-key, or --behind-proxy if a proxy provides TLS"
        )
    } else if address.is_unspecified() && config.url.is_none() {
        format!("clients cannot connect to {address}; say where they reach the server with --url")
    } else if prefix.len() > MAX_ID_PREFIX_LEN || !prefix.chars().all(is_id_character) {
        format!("--id-prefix has up to {MAX_ID_PREFIX_LEN} lower-case letters and digits")
    } else {
        return Ok(());
    };
    Err(Error::Config(problem))
}

/// The server's URL, and the domain of its guests' ports.
fn public_names(config: &Config, address: SocketAddr) -> Result<(String, String), Error> {
    let scheme = if let Transport::Tls { .. } = config.transport { "https" } else { "http" };
    let text = config.url.clone().unwrap_or_else(|| format!("{scheme}://{address}"));
    let is_bare = |url: &Url| {
        ["http", "https"].contains(&url.scheme())
            && url.as_str() == format!("{}/", url.origin().ascii_serialization())
    };
    let url = Url::parse(&text).ok().filter(is_bare).ok_or_else(|| {
        Error::Config(format!("--url is http:// or https://, a host and any port, unlike {text:?}"))
    })?;
    // An address has no names under it, and most systems resolve all that are under `localhost`.
    let host = url.domain().unwrap_or("localhost");
    let default = url.port().map_or(host.into(), |port| format!("{host}:{port}"));
    Ok((url.origin().ascii_serialization(), config.domain.clone().unwrap_or(default)))
}
