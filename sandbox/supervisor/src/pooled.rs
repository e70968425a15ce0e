//! Keeps a clone in its pool until someone claims it.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use calve_protocol::launch::{Claim, Event};
use calve_protocol::worker::Held;
use calve_protocol::{During, Error, Result, WireError, channel};
use rustix::event::{PollFd, PollFlags, poll};

use crate::worker::WorkerProcess;

/// Tells the pool when the clone is restored, and lets its guest run once it has been claimed.
pub(crate) fn await_claim(
    worker: &WorkerProcess,
    tasks: &UnixStream,
    owner: &UnixStream,
) -> Result<Claim> {
    let vmm_ended = || Error::Worker(WireError::Failed(worker.end().to_string()));
    if first_readable([owner, tasks])? == 1 {
        // A worker that sends half a message must not keep this process from seeing its pool end.
        tasks.set_read_timeout(Some(Duration::from_secs(10))).during(|| "set a timeout")?;
        channel::receive::<Held>(tasks).map_err(|_| vmm_ended())?;
        tasks.set_read_timeout(None).during(|| "set a timeout")?;
        channel::send(owner, &Event::Pooled).during(|| "reach the pool")?;
    }
    if first_readable([owner, tasks])? == 1 {
        return Err(vmm_ended());
    }
    let claim = channel::receive(owner).during(|| "wait in the pool")?;
    // The guest's processes stay frozen until its new owner has given it an identity.
    channel::send(tasks, &Held).map_err(|_| vmm_ended())?;
    Ok(claim)
}

fn first_readable(sockets: [&UnixStream; 2]) -> Result<usize> {
    let mut polled = sockets.map(|socket| PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut polled, None)).during(|| "wait in the pool")?;
    Ok(usize::from(polled[0].revents().is_empty()))
}
