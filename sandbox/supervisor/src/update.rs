//! Changes the settings and the name of a sandbox that runs.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use calve_home::Registry;
use calve_jailer::cgroup;
use calve_protocol::manifest::NetworkKind;
use calve_protocol::network::NetRequest;
use calve_protocol::network::policy::{self, Policy};
use calve_protocol::settings::{Change, Settings};
use calve_protocol::worker::{Event, Task};
use calve_protocol::{Error, Result, lock};

use crate::running::Running;

/// Makes all of the changes, or none.
pub(crate) fn update(running: &Running<'_>, changes: &[Change]) -> Result<()> {
    let is_limit = |change: &Change| !matches!(change, Change::TimeToLive(_) | Change::Label(..));
    // A deadline must not pass while its change waits for a snapshot to end.
    if !changes.iter().any(is_limit) {
        return store(running, changes);
    }
    let tasks = lock(&running.tasks);
    let old = running.record().info.settings.clone();
    let new = old.clone().with(changes)?;
    enforce(running, &tasks, &old, &new)
        .and_then(|()| store(running, changes))
        .inspect_err(|_| drop(enforce(running, &tasks, &new, &old)))
}

fn store(running: &Running<'_>, changes: &[Change]) -> Result<()> {
    let mut record = running.record();
    let mut changed = record.clone();
    changed.info.settings = changed.info.settings.with(changes)?;
    running.directory.write_record(&changed)?;
    *record = changed;
    Ok(())
}

fn enforce(
    running: &Running<'_>,
    tasks: &UnixStream,
    old: &Settings,
    new: &Settings,
) -> Result<()> {
    if old.policy != new.policy {
        set_policy(running, &new.policy)?;
    }
    let (old, new) = (old.limits, new.limits);
    if old.cpus != new.cpus {
        let cgroups = running.record().cgroups.clone();
        limit_cpu(&cgroups, running.manifest.vcpus, new.cpus)?;
    }
    match running.ask(tasks, &Task::LimitRates(new))? {
        Event::Limited => Ok(()),
        _ => Err(Error::UnexpectedAnswer),
    }
}

fn set_policy(running: &Running<'_>, policy: &Policy) -> Result<()> {
    match &running.network {
        Some(network) if running.manifest.network == NetworkKind::User => {
            network.ask(&NetRequest::SetPolicy(policy.clone()))
        }
        _ => Err(policy::needs_user_network()),
    }
}

/// Limits a VMM to this much CPU time or, if that is less, to what every VMM of its size gets.
pub(crate) fn limit_cpu(cgroups: &[PathBuf], vcpus: u8, cpus: Option<f64>) -> Result<()> {
    let most = crate::limits::max_cpus(vcpus) as f64;
    if cgroup::set_cpu_limit(cgroups, cpus.map_or(most, |cpus| cpus.min(most)))? || cpus.is_none() {
        return Ok(());
    }
    Err(Error::Config(
        "a CPU limit needs a cgroup with the cpu controller, and this sandbox has none; it must be \
         jailed, and `calve doctor` says what this host lacks"
            .into(),
    ))
}

pub(crate) fn rename(running: &Running<'_>, name: &str) -> Result<()> {
    Registry::of(running.directory)?.rename_live(running.directory, &mut running.record(), name)
}
