//! One program, from its start until the host or its record has its status.

use std::os::fd::OwnedFd;
use std::process::ExitStatus;
use std::time::Duration;

use calve_wire::request::{Command, Timeout};
use calve_wire::{Frame, cause, extent, kind};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, Signal, kill_process};

use super::input::Input;
use super::linger::Survivors;
use super::output::Output;
use super::pid_one::Namespaces;
use super::record::Record;
use super::spawn::Child;
use super::timer::{Alarm, Timer};
use crate::cgroup::{Cgroup, Draining};
use crate::connection::{Connection, Message};
use crate::failure::check;
use crate::fd;
use crate::oom::OomKills;
use crate::poll::Poll;
use crate::workload::Workload;

/// How often to check whether the children of a process that was told to end have ended too.
const SURVIVORS_INTERVAL: Duration = Duration::from_millis(25);

pub(super) enum Progress {
    Continues,
    /// The host has gone, or everything has been passed on.
    Disconnected,
    NeverStarted,
}

pub(super) struct Process {
    /// Unlike a pid, it is not soon reused.
    pub(super) id: u32,
    pub(super) is_main: bool,
    pub(super) input: Input,
    pub(super) terminal: Option<OwnedFd>,
    /// A detached process has one. Its output goes there, and it needs no connection.
    pub(super) record: Option<Record>,
    /// The `EXEC` of a command, which describes it if it becomes detached.
    pub(super) request: Option<Message>,
    pid: Pid,
    cgroup: Cgroup,
    stdin_inode: u64,
    /// Unlike `is_main`, it stays set when a later main process starts.
    started_as_main: bool,
    starts_detached: bool,
    /// Whether it is process 1 of a namespace.
    is_init: bool,
    /// What asks it to end, in place of a `SIGTERM` to all that it started.
    stop_signal: Option<i32>,
    /// Set until the program runs.
    error_pipe: Option<OwnedFd>,
    /// While it is being ended, `output` gets this only once its children have ended too.
    status: Option<ExitStatus>,
    timer: Timer,
    output: Output,
    connection: Option<Connection>,
}

impl Process {
    pub(super) fn new(
        id: u32,
        command: &Command,
        child: Child,
        cgroup: Cgroup,
        namespaces: &Namespaces,
        connection: Connection,
    ) -> Self {
        let Child { pid, error_pipe, stdin, stdout, stderr, terminal } = child;
        let stdin_inode = rustix::fs::fstat(&stdin).map_or(0, |stat| stat.st_ino);
        let mut input = Input::new(stdin, terminal.is_some());
        if command.has_no_input {
            input.end_unless_connected();
        }
        Self {
            id,
            is_main: command.is_main,
            stdin_inode,
            input,
            terminal,
            record: None,
            request: None,
            pid,
            cgroup,
            started_as_main: command.is_main,
            starts_detached: command.starts_detached,
            is_init: namespaces.are_new(),
            stop_signal: command.stop_signal.map(i32::from).or(namespaces.stop_signal()),
            error_pipe: Some(error_pipe),
            status: None,
            timer: Timer::new(command.timeout),
            output: Output::new(stdout, stderr),
            connection: Some(connection),
        }
    }

    pub(super) fn has_started(&self) -> bool {
        self.error_pipe.is_none()
    }

    pub(super) fn is_attached(&self) -> bool {
        self.connection.is_some()
    }

    /// Whether it is neither the main process nor a detached one.
    pub(super) fn is_command(&self) -> bool {
        !self.is_main && self.record.is_none()
    }

    pub(super) fn status(&self) -> Option<ExitStatus> {
        self.status
    }

    pub(super) fn running_pid(&self) -> Option<Pid> {
        self.status().is_none().then_some(self.pid)
    }

    pub(super) fn running_init(&self) -> Option<Pid> {
        self.running_pid().filter(|_| self.is_init && self.has_started())
    }

    pub(super) fn has_pending_output(&self) -> bool {
        self.has_started() && self.is_attached() && self.output.is_pending()
    }

