//! Watches and changes a sandbox that exists: its usage, its settings, its name and its end.

use std::io;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use calve_protocol::channel;
use calve_protocol::control::{Reply, Request};
use calve_protocol::settings::Settings;
use calve_protocol::usage;
use serde::de::IgnoredAny;

use crate::connection::deadline_after;
use crate::error::from_protocol;
use crate::home::check_name;
use crate::{Error, Home, Info, Result, Sandbox, StopReason, Update};

/// A supervisor that takes longer to measure its sandbox has been stopped, or its VMM has.
const USAGE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What a sandbox uses of the host. The totals count from the start of its VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The CPU time of the guest and its devices, in steps of 10 ms.
    pub cpu_time: Duration,
    /// The memory that is its own, in RAM or in swap.
    pub memory_bytes: u64,
    /// The memory that it maps from files, such as its snapshot, and shares with other clones.
    pub shared_memory_bytes: u64,
    /// The disk space that its writes take.
    pub disk_bytes: u64,
    /// All that the guest has read from its root disk.
    pub disk_read_bytes: u64,
    /// All that the guest has written to its root disk.
    pub disk_written_bytes: u64,
    /// All that the guest has received from its network.
    pub network_received_bytes: u64,
    /// All that the guest has sent to its network.
    pub network_sent_bytes: u64,
}

/// How full a guest is, as its own kernel sees it. A hostile guest can make these figures up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GuestUsage {
    /// The RAM that its kernel manages.
    pub memory_total_bytes: u64,
    /// The RAM that its programs could still get.
    pub memory_available_bytes: u64,
    /// The size of its root file system.
    pub disk_total_bytes: u64,
    /// How much more any user can write there.
    pub disk_available_bytes: u64,
    /// How many processes it has killed for lack of memory, if its kernel counts them.
    pub oom_kills: Option<u64>,
    /// Its page cache, with the files of any tmpfs.
    pub memory_cached_bytes: u64,
    /// How much of its root file system is in use.
    pub disk_used_bytes: u64,
}

impl Sandbox {
    /// What it uses of the host. The guest is not disturbed, and need not answer.
    pub fn usage(&self) -> Result<Usage> {
        fn receive(supervisor: &UnixStream) -> io::Result<Reply<usage::Usage>> {
            supervisor.set_read_timeout(Some(USAGE_TIMEOUT))?;
            channel::receive(supervisor)
        }
        let usage = self.connection.request_with(&Request::Usage, receive)?;
        Ok(Usage {
            cpu_time: usage.cpu_time,
            memory_bytes: usage.memory_bytes,
            shared_memory_bytes: usage.shared_memory_bytes,
            disk_bytes: usage.disk_bytes,
            disk_read_bytes: usage.traffic.disk_read_bytes,
            disk_written_bytes: usage.traffic.disk_written_bytes,
            network_received_bytes: usage.traffic.received_bytes,
            network_sent_bytes: usage.traffic.sent_bytes,
        })
    }

    /// Asks the guest how full its memory and its disk are.
    pub fn guest_usage(&self, timeout: Option<Duration>) -> Result<GuestUsage> {
        let usage = self.connection.agent().usage(deadline_after(timeout));
        let usage = usage.map_err(|error| self.connection.agent_error(error))?;
        Ok(GuestUsage {
            memory_total_bytes: usage.memory_total,
            memory_available_bytes: usage.memory_available,
            disk_total_bytes: usage.disk_total,
            disk_available_bytes: usage.disk_available,
            oom_kills: usage.oom_kills,
            memory_cached_bytes: usage.memory_cached,
            disk_used_bytes: usage.disk_used,
        })
    }

    /// Changes its limits, its deadline or its labels. If it fails, nothing has changed.
    ///
    /// ```no_run
    /// # use calve_sandbox::{Home, Update};
    /// let sandbox = Home::from_env()?.open("agent")?;
    /// sandbox.update(&Update::new().cpu_limit(0.5).time_to_live(None))?;
    /// # Ok::<(), calve_sandbox::Error>(())
    /// ```
    pub fn update(&self, update: &Update) -> Result<()> {
        // JSON would turn a limit that is not a number into no limit.
        Settings::default().with(&update.0).map_err(from_protocol)?;
        self.connection.request::<IgnoredAny>(&Request::Update(update.0.clone())).map(drop)
    }

    /// Gives it another name, even if it has stopped. Its [id](Info::id) and the guest's hostname
    /// stay, and other handles to it keep working.
    pub fn rename(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        let registry = self.home.registry()?;
        if !registry.rename_if_dead(&self.connection.directory, name).map_err(from_protocol)? {
            self.connection.request::<IgnoredAny>(&Request::Rename { name: name.into() })?;
        }
        self.connection.record.info.name = name.into();
        Ok(())
    }

    /// Waits until the main process of a detached sandbox has ended, or the sandbox has stopped or
    /// been removed. The result's [exit code](Info::exit_code) and [reason](Info::stop) say which.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Info> {
        let (deadline, mut interval) = (deadline_after(timeout), Duration::from_millis(1));
        loop {
            let info = self.info();
            if info.exit_code.is_some() || info.stop.is_some() {
                return Ok(self.home.explain_removal(info));
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Err(Error::TimedOut);
            }
            std::thread::sleep(interval);
            interval = (interval * 2).min(MAX_POLL_INTERVAL);
        }
    }
}

impl Home {
    /// The detached sandboxes that were removed within the last day because their time to live had
    /// passed, oldest first. Of those that had one name, only the last is remembered.
    pub fn list_expired(&self) -> Result<Vec<Info>> {
        let mut all: Vec<_> = self.registry()?.expired().list().into_iter().map(Info::of).collect();
        all.sort_by_key(|info| info.started);
        Ok(all)
    }

    /// What is known about a sandbox, by the same name as [`Self::open`] takes. It also knows those
    /// that have [expired](Self::list_expired).
    pub fn info(&self, name: &str) -> Result<Info> {
        match self.open(name) {
            Err(Error::NotFound(bare)) => {
                let expired = self.registry()?.expired().find(&bare).map(Info::of);
                let is_meant =
                    |info: &Info| name == bare || name == format!("{bare}@{}", info.id());
                expired.filter(is_meant).ok_or(Error::NotFound(bare))
            }
            opened => Ok(opened?.info()),
        }
    }

    /// A sandbox's record goes with it, so one that expired looks like any that was removed.
    fn explain_removal(&self, info: Info) -> Info {
        if info.stop != Some(StopReason::Removed) {
            return info;
        }
        let expired = self.list_expired().unwrap_or_default();
        expired.into_iter().find(|expired| expired.id() == info.id()).unwrap_or(info)
    }
}
