//! What belongs to one sandbox and not to its snapshots: its labels, limits, deadline and ports.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::group::Membership;
use crate::manifest::Share;
use crate::network::policy::{Policy, RuleChanges};
use crate::relaunch::Relaunch;
use crate::secrets::Binding;
use crate::text::Text;

const MAX_LABELS: usize = 64;
const MAX_KEY_LEN: usize = 128;
const MAX_VALUE_LEN: usize = 1024;
/// The kernel's smallest quota is 1 ms, of a period of 100 ms.
const MIN_CPUS: f64 = 0.01;
const MAX_CPUS: f64 = 1024.0;

/// A sandbox's settings. Its record holds them, so fields are only ever added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The user's own notes, by key.
    pub labels: BTreeMap<String, String>,
    /// How fast it may work.
    pub limits: Limits,
    /// When it is removed.
    pub deadline: Option<SystemTime>,
    /// The host's addresses that are forwarded, each to a port of the guest's.
    pub published: Vec<(SocketAddrV4, u16)>,
    /// The directories that the user has shared. They are here to be shown: the manifest's are
    /// the ones that are served.
    pub shares: Vec<Share>,
    /// What its guest may reach through the user network.
    pub policy: Policy,
    /// Its place in a group.
    pub group: Option<Membership>,
    /// The names and hosts of its secrets.
    pub secrets: Vec<Binding>,
    /// What it was started from.
    pub origin: Option<Origin>,
    /// What a later VM of its needs to know of its builder.
    pub relaunch: Relaunch,
}

/// The stored form of `calve_sandbox::Limits`, which describes the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Limits {
    pub cpus: Option<f64>,
    pub disk_rate: Option<u64>,
    pub disk_iops: Option<u64>,
    pub network_rate: Option<u64>,
}

/// The stored form of `calve_sandbox::Origin`, which describes the variants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Origin {
    Rootfs {
        path: Text,
    },
    Image {
        reference: String,
    },
    Kernel {
        path: Text,
    },
    Snapshot {
        path: Text,
    },
    Url {
        url: String,
    },
    Fork {
        parent: String,
    },
    /// One that only a later release knows.
    #[serde(other)]
    Unknown,
}

/// A change to one setting. `None` removes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Of [`Limits::cpus`].
    Cpus(Option<f64>),
    /// Of [`Limits::disk_rate`].
    DiskRate(Option<u64>),
    /// Of [`Limits::disk_iops`].
    DiskIops(Option<u64>),
    /// Of [`Limits::network_rate`].
    NetworkRate(Option<u64>),
    /// Of the deadline, to this long after the change.
    TimeToLive(Option<Duration>),
    /// Of the label with this key.
    Label(String, Option<String>),
    /// Of [`Settings::policy`].
    Rules(RuleChanges),
}

impl Settings {
    /// These settings after `changes`, which are checked.
    pub fn with(mut self, changes: &[Change]) -> Result<Self> {
        for change in changes {
            match *change {
                Change::Cpus(cpus) => self.limits.cpus = cpus.map(check_cpus).transpose()?,
                Change::DiskRate(rate) => self.limits.disk_rate = check_rate(rate)?,
                Change::DiskIops(rate) => self.limits.disk_iops = check_rate(rate)?,
                Change::NetworkRate(rate) => self.limits.network_rate = check_rate(rate)?,
                Change::TimeToLive(time) => self.set_time_to_live(time),
                Change::Rules(ref rules) => self.policy = self.policy.with(rules)?,
                Change::Label(ref key, None) => drop(self.labels.remove(key)),
                Change::Label(ref key, Some(ref value)) => {
                    check_label(key, value)?;
                    self.labels.insert(key.clone(), value.clone());
                }
            }
        }
        if self.labels.len() > MAX_LABELS {
            return Err(Error::Config(format!("a sandbox has at most {MAX_LABELS} labels")));
        }
        Ok(self)
    }

    /// Moves the deadline to this long from now. A time too long for the clock is no deadline.
    pub fn set_time_to_live(&mut self, time: Option<Duration>) {
        self.deadline = time.and_then(|time| SystemTime::now().checked_add(time));
    }

    /// How long it is until the deadline, which is zero once that has passed.
    pub fn time_left(&self) -> Option<Duration> {
        Some(self.deadline?.duration_since(SystemTime::now()).unwrap_or_default())
    }

    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

fn check_cpus(cpus: f64) -> Result<f64> {
    if (MIN_CPUS..=MAX_CPUS).contains(&cpus) {
        return Ok(cpus);
    }
    Err(Error::Config(format!("a CPU limit is from {MIN_CPUS} to {MAX_CPUS} CPUs, not {cpus}")))
}

fn check_rate(rate: Option<u64>) -> Result<Option<u64>> {
    match rate {
        Some(0) => Err(Error::Config("a rate must be above zero".into())),
        rate => Ok(rate),
    }
}

fn check_label(key: &str, value: &str) -> Result<()> {
    let is_plain =
        |character: char| character.is_ascii_alphanumeric() || "-_./".contains(character);
    if !(1..=MAX_KEY_LEN).contains(&key.len()) || !key.chars().all(is_plain) {
        let start: String = key.chars().take(MAX_KEY_LEN).collect();
        return Err(Error::Config(format!(
            "a label's key has 1 to {MAX_KEY_LEN} letters, digits and `-_./`; {start:?} does not"
        )));
    }
    if value.len() > MAX_VALUE_LEN || value.contains(char::is_control) {
        return Err(Error::Config(format!(
            "the value of the label {key:?} may have up to {MAX_VALUE_LEN} bytes, and no control characters"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_change_that_cannot_be_kept_is_refused() {
        let label = |key: &str, value: &str| Change::Label(key.into(), Some(value.into()));
        let many = (0..=MAX_LABELS).map(|index| label(&index.to_string(), "")).collect();
        for changes in [
            vec![Change::Cpus(Some(f64::NAN))],
            vec![Change::Cpus(Some(0.001))],
            vec![Change::DiskIops(Some(0))],
            vec![label("", "a")],
            vec![label("a=b", "c")],
            vec![label("a", "\x1b[2J")],
            many,
        ] {
            assert!(matches!(Settings::default().with(&changes), Err(Error::Config(_))));
        }
    }

    #[test]
    fn a_later_releases_settings_are_read() {
        let later = json!({"origin": {"kind": "later", "more": 1}, "limits": {"later": 1}});
        let expected = Settings { origin: Some(Origin::Unknown), ..Settings::default() };
        assert_eq!(from_value::<Settings>(later).unwrap(), expected);
    }
}
