//! Whole commands with their default settings, from spawn to exit, on a sandbox with a warm Python.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use calve_harness::TIMEOUT;
use serde_json::Value;

use super::home::{Home, PAUSE};
use super::job::{Job, Worker};
use super::setup::{CROWD, Program, Setup, private_mib};
use crate::report::{Samples, Unit};

const PARENT: &str = "parent";
const SNAPSHOT: &str = "sandbox.snap";
/// calve learns from the clones that run, so a job's steady time is that of the runs after these.
const EARLY_RUNS: u32 = 2;

/// Measures one calve, with its own homes and its own snapshots.
pub(super) fn measure(program: &Program, setup: &Setup) -> Result<Samples> {
    let mut rows = Rows { program, setup, samples: Samples::default() };
    rows.measure().with_context(|| format!("while measuring {}", program.name))?;
    Ok(rows.samples)
}

/// Measures only the small job's clones, which is what another calve is compared by.
pub(super) fn measure_baseline(program: &Program, setup: &Setup) -> Result<Samples> {
    let mut rows = Rows { program, setup, samples: Samples::default() };
    rows.bake(&Home::new(program)?, Worker::Plain)?;
    rows.clone_rows(Job::Small)?;
    Ok(rows.samples)
}

struct Rows<'a> {
    program: &'a Program,
    setup: &'a Setup,
    samples: Samples,
}

impl Rows<'_> {
    fn measure(&mut self) -> Result<()> {
        let (home, snapshot) = (Home::new(self.program)?, self.program.directory.join(SNAPSHOT));
        self.bake(&home, Worker::Plain)?;
        self.fork_rows(&home)?;
        home.run(&["rm", PARENT])?;

        self.clone_rows(Job::Ping)?;
        let after_large = self.clone_rows(Job::Large)?;
        self.ping_after_large_rows(&after_large)?;
        let after_small = self.clone_rows(Job::Small)?;
        self.pool_rows(&after_small)?;
        self.crowd_rows(&after_small)?;
        fs::remove_dir_all(&snapshot)?;

        self.bake(&home, Worker::Numpy)?;
        home.run(&["rm", PARENT])?;
        self.clone_rows(Job::Numpy)?;
        Ok(fs::remove_dir_all(snapshot)?)
    }

    fn add_time(&mut self, row: &str, millis: f64) {
        self.samples.add(row, Unit::Millis, millis);
    }

    /// Times `calve run` on the benchmark's guest.
    fn boot(&self, home: &Home, arguments: &[&str]) -> Result<(String, f64)> {
        let (kernel, disk) = (self.setup.bzimage(), self.setup.disk());
        let run = ["run", "--kernel", text(&kernel)?, "--rootfs", text(&disk)?];
        home.time(&[&run, arguments].concat())
    }

    /// Starts the parent, saves it, and takes its own times for the jobs.
    fn bake(&mut self, home: &Home, worker: Worker) -> Result<()> {
        let main = ["python3", "/worker.py", "sandbox", worker.name()];
        self.boot(home, &[&["-d", "--name", PARENT, "--"], &main[..]].concat())?;
        home.run(&["snapshot", PARENT, "--when-ready", "-o", SNAPSHOT])?;
        let report: Value =
            home.run(&["exec", PARENT, "--", "cat", "/run/parent.json"])?.parse()?;
        for &job in worker.jobs() {
            for run in report[job.name()].as_array().context("the parent left out a job")? {
                job.check(&[run["answer"].as_u64().context("the parent gave no answer")?])?;
                let millis = run["ms"].as_f64().context("the parent gave no time")?;
                self.add_time(&parent_row(job), millis);
            }
        }
        Ok(())
    }

    fn fork_rows(&mut self, home: &Home) -> Result<()> {
        for _ in 0..self.setup.slow_rounds() {
            let (output, millis) = home.time(&["fork", PARENT, "--input", Job::Small.name()])?;
            check_output(&output, Job::Small, 1)?;
            self.add_time("fork small", millis);
        }
        Ok(())
    }

    /// Returns the home, which has seen only this job.
    fn clone_rows(&mut self, job: Job) -> Result<Home> {
        let home = Home::new(self.program)?;
        for run in 0..EARLY_RUNS + self.setup.rounds {
            let millis = time_clone(&home, job)?;
            if run == 0 {
                self.add_time(&format!("clone {}: first run", job.name()), millis);
            } else if run >= EARLY_RUNS {
                self.add_time(&format!("clone {}: third run on", job.name()), millis);
            }
        }
        Ok(home)
    }

    /// A job that touches little must not pay for one that touched much. Each ping is the first in
    /// a home that has seen at least three large jobs, or none, so each row has one sample.
    fn ping_after_large_rows(&mut self, after_large: &Home) -> Result<()> {
        self.add_time("clone ping: first run after large", time_clone(after_large, Job::Ping)?);

        let alone = clones_private_mib(&Home::new(self.program)?, Job::Ping)?;
        self.samples.add("ping's private memory: first run", Unit::Mib, alone);
        let home = Home::new(self.program)?;
        for _ in 0..3 {
            time_clone(&home, Job::Large)?;
        }
        let after = clones_private_mib(&home, Job::Ping)?;
        self.samples.add("ping's private memory: after large", Unit::Mib, after);
        Ok(())
    }

    fn pool_rows(&mut self, home: &Home) -> Result<()> {
        let job = Job::Small;
        let in_parent = self.samples.median(&parent_row(job)).context("no parent ran the job")?;
        let mut pool = home.start_pool(SNAPSHOT)?;
        for run in 0..=EARLY_RUNS + self.setup.rounds {
            pool.await_full()?;
            let (line, millis) =
                home.time(&["clone", SNAPSHOT, "--input", job.name(), "--json"])?;
            let result: Value = line.parse()?;
            ensure!(result["from_pool"] == true, "the clone did not come from the pool: {line}");
            check_output(result["stdout"].as_str().context("the clone has no stdout")?, job, 1)?;
            if run > EARLY_RUNS {
                self.add_time("clone small from a pool", millis);
                self.add_time("clone small from a pool: added", millis - in_parent);
            }
        }
        Ok(())
    }

    fn crowd_rows(&mut self, home: &Home) -> Result<()> {
        let (job, count) = (Job::Small, CROWD.to_string());
        for _ in 0..self.setup.slow_rounds() {
            let (output, millis) =
                home.time(&["clone", SNAPSHOT, "--input", job.name(), "-n", &count])?;
            check_output(&output, job, CROWD)?;
            self.add_time(&format!("clone small -n {CROWD}"), millis);
            sleep(PAUSE * CROWD as u32 / 2);
        }
        Ok(())
    }
}

