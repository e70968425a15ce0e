//! Suspends, checkpoints and rollbacks of a 1 GiB guest, against Firecracker's snapshots and clones.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::commands::{check_output, text};
use super::home::Home;
use super::job::{Job, Worker};
use super::setup::{Program, Setup, millis_since};
use super::vmm::{Api, Guest};
use crate::report::{Samples, Unit};
use crate::subject::Subject;

const MEMORY_MIB: u64 = 1024;
const SNAPSHOT: &str = "life.snap";
/// calve learns from the first restores, so the steady time is that of those after these.
const EARLY_RUNS: u32 = 3;
/// Writes 10 MiB of new bytes to a file in RAM.
const CHANGE: [&str; 6] =
    ["dd", "if=/dev/urandom", "of=/dev/shm/change", "bs=1M", "count=10", "conv=notrunc"];

const SAVES: [&str; 4] =
    ["checkpoint of a clone", "suspend of a clone", "checkpoint, booted", "suspend, booted"];
const ROLLBACK: &str = "rollback and small";

pub(super) fn measure_calve(program: &Program, setup: &Setup) -> Result<Samples> {
    let (home, mut samples) = (Home::new(program)?, Samples::default());
    let (kernel, disk) = (setup.bzimage(), setup.disk());
    let guest = ["--kernel", text(&kernel)?, "--rootfs", text(&disk)?];
    let (memory, main) =
        (format!("--mem={MEMORY_MIB}M"), ["python3", "/worker.py", "sandbox", "plain"]);
    home.run(&[&["run", "-d", "--name=booted", &memory], &guest[..], &["--"], &main].concat())?;
    home.run(&["snapshot", "booted", "--when-ready", "-o", SNAPSHOT])?;
    home.run(&["checkpoint", "booted", "first"])?;
    for round in 0..setup.slow_rounds() {
        time_save(&home, &["checkpoint", "booted", &round.to_string()], SAVES[2], &mut samples)?;
    }
    time_save(&home, &["suspend", "booted"], SAVES[3], &mut samples)?;
    home.run(&["rm", "booted"])?;

    for run in 0..EARLY_RUNS + setup.rounds {
        let cold = time_echo(&home, &["clone", SNAPSHOT, "--input=ping"])?;
        if run >= EARLY_RUNS {
            samples.add("cold clone to a command", Unit::Millis, cold);
        }
    }
    home.run(&["clone", SNAPSHOT, "--input=ping", "-d", "--name=clone"])?;
    for round in 0..setup.rounds {
        time_save(&home, &["checkpoint", "clone", &round.to_string()], SAVES[0], &mut samples)?;
        time_save(&home, &["suspend", "clone"], SAVES[1], &mut samples)?;
        samples.add("resume to a command", Unit::Millis, time_echo(&home, &["exec", "clone"])?);
    }
    rollback_rows(&home, setup, &mut samples)?;
    home.run(&["rm", "clone"])?;
    fs::remove_dir_all(program.directory.join(SNAPSHOT))?;
    Ok(samples)
}

fn time_echo(home: &Home, command: &[&str]) -> Result<f64> {
    let (output, millis) = home.time(&[command, &["--", "echo", "awake"]].concat())?;
    ensure!(output == "awake\n", "`echo` printed {output:?}");
    Ok(millis)
}

/// Changes 10 MiB in the sandbox that `command` names, and times that command.
fn time_save(home: &Home, command: &[&str], row: &str, samples: &mut Samples) -> Result<()> {
    home.run(&[&["exec", command[1], "--"], &CHANGE[..]].concat())?;
    let (mut before, mut after) = (BTreeMap::new(), BTreeMap::new());
    list_files(home.path().parent().context("the home has no parent")?, &mut before)?;
    samples.add(row, Unit::Millis, home.time(command)?.1);
    list_files(home.path(), &mut after)?;
    let new = after.iter().filter(|(file, _)| !before.contains_key(file));
    let stored: u64 = new.map(|(_, bytes)| bytes).sum();
    samples.add(&format!("{row}: stored"), Unit::Mib, stored as f64 / f64::from(1 << 20));
    Ok(())
}

/// The disk space of each file, by its inode and the time of its last write.
fn list_files(directory: &Path, files: &mut BTreeMap<(u64, i64, i64), u64>) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let (path, found) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
        if found.is_dir() {
            list_files(&path, files)?;
        } else {
            files.insert((found.ino(), found.mtime(), found.mtime_nsec()), found.blocks() * 512);
        }
    }
    Ok(())
}

/// The time is that of two commands: the rollback, and the one that waits for the job's answer.
fn rollback_rows(home: &Home, setup: &Setup, samples: &mut Samples) -> Result<()> {
    let worker = ["python3", "/worker.py", "rollback", "plain"];
    let id = home.run(&[&["exec", "-d", "clone", "--"], &worker[..]].concat())?;
    let await_worker =
        "until [ -e /run/waiting.json ]; do sleep 1; done; sleep 1; cat /run/waiting.json";
    let runs: Value = home.run(&["exec", "clone", "--", "sh", "-c", await_worker])?.parse()?;
    let times = runs.as_array().into_iter().flatten().filter_map(|run| run["ms"].as_f64());
    let in_parent = times.reduce(f64::min).context("the worker gave no time")?;
    home.run(&["checkpoint", "clone", "warm"])?;
    let attach = ["process", "attach", "clone", id.trim_end()];
    for run in 0..EARLY_RUNS + setup.rounds {
        let (output, millis) = home.time_all(&[&["rollback", "clone", "warm"], &attach])?;
        check_output(&output, Job::Small, 1)?;
        if run >= EARLY_RUNS {
            add_rollback(samples, millis, in_parent);
        }
    }
    Ok(())
}

fn add_rollback(samples: &mut Samples, millis: f64, in_parent: f64) {
    samples.add(ROLLBACK, Unit::Millis, millis);
    samples.add(&format!("{ROLLBACK}: added"), Unit::Millis, millis - in_parent);
}

/// Its way to save a guest is a full snapshot, and its way to go back is a fresh clone.
pub(super) fn measure_firecracker(program: &Program, setup: &Setup) -> Result<Samples> {
    let (mut samples, snapshot) = (Samples::default(), program.directory.join(SNAPSHOT));
    let mut parent = Guest::spawn(program, Api::Firecracker, Guest::prepare(program)?)?;
    parent.boot(setup, Worker::Plain, MEMORY_MIB)?;
    let mut in_parent = f64::MAX;
    for _ in 0..4 {
        let start = Instant::now();
        let answer = parent.ask(Job::Small)?;
        in_parent = in_parent.min(millis_since(start));
        Job::Small.check(&[answer])?;
    }
    let start = Instant::now();
    parent.save(&snapshot)?;
    let millis = millis_since(start);
    drop(parent);
    let mut files = BTreeMap::new();
    list_files(&snapshot, &mut files)?;
    let stored = files.values().sum::<u64>() as f64 / f64::from(1 << 20);
    for row in SAVES {
        samples.add(row, Unit::Millis, millis);
        samples.add(&format!("{row}: stored"), Unit::Mib, stored);
    }
    for _ in 0..setup.rounds {
        Subject::settle();
        let (sockets, start) = (Guest::prepare(program)?, Instant::now());
        let mut clone = Guest::spawn(program, Api::Firecracker, sockets)?;
        clone.restore(&snapshot)?;
        let answer = clone.ask(Job::Small)?;
        add_rollback(&mut samples, millis_since(start), in_parent);
        Job::Small.check(&[answer])?;
    }
    fs::remove_dir_all(snapshot)?;
    Ok(samples)
}
