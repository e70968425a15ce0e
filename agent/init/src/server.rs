//! The event loop, which takes requests and answers those that wait for something.

use std::convert::Infallible;
use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use calve_wire::request::Identity;
use calve_wire::{MAX_REQUEST_BYTES, kind};
use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::connection::{Connection, Message};
use crate::exec::Processes;
use crate::failure::{Context, Failure, Result};
use crate::listener::Listener;
use crate::poll::Poll;
use crate::ready::{self, Fifos, Readers};
use crate::share::Shares;
use crate::unique::{self, Uniqueness};
use crate::workload::Workload;
use crate::{copy, file_requests, files, identity, relay, usage};

pub(crate) struct Server {
    listener: Listener,
    urandom: File,
    workload: Workload,
    processes: Processes,
    fifos: Fifos,
    shares: Shares,
    uniqueness: Uniqueness,
    /// The last `IDENTIFY` or `RESUME`.
    identity: Option<Message>,
    /// Connections whose request has not fully arrived.
    awaiting_request: Vec<Connection>,
    awaiting_freeze: Vec<Connection>,
    awaiting_ready: Vec<Connection>,
}

impl Server {
    pub(crate) fn new() -> Result<Self> {
        ready::remove_foreign_link();
        Ok(Self {
            urandom: files::open("/dev/urandom", OFlags::RDONLY)
                .or_cannot("open", "/dev/urandom")?,
            workload: Workload::new()?,
            processes: Processes::new()?,
            fifos: Fifos::new(ready::DIRECTORY.as_ref())?,
            shares: Shares::default(),
            uniqueness: Uniqueness::default(),
            listener: Listener::open()?,
            identity: None,
            awaiting_request: Vec::new(),
            awaiting_freeze: Vec::new(),
            awaiting_ready: Vec::new(),
        })
    }

    pub(crate) fn run(mut self) -> Result<Infallible> {
        let mut poll = Poll::default();
        loop {
            poll.clear();
            self.watch(&mut poll);
            poll.wait().or_cannot("wait for", "requests")?;
            self.processes.advance(&poll, &self.workload);
            self.fifos.advance(&poll);
            self.uniqueness.advance(&poll, &mut self.workload);
            self.take_requests(&poll);
            self.answer_waiters(&poll);
        }
    }

    fn watch(&self, poll: &mut Poll) {
        self.listener.watch(poll);
        for connections in [&self.awaiting_request, &self.awaiting_freeze, &self.awaiting_ready] {
            for connection in connections {
                poll.watch(&connection.socket, Poll::READABLE);
            }
        }
        if self.awaits_only_the_freezer() {
            self.workload.watch(poll);
        }
        self.processes.watch(poll, &self.workload);
        self.fifos.watch(poll);
        self.uniqueness.watch(poll);
    }

    fn awaits_only_the_freezer(&self) -> bool {
        !self.awaiting_freeze.is_empty() && self.uniqueness.is_prepared()
    }

    fn take_requests(&mut self, poll: &Poll) {
        for connection in std::mem::take(&mut self.awaiting_request) {
            if poll.is_ready(&connection.socket) {
                self.read_request(connection);
            } else {
                self.awaiting_request.push(connection);
            }
        }
        for socket in self.listener.accept(poll) {
            self.read_request(Connection::new(socket));
        }
    }

    fn read_request(&mut self, mut connection: Connection) {
        match connection.receive(MAX_REQUEST_BYTES) {
            Ok(request) => self.serve(connection, request),
            Err(Errno::AGAIN) => self.awaiting_request.push(connection),
            Err(_) => {}
        }
    }

