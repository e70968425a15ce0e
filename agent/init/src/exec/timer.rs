//! The times at which a process gets `SIGTERM`, and then `SIGKILL`.
//!
//! They are on the guest's monotonic clock, which stands still while the guest is saved.

use std::time::{Duration, Instant};

use calve_wire::request::Timeout;

use crate::poll::Poll;

#[derive(Clone, Copy)]
pub(super) enum Timer {
    Off,
    Set { terminate_at: Instant, grace: Duration },
    InGrace { kill_at: Instant },
    Killed,
}

#[derive(Debug, PartialEq)]
pub(super) enum Alarm {
    Terminate,
    Kill,
}

impl Timer {
    /// The clock has room for any time that a request can hold.
    pub(super) fn new(timeout: Option<Timeout>) -> Self {
        timeout.map_or(Self::Off, |Timeout { after, grace }| Self::Set {
            terminate_at: Instant::now() + after,
            grace,
        })
    }

    /// Whether the process has been sent either signal.
    pub(super) fn is_ending(&self) -> bool {
        matches!(self, Self::InGrace { .. } | Self::Killed)
    }

    pub(super) fn is_in_grace(&self) -> bool {
        matches!(self, Self::InGrace { .. })
    }

    /// A process that is being ended is not spared.
    pub(super) fn cancel(&mut self) {
        if !self.is_ending() {
            *self = Self::Off;
        }
    }

    /// It never puts off a `SIGKILL` whose grace period has begun.
    pub(super) fn begin_grace(&mut self, grace: Duration) {
        let kill_at = Instant::now() + grace;
        match self {
            Self::Off | Self::Set { .. } => *self = Self::InGrace { kill_at },
            Self::InGrace { kill_at: earlier } => *earlier = kill_at.min(*earlier),
            Self::Killed => {}
        }
    }

    pub(super) fn watch(&self, poll: &mut Poll) {
        if let Self::Set { terminate_at: due, .. } | Self::InGrace { kill_at: due } = self {
            poll.wake_within(due.saturating_duration_since(Instant::now()));
        }
    }

    /// What is due now, once.
    pub(super) fn take_alarm(&mut self) -> Option<Alarm> {
        match *self {
            Self::Set { terminate_at, grace } if terminate_at <= Instant::now() => {
                self.begin_grace(grace);
                Some(Alarm::Terminate)
            }
            Self::InGrace { kill_at } if kill_at <= Instant::now() => {
                *self = Self::Killed;
                Some(Alarm::Kill)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONGEST: Duration = Duration::from_millis(u64::MAX);

    #[test]
    fn sigterm_comes_first_and_then_cannot_be_cancelled() {
        let mut timer = Timer::new(Some(Timeout { after: Duration::ZERO, grace: LONGEST }));
        assert_eq!([timer.take_alarm(), timer.take_alarm()], [Some(Alarm::Terminate), None]);
        timer.cancel();
        timer.begin_grace(Duration::ZERO);
        timer.begin_grace(LONGEST);
        assert_eq!([timer.take_alarm(), timer.take_alarm()], [Some(Alarm::Kill), None]);
    }
}
