//! Writes a snapshot directory beside its final name, and publishes it unless that would do harm.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use super::dependents::{self, MARK_PREFIX, relative};
use super::{
    CHECKSUMS, DIFF, DirectoryReader, MEMORY, MEMORY_DIFF, STATE, checksums, disk_base, disk_layer,
    seal,
};
use crate::chain::{Chain, Link, MAX_DIFFS};
use crate::error::{During, Error, Result};
use crate::info::{Diff, SnapshotId, SnapshotInfo};
use crate::memory::{PAGE_SIZE, Pages};
use crate::partial::{self, PARTIAL_PREFIX, Partial};
use crate::state::MAGIC;
use crate::{StateReader, StateWriter, sparse};

/// The start of a disk's file, which holds its random id.
const DISK_HEADER_LEN: usize = 4096;

/// A snapshot directory that is being written. Dropping it removes it.
#[derive(Debug)]
pub struct DirectoryWriter {
    // The files are closed first, because NFS cannot remove a directory that holds an open one.
    files: Vec<(String, File)>,
    /// The list of checksums, whose lock tells other hosts that the directory is being written.
    list: File,
    /// Each source with its empty copy. The copies are filled last, so that no guest waits.
    copies: Vec<(File, File)>,
    parent: Option<(SnapshotId, DirectoryReader)>,
    partial: Partial,
}

impl DirectoryWriter {
    /// Starts a snapshot that will be at `path`, where there is nothing yet, an empty directory or
    /// an older snapshot.
    pub fn create(path: &Path) -> Result<Self> {
        let partial = Partial::directory(path, check_replaceable)?;
        let list = create_in(&partial.handle, CHECKSUMS).during(|| format!("write {path:?}"))?;
        // A file system without locks on files still has the one on the directory.
        let _ = list.try_lock();
        Ok(Self { files: Vec::new(), list, copies: Vec::new(), parent: None, partial })
    }

    /// Adds an empty file.
    pub fn add(&mut self, name: &str) -> Result<File> {
        let file = create_in(&self.partial.handle, name).during(|| self.writing())?;
        self.files.push((name.into(), file.try_clone().during(|| self.writing())?));
        Ok(file)
    }

    /// Makes this a new snapshot with `pages` pages of RAM, and a diff if there is a `parent`.
    /// Returns its empty state file and memory file.
    pub(crate) fn add_state_and_memory(
        &mut self,
        parent: Option<&Chain>,
        pages: u64,
    ) -> Result<(File, File)> {
        if let Some(parent) = parent {
            self.check_parent(parent, pages)?;
            self.parent = Some((parent.info().id, parent.directory().clone()));
        }
        self.check_orphans_no_diff(None)?;
        Ok((self.add(STATE)?, self.add(if parent.is_some() { MEMORY_DIFF } else { MEMORY })?))
    }

