//! A snapshot whose files each have a path of their own, as in Firecracker's API.
//!
//! Several renames are not atomic, and a memory file may be copied or edited afterwards, so nothing
//! in it can tie it to its state. Instead the state file's name decides. A writer first sets the
//! old state file aside, then sets each other file aside and puts the new one in its place, and
//! renames the new state file last. While the name is missing, readers take the files that were set
//! aside.

mod merge;

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use self::merge::{Merge, merging_path, undo_path};
use crate::directory::seal::TRAILER_LEN;
use crate::error::{During, Error, Result};
use crate::memory::{Image, Pages, offset_of};
use crate::partial::{self, Partial, is_at, leads_to};
use crate::{StateReader, Unfinished, sparse};

const PREVIOUS_PREFIX: &str = ".calve-previous-";
const MAX_NAME_LEN: usize = 255;
/// The kernel's limit.
const MAX_SYMLINKS: usize = 40;
/// A reader starts again if a writer overtakes it, which takes that writer several syncs.
const OPEN_ATTEMPTS: usize = 8;

/// Where loose files have the layer of the copy-on-write drive `id`: at `<state>.<id>.qcow2`.
pub fn layer_path(state: impl AsRef<Path>, id: &str) -> PathBuf {
    let mut path = state.as_ref().as_os_str().to_owned();
    path.push(format!(".{id}.qcow2"));
    path.into()
}

/// The path by which a qcow2 file at `from` names its backing file `to`. In one directory that is
/// the bare name, so that the two can be moved together.
pub fn backing_name(from: &Path, to: &Path) -> PathBuf {
    match to.file_name() {
        Some(name) if from.parent() == to.parent() => name.into(),
        _ => std::path::absolute(to).unwrap_or_else(|_| to.into()),
    }
}

/// Finds the files of a loose snapshot, which may have been set aside.
#[derive(Clone, Copy, Debug)]
pub struct LoosePaths {
    is_set_aside: bool,
}

impl LoosePaths {
    /// Checks whether the snapshot is being replaced, or was when its writer was killed.
    pub fn of(state: &Path) -> Self {
        Self { is_set_aside: !state.exists() && previous_path(&resolve(state)).exists() }
    }

    /// Whether some of its files are not at their own paths.
    pub fn is_set_aside(self) -> bool {
        self.is_set_aside
    }

    /// Where the file is that was written to `path`.
    pub fn find(self, path: &Path) -> PathBuf {
        let previous = self.is_set_aside.then(|| previous_path(&resolve(path)));
        previous.filter(|previous| previous.exists()).unwrap_or_else(|| path.into())
    }

    /// Whether a diff is being merged into the memory file, or was when its writer was killed.
    fn is_merging(self, memory: &Path) -> bool {
        (self.is_set_aside || !memory.exists()) && undo_path(&resolve(memory)).exists()
    }

    fn find_memory(self, memory: &Path) -> PathBuf {
        let merging = self.is_merging(memory).then(|| merging_path(&resolve(memory)));
        merging.filter(|merging| merging.exists()).unwrap_or_else(|| self.find(memory))
    }

    /// The memory file as it was before any merge that has not ended.
    fn open_memory(self, memory: &Path) -> Result<Image> {
        let is_merging = self.is_merging(memory);
        let image = Image::flat(open("memory file", &self.find_memory(memory))?);
        if !is_merging {
            return Ok(image);
        }
        let path = undo_path(&resolve(memory));
        let undo = open("undo file", &path)?;
        let runs = merge::undone_runs(&undo).during(|| format!("read {path:?}"))?;
        Ok(image.with_diff(undo, &runs))
    }

