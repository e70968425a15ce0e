//! Holds a guest still for a suspend. Anything that it did after the saved instant would be lost.

use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use calve_agent::{Agent, Frozen};
use calve_protocol::control::SnapshotCost;
use calve_protocol::worker::{Event, SaveTask};
use calve_protocol::{During, Error, Result};
use calve_vm::{Machine, SaveHooks};

use crate::agent::with_agent;
use crate::save::FREEZE_TIMEOUT;

/// What the agent said when it froze the guest's processes, from when it was asked to.
#[derive(Default)]
pub(crate) struct Hold(Option<Frozen>);

impl Hold {
    pub(crate) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn begin(
        &mut self,
        machine: &mut Machine,
        supervisor: &Arc<UnixStream>,
    ) -> Result<Event> {
        machine.check_has_space()?;
        // Even after a failure the processes may be frozen.
        let frozen = self.0.insert(Frozen::default());
        *frozen =
            ask(machine, supervisor, "freeze the guest's processes", Agent::freeze_for_snapshot)?;
        machine.pause()?;
        Ok(Event::Done)
    }

    pub(crate) fn save(&mut self, machine: &mut Machine, task: SaveTask) -> Result<Event> {
        let (report, pages) = machine.save(&task.into_files()?, self)?;
        let cost = SnapshotCost {
            pause: report.pause,
            frozen: Duration::ZERO,
            bytes_copied_in_pause: report.bytes_copied_in_pause,
            warnings: self.0.iter().flat_map(|frozen| frozen.warnings.clone()).collect(),
        };
        Ok(Event::Saved { cost, pages })
    }

    pub(crate) fn end(
        &mut self,
        machine: &mut Machine,
        supervisor: &Arc<UnixStream>,
    ) -> Result<Event> {
        if self.0.take().is_some() {
            machine.resume()?;
            ask(machine, supervisor, "thaw the guest's processes", Agent::thaw)?;
        }
        Ok(Event::Done)
    }
}

impl SaveHooks for Hold {
    fn before_pause(&mut self) -> calve_vm::Result<Vec<Range<u64>>> {
        Ok(self.0.iter().flat_map(|frozen| frozen.wiped_pages.clone()).collect())
    }
}

pub(crate) fn check_can_resume(
    machine: &mut Machine,
    supervisor: &Arc<UnixStream>,
) -> Result<Event> {
    machine.check_has_space()?;
    ask(machine, supervisor, "save the sandbox", Agent::check_can_resume).map(|()| Event::Done)
}

fn ask<T>(
    machine: &mut Machine,
    supervisor: &Arc<UnixStream>,
    operation: &'static str,
    request: fn(&Agent, Option<Instant>) -> calve_agent::Result<T>,
) -> Result<T> {
    let deadline = Some(Instant::now() + FREEZE_TIMEOUT);
    let answer = with_agent(machine, supervisor, |_, agent| request(&agent, deadline));
    answer.during(|| "watch the guest")?.map_err(|cause| match machine.try_wait() {
        Some(exit) => Error::Stopped(Some(exit)),
        None => Error::Agent { operation, cause },
    })
}
