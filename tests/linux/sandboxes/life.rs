//! Linux through suspends, checkpoints, rollbacks, forks and stops.
//!
//! `CALVE_TEST_STEPS` is the length of the random walk, and `CALVE_TEST_SEED` chooses it.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::io::{self, Write};
use std::net::TcpStream;

use calve_sandbox::{Builder, Home, Network, Sandbox};
use calve_tests::manual::follow;
use calve_tests::prelude::*;

use super::network::in_isolated_network;
use super::python::workspace;

/// For each line, it adds one to a counter in RAM and writes a file with a checksum. It answers with
/// the counter, the files that the disk has, a random number and how many of its files are damaged.
const SERVER: &str = r#"
import hashlib, os, random, socket
def read_from_disk(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()
def is_whole(data):
    return hashlib.sha256(data[32:]).digest() == data[:32]
counter, server = 0, socket.create_server(("0.0.0.0", 8000))
while True:
    with server.accept()[0] as client, client.makefile("rw") as stream:
        label = stream.readline().strip()
        counter += 1
        with open("/srv/orders", "w") as orders:
            orders.write(label)
        with open("/srv/done") as done:
            written = done.read()
        names = sorted(os.listdir("/srv/files"))
        damaged = sum(not is_whole(read_from_disk("/srv/files/" + name)) for name in names)
        print(counter, written, ",".join(names), damaged, random.getrandbits(64), file=stream)
"#;

/// Writes the file that the server orders, and says how many it has written.
const WRITER: &str = r#"
import hashlib, itertools, os
for count in itertools.count(1):
    with open("/srv/orders") as orders:
        name, data = orders.read(), os.urandom(40_000)
    with open("/srv/files/" + name, "wb") as file:
        file.write(hashlib.sha256(data).digest() + data)
        file.flush()
        os.fsync(file.fileno())
    with open("/srv/done", "w") as done:
        done.write(str(count))
"#;

/// The files that a guest has been told to write, one for each request that it remembers.
type Model = BTreeSet<String>;

struct Walk {
    home: Home,
    sandbox: Sandbox,
    port: u16,
    model: Model,
    checkpoints: BTreeMap<String, Model>,
    random_numbers: BTreeSet<String>,
}

fn detach(builder: Builder, port: u16, home: &Home) -> Result<Sandbox> {
    let builder =
        builder.network(Network::User).publish(format!("127.0.0.1:{port}").parse()?, 8000);
    Ok(home.open(&builder.program(binary("calve")).start()?.detach()?.name)?)
}

impl Walk {
    /// Makes one more change, through the published port, and compares the guest with the model.
    fn check(&mut self, label: String) -> Result<()> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(format!("{label}\n").as_bytes())?;
        let answer = io::read_to_string(stream)?;
        let (state, random) = answer.rsplit_once(' ').context("the server did not answer")?;
        self.model.insert(label);
        let (count, names) = (self.model.len(), Vec::from_iter(self.model.clone()).join(","));
        assert_eq!(state, format!("{count} {count} {names} 0"));
        assert!(self.random_numbers.insert(random.into()), "a random number came twice");
        Ok(())
    }

    fn step(&mut self, kind: &str, number: usize, rng: &mut fastrand::Rng) -> Result<()> {
        let chosen = rng.choice(self.checkpoints.keys()).cloned();
        match (kind, chosen) {
            // The check's connection wakes it.
            ("suspend", _) => {
                self.sandbox.suspend()?;
                assert!(self.sandbox.info().is_suspended);
            }
            ("resume", _) => {
                self.sandbox.suspend()?;
                self.sandbox.resume()?;
                assert!(!self.sandbox.info().is_suspended);
            }
            ("rollback", Some(tag)) => {
                self.sandbox.rollback(&tag)?;
                self.model = self.checkpoints[&tag].clone();
            }
            ("delete", Some(tag)) => {
                self.sandbox.delete_checkpoint(&tag)?;
                self.checkpoints.remove(&tag);
            }
            ("fork", _) => {
                let fork = detach(self.sandbox.fork()?.0, self.port + 1, &self.home)?;
                let parent = (std::mem::replace(&mut self.sandbox, fork), self.model.clone());
                self.port += 1;
                self.check(format!("{number:03}-fork"))?;
                // Most of the walk stays with the parent, so that its history grows long.
                if rng.u8(..8) == 0 {
                    parent.0.remove()?;
                    self.checkpoints.clear();
                } else {
                    std::mem::replace(&mut self.sandbox, parent.0).remove()?;
                    (self.model, self.port) = (parent.1, self.port - 1);
                }
            }
            _ => {
                self.sandbox.checkpoint(&number.to_string())?;
                self.checkpoints.insert(number.to_string(), self.model.clone());
            }
        }
        self.check(format!("{number:03}"))
    }
}

