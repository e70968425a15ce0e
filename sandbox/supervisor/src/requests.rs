//! Serves the clients of the control socket.

use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread::{self, Scope};
use std::time::{Duration, SystemTime};

use calve_home::LogFiles;
use calve_protocol::control::{Forked, Reply, Request};
use calve_protocol::group::Peer;
use calve_protocol::network::NetRequest;
use calve_protocol::record::Record;
use calve_protocol::takeover::{Rewind, Rewound};
use calve_protocol::worker::{Event, Task};
use calve_protocol::{During, Error, Fd, Result, channel, lock};
use serde::Serialize;

use crate::logs::LogWriter;
use crate::running::Running;
use crate::{full_disk, ports, rewinding, saving, suspending, update, usage};

/// How long a client may take to send its request.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Takes the next client and its request. A request that this release does not know is refused.
pub(crate) fn accept(control: &UnixListener) -> Option<(Request, UnixStream)> {
    let (client, _) = control.accept().ok()?;
    client.set_read_timeout(Some(CLIENT_TIMEOUT)).ok()?;
    match Request::receive(&client).ok()? {
        Ok(request) => Some((request, client)),
        Err(error) => {
            let _ = reply::<()>(&client, Err(error));
            None
        }
    }
}

/// Carries a request out and replies. That may take long, so it has a thread of its own.
pub(crate) fn carry_out<'s>(
    running: &'s Running<'_>,
    scope: &'s Scope<'s, '_>,
    request: Request,
    client: &UnixStream,
) {
    // A client that has gone needs no reply.
    let _ = match request {
        Request::Snapshot { path, parent } => {
            let parent = parent.map(|parent| parent.to_path_buf());
            let path = path.to_path_buf();
            reply(client, saving::snapshot(running, &path, parent.as_deref(), None, client))
        }
        Request::SnapshotInGroup { path, barrier } => reply(
            client,
            saving::snapshot(running, &path.to_path_buf(), None, Some(barrier), client),
        ),
        Request::Fork => send_fork(client, saving::fork(running, None)),
        Request::ForkInGroup { barrier } => send_fork(client, saving::fork(running, Some(barrier))),
        Request::Link(peer) => reply(client, link(running, peer)),
        Request::RecordWorkingSet { snapshot } => {
            reply(client, saving::record_working_set(running, &snapshot.to_path_buf()))
        }
        Request::Detach => reply(client, detach(running, scope)),
        Request::Usage => reply(client, usage::measure(running)),
        Request::Update(changes) => reply(client, update::update(running, &changes)),
        Request::Rename { name } => reply(client, update::rename(running, &name)),
        Request::Publish { listeners, route } => {
            reply(client, ports::publish(running, listeners, route))
        }
        Request::Unpublish(address) => reply(client, ports::unpublish(running, address)),
        Request::Listeners => reply(client, Ok(ports::listeners(running))),
        Request::Connect { socket, guest_port } => {
            reply(client, ports::connect(running, socket, guest_port))
        }
        Request::Checkpoint { tag } => reply(client, suspending::checkpoint(running, &tag)),
        Request::Suspend { idle_since, exports } => {
            reply(client, suspending::suspend(running, idle_since, exports))
        }
        Request::Activity => reply(client, suspending::activity(running)),
        Request::Rewind(request) => rewind(running, scope, request, client),
        Request::Commit => reply::<()>(client, Err(Error::UnexpectedAnswer)),
        Request::Identified | Request::Remove | Request::HandOver => {
            unreachable!("the main loop serves these itself")
        }
    };
}

/// Rolls back in place, and then takes up the log of the main process again.
fn rewind<'s>(
    running: &'s Running<'_>,
    scope: &'s Scope<'s, '_>,
    request: Rewind,
    client: &UnixStream,
) -> io::Result<()> {
    let Some(tasks) = rewinding::lock_if_idle(running) else {
        return reply::<Rewound>(client, Ok(None));
    };
    let rewound = rewinding::rewind(running, &tasks, request);
    let Ok(Some(_)) = rewound else { return reply(client, rewound) };
    let is_recorded = running.update_record(|_| ()).is_ok();
    let replied = reply(client, rewound);
    if running.is_detached() {
        let _ = log_main(running, scope, &tasks);
    }
    drop(tasks);
    if !is_recorded {
        keep_trying_to_record(running, |_| ());
    }
    replied
}

/// Starts logging the main process, and stops following the owner.
fn detach<'s>(running: &'s Running<'_>, scope: &'s Scope<'s, '_>) -> Result<()> {
    let tasks = lock(&running.tasks);
    if running.is_detached() {
        return Ok(());
    }
    log_main(running, scope, &tasks)?;
    running.update_record(|record| record.info.is_detached = true)
}

pub(crate) fn log_main<'s>(
    running: &'s Running<'_>,
    scope: &'s Scope<'s, '_>,
    tasks: &UnixStream,
) -> Result<()> {
    let (mut output, output_writer) = io::pipe().during(|| "create a pipe")?;
    let (mut exit_code, exit_code_writer) = io::pipe().during(|| "create a pipe")?;
    let restored = running.record().info.restored;
    let log_main = move || {
        io::copy(&mut output, &mut LogWriter::new(running.directory, LogFiles::OUTPUT)).ok()?;
        let mut end = [0; 2];
        exit_code.read_exact(&mut end).ok()?;
        record_exit(running, restored, end[0].into(), end[1] == 1);
        Some(())
    };
    thread::Builder::new().spawn_scoped(scope, log_main).during(|| "start a thread")?;
    let task =
        Task::LogMain { output: Fd::new(output_writer), exit_code: Fd::new(exit_code_writer) };
    match running.ask(tasks, &task)? {
        Event::Logging => Ok(()),
        _ => Err(Error::UnexpectedAnswer),
    }
}

/// An exit does not count if the guest has been rewound since it was `restored`.
fn record_exit(
    running: &Running<'_>,
    restored: Option<SystemTime>,
    exit_code: i32,
    ran_out_of_memory: bool,
) {
    keep_trying_to_record(running, |Record { info, .. }| {
        if info.restored == restored {
            (info.exit_code, info.ran_out_of_memory) = (Some(exit_code), ran_out_of_memory);
        }
    });
}

/// The host's disk may be full, and nothing else knows of the change.
fn keep_trying_to_record(running: &Running<'_>, change: impl Fn(&mut Record) + Copy) {
    while running.update_record(change).is_err()
        && !running.worker.exits_within(full_disk::RETRY_INTERVAL)
    {}
}

pub(crate) fn link(running: &Running<'_>, peer: Peer) -> Result<()> {
    running.network.as_ref().ok_or(Error::UnexpectedAnswer)?.ask(&NetRequest::Link(peer))
}

fn send_fork(client: &UnixStream, result: Result<Forked>) -> io::Result<()> {
    match result {
        Ok(forked) => forked.send(client),
        Err(error) => reply::<()>(client, Err(error)),
    }
}

pub(crate) fn reply<T: Serialize>(client: &UnixStream, result: Result<T>) -> io::Result<()> {
    let reply: Reply<T> = result.map_err(Into::into);
    channel::send(client, &reply)
}
