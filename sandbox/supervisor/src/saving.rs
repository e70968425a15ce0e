//! Has the worker write snapshots, to files that the supervisor creates and publishes.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use calve_protocol::control::{Forked, SnapshotCost};
use calve_protocol::manifest::ROOT_DRIVE;
use calve_protocol::snapshot::{DiskFds, MemoryFds, SnapshotFds};
use calve_protocol::worker::{Event, SaveTask, Task};
use calve_protocol::{During, Error, Fd, Result, lock};
use calve_snapshot::chain::{Chain, MAX_DIFFS};
use calve_snapshot::memory::{Image, PAGE_SIZE, Pages};
use calve_snapshot::{Destination, DiskBase, NewFile, SnapshotFiles, SnapshotWriter, directory};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::limits;
use crate::running::Running;

/// Publishes a snapshot directory, unless `client`, who asked for it, has gone by then.
pub(crate) fn snapshot(
    running: &Running<'_>,
    path: &Path,
    parent: Option<&Path>,
    client: &UnixStream,
) -> Result<SnapshotCost> {
    let tasks = lock(&running.tasks);
    running.directory.while_saving_to(path, || {
        let parent = parent.map(Chain::open).transpose()?;
        let mut writer = create(running, Destination::Directory { path, parent })?;
        writer.add_manifest(&running.manifest.to_json()?)?;
        let (cost, pages) = save(running, &tasks, writer.files())?;
        writer.publish_if(pages, || !has_hung_up(client))?;
        Ok(cost)
    })
}

/// Takes a snapshot in files with no names, which last as long as its clones. That of a clone is a
/// diff, so the whole family shares the pages that none has written.
pub(crate) fn fork(running: &Running<'_>) -> Result<Forked> {
    let tasks = lock(&running.tasks);
    let parent = running.image.clone().filter(|image| image.files().len() <= MAX_DIFFS);
    let directory = running.directory.file(".");
    let writer =
        create(running, Destination::Unnamed { directory: &directory, is_diff: parent.is_some() })?;
    let files = writer.files();
    let (cost, pages) = save(running, &tasks, files)?;

    let memory = open_read_only(&files.memory)?;
    let image = match parent {
        Some(parent) => parent.with_diff(memory, &pages),
        None => Image::flat(memory),
    };
    let disk = match (&running.disk_base, files.layers.get(ROOT_DRIVE)) {
        (Some(base), Some(layer)) => Some(DiskFds {
            base: Fd::new(open_read_only(base)?),
            layer: Fd::new(open_read_only(&layer.file)?),
        }),
        _ => None,
    };
    let state = Fd::new(open_read_only(&files.state)?);
    let snapshot = SnapshotFds { disk, state, memory: MemoryFds::of(&image) };
    Ok(Forked { cost, manifest: running.manifest.clone(), snapshot })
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

/// Has the worker fill `files`.
fn save(
    running: &Running<'_>,
    tasks: &UnixStream,
    files: &SnapshotFiles,
) -> Result<(SnapshotCost, Vec<Pages>)> {
    let cgroups = running.record().cgroups.clone();
    let (place, base) = (proc_path(&files.memory), running.disk_base.as_ref());
    limits::allow_for_snapshot(&cgroups, &place, running.manifest.memory_mib, base)?;
    match running.ask(tasks, &Task::Save(SaveTask::of(files)?))? {
        Event::Saved { cost, pages } => Ok((cost, pages)),
        _ => Err(Error::UnexpectedAnswer),
    }
}

/// No clone may get an fd through which it could change what its siblings map.
fn open_read_only(file: &File) -> Result<File> {
    File::open(proc_path(file)).during(|| "open the fork's files")
}

fn has_hung_up(client: &UnixStream) -> bool {
    let mut polled = [PollFd::new(client, PollFlags::empty())];
    let _ = poll(&mut polled, Some(&Timespec::default()));
    polled[0].revents().contains(PollFlags::HUP)
}

fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
