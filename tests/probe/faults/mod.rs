//! A kill, a power cut, a full disk or an I/O error at each step of all that calve stores.
//!
//! Each test tries a kill at every rename, and a few steps that `CALVE_TEST_SEED` chooses. With
//! `CALVE_TEST_THOROUGH=1` it tries every fault at every step, and prints the results.

mod collections;
mod directories;
mod disks;
pub(crate) mod guest;
mod life;
mod loose;
mod pulls;
mod signals;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{bail, ensure};
use calve_tests::faults::{Change, Fault, Step, Storage, Trace};
use calve_tests::mounts::with_own_mounts;
use calve_tests::prelude::*;
use calve_tests::scratch::names_in;
use rustix::mount::MountFlags;

const FAULTS: [Fault; 5] = [Fault::Kill, Fault::PowerCut, Fault::Full, Fault::NoSpace, Fault::Io];

/// One run of an operation, on storage of its own.
struct Trial {
    storage: Storage,
    plan: Option<(usize, Fault)>,
    steps: Vec<Step>,
}

/// How an operation ended.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Acknowledged,
    Failed,
    Killed,
}

/// What an operation left at its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum TargetState {
    /// The old content, intact, or still nothing.
    Old,
    New,
}

/// Runs `trial` with no fault, which shows its steps, and then with faults at those.
fn at_each_step(
    name: &str,
    mut trial: impl FnMut(&mut Trial) -> Result<TargetState> + Send,
) -> Result<()> {
    let (scratch, is_thorough) =
        (Scratch::new()?, std::env::var("CALVE_TEST_THOROUGH").is_ok_and(|value| value == "1"));
    let seed = std::env::var("CALVE_TEST_SEED").map_or(Ok(1), |seed| seed.parse::<u64>())?;
    let mut rng = fastrand::Rng::with_seed(seed ^ u64::from(crc32fast::hash(name.as_bytes())));
    with_own_mounts(|mounts| {
        let disk = scratch.directory("disk")?;
        mounts.tmpfs(&disk, 12, MountFlags::empty())?;
        let mut run = |plan: Option<(usize, Fault)>| {
            let mut own = Trial { storage: Storage::new(disk.join("out"))?, plan, steps: vec![] };
            let left = trial(&mut own).with_context(|| own.to_string())?;
            anyhow::Ok((left, own))
        };
        let steps = run(None)?.1.steps;
        let mut counts = BTreeMap::<TargetState, u32>::new();
        for fault in FAULTS {
            let mut chosen = distinct_steps(&steps, fault);
            if !is_thorough {
                // The few steps that commit are the riskiest.
                let commits =
                    |step: &usize| matches!(steps[*step].change, Change::Sync | Change::Rename);
                rng.shuffle(&mut chosen);
                let (commits, others): (Vec<_>, Vec<_>) = chosen.into_iter().partition(commits);
                chosen = commits.first().into_iter().chain(others.first()).copied().collect();
                if fault == Fault::Kill {
                    chosen.extend(
                        commits
                            .iter()
                            .skip(1)
                            .filter(|&&index| steps[index].change == Change::Rename),
                    );
                }
            }
            for step in chosen {
                let (left, trial) = run(Some((step, fault)))?;
                *counts.entry(left).or_default() += u32::from(trial.injected().is_some());
            }
        }
        if is_thorough {
            let (steps, faults) = (steps.len(), counts.values().sum::<u32>());
            let line =
                format!("\n{name:<28}{steps:>4} steps {faults:>4} faults, left {counts:?}\n");
            // Unlike `eprintln!`, this is shown for a test that passes.
            std::io::stderr().write_all(line.as_bytes())?;
        }
        Ok(())
    })
}

/// The steps at which a fault has a different effect than at the one before or after.
fn distinct_steps(steps: &[Step], fault: Fault) -> Vec<usize> {
    let is_write = |step: usize| steps[step].change == Change::Write;
    let is_distinct = |&step: &usize| match fault {
        Fault::PowerCut => step == 0 || !is_write(step - 1),
        Fault::Full => is_write(step),
        _ => true,
    };
    (0..steps.len()).filter(is_distinct).collect()
}

