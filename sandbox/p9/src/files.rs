//! A share as both protocols see it: its nodes, its open files and their locks.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use rustix::fs::{self, FileType, FlockOperation, OFlags, RawDir, SeekFrom, Statx};
use rustix::io::{self, Errno, ReadWriteFlags, Result};

use super::locks::{self, Lock, Locks};
use super::nodes::{NodeId, Nodes};
use super::tree::{self, Changes, Directory, Name, Tree};

pub(super) type HandleId = u64;

/// Each lock takes memory in the host's kernel too.
const MAX_LOCKS_ON_FILE: usize = 4096;
const MAX_LOCKS: usize = 16384;
/// SQLite shares its write-ahead log's index by mapping this file, which only one kernel can do
/// safely. Locking the whole file makes other guests wait.
const SHARED_MEMORY_SUFFIX: &[u8] = b"-shm";

/// How many fds the guest may have the server hold.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) open_files: usize,
    pub(super) idle_nodes: usize,
}

/// An open file or directory.
pub(super) struct Handle {
    pub(super) node: NodeId,
    /// Its access mode and `O_APPEND`, which the host's file never has.
    pub(super) flags: OFlags,
    /// In a clone that could not reopen the file, the error that every use of it gets.
    pub(super) file: Result<Rc<OwnedFd>>,
    pub(super) flock: Option<Flock>,
}

/// A lock on a whole file, as `flock` takes it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flock {
    Shared,
    Exclusive,
}

impl Flock {
    pub(super) fn new(is_exclusive: bool) -> Self {
        if is_exclusive { Self::Exclusive } else { Self::Shared }
    }
}

/// An entry of a directory.
pub(super) struct Entry<'a> {
    pub(super) inode: u64,
    pub(super) kind: FileType,
    /// The offset of the next entry.
    pub(super) next_offset: u64,
    pub(super) name: &'a [u8],
}

impl Entry<'_> {
    /// Its `d_type`.
    pub(super) fn type_code(&self) -> u32 {
        if self.kind == FileType::Unknown { 0 } else { self.kind.as_raw_mode() >> 12 }
    }
}

pub(super) struct Files {
    pub(super) tree: Tree,
    pub(super) nodes: Nodes,
    pub(super) handles: BTreeMap<HandleId, Handle>,
    pub(super) locks: BTreeMap<NodeId, Locks>,
    pub(super) next_handle: HandleId,
    pub(super) limits: Limits,
    /// The share holds one file, which the guest has mounted and never looks up again.
    pub(super) is_one_file: bool,
}

impl Files {
    pub(super) fn new(tree: Tree, limits: Limits) -> Result<Self> {
        let nodes = Nodes::new(&tree, limits.idle_nodes)?;
        Ok(Self {
            tree,
            nodes,
            handles: [].into(),
            locks: [].into(),
            next_handle: 1,
            limits,
            is_one_file: false,
        })
    }

    /// Drops every node, handle and lock.
    pub(super) fn clear(&mut self) -> Result<()> {
        self.nodes = Nodes::new(&self.tree, self.limits.idle_nodes)?;
        self.handles.clear();
        self.locks.clear();
        Ok(())
    }

    pub(super) fn node_file(&mut self, node: NodeId) -> Result<Rc<OwnedFd>> {
        self.nodes.file(&self.tree, node)
    }

    pub(super) fn directory(&mut self, node: NodeId) -> Result<Directory> {
        self.nodes.directory(&self.tree, node)
    }

    pub(super) fn stat(&mut self, node: NodeId) -> Result<Statx> {
        tree::stat(self.node_file(node)?)
    }

    /// Adds one to the node's lookup count.
    pub(super) fn look_up(
        &mut self,
        parent: &Directory,
        name: Name<'_>,
    ) -> Result<(NodeId, Statx)> {
        let found = self.tree.look_up(parent, name)?;
        let stat = found.stat;
        Ok((self.nodes.add(&self.tree, found)?, stat))
    }

    pub(super) fn forget(&mut self, node: NodeId, lookups: u64) {
        self.nodes.forget(&self.tree, node, lookups);
    }

