//! Clones of a warm Python through each VMM's API, with no jail and no agent.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use calve_harness::Snapshot;
use serde_json::json;
use tempfile::TempDir;

use super::job::{Job, Worker};
use super::setup::{CROWD, Program, Setup, millis_since, private_mib};
use super::vmm::{Api, Guest};
use crate::report::{Samples, Unit};
use crate::subject::{CALVE, GUEST_MIB, Subject};

/// The ends of the rows' names, without and with a working set.
const PLAIN: &str = "";
const RECORDED: &str = ", working set";

pub(super) struct Vmm {
    pub(super) program: Program,
    pub(super) samples: Samples,
    api: Api,
}

pub(super) fn measure(vmms: &mut [Vmm], setup: &Setup) -> Result<()> {
    interleave(vmms, setup.slow_rounds() - 1, |vmm| vmm.boot(setup, Worker::Plain).map(drop))?;
    for worker in [Worker::Plain, Worker::Numpy] {
        interleave(vmms, 1, |vmm| vmm.bake(setup, worker))?;
        for &job in worker.jobs() {
            interleave(vmms, 1, |vmm| vmm.record_working_set(job))?;
            interleave(vmms, setup.rounds, |vmm| vmm.time_clone(job))?;
        }
        if worker == Worker::Plain {
            interleave(vmms, setup.slow_rounds(), |vmm| vmm.time_crowd(Job::Small))?;
        }
        // A peer's snapshot takes all 512 MiB, and the lab keeps files in RAM.
        interleave(vmms, 1, |vmm| Ok(fs::remove_dir_all(vmm.snapshot())?))?;
    }
    Ok(())
}

/// Alternates between the VMMs, so that a change in the machine's load falls on all.
fn interleave(vmms: &mut [Vmm], rounds: u32, step: impl Fn(&mut Vmm) -> Result<()>) -> Result<()> {
    for _ in 0..rounds {
        for vmm in &mut *vmms {
            step(vmm).with_context(|| format!("while measuring {}", vmm.program.name))?;
            Subject::settle();
        }
    }
    Ok(())
}

impl Vmm {
    pub(super) fn new(program: Program, api: Api) -> Self {
        Self { program, samples: Samples::default(), api }
    }

    fn snapshot(&self) -> PathBuf {
        self.program.directory.join("snapshot")
    }

    /// The same memory file, with a copy of the state file that has this job's working set.
    fn recorded_snapshot(&self, job: Job) -> PathBuf {
        self.snapshot().join(job.name())
    }

    /// Each snapshot to clone, and its rows. A peer has no working sets, so its plain clones fill
    /// both kinds of row.
    fn variants(&self, job: Job) -> Vec<(PathBuf, &'static [&'static str])> {
        if self.program.name == CALVE {
            vec![(self.snapshot(), &[PLAIN]), (self.recorded_snapshot(job), &[RECORDED])]
        } else {
            vec![(self.snapshot(), &[PLAIN, RECORDED])]
        }
    }

    fn boot(&mut self, setup: &Setup, worker: Worker) -> Result<Guest> {
        let sockets = Guest::prepare(&self.program)?;
        let start = Instant::now();
        let mut guest = Guest::spawn(&self.program, self.api, sockets)?;
        guest.boot(setup, worker, GUEST_MIB)?;
        if worker == Worker::Plain {
            self.samples.add("boot to the first answer", Unit::Millis, millis_since(start));
        }
        Ok(guest)
    }

    /// Boots a parent, times its jobs once each has warmed up, and saves it.
    fn bake(&mut self, setup: &Setup, worker: Worker) -> Result<()> {
        let mut parent = self.boot(setup, worker)?;
        for &job in worker.jobs() {
            let mut answers = vec![parent.ask(job)?];
            for _ in 0..setup.slow_rounds() {
                let start = Instant::now();
                answers.push(parent.ask(job)?);
                let millis = millis_since(start);
                self.samples.add(&parent_row(job), Unit::Millis, millis);
            }
            job.check(&answers)?;
        }
        parent.save(&self.snapshot())
    }

    fn record_working_set(&self, job: Job) -> Result<()> {
        if self.program.name != CALVE {
            return Ok(());
        }
        let directory = self.recorded_snapshot(job);
        let plain = Snapshot::in_directory(self.snapshot());
        let copy = Snapshot::in_directory(&directory);
        fs::create_dir(&directory)?;
        fs::copy(plain.state, &copy.state)?;
        fs::hard_link(plain.memory, copy.memory)?;
        let (mut trial, answer) = self.answer(Guest::prepare(&self.program)?, &directory, job)?;
        trial.vm.put("/snapshot/working-set", json!({"snapshot_path": copy.state}))?;
        job.check(&[answer])
    }

    /// Starts a clone and has it run the job.
    fn answer(&self, sockets: TempDir, snapshot: &Path, job: Job) -> Result<(Guest, u64)> {
        let mut clone = Guest::spawn(&self.program, self.api, sockets)?;
        clone.restore(snapshot)?;
        let answer = clone.ask(job)?;
        Ok((clone, answer))
    }

    fn time_clone(&mut self, job: Job) -> Result<()> {
        let in_parent = self.samples.median(&parent_row(job)).context("no parent ran the job")?;
        for (snapshot, kinds) in self.variants(job) {
            let sockets = Guest::prepare(&self.program)?;
            let start = Instant::now();
            let (clone, answer) = self.answer(sockets, &snapshot, job)?;
            let millis = millis_since(start);
            let private = private_mib(clone.vm.pid())?;
            drop(clone);
            job.check(&[answer])?;
            for kind in kinds {
                let row = |measure| format!("{}{kind}: {measure}", job.name());
                self.samples.add(&row("in a clone"), Unit::Millis, millis);
                self.samples.add(&row("added"), Unit::Millis, millis - in_parent);
                self.samples.add(&row("private memory"), Unit::Mib, private);
            }
            Subject::settle();
        }
        Ok(())
    }

    fn time_crowd(&mut self, job: Job) -> Result<()> {
        for (snapshot, kinds) in self.variants(job) {
            let sockets = (0..CROWD).map(|_| Guest::prepare(&self.program));
            let sockets = sockets.collect::<Result<Vec<_>>>()?;
            let start = Instant::now();
            let clones = thread::scope(|scope| {
                let spawn = |sockets| scope.spawn(|| self.answer(sockets, &snapshot, job));
                let threads: Vec<_> = sockets.into_iter().map(spawn).collect();
                let ends = threads.into_iter().map(|thread| thread.join());
                ends.map(|end| end.expect("a clone's thread panicked")).collect::<Result<Vec<_>>>()
            })?;
            let millis = millis_since(start);
            let (mut clones, answers): (Vec<_>, Vec<_>) = clones.into_iter().unzip();
            clones.iter_mut().for_each(|clone| clone.vm.kill());
            drop(clones);
            job.check(&answers)?;
            for kind in kinds {
                let row = format!("{}{kind}: {CROWD} clones at once", job.name());
                self.samples.add(&row, Unit::Millis, millis);
            }
            Subject::settle();
        }
        Ok(())
    }
}

fn parent_row(job: Job) -> String {
    format!("{}: in the parent", job.name())
}