    /// Opens a state file and its memory file. Both belong to one snapshot, even while that is
    /// being replaced.
    pub fn open(state: &Path, memory: &Path) -> Result<(Self, File, Image)> {
        let mut absences = 0;
        for _ in 0..OPEN_ATTEMPTS {
            let paths = Self::of(state);
            // Were the state looked for in both places, a new one could meet the old memory file.
            let state_path =
                if paths.is_set_aside { previous_path(&resolve(state)) } else { state.into() };
            let state_file = open("state file", &state_path);
            let image = paths.open_memory(memory);
            if let (Ok(state_file), Ok(image)) = (&state_file, &image) {
                // The state goes last: while it stays in its place, so do the others.
                if !(leads_to(&paths.find_memory(memory), &image.files()[0])
                    && paths.is_merging(memory) == (image.files().len() > 1)
                    && leads_to(&state_path, state_file))
                {
                    continue;
                }
            } else if state_file.as_ref().is_err_and(is_missing)
                || image.as_ref().is_err_and(is_missing)
            {
                // A name is also missing while a writer moves it, so only a lasting absence counts.
                absences += 1;
                if absences < OPEN_ATTEMPTS {
                    continue;
                }
            }
            let state_file = state_file.map_err(|error| explain_absence(state, error))?;
            if image.is_err() {
                // A damaged state file is the more useful error.
                StateReader::read_from(&state_file)?;
            }
            return Ok((paths, state_file, image?));
        }
        Err(Error::Invalid(format!("{state:?} is replaced faster than it can be opened")))
    }
}

fn open(what: &str, path: &Path) -> Result<File> {
    partial::open_without_blocking(path).during(|| format!("open the {what} {path:?}"))
}

/// A file also cannot be opened for the moment in which a merge has its lease.
fn is_missing(error: &Error) -> bool {
    let kinds = [ErrorKind::NotFound, ErrorKind::WouldBlock];
    matches!(error, Error::Io { cause, .. } if kinds.contains(&cause.kind()))
}

fn explain_absence(state: &Path, error: Error) -> Error {
    if !is_missing(&error) || !partial::path_for(state).exists() {
        return error;
    }
    Error::Invalid(format!("the first snapshot at {state:?} was interrupted, or is being written"))
}

/// A state file and the files that belong to it, written beside their final names.
#[derive(Debug)]
pub(crate) struct LooseFiles {
    state: Part,
    /// The memory file comes first.
    others: Vec<Part>,
    merge: Option<Merge>,
}

#[derive(Debug)]
struct Part {
    new: Partial,
    /// Where the older file waits.
    previous: PathBuf,
    /// The older file, once it is there.
    set_aside: Option<Metadata>,
}

impl LooseFiles {
    /// Starts a snapshot, and returns it with its empty state file.
    pub(crate) fn create(state: &Path) -> Result<(Self, File)> {
        let (state, file) = Part::create(state)?;
        Ok((Self { state, others: Vec::new(), merge: None }, file))
    }

    /// Adds an empty file that will be published at `path`.
    pub(crate) fn add(&mut self, path: &Path) -> Result<File> {
        let target = resolve(path);
        if self.all().any(|other| other.new.target == target) {
            let cause = io::Error::other("it is also another file of this snapshot");
            return Err(cause).during(|| format!("write {path:?}"));
        }
        let (part, file) = Part::create(path)?;
        self.others.push(part);
        Ok(file)
    }

    /// Has the memory file keep the older one's pages wherever none is written, if that one has the
    /// size of this RAM.
    pub(crate) fn keep_older_pages(&mut self, pages: u64) -> Result<()> {
        let (paths, new) = (LoosePaths::of(&self.state.new.target), &self.others[0].new);
        if !paths.is_set_aside {
            self.merge = Merge::of(&new.target, pages);
        }
        if self.merge.is_some() {
            return Ok(());
        }
        let old = match paths.open_memory(&new.target) {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            old => old?,
        };
        copy_memory(&old, &new.handle, pages).during(|| format!("copy {:?}", new.target))
    }

    /// Makes the files durable and gives them their names. If that fails or the process is killed,
    /// [`LoosePaths`] finds the older snapshot. `runs` are the pages of a diff.
    pub(crate) fn publish(mut self, runs: Vec<Pages>) -> Result<()> {
        self.all().try_for_each(|part| part.new.sync())?;
        self.all().try_for_each(Part::check)?;
        // After a kill the older snapshot is set aside already, and stays so until this one is
        // complete.
        let paths = LoosePaths::of(&self.state.new.target);
        let (was_set_aside, memory) = (paths.is_set_aside, &self.others[0].new);
        if !was_set_aside {
            self.all().try_for_each(Part::remove_stale)?;
        }
        let removing = || format!("remove the undo file of {:?}", memory.target);
        if !paths.is_merging(&memory.target)
            && merge::remove_files(&memory.target).during(removing)?
        {
            memory.sync_parent()?;
        }
        if let Some(merge) = &mut self.merge {
            merge.prepare(runs)?;
        }
        self.replace().inspect_err(|_| _ = self.undo(was_set_aside))?;
        // The state goes first, and never outlasts its files. The next writer removes the rest.
        if self.all().try_for_each(Part::remove_set_aside).is_ok() {
            let _ = merge::remove_files(&self.others[0].new.target);
        }
        Ok(())
    }

