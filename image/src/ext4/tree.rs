//! The names and attributes of a file system under construction.
//!
//! Paths are resolved here as the guest would resolve them: `..` stops at the root, and symlinks
//! lead to places in the tree. No path from an image ever reaches the host.

use std::collections::BTreeMap;
use std::io;

use super::blocks::Content;
use super::xattr::Xattrs;
use crate::error::{invalid, not_found, quoted, too_large};

const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
const MAX_SYMLINKS: u32 = 40;
/// Bounds the memory that names, link targets and extended attributes take.
const MAX_TEXT: usize = 512 << 20;

pub(crate) type NodeId = usize;
pub(crate) const ROOT: NodeId = 0;

#[derive(Default)]
pub(crate) struct Attributes {
    /// Includes the setuid, setgid and sticky bits.
    pub(crate) permissions: u16,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// Seconds and nanoseconds.
    pub(crate) mtime: (i64, u32),
    pub(crate) xattrs: Xattrs,
}

pub(crate) enum Kind {
    Directory(Directory),
    File(Content),
    Symlink(Vec<u8>),
    CharDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
    Socket,
}

#[derive(Default)]
pub(crate) struct Directory {
    links: BTreeMap<Box<[u8]>, Link>,
    /// Nothing below this directory is older than this layer.
    cleared_in: u32,
}

#[derive(Clone, Copy)]
struct Link {
    node: NodeId,
    /// The last layer that made this name or put something below it.
    layer: u32,
}

pub(crate) struct Node {
    pub(crate) attributes: Attributes,
    pub(crate) kind: Kind,
}

impl Node {
    pub(crate) fn directory(permissions: u16) -> Self {
        let attributes = Attributes { permissions, ..Attributes::default() };
        Self { attributes, kind: Kind::Directory(Directory::default()) }
    }

    pub(crate) fn is_directory(&self) -> bool {
        matches!(self.kind, Kind::Directory(_))
    }