#[test]
fn a_server_and_a_writer_match_a_model_at_every_step() -> Result<()> {
    require!(StandardKvm, Root, Python);
    const OPENING: [&str; 7] =
        ["checkpoint", "suspend", "checkpoint", "rollback", "fork", "resume", "rollback"];
    let steps =
        env::var("CALVE_TEST_STEPS").map_or(Ok(OPENING.len() + 1), |steps| steps.parse())?;
    let seed = env::var("CALVE_TEST_SEED").map_or(Ok(1), |seed| seed.parse())?;
    in_isolated_network(|| {
        let workspace = workspace()?;
        let home = Home::at(&workspace.home)?.program(binary("calve"));
        let builder = Builder::from_rootfs(workspace.scratch.path("py")).memory_mib(128);
        let sandbox = detach(builder.home(home.clone()), 2000, &home)?;
        workspace.scratch.file("server.py", SERVER)?;
        workspace.scratch.file("writer.py", WRITER)?;
        workspace.sh(&format!(
            r#"run() {{ flags=$1; shift; calve exec $flags {} -- "$@"; }}
            run '' sh -c 'mkdir /srv/files; mkfifo /srv/orders /srv/done'
            run -d python3 -c "$(cat writer.py)"; run -d python3 -c "$(cat server.py)"
            run --timeout=5m sh -c 'until grep -q :1F40 /proc/net/tcp; do sleep 0.2; done'"#,
            sandbox.name()
        ))?;
        let mut walk = Walk {
            home,
            sandbox,
            port: 2000,
            model: Model::new(),
            checkpoints: BTreeMap::new(),
            random_numbers: BTreeSet::new(),
        };
        let (mut rng, kinds) =
            (fastrand::Rng::with_seed(seed), [&OPENING[..], &["delete"]].concat());
        for number in 0..steps {
            let kind = *OPENING.get(number).unwrap_or(&kinds[rng.usize(..kinds.len())]);
            let stepped = walk.step(kind, number, &mut rng);
            stepped.with_context(|| format!("in step {number}, {kind}, with seed {seed}"))?;
        }
        walk.sandbox.suspend()?;
        walk.sandbox.remove()?;
        assert!(TcpStream::connect(("127.0.0.1", walk.port)).is_err(), "the port is still taken");
        workspace.await_no_trace()
    })
}

/// Keeps a file of its share open, and adds a number of a seeded sequence to it when it is asked.
const DRAWER: &str = r#"
import random
random.seed(1)
draws = open("/s/draws", "a", buffering=1)
while True:
    open("/srv/ask").read()
    print(random.getrandbits(32), file=draws)
    open("/srv/done", "w").close()
"#;

#[test]
fn a_share_outlasts_a_suspend_and_random_state_only_the_first_resume() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = workspace()?;
    workspace.scratch.file("drawer.py", DRAWER)?;
    let draw = "calve exec a -- sh -c ': >/srv/ask; cat /srv/done'; tail -1 share/draws";
    workspace.sh(r#"mkdir share; calve run -d --name a --rootfs py --mem 128M --share share:/s
        calve exec a -- mkfifo /srv/ask /srv/done; calve exec -d a -- python3 -c "$(cat drawer.py)""#)?;
    assert_eq!(workspace.sh(draw)?, "577090037");
    workspace.sh("calve suspend a; echo meanwhile >share/note")?;
    assert_eq!(workspace.sh(draw)?, "2444712010");
    assert_eq!(workspace.sh("calve exec a -- cat /s/note")?, "meanwhile");

    // A power cut undoes the rename with which a resume gives its state up.
    drop(Process::adopt(workspace.pid("a", "supervisor_pid")?)?);
    workspace.sh("cd home/sandboxes/a*/saved; mv .????????????????* suspended")?;
    assert_ne!(workspace.sh(draw)?, "2444712010");
    assert_eq!(workspace.sh("wc -l <share/draws")?, "3");
    workspace.sh("calve rm a")?;
    workspace.await_no_trace()
}

