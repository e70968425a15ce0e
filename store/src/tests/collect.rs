//! Collections that race with pushes, readers and each other.
//!
//! The store is in memory and has a bucket's operations. Every call is a *step*, before which a
//! test can let anything else happen.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::collect::collect_at;
use crate::hash::Hash;
use crate::keys::usual_key;
use crate::manifest::{Listing, Manifest, to_json};
use crate::objects::{Listed, Moved, Objects, Page};
use crate::{Collected, Collection, Error, Result, Store, names, verify};

const DAY: Duration = Duration::from_secs(24 * 3600);
const WITH_GRACE: Collection = Collection { grace: Some(DAY), is_dry_run: false };

type Hook = Box<dyn FnMut() -> Result<()> + Send>;

#[derive(Clone, Default)]
struct Bucket(Arc<Mutex<Content>>);

#[derive(Default)]
struct Content {
    objects: BTreeMap<String, (Vec<u8>, SystemTime)>,
    days: u32,
}

/// One process's connection to the bucket.
struct Client(Bucket, Mutex<Hook>);

impl Client {
    fn step<T>(&self, action: impl FnOnce(&mut Content, SystemTime) -> T) -> Result<T> {
        let mut hook = self.1.lock().unwrap();
        hook()?;
        let now = self.0.now();
        Ok(action(&mut self.0.0.lock().unwrap(), now))
    }
}

impl Objects for Client {
    fn get(&self, key: &str, _: usize) -> Result<Option<Vec<u8>>> {
        self.step(|content, _| content.objects.get(key).map(|(bytes, _)| bytes.clone()))
    }

    /// As in calve 0.1, it leaves no trace.
    fn renew(&self, key: &str) -> Result<bool> {
        self.step(|content, _| content.objects.contains_key(key))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        self.step(|content, now| drop(content.objects.insert(key.into(), (bytes.into(), now))))
    }

    /// Each page has one object. A prefix that has none is no step, to keep the steps few.
    fn list(&self, prefix: &str, token: Option<&str>) -> Result<Page> {
        let page = |content: &mut Content| {
            let is_next = |key: &str| {
                key.strip_prefix(prefix).is_some_and(|rest| !rest.contains('/'))
                    && Some(key) > token
            };
            let found = content.objects.iter().find(|(key, _)| is_next(key));
            let objects = Vec::from_iter(found.map(|(key, (bytes, modified))| Listed {
                key: key.clone(),
                bytes: bytes.len() as u64,
                modified: *modified,
            }));
            Page { next: found.map(|(key, _)| key.clone()), objects, prefixes: Vec::new() }
        };
        let first = page(&mut self.0.0.lock().unwrap());
        if first.objects.is_empty() { Ok(first) } else { self.step(|content, _| page(content)) }
    }

    fn move_or_copy(&self, from: &str, to: &str) -> Result<Moved> {
        self.step(|content, now| match content.objects.get(from).cloned() {
            Some((bytes, _)) => {
                content.objects.entry(to.into()).or_insert((bytes, now));
                Moved::Copied
            }
            None if content.objects.contains_key(to) => Moved::Renamed,
            None => Moved::Missing,
        })
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.step(|content, _| drop(content.objects.remove(key)))
    }
}

impl Bucket {
    /// It has `kept`, and the chunks of a removed name, which are all old.
    fn with_garbage() -> Self {
        let bucket = Self::default();
        for (name, byte) in [("kept", 1), ("removed", 2)] {
            let store = bucket.store(name);
            store.set_head(send_chunks(&store, byte)).unwrap();
        }
        names::remove(&bucket.store("removed")).unwrap();
        bucket.wait();
        bucket
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + DAY * self.0.lock().unwrap().days
    }

    /// Lets more than a grace period pass.
    fn wait(&self) {
        self.0.lock().unwrap().days += 2;
    }

    fn keys(&self) -> Vec<String> {
        self.0.lock().unwrap().objects.keys().cloned().collect()
    }

    fn store(&self, name: &str) -> Store {
        self.store_with(name, Box::new(|| Ok(())))
    }

    fn store_with(&self, name: &str, hook: Hook) -> Store {
        let location = format!("file:///absent/{name}").parse().unwrap();
        let mut store = Store::open(location, Duration::ZERO).unwrap();
        store.objects = Box::new(Client(self.clone(), Mutex::new(hook)));
        store
    }

    fn collect(&self) -> Collected {
        collect_at(&self.store("any"), WITH_GRACE, &|| self.now()).unwrap()
    }

