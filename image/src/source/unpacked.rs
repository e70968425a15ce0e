//! The files of layers and archives, for a build to look up and copy. None reaches the host's own
//! file system.

use std::io::{self, Read};
use std::ops::Range;

use super::{Builder, Role, check_unpacked, tar};
use crate::error::{Context, not_found};
use crate::ext4::tree::{Attributes, Kind, Node, NodeId, ROOT, too_many_entries};
use crate::stream::{decompress, read_up_to, tap, truncated};
use crate::{Cache, Error, Layer, Options, Phase, Progress};

/// What a file is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// A directory.
    Directory,
    /// A regular file of this size.
    File(u64),
    /// A symlink with this target.
    Symlink(Vec<u8>),
    /// Only in an archive: another name for the earlier entry with this path.
    HardLink(Vec<u8>),
    /// A character device with this major and minor number.
    CharDevice(u32, u32),
    /// A block device with this major and minor number.
    BlockDevice(u32, u32),
    /// A FIFO.
    Fifo,
}

/// The description of a file.
#[derive(Clone, Debug)]
pub struct FileInfo {
    /// What it is.
    pub kind: FileKind,
    /// Its permissions, with the setuid, setgid and sticky bits.
    pub permissions: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was modified, in seconds.
    pub mtime: i64,
    /// The names and values of its extended attributes.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl FileInfo {
    fn new(kind: FileKind, attributes: &Attributes) -> Self {
        let Attributes { permissions, uid, gid, mtime, ref xattrs } = *attributes;
        let (permissions, xattrs) = (permissions.into(), xattrs.to_list());
        Self { kind, permissions, uid, gid, mtime: mtime.0, xattrs }
    }
}

fn kind_of(kind: &Kind) -> FileKind {
    match kind {
        Kind::Directory(_) => FileKind::Directory,
        Kind::File(content) => FileKind::File(content.size),
        Kind::Symlink(target) => FileKind::Symlink(target.clone()),
        &Kind::CharDevice(major, minor) => FileKind::CharDevice(major, minor),
        &Kind::BlockDevice(major, minor) => FileKind::BlockDevice(major, minor),
        // No archive can hold a socket.
        Kind::Fifo | Kind::Socket => FileKind::Fifo,
    }
}

/// The file system that some layers make. Its paths start from its root, and no symlink in them is
/// followed.
pub struct Unpacked {
    pub(crate) builder: Builder,
    layer_count: usize,
}

impl Unpacked {
    /// One with no layers yet, which keeps its data on the cache's disk.
    pub fn new(cache: &Cache, options: &Options) -> Result<Self, Error> {
        Self::create(cache, options).map_err(|cause| Error::new("unpack layers".into(), cause))
    }

    /// Makes it the file system of `layers`, which must begin with those that it has.
    pub fn extend_to(&mut self, layers: &[Layer], progress: &mut Progress) -> Result<(), Error> {
        self.add_layers(layers, progress).map_err(|cause| Error::new("unpack layers".into(), cause))
    }

    /// Describes a file, and gives a number that only its hard links share.
    pub fn stat(&self, path: &[u8]) -> Option<(FileInfo, u64)> {
        let (id, node) = self.find(path)?;
        Some((FileInfo::new(kind_of(&node.kind), &node.attributes), id as u64))
    }

    /// The names in a directory, in order.
    pub fn names(&self, path: &[u8]) -> Vec<Vec<u8>> {
        let children = self.find(path).into_iter().flat_map(|(_, node)| node.children());
        children.map(|(name, _)| name.into()).collect()
    }

    /// The content of a regular file.
    pub fn open(&self, path: &[u8]) -> io::Result<impl Read + use<>> {
        match self.find(path) {
            Some((_, Node { kind: Kind::File(content), .. })) => {
                self.builder.blocks.reader(content.clone())
            }
            _ => Err(not_found("there is no such regular file")),
        }
    }

