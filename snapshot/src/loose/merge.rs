//! Merges a diff into its memory file in place, so that the time follows the size of the diff.
//!
//! That is done only to a file that no process has open, and so none maps. The pages that the diff
//! will overwrite go to an undo file first. While they are overwritten the memory file has another
//! name, and a reader that finds an unfinished merge lays the undo file over it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::hidden_path;
use crate::error::{During, Result};
use crate::memory::{Pages, chunk_buffer, chunks, len_of, offset_of};
use crate::partial::Partial;
use crate::{keep_access, sparse};

const UNDO_PREFIX: &str = ".calve-undo-";
const MERGING_PREFIX: &str = ".calve-merging-";
/// An undo file ends with the first and the last page of each run, and then the number of runs.
const NUMBER_LEN: u64 = 8;

pub(super) fn undo_path(memory: &Path) -> PathBuf {
    hidden_path(UNDO_PREFIX, memory)
}

pub(super) fn merging_path(memory: &Path) -> PathBuf {
    hidden_path(MERGING_PREFIX, memory)
}

/// Removes what a merge leaves, once no reader needs it.
pub(super) fn remove_files(memory: &Path) -> io::Result<bool> {
    let mut has_removed = false;
    for path in [undo_path(memory), merging_path(memory)] {
        if path.symlink_metadata().is_ok() {
            match fs::remove_file(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed?,
            }
            has_removed = true;
        }
    }
    Ok(has_removed)
}

/// The pages that an undo file holds.
pub(super) fn undone_runs(undo: &File) -> io::Result<Vec<Pages>> {
    let malformed = || io::Error::new(ErrorKind::InvalidData, "it is malformed");
    let number_at = |offset| {
        let mut bytes = [0; NUMBER_LEN as usize];
        undo.read_exact_at(&mut bytes, offset).map(|()| u64::from_le_bytes(bytes))
    };
    let end = undo.metadata()?.len().checked_sub(NUMBER_LEN).ok_or_else(malformed)?;
    let list_len = number_at(end)?.checked_mul(2 * NUMBER_LEN);
    let start = list_len.and_then(|len| end.checked_sub(len)).ok_or_else(malformed)?;
    let mut runs: Vec<Pages> = Vec::new();
    for offset in (start..end).step_by(2 * NUMBER_LEN as usize) {
        let run = number_at(offset)?..number_at(offset + NUMBER_LEN)?;
        let is_within = run.end <= start / offset_of(1);
        if run.is_empty() || !is_within || runs.last().is_some_and(|last| last.end > run.start) {
            return Err(malformed());
        }
        runs.push(run);
    }
    Ok(runs)
}

/// Gives `to` these pages of `from`. It writes only what differs, so undoing needs no disk space.
pub(super) fn overwrite(from: &File, to: &File, runs: &[Pages]) -> io::Result<()> {
    let (mut wanted, mut present) = (chunk_buffer(), chunk_buffer());
    for chunk in runs.iter().cloned().flat_map(chunks) {
        let (len, offset) = (len_of(&chunk), offset_of(chunk.start));
        from.read_exact_at(&mut wanted[..len], offset)?;
        to.read_exact_at(&mut present[..len], offset)?;
        let differs = |index: &usize| wanted[*index] != present[*index];
        if wanted[..len] != present[..len]
            && let (Some(first), Some(last)) = ((0..len).find(differs), (0..len).rfind(differs))
        {
            to.write_all_at(&wanted[first..=last], offset + first as u64)?;
        }
    }
    Ok(())
}

/// A memory file that a diff will be merged into.
#[derive(Debug)]
pub(super) struct Merge {
    memory: File,
    path: PathBuf,
    /// The pages of the diff, and their older content.
    undo: Option<(File, Vec<Pages>)>,
}

impl Merge {
    /// `None` unless the file at `path` has `pages` pages, and nobody would see it change.
    pub(super) fn of(path: &Path, pages: u64) -> Option<Self> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let memory = File::options().read(true).write(true).custom_flags(flags).open(path).ok()?;
        let fits = memory.metadata().is_ok_and(|it| it.is_file() && it.len() == offset_of(pages));
        (fits && is_unshared(&memory)).then(|| Self { memory, path: path.into(), undo: None })
    }

    /// Publishes the undo file for a diff with these pages.
    pub(super) fn prepare(&mut self, runs: Vec<Pages>) -> Result<()> {
        let new = Partial::file(&undo_path(&self.path))?;
        let write = || {
            keep_access(&new.handle, &self.path)?;
            let numbers = runs.iter().flat_map(|run| [run.start, run.end]);
            let list = numbers.chain([runs.len() as u64]).flat_map(u64::to_le_bytes);
            new.handle.write_all_at(&Vec::from_iter(list), self.memory.metadata()?.len())?;
            overwrite(&self.memory, &new.handle, &runs)?;
            new.handle.try_clone()
        };
        self.undo = Some((write().during(|| format!("write {:?}", new.target))?, runs));
        new.publish()
    }

    /// Merges `diff` into the memory file, and returns whether it could. If somebody has opened that
    /// meanwhile, it is left alone, and `diff` is made a whole memory file instead.
    pub(super) fn apply(&self, diff: &Partial) -> Result<bool> {
        let Some((_, runs)) = &self.undo else { return Ok(false) };
        let merging = || format!("merge the diff into {:?}", self.path);
        fs::rename(&self.path, merging_path(&self.path)).during(merging)?;
        diff.sync_parent()?;
        let is_in_place = is_unshared(&self.memory);
        if is_in_place {
            overwrite(&diff.handle, &self.memory, runs).during(merging)?;
            self.memory.sync_all().during(merging)?;
        } else {
            self.fill_gaps(&diff.handle, runs).during(merging)?;
            diff.sync()?;
        }
        fs::rename(merging_path(&self.path), &self.path).during(merging)?;
        diff.sync_parent().map(|()| is_in_place)
    }

    /// Gives the memory file its older pages and its name again.
    pub(super) fn undo(&self) -> io::Result<()> {
        if let Some((undo, runs)) = &self.undo {
            overwrite(undo, &self.memory, runs)?;
            self.memory.sync_all()?;
        }
        match fs::rename(merging_path(&self.path), &self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => renamed,
        }
    }

    fn fill_gaps(&self, diff: &File, runs: &[Pages]) -> io::Result<()> {
        let (mut start, len) = (0, self.memory.metadata()?.len());
        for run in runs {
            sparse::copy_range(&self.memory, diff, start..offset_of(run.start))?;
            start = offset_of(run.end);
        }
        sparse::copy_range(&self.memory, diff, start..len)
    }
}

/// Whether this is the file's only name and its only open fd or mapping. Linux grants a write lease
/// only then, but on overlayfs or a network's file system it does not know of every use.
#[allow(unsafe_code)]
fn is_unshared(file: &File) -> bool {
    const F_SETSIG: libc::c_int = 10;
    const LOCAL: [libc::c_long; 4] =
        [libc::EXT4_SUPER_MAGIC, libc::TMPFS_MAGIC, libc::XFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC];
    // SAFETY: These commands take a number, and no pointer.
    let control =
        |command, value: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, value) } == 0;
    rustix::fs::fstatfs(file).is_ok_and(|stat| LOCAL.contains(&stat.f_type))
        && file.metadata().is_ok_and(|stat| stat.nlink() == 1)
        // An open during the lease raises a signal, and this one is ignored.
        && control(F_SETSIG, libc::SIGURG)
        && control(libc::F_SETLEASE, libc::F_WRLCK)
        && control(libc::F_SETLEASE, libc::F_UNLCK)
}
