//! A snapshot as one folder, which is private to its owner and appears in one rename.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::chain::Chain;
use crate::error::{During, Result};
use crate::partial::{PARTIAL_PREFIX, Partial};
use crate::state::MAGIC;
use crate::{StateReader, checksums, sparse};

/// The name of the state file in a snapshot folder.
pub const STATE: &str = "state";
/// The name of the memory image in a snapshot folder.
pub const MEMORY: &str = "memory";
/// What a diff has in its place, so that it cannot be taken for a whole image.
pub const MEMORY_DIFF: &str = "memory.diff";
/// What a snapshot in the cache of stores has in its place until all of it is there.
pub const MEMORY_ARRIVING: &str = "memory.arriving";
/// The name of a diff's list of pages and its parent.
pub const DIFF: &str = "diff";
/// The name of the list of the other files' checksums. The state file has its own.
pub const CHECKSUMS: &str = "checksums";
/// The name of what a sandbox adds to a snapshot folder.
pub const MANIFEST: &str = "sandbox.json";

/// The name of the base of a copy-on-write drive.
pub fn disk_base(id: &str) -> String {
    format!("disk-{id}.base.qcow2")
}

/// The name of the layer that holds the rest of that drive.
pub fn disk_layer(id: &str) -> String {
    format!("disk-{id}.qcow2")
}

/// Whether a snapshot folder may have a file of this name.
pub fn is_part_of_snapshot(name: &str) -> bool {
    [STATE, MEMORY, MEMORY_DIFF, DIFF, CHECKSUMS, MANIFEST].contains(&name)
        || name.starts_with("disk-")
            && name.ends_with(".qcow2")
            && !name.contains(|character: char| character == '/' || character.is_control())
}

/// A snapshot folder that is being written. Dropping it removes it.
#[derive(Debug)]
pub struct FolderWriter {
    partial: Partial,
    files: Vec<(String, File)>,
}

impl FolderWriter {
    /// Starts a snapshot that will be at `path`, where there is nothing yet, an empty folder or
    /// an older snapshot.
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self { partial: Partial::folder(path, check_replaceable)?, files: Vec::new() })
    }

    /// Adds an empty file.
    pub fn add(&mut self, name: &str) -> Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create_new(true).mode(0o600);
        let create = || {
            let file = options.open(self.partial.path.join(name))?;
            io::Result::Ok((file.try_clone()?, file))
        };
        let (kept, file) = create().during(|| self.writing())?;
        self.files.push((name.into(), kept));
        Ok(file)
    }

    /// Adds the state file and the memory file, for `pages` pages of RAM, whole or over `parent`.
    pub fn add_state_and_memory(
        &mut self,
        parent: Option<&Chain>,
        pages: u64,
    ) -> Result<(File, File)> {
        parent.map(|parent| parent.check_as_parent_of(self, pages)).transpose()?;
        Ok((self.add(STATE)?, self.add(if parent.is_some() { MEMORY_DIFF } else { MEMORY })?))
    }

    /// Adds a copy-on-write drive's base, and returns the empty file for its layer.
    pub fn add_disk(&mut self, id: &str, base: &File) -> Result<File> {
        self.add_existing(&disk_base(id), base)?;
        self.add(&disk_layer(id))
    }

    /// Adds a file that never changes: as a link where that can be made, and otherwise as a copy.
    pub fn add_existing(&mut self, name: &str, file: &File) -> Result<()> {
        let (source, target) =
            (format!("/proc/self/fd/{}", file.as_raw_fd()), self.partial.path.join(name));
        if rustix::fs::linkat(CWD, source, CWD, target, AtFlags::SYMLINK_FOLLOW).is_ok() {
            self.files.push((name.into(), file.try_clone().during(|| self.writing())?));
            return Ok(());
        }
        sparse::copy(file, &self.add(name)?).during(|| self.writing())
    }

    /// Makes the folder durable and gives it its name. If that fails, an older one stays.
    pub fn publish(mut self) -> Result<()> {
        let list = checksums::list(&self.files).during(|| self.writing())?;
        self.add(CHECKSUMS)?.write_all_at(list.as_bytes(), 0).during(|| self.writing())?;
        self.files.iter().try_for_each(|(_, file)| file.sync_all()).during(|| self.writing())?;
        check_replaceable(self.target()).during(|| self.writing())?;
        self.partial.publish()
    }

    /// Where it will be, with no links in the path.
    pub fn target(&self) -> &Path {
        &self.partial.target
    }

    fn writing(&self) -> String {
        format!("write {:?}", self.partial.target)
    }
}

/// Calls `open` again if it fails and the folder was replaced meanwhile, which empties the old one.
pub fn despite_replacement<T, E>(
    path: &Path,
    mut open: impl FnMut() -> std::result::Result<T, E>,
) -> std::result::Result<T, E> {
    let identity = || fs::metadata(path).map(|it| (it.ino(), it.ctime(), it.ctime_nsec())).ok();
    for _ in 0..3 {
        let before = identity();
        match open() {
            Err(_) if identity() != before => {}
            outcome => return outcome,
        }
    }
    open()
}

