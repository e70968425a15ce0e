//! Samples of what a sandbox uses. They are taken on request, so an idle guest is never woken.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use calve_protocol::lock;
use calve_sandbox::{GuestUsage, Sandbox};
use jiff::Timestamp;

use super::record::{Record, now};
use crate::fault::Result;

const MAX_SAMPLES: usize = 720;
const GUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct History(Mutex<VecDeque<Sample>>);

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) time: Timestamp,
    /// Of all its vCPUs, since the sample before.
    pub(crate) cpu_percent: f64,
    pub(crate) guest: GuestUsage,
    cpu_time: Duration,
}

impl History {
    /// Adds a sample, unless this second has one.
    pub(crate) fn sample(&self, sandbox: &Sandbox, record: &Record) -> Result<()> {
        let is_fresh = |last: &Sample| last.time.as_second() >= now().as_second();
        if lock(&self.0).back().is_some_and(is_fresh) {
            return Ok(());
        }
        let guest = sandbox.guest_usage(Some(GUEST_TIMEOUT))?;
        let (cpu_time, mut samples) = (sandbox.usage()?.cpu_time, lock(&self.0));
        if samples.back().is_some_and(is_fresh) {
            return Ok(());
        }
        let (time, last) = (now(), samples.back());
        // The count starts again with each resume.
        let used = last.and_then(|last| cpu_time.checked_sub(last.cpu_time)).unwrap_or(cpu_time);
        let elapsed = time.duration_since(last.map_or(record.started, |last| last.time));
        let available = elapsed.as_secs_f64().max(0.01) * f64::from(record.terms.profile.vcpus);
        let cpu_percent = (100.0 * used.as_secs_f64() / available).min(100.0);
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample { time, cpu_percent, guest, cpu_time });
        Ok(())
    }

    pub(crate) fn samples(&self) -> Vec<Sample> {
        lock(&self.0).iter().copied().collect()
    }
}
