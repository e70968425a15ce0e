//! Runs calve's commands as a user does, in a `CALVE_HOME` that starts empty.

use std::io::{self, Sink};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use calve_harness::TIMEOUT;
use calve_probe::Probe;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::setup::{Program, millis_since};

/// Teardown goes on after a command has exited, and the next sample must not pay for it.
pub(super) const PAUSE: Duration = Duration::from_millis(150);

/// calve has learned nothing in a new home. Dropping it removes its sandboxes.
pub(super) struct Home {
    program: Program,
    directory: TempDir,
}

impl Home {
    pub(super) fn new(program: &Program) -> Result<Self> {
        Ok(Self { program: program.clone(), directory: TempDir::new_in(&program.directory)? })
    }

    pub(super) fn path(&self) -> &Path {
        self.directory.path()
    }

    pub(super) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program.path);
        command.current_dir(&self.program.directory).env("CALVE_HOME", self.directory.path());
        command.args(arguments).stdin(Stdio::null());
        command
    }

    /// Returns the output of a command that must succeed, and the milliseconds from before its
    /// process exists until it has exited and closed its streams.
    pub(super) fn time(&self, arguments: &[&str]) -> Result<(String, f64)> {
        self.time_all(&[arguments])
    }

    /// The same for several commands, of which each starts when the one before has exited.
    pub(super) fn time_all(&self, commands: &[&[&str]]) -> Result<(String, f64)> {
        let commands: Vec<_> = commands.iter().map(|arguments| self.command(arguments)).collect();
        let (start, mut stdout) = (Instant::now(), Vec::new());
        for mut command in commands {
            let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
            ensure!(output.status.success(), "{command:?} gave {output:?}");
            stdout.extend(output.stdout);
        }
        let millis = millis_since(start);
        sleep(PAUSE);
        Ok((String::from_utf8(stdout)?, millis))
    }

    pub(super) fn run(&self, arguments: &[&str]) -> Result<String> {
        Ok(self.time(arguments)?.0)
    }

    pub(super) fn start_pool(&self, snapshot: &str) -> Result<Pool> {
        let mut command = self.command(&["pool", snapshot, "-n", "1"]);
        let mut process = command.stdout(Stdio::piped()).spawn()?;
        let stdout = process.stdout.take().context("the pool has no stdout")?;
        let mut output = Probe::new(stdout, io::sink());
        output.set_timeout(TIMEOUT);
        Ok(Pool { process, output })
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        // Only an error leaves a sandbox here, and that error is the one to report.
        let _ = self.command(&["rm", "--all"]).output();
        sleep(PAUSE);
    }
}

/// A running `calve pool`. Dropping it ends it.
pub(super) struct Pool {
    process: Child,
    output: Probe<ChildStdout, Sink>,
}

impl Pool {
    /// Waits until it has filled, since its start or since the last call.
    pub(super) fn await_full(&mut self) -> Result<()> {
        self.output.await_line("ready").context("the pool did not fill")?;
        sleep(PAUSE);
        self.output.drain()?;
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // These fail only if it is gone already.
        let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
        let _ = self.process.wait();
        sleep(PAUSE);
    }
}