/// Replacing a folder deletes what it held, so it must hold a snapshot and nothing else.
fn check_replaceable(path: &Path) -> io::Result<()> {
    let entries = match fs::read_dir(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries?,
    };
    let listed = FolderReader::open(path).and_then(|folder| checksums::read(&folder));
    let (listed, has_state) = (listed.unwrap_or_default(), is_state_file(&path.join(STATE)));
    let is_its_own = |name: &str| {
        [STATE, CHECKSUMS].contains(&name)
            || name.starts_with(PARTIAL_PREFIX)
            || listed.contains_key(name)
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

/// An open snapshot folder. Its files are of one snapshot even if the folder is being replaced.
#[derive(Debug)]
pub struct FolderReader {
    folder: File,
    path: PathBuf,
}

impl FolderReader {
    /// Opens the folder at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path);
        Ok(Self {
            folder: folder.during(|| format!("open the snapshot {path:?}"))?,
            path: path.into(),
        })
    }

    /// Where it was found.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it has a file of this name.
    pub fn has(&self, name: &str) -> bool {
        rustix::fs::statat(&self.folder, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    /// The names of the snapshot's files in it, sorted.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries = rustix::fs::Dir::read_from(&self.folder)
            .and_then(Iterator::collect::<rustix::io::Result<Vec<_>>>);
        let entries = entries.during(|| format!("read {:?}", self.path))?;
        // A folder is emptied once it has been replaced, and the list would then be short.
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        if self.folder.metadata().map(identity).ok() != self.path.metadata().map(identity).ok() {
            let cause = io::Error::other("it was replaced or removed meanwhile");
            return Err(cause).during(|| format!("read {:?}", self.path));
        }
        let names = entries
            .iter()
            .filter_map(|entry| entry.file_name().to_str().ok())
            .filter(|name| is_part_of_snapshot(name));
        let mut names: Vec<_> = names.map(String::from).collect();
        names.sort();
        Ok(names)
    }

    /// Reads every byte of every file, and fails at the first that is not as it was written.
    pub fn verify(&self) -> Result<()> {
        StateReader::read_from(&self.file(STATE)?)?;
        checksums::verify(self)
    }

    /// Opens the memory file of a snapshot in the cache of stores, whole or not. The snapshot stays
    /// in the cache while any process has that descriptor.
    pub fn cached_memory(&self) -> Result<File> {
        // In this order, because the first is renamed to the second.
        let file = self.file(MEMORY_ARRIVING).or_else(|_| self.file(MEMORY))?;
        let _ = file.try_lock_shared();
        Ok(file)
    }

    /// Opens one of its files for reading.
    pub fn file(&self, name: &str) -> Result<File> {
        // A link could point at any file of whoever opens a snapshot from elsewhere, and a FIFO
        // would block for ever.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = rustix::fs::openat(&self.folder, name, flags, Mode::empty());
        let file = file.map(File::from).map_err(|error| match error {
            rustix::io::Errno::LOOP => io::Error::other("it is a symbolic link; copy the file in"),
            other => other.into(),
        });
        file.during(|| format!("open {:?}", self.path.join(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::StateWriter;

    fn publish(path: &Path, memory: &[u8]) -> Result<()> {
        let mut folder = FolderWriter::create(path)?;
        StateWriter::default().write_to(&folder.add(STATE)?)?;
        folder.add(MEMORY)?.write_all_at(memory, 0).unwrap();
        folder.publish()
    }

    #[test]
    fn a_reader_that_a_new_snapshot_overtakes_gets_the_new_one() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("snapshot");
        publish(&path, b"old").unwrap();
        let mut newer = Some(b"new");
        let memory = despite_replacement(&path, || {
            let folder = FolderReader::open(&path)?;
            newer.take().map(|newer| publish(&path, newer)).transpose()?;
            folder.file(MEMORY)
        });
        assert_eq!(io::read_to_string(memory.unwrap()).unwrap(), "new");
    }

    #[test]
    fn a_list_of_checksums_that_is_endless_or_too_long_is_refused_at_once() {
        let folder = tempfile::tempdir().unwrap();
        let list = folder.path().join(CHECKSUMS);
        publish(folder.path(), b"").unwrap();
        File::create(&list).unwrap().set_len(1 << 40).unwrap();
        let error = FolderReader::open(folder.path()).unwrap().verify().unwrap_err();
        assert!(error.to_string().contains("more than 65536 bytes"), "{error}");
        publish(folder.path(), b"").unwrap_err();

        fs::remove_file(&list).unwrap();
        rustix::fs::mkfifoat(CWD, &list, Mode::RWXU).unwrap();
        publish(folder.path(), b"").unwrap_err();
    }

    #[test]
    fn a_folder_is_private_and_replaces_an_older_snapshot() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("a snapshot/");
        publish(&path, b"old").unwrap();
        let mapped = FolderReader::open(&path).unwrap().file(MEMORY).unwrap();
        publish(&path, b"new").unwrap();

        assert_eq!(io::read_to_string(mapped).unwrap(), "old");
        assert_eq!(fs::read(path.join(MEMORY)).unwrap(), b"new");
        assert_eq!(fs::read_dir(&parent).unwrap().count(), 1);
        for part in [path.join(STATE), path.join(MEMORY), path] {
            assert_eq!(part.metadata().unwrap().mode() & 0o077, 0, "{part:?}");
        }
    }

    #[test]
    fn a_users_file_is_kept_even_if_it_is_named_like_a_part() {
        let folder = tempfile::tempdir().unwrap();
        publish(folder.path(), b"").unwrap();
        fs::write(folder.path().join("disk-backup.qcow2"), "precious").unwrap();
        let error = publish(folder.path(), b"").unwrap_err();
        assert!(error.to_string().contains("disk-backup.qcow2"), "{error}");
    }

    #[test]
    fn a_folder_with_other_files_is_never_replaced() {
        for name in ["thesis.txt", STATE, MEMORY] {
            let folder = tempfile::tempdir().unwrap();
            fs::write(folder.path().join(name), "precious").unwrap();
            let error = publish(folder.path(), b"").unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
            assert_eq!(fs::read(folder.path().join(name)).unwrap(), b"precious");
        }
    }
}
