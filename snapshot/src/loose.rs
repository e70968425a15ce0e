//! Publishes a snapshot whose files each have a path of their own, as Firecracker's API has it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::error::{During, Result};
use crate::partial::{Partial, resolve};
use crate::state::{MAGIC, MAGIC_UNFINISHED};

/// A state file and the files that belong to it, written beside their final names.
///
/// Several renames are not atomic, and a memory file may be copied or edited afterwards, so it
/// cannot carry a mark that ties it to its state. Instead the state file is renamed first, marked
/// as unfinished, and the mark is removed once the others are in place.
#[derive(Debug)]
pub struct LooseFiles {
    state: Partial,
    others: Vec<Partial>,
}

impl LooseFiles {
    /// Starts a snapshot, and returns it with its empty state file.
    pub fn create(state: &Path) -> Result<(Self, File)> {
        let state = Partial::file(state)?;
        let file = duplicate(&state)?;
        Ok((Self { state, others: Vec::new() }, file))
    }

    /// Adds an empty file that will be published at `path`.
    pub fn add(&mut self, path: &Path) -> Result<File> {
        if resolve(path).is_ok_and(|target| self.all().any(|other| other.target == target)) {
            let cause = std::io::Error::other("it is also another file of this snapshot");
            return Err(cause).during(|| format!("write {path:?}"));
        }
        let partial = Partial::file(path)?;
        let file = duplicate(&partial)?;
        self.others.push(partial);
        Ok(file)
    }

    /// Makes the files durable and gives them their names. If that fails, the old files stay.
    pub fn publish(mut self) -> Result<()> {
        self.others.iter().try_for_each(Partial::sync)?;
        self.set_magic(MAGIC_UNFINISHED)?;
        self.take_names().map_err(|error| {
            let _ = self.give_names_back();
            self.all().fold(error, |error, partial| partial.with_place_of_old(error))
        })?;
        self.all().for_each(|partial| partial.is_published = true);
        Ok(())
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Partial> {
        self.others.iter_mut().chain([&mut self.state])
    }

    fn take_names(&mut self) -> Result<()> {
        self.state.take_name()?;
        self.state.sync_parent()?;
        self.others.iter_mut().try_for_each(Partial::take_name)?;
        self.others.iter().try_for_each(Partial::sync_parent)?;
        self.set_magic(MAGIC)
    }

    /// The old state comes back last, and only if all of its files did.
    fn give_names_back(&mut self) -> Result<()> {
        let _ = self.set_magic(MAGIC_UNFINISHED);
        self.all().try_for_each(Partial::give_name_back)
    }

    fn set_magic(&self, magic: [u8; 8]) -> Result<()> {
        let state = &self.state;
        state.handle.write_all_at(&magic, 0).during(|| format!("write {:?}", state.target))?;
        state.sync()
    }
}

fn duplicate(partial: &Partial) -> Result<File> {
    partial.handle.try_clone().during(|| format!("write {:?}", partial.target))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{StateReader, StateWriter};

    fn stage(folder: &Path, memory: &[u8]) -> Result<LooseFiles> {
        let (mut files, state) = LooseFiles::create(&folder.join("state"))?;
        StateWriter::default().write_to(&state)?;
        files.add(&folder.join("memory"))?.write_all_at(memory, 0).unwrap();
        Ok(files)
    }

    #[test]
    fn a_second_snapshot_replaces_the_first_even_if_its_user_has_locked_it() {
        let folder = tempfile::tempdir().unwrap();
        let mut locks = Vec::new();
        for memory in [b"one", b"two"] {
            stage(folder.path(), memory).unwrap().publish().unwrap();
            StateReader::read_from(&File::open(folder.path().join("state")).unwrap()).unwrap();
            assert_eq!(fs::read(folder.path().join("memory")).unwrap(), memory);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
            locks.push(File::open(folder.path().join("memory")).unwrap());
            locks.iter().for_each(|file| file.try_lock().unwrap());
        }
    }

    #[test]
    fn two_writers_of_one_target_exclude_each_other() {
        let folder = tempfile::tempdir().unwrap();
        let first = stage(folder.path(), b"first").unwrap();
        let error = stage(folder.path(), b"second").unwrap_err();
        assert!(error.to_string().contains("already being written"), "{error}");
        first.publish().unwrap();
        assert_eq!(fs::read(folder.path().join("memory")).unwrap(), b"first");
    }
}