    fn all(&self) -> impl Iterator<Item = &Part> {
        [&self.state].into_iter().chain(&self.others)
    }

    fn replace(&mut self) -> Result<()> {
        Unfinished::commit().during(|| self.state.replacing())?;
        self.state.set_aside()?;
        let merged = self.merge.as_ref().map(|merge| merge.apply(&self.others[0].new));
        let is_merged = merged.transpose()?.unwrap_or(false);
        for part in &mut self.others[usize::from(is_merged)..] {
            part.set_aside()?;
            part.take_name()?;
        }
        self.state.take_name()
    }

    /// The older state comes back last, and only if all of its files did.
    fn undo(&self, was_set_aside: bool) -> io::Result<()> {
        self.state.give_up_name()?;
        if was_set_aside {
            return Ok(());
        }
        self.merge.iter().try_for_each(Merge::undo)?;
        for part in self.others.iter().chain([&self.state]) {
            part.give_up_name()?;
            if part.set_aside.is_some() {
                fs::rename(&part.previous, &part.new.target)?;
                // The caller is reporting a failure already.
                let _ = part.new.sync_parent();
            }
        }
        match self.merge {
            Some(_) => merge::remove_files(&self.others[0].new.target).map(drop),
            None => Ok(()),
        }
    }
}

/// Copies `old` to the empty file `new`, if it has the size of this RAM.
fn copy_memory(old: &Image, new: &File, pages: u64) -> io::Result<()> {
    let (flat, len) = (&old.files()[0], offset_of(pages));
    // It may have been copied out of a snapshot directory, with its trailer.
    if ![len, len + TRAILER_LEN as u64].contains(&flat.metadata()?.len()) {
        return Ok(());
    }
    new.set_len(len)?;
    sparse::copy_range(flat, new, 0..len)?;
    let undone = Vec::from_iter(old.extents().iter().map(|extent| extent.pages.clone()));
    old.files().get(1).map_or(Ok(()), |undo| merge::overwrite(undo, new, &undone))
}

impl Part {
    fn create(path: &Path) -> Result<(Self, File)> {
        let target = resolve(path);
        let (new, previous) = (Partial::file(&target)?, previous_path(&target));
        let open = || {
            if !target.exists() {
                crate::keep_access(&new.handle, &previous)?;
            }
            new.handle.try_clone()
        };
        let file = open().during(|| format!("write {path:?}"))?;
        Ok((Self { new, previous, set_aside: None }, file))
    }

    fn check(&self) -> Result<()> {
        if self.new.target.is_dir() {
            return Err(ErrorKind::IsADirectory).during(|| self.replacing());
        }
        self.new.check_is_there().during(|| self.replacing())
    }

    /// Removes the file that an earlier writer set aside, if it was killed after it had published.
    fn remove_stale(&self) -> Result<()> {
        if self.previous.symlink_metadata().is_err() {
            return Ok(());
        }
        match fs::remove_file(&self.previous) {
            // The last writer is still alive, and was quicker.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.during(|| format!("remove {:?}", self.previous))?,
        }
        self.new.sync_parent()
    }

    fn set_aside(&mut self) -> Result<()> {
        if let Ok(old) = self.previous.symlink_metadata() {
            self.set_aside = Some(old);
            return Ok(());
        }
        let old = match self.new.target.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            old => old.during(|| self.replacing())?,
        };
        fs::rename(&self.new.target, &self.previous).during(|| self.replacing())?;
        self.set_aside = Some(old);
        self.new.sync_parent()
    }

    fn take_name(&self) -> Result<()> {
        fs::rename(&self.new.path, &self.new.target).during(|| self.replacing())?;
        self.new.sync_parent()
    }

    fn give_up_name(&self) -> io::Result<()> {
        if is_at(&self.new.handle.metadata()?, &self.new.target) {
            fs::remove_file(&self.new.target)?;
            let _ = self.new.sync_parent();
        }
        Ok(())
    }

    /// The next writer may have begun, and set a newer file aside under the same name.
    fn remove_set_aside(&self) -> io::Result<()> {
        match &self.set_aside {
            Some(old) if is_at(old, &self.previous) => fs::remove_file(&self.previous),
            _ => Ok(()),
        }
    }

    fn replacing(&self) -> String {
        format!("replace {:?}", self.new.target)
    }
}

