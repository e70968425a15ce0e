//! A process's output and exit, one event at a time.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use calve_agent::{Event, ExitCause};

use crate::connection::deadline_after;
use crate::error::{During, from_agent};
use crate::stop_watcher::StopWatcher;
use crate::{Error, Result};

/// What a process did next.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProcessEvent {
    /// It wrote to its standard output, or to its terminal.
    Stdout(Vec<u8>),
    /// It wrote to its standard error.
    Stderr(Vec<u8>),
    /// It ended. This comes after all of its output.
    Exit(ProcessExit),
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessExit {
    /// Its exit code, or the signal that ended it.
    pub status: ExitStatus,
    /// The guest's kernel killed it for lack of memory, or killed a child of it, whereupon it exited
    /// with 137 as a shell does.
    pub is_out_of_memory: bool,
    /// It was ended at its [timeout](crate::Command::timeout), whatever its status says.
    pub has_timed_out: bool,
}

/// The events of one process.
///
/// To serve many from one thread, put them in a [`WaitSet`](crate::WaitSet). With an event loop of
/// your own, call [`try_next`](Self::try_next) until it returns `None`, and then wait until the fd
/// is readable or the [deadline](Self::deadline) has passed.
#[derive(Debug)]
pub struct ProcessEvents {
    pub(crate) process: calve_agent::Process,
    deadline: Option<Instant>,
    stop_watcher: StopWatcher,
}

impl ProcessExit {
    pub(crate) fn new(status: i32, cause: Option<ExitCause>) -> Self {
        Self {
            status: ExitStatus::from_raw(status),
            is_out_of_memory: cause == Some(ExitCause::OutOfMemory),
            has_timed_out: cause == Some(ExitCause::TimedOut),
        }
    }
}

impl ProcessEvent {
    pub(crate) fn new(event: Event, cause: Option<ExitCause>) -> Self {
        match event {
            Event::Stdout(bytes) => Self::Stdout(bytes),
            Event::Stderr(bytes) => Self::Stderr(bytes),
            Event::Exit(status) => Self::Exit(ProcessExit::new(status, cause)),
        }
    }
}

impl ProcessEvents {
    pub(crate) fn new(
        process: calve_agent::Process,
        deadline: Option<Instant>,
        stop_watcher: StopWatcher,
    ) -> Self {
        Self { process, deadline, stop_watcher }
    }

    /// The process's id, which is for [`Sandbox::process`](crate::Sandbox::process) if it is
    /// detached. A command becomes so when its sandbox is suspended.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Its pid in the guest, which the agent in a snapshot from calve 0.1.0 does not tell.
    pub fn pid(&self) -> Option<u32> {
        self.process.pid()
    }

    /// How many bytes the process wrote, to both streams together, before those of the next event.
    /// [`Process::follow`](crate::Process::follow) goes on from there.
    pub fn offset(&self) -> u64 {
        self.process.offset()
    }

    /// When the host gives up on a command that has a timeout. Every call then fails with
    /// [`Error::TimedOut`].
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Waits for the next event. [`Error::TimedOut`] after `timeout` loses nothing, and after the
    /// exit that event repeats.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<ProcessEvent> {
        if timeout.is_some()
            && let Some(event) = self.try_next()?
        {
            return Ok(event);
        }
        self.next_before(deadline_after(timeout))
    }

    /// The next event, if it has arrived. It waits only if the connection is lost, to learn why the
    /// sandbox has stopped.
    pub fn try_next(&mut self) -> Result<Option<ProcessEvent>> {
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(Error::TimedOut);
        }
        let event = self.process.try_next().map_err(|error| lost(&self.stop_watcher, error))?;
        Ok(event.map(|event| ProcessEvent::new(event, self.process.exit_cause())))
    }

    /// Copies the output until the process ends. No timeout can interrupt a write, so a writer that
    /// may block needs a deadline of its own.
    pub fn wait_into(
        &mut self,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<ProcessExit> {
        self.wait_into_before(stdout, stderr, None)
    }

    /// Drops the output until the process ends. After `timeout` it fails with [`Error::TimedOut`],
    /// and leaves the process running.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<ProcessExit> {
        self.wait_into_before(&mut io::sink(), &mut io::sink(), deadline_after(timeout))
    }

    fn wait_into_before(
        &mut self,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
        deadline: Option<Instant>,
    ) -> Result<ProcessExit> {
        let pass_on = |to: &mut dyn Write, bytes: &[u8]| {
            to.write_all(bytes).and_then(|()| to.flush()).during(|| "pass on the command's output")
        };
        loop {
            match self.next_before(deadline)? {
                ProcessEvent::Stdout(bytes) => pass_on(stdout, &bytes)?,
                ProcessEvent::Stderr(bytes) => pass_on(stderr, &bytes)?,
                ProcessEvent::Exit(exit) => return Ok(exit),
            }
        }
    }

    fn next_before(&mut self, deadline: Option<Instant>) -> Result<ProcessEvent> {
        let deadline = deadline.into_iter().chain(self.deadline).min();
        let event = self.process.next(deadline).map_err(|error| lost(&self.stop_watcher, error))?;
        Ok(ProcessEvent::new(event, self.process.exit_cause()))
    }
}

impl AsFd for ProcessEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.process.as_fd()
    }
}

/// The error for a stream from the agent. If it was cut off, the sandbox has usually stopped.
pub(crate) fn lost(stop_watcher: &StopWatcher, error: calve_agent::Error) -> Error {
    let is_cut_off = matches!(error, calve_agent::Error::Disconnected);
    is_cut_off.then(|| stop_watcher.why_disconnected()).flatten().unwrap_or(from_agent(error))
}
