//! Detached processes, which need no connection and whose output the agent keeps.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use calve_wire::request::parse_list;
use calve_wire::{Fields, Frame, KEPT_OUTPUT_BYTES, MAX_SEND_BYTES, MAX_TAG_BYTES, extent, kind};

use crate::copy::next_deadline;
use crate::process::{control_deadline, parse_exit};
use crate::request::request;
use crate::{Agent, Error, Event, Exec, ExitCause, Process, Result};

const ACTION: &str = "run detached processes";
/// The most that the descriptions of a guest's processes may take.
const MAX_LIST_BYTES: usize = 16 << 20;

/// One detached process. An agent of version 1 would take a signal for one of its commands, so get
/// the id from a start or check it with [`info`](Self::info).
#[derive(Clone, Debug)]
pub struct Detached {
    agent: Agent,
    id: u32,
}

/// The description of a detached process. Its text is the guest's, and is not escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProcessInfo {
    /// The agent's number for it.
    pub id: u32,
    /// Its pid in the guest.
    pub pid: u32,
    /// The offsets of the output that is kept.
    pub kept_output: std::ops::Range<u64>,
    /// Its wait status and what ended it, once it has ended.
    pub exit: Option<(i32, Option<ExitCause>)>,
    /// Whether it runs on a terminal.
    pub has_terminal: bool,
    /// The tag that it was started with.
    pub tag: Option<String>,
    /// The user that was asked for.
    pub user: Option<String>,
    /// The working directory that was asked for.
    pub workdir: Option<PathBuf>,
    /// The program and its arguments.
    pub argv: Vec<OsString>,
    /// The variables that were asked for.
    pub env: Vec<(OsString, OsString)>,
    /// Whether the arguments or the variables were too long to keep whole.
    pub is_truncated: bool,
}

/// The output that a detached process has written so far.
#[derive(Debug)]
pub struct KeptOutput {
    /// The offsets of its first byte, and of the byte after its last.
    pub range: std::ops::Range<u64>,
    /// The output. The last is the exit, if the process has ended.
    pub events: Vec<Event>,
    /// What ended it.
    pub exit_cause: Option<ExitCause>,
}

impl Agent {
    /// Starts a detached process. Unless `exec` starts detached too, the result has all of its
    /// output. `exec` must not be for the main process.
    pub fn start(&self, exec: &Exec, tag: &str, deadline: Option<Instant>) -> Result<Process> {
        if tag.len() > MAX_TAG_BYTES {
            let problem = format!("its tag is longer than {MAX_TAG_BYTES} bytes");
            return Err(Error::invalid("start a detached process", problem));
        }
        let request = exec.append_to(request(kind::START).bytes(tag.as_bytes()))?;
        self.start_process(request, deadline).map_err(|error| error.or_too_old(ACTION))
    }

    /// The detached processes that are running or that the agent remembers, by id.
    pub fn processes(&self) -> Result<Vec<ProcessInfo>> {
        let deadline = control_deadline();
        let mut connection = self.connector.open(request(kind::PROCESSES).flag(false), deadline)?;
        let (mut all, mut bytes) = (Vec::<ProcessInfo>::new(), 0);
        while bytes <= MAX_LIST_BYTES {
            match connection.receive(deadline)? {
                (kind::PROCESS, fields) => {
                    bytes += fields.0.len();
                    all.push(ProcessInfo::parse(fields)?);
                }
                (kind::DONE, _) => {
                    all.sort_unstable_by_key(|process| process.id);
                    return Ok(all);
                }
                (other, fields) => return Err(Error::from_frame(other, fields).or_too_old(ACTION)),
            }
        }
        let limit = MAX_LIST_BYTES >> 20;
        Err(Error::Protocol(format!("its list of processes is longer than {limit} MiB")))
    }

    /// A handle to the detached process with this id, which may not exist.
    pub fn detached(&self, id: u32) -> Detached {
        Detached { agent: self.clone(), id }
    }
}

impl Detached {
    /// Fails with `ENOENT` if the agent does not know it.
    pub fn info(&self) -> Result<ProcessInfo> {
        let (request, deadline) = (request(kind::PROCESSES).flag(true), control_deadline());
        match self.agent.connector.open(request.u32(self.id), deadline)?.receive(deadline)? {
            (kind::PROCESS, fields) => ProcessInfo::parse(fields),
            (other, fields) => Err(Error::from_frame(other, fields).or_too_old(ACTION)),
        }
    }

