//! Hands a running sandbox to another supervisor, and takes it back if that one fails.
//!
//! The worker is only stopped meanwhile, so a guest need not be healthy to be rolled back.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;

use calve_home::Directory;
use calve_jailer::cgroup;
use calve_protocol::control::Reply;
use calve_protocol::record::Record;
use calve_protocol::takeover::{Committed, Handover};
use calve_protocol::{During, Fd, channel};

use crate::ports;
use crate::running::Running;

/// Returns whether a successor has the sandbox. The client passes its end of `client` on to that.
pub(crate) fn hand_over(running: &Running<'_>, owner: &UnixStream, client: &UnixStream) -> bool {
    // No other thread may write the record while the successor does.
    let mut record = running.record();
    let mut parked = Vec::new();
    let mut prepare = || {
        let handover = share(running, (!record.info.is_detached).then_some(owner))?;
        for names in Directory::PARKED_SOCKETS {
            let [own, parked_path] = names.map(|name| running.directory.file(name));
            fs::rename(&own, &parked_path)?;
            parked.push((own, parked_path));
        }
        client.set_read_timeout(None)?;
        io::Result::Ok(handover)
    };
    let handover = prepare().during(|| "hand the sandbox over");
    let is_offered = handover.is_ok();
    if is_offered {
        running.worker.stop();
    }
    let reply: Reply<Handover> = handover.map_err(Into::into);
    let is_sent = channel::send(client, &reply).is_ok();
    if is_offered && is_sent && channel::receive::<Committed>(client).is_ok() {
        running.has_successor.store(true, Ordering::Relaxed);
        if let Ok(Some(current)) = running.directory.read_record() {
            *record = current;
        }
        return true;
    }
    if is_offered {
        undo_successor(running.directory, &record);
    }
    // The agent's socket comes last, because clients take that as the sign to go on.
    for (own, parked_path) in parked.into_iter().rev() {
        let _ = fs::rename(parked_path, own);
    }
    running.worker.resume();
    false
}

fn share(running: &Running<'_>, owner: Option<&UnixStream>) -> io::Result<Handover> {
    let share = |fd: &dyn AsFd| fd.as_fd().try_clone_to_owned().map(Fd::new);
    let lease = running.leases.1.iter().flat_map(|slot| slot.lease.fds());
    Ok(Handover {
        directory: share(&running.directory.handle)?,
        lease: lease.map(|fd| share(&fd)).collect::<io::Result<_>>()?,
        owner: owner.map(|owner| share(owner)).transpose()?,
        listeners: ports::listeners(running),
    })
}

/// Removes what a successor has made, in case it was killed.
fn undo_successor(directory: &Directory, own: &Record) {
    let _ = fs::remove_file(directory.file(Directory::STARTING_AGENT));
    let Ok(Some(theirs)) = directory.read_record() else { return };
    let mut cgroups = theirs.all_cgroups();
    cgroups.retain(|path| !own.cgroups.contains(path));
    let _ = cgroup::remove(&cgroups);
    let _ = directory.write_record(own);
}
