//! Has the worker write snapshots, to files that the supervisor creates and publishes.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use calve_protocol::control::{Forked, SnapshotCost};
use calve_protocol::manifest::{Manifest, ROOT_DRIVE};
use calve_protocol::snapshot::{DiskFds, MemoryFds, SnapshotFds};
use calve_protocol::worker::{Event, SaveTask, Task};
use calve_protocol::{During, Error, Fd, Result, lock};
use calve_snapshot::chain::{Chain, MAX_DIFFS};
use calve_snapshot::memory::{Image, MAX_RUNS, PAGE_SIZE, Pages};
use calve_snapshot::{Destination, DiskBase, NewFile, SnapshotFiles, SnapshotWriter, directory};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::limits;
use crate::running::Running;

/// Publishes a snapshot directory, unless `client`, who asked for it, has gone by then.
pub(crate) fn snapshot(
    running: &Running<'_>,
    path: &Path,
    parent: Option<&Path>,
    barrier: Option<Fd>,
    client: &UnixStream,
) -> Result<SnapshotCost> {
    let tasks = lock(&running.tasks);
    let save = || publish(running, &tasks, path, parent, barrier, || !has_hung_up(client));
    running.directory.while_saving_to(path, save)
}

pub(crate) fn publish(
    running: &Running<'_>,
    tasks: &UnixStream,
    path: &Path,
    parent: Option<&Path>,
    barrier: Option<Fd>,
    is_still_wanted: impl FnOnce() -> bool,
) -> Result<SnapshotCost> {
    let parent = parent.map(Chain::open).transpose()?;
    let mut writer = create(running, Destination::Directory { path, parent })?;
    let policy = running.record().info.settings.policy.clone().narrowed();
    writer.add_manifest(&running.manifest.with_policy(policy).to_json()?)?;
    let (cost, pages) = save(running, tasks, writer.files(), barrier)?;
    writer.publish_if(pages, is_still_wanted)?;
    Ok(cost)
}

/// Takes a snapshot in files with no names, which last as long as its clones. That of a clone is a
/// diff, so the whole family shares the pages that none has written.
pub(crate) fn fork(running: &Running<'_>, barrier: Option<Fd>) -> Result<Forked> {
    let tasks = lock(&running.tasks);
    let parent = running.image.clone().filter(|image| image.files().len() <= MAX_DIFFS);
    let directory = running.directory.file(".");
    let writer =
        create(running, Destination::Unnamed { directory: &directory, is_diff: parent.is_some() })?;
    let files = writer.files();
    let (cost, pages) = save(running, &tasks, files, barrier)?;

    let memory = open_read_only(&files.memory)?;
    let image = match parent {
        Some(parent) => parent.with_diff(memory, &pages),
        None => Image::flat(memory),
    };
    let disk = match (&running.disk_base, files.layers.get(ROOT_DRIVE)) {
        (Some(base), Some(layer)) => Some(DiskFds {
            base: Fd::new(open_read_only(base)?),
            layer: Fd::new(open_read_only(&layer.file)?),
            increments: Vec::new(),
        }),
        _ => None,
    };
    let state = Fd::new(open_read_only(&files.state)?);
    let snapshot = SnapshotFds { disk, state, memory: MemoryFds::of(&image) };
    let manifest = running.manifest.with_policy(running.record().info.settings.policy.clone());
    Ok(Forked { cost, manifest, snapshot })
}

pub(crate) fn record_working_set(running: &Running<'_>, snapshot: &Path) -> Result<()> {
    let answer = running.ask(&lock(&running.tasks), &Task::WorkingSet)?;
    let Event::WorkingSet { snapshot: id, working_set } = answer else {
        return Err(Error::UnexpectedAnswer);
    };
    let state = NewFile::create(&snapshot.join(directory::STATE))?;
    working_set.store(id, state)?;
    if let Some(learner) = &running.learner {
        learner.record(&working_set);
    }
    Ok(())
}

fn create(running: &Running<'_>, destination: Destination<'_>) -> Result<SnapshotWriter> {
    let base = running.disk_base.as_ref().map(|file| DiskBase {
        id: ROOT_DRIVE.into(),
        file,
        path: directory::disk_base(ROOT_DRIVE).into(),
    });
    let pages = (running.manifest.memory_mib << 20) / PAGE_SIZE as u64;
    Ok(SnapshotWriter::create(destination, pages, base.as_slice())?)
}

/// Has the worker fill `files`. With a `barrier`, it keeps in step with the rest of a group.
pub(crate) fn save(
    running: &Running<'_>,
    tasks: &UnixStream,
    files: &SnapshotFiles,
    barrier: Option<Fd>,
) -> Result<(SnapshotCost, Vec<Pages>)> {
    let cgroups = running.record().cgroups.clone();
    let (place, base) = (proc_path(&files.memory), running.disk_base.as_ref());
    limits::allow_for_snapshot(&cgroups, &place, running.manifest.memory_mib, base)?;
    let task = match barrier {
        Some(barrier) => Task::SaveInGroup(SaveTask::of(files)?, barrier),
        None => Task::Save(SaveTask::of(files)?),
    };
    match running.ask(tasks, &task)? {
        Event::Saved { cost, pages } => Ok((cost, pages)),
        _ => Err(Error::UnexpectedAnswer),
    }
}

/// Checks the worker's list of the pages in a diff.
pub(crate) fn check_runs(runs: &[Pages], manifest: &Manifest) -> Result<()> {
    let end = (manifest.memory_mib << 20) / PAGE_SIZE as u64;
    let bounds = runs.iter().flat_map(|run| [run.start, run.end]).chain([end + 1]);
    let is_valid = runs.len() <= MAX_RUNS && bounds.is_sorted_by(|low, high| low < high);
    if is_valid { Ok(()) } else { Err(Error::UnexpectedAnswer) }
}

/// No clone may get an fd through which it could change what its siblings map.
pub(crate) fn open_read_only(file: &File) -> Result<File> {
    File::open(proc_path(file)).during(|| "open the snapshot's files")
}

fn has_hung_up(client: &UnixStream) -> bool {
    let mut polled = [PollFd::new(client, PollFlags::empty())];
    let _ = poll(&mut polled, Some(&Timespec::default()));
    polled[0].revents().contains(PollFlags::HUP)
}

fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
