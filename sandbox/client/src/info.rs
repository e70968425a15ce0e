//! What is known about a sandbox.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, SystemTime};

use calve_protocol::record::Record;

use crate::error::StopReason;
use crate::settings::{Limits, Origin, SharedDirectory};

/// A sandbox at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// Its name. Outside a group, the guest's hostname is the name that it had when its VM started.
    pub name: String,
    /// When it was started.
    pub started: SystemTime,
    /// If its VM has stopped, a message that says why. A detached sandbox is kept after that, so
    /// that its logs can be read.
    pub stop_reason: Option<String>,
    /// Whether it outlives the process that started it.
    pub is_detached: bool,
    /// For a detached sandbox whose main process has ended: its exit code, or 128 plus its signal.
    pub exit_code: Option<i32>,
    /// The number of its vCPUs.
    pub vcpus: u8,
    /// The size of its RAM.
    pub memory_mib: u64,
    /// The guest's address, if it has a network.
    pub address: Option<Ipv4Addr>,
    /// The process id of its VMM on the host. `/proc/<pid>/ns/net` is the sandbox's network
    /// namespace.
    pub pid: u32,
    /// The process id of its supervisor, which keeps its logs and cleans up after it.
    pub supervisor_pid: u32,
    /// The uid that its VMM has on the host.
    pub uid: u32,
    /// Messages about what its jail lacks. The handle that started a clone also gets those about
    /// random state that the clone may share with others.
    pub warnings: Vec<String>,
    /// Whether it was taken from a [`Pool`](crate::Pool).
    pub is_from_pool: bool,
    /// If its VM has stopped, why.
    pub stop: Option<StopReason>,
    /// Whether its main process ended because the guest ran out of memory.
    pub ran_out_of_memory: bool,
    /// Whether it is paused because the host has no space for its writes. It carries on by itself
    /// once there is some.
    pub waits_for_space: bool,
    /// When it will be removed.
    pub deadline: Option<SystemTime>,
    /// Its [labels](crate::Builder::label), by key.
    pub labels: BTreeMap<String, String>,
    /// How fast it may work.
    pub limits: Limits,
    /// The host's addresses that are forwarded, each to a port of the guest's.
    pub published: Vec<(SocketAddrV4, u16)>,
    /// The rules that [allow](crate::Builder::allow) hosts.
    pub allowed: Vec<String>,
    /// The rules that [deny](crate::Builder::deny) hosts.
    pub denied: Vec<String>,
    /// The directories that were shared with it.
    pub shares: Vec<SharedDirectory>,
    /// The name of each [secret](crate::Builder::secret), and its host with any port but 443.
    pub secrets: Vec<(String, String)>,
    /// What it was started from, unless another release of calve started it.
    pub origin: Option<Origin>,
    /// Whether it is [suspended](crate::Sandbox::suspend). It then has no processes, and the pids
    /// here are those that it last had.
    pub is_suspended: bool,
    /// How long it may be idle before it is suspended.
    pub idle_timeout: Option<Duration>,
    /// The name of its [group](crate::Builder::group), if it is in one.
    pub group: Option<String>,
    /// If it is in a group, the name by which the other members find it.
    pub hostname: Option<String>,
    pub(crate) first_supervisor_pid: u32,
}

impl Info {
    /// An identifier that no other sandbox of this name has had or will have.
    pub fn id(&self) -> String {
        let started = self.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        format!("{:x}{:06x}", started.as_nanos(), self.first_supervisor_pid)
    }

    pub(crate) fn of(record: Record) -> Self {
        let stop = record.stop().map(|stop| StopReason::of(&stop.reason));
        let recorded = record.info;
        let settings = recorded.settings;
        let (group, hostname) = settings.group.map(|it| (it.group, it.member.name)).unzip();
        Self {
            name: recorded.name,
            started: recorded.started,
            stop_reason: recorded.stop_reason,
            is_detached: recorded.is_detached,
            exit_code: recorded.exit_code,
            vcpus: recorded.vcpus,
            memory_mib: recorded.memory_mib,
            address: recorded.address,
            pid: recorded.pid,
            supervisor_pid: recorded.supervisor_pid,
            uid: recorded.uid,
            warnings: recorded.warnings,
            is_from_pool: recorded.is_from_pool,
            ran_out_of_memory: recorded.ran_out_of_memory,
            waits_for_space: recorded.waits_for_space && stop.is_none(),
            stop,
            group,
            hostname,
            is_suspended: recorded.is_suspended,
            idle_timeout: settings.relaunch.idle_timeout,
            first_supervisor_pid: recorded.first_supervisor_pid.unwrap_or(recorded.supervisor_pid),
            deadline: settings.deadline,
            labels: settings.labels,
            limits: Limits::of(settings.limits),
            published: settings.published,
            allowed: settings.policy.allow.into_iter().map(String::from).collect(),
            denied: settings.policy.deny.into_iter().map(String::from).collect(),
            shares: settings.shares.iter().map(SharedDirectory::of).collect(),
            secrets: settings
                .secrets
                .iter()
                .map(|it| (it.name.clone(), it.destination()))
                .collect(),
            origin: settings.origin.and_then(Origin::of),
        }
    }
}
