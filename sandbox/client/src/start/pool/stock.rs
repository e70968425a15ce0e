//! The clones that wait in a pool, and the places that are to be filled.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use calve_protocol::lock;

use crate::owner::Owner;
use crate::{Error, Result};

/// A clone that was just taken gets the CPU first, for about as long as a short job takes.
const REFILL_DELAY: Duration = Duration::from_millis(25);
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Stock {
    size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug)]
struct State {
    /// The oldest is first.
    clones: VecDeque<Owner>,
    /// For each empty place that no thread is filling, when to fill it.
    vacancies: VecDeque<Instant>,
    /// The last failure, until someone has been told.
    error: Option<Error>,
    is_closed: bool,
}

impl Stock {
    pub(super) fn new(size: usize, first: Owner) -> Self {
        let vacancies = vec![Instant::now(); size - 1].into();
        let state = State { clones: [first].into(), vacancies, error: None, is_closed: false };
        Self { size, state: Mutex::new(state), changed: Condvar::new() }
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.state).clones.len()
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    /// Fills vacancies until the pool is closed.
    pub(super) fn fill(&self, restore: impl Fn() -> Result<Owner>) {
        while self.await_vacancy() {
            let restored = restore();
            let mut state = lock(&self.state);
            match restored {
                Ok(owner) => {
                    state.clones.push_back(owner);
                    state.error = None;
                }
                Err(error) => {
                    state.error = Some(error);
                    state.vacancies.push_back(Instant::now());
                    // The others would only fail too.
                    state.vacancies.iter_mut().for_each(|due| *due = Instant::now() + RETRY_DELAY);
                }
            }
            self.changed.notify_all();
        }
    }

    /// Returns false if the pool is closed first.
    fn await_vacancy(&self) -> bool {
        let mut state = lock(&self.state);
        while !state.is_closed {
            let time_left = state.vacancies.front().map(|due| *due - Instant::now());
            if time_left == Some(Duration::ZERO) {
                state.vacancies.pop_front();
                return true;
            }
            state = self.wait(state, time_left.unwrap_or(Duration::MAX));
        }
        false
    }

    pub(super) fn take(&self) -> Option<Owner> {
        let mut state = lock(&self.state);
        loop {
            let owner = state.clones.pop_front()?;
            state.vacancies.push_back(Instant::now() + REFILL_DELAY);
            self.changed.notify_all();
            if !has_died(&owner) {
                return Some(owner);
            }
        }
    }

    pub(super) fn discard_dead(&self) {
        let mut state = lock(&self.state);
        let before = state.clones.len();
        state.clones.retain(|owner| !has_died(owner));
        for _ in state.clones.len()..before {
            state.vacancies.push_back(Instant::now());
            self.changed.notify_all();
        }
    }

    pub(super) fn wait_until_full(&self) -> Result<()> {
        let mut state = lock(&self.state);
        while state.clones.len() < self.size {
            if state.is_closed {
                return Err(Error::Config("the pool is closed".into()));
            }
            if let Some(error) = state.error.take() {
                return Err(error);
            }
            state = self.wait(state, Duration::MAX);
        }
        Ok(())
    }

    pub(super) fn wait_until_short(&self, timeout: Duration) -> bool {
        let is_full = |state: &mut State| state.clones.len() == self.size;
        let waited = self.changed.wait_timeout_while(lock(&self.state), timeout, is_full);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Ends [`Self::fill`].
    pub(super) fn close(&self) {
        lock(&self.state).is_closed = true;
        self.changed.notify_all();
    }

    pub(super) fn remove_all(&self) {
        let clones = std::mem::take(&mut lock(&self.state).clones);
        self.changed.notify_all();
        // All are asked before any is waited for, so that they end side by side.
        clones.iter().for_each(Owner::ask_to_stop);
    }

    fn wait<'a>(&self, state: MutexGuard<'a, State>, timeout: Duration) -> MutexGuard<'a, State> {
        self.changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner).0
    }
}

/// A supervisor in a pool says nothing more unless it has ended.
fn has_died(owner: &Owner) -> bool {
    owner.stop_message.arrives_within(Duration::ZERO)
}
