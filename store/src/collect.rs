//! Deletes the chunks that no name needs, while others push and read.
//!
//! A push skips each chunk that the store has, and writes its name last. That of calve 0.1 leaves no
//! trace meanwhile, and S3 has no locks, so no collection can know that a chunk is not about to be
//! needed. It therefore takes two collections to delete one:
//!
//! 1. The first sets it aside, under a new key that holds the time. A push does not look there, so
//!    any that starts later uploads the chunk again. A reader that misses a chunk does look there.
//! 2. One that starts a grace period later deletes it. By then each push that saw the chunk has
//!    written its name, and if a name needs the chunk, that collection brings it back instead.
//!
//! At every step, each chunk of each name is under one of its keys. So a collection can be killed
//! at any time, and several can run at once.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use crate::hash::Hash;
use crate::keys::{self, ChunkKey};
use crate::location::{CHUNKS, Root};
use crate::objects::{Listed, Moved, is_partial};
use crate::{Error, Name, Result, Store, names, parallel};

/// How to collect.
#[derive(Clone, Copy, Debug)]
pub struct Collection {
    /// Longer than any push takes. With none, chunks are deleted at once, so nothing else may be
    /// using the store.
    pub grace: Option<Duration>,
    /// Whether to only count what would be done.
    pub is_dry_run: bool,
}

/// What a collection found and did. The sizes are those in the store, which are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Collected {
    /// How many names the store has.
    pub names: u64,
    /// The chunks that they need.
    pub used_bytes: u64,
    /// What no name needs, but only a later collection may delete.
    pub waiting_bytes: u64,
    /// What was deleted.
    pub deleted_bytes: u64,
}

/// The chunks that the names have needed at any time during this collection.
#[derive(Default)]
struct Needed {
    manifests: HashSet<Hash>,
    chunks: HashSet<Hash>,
}

/// A chunk under one prefix.
#[derive(Clone)]
struct Chunk {
    prefix: String,
    hash: Hash,
}

impl Chunk {
    fn usual_key(&self) -> String {
        self.prefix.clone() + &keys::usual_key(&self.hash)
    }
}

#[derive(Default)]
struct Plan {
    /// Each chunk with the key that it was set aside under.
    bring_back: Vec<(Chunk, String)>,
    delete: Vec<String>,
    set_aside: Vec<Chunk>,
    totals: Collected,
}

/// Collects the directory of `store`, or its prefix and all below that. A chunk stays if any name
/// there needs it. Nothing changes unless every name and manifest can be read.
pub fn collect(store: &Store, collection: Collection) -> Result<Collected> {
    collect_at(store, collection, &SystemTime::now)
}

pub(crate) fn collect_at(
    store: &Store,
    Collection { grace, is_dry_run }: Collection,
    now: &(dyn Fn() -> SystemTime + Sync),
) -> Result<Collected> {
    // Taken before the names are read, because a push may end at any time after that.
    let start = now();
    let is_old = |time: SystemTime| {
        grace.is_none_or(|grace| start.duration_since(time).is_ok_and(|age| age > grace))
    };
    let (mut needed, mut plan) = (Needed::default(), Plan::default());
    let (all_names, chunk_prefixes) = names::names_and_chunk_prefixes(store)?;
    plan.totals.names = all_names.len() as u64;
    needed.add(store, all_names)?;

    // Each prefix of names, with a part of its keys.
    let mut parts = Vec::new();
    if let Root::Directory(_) = store.location().root {
        parts.extend((0..=u8::MAX).map(|byte| ("", format!("{CHUNKS}/{byte:02x}/"))));
        parts.push(("", String::new()));
    }
    for prefix in &chunk_prefixes {
        let below = store.list(&format!("{prefix}{CHUNKS}/"), drop)?;
        parts.extend(below.into_iter().map(|part| (prefix.as_str(), part)));
    }
    let plan = Mutex::new(plan);
    parallel::for_each(&parts, |(prefix, part)| {
        let mut objects = Vec::new();
        store.list(part, |object| objects.push(object))?;
        let mut plan = plan.lock().expect("no thread panics while it holds the lock");
        plan.add(prefix, objects, &needed.chunks, grace.is_some(), &is_old);
        Ok(())
    })?;
    let plan = plan.into_inner().expect("no thread panics while it holds the lock");
    if is_dry_run {
        return Ok(plan.totals);
    }

    // This order matters: the key that a chunk is brought back from may be among those to delete.
    parallel::for_each(&plan.bring_back, |(chunk, key)| bring_back(store, chunk, key))?;
    parallel::for_each(&plan.delete, |key| store.retry(|| store.objects.remove(key)))?;
    let set_aside = Mutex::new(Vec::new());
    parallel::for_each(&plan.set_aside, |chunk| {
        let usual = chunk.usual_key();
        let unused = chunk.prefix.clone() + &keys::new_unused_key(&chunk.hash, now());
        if store.retry(|| store.objects.move_or_copy(&usual, &unused))? == Moved::Copied {
            store.retry(|| store.objects.remove(&usual))?;
        }
        let mut set_aside = set_aside.lock().expect("no thread panics while it holds the lock");
        set_aside.push((chunk.clone(), unused));
        Ok(())
    })?;

    // calve 0.1 does not look for a chunk that is set aside, so return those of the newest names.
    let mut set_aside = set_aside.into_inner().expect("no thread panics while it holds the lock");
    if !set_aside.is_empty() {
        needed.add(store, names::names(store)?)?;
        set_aside.retain(|(chunk, _)| needed.chunks.contains(&chunk.hash));
        parallel::for_each(&set_aside, |(chunk, key)| bring_back(store, chunk, key))?;
    }
    Ok(plan.totals)
}

