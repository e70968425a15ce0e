//! Reads and writes one snapshot's name and chunks, with compression, verification and retries.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::error::Retry;
use crate::hash::Hash;
use crate::keys::{self, ChunkKey};
use crate::manifest::{self, Head, Manifest, Piece};
use crate::objects::{self, Listed, Objects};
use crate::{Error, Location, Result, settings};

/// How long to retry what will probably never work, such as a mistyped address.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const ZSTD_LEVEL: i32 = 3;
const MISSING: &str = "missing";

/// A name in a bucket or a directory, and the way to reach it.
pub struct Store {
    location: Location,
    pub(crate) objects: Box<dyn Objects>,
    timeout: Duration,
    /// Whether the last chunk was found at the bucket's root, and not under its name's prefix.
    reads_from_root: AtomicBool,
}

impl Store {
    /// Reads its settings from the environment and the AWS profile. It sends nothing yet.
    pub fn from_env(location: Location) -> Result<Self> {
        Self::open(location, settings::timeout()?)
    }

    /// A request that keeps failing is retried for `timeout`.
    pub(crate) fn open(location: Location, timeout: Duration) -> Result<Self> {
        let objects = objects::open(&location, timeout)?;
        Ok(Self { objects, location, timeout, reads_from_root: false.into() })
    }

    pub(crate) fn location(&self) -> &Location {
        &self.location
    }

    /// The hash of the manifest that the name points to, if the name exists. A transfer begins
    /// with this, so it does not wait long for a store that may not exist.
    pub(crate) fn look_up(&self) -> Result<Option<Hash>> {
        let shorten_retries = |error: Error| match error.retry {
            Retry::IfReachedBefore => error.with_retry(Retry::Briefly),
            _ => error,
        };
        let get = || self.objects.get(&self.location.name, Head::MAX_LEN).map_err(shorten_retries);
        let json = retry(self.timeout, get);
        let head = json.and_then(|json| json.as_deref().map(Head::parse).transpose());
        Ok(head.map_err(|error| self.with_location(error))?.map(|head| head.manifest))
    }

    pub(crate) fn resolve(&self) -> Result<Hash> {
        self.look_up()?.ok_or_else(|| {
            self.with_location(Error::new(ErrorKind::NotFound, "there is no such snapshot"))
        })
    }

    /// The manifest, and its text.
    pub(crate) fn manifest(&self, hash: &Hash) -> Result<(Manifest, Vec<u8>)> {
        self.manifest_under(self.location.prefix(), hash)
    }

    /// The same, for a name with this prefix.
    pub(crate) fn manifest_under(&self, prefix: &str, hash: &Hash) -> Result<(Manifest, Vec<u8>)> {
        let json = self.chunk_under(prefix, hash, manifest::MAX_LEN)?;
        Ok((Manifest::parse(&json).map_err(|error| self.with_location(error))?, json))
    }

    pub(crate) fn piece(&self, Piece { hash, len, .. }: &Piece) -> Result<Vec<u8>> {
        let bytes = self.chunk(hash, *len)?;
        if bytes.len() != *len {
            let problem =
                format!("its manifest is malformed: chunk {hash} is too short for its place");
            return Err(self.with_location(Error::invalid_data(problem)));
        }
        Ok(bytes)
    }

    /// A chunk of at most `limit` bytes, which is known to have this hash.
    pub(crate) fn chunk(&self, hash: &Hash, limit: usize) -> Result<Vec<u8>> {
        self.chunk_under(self.location.prefix(), hash, limit)
    }

