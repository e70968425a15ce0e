//! Keeps a guest paused for as long as the host has no space for its writes.
//!
//! The root drive holds such writes back, and the worker says so with a byte on a pipe.

use std::io::{PipeReader, Read};
use std::time::Duration;

use calve_protocol::lock;
use calve_protocol::worker::{Event, Task};

use crate::running::Running;

/// Nothing tells a process that a file system has space again.
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Serves the pipe until the worker has gone.
pub(crate) fn serve(running: &Running<'_>, mut pipe: &PipeReader) {
    while pipe.read(&mut [0; 64]).is_ok_and(|count| count > 0) {
        while is_still_full(running) {
            running.directory.set_waits_for_space(true);
            running.worker.exits_within(RETRY_INTERVAL);
        }
        running.directory.set_waits_for_space(false);
        // A hostile worker must not keep this thread busy.
        running.worker.exits_within(RETRY_INTERVAL / 10);
    }
}

fn is_still_full(running: &Running<'_>) -> bool {
    let answer = running.ask(&lock(&running.tasks), &Task::RetryWrites);
    matches!(answer, Ok(Event::Retried { waits_for_space: true }))
}