    fn serve(&mut self, connection: Connection, request: Message) {
        if let Err(truncated) = request.fields().u32() {
            return connection.fail(&truncated.into());
        }
        let fields = request.request_fields();
        match request.kind() {
            kind::IDENTIFY | kind::RESUME => match self.identify(&request) {
                Ok(warnings) => {
                    connection.reply(unique::done_with_warnings(&warnings));
                    self.identity = Some(request);
                }
                Err(failure) => connection.fail(&failure),
            },
            kind::FREEZE => match self.uniqueness.prepare(&mut self.workload) {
                Ok(()) => self.awaiting_freeze.push(connection),
                Err(failure) => connection.fail(&failure),
            },
            kind::THAW => connection.report(self.thaw()),
            kind::AWAIT_READY => self.awaiting_ready.push(connection),
            kind::EXEC | kind::START => {
                self.processes.start(connection, request, &mut self.workload);
            }
            kind::ATTACH => self.processes.attach(connection, fields),
            kind::PROCESSES => self.processes.describe(connection, fields),
            kind::FOLLOW => self.processes.follow(connection, fields),
            kind::SEND => self.processes.send(connection, fields),
            kind::TERMINATE => connection.report(self.processes.terminate(fields)),
            kind::INPUT => self.processes.connect_input(connection, fields),
            kind::SIGNAL => connection.report(self.processes.signal(fields)),
            kind::RESIZE => connection.report(self.processes.resize(fields)),
            kind::COPY_IN => connection.serve_in_child(|it| copy::receive(it, fields)),
            kind::COPY_OUT => connection.serve_in_child(|it| copy::send(it, fields)),
            kind::MOUNT => connection.report(self.shares.mount(fields)),
            kind::USAGE => match usage::measure() {
                Ok(reply) => connection.reply(reply),
                Err(failure) => connection.fail(&failure),
            },
            kind::TRIM => connection.serve_in_child(|_| usage::trim()),
            kind::STAT..=kind::WRITE => {
                connection.serve_in_child(|it| file_requests::serve(it, request.kind(), fields));
            }
            kind::RELAY => relay::start(connection),
            _ => connection.fail(&Failure::unsupported("this operation")),
        }
    }

    /// Returns warnings. After a failure the workload stays frozen, since it would not be unique.
    fn identify(&mut self, request: &Message) -> Result<Vec<String>> {
        let identity = Identity::parse(request.request_fields())?;
        let resumed = self.identity.as_ref().filter(|_| request.kind() == kind::RESUME);
        let mut warnings = Vec::new();
        if let Err(failure) = ready::link_directory() {
            warnings.push(failure.to_string());
        }
        let shared_files = &self.shares.files;
        let earlier =
            self.identity.as_ref().map(|earlier| Identity::parse(earlier.request_fields()));
        warnings.extend(match earlier.transpose()? {
            Some(earlier) if resumed.is_some() => {
                identity::refresh(&identity, &earlier, &self.urandom, shared_files)?
            }
            earlier => identity::apply(&identity, earlier.as_ref(), &self.urandom, shared_files)?,
        });
        let renewal = self.uniqueness.renew(identity.keeps_random_state);
        let mut ready_callers = Readers::default();
        if resumed.is_some() {
            self.processes.detach_commands();
            // One saved state can be resumed twice, so programs that reseed themselves must.
            self.fifos.cloned.take_readers().release(identity.message)?;
        } else if self.identity.is_some() {
            self.processes.kill_commands();
            self.fifos.cloned.take_readers().release(identity.message)?;
            ready_callers = self.fifos.ready.take_readers();
        }
        self.thaw()?;
        if !ready_callers.is_empty() {
            renewal.await_helpers();
            ready_callers.release(identity.message)?;
        }
        warnings.extend(renewal.warnings);
        Ok(warnings)
    }

    fn thaw(&mut self) -> Result {
        for connection in self.awaiting_freeze.drain(..) {
            let problem = "the guest was thawed before it had frozen";
            connection.fail(&Failure::new(Errno::CANCELED, problem));
        }
        self.uniqueness.resume();
        self.workload.set_freezing(false)
    }

    fn answer_waiters(&mut self, poll: &Poll) {
        for connections in [&mut self.awaiting_freeze, &mut self.awaiting_ready] {
            connections.retain_mut(|it| !poll.is_ready(&it.socket) || it.drain(drop));
        }
        if self.awaits_only_the_freezer()
            && self.workload.is_frozen()
            && !self.processes.main_has_pending_output()
        {
            self.shares.write_back();
            for connection in self.awaiting_freeze.drain(..) {
                self.uniqueness.answer(&connection);
            }
        }
        if self.awaiting_ready.is_empty() {
            return;
        }
        if self.fifos.ready.has_reader() {
            for connection in self.awaiting_ready.drain(..) {
                connection.report(Ok(()));
            }
        } else if let Some(status) = self.processes.main_status() {
            for connection in self.awaiting_ready.drain(..) {
                connection.fail(&exited_before_ready(status));
            }
        }
    }
}

fn exited_before_ready(status: ExitStatus) -> Failure {
    let how = match status.signal() {
        Some(signal) => format!("was killed by signal {signal}"),
        None => format!("exited with status {}", status.code().unwrap_or_default()),
    };
    Failure::new(Errno::CHILD, format!("the main process {how} before it read /run/calve/ready"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_early_exit_is_reported_with_its_status_or_signal() {
        let message = |status| exited_before_ready(ExitStatus::from_raw(status)).to_string();
        assert!(message(3 << 8).contains("exited with status 3 before"));
        // The top bit means that it dumped core.
        assert!(message(0x80 | 11).contains("was killed by signal 11 before"));
    }
}