    /// Changes a node, through its handle if one is given.
    pub(super) fn change(
        &mut self,
        node: NodeId,
        handle: Option<HandleId>,
        changes: &Changes,
    ) -> Result<()> {
        let file = match handle {
            Some(handle) => self.file(handle)?,
            None => self.node_file(node)?,
        };
        if self.nodes.get(node)?.kind == FileType::Directory {
            self.directory(node)?;
        }
        self.tree.change(&file, changes)
    }

    fn check_handle_limit(&self) -> Result<()> {
        if self.handles.len() >= self.limits.open_files || self.next_handle == u64::MAX {
            return Err(Errno::MFILE);
        }
        Ok(())
    }

    pub(super) fn open(&mut self, node: NodeId, flags: OFlags) -> Result<HandleId> {
        self.check_handle_limit()?;
        let path_fd = self.node_file(node)?;
        let file = self.tree.open(&path_fd, flags)?;
        Ok(self.add_handle(node, flags, file))
    }

    /// Opens the file of that name, and creates it if it is missing. It counts as a lookup too.
    pub(super) fn create(
        &mut self,
        parent: &Directory,
        name: Option<Name<'_>>,
        flags: OFlags,
        mode: u32,
    ) -> Result<(NodeId, HandleId)> {
        self.check_handle_limit()?;
        let (found, file) = match (self.tree.create(parent, name, flags, mode), name) {
            // Another guest created it first. If it is not a regular file, `ESTALE` has Linux
            // retry.
            (Err(Errno::EXIST), Some(name)) if !flags.contains(OFlags::EXCL) => {
                let found = self.tree.look_up(parent, name).ok();
                let found = found.filter(|found| tree::kind(&found.stat) == FileType::RegularFile);
                let found = found.ok_or(Errno::STALE)?;
                let file = self.tree.open(&found.file, flags)?;
                (found, file)
            }
            (created, _) => created?,
        };
        let node = self.nodes.add(&self.tree, found)?;
        Ok((node, self.add_handle(node, flags, file)))
    }

    fn add_handle(&mut self, node: NodeId, flags: OFlags, file: OwnedFd) -> HandleId {
        let id = self.next_handle;
        self.next_handle += 1;
        self.insert_handle(id, node, flags, Ok(file));
        id
    }

    pub(super) fn insert_handle(
        &mut self,
        id: HandleId,
        node: NodeId,
        flags: OFlags,
        file: Result<OwnedFd>,
    ) {
        let flags = flags & (OFlags::ACCMODE | OFlags::APPEND);
        self.close(id);
        self.nodes.count_open(&self.tree, node, 1);
        self.handles.insert(id, Handle { node, flags, file: file.map(Rc::new), flock: None });
    }

    pub(super) fn close(&mut self, id: HandleId) {
        let _ = self.flock(id, None);
        self.unlock(&Lock::whole_file(id), |held| held.handle == id);
        if let Some(handle) = self.handles.remove(&id) {
            self.nodes.count_open(&self.tree, handle.node, -1);
        }
    }

    /// A clone has no handle for a file that it could not find again.
    pub(super) fn handle(&self, id: HandleId) -> Result<&Handle> {
        self.handles.get(&id).ok_or(Errno::STALE)
    }

    pub(super) fn file(&self, id: HandleId) -> Result<Rc<OwnedFd>> {
        self.handle(id)?.file.clone()
    }

    pub(super) fn read(&self, id: HandleId, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut data = vec![0; len];
        let count = io::pread(self.file(id)?, &mut data, offset)?;
        data.truncate(count);
        Ok(data)
    }

    pub(super) fn mark_mapped(&mut self, id: HandleId) -> Result<()> {
        let node = self.handle(id)?.node;
        self.nodes.get(node).map(|node| node.is_mapped = true)
    }

    /// With no offset it appends atomically.
    pub(super) fn write(&self, id: HandleId, offset: Option<u64>, data: &[u8]) -> Result<usize> {
        let file = self.file(id)?;
        match offset {
            Some(offset) => io::pwrite(file, data, offset),
            None => io::pwritev2(file, &[IoSlice::new(data)], 0, ReadWriteFlags::APPEND),
        }
    }

