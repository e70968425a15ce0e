//! When the page server starts on the pieces that nobody has asked for.
//!
//! The first clone on a host has the link and the CPUs to itself for as long as it keeps asking for
//! pieces, so that a brief job fetches only what it touches. A snapshot that is used for longer, or
//! again, is worth having whole.

use std::time::{Duration, Instant};

/// For how long the first clones must have needed nothing.
const QUIET: Duration = Duration::from_secs(1);
/// Guests that have waited this often will go on doing so, unless the rest is fetched for them.
const MAX_WAITS: u32 = 512;
/// The head start when an earlier server has fetched some of the snapshot.
const BRIEF: Duration = Duration::from_millis(100);

pub(super) struct HeadStart {
    is_resumed: bool,
    waits: u32,
    end: Option<Instant>,
}

impl HeadStart {
    pub(super) fn new(is_resumed: bool) -> Self {
        Self { is_resumed, waits: 0, end: None }
    }

    /// It has none until the first client has been answered.
    pub(super) fn end(&self) -> Option<Instant> {
        self.end
    }

    /// Called for the first answer, and for each that a client had to wait for.
    pub(super) fn note_answer(&mut self, now: Instant) {
        self.waits = self.waits.saturating_add(1);
        self.end = Some(match self.end {
            None if self.is_resumed => now + BRIEF,
            Some(end) if self.is_resumed || end <= now || self.waits > MAX_WAITS => end,
            _ => now + QUIET,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end_after(is_resumed: bool, answers: impl IntoIterator<Item = Duration>) -> Duration {
        let (start, mut head_start) = (Instant::now(), HeadStart::new(is_resumed));
        answers.into_iter().for_each(|time| head_start.note_answer(start + time));
        head_start.end().unwrap() - start
    }

    #[test]
    fn it_lasts_until_the_first_clones_are_quiet_but_not_for_ever() {
        let steady = |count| (0..count).map(|number| QUIET / 2 * number);
        assert_eq!(end_after(false, steady(5)), 3 * QUIET);
        assert_eq!(end_after(false, [Duration::ZERO, 2 * QUIET]), QUIET);
        assert_eq!(end_after(false, steady(9999)), QUIET / 2 * (MAX_WAITS + 1));
        assert_eq!(end_after(true, steady(5)), BRIEF);
    }
}
