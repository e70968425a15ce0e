//! The programs that the host has started.

mod history;
mod init_system;
mod input;
mod linger;
mod output;
mod pid_one;
mod process;
mod record;
mod spawn;
mod terminal;
mod timer;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use calve_wire::request::{Command, TerminalSize, Timeout};
use calve_wire::{Fields, MAX_PAYLOAD_BYTES, kind};
use rustix::io::Errno;
use rustix::process::WaitOptions;

use self::pid_one::Namespaces;
use self::process::{Process, Progress};
use self::record::Record;
use self::spawn::{Child, Place};
use crate::cgroup::{Cgroup, Draining, NewCgroup};
use crate::connection::{Connection, Message};
use crate::failure::{Context, Failure, Result};
use crate::oom::OomKills;
use crate::poll::Poll;
use crate::workload::Workload;
use crate::{child, fd};

/// How many detached processes are remembered after their end.
const MAX_FINISHED: usize = 256;
/// How much of their output is kept, in all.
const MAX_FINISHED_OUTPUT_BYTES: usize = 16 << 20;

pub(crate) struct Processes {
    sigchld: OwnedFd,
    all: Vec<Process>,
    /// The detached processes that have ended, the earliest first.
    finished: VecDeque<Record>,
    last_id: u32,
    oom_kills: OomKills,
    /// The output of programs that have exited. It is read and dropped, because closing it would
    /// kill the daemons that they left behind with `SIGPIPE`.
    discarded_outputs: Vec<OwnedFd>,
    draining_cgroups: Vec<Draining>,
}

