//! The server is killed at random moments, while clients work.

use std::collections::BTreeSet;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use calve_harness::e2b::{Client, Remote};
use calve_tests::needs::sized;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use fastrand::Rng;

use super::{list, log, post, read_word, serve, write_word};

const CLIENTS: u64 = 20;

struct Shared {
    /// A client of the latest server, and how many were killed before that.
    server: RwLock<(Client, u32)>,
    steps_done: AtomicU64,
    is_over: AtomicBool,
}

/// What one client has been told is so.
#[derive(Default)]
struct Acknowledged {
    /// Each with its word.
    alive: Vec<(Remote, u64)>,
    killed: Vec<Remote>,
}

impl Shared {
    /// Tries again only if the server was killed meanwhile. Any other failure is the test's.
    fn persist<T>(&self, attempt: impl Fn(&Client) -> Result<T>) -> Result<T> {
        loop {
            let (client, kills) = self.server.read().unwrap().clone();
            match attempt(&client) {
                Err(_) if self.server.read().unwrap().1 != kills => {}
                outcome => return outcome,
            }
        }
    }

    fn expect(&self, method: &str, path: &str, body: Value, statuses: &[u16]) -> Result<Value> {
        let reply = self.persist(|client| client.call(method, path, body.clone()))?;
        ensure!(statuses.contains(&reply.status), "{method} {path}: {reply:?}");
        Ok(reply.json().unwrap_or_default())
    }

    /// Resumes the sandbox if it is paused, and checks its tokens and its word.
    fn check(&self, (sandbox, word): &(Remote, u64)) -> Result<()> {
        let body = json!({"timeout": 3000});
        let found = self.expect("POST", &sandbox.path("/connect"), body, &[200, 201])?;
        ensure!(Remote::of(&found)? == *sandbox, "its tokens have changed");
        ensure!(self.persist(|client| read_word(client, sandbox))? == *word, "a write is lost");
        Ok(())
    }

    fn work(&self, mut rng: Rng) -> Result<Acknowledged> {
        let mut known = Acknowledged::default();
        while !self.is_over.load(Ordering::Relaxed) {
            let (index, word) = (rng.usize(..known.alive.len().max(1)), rng.u64(..));
            let Some(chosen) = known.alive.get(index).cloned() else {
                let (key, body) = (word.to_string(), json!({"timeout": 3000}));
                let created = self.persist(|client| {
                    let headers = [("x-api-key", client.key.as_str()), ("idempotency-key", &key)];
                    client.ask("POST", "/v2/sandboxes", &headers, body.clone())
                })?;
                let sandbox = Remote::of(&created.json()?)?;
                self.persist(|client| write_word(client, &sandbox, word))?;
                known.alive.push((sandbox, word));
                continue;
            };
            self.check(&chosen)?;
            let sandbox = &chosen.0;
            match rng.u8(..5) {
                0 => drop(self.expect("POST", &sandbox.path("/pause"), json!({}), &[204, 409])?),
                1 if known.alive.len() < 2 => {
                    let body = json!({"timeout": 3000});
                    let forks = self.expect("POST", &sandbox.path("/fork"), body, &[201])?;
                    known.alive.push((Remote::of(&forks[0]["sandbox"])?, chosen.1));
                }
                1 | 2 => {
                    self.expect("DELETE", &sandbox.path(""), Value::Null, &[204, 404])?;
                    known.killed.push(known.alive.remove(index).0);
                }
                _ => {
                    self.persist(|client| write_word(client, sandbox, word))?;
                    known.alive[index].1 = word;
                }
            }
            self.steps_done.fetch_add(1, Ordering::Relaxed);
        }
        Ok(known)
    }
}

#[test]
fn nothing_acknowledged_is_lost_and_no_sandbox_is_left_without_an_owner() -> Result<()> {
    require!(Kvm, Root);
    kill_repeatedly(&Workspace::with_snapshot()?, "")
}

#[test]
fn the_same_holds_with_a_store_and_nothing_is_left_in_that() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let store = format!("file://{}", workspace.scratch.directory("store")?.display());
    kill_repeatedly(&workspace, &format!("--store {store}"))?;
    assert_eq!(workspace.sh(&format!("calve store ls --json {store}"))?, "[]");
    Ok(())
}

fn kill_repeatedly(workspace: &Workspace, flags: &str) -> Result<()> {
    let seed = std::env::var("CALVE_TEST_SEED").map_or(Ok(1), |text| text.parse())?;
    let mut rng = Rng::with_seed(seed);
    let mut server = Some(serve(workspace, flags)?);
    let client = server.as_ref().unwrap().client.clone();
    let (steps_done, is_over) = Default::default();
    let shared = Shared { server: RwLock::new((client, 0)), steps_done, is_over };

    let outcomes = thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|_| {
            let (shared, rng) = (&shared, rng.fork());
            scope.spawn(move || shared.work(rng))
        }));
        let killed = (0..sized(12, 300)).try_for_each(|_| {
            let due = shared.steps_done.load(Ordering::Relaxed) + rng.u64(..CLIENTS);
            eventually("the clients get on", || {
                let has_failed = clients.iter().any(|client| client.is_finished());
                Ok(has_failed || shared.steps_done.load(Ordering::Relaxed) >= due)
            })?;
            thread::sleep(Duration::from_micros(rng.u64(..20_000)));
            let mut current = shared.server.write().unwrap();
            server = None;
            // A child that it was starting has its lock until that child's exec.
            workspace.sh("flock home/server true")?;
            *current = (server.insert(serve(workspace, flags)?).client.clone(), current.1 + 1);
            anyhow::Ok(())
        });
        shared.is_over.store(true, Ordering::Relaxed);
        let outcomes = Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()));
        killed.and(outcomes.into_iter().collect::<Result<Vec<_>>>())
    });
    let problems = || {
        let is_problem =
            |line: &&str| !line.contains("\"error\":null") && !line.contains("\"sandbox\"");
        Vec::from_iter(log(workspace).lines().filter(is_problem)).join("\n")
    };
    let (outcomes, client) =
        (outcomes.with_context(problems)?, shared.server.read().unwrap().0.clone());
    for known in &outcomes {
        known.alive.iter().try_for_each(|sandbox| shared.check(sandbox))?;
        for sandbox in &known.killed {
            assert_eq!(post(&client, sandbox, "/connect", json!({}))?.status, 404);
        }
    }
    // Forks whose replies were lost are there too, and belong to the server.
    let listed = BTreeSet::from_iter(list(&client, "")?);
    eventually("the host has just the sandboxes that the server lists", || {
        let names = workspace.ps()?.into_iter().map(|it| it["name"].as_str().unwrap().to_owned());
        Ok(BTreeSet::from_iter(names) == listed)
    })?;
    for id in listed {
        client.call("DELETE", &format!("/sandboxes/{id}"), Value::Null)?.success()?;
    }
    eventually("no record is left", || {
        Ok(calve_tests::scratch::names_in(workspace.home.join("server/sandboxes"))?.is_empty())
    })?;
    drop(server);
    workspace.sh("calve ps")?;
    workspace.await_no_trace()
}
