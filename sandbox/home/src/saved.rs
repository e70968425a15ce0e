//! A sandbox's saved states: its checkpoints, the state in which it is suspended, and the disk that
//! it left when it stopped.
//!
//! Each is a directory that has every file it needs, and appears in one rename. The files of RAM
//! and disk that it shares with earlier states, or with a snapshot, are hard links. So any state
//! can be deleted without regard for the others, and the file system frees what none needs.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use calve_protocol::manifest::Manifest;
use calve_protocol::snapshot::MemoryFds;
use calve_protocol::{During, Error, Fd, Result, random_hex};
use calve_snapshot::memory::Extent;
use calve_snapshot::{SnapshotId, sparse};
use rustix::fs::{AtFlags, CWD};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::directory::{Directory, SAVED, SUSPENDED};

const VERSION: u32 = 1;
const MAX_TAG_LEN: usize = 63;
const CHECKPOINT_PREFIX: &str = "checkpoint.";
/// Begins the name of whatever is half made or half deleted.
const TEMPORARY_PREFIX: &str = ".";
/// Has a name for each file of the running VM, since a file that has lost its last cannot be linked.
const HELD: &str = "held";
const DESCRIPTION: &str = "saved.json";
const STATE: &str = "state";
const OVERLAY: &str = "overlay";
/// A suspended state has this empty file until its guest has run again.
const UNUSED: &str = "unused";

/// Which of a sandbox's saved states is meant.
#[derive(Clone, Copy, Debug)]
pub enum Place<'a> {
    /// The checkpoint with this tag.
    Checkpoint(&'a str),
    /// The state that it resumes from. It is suspended while this exists.
    Suspended,
    /// The disk that it boots from.
    Stopped,
}

impl Place<'_> {
    fn name(self) -> Result<String> {
        let is_plain =
            |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
        match self {
            Self::Suspended => Ok(SUSPENDED.into()),
            Self::Stopped => Ok("stopped".into()),
            Self::Checkpoint(tag)
                if (1..=MAX_TAG_LEN).contains(&tag.len()) && tag.chars().all(is_plain) =>
            {
                Ok(format!("{CHECKPOINT_PREFIX}{tag}"))
            }
            Self::Checkpoint(tag) => Err(Error::Config(format!(
                "a checkpoint's tag has 1 to {MAX_TAG_LEN} letters, digits and `-_.`; {tag:?} does not"
            ))),
        }
    }
}

/// The immutable files that hold a guest's RAM and its root disk.
#[derive(Clone, Debug, Default)]
pub struct Layers {
    /// Its RAM. A guest that was booted has none yet.
    pub memory: Option<MemoryFds>,
    /// The disk's base, and each layer over it.
    pub disk: Vec<Fd>,
}

/// What a listing shows of a saved state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// When it was saved.
    pub created: SystemTime,
    /// The disk space that it took, beside what it shares with earlier ones.
    pub stored_bytes: u64,
}

/// What a saved state says about its sandbox.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// Its own id.
    pub id: SnapshotId,
    /// The id under which the working set of a resume is kept, which outlasts any one state.
    pub family: SnapshotId,
    /// The sandbox's size and devices.
    pub manifest: Manifest,
    /// The exit code of its main process, if that had ended.
    pub exit_code: Option<i32>,
}

/// The content of `saved.json`.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    summary: Summary,
    description: Description,
    /// For each memory file, what follows RAM in it. That is a snapshot's id, or else nothing.
    trailers: Vec<Vec<u8>>,
    extents: Vec<Extent>,
    disk_files: usize,
    /// Tells the file [`UNUSED`] from a copy of it.
    unused: Option<FileIdentity>,
}

/// An inode and its ctime.
type FileIdentity = (u64, i64, i64);

/// The start of that, which is all that a listing needs.
#[derive(Deserialize)]
struct Heading {
    version: u32,
    summary: Summary,
}

/// A saved state whose files are open.
#[derive(Debug)]
pub struct SavedState {
    /// What it says about its sandbox.
    pub description: Description,
    /// Its RAM and its disk.
    pub layers: Layers,
    /// Its vCPUs and devices or, if it has no RAM, the writable top of its disk.
    pub top: Fd,
    /// Only a suspended state has it, unless it is a copy or has been resumed before.
    pub first_use: Option<FirstUse>,
}

/// The right to resume a state with the random state that its programs had. It exists once.
#[derive(Debug)]
pub struct FirstUse(File);