/// In a bucket the key that it was set aside under stays, until it is old. The collection that made
/// that may be just about to remove the usual key.
fn bring_back(store: &Store, chunk: &Chunk, key: &str) -> Result<()> {
    match store.retry(|| store.objects.move_or_copy(key, &chunk.usual_key()))? {
        Moved::Renamed | Moved::Copied => Ok(()),
        Moved::Missing => {
            Err(store.with_location(Error::other(format!("{key} cannot be brought back"))))
        }
    }
}

impl Needed {
    fn add(&mut self, store: &Store, names: Vec<Name>) -> Result<()> {
        for name in names {
            let unknown = |error: Error| {
                let url = name.location.to_string();
                let message = format!("cannot tell which chunks {url:?} needs: {error}");
                Error::new(error.kind(), message).with_cause(error)
            };
            let hash = name.manifest.map_err(unknown)?;
            if !self.manifests.contains(&hash) {
                let (manifest, _) =
                    store.manifest_under(name.location.prefix(), &hash).map_err(unknown)?;
                self.chunks.extend(manifest.pieces().map(|piece| piece.hash).chain([hash.clone()]));
                self.manifests.insert(hash);
            }
        }
        Ok(())
    }
}

impl Plan {
    /// Decides on some objects under `prefix`, which include all the keys of their chunks.
    fn add(
        &mut self,
        prefix: &str,
        objects: Vec<Listed>,
        needed: &HashSet<Hash>,
        has_grace: bool,
        is_old: &dyn Fn(SystemTime) -> bool,
    ) {
        let mut chunks = HashMap::<Hash, Vec<(Option<SystemTime>, Listed)>>::new();
        for object in objects {
            let key = object.key.strip_prefix(prefix).and_then(ChunkKey::parse);
            if let Some(ChunkKey { hash, unused_since }) = key {
                chunks.entry(hash).or_default().push((unused_since, object));
            } else if is_partial(&object.key) && is_old(object.modified) {
                self.totals.deleted_bytes += object.bytes;
                self.delete.push(object.key);
            }
        }
        for (hash, mut copies) in chunks {
            // The usual key comes first, if it exists.
            copies.sort_by_key(|(unused_since, _)| *unused_since);
            let is_needed = needed.contains(&hash);
            let chunk = Chunk { prefix: prefix.into(), hash };
            for (index, (unused_since, Listed { key, bytes, modified })) in
                copies.into_iter().enumerate()
            {
                let can_go = unused_since.map_or(!has_grace, is_old);
                let total = if is_needed && index == 0 {
                    if unused_since.is_some() {
                        self.bring_back.push((chunk.clone(), key.clone()));
                        self.delete.extend(can_go.then_some(key));
                    }
                    &mut self.totals.used_bytes
                } else if can_go {
                    self.delete.push(key);
                    &mut self.totals.deleted_bytes
                } else {
                    // A young chunk is probably that of a push that is under way.
                    if unused_since.is_none() && is_old(modified) {
                        self.set_aside.push(chunk.clone());
                    }
                    &mut self.totals.waiting_bytes
                };
                *total += bytes;
            }
        }
    }
}
