//! `calve suspend`, `resume`, `checkpoint` and `rollback`. The home itself is on the storage.

use calve_tests::workspace::Workspace;

use super::guest::{MEMORY_MIB, NEW, OLD, sum_of};
use super::*;

/// A sandbox whose RAM and disk have the mark `NEW`, and whose checkpoint `old` has `OLD`.
struct Subject<'a> {
    workspace: &'a Workspace,
    home: PathBuf,
}

impl Subject<'_> {
    fn calve(&self, arguments: &str) -> Result<String> {
        let mut command = self.workspace.command("calve");
        command.args(arguments.replace("TAG", &self.workspace.tag).split(' '));
        Ok(command.env("CALVE_HOME", &self.home).exits_with(0)?.stdout)
    }

    fn state(&self) -> Result<String> {
        let listed: Value = self.calve("ps --json")?.parse()?;
        Ok(listed[0]["state"].as_str().context("the sandbox is gone")?.into())
    }

    fn has_checkpoint(&self, tag: &str) -> Result<bool> {
        Ok(self.calve("checkpoint TAG --list --json")?.contains(&format!("\"{tag}\"")))
    }

    /// The mark in its RAM and on its disk, or `None` if it has stopped.
    fn mark(&self) -> Result<Option<u64>> {
        let sum = match self.calve("exec TAG -- sum 1") {
            Err(_) if self.state()? == "stopped" => return Ok(None),
            sum => sum?,
        };
        let mark = [OLD, NEW].into_iter().find(|&mark| sum == format!("= {:x}\n", sum_of(mark)));
        let mark = mark.context("it has neither mark")?;
        let verified = self.calve(&format!("exec TAG -- block-verify 0 8192 8192 1 {mark}"))?;
        ensure!(verified.ends_with("= 0\n"), "its disk lacks the mark {mark}");
        Ok(Some(mark))
    }

    fn set_mark(&self, mark: u64) -> Result<()> {
        self.calve(&format!("exec TAG -- stamp 1 {mark}"))?;
        self.calve(&format!("exec TAG -- block-write 0 8192 8192 1 {mark}")).map(drop)
    }

    fn check_checkpoint(&self, tag: &str, mark: u64) -> Result<()> {
        self.calve(&format!("rollback TAG {tag}"))?;
        ensure!(self.mark()? == Some(mark), "the checkpoint {tag} lacks its mark");
        Ok(())
    }
}

/// How the sandbox is when the operation begins.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    Booted,
    Suspended,
    /// It runs, and its VM was restored from the checkpoint `old`.
    RolledBack,
}

