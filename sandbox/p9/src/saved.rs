//! What a snapshot holds of a share's files, and how a clone reopens them.
//!
//! A snapshot has paths, because a clone may run on another host or be given another directory. A
//! clone gets a file only if it can safely keep using it. Otherwise the guest's id for it is stale.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use calve_agent::SHARED_FILE_NAME;
use rustix::fs::{FileType, OFlags, Statx};
use rustix::io::{Errno, Result};

use super::files::{Files, Flock, HandleId};
use super::locks::Lock;
use super::nodes::{NodeId, ROOT};
use super::tree::{self, Identity};
use super::wire::{Body, Fields};

/// Bounds the saved nodes with their handles and locks. The least recently used are left out.
const MAX_LEN: usize = 1 << 20;

/// A file's size and modification time, which show whether it has changed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Version {
    size: u64,
    seconds: u64,
    nanoseconds: u64,
}

impl Version {
    fn of(stat: &Statx) -> Self {
        let time = stat.stx_mtime;
        Self { size: stat.stx_size, seconds: time.tv_sec as u64, nanoseconds: time.tv_nsec.into() }
    }

    pub(super) fn read(fields: &mut Fields<'_>) -> Result<Self> {
        let [size, seconds, nanoseconds] = fields.u64s()?;
        Ok(Self { size, seconds, nanoseconds })
    }

    fn write(self, body: Body) -> Body {
        body.u64s(&[self.size, self.seconds, self.nanoseconds])
    }
}

pub(super) struct SavedHandle {
    pub(super) id: HandleId,
    pub(super) flags: OFlags,
    pub(super) flock: Option<Flock>,
    pub(super) is_broken: bool,
}

#[derive(Default)]
pub(super) struct SavedNode {
    pub(super) id: NodeId,
    pub(super) path: PathBuf,
    /// The type bits of its mode, or 0 for any.
    pub(super) kind: u32,
    pub(super) identity: Identity,
    pub(super) version: Version,
    pub(super) lookups: u64,
    pub(super) is_mapped: bool,
    pub(super) handles: Vec<SavedHandle>,
    pub(super) locks: Vec<Lock>,
}

#[derive(Default)]
pub(super) struct SavedFiles {
    pub(super) root: Identity,
    pub(super) next_node: NodeId,
    pub(super) next_handle: HandleId,
    pub(super) nodes: Vec<SavedNode>,
}

fn write_identity(body: Body, identity: Identity) -> Body {
    body.u64s(&[identity.device, identity.inode, identity.birth])
}

fn read_identity(fields: &mut Fields<'_>) -> Result<Identity> {
    fields.u64s().map(|[device, inode, birth]| Identity { device, inode, birth })
}

impl SavedNode {
    fn write(&self) -> Body {
        let body = Body::default().u64(self.id).string(self.path.as_os_str().as_bytes());
        let body = self.version.write(write_identity(body.u32(self.kind), self.identity));
        let mut body = body.u64(self.lookups).flag(self.is_mapped).u32(self.handles.len() as u32);
        for SavedHandle { id, flags, flock, is_broken } in &self.handles {
            body = body.u64(*id).u32(flags.bits()).flag(*is_broken);
            body = body.flag(flock.is_some()).flag(*flock == Some(Flock::Exclusive));
        }
        body = body.u32(self.locks.len() as u32);
        for lock in &self.locks {
            body = body.u64s(&[lock.owner, lock.handle, lock.start, lock.end]);
            body = body.u32(lock.pid).flag(lock.is_exclusive);
        }
        body
    }

    fn read(fields: &mut Fields<'_>) -> Result<Self> {
        let mut node = Self {
            id: fields.u64()?,
            path: fields.string()?.into(),
            kind: fields.u32()?,
            identity: read_identity(fields)?,
            version: Version::read(fields)?,
            lookups: fields.u64()?,
            is_mapped: fields.flag()?,
            ..Self::default()
        };
        for _ in 0..fields.u32()? {
            let (id, flags) = (fields.u64()?, OFlags::from_bits_retain(fields.u32()?));
            let (is_broken, has_flock, is_exclusive) =
                (fields.flag()?, fields.flag()?, fields.flag()?);
            let flock = has_flock.then_some(Flock::new(is_exclusive));
            node.handles.push(SavedHandle { id, flags, flock, is_broken });
        }
        for _ in 0..fields.u32()? {
            let ([owner, handle, start, end], pid) = (fields.u64s()?, fields.u32()?);
            let is_exclusive = fields.flag()?;
            node.locks.push(Lock { owner, handle, pid, start, end, is_exclusive }.check()?);
        }
        Ok(node)
    }

    /// Whether the guest can keep using this node as the file that has its path.
    fn can_resume_with(&self, stat: &Statx, is_same_directory: bool) -> bool {
        let kind = tree::kind(stat);
        if self.kind != 0 && self.kind != kind.as_raw_mode() {
            return false;
        }
        if kind != FileType::RegularFile
            || self.handles.is_empty()
            || self.version == Version::of(stat)
        {
            return true;
        }
        let is_same_file = self.identity == Identity::of(stat);
        let flags = self.handles.iter().map(|handle| handle.flags);
        let writers: Vec<_> = flags.filter(|flags| flags.intersects(OFlags::ACCMODE)).collect();
        if writers.is_empty() {
            // A running program must not get the pages of a newer build.
            return is_same_file && !self.is_mapped;
        }
        // A file that has replaced this one must not be written at this one's offsets.
        is_same_file
            || !is_same_directory
            || writers.iter().all(|flags| flags.contains(OFlags::APPEND))
    }
}

