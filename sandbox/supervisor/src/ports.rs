//! Keeps the listeners of the sandbox's published ports, and has its worker serve them. The
//! supervisor itself accepts no connection.

use std::net::SocketAddrV4;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;

use calve_jailer::cgroup;
use calve_protocol::network::NetRequest;
use calve_protocol::ports::{self, Listener, Route};
use calve_protocol::worker::Task;
use calve_protocol::{Error, Fd, Result, lock};

use crate::running::Running;

/// Serves these too, and records them.
pub(crate) fn publish(running: &Running<'_>, mut added: Vec<Listener>, route: Route) -> Result<()> {
    added.iter_mut().for_each(|listener| listener.route = route);
    let network = running.network.as_ref().filter(|_| route == Route::Network);
    if route == Route::Network && network.is_none() {
        return Err(Error::Config(
            "this guest was booted by calve 0.1.0, whose agent cannot relay a port; give it \
             --net user, or boot and snapshot it again"
                .into(),
        ));
    }
    let (tasks, old) = (lock(&running.tasks), listeners(running));
    let all = [&old[..], &added].concat();
    ports::check_count(all.len())?;
    store(running, all)?;
    let served = match network {
        Some(network) => added.iter().try_for_each(|Listener { socket, guest_port, .. }| {
            network.ask(&NetRequest::Listen { listener: socket.clone(), guest_port: *guest_port })
        }),
        None => serve(running, &tasks),
    };
    if served.is_err() {
        added.iter().for_each(Listener::close);
        let _ = store(running, old);
    }
    served
}

/// Whichever process serves the port finds that it is closed.
pub(crate) fn unpublish(running: &Running<'_>, address: SocketAddrV4) -> Result<()> {
    let _tasks = lock(&running.tasks);
    let (removed, kept): (Vec<_>, _) =
        listeners(running).into_iter().partition(|listener| listener.address == address);
    store(running, kept)?;
    removed.iter().for_each(Listener::close);
    Ok(())
}

pub(crate) fn connect(running: &Running<'_>, socket: Fd, guest_port: u16) -> Result<()> {
    make_room(running)?;
    running.order(&lock(&running.tasks), &Task::Connect { socket, guest_port })
}

pub(crate) fn listeners(running: &Running<'_>) -> Vec<Listener> {
    lock(&running.listeners).clone()
}

/// Has the worker accept connections at all the ports that are not the network process's.
pub(crate) fn serve(running: &Running<'_>, tasks: &UnixStream) -> Result<()> {
    let mut all = listeners(running);
    all.retain(|listener| listener.route == Route::Agent);
    if all.is_empty() {
        return Ok(());
    }
    make_room(running)?;
    running.order(tasks, &Task::Listen(all))
}

/// Lets new connections wait, until [`serve`] or for the sandbox's next VM.
pub(crate) fn hold_back(running: &Running<'_>, tasks: &UnixStream) -> Result<()> {
    if lock(&running.listeners).is_empty() {
        return Ok(());
    }
    running.order(tasks, &Task::Listen(Vec::new()))
}

/// Frees the ports, although the worker may have their sockets for a moment longer.
pub(crate) fn close_all(running: &Running<'_>) {
    lock(&running.listeners).iter().for_each(Listener::close);
}

fn store(running: &Running<'_>, all: Vec<Listener>) -> Result<()> {
    let published = ports::describe(&all);
    if running.record().info.settings.published != published {
        running.update_record(|record| record.info.settings.published = published)?;
    }
    *lock(&running.listeners) = all;
    Ok(())
}

/// The kernel charges the buffers of the worker's connections to its cgroup, and clients that do
/// not read must not make that run out of memory.
fn make_room(running: &Running<'_>) -> Result<()> {
    if !running.has_room_for_ports.swap(true, Ordering::Relaxed) {
        let cgroups = running.record().cgroups.clone();
        cgroup::raise_memory_limit(&cgroups, ports::MAX_MEMORY_BYTES)?;
    }
    Ok(())
}
