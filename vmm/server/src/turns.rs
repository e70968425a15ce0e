//! A lock for each of any number of keys.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use calve_protocol::lock;

#[derive(Clone, Debug, Default)]
pub(crate) struct Turns(Arc<(Mutex<HashSet<String>>, Condvar)>);

/// Nobody else has a turn with this key until it is dropped.
#[derive(Debug)]
pub(crate) struct Turn {
    turns: Turns,
    key: String,
}

impl Turns {
    pub(crate) fn take(&self, key: &str) -> Turn {
        loop {
            if let Some(turn) = self.take_within(key, Duration::from_secs(3600)) {
                return turn;
            }
        }
    }

    pub(crate) fn take_within(&self, key: &str, timeout: Duration) -> Option<Turn> {
        let (taken, released) = &*self.0;
        let waited = released.wait_timeout_while(lock(taken), timeout, |it| it.contains(key));
        let (mut taken, _) = waited.unwrap_or_else(PoisonError::into_inner);
        taken.insert(key.into()).then(|| Turn { turns: self.clone(), key: key.into() })
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (taken, released) = &*self.turns.0;
        lock(taken).remove(&self.key);
        released.notify_all();
    }
}
