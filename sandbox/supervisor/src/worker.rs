//! The worker's process, as its supervisor sees it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use calve_protocol::stop::{StopReason, WorkerExit};
use calve_protocol::{During, Result, channel};
use calve_worker::Worker;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions};

/// A thread that takes longer to stop is waiting for a disk, or is being traced.
const STOP_TIMEOUT: Duration = Duration::from_millis(100);

/// A running worker. Dropping it kills it.
pub(crate) struct WorkerProcess {
    pid: Pid,
    pidfd: OwnedFd,
    /// Where its last message arrives.
    exit: UnixStream,
}

impl WorkerProcess {
    /// Forks it. This process is fresh and has one thread, and an `exec` would add a fifth to the
    /// time of a restore.
    pub(crate) fn fork(mut worker: Worker<'_>, exit: UnixStream) -> Result<Self> {
        let Some(pid) = calve_jailer::fork(false, &mut worker.cgroups)? else { worker.run() };
        let pid = Pid::from_raw(pid as i32).expect("a child's pid is positive");
        let pidfd = process::pidfd_open(pid, PidfdFlags::empty()).during(|| "watch the VMM")?;
        Ok(Self { pid, pidfd, exit })
    }

    pub(crate) fn id(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    /// It becomes readable when the worker has exited.
    pub(crate) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Waits for this long, unless it exits sooner.
    pub(crate) fn exits_within(&self, time: Duration) -> bool {
        let timeout = Timespec::try_from(time).ok();
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], timeout.as_ref()) == Ok(1)
    }

    /// Stops all its threads, which it cannot refuse, and returns whether they have stopped.
    pub(crate) fn stop(&self) -> bool {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::STOP);
        let options = WaitIdOptions::STOPPED
            | WaitIdOptions::EXITED
            | WaitIdOptions::NOWAIT
            | WaitIdOptions::NOHANG;
        let (deadline, mut pause) = (Instant::now() + STOP_TIMEOUT, Duration::from_micros(10));
        while Instant::now() < deadline {
            match process::waitid(WaitId::PidFd(self.pidfd()), options) {
                Ok(None) => std::thread::sleep(pause),
                status => return status.is_ok_and(|status| status.is_some_and(|it| it.stopped())),
            }
            pause *= 2;
        }
        false
    }

    /// Undoes [`Self::stop`].
    pub(crate) fn resume(&self) {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::CONT);
    }

    /// Interrupts all its threads for good. The kernel takes much longer to free its VM and its RAM.
    pub(crate) fn kill(&self) {
        let _ = process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Kills it if it still runs, waits for it, and says how it ended.
    pub(crate) fn end(&self) -> StopReason {
        self.kill();
        let waited = retry_on_intr(|| process::waitpid(Some(self.pid), WaitOptions::empty()));
        // With the socket shut, a hostile worker cannot leave this waiting for the rest of a message.
        let _ = self.exit.shutdown(std::net::Shutdown::Read);
        if let Ok(exit) = channel::receive::<WorkerExit>(&self.exit) {
            return exit.into();
        }
        let status = waited.ok().flatten().map(|(_, status)| status);
        match status.and_then(|status| status.exit_status()) {
            Some(status) => StopReason::VmmExited { status: status as u8 },
            None => {
                let signal = status.and_then(|status| status.terminating_signal());
                StopReason::VmmKilled { signal: signal.unwrap_or(libc::SIGKILL) }
            }
        }
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        // This fails if it has been waited for.
        if process::pidfd_send_signal(&self.pidfd, Signal::KILL).is_ok() {
            self.end();
        }
    }
}
