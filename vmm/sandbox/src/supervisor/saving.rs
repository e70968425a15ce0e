//! Has the monitor write snapshots, to files that the supervisor makes and publishes.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use calve_snapshot::NewFile;
use calve_snapshot::chain::{Chain, MAX_DIFFS, SnapshotId};
use calve_snapshot::folder::{self, FolderWriter};
use calve_snapshot::memory::{Extent, Image, Pages, WorkingSet};
use serde::{Deserialize, Serialize};

use super::cgroups;
use super::watch::{Running, lock};
use crate::control::Cost;
use crate::error::{During, failed, from_agent, from_snapshot, printable};
use crate::manifest::ROOT;
use crate::start::Origin;
use crate::{Result, channel};

/// How long a guest may take to freeze or thaw its processes.
const GUEST_PATIENCE: Duration = Duration::from_secs(120);

/// To the monitor.
#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    /// With the state file, the memory file, any layer, and then another parent's files.
    Save {
        parent: Parent,
        will_be_synced: bool,
    },
    /// The answer to [`News::AboutToPause`]: whether the guest's processes are frozen.
    GoOn(bool),
    WorkingSet,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Parent {
    None,
    /// The snapshot that the monitor was restored from.
    Own,
    Other(SnapshotId, Vec<Extent>),
}

/// From the monitor, which may have been taken over.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    AboutToPause,
    Resumed,
    Saved { pause: Duration, bytes_copied_in_pause: u64, runs: Vec<Pages> },
    WorkingSet(SnapshotId, WorkingSet),
    Failed(String),
}

impl Running<'_> {
    pub(super) fn snapshot(&self, path: &Path, parent: Option<&Path>) -> Result<Cost> {
        let channel = lock(&self.channel);
        self.folder.while_saving_to(path, || self.publish(&channel, path, parent))
    }

    fn publish(&self, channel: &UnixStream, path: &Path, parent: Option<&Path>) -> Result<Cost> {
        let manifest = self.manifest;
        let prepare = || {
            let (chain, mut snapshot) =
                (parent.map(Chain::open).transpose()?, FolderWriter::create(path)?);
            let (state, memory) =
                snapshot.add_state_and_memory(chain.as_ref(), manifest.memory_mib << 8)?;
            let layer = self.base.as_ref().map(|base| snapshot.add_disk(ROOT, base)).transpose()?;
            let files: Vec<_> = [state, memory].into_iter().chain(layer).collect();
            Ok((files, snapshot.add(folder::MANIFEST)?, snapshot, chain))
        };
        let (files, mut manifest_file, mut snapshot, chain) = prepare().map_err(from_snapshot)?;
        manifest_file.write_all(&manifest.to_json()?).during(|| format!("write {path:?}"))?;

        let parent = chain.as_ref().map_or(Parent::None, |chain| {
            Parent::Other(chain.about().id, chain.image.extents().into())
        });
        let parent_files =
            chain.iter().flat_map(|chain| chain.image.files()).map(|file| file.as_fd());
        let fds: Vec<_> = files.iter().map(File::as_fd).chain(parent_files).collect();
        let (cost, runs) =
            self.save(channel, &Task::Save { parent, will_be_synced: true }, &fds)?;
        chain
            .map(|chain| chain.adopt(&mut snapshot, runs))
            .transpose()
            .and_then(|_| snapshot.publish())
            .map_err(from_snapshot)?;
        Ok(cost)
    }

    /// A snapshot in files with no name, which last as long as its clones. That of a clone is a
    /// diff, so the whole family shares the pages that none has written.
    pub(super) fn fork(&self) -> Result<(Cost, Origin)> {
        let channel = lock(&self.channel);
        let parent = self.image.clone().filter(|image| image.files().len() <= MAX_DIFFS);
        let create = |_| tempfile::tempfile_in(self.folder.file("."));
        let count = 2 + usize::from(self.base.is_some());
        let files = (0..count)
            .map(create)
            .collect::<std::io::Result<Vec<_>>>()
            .during(|| "create the fork's files")?;
        let task = Task::Save {
            parent: if parent.is_some() { Parent::Own } else { Parent::None },
            will_be_synced: false,
        };
        let (cost, runs) =
            self.save(&channel, &task, &files.iter().map(File::as_fd).collect::<Vec<_>>())?;

        // No clone may get a descriptor that could change what its siblings map.
        let reopen = |file: &File| {
            File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
                .during(|| "open the fork's files")
        };
        let (state, memory) = (reopen(&files[0])?, reopen(&files[1])?);
        let image = match parent {
            Some(parent) => parent.with_diff(memory, &runs),
            None => Image::flat(memory),
        };
        let disk = self.base.iter().chain(files.get(2)).map(reopen).collect::<Result<_>>()?;
        Ok((cost, Origin::new(self.manifest.clone(), disk, state, &image)))
    }

    /// The guest's processes are frozen across the snapshot's instant, so that in a clone none runs
    /// before the clone has its own identity.
    fn save(
        &self,
        channel: &UnixStream,
        task: &Task,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Cost, Vec<Pages>)> {
        cgroups::make_room(&self.record(), fds[1]);
        let (agent, patience) = (self.agent(), || Some(Instant::now() + GUEST_PATIENCE));
        let News::AboutToPause = ask(channel, Some((task, fds)))? else {
            return Err(out_of_turn());
        };
        let froze = Instant::now();
        let frozen = agent.freeze(patience()).map_err(from_agent);
        let resumed = ask(channel, Some((&Task::GoOn(frozen.is_ok()), &[])));
        let thawed = agent.thaw(patience()).or_else(|_| agent.thaw(patience()));
        let frozen = frozen.map(|()| froze.elapsed())?;
        let (News::Resumed, News::Saved { pause, bytes_copied_in_pause, runs }) =
            (resumed?, ask(channel, None)?)
        else {
            return Err(out_of_turn());
        };
        // A sandbox may end the moment that it is thawed, and its snapshot is good all the same.
        if let Err(error) = thawed
            && !self.process.has_ended()
        {
            return Err(failed(format_args!("the guest's processes are still frozen: {error}")));
        }
        Ok((Cost { pause, frozen, bytes_copied_in_pause }, runs))
    }

    pub(super) fn record_working_set(&self, snapshot: &Path) -> Result<()> {
        let News::WorkingSet(id, working_set) =
            ask(&lock(&self.channel), Some((&Task::WorkingSet, &[])))?
        else {
            return Err(out_of_turn());
        };
        let state = NewFile::create(&snapshot.join(folder::STATE));
        state
            .and_then(|state| working_set.store(id, &state).and_then(|()| state.publish_in_place()))
            .map_err(from_snapshot)
    }
}

/// Sends a task, if there is one, and waits for the next news.
fn ask(channel: &UnixStream, task: Option<(&Task, &[BorrowedFd<'_>])>) -> Result<News> {
    let sent = task.map_or(Ok(()), |(task, fds)| channel::send(channel, task, fds));
    match sent
        .and_then(|()| channel::receive(channel))
        .map_err(|_| failed("the sandbox stopped meanwhile"))?
        .0
    {
        News::Failed(reason) => Err(failed(printable(reason.as_bytes()))),
        news => Ok(news),
    }
}

fn out_of_turn() -> crate::Error {
    failed("the monitor answered out of turn")
}
