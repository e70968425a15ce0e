//! The page server's answers when a download fails.

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::thread;
use std::time::Duration;

use calve_memory::page_server::{Connection, Request, socket_in};

use super::fixture::{Fixture, Hangs};
use crate::objects::time_limited::TimeLimited;
use crate::objects::{Moved, Objects, Page};
use crate::{Result, Store, serve};

/// Starts a server that fetches from `store`, and connects to it.
fn connect(fixture: &Fixture, store: Store) -> Connection {
    let cache = fixture.cache(1 << 20);
    let path = cache.entry(&fixture.store()).unwrap().directory().to_owned();
    let directory = File::open(&path).unwrap();
    let listener = UnixListener::bind(socket_in(&directory)).unwrap();
    thread::spawn(move || serve(listener, &path, store, &cache));
    Connection::open(&directory).unwrap()
}

/// A store whose every read calls a function, and then finds the fixture's page.
struct Reads<F>(F);

impl<F: Fn() + Send + Sync> Objects for Reads<F> {
    fn get(&self, _: &str, _: usize) -> Result<Option<Vec<u8>>> {
        self.0();
        Ok(zstd::bulk::compress(&Fixture::PAGE, 1).ok())
    }

    fn renew(&self, _: &str) -> Result<bool> {
        unreachable!("a page server only reads")
    }

    fn put(&self, _: &str, _: &[u8]) -> Result<()> {
        unreachable!("a page server only reads")
    }

    fn list(&self, _: &str, _: Option<&str>) -> Result<Page> {
        Ok(Page::default())
    }

    fn move_or_copy(&self, _: &str, _: &str) -> Result<Moved> {
        unreachable!("a page server only reads")
    }

    fn remove(&self, _: &str) -> Result<()> {
        unreachable!("a page server only reads")
    }
}

#[test]
fn every_request_fails_once_finishing_has() {
    let fixture = Fixture::new();
    let (mut store, cache) = (fixture.store(), fixture.path("cache"));
    store.objects = Box::new(Reads(move || {
        let directory = fs::read_dir(&cache).unwrap().next().unwrap().unwrap().path();
        fs::remove_file(directory.join("memory.arriving")).unwrap();
    }));
    let mut client = connect(&fixture, store);
    for request in [Request::All, Request::Start, Request::More, Request::Pages(vec![])] {
        let reason = client.request(&request, |_, _| {}).unwrap().unwrap_err();
        assert!(reason.contains("something else changed"), "{request:?}: {reason}");
    }
}

#[test]
fn a_store_that_hangs_is_given_up() {
    let fixture = Fixture::new();
    let mut store = fixture.store();
    store.objects = Box::new(TimeLimited::new(Hangs, Duration::ZERO));
    let answer = connect(&fixture, store).request(&Request::Pages(vec![0]), |_, _| {}).unwrap();
    assert!(answer.unwrap_err().contains("the store does not answer"));
}
