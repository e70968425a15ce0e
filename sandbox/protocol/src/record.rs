//! `record.json`: what a supervisor writes down about its sandbox, for any client to read.
//!
//! A detached sandbox outlives an upgrade, so any release may find a record. It only gains fields,
//! and those have defaults.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::manifest::Defaults;
use crate::settings::Settings;
use crate::stop::{Stop, StopReason};

/// All that is written down about a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    /// What a client shows of it.
    pub info: RecordedInfo,
    /// What its commands get unless they say otherwise.
    pub defaults: Defaults,
    /// Its cgroups. They are recorded before they are made, so that a crash cannot leak them.
    pub cgroups: Vec<PathBuf>,
    /// Those of a VM that is replacing its own, or that its own has replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_cgroups: Vec<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stop: Option<StopReason>,
}

/// The stored form of `calve_sandbox::Info`, which describes the fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RecordedInfo {
    pub name: String,
    pub started: SystemTime,
    pub stop_reason: Option<String>,
    pub is_detached: bool,
    pub exit_code: Option<i32>,
    pub vcpus: u8,
    pub memory_mib: u64,
    pub address: Option<Ipv4Addr>,
    /// It is 0 until the worker has been started.
    pub pid: u32,
    pub supervisor_pid: u32,
    pub uid: u32,
    pub warnings: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_from_pool: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ran_out_of_memory: bool,
    /// The sandbox's directory holds this, because a record cannot be written to a full disk.
    #[serde(skip)]
    pub waits_for_space: bool,
    /// Its saved state says this, so that a suspend takes effect in one step.
    #[serde(skip)]
    pub is_suspended: bool,
    /// When it last got a new VM, if it ever has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored: Option<SystemTime>,
    /// That is part of its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_supervisor_pid: Option<u32>,
    #[serde(default, skip_serializing_if = "Settings::is_default")]
    pub settings: Settings,
}

impl Record {
    /// The record of a sandbox that has not stopped.
    pub fn new(info: RecordedInfo, defaults: Defaults, cgroups: Vec<PathBuf>) -> Self {
        Self { info, defaults, cgroups, other_cgroups: Vec::new(), stop: None }
    }

    /// Every cgroup that may be left if its supervisor is killed.
    pub fn all_cgroups(&self) -> Vec<PathBuf> {
        [&self.cgroups[..], &self.other_cgroups].concat()
    }

    /// Whether its deadline has passed while it had no supervisor to remove it.
    pub fn has_expired_asleep(&self) -> bool {
        self.info.is_suspended && self.info.settings.time_left() == Some(Duration::ZERO)
    }

    /// Forgets that it has stopped.
    pub fn clear_stop(&mut self) {
        (self.info.stop_reason, self.stop) = (None, None);
    }

    /// Why it has stopped, if it has.
    pub fn stop(&self) -> Option<Stop> {
        let message = self.info.stop_reason.clone()?;
        // A supervisor of 0.1.0 records only the message.
        let reason = self.stop.clone().unwrap_or(StopReason::Unknown);
        Some(Stop { reason, message, console: String::new() })
    }

    /// Notes why it has stopped, unless a reason is there already.
    pub fn set_stopped(&mut self, reason: StopReason) {
        if self.info.stop_reason.is_none() {
            self.info.stop_reason = Some(reason.to_string());
            self.stop = Some(reason);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::stop::GuestExit;
    use crate::wire_error::WireError;

    fn first_release() -> Value {
        json!({
            "info": {
                "name": "w", "started": {"secs_since_epoch": 1, "nanos_since_epoch": 2},
                "stop_reason": "why", "is_detached": true, "exit_code": 3, "vcpus": 4,
                "memory_mib": 5, "address": "10.0.0.2", "pid": 6, "supervisor_pid": 7, "uid": 8,
                "warnings": ["w"],
            },
            "defaults": {"env": [["A", "b"]], "workdir": "/c", "user": "d"},
            "cgroups": ["/e"],
        })
    }

    #[test]
    fn the_first_releases_record_keeps_its_form_and_a_longer_one_is_read() {
        let mut later = first_release();
        (later["later"], later["info"]["later"]) = (json!(1), json!(1));
        assert_eq!(json!(from_value::<Record>(later).unwrap()), first_release());
    }

    #[test]
    fn another_releases_reason_for_a_stop_keeps_its_message() {
        let mut later = first_release();
        later["stop"] = json!({"kind": "later", "detail": 1});
        for json in [first_release(), later] {
            let stop = from_value::<Record>(json).unwrap().stop().unwrap();
            assert_eq!((stop.reason, &*stop.message), (StopReason::Unknown, "why"));
        }
    }

    #[test]
    fn a_reason_for_a_stop_is_read_back_with_its_type() {
        for reason in [
            StopReason::Guest { exit: GuestExit::Status(7) },
            StopReason::VmmFailed { error: WireError::Failed("the guest panicked".into()) },
            StopReason::Expired,
        ] {
            let mut record: Record = from_value(first_release()).unwrap();
            record.info.stop_reason = None;
            record.set_stopped(reason.clone());
            record.set_stopped(StopReason::SupervisorKilled);
            assert_eq!(from_value::<Record>(json!(record)).unwrap().stop().unwrap().reason, reason);
        }
    }
}
