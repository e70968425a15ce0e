//! A supervisor's work while its sandbox runs.

use std::fs::File;
use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use calve_agent::Agent;
use calve_snapshot::memory::Image;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;

use super::Orders;
use super::logs::LogWriter;
use super::monitor::Process;
use super::network::Passt;
use super::users::User;
use crate::child::exit_code;
use crate::control::{Complaint, Forked, Request};
use crate::debugging::GdbSocket;
use crate::ending::{CONSOLE_FOLLOWS, NO_ANSWER};
use crate::error::{During, printable};
use crate::folder::Folder;
use crate::manifest::{Manifest, Text};
use crate::record::{Info, Record};
use crate::start::Origin;
use crate::{Child, Log, Result, channel};

/// How long a client may take to send its request.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Running<'a> {
    pub(super) folder: &'a Folder,
    pub(super) manifest: &'a Manifest,
    pub(super) record: Mutex<Record>,
    pub(super) process: Process,
    /// Locked for the whole of a snapshot.
    pub(super) channel: Mutex<UnixStream>,
    pub(super) console: PipeReader,
    pub(super) control: UnixListener,
    pub(super) base: Option<File>,
    /// A clone's RAM as its snapshot has it.
    pub(super) image: Option<Image>,
    pub(super) _gdb_socket: Option<GdbSocket>,
    pub(super) _held: (User, Option<Passt>),
}

pub(super) struct End {
    pub(super) reason: String,
    /// A detached sandbox that stopped by itself stays until it is removed.
    pub(super) keeps_logs: bool,
}

enum Cause {
    VmStopped,
    OwnerLeft,
    Removed,
    Expired,
}

impl Running<'_> {
    /// Returns once the monitor has gone, and every thread that served it.
    pub(super) fn watch(self, owner: &UnixStream, orders: &Orders) -> End {
        let deadline = orders.time_to_live.and_then(|time| Instant::now().checked_add(time));
        let mut console = LogWriter::new(self.folder, Log::Console);
        console.is_shown = orders.shows_console;
        let (cause, signal) = thread::scope(|scope| {
            (self.serve(scope, owner, deadline, &mut console), self.process.end())
        });
        while self.copy_console(&mut console) {}

        let said = printable(console.tail());
        let (before, last) = said.rsplit_once('\n').unwrap_or(("", &said));
        let (headline, console) = match (&cause, signal, last.rsplit_once("calve: ")) {
            (Cause::VmStopped, None, Some((_, reason))) => (reason, before),
            (Cause::VmStopped, ..) => {
                ("its monitor was killed, perhaps for lack of memory", &*said)
            }
            (Cause::OwnerLeft, ..) => (NO_ANSWER, &*said),
            (Cause::Removed, ..) => ("it was removed", ""),
            (Cause::Expired, ..) => ("its time to live has passed", ""),
        };
        let keeps_logs = matches!(cause, Cause::VmStopped) && self.record().info.is_detached;
        if keeps_logs {
            let _ = self.update(|info| info.stop_reason = Some(headline.into()));
        }
        let reason = if console.is_empty() {
            headline.into()
        } else {
            format!("{headline}{CONSOLE_FOLLOWS}{console}")
        };
        End { reason, keeps_logs }
    }

    fn serve<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        owner: &UnixStream,
        deadline: Option<Instant>,
        console: &mut LogWriter<'_>,
    ) -> Cause {
        loop {
            let fds = [
                self.process.pidfd.as_fd(),
                self.console.as_fd(),
                self.control.as_fd(),
                owner.as_fd(),
            ];
            let mut waits = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let watched = waits.len() - usize::from(self.record().info.is_detached);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Cause::Expired;
            }
            let _ = poll(
                &mut waits[..watched],
                left.and_then(|left| Timespec::try_from(left).ok()).as_ref(),
            );
            let [has_stopped, has_output, has_client, has_owner_left] =
                waits.map(|wait| !wait.revents().is_empty());
            if has_stopped || has_output && !self.copy_console(console) {
                return Cause::VmStopped;
            }
            if has_owner_left {
                return Cause::OwnerLeft;
            }
            match has_client.then(|| self.next_request()).flatten() {
                Some((Request::Remove, _)) => return Cause::Removed,
                Some((Request::Detach, client)) => reply(&client, self.detach(scope), &[]),
                Some((request, client)) => {
                    let _ = thread::Builder::new()
                        .spawn_scoped(scope, move || self.save_for(request, &client));
                }
                None => {}
            }
        }
    }

    fn next_request(&self) -> Option<(Request, UnixStream)> {
        let (client, _) = self.control.accept().ok()?;
        client.set_read_timeout(Some(CLIENT_PATIENCE)).ok()?;
        match Request::understand(channel::receive(&client).ok()?.0) {
            Ok(request) => return Some((request, client)),
            Err(error) => reply::<()>(&client, Err(error), &[]),
        }
        None
    }

    /// Says whether the console is still open.
    fn copy_console(&self, log: &mut LogWriter<'_>) -> bool {
        let mut buffer = [0; 4096];
        let count = (&self.console).read(&mut buffer).unwrap_or(0);
        log.append(&buffer[..count]);
        count > 0
    }

    fn detach<'s>(&'s self, scope: &'s Scope<'s, '_>) -> Result<()> {
        if self.record().info.is_detached {
            return Ok(());
        }
        let log_main = || {
            let process = self.agent().attach(None).ok()??;
            let log = Mutex::new(LogWriter::new(self.folder, Log::Output));
            let status = Child::new(process, None, false)
                .ok()?
                .wait_into(&mut LogWriter::shared(&log), &mut LogWriter::shared(&log));
            let code = exit_code(status.ok()?);
            self.update(|info| info.exit_code = Some(code)).ok()
        };
        thread::Builder::new().spawn_scoped(scope, log_main).during(|| "start a thread")?;
        self.update(|info| info.is_detached = true)
    }

    /// Does what takes long, on a thread of its own.
    fn save_for(&self, request: Request, client: &UnixStream) {
        let path = |text: Text| PathBuf::from(text.to_os_string());
        match request {
            Request::Snapshot { path: target, parent } => {
                reply(client, self.snapshot(&path(target), parent.map(path).as_deref()), &[])
            }
            Request::RecordWorkingSet { snapshot } => {
                reply(client, self.record_working_set(&path(snapshot)), &[])
            }
            _ => match self.fork() {
                Ok((cost, Origin { manifest, files, extents })) => {
                    reply(client, Ok(Forked { cost, extents, manifest }), &files)
                }
                Err(error) => reply::<()>(client, Err(error), &[]),
            },
        }
    }

    pub(super) fn agent(&self) -> Agent {
        let path = self.folder.file(Folder::AGENT);
        Agent::new(move || UnixStream::connect(&path))
    }

    pub(super) fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    fn update(&self, change: impl FnOnce(&mut Info)) -> Result<()> {
        let mut record = self.record();
        change(&mut record.info);
        self.folder.write_record(&record)
    }
}

fn reply<T: Serialize>(client: &UnixStream, result: Result<T>, files: &[Arc<File>]) {
    let fds: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    let _ = channel::send(client, &result.map_err(Complaint::new), &fds);
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
