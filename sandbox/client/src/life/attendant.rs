//! The attendant: a process that suspends a sandbox when it is idle, and wakes it for a connection.
//!
//! A supervisor cannot do either, because it may neither run a program nor use the network. So this
//! is an ordinary client, and only a sandbox that needs one has one.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use calve_home::Directory;
use calve_home::saved::SavedStates;
use calve_protocol::control::{Activity, Request};
use calve_protocol::record::Record;

use super::doorway::{self, Doorway};
use super::suspend::suspend;
use super::transition::current_record;
use crate::error::{During, from_protocol};
use crate::{Home, Info, Result, Sandbox};

/// The attendant holds the lock on it.
const LOCK: &str = "attendant";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// For ports that have to be bound anew, and are not free yet.
const FIRST_RETRY: Duration = Duration::from_millis(2);
/// A guest that uses more than this part of a CPU is at work.
const BUSY_CPUS: f64 = 0.1;

/// What a sandbox had done when it was last looked at.
struct Sample {
    taken: Instant,
    activity: Activity,
    cpu_time: Duration,
    idle_since: Instant,
}

fn needs_attendant(record: &Record) -> bool {
    let info = &record.info;
    let needs = match info.is_suspended {
        true => !info.settings.published.is_empty(),
        false => info.settings.relaunch.idle_timeout.is_some(),
    };
    needs && info.is_detached && info.stop_reason.is_none()
}

impl Home {
    pub(super) fn start_attendant(&self, directory: &Directory, record: &Record) -> Result<()> {
        if !needs_attendant(record) || try_lock(directory)?.is_none() {
            return Ok(());
        }
        let (info, program) = (Info::of(record.clone()), self.find_program());
        let mut command = Command::new(&program);
        command.arg0("calve").args(["attend", &format!("{}@{}", info.name, info.id())]);
        if self.state == self.cache {
            command.env("CALVE_HOME", &self.state);
        }
        for secret in &record.info.settings.secrets {
            command.env_remove(&secret.name);
        }
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let status = command.status().during(|| format!("run {program:?}"))?;
        if !status.success() {
            log::warn!("{:?} will not be suspended or woken by itself: {status}", info.name);
        }
        Ok(())
    }
}

impl Sandbox {
    /// Starts an attendant, if the sandbox needs one and has none.
    pub(crate) fn start_attendant(&self) -> Result<()> {
        let idle_timeout = self.connection.record.info.settings.relaunch.idle_timeout;
        if idle_timeout.is_none() && !self.connection.directory.is_suspended() {
            return Ok(());
        }
        match self.current_record() {
            Some(record) => self.home.start_attendant(&self.connection.directory, &record),
            None => Ok(()),
        }
    }

    /// Keeps other clients from restoring the sandbox, and frees its ports if it is suspended.
    pub(crate) fn lock_for_removal(&self) -> Result<Option<SavedStates>> {
        let states = SavedStates::open(&self.connection.directory).map_err(from_protocol)?;
        let states = states.map(SavedStates::locked).transpose().map_err(from_protocol)?;
        states.iter().flat_map(doorway::borrow).for_each(|listener| listener.close());
        Ok(states)
    }

    /// Suspends the sandbox [when it is idle](crate::Builder::idle_suspend), and resumes it for a
    /// connection to a published port, for as long as either can happen.
    ///
    /// calve runs this in a background process whenever it is needed, and then it returns at once
    /// here. That process does not outlast a restart of the host, after which you can call this.
    pub fn attend(&self) -> Result<()> {
        // Whoever found the lock taken relies on the holder to look again after letting go.
        while self.current_record().as_ref().is_some_and(needs_attendant) {
            let Some(_lock) = try_lock(&self.connection.directory)? else { break };
            let (mut sample, mut doorway, mut retry) = (None, None, FIRST_RETRY);
            while let Some(record) = self.current_record().filter(needs_attendant) {
                if !record.info.is_suspended {
                    (doorway, retry) = (None, FIRST_RETRY);
                    sample = self.watch_for_idleness(&record, sample, &mut doorway);
                } else if self.mind_the_ports(&mut doorway).is_err() {
                    thread::sleep(retry);
                    retry = (retry * 2).min(CHECK_INTERVAL);
                }
            }
        }
        Ok(())
    }

    fn current_record(&self) -> Option<Record> {
        current_record(&self.connection.directory, self.name()).ok()
    }

    /// Wakes the sandbox if a connection waits. Otherwise it holds the ports until one does, or
    /// until another client has used them and may have changed them.
    fn mind_the_ports(&self, doorway: &mut Option<Doorway>) -> Result<()> {
        let mut transition = self.transition()?;
        if !transition.record.info.is_suspended {
            return Ok(());
        }
        *doorway = transition.open_doorway(Vec::new())?;
        let Some(doorway) = doorway else { return Ok(()) };
        if doorway.has_callers() {
            return transition.wake().inspect_err(|_| doorway.turn_callers_away());
        }
        drop(transition);
        let is_suspended = || self.current_record().is_some_and(|record| record.info.is_suspended);
        while !doorway.is_needed_within(CHECK_INTERVAL) && is_suspended() {}
        Ok(())
    }

    /// Takes the next sample, and suspends the sandbox if it has been idle for long enough.
    fn watch_for_idleness(
        &self,
        record: &Record,
        last: Option<Sample>,
        doorway: &mut Option<Doorway>,
    ) -> Option<Sample> {
        let timeout = record.info.settings.relaunch.idle_timeout?;
        let interval = (timeout / 4).clamp(CHECK_INTERVAL / 4, 15 * CHECK_INTERVAL);
        let due = Instant::now() + interval;
        // If someone else suspends it, they hold its ports until this process takes them.
        let pause = CHECK_INTERVAL / if record.info.settings.published.is_empty() { 1 } else { 20 };
        while Instant::now() < due {
            thread::sleep((due - Instant::now()).min(pause));
            self.current_record().filter(|record| !record.info.is_suspended)?;
        }
        let activity: Activity = self.connection.request(&Request::Activity).ok()?;
        let (taken, cpu_time) = (Instant::now(), self.usage().ok()?.cpu_time);
        let has_been_idle = |last: &Sample| {
            let allowed = (taken - last.taken).mul_f64(BUSY_CPUS);
            (last.activity, activity.connections) == (activity, 0)
                && cpu_time.checked_sub(last.cpu_time).is_some_and(|used| used <= allowed)
        };
        let idle_since = last.filter(has_been_idle).map_or(taken, |last| last.idle_since);
        if taken > idle_since && taken - idle_since >= timeout {
            let transition = self.transition().ok().filter(|it| !it.record.info.is_suspended)?;
            *doorway = transition.open_doorway(Vec::new()).ok().flatten();
            // If that fails, as on a full disk, the sandbox runs on and the time starts again.
            let _ = suspend(transition, Some(activity), false);
            return None;
        }
        Some(Sample { taken, activity, cpu_time, idle_since })
    }
}

/// Returns `None` if the sandbox has an attendant.
fn try_lock(directory: &Directory) -> Result<Option<File>> {
    let states = SavedStates::create(directory).map_err(from_protocol)?;
    let file = File::options().append(true).create(true).open(states.file(LOCK));
    let file = file.during(|| format!("write to {:?}", directory.path))?;
    Ok(file.try_lock().is_ok().then_some(file))
}