    /// While the workload is frozen, only the main process is served. The others' output stays in
    /// their pipes, and a connection that a restore has reset ends nothing until the agent knows
    /// whether it is in a clone or has been resumed.
    fn is_on_hold(&self, workload: &Workload) -> bool {
        workload.is_freezing() && !self.is_main
    }

    pub(super) fn watch(&self, poll: &mut Poll, workload: &Workload) {
        if self.is_on_hold(workload) {
            return;
        }
        if !workload.is_freezing() {
            self.timer.watch(poll);
            if self.status.is_some() && self.output.status.is_none() {
                poll.wake_within(SURVIVORS_INTERVAL);
            }
        }
        self.input.watch(poll);
        if let Some(connection) = &self.connection {
            poll.watch(&connection.socket, Poll::READABLE);
        }
        if let Some(record) = &self.record {
            record.watch(poll);
            if record.can_feed(&self.input) {
                poll.wake_within(Duration::ZERO);
            }
        }
        match (&self.error_pipe, &self.record, &self.connection) {
            (Some(error_pipe), ..) => poll.watch(error_pipe, Poll::READABLE),
            (None, Some(record), _) => self.output.watch(poll, record),
            (None, None, Some(connection)) => self.output.watch(poll, connection),
            (None, None, None) => {}
        }
    }

    pub(super) fn advance(
        &mut self,
        poll: &Poll,
        workload: &Workload,
        discarded_outputs: &mut Vec<OwnedFd>,
    ) -> Progress {
        if self.is_on_hold(workload) {
            return Progress::Continues;
        }
        if let Some(progress) = self.check_start(poll) {
            return progress;
        }
        if !workload.is_freezing() {
            self.check_timer();
        }
        self.input.advance(poll);
        let mut is_needed = true;
        if let Some(connection) = &mut self.connection
            && poll.is_ready(&connection.socket)
        {
            is_needed = connection.drain(|frame| {
                if frame == kind::NO_INPUT {
                    self.input.end_unless_connected();
                }
            });
        }
        if is_needed && self.error_pipe.is_none() {
            let survivors = Survivors {
                cgroup: &self.cgroup,
                session: self.pid,
                stdin_inode: self.stdin_inode,
                are_frozen: workload.is_freezing(),
            };
            if let Some(record) = &mut self.record {
                is_needed = self.output.advance(poll, record, &survivors, discarded_outputs);
                record.advance(poll);
                record.feed(poll, &mut self.input);
            } else if let Some(connection) = &mut self.connection {
                is_needed = self.output.advance(poll, connection, &survivors, discarded_outputs);
            }
        }
        if is_needed {
            return Progress::Continues;
        }
        self.disconnect();
        Progress::Disconnected
    }

    /// Reports the result of `execve` once there is one. Returns `None` if the process goes on.
    fn check_start(&mut self, poll: &Poll) -> Option<Progress> {
        let error_pipe = self.error_pipe.as_ref().filter(|pipe| poll.is_ready(pipe))?;
        // The child's frame is shorter than this, so it arrives in one piece.
        let mut frame = Vec::new();
        match fd::read_into(error_pipe, &mut frame, libc::PIPE_BUF) {
            Err(Errno::AGAIN) => return None,
            Ok(1..) => {
                if let Some(connection) = &self.connection {
                    let _ = fd::write_all(&connection.socket, &frame);
                }
                return Some(Progress::NeverStarted);
            }
            Ok(0) | Err(_) => self.error_pipe = None,
        }
        if let Some(record) = &mut self.record {
            match self.connection.take() {
                Some(connection) if self.starts_detached => connection.reply(record.started(0)),
                Some(connection) => record.add_reader(connection, extent::ALL, 0),
                None => {}
            }
            return None;
        }
        self.send_started();
        self.starts_detached.then(|| {
            self.disconnect();
            Progress::Disconnected
        })
    }

    fn check_timer(&mut self) {
        // All that is left is for the host to read.
        if self.output.is_cut_off() {
            self.timer.cancel();
        }
        match self.timer.take_alarm() {
            Some(Alarm::Terminate) => {
                self.output.cause = cause::TIMED_OUT;
                self.ask_to_end();
            }
            Some(Alarm::Kill) => self.kill(),
            None => {}
        }
        if let Some(status) = self.status.filter(|_| self.output.status.is_none())
            && (!self.timer.is_in_grace() || self.cgroup.threads().is_empty())
        {
            self.output.record_exit(status);
        }
    }

