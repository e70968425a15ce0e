//! This process's messages on standard error, its limits, and its tie to its caller.

use std::cell::RefCell;
use std::fmt::Display;
use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::output::status_line::make_way;

/// This program, even if its file has been replaced since it started.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";

/// A guest can cause warnings without end.
const MAX_COLLECTED_REPORTS: usize = 100;

thread_local! {
    static COLLECTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// The error's contexts and then its message. The libraries' messages include their causes, so
/// anyhow's `{:#}` would print those twice.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for link in error.chain() {
        parts.push(link.to_string());
        if includes_its_cause(link) {
            break;
        }
    }
    parts.join(": ")
}

fn includes_its_cause(error: &(dyn std::error::Error + 'static)) -> bool {
    error.is::<std::io::Error>()
        || error.is::<calve_api::Fault>()
        || error.is::<calve_arch::Error>()
        || error.is::<calve_arch::cpu::ReportError>()
        || error.is::<calve_image::Error>()
        || error.is::<calve_jailer::Error>()
        || error.is::<calve_protocol::Error>()
        || error.is::<calve_sandbox::Error>()
        || error.is::<calve_server::Error>()
        || error.is::<calve_snapshot::Error>()
        || error.is::<calve_store::Error>()
        || error.is::<calve_vm::Error>()
}

/// Prints one line, in one write. A closed standard error is no reason to stop.
pub(crate) fn report(message: impl Display) {
    let collected = COLLECTED.try_with(|lines| {
        let mut lines = lines.borrow_mut();
        let lines = lines.as_mut().filter(|lines| lines.len() < MAX_COLLECTED_REPORTS)?;
        lines.push(format!("{message:#}"));
        Some(())
    });
    if matches!(collected, Ok(Some(()))) {
        return;
    }
    let line = format!("calve: {message:#}\n");
    let _ = make_way(rustix::stdio::stderr(), || std::io::stderr().write_all(line.as_bytes()));
}

/// Runs `work`, and returns the first lines that this thread reports meanwhile, unprinted.
pub(crate) fn collect_reports<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    COLLECTED.set(Some(Vec::new()));
    (work(), COLLECTED.take().unwrap_or_default())
}

/// As [`report`], but gives up if standard error is full: a stalled reader must not delay a
/// timeout.
pub(crate) fn report_unless_blocked(message: impl Display) {
    let mut stderr = [PollFd::from_borrowed_fd(rustix::stdio::stderr(), PollFlags::OUT)];
    if poll(&mut stderr, Some(&Timespec { tv_sec: 0, tv_nsec: 250_000_000 })) != Ok(0) {
        report(message);
    }
}

/// Returns an fd that becomes readable when the process exits.
pub(crate) fn open_pidfd(pid: i32) -> Result<File> {
    let id = Pid::from_raw(pid.max(0)).with_context(|| format!("{pid} is not a process id"))?;
    let pidfd = pidfd_open(id, PidfdFlags::empty());
    Ok(pidfd.with_context(|| format!("cannot watch process {pid}"))?.into())
}

/// Whether this is the main process of a service or a container, or was started by that or from
/// outside it. Its orphans may then be killed when it exits, or never be reaped.
pub(crate) fn must_outlive_children() -> bool {
    rustix::process::getppid().is_none_or(Pid::is_init)
}

/// Raises the soft limit to the hard one, because each sandbox takes a few fds.
pub(crate) fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let ceiling = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: ceiling, maximum: ceiling });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_is_described_once() {
        let cause = std::io::Error::other("disk full");
        let error = calve_snapshot::Error::Io { operation: "write".into(), cause };
        let error = anyhow::Error::new(error).context("w0");
        assert_eq!(describe(&error), "w0: cannot write: disk full");
    }
}