    /// As many of a directory's entries from `offset` on as fit in `len` bytes.
    pub(super) fn list(
        &mut self,
        id: HandleId,
        offset: u64,
        len: usize,
        encode: impl Fn(Entry<'_>) -> Vec<u8>,
    ) -> Result<Vec<u8>> {
        let file = self.file(id)?;
        self.directory(self.handle(id)?.node)?;
        let device = tree::device(&tree::stat(&file)?);
        fs::seek(&file, SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); 8 << 10];
        let (mut entries, mut listed) = (RawDir::new(&file, &mut buffer), Vec::new());
        while let Some(entry) = entries.next().transpose()? {
            let record = encode(Entry {
                inode: self.tree.inode_number(device, entry.ino()),
                kind: entry.file_type(),
                next_offset: entry.next_entry_cookie(),
                name: entry.file_name().to_bytes(),
            });
            if listed.len() + record.len() > len {
                break;
            }
            listed.extend(record);
        }
        Ok(listed)
    }

    /// Takes or releases a handle's `flock`, without waiting.
    pub(super) fn flock(&mut self, id: HandleId, lock: Option<Flock>) -> Result<()> {
        let had_lock = self.handles.get_mut(&id).and_then(|handle| handle.flock.take()).is_some();
        let operation = match lock {
            Some(Flock::Exclusive) => FlockOperation::NonBlockingLockExclusive,
            Some(Flock::Shared) => FlockOperation::NonBlockingLockShared,
            None if had_lock => FlockOperation::Unlock,
            None => return Ok(()),
        };
        // As on any file system, a change that fails leaves no lock.
        fs::flock(self.file(id)?, operation)?;
        self.handles.entry(id).and_modify(|handle| handle.flock = lock);
        Ok(())
    }

    fn locks_of(&self, id: HandleId) -> Option<&Locks> {
        self.locks.get(&self.handles.get(&id)?.node)
    }

    /// A conflicting lock that this guest holds.
    pub(super) fn conflict_in_guest(&self, wanted: &Lock) -> Option<Lock> {
        self.locks_of(wanted.handle)?.conflict_in_guest(wanted)
    }

    /// A conflicting lock that another guest or the host holds.
    pub(super) fn conflict_on_host(&self, wanted: &Lock) -> Result<Option<Lock>> {
        let file = self.file(wanted.handle)?;
        locks::conflict_on_host(
            self.locks_of(wanted.handle).map_or(&file, |locks| &locks.host),
            wanted,
        )
    }

    /// Takes a lock on a range, without waiting.
    pub(super) fn lock(&mut self, lock: Lock) -> Result<()> {
        let file = self.file(lock.handle)?;
        let &Handle { node, flags, .. } = self.handle(lock.handle)?;
        let count: usize = self.locks.values().map(|locks| locks.held.len()).sum();
        if count >= MAX_LOCKS {
            return Err(Errno::NOLCK);
        }
        let is_writable = flags.intersects(OFlags::ACCMODE);
        // The locks outlive this handle, so they get their own open file. If the file's mode
        // forbids opening it again, they get a duplicate of this fd.
        let reopen = || {
            let access = if is_writable { OFlags::RDWR } else { OFlags::RDONLY };
            let reopened = self.tree.open(&file, access);
            reopened.or_else(|_| io::fcntl_dupfd_cloexec(&file, 0)).map_err(|_| Errno::NOLCK)
        };
        let mut locks = match self.locks.remove(&node) {
            Some(locks) => locks,
            None => {
                let path = self.tree.path_of(&file).unwrap_or_default();
                let is_whole = path.as_os_str().as_bytes().ends_with(SHARED_MEMORY_SUFFIX);
                Locks::new(reopen()?, is_writable, is_whole)
            }
        };
        let mut take = || {
            if locks.held.len() >= MAX_LOCKS_ON_FILE {
                return Err(Errno::NOLCK);
            }
            if is_writable && !locks.is_writable {
                locks.move_to_writable(reopen()?)?;
            }
            locks.take(lock)
        };
        let outcome = take();
        if !locks.held.is_empty() {
            self.locks.insert(node, locks);
        }
        outcome
    }

    /// Releases `range` from the selected locks on the file of `range`'s handle.
    pub(super) fn unlock(&mut self, range: &Lock, is_selected: impl Fn(&Lock) -> bool) {
        let Ok(&Handle { node, .. }) = self.handle(range.handle) else { return };
        let Some(locks) = self.locks.get_mut(&node) else { return };
        locks.release(range, is_selected);
        if locks.held.is_empty() {
            self.locks.remove(&node);
        }
    }
}
