//! Finds out why a sandbox has stopped.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use calve_home::Directory;
use calve_protocol::channel;
use calve_protocol::launch::Event;
use calve_protocol::stop::{GuestExit, Stop, StopReason};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{self, Error};

/// How long to wait for a supervisor to notice a stop, when nothing says that the VM has gone.
const NOTICE_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a VM whose connections have closed may take to go, on a busy host.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// How long to wait for the reason for a stop, after this failure to reach the agent.
pub(crate) fn timeout_after(error: &calve_agent::Error) -> Duration {
    use std::io::ErrorKind::ConnectionRefused;
    match error {
        // A VMM closes its sockets before its VM, which can take much longer.
        calve_agent::Error::Disconnected => TEARDOWN_TIMEOUT,
        calve_agent::Error::Host { cause, .. } if cause.kind() == ConnectionRefused => {
            TEARDOWN_TIMEOUT
        }
        _ => NOTICE_TIMEOUT,
    }
}

/// The owner's socket, on which the supervisor's last message says why the sandbox stopped.
#[derive(Debug)]
pub(crate) struct StopMessage {
    socket: Arc<UnixStream>,
    received: OnceLock<Stop>,
}

impl StopMessage {
    pub(crate) fn on(socket: &Arc<UnixStream>) -> Arc<Self> {
        Arc::new(Self { socket: socket.clone(), received: OnceLock::new() })
    }

    pub(crate) fn arrives_within(&self, time: Duration) -> bool {
        let timeout = Timespec::try_from(time).ok();
        let mut polled = [PollFd::new(&self.socket, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref()))
            .is_ok_and(|ready| ready > 0)
    }

    pub(crate) fn wait(&self) -> Stop {
        let receive = || match channel::receive(&self.socket) {
            Ok(Event::Stopped(stop)) => stop,
            _ => StopReason::SupervisorKilled.into(),
        };
        self.received.get_or_init(receive).clone()
    }
}

/// Can tell why one sandbox has stopped, and does not keep it alive.
#[derive(Debug)]
pub(crate) struct StopWatcher {
    pub(crate) name: String,
    pub(crate) directory: Arc<Directory>,
    /// Only the owner has it. Any other client reads the sandbox's record.
    pub(crate) message: Option<Arc<StopMessage>>,
    /// A VM that has started after this is not the one that the operation was using.
    pub(crate) since: SystemTime,
}

impl StopWatcher {
    /// The error for an operation that could not begin, if the sandbox has stopped.
    pub(crate) fn why_unreachable(&self) -> Option<Error> {
        self.why_unreachable_within(NOTICE_TIMEOUT)
    }

    pub(crate) fn why_unreachable_within(&self, timeout: Duration) -> Option<Error> {
        self.stop_within(timeout).map(|stop| has_stopped(&self.name, &stop))
    }

    /// The error for an operation that was cut off, if the sandbox stopped or lost its VM.
    pub(crate) fn why_disconnected(&self) -> Option<Error> {
        let deadline = Instant::now() + TEARDOWN_TIMEOUT;
        let stop = loop {
            if self.has_lost_its_vm() {
                return Some(Error::Interrupted(self.name.clone()));
            }
            if let Some(stop) = self.stop_within(NOTICE_TIMEOUT) {
                break stop;
            }
            if Instant::now() >= deadline {
                return None;
            }
        };
        let message = describe(&self.name, &stop);
        Some(match stop.reason {
            StopReason::Guest { exit } => Error::GuestEnded { exit: exit.to_exit(), message },
            _ => stopped(&stop, message),
        })
    }

    fn has_lost_its_vm(&self) -> bool {
        let record = self.directory.current_record().ok().flatten();
        record.is_some_and(|it| it.info.is_suspended || it.info.restored > Some(self.since))
    }

    fn stop_within(&self, timeout: Duration) -> Option<Stop> {
        match &self.message {
            Some(message) => message.arrives_within(timeout).then(|| message.wait()),
            None => self.recorded_stop(Instant::now() + timeout),
        }
    }

    fn recorded_stop(&self, deadline: Instant) -> Option<Stop> {
        loop {
            let stop = match self.directory.current_record().ok()? {
                Some(record) => record.stop(),
                None => Some(StopReason::Removed.into()),
            };
            if stop.is_some() || Instant::now() >= deadline {
                return stop;
            }
            std::thread::sleep(NOTICE_TIMEOUT / 10);
        }
    }
}

fn describe(name: &str, stop: &Stop) -> String {
    format!("the sandbox {name:?} has stopped: {stop}")
}

/// The error for an operation on a sandbox that had stopped before it.
pub(crate) fn has_stopped(name: &str, stop: &Stop) -> Error {
    stopped(stop, describe(name, stop))
}

fn stopped(stop: &Stop, message: String) -> Error {
    Error::Stopped { reason: error::StopReason::of(&stop.reason), message }
}

/// The error for a sandbox that stopped before it took commands. `hint` is about its kernel.
pub(crate) fn did_not_start(stop: &Stop, hint: &str) -> Error {
    // Only a kernel that ran has lines on its console.
    let hint = if stop.console.is_empty() { "" } else { hint };
    let message = format!("the sandbox did not start: {stop}{hint}");
    match stop.reason {
        StopReason::OwnerLeft => Error::StartTimedOut(message),
        // The agent reboots if it cannot set the guest up, as when a driver is missing.
        StopReason::Guest { exit: GuestExit::Reboot } => stopped(stop, message),
        StopReason::Guest { exit } => Error::GuestEnded { exit: exit.to_exit(), message },
        _ => stopped(stop, message),
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_refused_connection_waits_for_the_teardown_and_a_lack_of_fds_does_not() {
        let after = |errno: Errno| {
            timeout_after(&calve_agent::Error::Host {
                operation: "connect".into(),
                cause: errno.into(),
            })
        };
        assert_eq!(after(Errno::CONNREFUSED), TEARDOWN_TIMEOUT);
        assert_eq!(after(Errno::MFILE), NOTICE_TIMEOUT);
    }
}
