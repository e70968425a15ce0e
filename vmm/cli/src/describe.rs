//! A sandbox as `ps`, `inspect` and `wait` print it, and the flags that choose among sandboxes.

use std::net::SocketAddrV4;
use std::path::Path;
use std::time::SystemTime;

use calve_sandbox::{Info, Origin, StopReason};
use clap::builder::PossibleValuesParser;
use serde_json::{Value, json};

const DISK_FULL: &str = "the host's disk is full";

#[derive(clap::Args)]
pub(crate) struct Filter {
    /// Only those with this label, or with this value for it. If repeated, all must match
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
    /// Only the members of the group on this private network
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    /// Only those in this state. If repeated, any may match
    #[arg(long, value_parser = PossibleValuesParser::new(["running", "paused", "suspended", "stopped", "expired"]))]
    pub(crate) state: Vec<String>,
}

impl Filter {
    pub(crate) fn admits(&self, info: &Info) -> bool {
        let has_label = |label: &String| match label.split_once('=') {
            Some((key, value)) => info.labels.get(key).is_some_and(|own| own == value),
            None => info.labels.contains_key(label),
        };
        self.label.iter().all(has_label)
            && (self.network.is_none() || self.network == info.group)
            && (self.state.is_empty() || self.state.iter().any(|it| it == state(info)))
    }
}

pub(crate) fn state(info: &Info) -> &'static str {
    match info.stop {
        Some(StopReason::Expired) => "expired",
        Some(_) => "stopped",
        None if info.is_suspended => "suspended",
        None if info.waits_for_space => "paused",
        None => "running",
    }
}

/// The state with its reason, for people.
pub(crate) fn state_text(info: &Info) -> String {
    match (reason(info), info.exit_code) {
        (Some(reason), _) => format!("{}: {reason}", state(info)),
        (None, Some(_)) if info.ran_out_of_memory => {
            format!("{}; its command was killed for lack of memory in the guest", state(info))
        }
        (None, Some(code)) => format!("{}; its command exited with {code}", state(info)),
        (None, None) => state(info).into(),
    }
}

fn reason(info: &Info) -> Option<&str> {
    info.stop_reason.as_deref().or(info.waits_for_space.then_some(DISK_FULL))
}

/// The same as [`reason`], for programs.
fn cause(info: &Info) -> Option<&'static str> {
    let Some(stop) = &info.stop else { return info.waits_for_space.then_some("host_disk_full") };
    Some(match stop {
        StopReason::Guest(_) => "guest_ended",
        StopReason::Removed => "removed",
        StopReason::Expired => "expired",
        StopReason::HostOutOfMemory => "host_out_of_memory",
        StopReason::VmmFailed => "vmm_failed",
        StopReason::VmmKilled(_) => "vmm_killed",
        StopReason::SupervisorKilled => "supervisor_killed",
        _ => "unknown",
    })
}

pub(crate) fn port_to_json((host, guest_port): &(SocketAddrV4, u16)) -> Value {
    json!({"address": host.ip(), "port": host.port(), "guest_port": guest_port})
}

pub(crate) fn to_json(info: &Info) -> Value {
    let is_running = info.stop_reason.is_none() && !info.is_suspended;
    let seconds = |time: SystemTime| {
        time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
    };
    let ports = info.published.iter().map(port_to_json);
    let shares = info.shares.iter().map(|share| {
        let (host, guest) = (share.host.to_string_lossy(), share.guest.to_string_lossy());
        json!({"host": host, "guest": guest, "read_only": share.is_read_only})
    });
    let secrets = info.secrets.iter().map(|(name, host)| json!({"name": name, "host": host}));
    json!({
        "name": info.name,
        "id": info.id(),
        "state": state(info),
        "reason": reason(info),
        "cause": cause(info),
        "exit_code": info.exit_code,
        "out_of_memory": info.ran_out_of_memory,
        "detached": info.is_detached,
        "started": seconds(info.started),
        "deadline": info.deadline.map(seconds),
        "cpus": info.vcpus,
        "memory_mib": info.memory_mib,
        "limits": {
            "cpus": info.limits.cpus,
            "disk_rate": info.limits.disk_rate,
            "disk_iops": info.limits.disk_iops,
            "net_rate": info.limits.network_rate,
        },
        "labels": info.labels,
        "source": source(info).map(|(kind, name)| json!({"kind": kind, "name": name})),
        "address": info.address,
        "group": info.group,
        "hostname": info.hostname,
        "allow": info.allowed,
        "deny": info.denied,
        "ports": ports.collect::<Value>(),
        "shares": shares.collect::<Value>(),
        "secrets": secrets.collect::<Value>(),
        "pid": is_running.then_some(info.pid),
        "supervisor_pid": is_running.then_some(info.supervisor_pid),
        "uid": info.uid,
    })
}

fn source(info: &Info) -> Option<(&'static str, String)> {
    let lossy = |path: &Path| path.to_string_lossy().into_owned();
    Some(match info.origin.as_ref()? {
        Origin::Rootfs(path) => ("rootfs", lossy(path)),
        Origin::Image(reference) => ("image", reference.clone()),
        Origin::Kernel(path) => ("kernel", lossy(path)),
        Origin::Snapshot(path) => ("snapshot", lossy(path)),
        Origin::Url(url) => ("url", url.clone()),
        Origin::Fork(parent) => ("fork", parent.clone()),
        _ => return None,
    })
}

/// What only `ps --wide` and `inspect` show, each as a line of text.
pub(crate) struct Details {
    pub(crate) time_left: String,
    pub(crate) ports: String,
    pub(crate) shares: String,
    pub(crate) source: String,
    pub(crate) labels: String,
}

impl Details {
    pub(crate) fn of(info: &Info) -> Self {
        let deadline = info.deadline.filter(|_| info.stop.is_none());
        let time_left = deadline.map(|it| it.duration_since(SystemTime::now()).unwrap_or_default());
        let shares = info.shares.iter().map(|share| {
            let suffix = if share.is_read_only { ":ro" } else { "" };
            format!("{}:{}{suffix}", share.host.display(), share.guest.display())
        });
        Self {
            time_left: list(time_left.map(crate::output::table::duration)),
            ports: list(info.published.iter().map(|(host, guest)| format!("{host}:{guest}"))),
            shares: list(shares),
            source: list(source(info).map(|(kind, name)| format!("{kind} {name}"))),
            labels: list(info.labels.iter().map(|(key, value)| format!("{key}={value}"))),
        }
    }
}

/// The items on one line, or `-` if there are none.
pub(crate) fn list(items: impl IntoIterator<Item = String>) -> String {
    let text = Vec::from_iter(items).join(", ").replace(char::is_control, "\u{fffd}");
    if text.is_empty() { "-".into() } else { text }
}