    pub(super) fn record_exit(&mut self, status: ExitStatus, oom_kills: &mut OomKills) {
        self.status = Some(status);
        self.terminal = None;
        self.input.close();
        if !self.timer.is_ending() && oom_kills.explain(self.pid, status) {
            self.output.cause = cause::OUT_OF_MEMORY;
        }
        if !self.timer.is_in_grace() {
            self.output.record_exit(status);
        } else if self.stop_signal.is_some() {
            self.cgroup.terminate();
        }
    }

    /// A process that has a signal of its own ends its children itself.
    #[allow(unsafe_code)]
    fn ask_to_end(&self) {
        let Some((pid, signal)) = self.running_pid().zip(self.stop_signal) else {
            return self.cgroup.terminate();
        };
        // SAFETY: no memory is involved. rustix has no safe way to send a real-time signal.
        unsafe { libc::kill(pid.as_raw_nonzero().get(), signal) };
        let _ = kill_process(pid, Signal::CONT);
    }

    /// Sends `SIGTERM` to all that it started, and `SIGKILL` to what is left after `grace`.
    pub(super) fn terminate(&mut self, grace: Duration) {
        self.timer.begin_grace(grace);
        self.ask_to_end();
    }

    /// Makes it a detached process, whose output is kept from here on.
    pub(super) fn detach(&mut self, tag: &[u8], command: &Command) {
        self.record = Some(Record::new(self.id, self.pid, tag, command, self.output.offset));
    }

    /// Lets a command go on as a detached process, after its connections were reset.
    pub(super) fn outlive_connection(&mut self) {
        let Some(request) = self.request.take() else { return };
        let Ok(command) = Command::parse(request.request_fields()) else { return };
        self.connection = None;
        self.output.rewind();
        self.input.disconnect();
        self.detach(b"", &command);
    }

    /// `SIGKILL` kills all that it started. After the exit, any signal ends the wait for late
    /// output.
    #[allow(unsafe_code)]
    pub(super) fn signal(&mut self, signal: i32) -> Result<()> {
        if signal == libc::SIGKILL {
            self.kill();
        } else if let Some(pid) = self.running_pid() {
            // SAFETY: no memory is involved. rustix has no safe way to send a real-time signal.
            check(unsafe { libc::killpg(pid.as_raw_nonzero().get(), signal) })?;
        }
        self.output.cut_off();
        Ok(())
    }

    /// The timeout lasts as long as the connection.
    pub(super) fn attach(&mut self, connection: Connection, timeout: Option<Timeout>) {
        self.disconnect();
        self.connection = Some(connection);
        self.starts_detached = false;
        if !self.timer.is_ending() {
            self.timer = Timer::new(timeout);
        }
        if self.has_started() {
            self.send_started();
        }
    }

    /// Its daemons carry on only if it was the main process, or if its status was passed on, and
    /// only if it was not being ended.
    pub(super) fn clean_up(mut self, discarded_outputs: &mut Vec<OwnedFd>) -> Option<Draining> {
        let has_finished = self.started_as_main || self.output.has_sent_status;
        if self.status.is_some() && has_finished && !self.timer.is_ending() {
            self.output.discard(discarded_outputs);
        } else {
            self.kill();
        }
        self.cgroup.remove_when_empty()
    }

    fn kill(&mut self) {
        // It may not have joined its cgroup yet.
        if let Some(pid) = self.running_pid() {
            let _ = kill_process(pid, Signal::KILL);
        }
        self.cgroup.kill();
        self.timer = Timer::Killed;
    }

    fn send_started(&self) {
        if let Some(connection) = &self.connection {
            let pid = self.pid.as_raw_nonzero().get().cast_unsigned();
            connection.reply(Frame::new(kind::STARTED).u32(self.id).u32(pid).u64(0));
        }
    }

    fn disconnect(&mut self) {
        self.connection = None;
        self.timer.cancel();
        self.output.rewind();
        self.input.end_unless_connected();
    }
}