    pub(crate) fn children(&self) -> impl Iterator<Item = (&[u8], NodeId)> {
        let links =
            if let Kind::Directory(directory) = &self.kind { Some(&directory.links) } else { None };
        links.into_iter().flatten().map(|(name, link)| (&**name, link.node))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Missing {
    Fail,
    CreateDirectory,
}

pub(crate) struct Tree {
    /// A node stays here when its last name is removed. Only those that the root reaches are
    /// written.
    nodes: Vec<Node>,
    layer: u32,
    entries: u64,
    max_entries: u64,
    text: usize,
}

impl Tree {
    pub(crate) fn new(max_entries: u64) -> Self {
        Self { nodes: vec![Node::directory(0o755)], layer: 0, entries: 0, max_entries, text: 0 }
    }

    pub(crate) fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// From now on, whiteouts can hide all that the tree holds.
    pub(crate) fn start_layer(&mut self) {
        self.layer += 1;
    }

    /// Puts `node` at `path` in place of what is there, but a directory keeps a directory's
    /// content.
    pub(crate) fn insert(&mut self, path: &[u8], node: Node) -> io::Result<NodeId> {
        let target = if let Kind::Symlink(target) = &node.kind { Some(target) } else { None };
        if let Some(target) = target {
            check_path(target)?;
            if target.is_empty() {
                return Err(invalid("a symlink needs a target"));
            }
        }
        let (parent, name) = split(path)?;
        self.count(name.len() + target.map_or(0, Vec::len) + node.attributes.xattrs.size())?;
        let parent = self.resolve(parent, Missing::CreateDirectory)?;
        let old = if name.is_empty() { Some(parent) } else { self.child(parent, name) };
        let id = match old {
            Some(old) if node.is_directory() && self.nodes[old].is_directory() => {
                self.nodes[old].attributes = node.attributes;
                if name.is_empty() {
                    return Ok(old);
                }
                old
            }
            _ => self.add(node),
        };
        self.link(parent, name, id)?;
        Ok(id)
    }

    pub(crate) fn hard_link(&mut self, path: &[u8], target: &[u8]) -> io::Result<()> {
        let (parent, name) = split(target)?;
        let node = self.resolve(parent, Missing::Fail).ok().and_then(|id| self.child(id, name));
        let node = node.filter(|&node| !self.nodes[node].is_directory()).ok_or_else(|| {
            invalid(format!(
                "it is a hard link to {}, which is not an earlier file",
                quoted(target)
            ))
        })?;
        let (parent, name) = split(path)?;
        self.count(name.len())?;
        let parent = self.resolve(parent, Missing::CreateDirectory)?;
        self.link(parent, name, node)
    }

    /// Hides what earlier layers put at `name` in the directory `parent`, or without a name, all
    /// that they put in that directory. What the present layer made stays, whichever came first.
    pub(crate) fn white_out(&mut self, parent: &[u8], name: Option<&[u8]>) -> io::Result<()> {
        self.count(0)?;
        let layer = self.layer;
        let Ok(mut top) = self.resolve(parent, Missing::Fail) else { return Ok(()) };
        if let Some(name) = name {
            let Kind::Directory(directory) = &mut self.nodes[top].kind else { return Ok(()) };
            match directory.links.get(name) {
                Some(link) if link.layer == layer => top = link.node,
                _ => {
                    directory.links.remove(name);
                    return Ok(());
                }
            }
        }
        let mut pending = vec![top];
        while let Some(id) = pending.pop() {
            if let Kind::Directory(directory) = &mut self.nodes[id].kind
                && directory.cleared_in < layer
            {
                directory.cleared_in = layer;
                directory.links.retain(|_, link| link.layer == layer);
                pending.extend(directory.links.values().map(|link| link.node));
            }
        }
        Ok(())
    }

    /// The regular file at `path`, after following every symlink.
    pub(crate) fn file(&mut self, path: &[u8]) -> io::Result<&Content> {
        let id = self.resolve(path, Missing::Fail)?;
        match &self.nodes[id].kind {
            Kind::File(content) => Ok(content),
            _ => Err(invalid("it is not a regular file")),
        }
    }

    /// Adds `lost+found`, whose absence `e2fsck` reports as an error.
    pub(crate) fn add_lost_and_found(&mut self) -> io::Result<()> {
        const NAME: &[u8] = b"lost+found";
        if self.child(ROOT, NAME).is_some_and(|id| self.nodes[id].is_directory()) {
            return Ok(());
        }
        let id = self.add(Node::directory(0o700));
        self.link(ROOT, NAME, id)
    }

    fn resolve(&mut self, path: &[u8], missing: Missing) -> io::Result<NodeId> {
        let mut trail = Vec::new();
        let mut symlinks_left = MAX_SYMLINKS;
        self.walk(path, missing, &mut trail, &mut symlinks_left)?;
        Ok(trail.pop().unwrap_or(ROOT))
    }

    /// Follows `path` from the end of `trail`, which lists the nodes on the way down from the root.
    fn walk(
        &mut self,
        path: &[u8],
        missing: Missing,
        trail: &mut Vec<NodeId>,
        symlinks_left: &mut u32,
    ) -> io::Result<()> {
        if path.starts_with(b"/") {
            trail.clear();
        }
        for name in path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")) {
            if name == b".." {
                trail.pop();
                continue;
            }
            let parent = trail.last().copied().unwrap_or(ROOT);
            let id = match self.child(parent, name) {
                Some(id) => id,
                None if missing == Missing::Fail => return Err(not_found("it is missing")),
                None => {
                    self.count(name.len())?;
                    self.add(Node::directory(0o755))
                }
            };
            if let Kind::Symlink(target) = &self.nodes[id].kind {
                *symlinks_left = symlinks_left
                    .checked_sub(1)
                    .ok_or_else(|| invalid("its path leads through a loop of symlinks"))?;
                self.walk(&target.clone(), missing, trail, symlinks_left)?;
                continue;
            }
            if missing == Missing::CreateDirectory {
                self.link(parent, name, id)?;
            }
            trail.push(id);
        }
        Ok(())
    }

    pub(crate) fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        let Kind::Directory(directory) = &self.nodes[parent].kind else { return None };
        directory.links.get(name).map(|link| link.node)
    }

    fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn link(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> io::Result<()> {
        let Kind::Directory(directory) = &mut self.nodes[parent].kind else {
            return Err(invalid("its path leads through something that is not a directory"));
        };
        let link = Link { node, layer: self.layer };
        match directory.links.get_mut(name) {
            Some(old) => *old = link,
            None if name.is_empty() => return Err(invalid("only a directory can have this path")),
            None if name.len() > MAX_NAME => {
                return Err(too_large(format!("a name is longer than {MAX_NAME} bytes")));
            }
            None => drop(directory.links.insert(name.into(), link)),
        }
        Ok(())
    }

    fn count(&mut self, text: usize) -> io::Result<()> {
        self.entries += 1;
        self.text += text;
        if self.entries > self.max_entries {
            return Err(too_many_entries(self.max_entries));
        }
        if self.text > MAX_TEXT {
            let limit = MAX_TEXT >> 20;
            return Err(too_large(format!("names and attributes take more than {limit} MiB")));
        }
        Ok(())
    }
}

pub(crate) fn too_many_entries(limit: u64) -> io::Error {
    too_large(format!("there are more than {limit} entries"))
}

/// Splits off the last name. It is empty if the path ends in `.` or `..`, or is the root.
pub(crate) fn split(mut path: &[u8]) -> io::Result<(&[u8], &[u8])> {
    check_path(path)?;
    while let Some(shorter) = path.strip_suffix(b"/") {
        path = shorter;
    }
    let start = path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    Ok(match path.split_at(start) {
        (_, b"." | b"..") => (path, b""),
        parts => parts,
    })
}

fn check_path(path: &[u8]) -> io::Result<()> {
    if path.len() > MAX_PATH {
        return Err(too_large(format!("a path is longer than {MAX_PATH} bytes")));
    }
    if path.contains(&0) {
        return Err(invalid("a path has a zero byte in it"));
    }
    Ok(())
}
