//! Small objects that a caller keeps beside a store's snapshots. Listing and collection pass them over.

use crate::{Result, Store};

/// The first `limit` bytes of the object that has the store's name, if there is one.
pub fn read_note(store: &Store, limit: usize) -> Result<Option<Vec<u8>>> {
    store.retry(|| store.objects.get(store.location().name(), limit))
}

/// Creates or replaces that object, whole and durably.
pub fn write_note(store: &Store, bytes: &[u8]) -> Result<()> {
    store.retry(|| store.objects.put(store.location().name(), bytes))
}

/// Removes that object, if it exists.
pub fn remove_note(store: &Store) -> Result<()> {
    store.retry(|| store.objects.remove(store.location().name()))
}
