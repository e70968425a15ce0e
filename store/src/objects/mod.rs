//! Bytes under keys, in a bucket or a directory. Each call is one attempt.

pub(crate) mod bucket;
mod directory;
mod readers;
pub(crate) mod time_limited;

use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use self::time_limited::TimeLimited;
use crate::location::Root;
use crate::{Location, Result, keys};

/// What an attempt gets on top of the user's timeout.
const GRACE: Duration = Duration::from_secs(15);
/// Keeps a deadline from overflowing.
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// The start of the name of a file that a push is writing.
const PARTIAL_PREFIX: &str = ".calve-partial-";

/// One object in a list.
pub(crate) struct Listed {
    pub(crate) key: String,
    pub(crate) bytes: u64,
    pub(crate) modified: SystemTime,
}

/// A part of a list.
#[derive(Default)]
pub(crate) struct Page {
    pub(crate) objects: Vec<Listed>,
    /// In a bucket, the starts of the keys that have a further `/`, up to and with that.
    pub(crate) prefixes: Vec<String>,
    /// The token for the next page.
    pub(crate) next: Option<String>,
}

/// Which keys exist after [`Objects::move_or_copy`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moved {
    /// Only the new one.
    Renamed,
    /// Both.
    Copied,
    /// Neither, or the old one cannot be read because it is archived.
    Missing,
}

pub(crate) trait Objects: Send + Sync {
    /// The first `limit` bytes of the object, if it exists.
    fn get(&self, key: &str, limit: usize) -> Result<Option<Vec<u8>>>;

    /// Makes an object last as long, and be as readable, as the store's name would if that were
    /// written now. False if it is missing, or if only a `put` can do that.
    fn renew(&self, key: &str) -> Result<bool>;

    /// Whether the store's lifecycle rules would expire the first object written before the last.
    fn has_aged(&self) -> bool {
        false
    }

    /// Makes the object appear whole and durably, or not at all.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()>;

    /// The objects whose keys are `prefix` and then have no `/`.
    fn list(&self, prefix: &str, token: Option<&str>) -> Result<Page>;

    /// Durably gives a chunk another key with the same prefix, unless that exists. The old key goes
    /// too if the store can do both in one step.
    fn move_or_copy(&self, from: &str, to: &str) -> Result<Moved>;

    /// Removes an object if it exists. A name stays removed after a power cut.
    fn remove(&self, key: &str) -> Result<()>;
}

/// Whether it is the key of a file that a push is writing, or left when it was killed.
pub(crate) fn is_partial(key: &str) -> bool {
    key.rsplit('/')
        .next()
        .and_then(|name| name.strip_prefix(PARTIAL_PREFIX))
        .is_some_and(keys::is_tag)
}

pub(crate) fn open(location: &Location, timeout: Duration) -> Result<Box<dyn Objects>> {
    let limit = timeout.min(YEAR) + GRACE;
    Ok(Box::new(match &location.root {
        Root::Bucket(name) => {
            let variables = std::env::vars_os()
                .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
            let bucket = bucket::Bucket::new(name, variables, timeout.min(GRACE), limit)?;
            TimeLimited::new(bucket, limit)
        }
        Root::Directory(path) => {
            TimeLimited::new(directory::Directory::new(path, &location.name), limit)
        }
    }))
}

fn read_up_to(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    // Space for a whole chunk of the usual size.
    let mut bytes = Vec::with_capacity(limit.min(1 << 19));
    source.take(limit as u64).read_to_end(&mut bytes).map(|_| bytes)
}
