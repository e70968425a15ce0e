//! Takes checkpoints, and suspends the sandbox. The client holds the lock on its saved states.

use std::fs;
use std::os::unix::net::UnixStream;

use calve_home::Directory;
use calve_home::saved::{Layers, Place, SavedStates};
use calve_protocol::control::{Activity, SavedCost};
use calve_protocol::worker::{Event, Task};
use calve_protocol::{During, Error, Result, lock};

use crate::running::Running;
use crate::{ports, saved_states, saving};

pub(crate) fn checkpoint(running: &Running<'_>, tag: &str) -> Result<SavedCost> {
    let (tasks, states) = (lock(&running.tasks), SavedStates::create(running.directory)?);
    if states.has(Place::Checkpoint(tag))? {
        return Err(Error::Config(format!(
            "the sandbox has a checkpoint called {tag:?}; delete that first, or choose another tag"
        )));
    }
    running.order(&tasks, &Task::CheckCanResume)?;
    let cost = saved_states::save(running, &tasks, &states, Place::Checkpoint(tag))?;
    states.hold(&lock(&running.lineage).layers);
    Ok(cost)
}

/// Saves the VM and ends it. It goes on if that fails, or if it has been used since `idle_since`,
/// and then the result is `None`. With `exports`, the same instant is also saved as a snapshot.
pub(crate) fn suspend(
    running: &Running<'_>,
    idle_since: Option<Activity>,
    exports: bool,
) -> Result<Option<SavedCost>> {
    let (tasks, states) = (lock(&running.tasks), SavedStates::create(running.directory)?);
    let [public, hidden] =
        [Directory::AGENT, Directory::STARTING_AGENT].map(|name| running.directory.file(name));
    // A client that comes from here on waits for the outcome.
    fs::rename(&public, &hidden).during(|| "rename the agent's socket")?;
    let save = || {
        ports::hold_back(running, &tasks)?;
        if idle_since.is_some() && idle_since != Some(ask_activity(running, &tasks)?) {
            return Ok(None);
        }
        running.order(&tasks, &Task::CheckCanResume)?;
        running.order(&tasks, &Task::Hold)?;
        saved_states::save(running, &tasks, &states, Place::Suspended).map(Some)
    };
    let saved = save();
    if !matches!(saved, Ok(Some(_))) {
        let released = running.order(&tasks, &Task::Release);
        let released = released.and(ports::serve(running, &tasks));
        let renamed = fs::rename(hidden, public).during(|| "rename the agent's socket");
        return saved.and(released).and(renamed).map(|()| None);
    }
    let exported =
        exports.then(|| saving::publish(running, &tasks, &states.export(), None, None, || true));
    let _ = running.order(&tasks, &Task::FinishLog);
    running.worker.kill();
    states.hold(&Layers::default());
    exported.transpose().and(saved)
}

pub(crate) fn activity(running: &Running<'_>) -> Result<Activity> {
    ask_activity(running, &lock(&running.tasks))
}

fn ask_activity(running: &Running<'_>, tasks: &UnixStream) -> Result<Activity> {
    match running.ask(tasks, &Task::Activity)? {
        Event::Activity(activity) => Ok(activity),
        _ => Err(Error::UnexpectedAnswer),
    }
}