impl Trial {
    fn path(&self, name: &str) -> PathBuf {
        self.storage.directory().join(name)
    }

    /// Copies a file or a directory in.
    fn put(&self, source: &Path, name: &str) -> Result<()> {
        Command::new("cp").arg("-rT").arg(source).arg(self.path(name)).exits_with(0).map(drop)
    }

    /// The fault and its step, if the operation got that far.
    fn injected(&self) -> Option<(Fault, &Step)> {
        self.plan.and_then(|(step, fault)| Some((fault, self.steps.get(step)?)))
    }

    /// Runs the operation under the fault, and checks what holds for every operation. The result is
    /// how it ended, and what was not durable by then.
    fn attempt(
        &mut self,
        operation: impl FnOnce(&Storage) -> Result<()>,
    ) -> Result<(Outcome, Vec<PathBuf>)> {
        let (outcome, Trace { steps, unsynced }) =
            self.storage.during(self.plan, || operation(&self.storage))?;
        self.steps = steps;
        // After a fault, a rename may be one that removes a damaged file.
        let before_fault = self.plan.map_or(usize::MAX, |(step, _)| step);
        let renames =
            self.steps.iter().take(before_fault).filter(|step| step.change == Change::Rename);
        for Step { path, unsynced, .. } in renames {
            let early = unsynced.iter().find(|unsynced| unsynced.starts_with(path));
            ensure!(early.is_none(), "{early:?} was renamed before a sync");
        }
        let ended = match (outcome, self.injected()) {
            (Ok(()), Some((Fault::NoSpace | Fault::Io, Step { change: Change::Sync, .. }))) => {
                bail!("it was acknowledged after a sync had failed")
            }
            (Ok(()), _) => Outcome::Acknowledged,
            (Err(error), None) => return Err(error),
            (Err(_), Some((Fault::Kill | Fault::PowerCut, _))) => Outcome::Killed,
            (Err(error), Some((fault, _))) => {
                let cause = if fault == Fault::Io { "Input/output error" } else { "No space left" };
                ensure!(format!("{error:#}").contains(cause), "no {cause:?} in: {error:#}");
                Outcome::Failed
            }
        };
        Ok((ended, unsynced))
    }

    /// Runs an operation that publishes at the top of the storage, looks at what it left, and then
    /// runs it again with no fault. After that, `names` must be all that is there.
    fn publish(
        &mut self,
        mut operation: impl FnMut(&Storage, Option<Outcome>) -> Result<()>,
        inspect: impl Fn(&Self) -> Result<TargetState>,
        names: &[&str],
    ) -> Result<TargetState> {
        let (ended, unsynced) = self.attempt(|storage| operation(storage, None))?;
        let left = inspect(self)?;
        match ended {
            Outcome::Acknowledged => {
                ensure!(left == TargetState::New, "it was acknowledged, and left {left:?}");
                let is_result = |path: &&PathBuf| !path.to_string_lossy().contains("/.calve-");
                let late = unsynced.iter().find(is_result);
                ensure!(late.is_none(), "it was acknowledged before a sync of {late:?}");
            }
            Outcome::Failed => ensure!(left == TargetState::Old, "it failed, and left {left:?}"),
            Outcome::Killed => {}
        }
        operation(&self.storage, Some(ended)).context("in the retry")?;
        ensure!(
            inspect(self).context("after the retry")? == TargetState::New,
            "the retry did nothing"
        );
        let found = names_in(self.storage.directory())?;
        ensure!(found == names, "the retry left {found:?}");
        Ok(left)
    }

    fn steps_that(&self, change: Change) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.change == change)
    }
}

impl std::fmt::Display for Trial {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(formatter, "with the fault {:?} among these steps:", self.plan)?;
        let mut steps = self.steps.iter().enumerate();
        steps.try_for_each(|(number, step)| {
            writeln!(formatter, "{number} {} {:?}", step.call, step.path)
        })
    }
}

/// Runs a command that must succeed, in the storage's directory.
fn run_in(storage: &Storage, command: &mut Command) -> Result<()> {
    storage.start(|| command.current_dir(storage.directory()).exits_with(0).map(drop))
}
