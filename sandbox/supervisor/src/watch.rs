//! The supervisor's main loop, which runs until the sandbox stops.

use std::io::{PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use calve_home::{LogFiles, Registry};
use calve_jailer::cgroup;
use calve_protocol::control::{Reply, Request};
use calve_protocol::launch::Event;
use calve_protocol::stop::{Stop, StopReason};
use calve_protocol::{channel, lock, printable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::learning::Learner;
use crate::logs::LogWriter;
use crate::network::NetworkProcess;
use crate::running::{Running, Services};
use crate::{full_disk, ports, predecessor, requests, saved_states};

/// How often to check that the sandbox's directory is still there. Inotify would allow a user only
/// 128 sandboxes, and does not see what another host does.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How long the teardown leaves the CPU to a caller that has just been answered.
const HEAD_START: Duration = Duration::from_millis(2);

const NETWORK_LOST: &str =
    "the sandbox's network process has ended; suspend and resume the sandbox to get a new one";

pub(crate) struct End {
    /// What the owner has yet to be told.
    pub(crate) stop: Option<Stop>,
    /// A detached sandbox that stopped by itself keeps its directory until it is removed, and so
    /// does one that is suspended or has another supervisor.
    pub(crate) keeps_logs: bool,
}

/// The supervisor's own reason to end its sandbox.
struct Removal {
    reason: StopReason,
    /// The client that asked for it.
    client: Option<UnixStream>,
    /// Whether it was asked for, so that a clone has probably finished its job.
    is_deliberate: bool,
}

/// Returns once the worker has gone, and every thread that served it.
pub(crate) fn until_stopped(running: Running<'_>, services: Services, owner: &UnixStream) -> End {
    let mut console = LogWriter::new(running.directory, LogFiles::CONSOLE);
    console.is_shown = running.shows_console;
    let removed = thread::scope(|scope| {
        let running = &running;
        // Only a successor's sandbox is detached from the start.
        if running.is_detached() {
            let log_main = move || requests::log_main(running, scope, &lock(&running.tasks));
            let _ = thread::Builder::new().spawn_scoped(scope, log_main);
        }
        // Only a successor has listeners from the start.
        if !ports::listeners(running).is_empty() {
            let serve_ports = move || ports::serve(running, &lock(&running.tasks));
            let _ = thread::Builder::new().spawn_scoped(scope, serve_ports);
        }
        let removal = serve(running, scope, owner, &mut console);
        // A worker that is only stopped still has its pages to learn from, and takes no CPU from
        // the caller. One that is in the middle of a task has files to let go of.
        let is_idle = running.tasks.try_lock().is_ok();
        let is_stopped = removal.is_some() && is_idle && running.worker.stop();
        if !is_stopped {
            running.worker.kill();
        }
        running.network.iter().for_each(NetworkProcess::end);
        drop(services);
        let has_finished = removal.as_ref().is_some_and(|removal| removal.is_deliberate)
            && !running.directory.is_starting();
        let end = removal.map(|removal| match running.has_successor() {
            true => End { stop: None, keeps_logs: true },
            false => answer_first(running, removal, owner, &mut console),
        });
        if is_stopped {
            thread::sleep(HEAD_START);
            running.learner.iter().filter(|_| has_finished).for_each(Learner::learn_job);
        }
        // This also makes the requests that are under way fail, so that their threads end.
        running.worker.kill();
        end
    });
    removed.unwrap_or_else(|| record_workers_exit(&running, &mut console))
}

/// Frees the name and answers, without waiting for the kernel to free the VM. That takes longer than
/// many a job.
fn answer_first(
    running: &Running<'_>,
    removal: Removal,
    owner: &UnixStream,
    console: &mut LogWriter<'_>,
) -> End {
    ports::close_all(running);
    let mut stop = Stop::from(removal.reason.clone());
    let mut recorded_reason = removal.reason;
    if recorded_reason == StopReason::OwnerLeft {
        while is_readable(&running.console) && copy_console(running, console) {}
        stop.console = printable(console.tail());
        recorded_reason = StopReason::Removed;
    }
    if recorded_reason == StopReason::Expired
        && running.is_detached()
        && let Ok(registry) = Registry::of(running.directory)
    {
        registry.expired().add(running.record().clone());
    }
    // If this process is killed from here on, the next sweep finishes its work.
    let is_recorded = running.update_record(|record| {
        record.info.is_detached = false;
        record.set_stopped(recorded_reason);
    });
    if is_recorded.is_err() || running.directory.free_name().is_err() {
        // The owner is told after the clean-up instead, and the client waits for it.
        return End { stop: Some(stop), keeps_logs: false };
    }
    if let Some(client) = removal.client {
        let _ = channel::send(&client, &Reply::Ok(()));
    }
    let _ = channel::send(owner, &Event::Stopped(stop));
    End { stop: None, keeps_logs: false }
}

fn record_workers_exit(running: &Running<'_>, console: &mut LogWriter<'_>) -> End {
    let mut reason = running.worker.end();
    if running.directory.is_suspended() {
        while copy_console(running, console) {}
        return End { stop: None, keeps_logs: true };
    }
    let was_killed = reason == StopReason::VmmKilled { signal: libc::SIGKILL };
    if was_killed && cgroup::has_oom_kill(&running.record().cgroups) {
        reason = StopReason::HostOutOfMemory;
    }
    let mut stop = Stop::from(reason);
    while copy_console(running, console) {}
    stop.console = printable(console.tail());
    // A signal handler has written its own line.
    if !matches!(stop.reason, StopReason::VmmCrashed { .. }) {
        console.append(format!("calve: {}\n", stop.message).as_bytes());
    }
    let keeps_logs = running.is_detached();
    if keeps_logs {
        let _ = running.update_record(|record| record.set_stopped(stop.reason.clone()));
        if let Err(error) = saved_states::keep_disk(running) {
            console.append(format!("calve: the disk is lost: {error}\n").as_bytes());
        }
    }
    End { stop: Some(stop), keeps_logs }
}

/// Returns why to remove the sandbox, or `None` if its worker has ended.
fn serve<'s>(
    running: &'s Running<'_>,
    scope: &'s Scope<'s, '_>,
    owner: &UnixStream,
    console: &mut LogWriter<'_>,
) -> Option<Removal> {
    let unasked = |reason| Some(Removal { reason, client: None, is_deliberate: false });
    let mut next_check = Instant::now() + CHECK_INTERVAL;
    // Until it is needed, it has no thread of its own.
    let mut disk_full = running.disk_full.as_ref();
    let mut network = running.network.as_ref();
    let mut denials = network.map(|network| &network.denials);
    let mut denial_log = LogWriter::new(running.directory, LogFiles::DENIALS);
    loop {
        let (now, time_left) = (Instant::now(), running.record().info.settings.time_left());
        if time_left == Some(Duration::ZERO) {
            return unasked(StopReason::Expired);
        }
        if next_check <= now {
            if running.directory.is_unreachable() {
                return unasked(StopReason::DirectoryDeleted);
            }
            next_check = now + CHECK_INTERVAL;
        }
        let timeout = time_left.unwrap_or(Duration::MAX).min(next_check - now);

        let fds = [
            running.worker.pidfd(),
            running.console.as_fd(),
            running.control.as_fd(),
            disk_full.map_or(running.worker.pidfd(), AsFd::as_fd),
            network.map_or(running.worker.pidfd(), NetworkProcess::pidfd),
            denials.map_or(running.worker.pidfd(), AsFd::as_fd),
            owner.as_fd(),
        ];
        let mut polled = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        // A detached sandbox has no owner.
        let count = polled.len() - usize::from(running.is_detached());
        let _ = poll(&mut polled[..count], Timespec::try_from(timeout).ok().as_ref());
        let [
            has_exited,
            has_output,
            has_client,
            is_disk_full,
            is_offline,
            has_denial,
            has_owner_left,
        ] = polled.map(|fd| !fd.revents().is_empty());

        if has_denial {
            denials = denials.filter(|pipe| copy(pipe, &mut denial_log));
        }
        if has_exited || has_output && !copy_console(running, console) {
            return None;
        }
        // It may have been detached during the wait.
        if has_owner_left && !running.is_detached() {
            let is_deliberate = rustix::io::read(owner, &mut [0]) == Ok(1);
            return Some(Removal { reason: StopReason::OwnerLeft, client: None, is_deliberate });
        }
        if is_offline && network.take().is_some_and(NetworkProcess::has_failed) {
            console.append(format!("calve: {NETWORK_LOST}\n").as_bytes());
            let _ = running.update_record(|record| record.info.warnings.push(NETWORK_LOST.into()));
        }
        if is_disk_full && let Some(pipe) = disk_full.take() {
            // Without this thread the guest is not paused, but its writes still wait.
            let _ = thread::Builder::new().spawn_scoped(scope, || full_disk::serve(running, pipe));
        }
        if has_client && let Some((request, client)) = requests::accept(&running.control) {
            match request {
                Request::Remove => {
                    let (reason, client) = (StopReason::Removed, Some(client));
                    return Some(Removal { reason, client, is_deliberate: true });
                }
                Request::Identified => learn_start(running, scope),
                Request::HandOver => {
                    if predecessor::hand_over(running, owner, &client) {
                        let reason = StopReason::Removed;
                        return Some(Removal { reason, client: None, is_deliberate: true });
                    }
                }
                request => {
                    let carry_out = move || requests::carry_out(running, scope, request, &client);
                    let _ = thread::Builder::new().spawn_scoped(scope, carry_out);
                }
            }
        }
    }
}

/// The worker is stopped meanwhile, or its job's pages would count as the start's.
fn learn_start<'s>(running: &'s Running<'_>, scope: &'s Scope<'s, '_>) {
    let Some(learner) = running.learner.as_ref().filter(|it| it.learns_start) else { return };
    let working_set = running.worker.stop().then(|| learner.measure()).flatten();
    running.worker.resume();
    let _ = thread::Builder::new().spawn_scoped(scope, || learner.learn_start(working_set));
}

fn is_readable(fd: &impl AsFd) -> bool {
    poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

fn copy_console(running: &Running<'_>, log: &mut LogWriter<'_>) -> bool {
    copy(&running.console, log)
}

/// Copies what has arrived to the log, and says whether the pipe is still open.
fn copy(mut pipe: &PipeReader, log: &mut LogWriter<'_>) -> bool {
    let mut buffer = [0; 4096];
    let count = pipe.read(&mut buffer).unwrap_or(0);
    log.append(&buffer[..count]);
    count > 0
}
