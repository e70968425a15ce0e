//! The scan: a child of the agent that prepares every process for a snapshot.
//!
//! It freezes the workload and goes through its processes. If it finds new Python processes, it
//! thaws the workload until their helpers have parked, and begins again, because they may have
//! started others. It is a child because tracing blocks, and because its exit detaches any thread
//! that it still traces.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use calve_wire::Frame;
use rustix::io::Errno;

use super::interpreter::Interpreter;
use super::wipe::Registrations;
use crate::connection::Connection;
use crate::failure::{Context, Failure, Result};
use crate::poll::Poll;
use crate::workload::Workload;
use crate::{child, fd, procfs};

const MAX_ROUNDS: u32 = 32;
/// For all rounds together.
const MAX_WAIT_MILLIS: u32 = 30_000;

/// The frames that the scan sends to the agent, before a last `DONE` or `FAILED`.
pub(super) mod finding {
    /// A pid, and the address of its helper.
    pub(crate) const HELPER: u8 = 1;
    /// The text of a warning.
    pub(crate) const WARNING: u8 = 2;
    /// The path of a file to wipe.
    pub(crate) const WIPE: u8 = 3;
}

/// The agent cancels the scan by shutting down its writes on the connection.
pub(super) fn start(workload: &mut Workload) -> Result<Connection> {
    fork(workload).or_cannot("start", "a process to prepare for the snapshot")
}

fn fork(workload: &mut Workload) -> rustix::io::Result<Connection> {
    let (ours, theirs) = fd::socket_pair()?;
    fd::set_blocking(&theirs, true)?;
    child::fork(move || {
        let [freeze, events, directory] = workload.freezer_fds();
        child::close_other_fds(&[theirs.as_fd(), freeze, events, directory]);
        let agent = &Connection::new(theirs);
        let scan = Scan { agent, workload, interpreters: Vec::new(), millis_left: MAX_WAIT_MILLIS };
        agent.report(scan.run());
        0
    })?;
    Ok(Connection::new(ours))
}

struct Scan<'a> {
    agent: &'a Connection,
    workload: &'a mut Workload,
    interpreters: Vec<Interpreter>,
    millis_left: u32,
}

impl Scan<'_> {
    fn run(mut self) -> Result {
        let mut round = 1;
        let registrations = loop {
            self.freeze()?;
            self.interpreters.retain(Interpreter::exists);
            let known = self.interpreters.len();
            let registrations = self.inspect_processes()?;
            if self.interpreters.len() == known || round == MAX_ROUNDS {
                break registrations;
            }
            self.workload.set_freezing(false)?;
            self.park_helpers()?;
            round += 1;
        };
        for warning in self.interpreters.iter().filter_map(Interpreter::finish) {
            self.agent.reply(Frame::new(finding::WARNING).array(warning.as_bytes()));
        }
        for path in registrations.paths() {
            self.agent.reply(Frame::new(finding::WIPE).array(path.as_os_str().as_bytes()));
        }
        Ok(())
    }

    fn freeze(&mut self) -> Result {
        self.workload.set_freezing(true)?;
        let mut poll = Poll::default();
        while !self.workload.is_frozen() {
            poll.clear();
            poll.watch(&self.agent.socket, Poll::READABLE);
            self.workload.watch(&mut poll);
            poll.wait().or_cannot("wait for", "the freeze")?;
            self.fail_if_cancelled()?;
        }
        while !self.workload.are_siblings_frozen() {
            std::thread::sleep(Duration::from_millis(1));
            self.fail_if_cancelled()?;
        }
        Ok(())
    }

    /// Adds any new interpreters, and returns the memory to wipe.
    fn inspect_processes(&mut self) -> Result<Registrations> {
        let pids = procfs::processes().or_cannot("list", "/proc")?;
        if !pids.contains(&rustix::process::getpid()) {
            let problem = "/proc is not mounted in the guest, and a snapshot needs it";
            return Err(Failure::new(Errno::NOENT, problem));
        }
        let mut registrations = Registrations::default();
        for pid in pids {
            let maps = match procfs::read(pid, "maps") {
                Err(Errno::NOENT | Errno::SRCH) => continue,
                maps => maps.or_cannot("read", procfs::path(pid, "maps"))?,
            };
            let mappings = procfs::parse_maps(&maps);
            registrations.add(pid, &mappings)?;
            if !mappings.is_empty() && !self.interpreters.iter().any(|it| it.pid == pid) {
                self.interpreters.extend(Interpreter::find(pid, &mappings));
            }
        }
        Ok(registrations)
    }

    fn park_helpers(&mut self) -> Result {
        while self.millis_left > 0 {
            self.fail_if_cancelled()?;
            self.interpreters.retain(Interpreter::exists);
            let mut is_waiting = false;
            for interpreter in &mut self.interpreters {
                let pid = interpreter.pid.as_raw_nonzero().get().cast_unsigned();
                let announce =
                    |address| self.agent.reply(Frame::new(finding::HELPER).u32(pid).u64(address));
                is_waiting |= interpreter.advance(&announce);
            }
            if !is_waiting {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
            self.millis_left -= 1;
        }
        Ok(())
    }

    fn fail_if_cancelled(&self) -> Result {
        if Poll::is_now(&self.agent.socket, Poll::READABLE) {
            return Err(Failure::new(Errno::CANCELED, "the snapshot was cancelled"));
        }
        Ok(())
    }
}
