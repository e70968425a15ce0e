//! How a start finds a pool, and takes a clone from it.
//!
//! A pool listens in the home's `pools` directory. The client sends its [`Terms`], and gets either
//! nothing or the socket to a supervisor, whose owner it then is.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use calve_home::host;
use calve_protocol::launch::{Claim, Event, VERSION};
use calve_protocol::manifest::{NetworkKind, Share};
use calve_protocol::network::policy::{Policy, ProxySettings};
use calve_protocol::settings::Limits;
use calve_protocol::{Fd, channel};
use serde::{Deserialize, Serialize};

use super::plan::{Files, Plan};
use crate::owner::Owner;

/// A pool or a client that takes longer has been stopped, and is passed over.
pub(super) const TIMEOUT: Duration = Duration::from_secs(1);

/// What cannot be changed once a clone has been restored.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Terms {
    version: String,
    uid: u32,
    is_jailed: bool,
    cgroup: Option<String>,
    network: NetworkKind,
    policy: Policy,
    proxy: Option<ProxySettings>,
    shares: Vec<Share>,
    limits: Limits,
    /// A clone must reach the same network and files as its owner, and its ids must make sense.
    namespaces: [Option<PathBuf>; 4],
    /// The device and inode of each of the snapshot's files.
    files: Vec<Option<(u64, u64)>>,
}

/// The place of one snapshot's pool.
#[derive(Debug)]
pub(super) struct Address {
    pub(super) directory: PathBuf,
    pub(super) name: String,
}

impl Address {
    /// A path to the socket that fits a socket address, given the open directory.
    pub(super) fn socket_in(&self, directory: &File) -> PathBuf {
        format!("/proc/self/fd/{}/{}", directory.as_raw_fd(), self.name).into()
    }
}

impl Plan<'_> {
    /// The first setting that rules a pool out, if one does.
    pub(super) fn why_not_poolable(&self) -> Option<&'static str> {
        let builder = self.builder;
        let is_debugged = builder.gdb.is_some()
            || builder.shows_console
            || builder.traces_start
            || builder.traces_exits;
        let obstacles = [
            (matches!(self.files, Files::Boot(_)), "is booted"),
            (!builder.shares.is_empty(), "has shared directories"),
            (builder.is_member(), "is in a group"),
            (!self.secrets.is_empty(), "has secrets"),
            (is_debugged, "is debugged or traced"),
            (!builder.prefetches, "does not prefetch"),
        ];
        obstacles.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
    }

    /// A snapshot can claim any id, so its pool goes by the inode of its last memory file.
    pub(super) fn pool_address(&self) -> io::Result<Address> {
        let Files::Restore(restore) = &self.files else {
            return Err(io::ErrorKind::NotFound.into());
        };
        let memory = restore.snapshot.memory.files.last().ok_or(io::ErrorKind::NotFound)?;
        let memory = memory.file().metadata()?;
        let mut directory = self.home.state.join("pools");
        if directory.exists() && host::may_be_shared(&directory) {
            directory.push(host::cache_name());
        }
        Ok(Address { directory, name: format!("{:x}-{:x}", memory.dev(), memory.ino()) })
    }

    pub(super) fn terms(&self) -> Terms {
        let inode_of = |fd: &Fd| fd.file().metadata().ok().map(|it| (it.dev(), it.ino()));
        let files = match &self.files {
            Files::Restore(restore) => restore.snapshot.fds().map(inode_of).collect(),
            Files::Boot(_) => Vec::new(),
        };
        Terms {
            files,
            version: VERSION.into(),
            uid: rustix::process::geteuid().as_raw(),
            is_jailed: self.builder.is_jailed,
            cgroup: calve_jailer::cgroup::parent_from_env(),
            network: self.manifest.network,
            policy: self.settings.policy.clone(),
            proxy: self.proxy(),
            shares: self.manifest.shares.clone(),
            limits: self.settings.limits,
            namespaces: ["user", "mnt", "net", "pid"]
                .map(|it| fs::read_link(format!("/proc/self/ns/{it}")).ok()),
        }
    }

    /// Returns the supervisor's `Started`. After any failure, a cold start either works or says why.
    pub(super) fn claim_from_pool(&self, name: &str) -> Option<(Owner, Event)> {
        if !self.builder.may_use_pool || self.why_not_poolable().is_some() {
            return None;
        }
        let address = self.pool_address().ok()?;
        let directory = File::open(&address.directory).ok()?;
        let pool = UnixStream::connect(address.socket_in(&directory)).ok()?;
        pool.set_read_timeout(Some(TIMEOUT)).ok()?;
        channel::send(&pool, &self.terms()).ok()?;
        let supervisor = channel::receive::<Option<Fd>>(&pool).ok()??.into_file().ok()?;
        let owner = Owner::new(OwnedFd::from(supervisor).into(), None);
        let claim = Claim {
            name: name.into(),
            defaults: self.manifest.defaults.clone(),
            settings: self.settings.clone(),
            time_to_live: self.builder.time_to_live,
            job: self.builder.job,
        };
        channel::send(&owner.socket, &claim).ok()?;
        match channel::receive(&owner.socket).ok()? {
            started @ Event::Started { .. } => Some((owner, started)),
            _ => None,
        }
    }
}
