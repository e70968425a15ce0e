//! The watches of directories that clients poll, between their polls.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use calve_protocol::lock;
use calve_sandbox::Watcher;

use crate::credentials::new_id;
use crate::fault::{Kind, Result};

/// A client that exits leaves its watches, so one more ends that which was polled longest ago.
const MAX_WATCHES: usize = 64;

pub(crate) struct Watch {
    pub(crate) watcher: Watcher,
    pub(crate) directory: PathBuf,
    pub(crate) describes_entries: bool,
}

#[derive(Default)]
pub(crate) struct Watches(Mutex<VecDeque<(String, Arc<Mutex<Watch>>)>>);

impl Watches {
    /// Returns its id.
    pub(crate) fn add(&self, watch: Watch) -> String {
        let (id, mut all) = (new_id(), lock(&self.0));
        if all.len() == MAX_WATCHES {
            all.pop_front();
        }
        all.push_back((id.clone(), Arc::new(Mutex::new(watch))));
        id
    }

    pub(crate) fn get(&self, id: &str) -> Result<Arc<Mutex<Watch>>> {
        let mut all = lock(&self.0);
        let found = all.iter().position(|(own, _)| own == id).and_then(|index| all.remove(index));
        let (id, watch) =
            found.ok_or_else(|| Kind::NotFound.because("there is no such watcher"))?;
        all.push_back((id, watch.clone()));
        Ok(watch)
    }

    pub(crate) fn remove(&self, id: &str) {
        lock(&self.0).retain(|(own, _)| own != id);
    }

    pub(super) fn clear(&self) {
        lock(&self.0).clear();
    }
}