/// When it is asked, it counts in RAM and on the disk, and answers with both and a random number.
const COUNTER: &str = r#"
import os, random
counts = [0] * 200_000
while True:
    open("/srv/ask").read()
    counts = [count + 1 for count in counts]
    with open("/srv/tally", "ab+", buffering=0) as tally:
        tally.write(b"x")
        os.fsync(tally.fileno())
        os.posix_fadvise(tally.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        tally.seek(0)
        answer = f"{set(counts)} {tally.read().decode()} {random.getrandbits(64)}"
    print("counted", flush=True)
    with open("/srv/done", "w") as done:
        done.write(answer)
"#;

#[test]
fn a_rollback_in_place_resets_ram_and_disk_and_reseeds() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = workspace()?;
    workspace.scratch.file("counter.py", COUNTER)?;
    workspace.sh(r#"calve run -d --name a --rootfs py --mem 128M --cpus 2 -- \
        sh -c 'mkfifo /srv/ask /srv/done; exec python3 -c "$0"' "$(cat counter.py)""#)?;
    let mut random_numbers = BTreeSet::new();
    let mut count_to = |expected: usize| {
        let answer = workspace.sh("calve exec a -- sh -c \
            'until [ -p /srv/done ]; do sleep 0.2; done; : >/srv/ask; cat /srv/done'")?;
        let (state, random) = answer.rsplit_once(' ').context("it did not answer")?;
        assert_eq!(state, format!("{{{expected}}} {}", "x".repeat(expected)));
        assert!(random_numbers.insert(random.to_owned()), "a random number came twice");
        anyhow::Ok(())
    };
    count_to(1)?;
    workspace.sh("calve checkpoint a one; calve rollback a one")?;
    let vmm = workspace.pid("a", "pid")?;
    for between in [":", ":", "calve checkpoint a two", ":"] {
        count_to(2)?;
        workspace.sh(&format!("{between}; calve rollback a one"))?;
        assert_eq!(workspace.pid("a", "pid")?, vmm);
    }
    count_to(2)?;
    eventually("each count is logged", || Ok(workspace.sh("calve logs a | wc -l")? == "6"))?;
    workspace.sh("calve rollback a two")?;
    count_to(3)?;
    workspace.sh("calve rm a")?;
    workspace.await_no_trace()
}

#[test]
fn the_guides_sandbox_goes_through_its_whole_life() -> Result<()> {
    require!(StandardKvm, Python);
    let workspace = workspace()?;
    follow(&workspace, &["guides/suspending.md", "guides/suspending.md#suspend-and-resume"])?;
    workspace
        .sh("calve exec agent -- sh -c 'dd if=/dev/urandom of=/srv/large bs=1M count=8 && sync'")?;
    follow(&workspace, &["guides/suspending.md#checkpoint-and-roll-back"])?;

    // Neither the earlier writes to the disk nor the RAM that caches them are stored again.
    let stored = workspace
        .sh("calve checkpoint agent a; calve exec agent -- sh -c 'echo hi >/x; sync'
        calve checkpoint agent b --json")?;
    let stored: Value = stored.parse()?;
    assert!(stored["stored_bytes"].as_u64() < Some(8 << 20), "{stored}");

    follow(&workspace, &["guides/suspending.md#start-a-sandbox-that-has-stopped"])?;
    assert_eq!(workspace.sh("calve exec agent -- stat -c %s /srv/large /x")?, "8388608\n3");
    // The disk that it was booted from again can be saved, too.
    workspace.sh("calve exec agent -- sh -c 'echo later >/x; sync'")?;
    follow(&workspace, &["guides/suspending.md#move-a-sandbox-to-another-host"])?;
    assert_eq!(workspace.sh("calve exec agent -- cat /x")?, "later");
    workspace.sh("calve rm agent")?;
    workspace.await_no_trace()
}