    pub(crate) fn create(cache: &Cache, options: &Options) -> io::Result<Self> {
        Ok(Self { builder: Builder::new(cache.scratch_file()?, options), layer_count: 0 })
    }

    pub(crate) fn add_layers(&mut self, all: &[Layer], progress: &mut Progress) -> io::Result<()> {
        let layers = &all[self.layer_count..];
        let (mut done, total) = (0, layers.iter().map(Layer::size).sum());
        for layer in layers {
            let mut stored = tap(layer.open()?, |bytes| {
                done += bytes.len() as u64;
                progress(Phase::Unpack, done, total);
                Ok(())
            });
            decompress(&mut stored)
                .and_then(|mut archive| self.builder.unpack(&mut archive, Role::Layer))
                .with_context(|| format!("layer {}", layer.id.digest))?;
            self.layer_count += 1;
        }
        Ok(())
    }

    fn find(&self, path: &[u8]) -> Option<(NodeId, &Node)> {
        let tree = &self.builder.tree;
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let id = names.try_fold(ROOT, |parent, name| tree.child(parent, name))?;
        Some((id, &tree.nodes()[id]))
    }
}

/// Gets an archive's entry: its path, its description and its content.
pub type Visit<'a> = dyn FnMut(&[u8], FileInfo, &mut dyn Read) -> io::Result<()> + 'a;

/// If `source` is a tar archive, plain or compressed with gzip, xz or zstd, calls `visit` with each
/// of its entries. Returns whether it is one.
pub fn read_archive(
    source: &mut dyn Read,
    options: &Options,
    visit: &mut Visit,
) -> io::Result<bool> {
    let mut plain = decompress(source)?;
    let Some(start) = read_up_to(&mut plain, 512).ok().filter(|start| tar::is_header(start)) else {
        return Ok(false);
    };
    let mut unpacked = 0;
    let mut archive = tap(start.chain(plain), |bytes| {
        unpacked += bytes.len() as u64;
        check_unpacked(unpacked, options.max_unpacked_bytes)
    });
    let (mut reader, mut count) = (tar::Reader::new(&mut archive), 0);
    while let Some(tar::Entry { path, attributes, body }) = reader.next_entry()? {
        count += 1;
        if count > options.max_entries {
            return Err(too_many_entries(options.max_entries));
        }
        let (kind, size, ranges) = match body {
            tar::Body::File { size, ranges } => (FileKind::File(size), size, ranges),
            tar::Body::HardLink(target) => (FileKind::HardLink(target), 0, Vec::new()),
            tar::Body::Other(kind) => (kind_of(&kind), 0, Vec::new()),
        };
        check_unpacked(size, options.max_unpacked_bytes)?;
        let mut content = Filled { data: &mut reader, ranges: &ranges, offset: 0, size };
        visit(&path, FileInfo::new(kind, &attributes), &mut content)?;
    }
    reader.require_end_marker()?;
    // A compressed stream ends with its checksum.
    io::copy(&mut archive, &mut io::sink())?;
    Ok(true)
}

/// A file of which only `ranges` are stored, with zeros in its holes.
struct Filled<'a> {
    data: &'a mut dyn Read,
    ranges: &'a [Range<u64>],
    offset: u64,
    size: u64,
}

impl Read for Filled<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.ranges = &self.ranges[self.ranges.partition_point(|range| range.end <= self.offset)..];
        let next = self.ranges.first().cloned().unwrap_or(self.size..self.size);
        let is_hole = self.offset < next.start;
        let end = if is_hole { next.start } else { next.end };
        let len = (end - self.offset).min(buffer.len() as u64) as usize;
        if is_hole {
            buffer[..len].fill(0);
        } else {
            self.data.read_exact(&mut buffer[..len]).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => truncated(),
                _ => error,
            })?;
        }
        self.offset += len as u64;
        Ok(len)
    }
}
