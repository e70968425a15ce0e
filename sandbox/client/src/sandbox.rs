//! The handle to a sandbox: its commands, its logs and its lifetime.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use calve_home::LogFiles;
use calve_protocol::channel;
use calve_protocol::control::{Reply, Request};
use calve_protocol::record::Record;
use calve_protocol::stop::StopReason;
use serde::de::IgnoredAny;

use crate::command::ImageCommand;
use crate::connection::{Connection, deadline_after};
use crate::error::{During, from_protocol};
use crate::home::check_name;
use crate::{Child, Command, Error, Home, Info, Result};

/// A sandbox. If this handle started it, dropping the handle removes it.
#[derive(Debug)]
pub struct Sandbox {
    pub(crate) home: Home,
    pub(crate) connection: Connection,
    pub(crate) image_command: ImageCommand,
}

/// One of a sandbox's logs. Each keeps at least its last 8 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Log {
    /// The main process's standard output and error, from when the sandbox was detached.
    Output,
    /// The guest kernel's console, and the VMM's own messages.
    Console,
    /// A line for each connection, datagram or DNS query that the user network has refused.
    Denials,
}

impl Log {
    pub(crate) fn files(self) -> LogFiles {
        match self {
            Self::Output => LogFiles::OUTPUT,
            Self::Console => LogFiles::CONSOLE,
            Self::Denials => LogFiles::DENIALS,
        }
    }
}

impl Home {
    /// A handle to an existing sandbox. Dropping it leaves the sandbox running.
    ///
    /// A name can be used again once its sandbox is removed. `NAME@ID`, with the sandbox's
    /// [id](Info::id), never opens a later sandbox of that name, and finds one that was renamed.
    pub fn open(&self, name: &str) -> Result<Sandbox> {
        let (name, id) = match name.split_once('@') {
            Some((name, id)) => (name, Some(id)),
            None => (name, None),
        };
        check_name(name)?;
        let is_meant = |record: &Record| id.is_none_or(|id| id == Info::of(record.clone()).id());
        let registry = self.registry()?;
        let mut found = registry.find(name).map_err(from_protocol)?.filter(|it| is_meant(&it.1));
        if found.is_none() && id.is_some() {
            found = registry.search(is_meant).map_err(from_protocol)?;
        }
        let (directory, record) = found.ok_or_else(|| Error::NotFound(name.into()))?;
        Ok(Sandbox::new(self.clone(), Connection::new(directory, record, None)))
    }
}

impl Sandbox {
    pub(crate) fn new(home: Home, mut connection: Connection) -> Self {
        connection.waker = Some(home.waker(&connection.directory, connection.name()));
        Self { home, connection, image_command: ImageCommand::default() }
    }

    /// The sandbox's name.
    pub fn name(&self) -> &str {
        self.connection.name()
    }

    /// The sandbox's current state.
    pub fn info(&self) -> Info {
        let known = Info::of(self.connection.record.clone());
        match self.connection.directory.current_record() {
            // The owner adds warnings of its own.
            Ok(Some(record)) => Info { warnings: known.warnings, ..Info::of(record) },
            Ok(None) => Info {
                stop_reason: Some(StopReason::Removed.to_string()),
                stop: Some(crate::StopReason::Removed),
                ..known
            },
            Err(_) => known,
        }
    }