    /// Collects, and runs `action` before the step of this number. Returns whether it got that far.
    /// If `action` fails, so does every later step, as if the collection had been killed.
    fn collect_with(
        &self,
        step: u32,
        action: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> bool {
        let has_run = Arc::new(Mutex::new(false));
        let (flag, mut action, mut steps, mut is_alive) = (has_run.clone(), Some(action), 0, true);
        let hook = move || {
            if let Some(action) = action.take_if(|_| steps == step) {
                (is_alive, *flag.lock().unwrap()) = (action().is_ok(), true);
            }
            steps += 1;
            if is_alive { Ok(()) } else { Err(Error::other("killed")) }
        };
        let outcome =
            collect_at(&self.store_with("any", Box::new(hook)), WITH_GRACE, &|| self.now());
        assert!(
            outcome.as_ref().err().is_none_or(|it| it.message.contains("killed")),
            "{outcome:?}"
        );
        *has_run.lock().unwrap()
    }

    #[track_caller]
    fn assert_is_whole(&self, name: &str) {
        verify(&self.store(name), &|_, _| {}).unwrap();
    }

    /// After more collections, the store has these names, their chunks in their usual places, and
    /// nothing else.
    #[track_caller]
    fn assert_settles_to(&self, names: &[&str]) {
        for _ in 0..3 {
            names.iter().for_each(|name| self.assert_is_whole(name));
            self.wait();
            self.collect();
        }
        let mut expected = Vec::new();
        for name in names {
            let store = self.store(name);
            let hash = store.resolve().unwrap();
            expected
                .extend(store.manifest(&hash).unwrap().0.pieces().map(|it| usual_key(&it.hash)));
            expected.extend([usual_key(&hash), name.to_string()]);
        }
        expected.sort();
        assert_eq!(self.keys(), expected);
    }
}

/// All of a push but its name.
fn send_chunks(store: &Store, byte: u8) -> Hash {
    let add = |bytes: &[u8]| {
        store.add_chunk(&Hash::of(bytes), bytes, false).unwrap();
        Hash::of(bytes)
    };
    let memory =
        Listing { name: "memory".into(), bytes: 4096, chunks: vec![(0, add(&[byte; 4096]))] };
    let state = Listing { name: "state".into(), bytes: 0, chunks: Vec::new() };
    add(&to_json(&Manifest::new(vec![memory, state], Vec::new())))
}

/// Runs `trial` with the number of each step, until it says that there was no such step.
fn at_each_step(trial: impl Fn(u32) -> bool) {
    let steps = (0..).take_while(|&step| trial(step)).count();
    assert!(steps > 8, "{steps}");
}

#[test]
fn an_unused_chunk_goes_only_a_grace_period_after_it_was_set_aside() {
    let bucket = Bucket::with_garbage();
    let before = bucket.keys();
    let dry_run = Collection { is_dry_run: true, ..WITH_GRACE };
    let predicted = collect_at(&bucket.store("any"), dry_run, &|| bucket.now()).unwrap();
    assert_eq!(bucket.keys(), before);
    assert!(predicted.names == 1 && predicted.waiting_bytes > 0 && predicted.deleted_bytes == 0);
    assert_eq!([bucket.collect(), bucket.collect()], [predicted; 2]);
    bucket.wait();
    assert_eq!(bucket.collect().deleted_bytes, predicted.waiting_bytes);
    bucket.assert_settles_to(&["kept"]);
}

#[test]
fn a_push_that_skips_chunks_at_any_step_of_a_collection_is_whole() {
    for (collections_before, ends_at_once) in [(0, false), (0, true), (1, false), (1, true)] {
        at_each_step(|step| {
            let bucket = Bucket::with_garbage();
            for _ in 0..collections_before {
                bucket.collect();
                bucket.wait();
            }
            let (pusher, sent) = (bucket.store("new"), Arc::new(Mutex::new(None)));
            let manifest = sent.clone();
            let has_pushed = bucket.collect_with(step, move || {
                let hash = send_chunks(&pusher, 2);
                *manifest.lock().unwrap() = Some(hash.clone());
                if ends_at_once { pusher.set_head(hash) } else { Ok(()) }
            });
            if has_pushed {
                bucket.collect();
                bucket.store("new").set_head(sent.lock().unwrap().take().unwrap()).unwrap();
                bucket.assert_settles_to(&["kept", "new"]);
            }
            has_pushed
        });
    }
}

#[test]
fn a_name_that_appears_during_two_collections_at_once_is_whole() {
    at_each_step(|step| {
        let bucket = Bucket::with_garbage();
        let (other, manifest) = (bucket.clone(), send_chunks(&bucket.store("new"), 2));
        let has_raced = bucket.collect_with(step, move || {
            other.store("new").set_head(manifest)?;
            other.collect();
            Ok(())
        });
        if has_raced {
            bucket.assert_settles_to(&["kept", "new"]);
        }
        has_raced
    });
}

#[test]
fn a_collection_that_is_killed_while_it_brings_chunks_back_loses_none() {
    at_each_step(|step| {
        let bucket = Bucket::with_garbage();
        let manifest = send_chunks(&bucket.store("new"), 2);
        bucket.collect();
        bucket.store("new").set_head(manifest).unwrap();
        bucket.wait();
        let was_killed = bucket.collect_with(step, || Err(Error::other("killed")));
        bucket.assert_settles_to(&["kept", "new"]);
        was_killed
    });
}

#[test]
fn nothing_is_collected_unless_every_name_can_be_read() {
    let absent = format!(r#"{{"calve_snapshot":1,"manifest":"{}"}}"#, Hash::of(b""));
    for json in [r#"{"calve_snapshot":2}"#, r#"{"calve_snapshot":1,"mani"#, &absent] {
        let bucket = Bucket::with_garbage();
        let store = bucket.store("any");
        store.objects.put("odd", json.as_bytes()).unwrap();
        let before = bucket.keys();
        let error = collect_at(&store, WITH_GRACE, &|| bucket.now()).unwrap_err();
        assert!(error.message.contains("which chunks \"file:///absent/odd\" needs"), "{error}");
        assert_eq!(bucket.keys(), before);
    }
}
