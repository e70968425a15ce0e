//! A limit on the time that any attempt takes.
//!
//! A call into a mount that hangs cannot be interrupted, and a server can keep a request alive with
//! a byte now and then. So each attempt has a thread, which is abandoned if it is late.

use std::io::ErrorKind;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use super::{Moved, Objects, Page};
use crate::error::Retry;
use crate::parallel::TRANSFERS;
use crate::{Error, Result};

/// With this many threads running, most are abandoned ones.
pub(crate) const MAX_ATTEMPTS: usize = 4 * TRANSFERS;

pub(crate) struct TimeLimited {
    pub(crate) objects: Arc<dyn Objects>,
    limit: Duration,
}

impl TimeLimited {
    pub(crate) fn new(objects: impl Objects + 'static, limit: Duration) -> Self {
        Self { objects: Arc::new(objects), limit }
    }

    fn attempt<T: Send + 'static>(
        &self,
        key: &str,
        call: impl FnOnce(&dyn Objects, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if Arc::strong_count(&self.objects) > MAX_ATTEMPTS {
            return Err(too_slow(key));
        }
        let (objects, own_key) = (self.objects.clone(), key.to_owned());
        let (sender, outcome) = mpsc::sync_channel(1);
        let work = move || {
            let outcome = call(&*objects, &own_key);
            // The caller's next attempt must not count this one.
            drop(objects);
            let _ = sender.send(outcome);
        };
        thread::Builder::new()
            .spawn(work)
            .map_err(|cause| Error::io("start a thread", cause).with_retry(Retry::Briefly))?;
        outcome.recv_timeout(self.limit).map_err(|_| too_slow(key))?
    }
}

fn too_slow(key: &str) -> Error {
    Error::new(
        ErrorKind::TimedOut,
        format!(
            "the store does not answer in time for {key:?}; if it is only slow, raise \
         CALVE_STORE_PATIENCE"
        ),
    )
}

impl Objects for TimeLimited {
    fn get(&self, key: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        self.attempt(key, move |objects, key| objects.get(key, limit))
    }

    fn renew(&self, key: &str) -> Result<bool> {
        self.attempt(key, |objects, key| objects.renew(key))
    }

    fn has_aged(&self) -> bool {
        self.objects.has_aged()
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let bytes = bytes.to_vec();
        self.attempt(key, move |objects, key| objects.put(key, &bytes))
    }

    fn list(&self, prefix: &str, token: Option<&str>) -> Result<Page> {
        let token = token.map(String::from);
        self.attempt(prefix, move |objects, prefix| objects.list(prefix, token.as_deref()))
    }

    fn move_or_copy(&self, from: &str, to: &str) -> Result<Moved> {
        let to = to.to_owned();
        self.attempt(from, move |objects, from| objects.move_or_copy(from, &to))
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.attempt(key, |objects, key| objects.remove(key))
    }
}
