//! Puts a snapshot into a store.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use calve_snapshot::chain::Chain;
use calve_snapshot::memory::{Image, PAGE_SIZE, WorkingSet, is_zero};
use calve_snapshot::{StateReader, directory, sparse};

use crate::error::cannot;
use crate::hash::Hash;
use crate::manifest::{self, CHUNK_BYTES, Listing, Manifest};
use crate::{Error, Progress, Result, Store, parallel};

const PAGE: u64 = PAGE_SIZE as u64;
/// A push that takes longer, perhaps on a host that slept, may have outlasted a grace period.
const LONG_PUSH: Duration = Duration::from_secs(3600);

/// The totals of a push.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pushed {
    /// The size of the snapshot's chunks.
    pub bytes: u64,
    /// What was sent, compressed, because the store lacked it.
    pub sent_bytes: u64,
}

/// One of a snapshot's files.
struct Source<'a> {
    name: String,
    bytes: u64,
    content: Content<'a>,
}

enum Content<'a> {
    File(File),
    /// RAM as a clone sees it. So a diff is stored whole, and yet shares its parent's chunks.
    Ram(&'a Image),
}

#[derive(Default)]
struct PushState {
    pushed: Pushed,
    chunks_read: u64,
    seen: HashSet<Hash>,
    hashes: BTreeMap<(usize, u64), Hash>,
}

/// Sends the chunks that the store lacks and renews the others, then the manifest, and then the
/// name. With `repair`, it also reads back those that the store has, and replaces any that is
/// damaged.
pub fn push(
    snapshot: &Path,
    store: &Store,
    repair: bool,
    progress: &Progress<'_>,
) -> Result<Pushed> {
    let chain = Chain::open(snapshot)?;
    chain.image.check(chain.info().pages)?;
    let (sources, mut places) = (sources(&chain)?, Vec::new());
    for (index, source) in sources.iter().enumerate() {
        let numbers = source.chunks_with_data().map_err(cannot("read", snapshot))?;
        places.extend(numbers.into_iter().map(|number| (index, number)));
    }
    let list = |it: &Source| Listing { name: it.name.clone(), bytes: it.bytes, chunks: Vec::new() };
    let mut manifest = Manifest::new(sources.iter().map(list).collect(), working_set(&chain)?);
    if let Some(problem) = manifest.problem_with_more_chunks(places.len()) {
        return Err(Error::other(format!("{snapshot:?} cannot be stored: {problem}")));
    }
    // This refuses to replace anything but a snapshot.
    store.look_up()?;
    // Otherwise damaged data would be stored with valid hashes.
    chain.links.iter().try_for_each(|link| link.directory.verify())?;

    let started = SystemTime::now();
    let send = |repair| send_chunks(&sources, &places, store, repair, progress);
    let PushState { mut pushed, hashes, .. } = send(repair)?;
    for ((index, number), hash) in hashes {
        manifest.files[index].chunks.push((number, hash));
    }
    let json = manifest::to_json(&manifest);
    let hash = Hash::of(&json);
    pushed.sent_bytes += store.add_chunk(&hash, &json, repair)?;
    store.set_head(hash.clone())?;
    // After a push that ran past midnight, chunks would expire a day before the name. After a
    // long one, collections may have deleted some.
    if store.objects.has_aged() || started.elapsed().is_ok_and(|time| time > LONG_PUSH) {
        pushed.sent_bytes +=
            send(false)?.pushed.sent_bytes + store.add_chunk(&hash, &json, false)?;
    }
    Ok(pushed)
}

/// Each of `places` is the index of a source and the number of a chunk.
fn send_chunks(
    sources: &[Source],
    places: &[(usize, u64)],
    store: &Store,
    repair: bool,
    progress: &Progress<'_>,
) -> Result<PushState> {
    let state = Mutex::new(PushState::default());
    let lock = || state.lock().expect("no thread panics while it holds the lock");
    parallel::for_each(places, |&(index, number)| {
        let bytes = sources[index].read(number).map_err(cannot("read", &sources[index].name))?;
        if !bytes.chunks(PAGE_SIZE).all(is_zero) {
            let hash = Hash::of(&bytes);
            let is_first = lock().seen.insert(hash.clone());
            let sent = if is_first { store.add_chunk(&hash, &bytes, repair)? } else { 0 };
            let mut state = lock();
            state.pushed.bytes += bytes.len() as u64;
            state.pushed.sent_bytes += sent;
            state.hashes.insert((index, number), hash);
        }
        let mut state = lock();
        state.chunks_read += 1;
        progress(state.chunks_read * CHUNK_BYTES, places.len() as u64 * CHUNK_BYTES);
        Ok(())
    })?;
    Ok(std::mem::take(&mut *lock()))
}

fn sources(chain: &Chain) -> Result<Vec<Source<'_>>> {
    let (name, bytes) = (directory::MEMORY.into(), chain.info().pages * PAGE);
    let mut sources = vec![Source { name, bytes, content: Content::Ram(&chain.image) }];
    for name in chain.directory().names()? {
        if name != directory::MEMORY && manifest::is_stored(&name) {
            let file = chain.directory().file(&name)?;
            let bytes = file.metadata().map_err(cannot("read", &name))?.len();
            sources.push(Source { name, bytes, content: Content::File(file) });
        }
    }
    Ok(sources)
}

fn working_set(chain: &Chain) -> Result<Vec<u64>> {
    let mut state = StateReader::read_from(&chain.directory().file(directory::STATE)?)?;
    let used = state.take_all::<WorkingSet>()?.pop().map(|set| set.used).unwrap_or_default();
    let (pages, per_chunk) = (chain.info().pages, CHUNK_BYTES / PAGE);
    let (mut numbers, mut next) = (Vec::new(), 0);
    for run in used {
        let end = run.end.min(pages).div_ceil(per_chunk);
        numbers.extend((run.start / per_chunk).max(next)..end);
        next = next.max(end);
    }
    Ok(numbers)
}

impl Source<'_> {
    /// The chunks that are not all holes.
    fn chunks_with_data(&self) -> io::Result<BTreeSet<u64>> {
        let files = match &self.content {
            Content::File(file) => vec![file],
            Content::Ram(image) => image.files().iter().map(|file| &**file).collect(),
        };
        let mut numbers = BTreeSet::new();
        for file in files {
            sparse::for_each_data(file, 0..self.bytes, |data| {
                numbers.extend(data.start / CHUNK_BYTES..data.end.div_ceil(CHUNK_BYTES));
                Ok(())
            })?;
        }
        Ok(numbers)
    }

    fn read(&self, number: u64) -> io::Result<Vec<u8>> {
        let (start, end) = (number * CHUNK_BYTES, ((number + 1) * CHUNK_BYTES).min(self.bytes));
        let mut bytes = vec![0; (end - start) as usize];
        match &self.content {
            Content::File(file) => file.read_exact_at(&mut bytes, start)?,
            Content::Ram(image) => drop(image.read(start / PAGE..end / PAGE, &mut bytes)?),
        }
        Ok(bytes)
    }
}
