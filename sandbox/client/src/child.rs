//! A running process in a sandbox.

use std::fmt;
use std::io::{self, Write};
use std::process::{ExitStatus, Output};
use std::time::{Duration, Instant};

use calve_agent::{Control, Input, Process, Timeout};

use crate::error::{During, from_agent};
use crate::stop_watcher::StopWatcher;
use crate::{Error, ProcessEvents, Result};

const MAX_COLLECTED_LEN: usize = 64 << 20;
/// How long an agent has to report the end of a process that it has killed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// A process in a sandbox. It blocks while its output is not being read.
///
/// Unlike a [`std::process::Child`], it is killed when it is dropped, with all that it has started,
/// unless it is the main process.
pub struct Child {
    /// Its standard input. Take it to write from another thread; dropping it ends the input.
    /// A child from [`Sandbox::attach`](crate::Sandbox::attach) has none.
    pub stdin: Option<ChildStdin>,
    events: ProcessEvents,
}

/// The standard input of a [`Child`]. A write waits for the process to read, until the command's
/// timeout.
pub struct ChildStdin(Input);

/// Signals or resizes a [`Child`] while another thread waits for it.
#[derive(Clone)]
pub struct Controller(Control);

impl Child {
    pub(crate) fn new(
        process: Process,
        deadline: Option<Instant>,
        stop_watcher: StopWatcher,
    ) -> Self {
        Self { stdin: None, events: ProcessEvents::new(process, deadline, stop_watcher) }
    }

    /// An agent that keeps to `timeout` has until its end. With any other, `deadline` stands.
    pub(crate) fn with_timeout(
        process: Process,
        mut deadline: Option<Instant>,
        timeout: Option<Timeout>,
        stop_watcher: StopWatcher,
    ) -> Self {
        if let Some(timeout) = timeout.filter(|_| process.pid().is_some()) {
            let extra = timeout.grace.saturating_add(REPORT_TIMEOUT);
            deadline = deadline.and_then(|deadline| deadline.checked_add(extra));
        }
        Self::new(process, deadline, stop_watcher)
    }

    pub(crate) fn with_stdin(self) -> Result<Self> {
        let input = self
            .events
            .process
            .input(self.events.deadline())
            .during(|| "open a command's input")?;
        Ok(Self { stdin: Some(ChildStdin(input)), ..self })
    }

    /// A handle with which another thread can signal it.
    pub fn controller(&self) -> Controller {
        Controller(self.events.process.control())
    }

    /// Closes its input, unless that was taken, and gives its output as it comes and the details of
    /// its exit. Dropping the result is as dropping the child.
    pub fn into_events(mut self) -> ProcessEvents {
        self.stdin = None;
        self.events
    }

    /// Closes its input, unless that was taken, and copies its output until it exits. The timeout
    /// cannot interrupt a write, so a writer that may block needs a deadline of its own.
    pub fn wait_into(self, stdout: &mut dyn Write, stderr: &mut dyn Write) -> Result<ExitStatus> {
        let mut events = self.into_events();
        match events.wait_into(stdout, stderr)? {
            exit if exit.has_timed_out && events.deadline().is_some() => Err(Error::TimedOut),
            exit => Ok(exit.status),
        }
    }

    /// Waits for it, and collects its output. A guest can write without end, so more than 64 MiB on
    /// either stream is an error; [`Self::wait_into`] has no limit.
    pub fn wait_with_output(self) -> Result<Output> {
        let (mut stdout, mut stderr) = (Collected::default(), Collected::default());
        let status = self.wait_into(&mut stdout, &mut stderr)?;
        Ok(Output { status, stdout: stdout.0, stderr: stderr.0 })
    }
}

impl Controller {
    /// Sends a signal to its process group. `SIGKILL` goes to all that it has started.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.0.signal(signal).map_err(from_agent)
    }

    /// Changes the size of its terminal.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        self.0.resize(rows, columns).map_err(from_agent)
    }
}

impl Write for ChildStdin {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[derive(Default)]
struct Collected(Vec<u8>);

impl Write for Collected {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_COLLECTED_LEN {
            return Err(io::Error::new(
                io::ErrorKind::FileTooLarge,
                "it is longer than the 64 MiB that are collected",
            ));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

macro_rules! opaque_debug {
    ($($name:ident),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
opaque_debug!(Child, ChildStdin, Controller);

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn endless_output_is_not_collected_for_ever() {
        let (client, mut guest) = UnixStream::pair().unwrap();
        std::thread::spawn(move || -> io::Result<()> {
            guest.write_all(b"OK 1\n\x43\x04\0\0\x01\0\0\0")?;
            let output = [&b"\x44\0\0\x01"[..], &[0; 64 << 10]].concat();
            std::iter::repeat(&output).try_for_each(|frame| guest.write_all(frame))
        });
        let process = calve_agent::Agent::new(move || client.try_clone()).attach(None).unwrap();
        let home = tempfile::tempdir().unwrap();
        let directory = calve_home::Directory::open(home.path().into()).unwrap().unwrap().into();
        let stop_watcher = StopWatcher {
            name: "flood".into(),
            directory,
            message: None,
            since: std::time::SystemTime::now(),
        };
        let error =
            Child::new(process.unwrap(), None, stop_watcher).wait_with_output().unwrap_err();
        assert!(
            matches!(error, Error::Io { cause, .. } if cause.kind() == io::ErrorKind::FileTooLarge)
        );
    }
}
