//! A directory store with a snapshot of one page, and a store that hangs.

use std::path::PathBuf;
use std::time::Duration;

use crate::hash::Hash;
use crate::manifest::{Listing, Manifest, to_json};
use crate::objects::{Moved, Objects, Page};
use crate::{Cache, Result, Store};

pub(crate) struct Fixture(tempfile::TempDir);

impl Fixture {
    pub(crate) const PAGE: [u8; 4096] = [7; 4096];

    pub(crate) fn new() -> Self {
        let fixture = Self(tempfile::tempdir().unwrap());
        let store = fixture.store();
        let add = |bytes: &[u8]| {
            store.add_chunk(&Hash::of(bytes), bytes, false).unwrap();
            Hash::of(bytes)
        };
        let memory =
            Listing { name: "memory".into(), bytes: 4096, chunks: vec![(0, add(&Self::PAGE))] };
        let state = Listing { name: "state".into(), bytes: 0, chunks: Vec::new() };
        store.set_head(add(&to_json(&Manifest::new(vec![memory, state], Vec::new())))).unwrap();
        fixture
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn store(&self) -> Store {
        let url = format!("file://{}", self.path("store/x").display());
        Store::open(url.parse().unwrap(), Duration::ZERO).unwrap()
    }

    pub(crate) fn cache(&self, limit: u64) -> Cache {
        Cache::new(self.path("cache"), limit)
    }
}

pub(crate) struct Hangs;

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

impl Objects for Hangs {
    fn get(&self, _: &str, _: usize) -> Result<Option<Vec<u8>>> {
        hang()
    }

    fn renew(&self, _: &str) -> Result<bool> {
        hang()
    }

    fn put(&self, _: &str, _: &[u8]) -> Result<()> {
        hang()
    }

    fn list(&self, _: &str, _: Option<&str>) -> Result<Page> {
        hang()
    }

    fn move_or_copy(&self, _: &str, _: &str) -> Result<Moved> {
        hang()
    }

    fn remove(&self, _: &str) -> Result<()> {
        hang()
    }
}
