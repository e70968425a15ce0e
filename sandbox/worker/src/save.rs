//! Writes a snapshot, with the guest's processes frozen across its instant so that in a clone none
//! runs before the clone has its own identity.

use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use calve_agent::Agent;
use calve_protocol::control::SnapshotCost;
use calve_protocol::worker::{Event, SaveTask};
use calve_protocol::{During, Error, Fd, Result};
use calve_vm::{Machine, SaveHooks};

use crate::agent::with_agent;
use crate::barrier::Barrier;

/// How long a guest may take to freeze or thaw its processes.
pub(crate) const FREEZE_TIMEOUT: Duration = Duration::from_secs(120);

/// With a `barrier`, it keeps in step with the rest of a group.
pub(crate) fn save(
    machine: &mut Machine,
    task: SaveTask,
    barrier: Option<Fd>,
    supervisor: &Arc<UnixStream>,
) -> Result<Event> {
    // Such a guest is paused, and would not answer.
    machine.check_has_space()?;
    let files = task.into_files()?;
    let (saved, freezer) = with_agent(machine, supervisor, |machine, agent| {
        let mut freezer = Freezer::new(agent);
        let saved = match barrier {
            Some(socket) => Barrier::new(socket, &mut freezer, FREEZE_TIMEOUT)
                .and_then(|mut barrier| machine.save(&files, &mut barrier)),
            None => machine.save(&files, &mut freezer),
        };
        // After a failure, they may still be frozen.
        freezer.thaw();
        (saved, freezer)
    })
    .during(|| "watch the guest during its snapshot")?;

    if let Some(cause) = freezer.freeze_error {
        return Err(match machine.try_wait() {
            Some(exit) => Error::Stopped(Some(exit)),
            None => {
                Error::Agent { operation: "freeze the guest's processes for a snapshot", cause }
            }
        });
    }
    let (report, pages) = saved?;
    // A sandbox may end the moment that it is thawed, and its snapshot is good all the same.
    if let Some(cause) = freezer.thaw_error.filter(|_| machine.try_wait().is_none()) {
        let operation = "thaw the guest's processes, which are still frozen";
        return Err(Error::Agent { operation, cause });
    }
    let cost = SnapshotCost {
        pause: report.pause,
        frozen: freezer.frozen_for,
        bytes_copied_in_pause: report.bytes_copied_in_pause,
        warnings: freezer.warnings,
    };
    Ok(Event::Saved { cost, pages })
}

/// Freezes and thaws the guest's processes, and remembers how that went.
struct Freezer {
    agent: Agent,
    frozen_since: Option<Instant>,
    frozen_for: Duration,
    warnings: Vec<String>,
    freeze_error: Option<calve_agent::Error>,
    thaw_error: Option<calve_agent::Error>,
}

impl Freezer {
    fn new(agent: Agent) -> Self {
        Self {
            agent,
            frozen_since: None,
            frozen_for: Duration::ZERO,
            warnings: Vec::new(),
            freeze_error: None,
            thaw_error: None,
        }
    }

    fn thaw(&mut self) {
        let Some(since) = self.frozen_since.take() else { return };
        let thaw = || self.agent.thaw(Some(Instant::now() + FREEZE_TIMEOUT));
        self.thaw_error = thaw().or_else(|_| thaw()).err();
        self.frozen_for = since.elapsed();
    }
}

impl SaveHooks for Freezer {
    fn before_pause(&mut self) -> calve_vm::Result<Vec<Range<u64>>> {
        let now = *self.frozen_since.insert(Instant::now());
        match self.agent.freeze_for_snapshot(Some(now + FREEZE_TIMEOUT)) {
            Ok(frozen) => {
                self.warnings = frozen.warnings;
                Ok(frozen.wiped_pages)
            }
            Err(error) => {
                self.freeze_error = Some(error);
                Err(calve_vm::Error::Cancelled)
            }
        }
    }

    fn after_resume(&mut self) {
        self.thaw();
    }
}