    /// A command that runs `program`, which is looked for in the guest's `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command<'_> {
        Command::new(&self.connection, vec![program.as_ref().into()])
    }

    /// The command that `docker run` would run: the image's entry point, followed by `args` or, if
    /// there are none, by the image's default arguments. It is `None` if all of those are empty.
    /// If the image has a stop signal, a timeout sends that.
    ///
    /// Only the handle that booted the image knows its entry point and its default arguments.
    pub fn image_command(
        &self,
        args: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Option<Command<'_>> {
        let args: Vec<OsString> = args.into_iter().map(|arg| arg.as_ref().into()).collect();
        let ImageCommand { entry_point, default_args, stop_signal } = &self.image_command;
        let argv = [&entry_point[..], if args.is_empty() { default_args } else { &args }].concat();
        (!argv.is_empty()).then(|| {
            let mut command = Command::new(&self.connection, argv);
            command.stop_signal = *stop_signal;
            command
        })
    }

    /// Takes over the output of the main process. In a clone, that is the process which was running
    /// in its parent. The timeout works as a [command's](Command::timeout), but does not kill it.
    pub fn attach(&self, timeout: Option<Duration>) -> Result<Child> {
        let (connection, deadline) = (&self.connection, deadline_after(timeout));
        match connection.agent().attach(deadline) {
            Ok(Some(process)) => Ok(Child::new(process, deadline, connection.stop_watcher())),
            Ok(None) => {
                Err(Error::Config("the sandbox has no main process; give a command".into()))
            }
            Err(error) => Err(connection.agent_error(error)),
        }
    }

    /// Waits until a process in the guest is blocked reading `/run/calve/ready`.
    pub fn wait_until_ready(&self, timeout: Option<Duration>) -> Result<()> {
        let ready = self.connection.agent().wait_until_ready(deadline_after(timeout));
        ready.map_err(|error| self.connection.agent_error(error))
    }

    /// The content of a log so far. The guest wrote it, so it may hold terminal escape sequences.
    pub fn log(&self, log: Log) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for name in [log.files().older, log.files().newer] {
            let path = self.connection.directory.file(name);
            match File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => drop(result.during(|| format!("read the log of {:?}", self.name()))?),
            }
        }
        Ok(bytes)
    }

    /// The first error that kept bytes out of a log, such as a full disk.
    pub fn log_error(&self, log: Log) -> Option<io::Error> {
        let errno = fs::read_link(self.connection.directory.file(log.files().error)).ok()?;
        Some(io::Error::from_raw_os_error(errno.to_str()?.parse().ok()?))
    }

    /// Lets the sandbox outlive this handle and this process. Its main process's output then goes
    /// to [`Log::Output`], and [`Home::open`] finds it again.
    pub fn detach(mut self) -> Result<Info> {
        self.connection.request::<IgnoredAny>(&Request::Detach)?;
        if let Some(owner) = self.connection.owner.take() {
            owner.release();
        }
        if let Err(error) = self.start_attendant() {
            log::warn!("{:?} will not be suspended when it is idle: {error}", self.name());
        }
        Ok(self.info())
    }

    /// Stops the sandbox at once, and removes it with its disk, its checkpoints and its logs.
    ///
    /// It returns once the guest can no longer run, and its name and published ports are free. The
    /// host gets its memory and disk space back [a moment later](Home::wait_for_teardown).
    /// Dropping a sandbox does the same.
    pub fn remove(self) -> Result<()> {
        if self.ask_to_remove()? {
            return Ok(());
        }
        let (directory, lock) = (&self.connection.directory, self.lock_for_removal()?);
        let waiting = || format!("wait for {:?} to end", self.name());
        // It may have been between two supervisors.
        while lock.is_some() && directory.is_live().during(waiting)? {
            if self.ask_to_remove()? {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        directory.wait_until_dead().during(waiting)?;
        self.home.registry()?.clear(directory).map_err(from_protocol)
    }

    /// Returns whether a supervisor has said that the name is free.
    fn ask_to_remove(&self) -> Result<bool> {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
        let has_exited = |cause: &io::Error| {
            matches!(cause.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe)
        };
        match self.connection.send(&Request::Remove) {
            Err(cause) if has_exited(&cause) => Ok(false),
            sent => {
                let socket =
                    sent.during(|| format!("reach the supervisor of {:?}", self.name()))?;
                Ok(matches!(channel::receive(&socket), Ok(Reply::Ok(()))))
            }
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // A supervisor that was killed has not cleaned up.
        if self.connection.owner.take().is_some_and(|mut owner| !owner.stop()) {
            let _ = self.home.registry().map(|registry| registry.clear(&self.connection.directory));
        }
    }
}
