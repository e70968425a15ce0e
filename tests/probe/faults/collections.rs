//! `calve store rm` and `calve store gc`, in a directory.

use super::guest::directories;
use super::*;

fn store_command(store: &Path, verb: &[&str], name: &str) -> Command {
    let mut command = calve();
    command.args(verb).arg(format!("file://{}/{name}", store.display()));
    command.env("CALVE_HOME", store.with_file_name("absent")).env("CALVE_STORE_PATIENCE", "1ms");
    command
}

/// A fixture whose `store` has the names `old` and `new`.
fn pushed() -> Result<Scratch> {
    let fixture = directories()?;
    for name in ["old", "new"] {
        let mut push = store_command(&fixture.path("store"), &["push", name], name);
        push.current_dir(fixture.path("")).exits_with(0)?;
    }
    Ok(fixture)
}

fn chunks_in(store: &Path) -> Result<Vec<PathBuf>> {
    let found =
        Command::new("find").arg(store).args(["-mindepth", "3", "-printf", "%P\\n"]).run()?;
    let mut chunks: Vec<_> = found.stdout.lines().map(PathBuf::from).collect();
    chunks.sort();
    Ok(chunks)
}

/// The store needs every kind of step: `new` has chunks to bring back, and of those of the removed
/// name, some are to be set aside and some deleted.
#[test]
fn a_collection_with_a_grace_period_and_one_without() -> Result<()> {
    require!(Kvm, Root);
    let fixture = pushed()?;
    let (store, alone) = (fixture.path("store"), fixture.path("alone"));
    store_command(&alone, &["push", "new"], "new").current_dir(fixture.path("")).exits_with(0)?;
    fs::remove_file(store.join("old"))?;
    let needed = chunks_in(&alone)?;
    let unused: Vec<_> = chunks_in(&store)?.into_iter().filter(|it| !needed.contains(it)).collect();
    ensure!(unused.len() >= 2, "{unused:?}");
    for chunk in needed.iter().step_by(2).chain(unused.iter().step_by(2)) {
        let path = store.join(chunk);
        fs::rename(&path, path.with_extension("unused-1-0123456789abcdef"))?;
    }

    for (name, flag) in [("store gc", "--grace=1ms"), ("store gc --now", "--now")] {
        at_each_step(name, |trial| {
            trial.put(&store, "store")?;
            let store = trial.path("store");
            let collect = |flag| store_command(&store, &["store", "gc", flag], "");
            let (ended, _) = trial.attempt(|storage| run_in(storage, &mut collect(flag)))?;
            store_command(&store, &["verify"], "new").exits_with(0)?;
            let chunks = chunks_in(&store)?;
            let is_done = needed.iter().all(|chunk| chunks.contains(chunk))
                && !unused.iter().any(|chunk| chunks.contains(chunk));
            ensure!(is_done || ended != Outcome::Acknowledged, "it left {chunks:?}");
            collect("--now").exits_with(0).context("in the retry")?;
            ensure!(chunks_in(&store)? == needed, "the retry left {:?}", chunks_in(&store)?);
            Ok(if is_done { TargetState::New } else { TargetState::Old })
        })?;
    }
    Ok(())
}

/// A name that came back after a power cut would have lost its chunks, so its removal is synced.
#[test]
fn the_removal_of_a_name() -> Result<()> {
    require!(Kvm, Root);
    let fixture = pushed()?;
    at_each_step("store rm", |trial| {
        trial.put(&fixture.path("store"), "store")?;
        let store = trial.path("store");
        let remove = |storage: &Storage| {
            run_in(storage, &mut store_command(&store, &["store", "rm"], "old"))
        };
        let (ended, _) = trial.attempt(remove)?;
        let is_removed = !store.join("old").exists();
        if ended == Outcome::Acknowledged {
            ensure!(is_removed && trial.steps.last().is_some_and(|it| it.change == Change::Sync));
        }
        for name in names_in(&store)?.iter().filter(|name| *name != "calve-chunks") {
            store_command(&store, &["verify"], name).exits_with(0)?;
        }
        ensure!(store.join("new").exists());
        Ok(if is_removed { TargetState::New } else { TargetState::Old })
    })
}
