//! A program that runs in the guest.

use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use calve_wire::{Fields, cause, kind};
use rustix::net::{self, SendFlags};

use crate::connection::{Connection, Connector};
use crate::request::request;
use crate::{Error, Result};

/// The agent answers these requests at once, even while the workload is frozen.
const CONTROL_TIMEOUT: Duration = Duration::from_secs(30);

/// A program's output and status. Dropping it before the exit kills all that the program started,
/// unless it is the main process or a detached one.
#[derive(Debug)]
pub struct Process {
    connection: Connection,
    control: Control,
    /// The outer cell is set when the [`Input`] is taken, and the inner one when that connects.
    input: OnceLock<Arc<OnceLock<Connection>>>,
    pid: Option<u32>,
    offset: u64,
    exit: Option<(i32, Option<ExitCause>)>,
}

/// What a [`Process`] did next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// It wrote to its standard output, or to its terminal.
    Stdout(Vec<u8>),
    /// It wrote to its standard error.
    Stderr(Vec<u8>),
    /// It exited with this wait status, which is for `ExitStatus::from_raw`.
    Exit(i32),
}

/// What ended a process, where its wait status does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitCause {
    /// The guest's kernel killed it for lack of memory, or killed a child whose end it passed on.
    OutOfMemory,
    /// The agent ended it at its timeout.
    TimedOut,
}

/// The fields of `STARTED`. An agent of version 1 sends only the id.
pub(crate) struct Started {
    id: u32,
    pid: Option<u32>,
    offset: u64,
}

impl Started {
    pub(crate) fn parse(mut fields: Fields) -> Result<Self> {
        Ok(Self { id: fields.u32()?, pid: fields.u32().ok(), offset: fields.u64().unwrap_or(0) })
    }
}

impl Process {
    pub(crate) fn new(connector: Connector, started: Started, connection: Connection) -> Self {
        let Started { id, pid, offset } = started;
        let control = Control { connector, id };
        Self { connection, control, input: OnceLock::new(), pid, offset, exit: None }
    }

    /// The agent's number for it.
    pub fn id(&self) -> u32 {
        self.control.id
    }

    /// Its pid in the guest. An agent that does not tell it does not keep to a timeout either.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// How many bytes it wrote, to both streams, before those of the next event.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// It is known once there has been an [`Event::Exit`].
    pub fn exit_cause(&self) -> Option<ExitCause> {
        self.exit?.1
    }

    /// Waits for the next event. A timeout loses nothing, and after the exit that event repeats.
    pub fn next(&mut self, deadline: Option<Instant>) -> Result<Event> {
        self.next_or_end(deadline)?.ok_or_else(|| Error::from_frame(kind::END, Fields(&[])))
    }

    /// The next event, if it has arrived. After `None`, the fd becomes readable when more does.
    pub fn try_next(&mut self) -> Result<Option<Event>> {
        let has_event = self.exit.is_some() || self.connection.has_frame()?;
        has_event.then(|| self.next(None)).transpose()
    }

    /// It is `None` at the end of the output so far, if only that was asked for.
    pub(crate) fn next_or_end(&mut self, deadline: Option<Instant>) -> Result<Option<Event>> {
        if let Some((status, _)) = self.exit {
            return Ok(Some(Event::Exit(status)));
        }
        let (event, bytes): (fn(_) -> _, _) = match self.connection.receive(deadline)? {
            (kind::STDOUT, fields) if !fields.0.is_empty() => (Event::Stdout, fields.0),
            (kind::STDERR, fields) if !fields.0.is_empty() => (Event::Stderr, fields.0),
            (kind::EXIT, fields) => {
                let (status, _) = self.exit.insert(parse_exit(fields)?);
                return Ok(Some(Event::Exit(*status)));
            }
            (kind::END, _) => return Ok(None),
            (other, fields) => return Err(Error::from_frame(other, fields)),
        };
        self.offset = self.offset.saturating_add(bytes.len() as u64);
        Ok(Some(event(bytes.to_vec())))
    }