impl FirstUse {
    /// Call it before the guest's programs run. A power cut can bring the state back, but not this.
    pub fn spend(self) -> Result<()> {
        let removed = rustix::fs::unlinkat(&self.0, UNUSED, AtFlags::empty()).map_err(Into::into);
        removed.and_then(|()| self.0.sync_all()).during(|| "mark the suspended state as used")
    }
}

/// The directory that holds one sandbox's saved states.
#[derive(Debug)]
pub struct SavedStates(Directory);

impl SavedStates {
    /// Those of a sandbox, unless it has never had any.
    pub fn open(sandbox: &Directory) -> Result<Option<Self>> {
        let path = sandbox.path.join(SAVED);
        let opened = Directory::open(sandbox.file(SAVED)).during(|| format!("open {path:?}"))?;
        Ok(opened.map(|Directory { handle, .. }| Self(Directory { handle, path })))
    }

    /// The same, and makes their directory if it is missing.
    pub fn create(sandbox: &Directory) -> Result<Self> {
        if let Some(states) = Self::open(sandbox)? {
            return Ok(states);
        }
        let writing = || format!("write to {:?}", sandbox.path);
        match make_directory(&sandbox.file(SAVED)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made.during(writing)?,
        }
        Self::open(sandbox)?.ok_or(ErrorKind::NotFound).during(writing)
    }

    /// Waits for any other client that is saving or restoring the sandbox, and then keeps the
    /// others waiting until this is dropped.
    pub fn locked(self) -> Result<Self> {
        use rustix::fs::{FlockOperation, flock};
        rustix::io::retry_on_intr(|| flock(&self.0.handle, FlockOperation::LockExclusive))
            .during(|| format!("lock {:?}", self.0.path))?;
        Ok(self)
    }

    /// A path to a file beside the states, which goes when the sandbox does.
    pub fn file(&self, name: &str) -> PathBuf {
        self.0.file(name)
    }

    /// Where a snapshot that is on its way to a store is kept.
    pub fn export(&self) -> PathBuf {
        self.file(&format!("{TEMPORARY_PREFIX}export"))
    }

    /// The directory of the state at `place`, for people to read.
    pub fn path_of(&self, place: Place<'_>) -> Result<PathBuf> {
        Ok(self.0.path.join(place.name()?))
    }

    /// Whether there is a state at `place`.
    pub fn has(&self, place: Place<'_>) -> Result<bool> {
        self.file(&place.name()?).try_exists().during(|| self.reading())
    }

    /// Whether `file` holds the vCPUs and the devices of the state at `place`.
    pub fn has_state_file(&self, place: Place<'_>, file: &File) -> bool {
        let inode = |found: io::Result<fs::Metadata>| found.ok().map(|it| (it.dev(), it.ino()));
        let Ok(name) = place.name() else { return false };
        let own = inode(self.file(&name).join(STATE).metadata());
        own.is_some() && own == inode(file.metadata())
    }

