//! Bytes under keys, in a bucket or a folder. Each call is one attempt.

pub(crate) mod bucket;
mod folder;
mod watched;

use std::io::{self, Read};
use std::time::Duration;

pub(crate) use self::watched::Watched;
use crate::Result;
use crate::location::Root;

/// What an attempt gets on top of the user's patience.
const GRACE: Duration = Duration::from_secs(15);
/// Keeps deadlines within what a clock can tell.
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

pub(crate) trait Objects: Send + Sync {
    /// The object, if there is one. Of one that is longer than `limit`, only so much is read.
    fn get(&self, key: &str, limit: usize) -> Result<Option<Vec<u8>>>;

    fn has(&self, key: &str) -> Result<bool>;

    /// Makes the object appear whole and durably, or not at all.
    fn put(&self, key: &str, bytes: &[u8]) -> Result<()>;
}

pub(crate) fn open(root: &Root, patience: Duration) -> Result<Box<dyn Objects>> {
    let limit = patience.min(YEAR) + GRACE;
    Ok(Box::new(match root {
        Root::Bucket(name) => {
            let variable = |name: &str| std::env::var(name).ok();
            Watched::new(bucket::Bucket::new(name, variable, patience.min(GRACE), limit)?, limit)
        }
        Root::Folder(path) => Watched::new(folder::Folder(path.clone()), limit),
    }))
}

fn read_up_to(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    // Room for a whole chunk of the usual size.
    let mut bytes = Vec::with_capacity(limit.min(1 << 19));
    source.take(limit as u64).read_to_end(&mut bytes).map(|_| bytes)
}