    /// calve 0.1 put every chunk at the root, whatever the prefix of its name.
    fn chunk_under(&self, prefix: &str, hash: &Hash, limit: usize) -> Result<Vec<u8>> {
        self.retry(|| {
            let root_first = self.reads_from_root.load(Relaxed);
            let [first, second] = if root_first { ["", prefix] } else { [prefix, ""] };
            let error = match self.find_chunk(first, hash, limit) {
                Ok(bytes) => return Ok(bytes),
                Err(error) => error,
            };
            // To a user who may not list the store, a missing object is a denied one.
            let is_absent =
                matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::PermissionDenied);
            if !is_absent || first == second {
                return Err(error);
            }
            match self.find_chunk(second, hash, limit) {
                Ok(bytes) => {
                    self.reads_from_root.store(!root_first, Relaxed);
                    Ok(bytes)
                }
                Err(other) if matches!(other.retry, Retry::Never | Retry::Briefly) => Err(error),
                Err(unanswered) => Err(unanswered),
            }
        })
    }

    fn find_chunk(&self, prefix: &str, hash: &Hash, limit: usize) -> Result<Vec<u8>> {
        let key = prefix.to_owned() + &keys::usual_key(hash);
        let mut found = self.read_chunk(&key, hash, limit)?;
        if found == Err(MISSING) {
            found = self.read_unused_chunk(prefix, hash, limit)?.ok_or(MISSING);
        }
        found.map_err(|problem| {
            let remedy = "push the snapshot again with --repair";
            Error::invalid_data(format!("{key} is {problem}; {remedy}")).with_retry(Retry::Briefly)
        })
    }

    /// A collection may have set a chunk aside while a push counted on it, or a clone streamed it.
    fn read_unused_chunk(
        &self,
        prefix: &str,
        hash: &Hash,
        limit: usize,
    ) -> Result<Option<Vec<u8>>> {
        let page = match self.objects.list(&(prefix.to_owned() + &keys::unused_prefix(hash)), None)
        {
            // This user may not list the store, or its server only serves objects.
            Err(error)
                if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidData) =>
            {
                return Ok(None);
            }
            page => page?,
        };
        let is_it = |object: &&Listed| {
            let key = object.key.strip_prefix(prefix).and_then(ChunkKey::parse);
            key.is_some_and(|it| it.hash == *hash)
        };
        for object in page.objects.iter().filter(is_it) {
            if let Ok(bytes) = self.read_chunk(&object.key, hash, limit)? {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// The inner error says what is wrong with the chunk.
    fn read_chunk(
        &self,
        key: &str,
        hash: &Hash,
        limit: usize,
    ) -> Result<std::result::Result<Vec<u8>, &'static str>> {
        let packed = self.objects.get(key, zstd::zstd_safe::compress_bound(limit))?;
        Ok(packed.ok_or(MISSING).and_then(|packed| {
            let bytes = zstd::bulk::decompress(&packed, limit).ok();
            bytes.filter(|bytes| Hash::of(bytes) == *hash).ok_or("damaged")
        }))
    }

    /// Renews a chunk or else stores it, and returns the bytes sent. With `repair`, a chunk that
    /// exists is read back, and replaced if it is damaged.
    pub(crate) fn add_chunk(&self, hash: &Hash, bytes: &[u8], repair: bool) -> Result<u64> {
        let key = self.location.prefix().to_owned() + &keys::usual_key(hash);
        let is_intact = || self.read_chunk(&key, hash, bytes.len()).map(|chunk| chunk.is_ok());
        if self.retry(|| self.objects.renew(&key))? && (!repair || self.retry(is_intact)?) {
            return Ok(0);
        }
        let packed = zstd::bulk::compress(bytes, ZSTD_LEVEL)
            .map_err(|cause| Error::io("compress a chunk", cause))?;
        self.retry(|| self.objects.put(&key, &packed))?;
        Ok(packed.len() as u64)
    }

    /// Points the name at this manifest.
    pub(crate) fn set_head(&self, manifest: Hash) -> Result<()> {
        let json = manifest::to_json(&Head::new(manifest));
        self.retry(|| self.objects.put(&self.location.name, &json))
    }

    /// Visits each object whose key is `prefix` and then has no `/`. Returns the longer prefixes,
    /// which end at the next `/`.
    pub(crate) fn list(&self, prefix: &str, mut visit: impl FnMut(Listed)) -> Result<Vec<String>> {
        let (mut prefixes, mut tokens, mut token) = (Vec::new(), HashSet::new(), None);
        loop {
            let page = self.retry(|| self.objects.list(prefix, token.as_deref()))?;
            page.objects.into_iter().filter(|it| it.key.starts_with(prefix)).for_each(&mut visit);
            let is_longer = |other: &String| other.starts_with(prefix) && other != prefix;
            prefixes.extend(page.prefixes.into_iter().filter(is_longer));
            let Some(next) = page.next else {
                prefixes.dedup();
                return Ok(prefixes);
            };
            if !tokens.insert(Hash::of(next.as_bytes())) {
                return Err(self.with_location(Error::other("its list of keys never ends")));
            }
            token = Some(next);
        }
    }

    pub(crate) fn retry<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        retry(self.timeout, attempt).map_err(|error| self.with_location(error))
    }

    pub(crate) fn with_location(&self, error: Error) -> Error {
        error.with_subject(self.location.to_string())
    }
}

/// Retries with exponential backoff, and with jitter so that many hosts do not retry at once.
fn retry<T>(timeout: Duration, attempt: impl Fn() -> Result<T>) -> Result<T> {
    let (started, mut first_brief_failure, mut pause) = (Instant::now(), None, FIRST_PAUSE);
    loop {
        let began = Instant::now();
        let error = match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let left = timeout.saturating_sub(started.elapsed());
        let left = match error.retry {
            Retry::Never => Duration::ZERO,
            // A slow attempt does not use up the time, since it may have begun too early to work.
            Retry::Briefly => {
                let first_failure = *first_brief_failure.get_or_insert_with(Instant::now);
                left.min(BRIEF_TIMEOUT.saturating_sub(began.duration_since(first_failure)))
            }
            Retry::IfReachedBefore | Retry::UntilTimeout => left,
        };
        if left.is_zero() {
            return Err(error);
        }
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(left));
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}