/// `inspect` gets the operation's outcome, and says whether it took effect.
fn with_faults(
    operation: &str,
    start: Start,
    inspect: impl Fn(&Subject<'_>, Outcome) -> Result<bool> + Sync,
) -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    workspace.scratch.directory("root")?;
    let images = workspace.scratch.directory("images")?;
    let name = operation.replace(" TAG", "")
        + match start {
            Start::Booted => "",
            Start::Suspended => ", suspended",
            Start::RolledBack => ", in place",
        };
    at_each_step(&name, |trial| {
        let subject = Subject { workspace: &workspace, home: trial.path("home") };
        // Working sets are only hints, and are written at moments that vary.
        fs::create_dir(&subject.home)?;
        fs::write(subject.home.join("working-sets"), "")?;
        std::os::unix::fs::symlink(&images, subject.home.join("images"))?;
        let run = format!(
            "run -d --name TAG --kernel probe --rootfs root --disk-size 1M --mem {MEMORY_MIB}M"
        );
        trial.storage.start(|| subject.calve(&run))?;
        subject.set_mark(OLD)?;
        subject.calve("checkpoint TAG old")?;
        if start == Start::RolledBack {
            trial.storage.start(|| subject.calve("rollback TAG old"))?;
        }
        subject.set_mark(NEW)?;
        if start == Start::Suspended {
            subject.calve("suspend TAG")?;
            workspace.await_no_process()?;
        }

        let operate = || trial.storage.start(|| subject.calve(operation));
        let (result, Trace { steps, unsynced }) = trial.storage.during(trial.plan, operate)?;
        trial.steps = steps;
        let outcome = match (result, trial.injected()) {
            (_, Some((Fault::Kill | Fault::PowerCut, _))) => Outcome::Killed,
            (Ok(_), Some((Fault::NoSpace | Fault::Io, Step { change: Change::Sync, .. }))) => {
                bail!("it was acknowledged after a sync had failed")
            }
            (Ok(_), _) => Outcome::Acknowledged,
            (Err(error), None) => return Err(error),
            (Err(error), Some((fault, _))) => {
                let cause = if fault == Fault::Io { "Input/output error" } else { "No space left" };
                ensure!(format!("{error:#}").contains(cause), "no {cause:?} in: {error:#}");
                Outcome::Failed
            }
        };
        if outcome == Outcome::Acknowledged {
            let is_state = |path: &&PathBuf| {
                ["/suspended", "/checkpoint."].iter().any(|it| path.to_string_lossy().contains(it))
            };
            let late = unsynced.iter().find(is_state);
            ensure!(late.is_none(), "it was acknowledged before a sync of {late:?}");
        }
        let took_effect = inspect(&subject, outcome)?;
        ensure!(
            outcome == Outcome::Killed || took_effect == (outcome == Outcome::Acknowledged),
            "its outcome was {outcome:?}, and whether it took effect is {took_effect}"
        );
        subject.check_checkpoint("old", OLD)?;
        subject.calve("rm TAG --wait")?;
        workspace.await_no_process()?;
        if matches!(trial.plan, Some((_, Fault::PowerCut))) {
            remove_cgroups(&workspace.tag)?;
        }
        let left = names_in(subject.home.join("sandboxes"))?;
        ensure!(left.is_empty(), "it left {left:?}");
        Ok(if took_effect { TargetState::New } else { TargetState::Old })
    })?;
    workspace.await_no_trace()
}

/// No cgroup outlasts a real power cut, but the record that lists one may be lost in it.
fn remove_cgroups(tag: &str) -> Result<()> {
    for parent in calve_jailer::cgroup::Parents::find(None).paths() {
        let own = names_in(parent)?.into_iter().filter(|name| name.contains(tag));
        calve_jailer::cgroup::remove(&Vec::from_iter(own.map(|name| parent.join(name))))?;
    }
    Ok(())
}

/// A kill of a running sandbox's own supervisor or VMM stops it, whatever it was doing.
fn check_still_new(subject: &Subject<'_>, outcome: Outcome) -> Result<()> {
    let mark = subject.mark()?;
    ensure!(mark == Some(NEW) || mark.is_none() && outcome == Outcome::Killed, "it has {mark:?}");
    Ok(())
}

#[test]
fn suspend() -> Result<()> {
    with_faults("suspend TAG", Start::Booted, |subject, outcome| {
        let is_suspended = subject.state()? == "suspended";
        check_still_new(subject, if is_suspended { Outcome::Acknowledged } else { outcome })?;
        Ok(is_suspended)
    })
}

#[test]
fn resume() -> Result<()> {
    with_faults("resume TAG", Start::Suspended, |subject, _| {
        let is_running = subject.state()? == "running";
        ensure!(subject.mark()? == Some(NEW), "the sandbox was lost");
        Ok(is_running)
    })
}

#[test]
fn checkpoint() -> Result<()> {
    with_faults("checkpoint TAG new", Start::Booted, |subject, outcome| {
        check_still_new(subject, outcome)?;
        let exists = subject.has_checkpoint("new")?;
        if !exists && outcome != Outcome::Killed {
            subject.calve("checkpoint TAG new").context("in the retry")?;
        }
        if exists || outcome != Outcome::Killed {
            subject.check_checkpoint("new", NEW)?;
        }
        Ok(exists)
    })
}

#[test]
fn rollback() -> Result<()> {
    for start in [Start::Booted, Start::Suspended, Start::RolledBack] {
        with_faults("rollback TAG old", start, |subject, outcome| {
            let mark = subject.mark()?;
            ensure!(
                mark.is_some() || outcome == Outcome::Killed && start != Start::Suspended,
                "it stopped"
            );
            Ok(mark == Some(OLD))
        })?;
    }
    Ok(())
}
