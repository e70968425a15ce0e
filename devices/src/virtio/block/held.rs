//! The requests that found the host's disk full, which are tried again and not failed.

use std::io::{PipeWriter, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::virtio::queue::Chain;

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Held {
    chains: Vec<Chain>,
    retry_at: Instant,
    alarm: Arc<PipeWriter>,
    /// It is written to once for each answer, so the pipe cannot fill.
    has_raised_alarm: bool,
}

impl Held {
    pub(super) fn new(alarm: Arc<PipeWriter>) -> Self {
        Self { chains: Vec::new(), retry_at: Instant::now(), alarm, has_raised_alarm: false }
    }

    pub(super) fn push(&mut self, chain: Chain) {
        self.chains.push(chain);
        self.retry_at = Instant::now() + RETRY_INTERVAL;
        if !std::mem::replace(&mut self.has_raised_alarm, true) {
            let _ = (&*self.alarm).write(&[0]);
        }
    }

    /// How long it is until they are due, if there are any.
    pub(super) fn time_to_retry(&self) -> Option<Duration> {
        (!self.chains.is_empty()).then(|| self.retry_at.saturating_duration_since(Instant::now()))
    }

    pub(super) fn take(&mut self) -> Vec<Chain> {
        std::mem::take(&mut self.chains)
    }

    pub(super) fn rearm(&mut self) {
        self.has_raised_alarm = false;
    }
}
