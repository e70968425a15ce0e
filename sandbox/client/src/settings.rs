//! A sandbox's limits, labels and origin, and changes to those of one that runs.

use std::path::PathBuf;
use std::time::Duration;

use calve_protocol::manifest::Share;
use calve_protocol::network::policy::RuleChanges;
use calve_protocol::settings::{self, Change};

/// How fast a sandbox may work. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// CPU time, in CPUs, for the guest and its devices together.
    pub cpus: Option<f64>,
    /// The bytes a second that the root disk reads and writes together.
    pub disk_rate: Option<u64>,
    /// The requests a second that the root disk serves.
    pub disk_iops: Option<u64>,
    /// The bytes a second that the network carries in each direction.
    pub network_rate: Option<u64>,
}

impl Limits {
    pub(crate) fn of(stored: settings::Limits) -> Self {
        let settings::Limits { cpus, disk_rate, disk_iops, network_rate } = stored;
        Self { cpus, disk_rate, disk_iops, network_rate }
    }
}

/// What a sandbox was started from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The root file system at this path.
    Rootfs(PathBuf),
    /// This image in a registry.
    Image(String),
    /// The kernel at this path, with no disk.
    Kernel(PathBuf),
    /// The snapshot in this directory.
    Snapshot(PathBuf),
    /// The snapshot at this URL.
    Url(String),
    /// The sandbox that had this name.
    Fork(String),
}

impl Origin {
    pub(crate) fn of(stored: settings::Origin) -> Option<Self> {
        use settings::Origin as Stored;
        Some(match stored {
            Stored::Rootfs { path } => Self::Rootfs(path.to_path_buf()),
            Stored::Image { reference } => Self::Image(reference),
            Stored::Kernel { path } => Self::Kernel(path.to_path_buf()),
            Stored::Snapshot { path } => Self::Snapshot(path.to_path_buf()),
            Stored::Url { url } => Self::Url(url),
            Stored::Fork { parent } => Self::Fork(parent),
            Stored::Unknown => return None,
        })
    }
}

/// A directory of the host's that is mounted in a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedDirectory {
    /// Its path on the host.
    pub host: PathBuf,
    /// Its path in the guest.
    pub guest: PathBuf,
    /// Whether the guest is refused changes.
    pub is_read_only: bool,
}

impl SharedDirectory {
    pub(crate) fn of(share: &Share) -> Self {
        let (host, guest) = (share.host.to_path_buf(), share.guest_path());
        Self { host, guest, is_read_only: share.is_read_only }
    }
}

/// Changes for [`Sandbox::update`](crate::Sandbox::update). A setting that it does not mention
/// stays as it is, and `None` removes one.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Update(pub(crate) Vec<Change>);

impl Update {
    /// One that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`Limits::cpus`].
    pub fn cpu_limit(self, cpus: impl Into<Option<f64>>) -> Self {
        self.and(Change::Cpus(cpus.into()))
    }

    /// Sets [`Limits::disk_rate`].
    pub fn disk_rate(self, bytes_per_second: impl Into<Option<u64>>) -> Self {
        self.and(Change::DiskRate(bytes_per_second.into()))
    }

    /// Sets [`Limits::disk_iops`].
    pub fn disk_iops(self, requests_per_second: impl Into<Option<u64>>) -> Self {
        self.and(Change::DiskIops(requests_per_second.into()))
    }

    /// Sets [`Limits::network_rate`].
    pub fn network_rate(self, bytes_per_second: impl Into<Option<u64>>) -> Self {
        self.and(Change::NetworkRate(bytes_per_second.into()))
    }

    /// Removes the sandbox this long after the update.
    pub fn time_to_live(self, duration: impl Into<Option<Duration>>) -> Self {
        self.and(Change::TimeToLive(duration.into()))
    }

    /// Sets a [label](crate::Builder::label).
    pub fn label(self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.and(Change::Label(key.into(), Some(value.into())))
    }

    /// Removes a label, if the sandbox has it.
    pub fn remove_label(self, key: impl Into<String>) -> Self {
        self.and(Change::Label(key.into(), None))
    }

    /// Adds a rule that [allows](crate::Builder::allow) hosts, in place of one that denies exactly
    /// the same.
    pub fn allow(self, rule: impl Into<String>) -> Self {
        self.and_rules(|rules| rules.allow.push(rule.into()))
    }

    /// Adds a rule that [denies](crate::Builder::deny) hosts. Open connections to them are reset.
    pub fn deny(self, rule: impl Into<String>) -> Self {
        self.and_rules(|rules| rules.deny.push(rule.into()))
    }

    /// Removes a rule of either kind, if the sandbox has it, before any is added. If that empties
    /// an allow-list, `public` is denied.
    pub fn remove_rule(self, rule: impl Into<String>) -> Self {
        self.and_rules(|rules| rules.remove.push(rule.into()))
    }

    /// Removes all the rules that allow or deny hosts, before any is added.
    pub fn reset_rules(self) -> Self {
        self.and_rules(|rules| rules.resets = true)
    }

    /// They are all one change, so that their order does not matter.
    fn and_rules(mut self, add: impl FnOnce(&mut RuleChanges)) -> Self {
        let mut rules = RuleChanges::default();
        for earlier in self.0.extract_if(.., |change| matches!(change, Change::Rules(_))) {
            if let Change::Rules(earlier) = earlier {
                rules = earlier;
            }
        }
        add(&mut rules);
        self.and(Change::Rules(rules))
    }

    fn and(mut self, change: Change) -> Self {
        self.0.push(change);
        self
    }
}