    /// Takes the program's standard input, which can be done once. Until then it stays open.
    /// After the deadline, writes fail with [`ErrorKind::TimedOut`].
    pub fn input(&self, deadline: Option<Instant>) -> io::Result<Input> {
        let connection = Arc::default();
        if self.input.set(Arc::clone(&connection)).is_err() {
            return Err(io::Error::other("the process's input has been taken already"));
        }
        Ok(Input {
            control: self.control(),
            process: self.connection.stream.clone(),
            connection,
            deadline,
        })
    }

    /// A handle for other threads.
    pub fn control(&self) -> Control {
        self.control.clone()
    }
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.stream.as_fd()
    }
}

/// The payload of `EXIT`.
pub(crate) fn parse_exit(mut fields: Fields) -> Result<(i32, Option<ExitCause>)> {
    let status = check_wait_status(fields.u32()?)?;
    let cause = match fields.u8() {
        Ok(cause::OUT_OF_MEMORY) => Some(ExitCause::OutOfMemory),
        Ok(cause::TIMED_OUT) => Some(ExitCause::TimedOut),
        _ => None,
    };
    Ok((status, cause))
}

/// Accepts only the status of a process that has exited or been killed by a signal.
fn check_wait_status(status: u32) -> Result<i32> {
    match status.to_le_bytes() {
        [0, _code, 0, 0] => Ok(status.cast_signed()),
        [signal, 0, 0, 0] if (1..=64).contains(&(signal & 0x7f)) => Ok(status.cast_signed()),
        _ => Err(Error::Protocol(format!("{status:#x} is not the wait status of an exit"))),
    }
}

impl Drop for Process {
    /// An [`Input`] may still share the streams.
    fn drop(&mut self) {
        let _ = self.connection.stream.shutdown(Shutdown::Both);
        if let Some(input) = self.input.get().and_then(|input| input.get()) {
            let _ = input.stream.shutdown(Shutdown::Write);
        }
    }
}

/// A program's standard input, which ends when this is dropped. A write waits while the program
/// does not read, and fails with [`ErrorKind::BrokenPipe`] once it no longer can.
///
/// The first write opens a connection for it. On the process's own connection, unread input would
/// keep the agent from seeing that the host has gone.
#[derive(Debug)]
pub struct Input {
    control: Control,
    process: Arc<UnixStream>,
    connection: Arc<OnceLock<Connection>>,
    deadline: Option<Instant>,
}

impl Input {
    fn connect(&self) -> Result<&Connection> {
        if let Some(connection) = self.connection.get() {
            return Ok(connection);
        }
        let Control { connector, id } = &self.control;
        let deadline = self.deadline.into_iter().chain(control_deadline()).min();
        let mut connection = connector.open(request(kind::INPUT).u32(*id), deadline)?;
        connection.await_done(deadline)?;
        Ok(self.connection.get_or_init(|| connection))
    }
}

impl Write for Input {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.connect().and_then(|connection| connection.send(bytes, self.deadline)) {
            Ok(()) => Ok(bytes.len()),
            Err(error @ (Error::Disconnected | Error::NotListening | Error::Guest { .. })) => {
                Err(io::Error::new(ErrorKind::BrokenPipe, error))
            }
            Err(error @ Error::TimedOut) => Err(io::Error::new(ErrorKind::TimedOut, error)),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Input {
    /// If this fails, the process has gone, or the agent has answered a request that it has not
    /// read.
    fn drop(&mut self) {
        if let Some(connection) = self.connection.get() {
            let _ = connection.stream.shutdown(Shutdown::Write);
        } else {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let _ = net::send(&self.process, &calve_wire::header(kind::NO_INPUT, 0), flags);
        }
    }
}

/// Acts on a [`Process`] over connections of its own. After the exit it does nothing.
#[derive(Clone, Debug)]
pub struct Control {
    connector: Connector,
    id: u32,
}

impl Control {
    /// Sends a signal to the program's process group. `SIGKILL` goes to all that it started.
    pub fn signal(&self, signal: i32) -> Result<()> {
        let request = request(kind::SIGNAL).u32(self.id).u32(signal.cast_unsigned());
        self.connector.call(request, control_deadline())
    }

    /// Changes the size of the program's terminal, if it has one.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let request = request(kind::RESIZE).u32(self.id).u32(rows.into()).u32(columns.into());
        self.connector.call(request, control_deadline())
    }
}

pub(crate) fn control_deadline() -> Option<Instant> {
    Some(Instant::now() + CONTROL_TIMEOUT)
}