    /// Its output from the kept byte that is nearest to `offset`, and then its exit.
    pub fn follow(&self, offset: u64) -> Result<Process> {
        self.open(extent::ALL, offset)
    }

    /// Only its exit.
    pub fn follow_exit(&self) -> Result<Process> {
        self.open(extent::STATUS, u64::MAX)
    }

    /// As [`follow`](Self::follow), but it does not wait for more.
    pub fn output_so_far(&self, offset: u64) -> Result<KeptOutput> {
        let mut process = self.open(extent::SO_FAR, offset)?;
        let (start, mut events, mut bytes) = (process.offset(), Vec::new(), 0);
        let deadline = next_deadline();
        while let Some(event) = process.next_or_end(deadline)? {
            let (Event::Stdout(output) | Event::Stderr(output)) = &event else {
                events.push(event);
                break;
            };
            bytes += output.len();
            if bytes > KEPT_OUTPUT_BYTES {
                return Err(Error::Protocol("it sent more output than it can keep".into()));
            }
            events.push(event);
        }
        Ok(KeptOutput { range: start..process.offset(), events, exit_cause: process.exit_cause() })
    }

    /// Returns once its input has taken all of `bytes`. Fails with `EPIPE` if that is closed.
    pub fn write(&self, bytes: &[u8], deadline: Option<Instant>) -> Result<()> {
        bytes.chunks(MAX_SEND_BYTES).try_for_each(|part| self.send(part, false, deadline))
    }

    /// Ends its input, after any writes that are under way.
    pub fn close_input(&self, deadline: Option<Instant>) -> Result<()> {
        self.send(b"", true, deadline)
    }

    /// As [`Control::signal`](crate::Control::signal), but it fails with `ENOENT` after the end.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.call(request(kind::SIGNAL).u32(self.id).u32(signal.cast_unsigned()).flag(true))
    }

    /// Changes the size of its terminal, and fails if it has none.
    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        self.call(
            request(kind::RESIZE).u32(self.id).u32(rows.into()).u32(columns.into()).flag(true),
        )
    }

    /// Sends `SIGTERM` to all that it started. The agent kills what is left after `grace`.
    pub fn terminate(&self, grace: Duration) -> Result<()> {
        self.call(request(kind::TERMINATE).u32(self.id).millis(grace))
    }

    fn open(&self, extent: u8, offset: u64) -> Result<Process> {
        let request = request(kind::FOLLOW).u32(self.id).u8(extent).u64(offset);
        self.agent.start_process(request, control_deadline())
    }

    fn send(&self, bytes: &[u8], closes: bool, deadline: Option<Instant>) -> Result<()> {
        let request = request(kind::SEND).u32(self.id).bytes(bytes).flag(closes);
        self.agent.connector.call(request, deadline)
    }

    fn call(&self, request: Frame) -> Result<()> {
        self.agent.connector.call(request, control_deadline())
    }
}

impl ProcessInfo {
    fn parse(mut fields: Fields) -> Result<Self> {
        fn given(bytes: &[u8]) -> Option<&[u8]> {
            (!bytes.is_empty()).then_some(bytes)
        }
        let os_string = |bytes: &[u8]| OsStr::from_bytes(bytes).to_owned();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let variable = |bytes: &[u8]| {
            let mut parts = bytes.splitn(2, |&byte| byte == b'=').map(os_string);
            (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
        };
        Ok(Self {
            id: fields.u32()?,
            pid: fields.u32()?,
            kept_output: fields.u64()?..fields.u64()?,
            exit: given(fields.bytes()?).map(|exit| parse_exit(Fields(exit))).transpose()?,
            has_terminal: fields.flag()?,
            tag: given(fields.bytes()?).map(text),
            user: given(fields.bytes()?).map(text),
            workdir: given(fields.bytes()?).map(|bytes| os_string(bytes).into()),
            argv: parse_list(&mut fields)?.into_iter().map(os_string).collect(),
            env: parse_list(&mut fields)?.into_iter().map(variable).collect(),
            is_truncated: fields.flag()?,
        })
    }
}
