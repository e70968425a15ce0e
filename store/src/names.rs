//! Lists the names in a store, and removes one.

use std::sync::Mutex;
use std::time::SystemTime;

use crate::hash::Hash;
use crate::location::{self, CHUNKS, Root};
use crate::manifest::Head;
use crate::objects::{Listed, is_partial};
use crate::{Error, Location, Result, Store, parallel};

/// One name in a store.
#[derive(Debug)]
pub struct Name {
    /// Its URL.
    pub location: Location,
    /// When it was last pushed, by the store's clock.
    pub pushed: SystemTime,
    /// An error if it could not be read, and so may or may not be a snapshot.
    pub(crate) manifest: Result<Hash>,
}

impl Name {
    /// The hash of its manifest, which names that hold the same snapshot share.
    pub fn id(&self) -> std::result::Result<&str, &Error> {
        self.manifest.as_ref().map(Hash::as_str)
    }
}

/// Every name under the prefix or in the directory of `store`, in order. Other objects are left out.
pub fn names(store: &Store) -> Result<Vec<Name>> {
    Ok(names_and_chunk_prefixes(store)?.0)
}

/// The names, and each prefix in a bucket that has chunks of its own.
pub(crate) fn names_and_chunk_prefixes(store: &Store) -> Result<(Vec<Name>, Vec<String>)> {
    let (names, mut with_chunks) = (Mutex::new(Vec::new()), Vec::new());
    let mut prefixes = vec![store.location().prefix().to_owned()];
    while let Some(prefix) = prefixes.pop() {
        let mut candidates = Vec::new();
        let below = store.list(&prefix, |object| {
            if may_be_name(store, &object) {
                candidates.push(object);
            }
        })?;
        // A directory below a directory store is a store of its own.
        if let Root::Bucket(_) = store.location().root {
            if below.contains(&format!("{prefix}{CHUNKS}/")) {
                with_chunks.push(prefix);
            }
            let holds_names = |it: &String| it.strip_suffix('/').is_some_and(location::is_name);
            prefixes.extend(below.into_iter().filter(holds_names));
        }
        parallel::for_each(&candidates, |object| {
            if let Some(manifest) = read_name(store, &object.key).transpose() {
                let location = Location { name: object.key.clone(), ..store.location().clone() };
                let name = Name { location, pushed: object.modified, manifest };
                names.lock().expect("no thread panics while it holds the lock").push(name);
            }
            Ok(())
        })?;
    }
    let mut names = names.into_inner().expect("no thread panics while it holds the lock");
    names.sort_by(|one, other| one.location.name.cmp(&other.location.name));
    Ok((names, with_chunks))
}

/// Removes the name of `store`, if that is a snapshot's. Its chunks stay.
pub fn remove(store: &Store) -> Result<()> {
    store.resolve()?;
    store.retry(|| store.objects.remove(&store.location().name))
}

fn may_be_name(store: &Store, Listed { key, bytes, .. }: &Listed) -> bool {
    let is_leftover = matches!(store.location().root, Root::Directory(_)) && is_partial(key);
    *bytes <= Head::MAX_LEN as u64 && location::is_name(key) && !is_leftover
}

/// `None` if the object is something else, or has been removed.
fn read_name(store: &Store, key: &str) -> Result<Option<Hash>> {
    let get = || store.retry(|| store.objects.get(key, Head::MAX_LEN));
    let json = match get()? {
        Some(json) => json,
        // A server that lists a key in another form than it serves it must not hide a name.
        None if is_listed(store, key)? => {
            get()?.ok_or_else(|| Error::other(format!("{key:?} is listed, but cannot be read")))?
        }
        None => return Ok(None),
    };
    match Head::parse(&json) {
        Ok(head) => Ok(Some(head.manifest)),
        Err(error) if Head::resembles(&json) => Err(error.with_subject(key)),
        Err(_) => Ok(None),
    }
}

fn is_listed(store: &Store, key: &str) -> Result<bool> {
    let (directory, mut is_listed) = (key.rfind('/').map_or("", |end| &key[..=end]), false);
    store.list(directory, |object| is_listed |= object.key == key)?;
    Ok(is_listed)
}