fn parent_row(job: Job) -> String {
    format!("{}: in the parent", job.name())
}

fn time_clone(home: &Home, job: Job) -> Result<f64> {
    let (output, millis) = home.time(&["clone", SNAPSHOT, "--input", job.name()])?;
    check_output(&output, job, 1).map(|()| millis)
}

/// The clone is detached, so that its VMM is still there once the job has ended.
fn clones_private_mib(home: &Home, job: Job) -> Result<f64> {
    home.run(&["clone", SNAPSHOT, "--input", job.name(), "-d", "--name", "kept"])?;
    let start = Instant::now();
    let pid = loop {
        let sandboxes: Value = home.run(&["ps", "--json"])?.parse()?;
        let pid = sandboxes[0]["pid"].as_u64().context("the clone has stopped")?;
        if !sandboxes[0]["exit_code"].is_null() {
            break pid;
        }
        ensure!(start.elapsed() < TIMEOUT, "the clone's job did not end");
    };
    let private = private_mib(pid.try_into()?)?;
    check_output(&home.run(&["logs", "kept"])?, job, 1)?;
    home.run(&["rm", "kept"])?;
    Ok(private)
}

/// Each clone prints `= ANSWER`, which follows its name if there are several.
pub(super) fn check_output(output: &str, job: Job, clones: usize) -> Result<()> {
    let parse = |line: &str| u64::from_str_radix(line.rsplit_once("= ")?.1, 16).ok();
    let answers: Option<Vec<_>> = output.lines().map(parse).collect();
    let answers = answers.filter(|answers| answers.len() == clones);
    job.check(&answers.with_context(|| format!("expected {clones} answers, and got {output:?}"))?)
}

pub(super) fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{path:?} is not UTF-8"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_clone_must_print_the_right_answer_and_nothing_else() {
        assert!(check_output("= 1\n", Job::Ping, 1).is_ok());
        assert!(check_output("a: = 1\nb: = 1\n", Job::Ping, 2).is_ok());
        for output in ["", "a: = 1\n", "a: = 1\nb: = 2\n", "a: = 1\nb: Traceback\nb: = 1\n"] {
            assert!(check_output(output, Job::Ping, 2).is_err(), "{output:?}");
        }
    }
}
