//! The worker's main loop, which carries out its supervisor's tasks.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use calve_protocol::worker::{Event, Task};
use calve_protocol::{During, Result, channel};
use calve_vm::{Exit, Machine};
use rustix::event::{PollFd, PollFlags, poll};

use crate::activity;
use crate::hold::{self, Hold};
use crate::main_log::MainLog;
use crate::ports::Ports;
use crate::rewind::Rewinder;
use crate::save::save;
use crate::usage::{self, SpaceWait};

/// Carries out tasks until the VM ends, and returns why it did.
pub(crate) fn serve(
    machine: &mut Machine,
    supervisor: UnixStream,
    mut ports: Ports,
    rewinder: Option<Rewinder<'_>>,
) -> Result<Exit> {
    let supervisor = Arc::new(supervisor);
    let mut main_log: Option<MainLog> = None;
    let mut hold = Hold::default();
    let mut space_wait = SpaceWait::default();
    // New devices count from zero, and a guest that is rolled back again and again is not idle.
    let mut earlier_packets = 0;
    loop {
        let mut polled = [supervisor.as_fd(), machine.exit_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut polled, None)).during(|| "wait for a task")?;
        if let Some(exit) = machine.try_wait() {
            if let Some(log) = main_log {
                log.finish();
            }
            if let Some(crash) = machine.crash_report() {
                log::error!("{crash}");
            }
            return Ok(exit);
        }
        let task = channel::receive(&supervisor).during(|| "receive a task")?;
        let outcome = match task {
            Task::Save(task) if hold.is_on() => hold.save(machine, task),
            Task::Save(task) => save(machine, task, None, &supervisor),
            Task::SaveInGroup(task, barrier) => save(machine, task, Some(barrier), &supervisor),
            Task::CheckCanResume => hold::check_can_resume(machine, &supervisor),
            Task::Hold => hold.begin(machine, &supervisor),
            Task::Release => hold.end(machine, &supervisor),
            Task::FinishLog => {
                main_log.take().into_iter().for_each(MainLog::finish);
                Ok(Event::Done)
            }
            Task::Activity => {
                let is_logging = main_log.as_ref().is_some_and(MainLog::is_attached);
                let own_connections = u64::from(is_logging) + u64::from(ports.is_linked());
                let mut activity = activity::measure(machine, own_connections);
                activity.packets += earlier_packets;
                Ok(Event::Activity(activity))
            }
            Task::Rewind { request, overlay, limits, has_nested_paging } => match &rewinder {
                Some(rewinder) if !ports.is_linked() => {
                    earlier_packets += activity::measure(machine, 0).packets;
                    let rewound =
                        rewinder.rewind(machine, request, overlay, limits, has_nested_paging);
                    if let Ok(Some(_)) = rewound {
                        main_log.take().into_iter().for_each(MainLog::finish);
                    }
                    rewound.map(Event::Rewound)
                }
                _ => Ok(Event::Rewound(None)),
            },
            Task::Listen(listeners) => ports.listen(listeners, &supervisor),
            Task::Connect { socket, guest_port } => ports.connect(socket, guest_port, &supervisor),
            Task::CountTraffic => Ok(Event::Traffic(ports.add_to(usage::count_traffic(machine)))),
            Task::LimitRates(limits) => {
                ports.limit_rate(limits.network_rate);
                usage::limit_rates(machine, limits).map(|()| Event::Limited)
            }
            Task::RetryWrites => space_wait.retry(machine),
            Task::WorkingSet => working_set(machine),
            Task::LogMain { output, exit_code } => MainLog::start(&supervisor, output, exit_code)
                .map(|log| {
                    main_log = Some(log);
                    Event::Logging
                }),
        };
        let answer = outcome.unwrap_or_else(|error| Event::Failed(error.into()));
        channel::send(&supervisor, &answer).during(|| "answer the supervisor")?;
    }
}

fn working_set(machine: &Machine) -> Result<Event> {
    let (snapshot, working_set) = machine.working_set()?;
    Ok(Event::WorkingSet { snapshot, working_set })
}