fn previous_path(target: &Path) -> PathBuf {
    hidden_path(PREVIOUS_PREFIX, target)
}

fn hidden_path(prefix: &str, target: &Path) -> PathBuf {
    let (own, mut name) = (target.file_name().unwrap_or_default(), OsString::from(prefix));
    if name.len() + own.len() <= MAX_NAME_LEN {
        name.push(own);
    } else {
        name.push(format!("{:08x}", crc32fast::hash(own.as_bytes())));
    }
    target.with_file_name(name)
}

/// Follows symbolic links, even one that dangles because its file has been set aside.
fn resolve(path: &Path) -> PathBuf {
    let resolve = |path: &Path| partial::resolve(path).unwrap_or_else(|_| path.into());
    let target = resolve(path);
    let mut end = target.clone();
    for _ in 0..MAX_SYMLINKS {
        let Ok(next) = fs::read_link(&end) else { break };
        end = resolve(&end.with_file_name(next));
    }
    if previous_path(&end).exists() || merging_path(&end).exists() { end } else { target }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, symlink};

    use super::*;
    use crate::StateWriter;

    fn stage(directory: &Path, memory: &[u8]) -> Result<LooseFiles> {
        let (mut files, state) = LooseFiles::create(&directory.join("state"))?;
        StateWriter::default().write_to(&state)?;
        files.add(&directory.join("memory"))?.write_all_at(memory, 0).unwrap();
        Ok(files)
    }

    #[test]
    fn a_second_snapshot_replaces_the_first_even_if_its_user_has_locked_it() {
        let directory = tempfile::tempdir().unwrap();
        let mut locks = Vec::new();
        for memory in [b"one", b"two"] {
            stage(directory.path(), memory).unwrap().publish(Vec::new()).unwrap();
            StateReader::read_from(&File::open(directory.path().join("state")).unwrap()).unwrap();
            assert_eq!(fs::read(directory.path().join("memory")).unwrap(), memory);
            assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
            locks.push(File::open(directory.path().join("memory")).unwrap());
            locks.iter().for_each(|file| file.try_lock().unwrap());
        }
    }

    #[test]
    fn the_older_snapshot_outlasts_one_killed_writer_after_another_even_behind_links() {
        let directory = tempfile::tempdir().unwrap();
        let (real, links) = (directory.path().join("real"), directory.path());
        fs::create_dir(&real).unwrap();
        stage(&real, b"old").unwrap().publish(Vec::new()).unwrap();
        for name in ["state", "memory"] {
            symlink(Path::new("real").join(name), links.join(name)).unwrap();
        }
        let loaded = || {
            let opened = LoosePaths::open(&links.join("state"), &links.join("memory")).unwrap();
            io::read_to_string(&*opened.2.files()[0]).unwrap()
        };
        for renames in [1, 2, 3, 3] {
            let LooseFiles { mut state, mut others, .. } = stage(links, b"lost").unwrap();
            state.set_aside().unwrap();
            (renames > 1).then(|| others[0].set_aside().unwrap());
            (renames > 2).then(|| others[0].take_name().unwrap());
            assert_eq!(loaded(), "old");
        }
        stage(links, b"new").unwrap().publish(Vec::new()).unwrap();
        assert_eq!(loaded(), "new");
        assert!(links.join("state").is_symlink());
        assert_eq!(fs::read_dir(real).unwrap().count(), 2);
    }

    #[test]
    fn a_reader_never_gets_files_of_two_snapshots() {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let [state, memory] = ["state", "memory"].map(|name| directory.path().join(name));
        let publish = |number: u32| {
            let (mut files, first) = LooseFiles::create(&state).unwrap();
            for file in [first, files.add(&memory).unwrap()] {
                file.write_all_at(number.to_string().as_bytes(), 0).unwrap();
            }
            files.publish(Vec::new()).unwrap();
        };
        publish(0);
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| (1..1000).for_each(publish));
            while !writer.is_finished() {
                match LoosePaths::open(&state, &memory) {
                    Ok((_, state, memory)) => {
                        let [state, memory] = [&state, &*memory.files()[0]].map(io::read_to_string);
                        assert_eq!(state.unwrap(), memory.unwrap());
                    }
                    Err(error) => assert!(error.to_string().contains("faster"), "{error}"),
                }
            }
        });
    }

    /// Begins a diff of a memory of two pages, which fills the second with `byte`.
    fn stage_diff(directory: &Path, state: &str, byte: u8) -> LooseFiles {
        let (mut files, state) = LooseFiles::create(&directory.join(state)).unwrap();
        StateWriter::default().write_to(&state).unwrap();
        let memory = files.add(&directory.join("memory")).unwrap();
        files.keep_older_pages(2).unwrap();
        memory.write_all_at(&[byte; 4096], 4096).unwrap();
        files
    }

    fn second_page() -> Vec<Pages> {
        std::iter::once(1..2).collect()
    }

    /// The first byte of each page.
    fn loaded(directory: &Path) -> [u8; 2] {
        let opened = LoosePaths::open(&directory.join("state"), &directory.join("memory")).unwrap();
        let mut bytes = [0; 8192];
        opened.2.read(0..2, &mut bytes).unwrap();
        [bytes[0], bytes[4096]]
    }

    #[test]
    fn a_diff_changes_the_memory_file_only_if_nobody_else_has_it() {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let (top, memory) = (directory.path(), directory.path().join("memory"));
        stage(top, &[1; 8192]).unwrap().publish(Vec::new()).unwrap();
        let first = memory.metadata().unwrap();
        stage_diff(top, "state", 2).publish(second_page()).unwrap();
        assert!(loaded(top) == [1, 2] && is_at(&first, &memory));

        for (byte, is_early) in [(3, true), (4, false)] {
            let early = is_early.then(|| File::open(&memory).unwrap());
            let files = stage_diff(top, "state", byte);
            let mut held = early.unwrap_or_else(|| File::open(&memory).unwrap());
            files.publish(second_page()).unwrap();
            let mut seen = Vec::new();
            io::Read::read_to_end(&mut held, &mut seen).unwrap();
            assert_eq!((loaded(top), seen[4096]), ([1, byte], byte - 1));
        }
        fs::hard_link(&memory, top.join("link")).unwrap();
        stage_diff(top, "state", 5).publish(second_page()).unwrap();
        assert_eq!((loaded(top), fs::read(top.join("link")).unwrap()[4096]), ([1, 5], 4));
        assert_eq!(fs::read_dir(top).unwrap().count(), 3);
    }

    #[test]
    fn a_merge_that_was_killed_is_undone_even_if_its_state_had_a_new_name() {
        for state in ["state", "other"] {
            let directory = tempfile::tempdir_in("/dev/shm").unwrap();
            let (top, memory) = (directory.path(), directory.path().join("memory"));
            stage(top, &[1; 8192]).unwrap().publish(Vec::new()).unwrap();
            let mut files = stage_diff(top, state, 2);
            files.merge.as_mut().unwrap().prepare(second_page()).unwrap();
            files.state.set_aside().unwrap();
            assert!(files.merge.as_ref().unwrap().apply(&files.others[0].new).unwrap());
            fs::rename(&memory, merging_path(&memory)).unwrap();
            drop(files);
            assert_eq!(loaded(top), [1, 1]);

            let (mut files, new_state) = LooseFiles::create(&top.join("state")).unwrap();
            StateWriter::default().write_to(&new_state).unwrap();
            let new_memory = files.add(&memory).unwrap();
            files.keep_older_pages(2).unwrap();
            new_memory.write_all_at(&[3], 0).unwrap();
            files.publish(Vec::new()).unwrap();
            assert_eq!((loaded(top), fs::read_dir(top).unwrap().count()), ([3, 1], 2));
        }
    }

    #[test]
    fn two_writers_of_one_target_exclude_each_other() {
        let directory = tempfile::tempdir().unwrap();
        let first = stage(directory.path(), b"first").unwrap();
        let error = stage(directory.path(), b"second").unwrap_err();
        assert!(error.to_string().contains("already being written"), "{error}");
        first.publish(Vec::new()).unwrap();
        assert_eq!(fs::read(directory.path().join("memory")).unwrap(), b"first");
    }
}