    /// The tag of each checkpoint with its summary, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<(String, Summary)>> {
        let mut all = Vec::new();
        for name in names_in(&self.file(".")).during(|| self.reading())? {
            let Some(tag) = name.strip_prefix(CHECKPOINT_PREFIX) else { continue };
            all.extend(self.read::<Heading>(&name)?.map(|it| (tag.to_owned(), it.summary)));
        }
        all.sort_by_key(|(_, summary)| summary.created);
        Ok(all)
    }

    /// Opens the state at `place`, if there is one.
    pub fn load(&self, place: Place<'_>) -> Result<Option<SavedState>> {
        let name = place.name()?;
        let Some(Heading { version, .. }) = self.read(&name)? else { return Ok(None) };
        if version != VERSION {
            return Err(Error::Config(format!(
                "{:?} is version {version}, and this calve reads {VERSION}; upgrade calve",
                self.0.path.join(name)
            )));
        }
        let Some(Stored { description, trailers, extents, disk_files, unused, .. }) =
            self.read(&name)?
        else {
            return Ok(None);
        };
        description.manifest.check()?;
        let path_of = |file: &str| self.0.path.join(&name).join(file);
        let open = |file: &str| {
            let path = self.file(&name).join(file);
            let opened = File::options().read(true).write(file == OVERLAY).open(path);
            opened.map(Fd::new).during(|| format!("open {:?}", path_of(file)))
        };
        let mut files = Vec::new();
        for (index, expected) in trailers.iter().enumerate() {
            let file = open(&memory_name(index))?;
            let found = trailer(file.file(), &description.manifest).during(|| self.reading())?;
            if !expected.is_empty() && found != *expected {
                return Err(Error::Config(format!(
                    "{:?} is a hard link to the memory of the snapshot that the sandbox came from, \
                     and that file has been overwritten; copy the original over it",
                    path_of(&memory_name(index))
                )));
            }
            files.push(file);
        }
        let top = open(if files.is_empty() { OVERLAY } else { STATE })?;
        let memory = (!files.is_empty()).then_some(MemoryFds { files, extents });
        let disk = (0..disk_files).map(|index| open(&disk_name(index))).collect::<Result<_>>()?;
        let mut first_use = None;
        if unused.is_some() && unused == identity(&self.file(&name).join(UNUSED)).ok() {
            first_use = Some(FirstUse(File::open(self.file(&name)).during(|| self.reading())?));
        }
        Ok(Some(SavedState { description, layers: Layers { memory, disk }, top, first_use }))
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let reading = || format!("read {:?}", self.0.path.join(name).join(DESCRIPTION));
        match fs::read(self.file(name).join(DESCRIPTION)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            json => serde_json::from_slice(&json.during(reading)?).during(reading),
        }
    }

    /// Begins a new state, and first deletes what earlier work has left. Only a supervisor may.
    pub fn draft(&self) -> Result<Draft<'_>> {
        let path = self.temporary_path()?;
        let begin = || {
            let mut leftovers = names_in(&self.file("."))?;
            leftovers.retain(|name| name.starts_with(TEMPORARY_PREFIX));
            if !leftovers.is_empty() {
                // A power cut must not bring a state back without its files.
                self.0.handle.sync_all()?;
            }
            for name in leftovers {
                let _ = fs::remove_dir_all(self.file(&name));
            }
            make_directory(&path)
        };
        begin().during(|| self.writing())?;
        Ok(Draft { states: self, path, new_files: Vec::new() })
    }

    /// Deletes the state at `place`, and returns whether there was one.
    pub fn delete(&self, place: Place<'_>) -> Result<bool> {
        let Some(path) = self.retire(place)? else { return Ok(false) };
        self.0.handle.sync_all().and_then(|()| remove_all(&path)).during(|| self.writing())?;
        Ok(true)
    }

    /// Takes the state at `place` away in one step, and returns where its files are until the next
    /// [draft](Self::draft).
    pub fn retire(&self, place: Place<'_>) -> Result<Option<PathBuf>> {
        let (path, temporary) = (self.file(&place.name()?), self.temporary_path()?);
        if !self.has(place)? {
            return Ok(None);
        }
        fs::rename(path, &temporary).during(|| self.writing())?;
        Ok(Some(temporary))
    }

    /// Keeps a name for each of these files, and for no others. If that fails, a later state may
    /// have to copy a file that it could have shared.
    pub fn hold(&self, layers: &Layers) {
        let held = self.file(HELD);
        let mut old = names_in(&held).unwrap_or_else(|_| {
            let _ = make_directory(&held);
            Vec::new()
        });
        for fd in layers.memory.iter().flat_map(|memory| &memory.files).chain(&layers.disk) {
            let Ok(name) = fd.file().metadata().map(|it| it.ino().to_string()) else { continue };
            match old.iter().position(|other| *other == name) {
                Some(index) => drop(old.swap_remove(index)),
                None => drop(link(fd.file(), &held.join(name))),
            }
        }
        for name in old {
            let _ = fs::remove_file(held.join(name));
        }
    }

    fn temporary_path(&self) -> Result<PathBuf> {
        Ok(self.file(&format!("{TEMPORARY_PREFIX}{}", random_hex(8)?)))
    }

    fn reading(&self) -> String {
        format!("read {:?}", self.0.path)
    }

    fn writing(&self) -> String {
        format!("write to {:?}", self.0.path)
    }
}

/// A state that is being written. Dropping it removes it.
#[derive(Debug)]
pub struct Draft<'a> {
    states: &'a SavedStates,
    path: PathBuf,
    new_files: Vec<File>,
}

