//! A process or thread as `/proc` shows it.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use crate::expect::eventually;
use crate::files::names_in;

/// A process that a test started, or one of its threads.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    adopted: Option<OwnedFd>,
}

impl Process {
    /// Refers to a process that something else will end.
    pub fn of(pid: u32) -> Self {
        Self { pid, adopted: None }
    }

    /// Takes ownership of a process that is not the test's child. Dropping this kills it.
    pub fn adopt(pid: u32) -> Result<Self> {
        Ok(Self { pid, adopted: Some(pidfd_open(to_pid(pid)?, PidfdFlags::empty())?) })
    }

    /// Its id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The path of one of its files.
    pub fn path(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.pid).into()
    }

    /// The text of one of its files.
    pub fn read(&self, file: &str) -> Result<String> {
        fs::read_to_string(self.path(file)).with_context(|| format!("{:?}", self.path(file)))
    }

    /// The row of `file` that begins with `label`, without the label, with single spaces.
    pub fn row(&self, file: &str, label: &str) -> Result<String> {
        let text = self.read(file)?;
        let row = text.lines().find_map(|row| row.strip_prefix(label));
        let row = row.with_context(|| format!("{file} has no {label}"))?;
        Ok(row.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    /// A field of its `status`.
    pub fn status(&self, field: &str) -> Result<String> {
        self.row("status", &format!("{field}:"))
    }

    /// A size in its `status`, such as `VmRSS`.
    pub fn kib(&self, field: &str) -> Result<u64> {
        Ok(self.status(field)?.trim_end_matches(" kB").parse()?)
    }

    /// Its namespace of one kind, such as `mnt`.
    pub fn namespace(&self, kind: &str) -> Result<PathBuf> {
        Ok(fs::read_link(self.path("ns").join(kind))?)
    }

    /// What its fds refer to.
    pub fn fds(&self) -> Result<Vec<PathBuf>> {
        let numbers = names_in(self.path("fd"))?;
        Ok(numbers.iter().flat_map(|number| fs::read_link(self.path("fd").join(number))).collect())
    }

    /// Waits for it to have a child of this name, which the child gives itself once it runs.
    pub fn child(&self, name: &str) -> Result<Self> {
        let is_it = |process: &Self| {
            process.status("PPid").is_ok_and(|parent| parent.parse() == Ok(self.pid))
                && process.status("Name").is_ok_and(|own| own == name)
        };
        let mut found = None;
        eventually(&format!("there is a child {name}"), || {
            found = names_in("/proc")?.iter().flat_map(|id| id.parse()).map(Self::of).find(is_it);
            Ok(found.is_some())
        })?;
        found.context("no such child")
    }

    /// All its threads.
    pub fn threads(&self) -> Result<Vec<Self>> {
        names_in(self.path("task"))?.iter().map(|id| Ok(Self::of(id.parse()?))).collect()
    }

    /// Waits for a thread to have this name, which it gives itself once it runs.
    pub fn thread(&self, name: &str) -> Result<Self> {
        let mut found = None;
        eventually(&format!("there is a thread {name}"), || {
            let has_name = |thread: &Self| thread.status("Name").is_ok_and(|own| own == name);
            found = self.threads()?.into_iter().find(has_name);
            Ok(found.is_some())
        })?;
        found.context("no such thread")
    }

    /// Waits until no thread has run for 20 polls in a row. It times out if a thread spins.
    pub fn await_idle(&self) -> Result<()> {
        let (mut last, mut idle_polls) = (Vec::new(), 0);
        eventually("every thread sleeps", || {
            let activity = |thread: &Self| {
                Ok((thread.status("State")?, thread.status("voluntary_ctxt_switches")?))
            };
            let now = self.threads()?.iter().map(activity).collect::<Result<Vec<_>>>()?;
            let is_quiet = now == last && now.iter().all(|(state, _)| !state.starts_with('R'));
            idle_polls = if is_quiet { idle_polls + 1 } else { 0 };
            last = now;
            Ok(idle_polls == 20)
        })
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(match &self.adopted {
            Some(pidfd) => pidfd_send_signal(pidfd, signal),
            None => kill_process(to_pid(self.pid)?, signal),
        }?)
    }

    /// Waits for an adopted process to end.
    pub fn await_end(&self) -> Result<()> {
        let pidfd = self.adopted.as_ref().context("the process was not adopted")?;
        eventually("the process ends", || {
            Ok(poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default()))? == 1)
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.adopted.is_some() {
            let _ = self.signal(Signal::KILL).and_then(|()| self.await_end());
        }
    }
}

fn to_pid(pid: u32) -> Result<Pid> {
    Pid::from_raw(pid.try_into()?).context("0 is no pid")
}
