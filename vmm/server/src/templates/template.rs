//! One snapshot that clients can clone, and its pool.

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use calve_protocol::lock;
use calve_sandbox::{Builder, Network, Pool};
use calve_store::Location;

use super::profile::Profile;
use crate::config::{Config, Offer};
use crate::error::Error;

const POOL_RETRY_DELAY: Duration = Duration::from_secs(60);

pub(crate) struct Template {
    pub(crate) profile: Profile,
    /// Whether each of its sandboxes has to be given the account `user`.
    pub(crate) lacks_account: bool,
    builder: Builder,
    last_used: Mutex<Option<Instant>>,
    pool: Mutex<Pooling>,
}

enum Pooling {
    Off,
    On(Pool),
    FailedAt(Instant),
}

impl Template {
    /// Starts a clone, both to check the snapshot and to look at its guest.
    pub(super) fn offered(config: &Config, offer: &Offer) -> Result<Self, Error> {
        let name = &offer.name;
        let unusable = |cause| Error::Template { name: name.clone(), cause };
        let source =
            config.adopt(match offer.snapshot.to_str().filter(|it| Location::is_url(it)) {
                Some(url) => Builder::from_url(url).without_streaming(),
                None => Builder::from_snapshot(&offer.snapshot),
            });
        // One that was made without an interface cannot have a network.
        let has_network = config.has_network && on_network(&source, true).prepare(|_| {}).is_ok();
        let sandbox = on_network(&source, has_network).start().map_err(unusable)?;
        let info = sandbox.info();
        info.warnings.iter().for_each(|warning| log::warn!("{name}: {warning}"));
        let refusal =
            |problem| Error::Config(format!("cannot serve the template {name:?}: {problem}"));
        if has_network && !(info.allowed.is_empty() && info.denied.is_empty()) {
            return Err(refusal(
                "its snapshot has network rules, which clients could replace; make it without \
                 --allow and --deny"
                    .into(),
            ));
        }
        let (profile, lacks_account) =
            Profile::of(&sandbox, has_network).map_err(|fault| refusal(fault.message))?;
        Ok(Self { lacks_account, ..Self::new(&source, profile) })
    }

    /// One that this server has saved.
    pub(super) fn stored(config: &Config, directory: &Path, mut profile: Profile) -> Self {
        profile.has_network &= config.has_network;
        Self::new(&config.adopt(Builder::from_snapshot(directory)), profile)
    }

    fn new(source: &Builder, profile: Profile) -> Self {
        Self {
            builder: on_network(source, profile.has_network).reset_rules(),
            profile,
            lacks_account: false,
            last_used: Mutex::default(),
            pool: Mutex::new(Pooling::Off),
        }
    }

    pub(crate) fn builder(&self) -> Builder {
        *lock(&self.last_used) = Some(Instant::now());
        self.builder.clone()
    }

    pub(super) fn last_used(&self) -> Option<Instant> {
        *lock(&self.last_used)
    }

    /// How many clones are ready.
    pub(super) fn pooled(&self) -> usize {
        match &*lock(&self.pool) {
            Pooling::On(pool) => pool.available(),
            Pooling::Off | Pooling::FailedAt(_) => 0,
        }
    }

    /// With a size of 0 it has no pool. Without one, its sandboxes only start more slowly.
    pub(super) fn keep_pool(&self, size: usize) {
        let pool = &mut *lock(&self.pool);
        match pool {
            _ if size == 0 => *pool = Pooling::Off,
            Pooling::On(_) => {}
            Pooling::FailedAt(time) if time.elapsed() < POOL_RETRY_DELAY => {}
            Pooling::Off | Pooling::FailedAt(_) => {
                let started = Pool::start(&self.builder, size);
                let started = started.inspect_err(|it| log::warn!("cannot start a pool: {it}"));
                *pool = started.map_or(Pooling::FailedAt(Instant::now()), Pooling::On);
            }
        }
    }
}

fn on_network(builder: &Builder, has_network: bool) -> Builder {
    builder.clone().network(if has_network { Network::User } else { Network::None })
}