impl Draft<'_> {
    /// The empty file for the vCPUs and the devices.
    pub fn add_state(&mut self) -> Result<File> {
        self.add(STATE)
    }

    /// The empty memory file that follows those of `earlier`.
    pub fn add_memory(&mut self, earlier: &Layers) -> Result<File> {
        self.add(&memory_name(earlier.memory.as_ref().map_or(0, |memory| memory.files.len())))
    }

    /// The empty layer that lies over the disk of `earlier`, and the name of the file below it.
    pub fn add_layer(&mut self, earlier: &Layers) -> Result<(File, String)> {
        let index = earlier.disk.len();
        Ok((self.add(&disk_name(index))?, disk_name(index.saturating_sub(1))))
    }

    /// Takes in the writable top of a disk that nothing writes to any more.
    pub fn add_overlay(&mut self, overlay: &File) -> Result<()> {
        self.share(OVERLAY, overlay, false).during(|| self.states.writing())
    }

    fn add(&mut self, name: &str) -> Result<File> {
        let file = self.create(name).during(|| self.states.writing())?;
        file.try_clone().during(|| "duplicate an fd").map(|copy| {
            self.new_files.push(copy);
            file
        })
    }

    fn create(&self, name: &str) -> io::Result<File> {
        File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.path.join(name))
    }

    /// Links a file in or, if it is on another file system or another user's, copies it.
    fn share(&mut self, name: &str, file: &File, is_durable: bool) -> io::Result<()> {
        match link(file, &self.path.join(name)) {
            // It is the one that was added.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            // A copy would fare no better.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EIO)) => {
                Err(error)
            }
            Err(_) => {
                let copy = self.create(name)?;
                sparse::reflink_or_copy(file, &copy)?;
                self.new_files.push(copy);
                Ok(())
            }
            Ok(()) if is_durable => Ok(()),
            Ok(()) => file.sync_all(),
        }
    }

    /// Makes the state durable, and puts it at `place`. `layers` are all of its files, with those
    /// that were added. Unless the others `are_durable`, they are synced too.
    pub fn publish(
        mut self,
        place: Place<'_>,
        description: Description,
        layers: &Layers,
        are_durable: bool,
    ) -> Result<Summary> {
        let target = self.states.file(&place.name()?);
        let mut publish = || {
            let mut trailers = Vec::new();
            for (index, fd) in layers.memory.iter().flat_map(|it| &it.files).enumerate() {
                self.share(&memory_name(index), fd.file(), are_durable)?;
                trailers.push(trailer(fd.file(), &description.manifest)?);
            }
            for (index, fd) in layers.disk.iter().enumerate() {
                self.share(&disk_name(index), fd.file(), are_durable)?;
            }
            let mut stored_bytes = 0;
            for file in &self.new_files {
                file.sync_all()?;
                stored_bytes += file.metadata()?.blocks() * 512;
            }
            let unused = match place {
                Place::Suspended => {
                    self.create(UNUSED)?;
                    Some(identity(&self.path.join(UNUSED))?)
                }
                Place::Checkpoint(_) | Place::Stopped => None,
            };
            let stored = Stored {
                version: VERSION,
                summary: Summary { created: SystemTime::now(), stored_bytes },
                description: description.clone(),
                trailers,
                extents: layers.memory.iter().flat_map(|it| it.extents.clone()).collect(),
                disk_files: layers.disk.len(),
                unused,
            };
            let mut file = self.create(DESCRIPTION)?;
            file.write_all(&serde_json::to_vec(&stored)?)?;
            file.sync_all()?;
            File::open(&self.path)?.sync_all()?;
            fs::rename(&self.path, &target)?;
            if let Err(error) = self.states.0.handle.sync_all() {
                let _ = fs::rename(&target, &self.path);
                return Err(error);
            }
            Ok(stored.summary)
        };
        let published: io::Result<Summary> = publish();
        published.during(|| self.states.writing())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        // NFS cannot remove a directory that holds an open file.
        self.new_files.clear();
        let _ = fs::remove_dir_all(&self.path);
    }
}

fn memory_name(index: usize) -> String {
    format!("memory.{index}")
}

fn disk_name(index: usize) -> String {
    format!("disk.{index}.qcow2")
}

/// A disk needs no such check, because each of its layers names the one below.
fn trailer(memory: &File, manifest: &Manifest) -> io::Result<Vec<u8>> {
    let mut bytes = [0; 64];
    let len = memory.read_at(&mut bytes, manifest.memory_mib << 20)?;
    Ok(bytes[..len].into())
}

fn identity(path: &Path) -> io::Result<FileIdentity> {
    path.metadata().map(|it| (it.ino(), it.ctime(), it.ctime_nsec()))
}

fn link(file: &File, path: &Path) -> io::Result<()> {
    let source = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(rustix::fs::linkat(CWD, source, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

fn remove_all(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn names_in(path: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(path)? {
        names.extend(entry?.file_name().into_string());
    }
    Ok(names)
}
