//! A command to run in a sandbox.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Output};
use std::time::Duration;

use calve_protocol::Text;
use calve_protocol::manifest::Defaults;

use crate::connection::{Connection, deadline_after};
use crate::{Child, Result};

/// A program to run in a sandbox, built as a [`std::process::Command`] is. Its arguments reach it
/// untouched, and it inherits nothing from the host.
#[derive(Debug)]
pub struct Command<'a> {
    connection: &'a Connection,
    argv: Vec<OsString>,
    settings: Defaults,
    terminal: Option<(u16, u16)>,
    timeout: Option<Duration>,
}

/// What an image's configuration says to run.
#[derive(Debug, Default)]
pub(crate) struct ImageCommand {
    pub(crate) entry_point: Vec<OsString>,
    pub(crate) default_args: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ordinary,
    Main,
    UnattachedMain,
}

impl<'a> Command<'a> {
    pub(crate) fn new(connection: &'a Connection, argv: Vec<OsString>) -> Self {
        Self { connection, argv, settings: Defaults::default(), terminal: None, timeout: None }
    }

    /// Adds an argument.
    pub fn arg(&mut self, arg: impl AsRef<OsStr>) -> &mut Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(&mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Self {
        self.argv.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Sets an environment variable, in addition to those of the image and the sandbox.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.settings.env.push((Text::new(name), Text::new(value)));
        self
    }

    /// Sets the directory in which it starts.
    pub fn current_dir(&mut self, directory: impl AsRef<Path>) -> &mut Self {
        self.settings.workdir = Some(Text::new(directory.as_ref()));
        self
    }

    /// Sets the user that it runs as: a name or a uid, optionally followed by `:group`.
    pub fn user(&mut self, user: impl Into<String>) -> &mut Self {
        self.settings.user = Some(user.into());
        self
    }

    /// Gives it a terminal of this size. All its output then comes as standard output.
    pub fn terminal(&mut self, rows: u16, columns: u16) -> &mut Self {
        self.terminal = Some((rows, columns));
        self
    }

    /// Gives up with [`Error::TimedOut`](crate::Error::TimedOut) this long after its start,
    /// whatever the guest does. That kills all that it has started, unless it is the main process.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = Some(timeout);
        self
    }

    /// Starts it. Dropping the child kills it. If the sandbox is snapshotted meanwhile, the command
    /// is killed in the clones.
    pub fn spawn(&mut self) -> Result<Child> {
        self.start(Role::Ordinary)
    }

    /// Starts it as the sandbox's main process, which keeps running in clones, and connects to its
    /// streams. Dropping the child leaves it running, but loses any output that was on its way.
    ///
    /// A sandbox has one main process at a time.
    pub fn spawn_main(&mut self) -> Result<Child> {
        self.start(Role::Main)
    }

    /// As [`Self::spawn_main`], but in the background and with no input. Its output is held until
    /// you [attach](crate::Sandbox::attach) to it or [detach](crate::Sandbox::detach) the sandbox.
    pub fn start_main(&mut self) -> Result<()> {
        self.start(Role::UnattachedMain).map(drop)
    }

    /// Runs it with no input, and collects its output as [`Child::wait_with_output`] does.
    pub fn output(&mut self) -> Result<Output> {
        self.spawn()?.wait_with_output()
    }

    /// Runs it with no input, and drops its output.
    pub fn status(&mut self) -> Result<ExitStatus> {
        self.spawn()?.wait_into(&mut io::sink(), &mut io::sink())
    }

    fn start(&self, role: Role) -> Result<Child> {
        let Defaults { env, workdir, user } = self.connection.record.defaults.with(&self.settings);
        let exec = calve_agent::Exec {
            argv: self.argv.clone(),
            env: env
                .iter()
                .map(|(name, value)| (name.to_os_string(), value.to_os_string()))
                .collect(),
            workdir: workdir.map(|directory| directory.to_os_string().into()),
            user,
            terminal: self.terminal,
            is_main: role != Role::Ordinary,
            starts_detached: role == Role::UnattachedMain,
            timeout: None,
        };
        let deadline = deadline_after(self.timeout);
        let started = self.connection.agent().exec(&exec, deadline);
        let process = started.map_err(|error| self.connection.agent_error(error))?;
        Child::new(process, deadline, self.connection.stop_watcher()).with_stdin()
    }
}
