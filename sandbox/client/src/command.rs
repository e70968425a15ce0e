//! A command to run in a sandbox.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::process::{ExitStatus, Output};
use std::time::{Duration, Instant};

use calve_agent::Timeout;
use calve_protocol::Text;
use calve_protocol::manifest::Defaults;

use crate::connection::{Connection, deadline_after};
use crate::{Child, Result};

/// A program to run in a sandbox, built as a [`std::process::Command`] is. Its arguments reach it
/// untouched, and it inherits nothing from the host.
#[derive(Debug)]
pub struct Command<'a> {
    pub(crate) connection: &'a Connection,
    argv: Vec<OsString>,
    settings: Defaults,
    terminal: Option<(u16, u16)>,
    pub(crate) timeout: Option<Duration>,
    kill_after: Option<Duration>,
    tag: String,
    has_no_input: bool,
    pub(crate) stop_signal: Option<u8>,
}

/// What an image's configuration says to run.
#[derive(Debug, Default)]
pub(crate) struct ImageCommand {
    pub(crate) entry_point: Vec<OsString>,
    pub(crate) default_args: Vec<OsString>,
    pub(crate) stop_signal: Option<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Ordinary,
    Main,
    UnattachedMain,
    Detached { is_followed: bool },
}

impl<'a> Command<'a> {
    /// The default of [`Self::kill_after`].
    pub const DEFAULT_KILL_AFTER: Duration = Duration::from_secs(2);

    pub(crate) fn new(connection: &'a Connection, argv: Vec<OsString>) -> Self {
        Self {
            connection,
            argv,
            settings: Defaults::default(),
            terminal: None,
            timeout: None,
            kill_after: None,
            tag: String::new(),
            has_no_input: false,
            stop_signal: None,
        }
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

    /// Ends it this long after its start, with [`Error::TimedOut`](crate::Error::TimedOut). All
    /// that it has started gets `SIGTERM`, and [later](Self::kill_after) `SIGKILL`. Whatever the
    /// guest does, the wait ends at most a second after that.
    ///
    /// For a main process without a `kill_after`, only the wait ends.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets how long it has between its timeout's `SIGTERM` and `SIGKILL`. The agent in a snapshot
    /// from calve 0.1.0 sends no `SIGTERM`, and gives it no time.
    pub fn kill_after(&mut self, grace: Duration) -> &mut Self {
        self.kill_after = Some(grace);
        self
    }

    /// Sets a text of at most 256 bytes, by which to find a detached process in
    /// [the list](crate::Sandbox::processes).
    pub fn tag(&mut self, tag: impl Into<String>) -> &mut Self {
        self.tag = tag.into();
        self
    }

    /// Starts it with its input closed, which saves a detached process the round trip of
    /// [`Process::close_input`](crate::Process::close_input). A child then has no `stdin`.
    pub fn no_input(&mut self) -> &mut Self {
        self.has_no_input = true;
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
        let (deadline, timeout) = (deadline_after(self.timeout), self.guest_timeout(role));
        let process = self.send(role, deadline)?;
        let watcher = self.connection.stop_watcher();
        let mut child = Child::with_timeout(process, deadline, timeout, watcher).with_stdin()?;
        // Dropping it is what tells the agent in a snapshot from calve 0.1.0.
        child.stdin.take_if(|_| self.has_no_input);
        Ok(child)
    }

    /// When the guest's agent is to end it.
    fn guest_timeout(&self, role: Role) -> Option<Timeout> {
        let grace = match role {
            Role::Main | Role::UnattachedMain => self.kill_after?,
            _ => self.kill_after.unwrap_or(Self::DEFAULT_KILL_AFTER),
        };
        Some(Timeout { after: self.timeout?, grace })
    }

    pub(crate) fn send(
        &self,
        role: Role,
        deadline: Option<Instant>,
    ) -> Result<calve_agent::Process> {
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
            is_main: matches!(role, Role::Main | Role::UnattachedMain),
            starts_detached: matches!(
                role,
                Role::UnattachedMain | Role::Detached { is_followed: false }
            ),
            timeout: self.guest_timeout(role),
            stop_signal: self.stop_signal,
            has_no_input: self.has_no_input,
        };
        let agent = self.connection.agent();
        let started = match role {
            Role::Detached { .. } => agent.start(&exec, &self.tag, deadline),
            _ => agent.exec(&exec, deadline),
        };
        started.map_err(|error| self.connection.agent_error(error))
    }
}