    fn check_parent(&self, parent: &Chain, pages: u64) -> Result<()> {
        let path = parent.directory().path();
        let mib = |pages: u64| pages / ((1 << 20) / PAGE_SIZE as u64);
        let problem = if self.replaces_any(&parent.links) {
            format!("a diff cannot replace {:?}, which is one of its parents", self.target())
        } else if parent.links.len() > MAX_DIFFS {
            format!("{path:?} already ends a chain of {MAX_DIFFS} diffs; flatten it first")
        } else if parent.info().pages != pages {
            let (parent_mib, own_mib) = (mib(parent.info().pages), mib(pages));
            format!(
                "the parent {path:?} has {parent_mib} MiB of RAM, and this machine has {own_mib}"
            )
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }

    /// Whether publishing it would replace one of `links`.
    pub(super) fn replaces_any(&self, links: &[Link]) -> bool {
        links.iter().any(|link| link.directory.is_at(self.target()))
    }

    /// If this is a diff, records its parent and the `runs` of pages that its memory file holds.
    pub(crate) fn add_page_list(&mut self, runs: Vec<Pages>) -> Result<()> {
        let Some((id, parent)) = &self.parent else { return Ok(()) };
        let path =
            parent.path().canonicalize().during(|| format!("resolve {:?}", parent.path()))?;
        let parent_path = relative(self.target(), &path).into_os_string().into_vec();
        let mut sections = StateWriter::default();
        sections.add(&Diff { parent: *id, parent_path, runs });
        sections.write_to(&self.add(DIFF)?)
    }

    /// Adds a copy-on-write drive's base, unless this is a diff whose parent has the same one, and
    /// returns the empty file for its layer.
    pub(crate) fn add_disk(&mut self, id: &str, base: &File) -> Result<File> {
        let parent = self.parent.as_ref().filter(|(_, parent)| parent.has(&disk_layer(id)));
        let parents_base = parent.and_then(|(_, parent)| parent.file(&disk_base(id)).ok());
        if !parents_base.is_some_and(|other| is_same_disk(base, &other).unwrap_or(false)) {
            self.add_copy(&disk_base(id), base)?;
        }
        self.add(&disk_layer(id))
    }

    /// Adds a copy of a file that will not change. A hard link would let a write to this snapshot's
    /// file change every other that has it.
    pub(crate) fn add_copy(&mut self, name: &str, file: &File) -> Result<()> {
        let copy = self.add(name)?;
        self.copies.push((file.try_clone().during(|| self.writing())?, copy));
        Ok(())
    }

    /// Takes over a file whose only other name the caller is about to remove.
    pub fn add_existing(&mut self, name: &str, file: &File) -> Result<()> {
        let source = format!("/proc/self/fd/{}", file.as_raw_fd());
        let directory = &self.partial.handle;
        if rustix::fs::linkat(CWD, source, directory, name, AtFlags::SYMLINK_FOLLOW).is_err() {
            return self.add_copy(name, file);
        }
        self.files.push((name.into(), file.try_clone().during(|| self.writing())?));
        Ok(())
    }

    /// Makes the directory durable and gives it its name. If that fails, an older one stays.
    pub fn publish(self) -> Result<()> {
        self.publish_if(|| true)
    }

    /// Like [`Self::publish`], but fails if `is_still_wanted` returns false at the last moment.
    pub(crate) fn publish_if(self, is_still_wanted: impl FnOnce() -> bool) -> Result<()> {
        let id = self.complete()?;
        check_replaceable(self.target()).during(|| self.writing())?;
        if id.is_some() && dependents::id_at(self.target())? == id {
            dependents::keep_marks(self.target(), &self.partial.handle)?;
        }
        self.partial.sync()?;
        self.check_orphans_no_diff(id)?;
        self.mark_parents()?;
        if !is_still_wanted() {
            return Err(io::Error::other("the request was cancelled")).during(|| self.writing());
        }
        self.partial.publish_synced()
    }

    /// Fills the copies, ties the files together and syncs them. It returns the snapshot's id.
    fn complete(&self) -> Result<Option<SnapshotId>> {
        for (source, copy) in &self.copies {
            sparse::reflink_or_copy(source, copy).during(|| self.writing())?;
        }
        let info = self.info()?;
        let complete = || {
            if let Some(info) = info.filter(|info| info.id.is_sealed())
                && let Some(memory) = self.file(MEMORY).or(self.file(MEMORY_DIFF))
            {
                seal::write_trailer(memory, &info)?;
            }
            let seal = info.map(|info| seal::text(&info, self.file(DIFF))).transpose()?;
            let list = checksums::list(&self.files, seal)?;
            self.list.write_all_at(list.as_bytes(), 0)?;
            self.files.iter().try_for_each(|(_, file)| file.sync_all())?;
            self.list.sync_all()
        };
        complete().during(|| self.writing())?;
        Ok(info.map(|info| info.id))
    }

    /// The state file's info, if this calve can read it. One from a store may be too new.
    fn info(&self) -> Result<Option<SnapshotInfo>> {
        let Some(state) = self.file(STATE) else { return Ok(None) };
        match StateReader::read_from(state).and_then(|mut state| state.take()) {
            Err(Error::Invalid(_)) => Ok(None),
            info => info.map(Some),
        }
    }

    fn file(&self, name: &str) -> Option<&File> {
        self.files.iter().find(|(other, _)| other == name).map(|(_, file)| file)
    }

    /// Refuses to replace the parent of a diff, except by the same snapshot.
    pub(crate) fn check_orphans_no_diff(&self, new: Option<SnapshotId>) -> Result<()> {
        match dependents::id_at(self.target())? {
            Some(old) if Some(old) != new => dependents::check_has_none(self.target(), old),
            _ => Ok(()),
        }
    }

    /// Marks every parent of this diff, and then checks that none was replaced before that.
    fn mark_parents(&self) -> Result<()> {
        let Some((id, parent)) = &self.parent else { return Ok(()) };
        let mut child = self.target();
        for directory in [parent].into_iter().chain(&parent.parents) {
            dependents::mark(directory, child)?;
            child = directory.path();
        }
        let path = parent.path();
        let is_being_replaced =
            partial::resolve(path).is_ok_and(|path| partial::is_being_written(&path));
        if is_being_replaced || dependents::id_at(path)? != Some(*id) {
            let cause = format!("its parent {path:?} was replaced or moved meanwhile");
            return Err(io::Error::other(cause)).during(|| self.writing());
        }
        Ok(())
    }

    /// Where it will be, with no links in the path.
    pub fn target(&self) -> &Path {
        &self.partial.target
    }

    fn writing(&self) -> String {
        format!("write {:?}", self.partial.target)
    }
}

fn create_in(directory: &File, name: &str) -> io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(directory, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

fn is_same_disk(one: &File, other: &File) -> io::Result<bool> {
    let identity = |file: &File| {
        let mut header = [0; DISK_HEADER_LEN];
        file.read_exact_at(&mut header, 0)?;
        io::Result::Ok((header, file.metadata()?.len()))
    };
    Ok(identity(one)? == identity(other)?)
}

/// Replacing a directory deletes what it held, so it must hold a snapshot and nothing else.
pub(super) fn check_replaceable(path: &Path) -> io::Result<()> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    let listed = DirectoryReader::open(path).and_then(|directory| checksums::read(&directory));
    let (listed, has_state) = (listed.unwrap_or_default(), is_state_file(&path.join(STATE)));
    let is_its_own = |name: &str| {
        [STATE, CHECKSUMS].contains(&name)
            || name.starts_with(PARTIAL_PREFIX)
            || name.starts_with(MARK_PREFIX)
            || listed.files.contains_key(name)
    };
    for entry in entries {
        let (name, kind) = entry.and_then(|entry| Ok((entry.file_name(), entry.file_type()?)))?;
        if !(has_state && kind.is_file() && name.to_str().is_some_and(is_its_own)) {
            let cause = format!("it holds {name:?}, which is no part of a calve snapshot");
            return Err(io::Error::new(ErrorKind::DirectoryNotEmpty, cause));
        }
    }
    Ok(())
}

fn is_state_file(path: &Path) -> bool {
    let mut magic = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == MAGIC
}