impl SavedFiles {
    pub(super) fn read(fields: &mut Fields<'_>) -> Result<Self> {
        let (root, [next_node, next_handle]) = (read_identity(fields)?, fields.u64s()?);
        let mut nodes = Vec::new();
        while fields.flag()? {
            nodes.push(SavedNode::read(fields)?);
        }
        Ok(Self { root, next_node, next_handle, nodes })
    }
}

impl Files {
    pub(super) fn save(&self) -> Result<Body> {
        let mut handles: BTreeMap<NodeId, Vec<SavedHandle>> = BTreeMap::new();
        for (&id, handle) in &self.handles {
            let (flags, flock, is_broken) = (handle.flags, handle.flock, handle.file.is_err());
            let saved = SavedHandle { id, flags, flock, is_broken };
            handles.entry(handle.node).or_default().push(saved);
        }
        let root = Identity::of(&self.tree.root()?.stat);
        let mut body = write_identity(Body::default(), root);
        body = body.u64s(&[self.nodes.next_id, self.next_handle]);
        for (id, node) in self.nodes.by_importance() {
            // The host may have replaced a share's one file.
            let by_name = || self.is_one_file.then(|| (SHARED_FILE_NAME.into(), None));
            let Some((path, file)) = node.path_and_fd(&self.tree).or_else(by_name) else {
                continue;
            };
            let stat = file.and_then(|file| tree::stat(file).ok());
            let saved = SavedNode {
                id,
                path,
                kind: node.kind.as_raw_mode(),
                identity: stat.as_ref().map_or(node.identity(), Identity::of),
                version: stat.as_ref().map(Version::of).unwrap_or_default(),
                lookups: node.lookups,
                is_mapped: node.is_mapped,
                handles: handles.remove(&id).unwrap_or_default(),
                locks: self.locks.get(&id).map(|locks| locks.held.clone()).unwrap_or_default(),
            };
            let saved = saved.write();
            if body.0.len() + saved.0.len() > MAX_LEN {
                break;
            }
            body = body.flag(true).bytes(&saved.0);
        }
        Ok(body.flag(false))
    }

    pub(super) fn restore(&mut self, saved: SavedFiles) -> Result<()> {
        self.clear()?;
        self.nodes.next_id = saved.next_node.max(ROOT + 1);
        self.next_handle = saved.next_handle;
        let is_same_directory = saved.root == Identity::of(&self.tree.root()?.stat);
        for node in saved.nodes {
            // A node that cannot be restored is left stale.
            let _ = self.restore_node(node, is_same_directory);
        }
        Ok(())
    }

    fn restore_node(&mut self, mut saved: SavedNode, is_same_directory: bool) -> Result<()> {
        let found = self.tree.find(&saved.path)?;
        if !saved.can_resume_with(&found.stat, is_same_directory) {
            if !self.is_one_file {
                return Err(Errno::STALE);
            }
            (saved.handles, saved.locks, saved.is_mapped) = Default::default();
        }
        let is_unchanged = saved.version == Version::of(&found.stat);
        let is_same_file = saved.identity == Identity::of(&found.stat);
        if saved.id != ROOT {
            self.nodes.insert(&self.tree, saved.id, found, saved.lookups.max(1))?;
        }
        self.nodes.get(saved.id)?.is_mapped = saved.is_mapped;
        for handle in saved.handles.iter().take(self.limits.open_files - self.handles.len()) {
            let path_fd = self.node_file(saved.id)?;
            let file = if handle.is_broken {
                Err(Errno::IO)
            } else {
                self.tree.open(&path_fd, handle.flags & OFlags::ACCMODE)
            };
            self.insert_handle(handle.id, saved.id, handle.flags, file);
        }
        if saved.lookups == 0 {
            self.forget(saved.id, 1);
        }

        let has_locks =
            !saved.locks.is_empty() || saved.handles.iter().any(|handle| handle.flock.is_some());
        // What a lock guarded may have changed while nobody held the lock.
        let may_lock = is_unchanged || !is_same_file && !is_same_directory;
        if has_locks && !(may_lock && self.reacquire_locks(&saved).is_ok()) {
            for &SavedHandle { id, .. } in &saved.handles {
                self.flock(id, None)?;
                self.unlock(&Lock::whole_file(id), |_| true);
                self.handles.entry(id).and_modify(|handle| handle.file = Err(Errno::IO));
            }
        }
        Ok(())
    }

    fn reacquire_locks(&mut self, saved: &SavedNode) -> Result<()> {
        for handle in &saved.handles {
            self.flock(handle.id, handle.flock)?;
        }
        saved.locks.iter().try_for_each(|&lock| self.lock(lock))
    }
}
