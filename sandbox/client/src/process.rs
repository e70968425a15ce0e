//! Detached processes: those that run on without a client, and that any client can come back to.

use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use calve_agent::Detached;

use crate::command::Role;
use crate::connection::{Connection, deadline_after};
use crate::{Command, ProcessEvent, ProcessEvents, ProcessExit, Result, Sandbox};

/// A short timeout is for the guest to keep, and must not cut off the start on a busy host.
const MIN_START_TIMEOUT: Duration = Duration::from_secs(30);

/// A handle to a detached process. Dropping it does nothing, and any number of clients can act on
/// the process at once.
///
/// The process is part of the guest's state. It runs on, with the same id, in a fork, a clone, and a
/// sandbox that is resumed or rolled back. The guest keeps its last [`Self::KEPT_OUTPUT_LEN`] bytes
/// of output, and after its end remembers it until 256 later ones have ended.
#[derive(Clone, Debug)]
pub struct Process<'a> {
    connection: &'a Connection,
    id: u32,
    pid: u32,
}

/// The description of a detached process. The guest supplies it, so its text may hold anything.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// Its id in this sandbox.
    pub id: u32,
    /// Its pid in the guest.
    pub pid: u32,
    /// Its [tag](Command::tag).
    pub tag: Option<String>,
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The variables that its image, its sandbox and its command set.
    pub env: Vec<(OsString, OsString)>,
    /// Whether `argv` or `env` is cut short, which each is at 8 KiB.
    pub is_truncated: bool,
    /// The directory in which it started, unless that was `/` by default.
    pub current_dir: Option<PathBuf>,
    /// The user that it runs as, unless that is root by default.
    pub user: Option<String>,
    /// Whether it has a terminal.
    pub has_terminal: bool,
    /// The offsets of the output that the guest keeps. The end is how much it has written.
    pub kept_output: Range<u64>,
    /// How it ended, if it has.
    pub exit: Option<ProcessExit>,
}

/// What a detached process has written so far.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessOutput {
    /// The offsets of this output. It starts later than was asked if the earlier output is gone,
    /// and its end is where to go on from.
    pub range: Range<u64>,
    /// The output in order. If the process has ended, the last event is its exit.
    pub events: Vec<ProcessEvent>,
}

impl<'a> Command<'a> {
    /// Starts it as a detached process. Its input stays open until a client closes it, and the
    /// guest keeps its [timeout](Self::timeout).
    pub fn start_detached(&mut self) -> Result<Process<'a>> {
        self.detach(Role::Detached { is_followed: false }).map(|(process, _)| process)
    }

    /// The same, and [follows](Process::follow) it from its first byte, however much it writes.
    pub fn spawn_detached(&mut self) -> Result<(Process<'a>, ProcessEvents)> {
        self.detach(Role::Detached { is_followed: true })
    }

    fn detach(&self, role: Role) -> Result<(Process<'a>, ProcessEvents)> {
        let deadline = deadline_after(self.timeout.map(|timeout| timeout.max(MIN_START_TIMEOUT)));
        let (connection, started) = (self.connection, self.send(role, deadline)?);
        let process = Process { connection, id: started.id(), pid: started.pid().unwrap_or(0) };
        Ok((process, ProcessEvents::new(started, None, connection.stop_watcher())))
    }
}

impl Sandbox {
    /// The detached processes that are running or that the guest remembers, by id.
    pub fn processes(&self) -> Result<Vec<ProcessInfo>> {
        let all = self.connection.agent().processes();
        let all = all.map_err(|error| self.connection.agent_error(error))?;
        Ok(all.into_iter().map(ProcessInfo::of).collect())
    }

    /// The detached process with this id. If there is none, the error is
    /// [`Error::Guest`](crate::Error::Guest) of the kind `NotFound`.
    pub fn process(&self, id: u32) -> Result<Process<'_>> {
        let process = Process { connection: &self.connection, id, pid: 0 };
        Ok(Process { pid: process.info()?.pid, ..process })
    }
}

