//! Has the worker roll back in place, to the checkpoint that its VM was restored from.
//!
//! Nothing that needs the host's disk comes after the worker's step, so a full one changes nothing.

use std::os::unix::net::UnixStream;
use std::sync::MutexGuard;
use std::time::{Duration, Instant, SystemTime};

use calve_home::saved::{Place, SavedStates};
use calve_protocol::takeover::{Rewind, Rewound};
use calve_protocol::worker::{Event, Task};
use calve_protocol::{During, Error, Fd, Result, lock};

use crate::ports;
use crate::running::Running;

/// A task that takes longer may be waiting for a guest that hangs. A new VM does not wait for it.
const PATIENCE: Duration = Duration::from_secs(1);

/// The socket to the worker, unless that stays busy.
pub(crate) fn lock_if_idle<'a>(running: &'a Running<'_>) -> Option<MutexGuard<'a, UnixStream>> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match running.tasks.try_lock() {
            Ok(tasks) => return Some(tasks),
            Err(_) if Instant::now() >= deadline => return None,
            Err(_) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// It changes the record only in memory, and the caller writes that.
pub(crate) fn rewind(
    running: &Running<'_>,
    tasks: &UnixStream,
    request: Rewind,
) -> Result<Rewound> {
    let (states, lineage) = (SavedStates::create(running.directory)?, &mut *lock(&running.lineage));
    let place = Place::Checkpoint(&request.tag);
    let origin = lineage.origin.as_mut().filter(|it| states.has_state_file(place, &it.state));
    let Some(origin) = origin.filter(|_| ports::listeners(running).is_empty()) else {
        return Ok(None);
    };
    let create_overlay = || tempfile::tempfile_in(running.directory.file(".")).map(Fd::new);
    let overlay = running.manifest.has_disk.then(create_overlay).transpose();
    let overlay = overlay.during(|| "create the sandbox's disk")?;
    let own_overlay = overlay.as_ref().map(|it| it.file().try_clone()).transpose();
    let own_overlay = own_overlay.during(|| "duplicate an fd")?;
    let limits = running.record().info.settings.limits;
    let has_nested_paging = calve_worker::has_nested_paging();
    let task = Task::Rewind { request, overlay, limits, has_nested_paging };
    let warnings = match running.ask(tasks, &task)? {
        Event::Rewound(Some(warnings)) => warnings,
        Event::Rewound(None) => return Ok(None),
        _ => return Err(Error::UnexpectedAnswer),
    };

    *lock(&running.overlay) = own_overlay;
    if std::mem::take(&mut origin.is_superseded) {
        (lineage.layers, lineage.are_durable) = (origin.layers.clone(), true);
        states.hold(&lineage.layers);
    }
    let info = &mut running.record().info;
    (info.restored, info.exit_code) = (Some(SystemTime::now()), origin.exit_code);
    info.ran_out_of_memory &= info.exit_code.is_some();
    Ok(Some(warnings))
}
