//! What the worker of a clone does about working sets and pools.

use std::fs::File;
use std::os::unix::net::UnixStream;

use calve_protocol::stop::WorkerExit;
use calve_protocol::worker::{Held, RamLayout};
use calve_protocol::{During, Fd, Result, channel};
use calve_snapshot::StateReader;
use calve_snapshot::memory::{PageSet, WorkingSet};
use calve_vm::Machine;

use crate::exit::exit;

/// The `learned` working set is this job's, or the start's. The one that was `recorded` in the snapshot may be any
/// job's, so it only says what to read from a disk, and costs a clone no copies.
pub(crate) fn choose_working_set(
    recorded: Option<WorkingSet>,
    learned: Option<File>,
    ram_pages: u64,
) -> Option<WorkingSet> {
    let learned = learned.and_then(|file| StateReader::read_from(&file).ok()?.take().ok());
    let Some(recorded) = recorded else { return learned };
    let WorkingSet { written, used } = learned.unwrap_or_default();
    // A set is a bit for each page up to its last, and a snapshot may name any.
    let runs = used.into_iter().chain(recorded.used).filter(|run| run.end <= ram_pages);
    Some(WorkingSet { written, used: PageSet::from_iter(runs).cover(WorkingSet::MAX_READS) })
}

/// Returns a call that tells the supervisor that the clone is ready, and waits for its answer.
pub(crate) fn hold_until_claimed(supervisor: &UnixStream) -> Result<Box<dyn Fn() + Send>> {
    let supervisor = supervisor.try_clone().during(|| "duplicate an fd")?;
    Ok(Box::new(move || {
        let claimed = channel::send(&supervisor, &Held)
            .and_then(|()| channel::receive::<Held>(&supervisor))
            .during(|| "wait in the pool");
        if let Err(error) = claimed {
            exit(WorkerExit::Failed(error.into()));
        }
    }))
}

/// Without it, the supervisor just learns nothing from this clone.
pub(crate) fn send_layout(machine: &Machine, socket: &UnixStream) {
    let (page_map, spans) = machine.ram().layout();
    if let Some(page_map) = page_map.share().map(Fd::new) {
        let _ = channel::send(socket, &RamLayout { page_map, spans });
    }
}