impl Process<'_> {
    /// How much of its latest output the guest keeps, for both streams together: 1 MiB.
    pub const KEPT_OUTPUT_LEN: usize = calve_agent::KEPT_OUTPUT_BYTES;

    /// Its id in this sandbox.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Its pid in the guest.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Its current state.
    pub fn info(&self) -> Result<ProcessInfo> {
        self.call(Detached::info).map(ProcessInfo::of)
    }

    /// Its output from `offset` as it comes, and then its exit. An offset counts the bytes of both
    /// streams, so 0 is the start and `u64::MAX` means from now on. If that output is gone, it
    /// begins at the earliest that is kept, as [`ProcessEvents::offset`] then shows.
    ///
    /// Nothing is missed after that, because the process waits for a reader that falls 1 MiB behind.
    pub fn follow(&self, offset: u64) -> Result<ProcessEvents> {
        self.events(|process| process.follow(offset))
    }

    /// Only its exit, for a [`WaitSet`](crate::WaitSet) or an event loop.
    pub fn follow_exit(&self) -> Result<ProcessEvents> {
        self.events(Detached::follow_exit)
    }

    /// What it has written from `offset` until now.
    pub fn output(&self, offset: u64) -> Result<ProcessOutput> {
        let kept = self.call(|process| process.output_so_far(offset))?;
        let events = kept.events.into_iter().map(|it| ProcessEvent::new(it, kept.exit_cause));
        Ok(ProcessOutput { range: kept.range, events: events.collect() })
    }

    /// Waits for it to end. After `timeout` it fails with
    /// [`Error::TimedOut`](crate::Error::TimedOut), and leaves the process running.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<ProcessExit> {
        match self.info()?.exit {
            Some(exit) => Ok(exit),
            None => self.follow_exit()?.wait(timeout),
        }
    }

    /// Writes to its input, and waits until that has taken all of `bytes`. The writes of several
    /// clients do not mix if each has at most 256 KiB. After a timeout, some or all of the bytes
    /// may still arrive. If the input is closed, the error's kind is `BrokenPipe`.
    pub fn write(&self, bytes: &[u8], timeout: Option<Duration>) -> Result<()> {
        self.call(|process| process.write(bytes, deadline_after(timeout)))
    }

    /// Ends its input, once earlier writes have been taken. A terminal gets Ctrl-D.
    pub fn close_input(&self, timeout: Option<Duration>) -> Result<()> {
        self.call(|process| process.close_input(deadline_after(timeout)))
    }

    /// Sends a signal to its process group. `SIGKILL` goes to all that it has started. If it has
    /// ended, the error's kind is `NotFound`, as it is for the next two.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.call(|process| process.signal(signal))
    }

    /// Sends `SIGTERM` to all that it has started, and returns. After `kill_after`, the guest kills
    /// what is left.
    pub fn terminate(&self, kill_after: Duration) -> Result<()> {
        self.call(|process| process.terminate(kill_after))
    }

    /// Changes the size of its terminal, and fails if it has none.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        self.call(|process| process.resize(rows, columns))
    }

    fn events(
        &self,
        open: impl FnOnce(&Detached) -> calve_agent::Result<calve_agent::Process>,
    ) -> Result<ProcessEvents> {
        Ok(ProcessEvents::new(self.call(open)?, None, self.connection.stop_watcher()))
    }

    fn call<T>(&self, operation: impl FnOnce(&Detached) -> calve_agent::Result<T>) -> Result<T> {
        let process = self.connection.agent().detached(self.id);
        operation(&process).map_err(|error| self.connection.agent_error(error))
    }
}

impl ProcessInfo {
    fn of(info: calve_agent::ProcessInfo) -> Self {
        Self {
            id: info.id,
            pid: info.pid,
            tag: info.tag,
            argv: info.argv,
            env: info.env,
            is_truncated: info.is_truncated,
            current_dir: info.workdir,
            user: info.user,
            has_terminal: info.has_terminal,
            kept_output: info.kept_output,
            exit: info.exit.map(|(status, cause)| ProcessExit::new(status, cause)),
        }
    }
}
