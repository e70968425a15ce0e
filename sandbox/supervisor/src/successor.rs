//! Takes over a sandbox that is suspended, has stopped, or is being rolled back.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::SystemTime;

use calve_home::saved::{Place, SavedStates};
use calve_home::{Directory, LogFiles};
use calve_protocol::control::{Reply, Request};
use calve_protocol::record::Record;
use calve_protocol::stop::{Stop, StopReason};
use calve_protocol::takeover::{Committed, Takeover};
use calve_protocol::{During, Error, Fd, Result, channel, lock, printable};
use rustix::event::{PollFd, PollFlags, poll};

use crate::logs::LogWriter;
use crate::requests;
use crate::running::Running;

/// Opens the sandbox's directory, which is locked already, and frees the names of its sockets.
pub(crate) fn open_directory(takeover: &Takeover, path: PathBuf) -> Result<Directory> {
    let handle = takeover.handover.directory.file().try_clone().during(|| "duplicate an fd")?;
    let directory = Directory { handle, path };
    directory.set_waits_for_space(false);
    for name in [Directory::AGENT, Directory::STARTING_AGENT, Directory::CONTROL] {
        match fs::remove_file(directory.file(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.during(|| format!("write to {:?}", directory.path))?,
        }
    }
    Ok(directory)
}

/// Notes the successor's cgroups before they are made, and changes nothing else on disk. It returns
/// the sandbox's record as it will be, given that of a `new` one.
pub(crate) fn prepare_record(
    takeover: &Takeover,
    new: Record,
    directory: &Directory,
) -> Result<Record> {
    let mut record = takeover.record.clone();
    record.other_cgroups.retain(|path| path.exists());
    let mut earlier = record.all_cgroups();
    earlier.retain(|path| path.exists());
    record.other_cgroups.extend(new.cgroups.iter().cloned());
    directory.write_record(&record)?;

    record.clear_stop();
    (record.cgroups, record.other_cgroups) = (new.cgroups, earlier);
    let info = &mut record.info;
    info.first_supervisor_pid.get_or_insert(info.supervisor_pid);
    (info.supervisor_pid, info.uid) = (new.info.supervisor_pid, new.info.uid);
    (info.address, info.warnings) = (new.info.address, new.info.warnings);
    info.exit_code = takeover.exit_code;
    info.ran_out_of_memory &= info.exit_code.is_some();
    Ok(record)
}

/// Serves the launcher until it commits, and then makes `owner` the sandbox's real owner. Otherwise
/// it ends the worker, and returns why.
pub(crate) fn await_commit(
    takeover: Takeover,
    running: &Running<'_>,
    owner: &mut UnixStream,
) -> Option<Stop> {
    let mut console = LogWriter::new(running.directory, LogFiles::CONSOLE);
    let mut copy_console = || {
        let mut buffer = [0; 4096];
        let count = (&running.console).read(&mut buffer).unwrap_or(0);
        console.append(&buffer[..count]);
        count > 0
    };
    let reason = loop {
        let fds = [
            running.worker.pidfd(),
            running.console.as_fd(),
            running.control.as_fd(),
            owner.as_fd(),
        ];
        let mut polled = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut polled, None);
        let [has_exited, has_output, has_client, has_launcher_left] =
            polled.map(|fd| !fd.revents().is_empty());
        if has_exited || has_output && !copy_console() {
            break None;
        }
        if has_launcher_left {
            break Some(StopReason::OwnerLeft);
        }
        let accepted = has_client.then(|| requests::accept(&running.control)).flatten();
        match accepted {
            Some((Request::Identified, _)) => learn_start(running),
            Some((Request::Commit, client)) => {
                let committed = commit(&takeover, running);
                let is_committed = committed.is_ok();
                let reply: Reply<_> = committed.map_err(Into::into);
                let _ = channel::send(&client, &reply);
                if !is_committed {
                    break Some(StopReason::OwnerLeft);
                }
                if let Some(Ok(socket)) = takeover.handover.owner.map(Fd::into_file) {
                    *owner = OwnedFd::from(socket).into();
                }
                return None;
            }
            // That member will not offer it again.
            Some((Request::Link(peer), client)) => {
                let _ = requests::reply(&client, requests::link(running, peer));
            }
            // A removal comes again, once the sandbox is as it was.
            Some((Request::Remove, _)) => break Some(StopReason::Removed),
            Some((_, client)) => {
                let busy = Error::Config("the sandbox is being restored; try again".into());
                let _ = channel::send(&client, &Reply::<()>::Err(busy.into()));
            }
            None => {}
        }
    };
    let workers_reason = running.worker.end();
    while copy_console() {}
    let mut stop = Stop::from(reason.unwrap_or(workers_reason));
    stop.console = printable(console.tail());
    Some(stop)
}

fn learn_start(running: &Running<'_>) {
    let Some(learner) = running.learner.as_ref().filter(|it| it.learns_start) else { return };
    let working_set = running.worker.stop().then(|| learner.measure()).flatten();
    running.worker.resume();
    learner.learn_start(working_set);
}

/// Its last step that can fail is the one that gives the old state up.
fn commit(takeover: &Takeover, running: &Running<'_>) -> Result<()> {
    let (directory, states) = (running.directory, SavedStates::create(running.directory)?);
    running.update_record(|record| record.info.restored = Some(SystemTime::now()))?;
    fs::rename(directory.file(Directory::STARTING_AGENT), directory.file(Directory::AGENT))
        .during(|| "rename the agent's socket")?;
    let mut lineage = lock(&running.lineage);
    lineage.origin.iter_mut().for_each(|origin| origin.exit_code = takeover.exit_code);
    states.hold(&lineage.layers);
    states.retire(Place::Suspended)?;
    if let Some(Ok(predecessor)) = takeover.predecessor.clone().map(Fd::into_file) {
        let _ = channel::send(&OwnedFd::from(predecessor).into(), &Committed);
    }
    // A sandbox that was booted goes on writing to that disk.
    if takeover.overlay.is_none() {
        let _ = states.delete(Place::Stopped);
    }
    Ok(())
}