impl Processes {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            sigchld: child::sigchld_fd().map_err(|_| Failure::missing_kernel_option("SIGNALFD"))?,
            all: Vec::new(),
            finished: VecDeque::new(),
            last_id: 0,
            oom_kills: OomKills::default(),
            discarded_outputs: Vec::new(),
            draining_cgroups: Vec::new(),
        })
    }

    pub(crate) fn watch(&self, poll: &mut Poll, workload: &Workload) {
        poll.watch(&self.sigchld, Poll::READABLE);
        for process in &self.all {
            process.watch(poll, workload);
        }
        for record in &self.finished {
            record.watch(poll);
        }
        for output in &self.discarded_outputs {
            poll.watch(output, Poll::READABLE);
        }
        for cgroup in &self.draining_cgroups {
            cgroup.watch(poll);
        }
    }

    pub(crate) fn advance(&mut self, poll: &Poll, workload: &Workload) {
        if poll.is_ready(&self.sigchld) {
            self.reap();
        }
        self.discarded_outputs.retain(|output| !poll.is_ready(output) || discard_some(output));
        self.draining_cgroups.retain_mut(|cgroup| cgroup.advance(poll));
        for record in &mut self.finished {
            record.advance(poll);
        }
        for mut process in std::mem::take(&mut self.all) {
            match process.advance(poll, workload, &mut self.discarded_outputs) {
                Progress::Continues => self.all.push(process),
                Progress::Disconnected if process.is_main => self.all.push(process),
                Progress::Disconnected | Progress::NeverStarted => {
                    if let Some(record) = process.record.take().filter(Record::has_finished) {
                        self.remember(record);
                    }
                    self.draining_cgroups.extend(process.clean_up(&mut self.discarded_outputs));
                }
            }
        }
        // An earlier main process keeps its place until the next one has really started.
        if let Some(newest) = self.all.iter().rposition(|it| it.is_main && it.has_started()) {
            for earlier in &mut self.all[..newest] {
                earlier.is_main = false;
            }
            self.remove(|process| process.is_command() && !process.is_attached());
        }
    }

    /// Makes room by forgetting the earliest processes that nobody is reading, their output first.
    fn remember(&mut self, record: Record) {
        self.finished.push_back(record);
        let mut surplus = self.finished.len().saturating_sub(MAX_FINISHED);
        self.finished.retain(|record| {
            let is_forgotten = surplus > 0 && !record.has_readers();
            surplus -= usize::from(is_forgotten);
            !is_forgotten
        });
        let mut total = 0;
        for record in self.finished.iter_mut().rev() {
            total += record.kept_bytes();
            if total > MAX_FINISHED_OUTPUT_BYTES && !record.has_readers() {
                record.forget_output();
            }
        }
    }

    /// Reaps orphans too, as process 1 has to.
    fn reap(&mut self) {
        let _ = rustix::io::read(&self.sigchld, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if let Some(process) = self.all.iter_mut().find(|it| it.running_pid() == Some(pid)) {
                process.record_exit(ExitStatus::from_raw(status.as_raw()), &mut self.oom_kills);
            }
        }
    }

    /// Serves `EXEC` and `START`.
    pub(crate) fn start(
        &mut self,
        connection: Connection,
        request: Message,
        workload: &mut Workload,
    ) {
        let (tag, command) = match parse_start(&request) {
            Ok(parsed) => parsed,
            Err(failure) => return connection.fail(&failure),
        };
        let (child, cgroup, namespaces) = match self.spawn(&command, workload) {
            Ok(spawned) => spawned,
            Err(failure) => return connection.fail(&failure),
        };
        self.last_id = self.last_id.wrapping_add(1).max(1);
        let mut process =
            Process::new(self.last_id, &command, child, cgroup, &namespaces, connection);
        match tag {
            Some(tag) => process.detach(tag, &command),
            None if process.is_main => {}
            None => process.request = Some(request),
        }
        self.all.push(process);
    }

    fn spawn(
        &mut self,
        command: &Command,
        workload: &mut Workload,
    ) -> Result<(Child, Cgroup, Namespaces)> {
        if command.is_main && self.all.iter().any(|it| it.is_main && it.status().is_none()) {
            let problem = "cannot start a second main process: the main process is still running";
            return Err(Failure::new(Errno::BUSY, problem));
        }
        let namespaces = Namespaces::choose(command, self.main().and_then(Process::running_init))?;
        if namespaces.are_new() {
            workload.delegate_controllers();
        }
        let NewCgroup { cgroup, procs } =
            workload.new_cgroup().or_cannot("make", "the command's cgroup")?;
        match spawn::spawn(command, Place { procs: &procs, namespaces: &namespaces }) {
            Ok(child) => Ok((child, cgroup, namespaces)),
            Err(failure) => {
                self.draining_cgroups.extend(cgroup.remove_when_empty());
                Err(failure)
            }
        }
    }

    pub(crate) fn attach(&mut self, connection: Connection, mut fields: Fields) {
        match self.all.iter_mut().rfind(|process| process.is_main) {
            Some(main) => main.attach(connection, Timeout::parse(&mut fields).unwrap_or(None)),
            None => connection.report(Ok(())),
        }
    }

    pub(crate) fn connect_input(&mut self, connection: Connection, mut fields: Fields) {
        match self.find(&mut fields) {
            Ok(Some(process)) => process.input.connect(connection),
            Ok(None) => connection.fail(&Failure::new(Errno::SRCH, "the process has exited")),
            Err(failure) => connection.fail(&failure),
        }
    }

    pub(crate) fn signal(&mut self, mut fields: Fields) -> Result {
        let (id, signal) = (fields.u32()?, fields.u32()?.cast_signed());
        let Some(process) = self.find_to_control(id, fields.flag().unwrap_or(false))? else {
            return Ok(());
        };
        process.signal(signal).or_cannot("signal", "the process")
    }

    pub(crate) fn resize(&mut self, mut fields: Fields) -> Result {
        let (id, size) = (fields.u32()?, TerminalSize::parse(&mut fields)?);
        let is_detached = fields.flag().unwrap_or(false);
        match self.find_to_control(id, is_detached)?.and_then(|it| it.terminal.as_ref()) {
            Some(master) => terminal::resize(master, size).or_cannot("resize", "the terminal"),
            None if is_detached => {
                Err(Failure::new(Errno::NOTTY, format!("process {id} has no terminal")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn terminate(&mut self, mut fields: Fields) -> Result {
        let (id, grace) = (fields.u32()?, Duration::from_millis(fields.u64()?));
        self.running(id).map(|process| process.terminate(grace))
    }

    /// The list can be longer than a socket's buffer, so a child sends it.
    pub(crate) fn describe(&mut self, connection: Connection, mut fields: Fields) {
        match fields.flag().and_then(|is_one| is_one.then(|| fields.u32()).transpose()) {
            Ok(Some(id)) => match self.record(id) {
                Ok(record) => connection.reply(record.describe()),
                Err(failure) => connection.fail(&failure),
            },
            Ok(None) => connection.serve_in_child(|connection| {
                self.records().try_for_each(|record| connection.send(record.describe()))
            }),
            Err(truncated) => connection.fail(&truncated.into()),
        }
    }

    pub(crate) fn follow(&mut self, connection: Connection, mut fields: Fields) {
        let mut parse = || Ok((fields.u32()?, fields.u8()?, fields.u64()?));
        match parse().and_then(|(id, extent, offset)| Ok((self.record(id)?, extent, offset))) {
            Ok((record, extent, offset)) => record.add_reader(connection, extent, offset),
            Err(failure) => connection.fail(&failure),
        }
    }

    pub(crate) fn send(&mut self, connection: Connection, mut fields: Fields) {
        let mut parse = || Ok((fields.u32()?, fields.bytes()?, fields.flag()?));
        match parse().and_then(|(id, bytes, closes)| Ok((self.record(id)?, bytes, closes))) {
            Ok((record, bytes, closes)) => record.add_writer(connection, bytes, closes),
            Err(failure) => connection.fail(&failure),
        }
    }

    /// In a clone, ends all but the main process and the detached ones.
    pub(crate) fn kill_commands(&mut self) {
        self.remove(Process::is_command);
    }

    /// In a resumed guest, lets those go on as detached processes.
    pub(crate) fn detach_commands(&mut self) {
        self.all.iter_mut().for_each(Process::outlive_connection);
    }

    pub(crate) fn main_has_pending_output(&self) -> bool {
        self.main().is_some_and(Process::has_pending_output)
    }

    pub(crate) fn main_status(&self) -> Option<ExitStatus> {
        self.main()?.status()
    }

    fn main(&self) -> Option<&Process> {
        self.all.iter().rfind(|process| process.is_main)
    }

    /// The process whose id is the next field.
    fn find(&mut self, fields: &mut Fields) -> Result<Option<&mut Process>> {
        let id = fields.u32()?;
        Ok(self.all.iter_mut().find(|process| process.id == id))
    }

    /// With `is_detached`, it is an error if no such process is running.
    fn find_to_control(&mut self, id: u32, is_detached: bool) -> Result<Option<&mut Process>> {
        if is_detached {
            return self.running(id).map(Some);
        }
        Ok(self.all.iter_mut().find(|process| process.id == id))
    }

    /// A detached process that has not finished.
    fn running(&mut self, id: u32) -> Result<&mut Process> {
        let found = self.all.iter_mut().find(|it| it.id == id && it.record.is_some());
        found.ok_or_else(|| {
            if self.finished.iter().any(|record| record.id == id) {
                Failure::new(Errno::NOENT, format!("process {id} has ended"))
            } else {
                unknown(id)
            }
        })
    }

    fn records(&mut self) -> impl Iterator<Item = &mut Record> {
        let started = self.all.iter_mut().filter(|process| process.has_started());
        self.finished.iter_mut().chain(started.filter_map(|process| process.record.as_mut()))
    }

    fn record(&mut self, id: u32) -> Result<&mut Record> {
        self.records().find(|record| record.id == id).ok_or_else(|| unknown(id))
    }

    fn remove(&mut self, is_unwanted: fn(&Process) -> bool) {
        for process in self.all.extract_if(.., |process| is_unwanted(process)) {
            self.draining_cgroups.extend(process.clean_up(&mut self.discarded_outputs));
        }
    }
}

fn unknown(id: u32) -> Failure {
    Failure::new(Errno::NOENT, format!("the sandbox has no detached process {id}"))
}

/// The tag, if the request is `START`, and the command.
fn parse_start(request: &Message) -> Result<(Option<&[u8]>, Command<'_>)> {
    let mut fields = request.request_fields();
    let tag = if request.kind() == kind::START { Some(fields.bytes()?) } else { None };
    Ok((tag, Command::parse(fields)?))
}

/// Returns whether the output is still open.
fn discard_some(output: &OwnedFd) -> bool {
    matches!(fd::read_into(output, &mut Vec::new(), MAX_PAYLOAD_BYTES), Ok(1..) | Err(Errno::AGAIN))
}

#[cfg(test)]
mod tests {
    use calve_wire::{Frame, KEPT_OUTPUT_BYTES};
    use rustix::process::Pid;

    use super::output::Sink;
    use super::*;

    #[test]
    fn the_earliest_processes_lose_their_output_and_are_later_forgotten() {
        let mut processes = Processes::new().unwrap();
        let output = Frame::new(kind::STDOUT).array(&vec![0; KEPT_OUTPUT_BYTES]).finish();
        for id in 1..=260 {
            let mut record = Record::new(id, Pid::INIT, b"", &Command::default(), 0);
            if id > 240 {
                record.write(&output).unwrap();
            }
            processes.remember(record);
        }
        assert!(processes.record(4).is_err() && processes.record(5).is_ok());
        let kept = [244, 245].map(|id| processes.record(id).unwrap().kept_bytes());
        assert_eq!(kept, [0, KEPT_OUTPUT_BYTES]);
    }
}
