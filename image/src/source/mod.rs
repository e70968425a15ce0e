//! The kinds of source, each read into a [`Builder`].

pub(crate) mod directory;
pub(crate) mod layers;
pub(crate) mod oci;
pub(crate) mod tar;
pub(crate) mod unpacked;

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use crate::Options;
use crate::error::{Context, invalid, quoted, too_large};
use crate::ext4::tree::{self, Kind, Node, Tree};
use crate::ext4::{self, Blocks};
use crate::stream::{tap, truncated};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

/// What a tar archive is to the file system.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// All of it. Only its end marker shows that it is complete.
    Archive,
    /// A layer, in which names that start with `.wh.` are whiteouts. Its digest shows that it is
    /// complete, and some image builders write no end marker.
    Layer,
}

/// A file system under construction.
pub(crate) struct Builder {
    tree: Tree,
    blocks: Blocks,
    /// The length of the archives that were read.
    unpacked: u64,
    /// How many pieces their sparse files have, beyond the first of each.
    pieces: u64,
    max_unpacked: u64,
}

impl Builder {
    /// Builds in the empty file `image`.
    pub(crate) fn new(image: File, options: &Options) -> Self {
        Self {
            tree: Tree::new(options.max_entries),
            blocks: ext4::data_blocks(image),
            unpacked: 0,
            pieces: 0,
            max_unpacked: options.max_unpacked_bytes,
        }
    }

    /// Adds a tar archive, and reads on to the end so that checksums around it are verified.
    pub(crate) fn unpack(&mut self, archive: &mut dyn Read, role: Role) -> io::Result<()> {
        // This is how each decompressor reports a stream that was cut.
        self.add_entries(archive, role).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => truncated(),
            _ => error,
        })
    }

    fn add_entries(&mut self, archive: &mut dyn Read, role: Role) -> io::Result<()> {
        self.tree.start_layer();
        let (mut unpacked, limit) = (self.unpacked, self.max_unpacked);
        let mut counted = tap(archive, |bytes| {
            unpacked += bytes.len() as u64;
            check_unpacked(unpacked, limit)
        });
        let mut reader = tar::Reader::new(&mut counted);
        let mut has_entries = false;
        while let Some(mut entry) = reader.next_entry()? {
            has_entries = true;
            let path = std::mem::take(&mut entry.path);
            self.add(&path, entry, &mut reader, role).with_context(|| quoted(&path))?;
        }
        if role == Role::Archive {
            reader.require_end_marker()?;
        }
        // Any file that starts with zeros looks like an empty archive, however long it is.
        if has_entries || role == Role::Layer {
            io::copy(&mut counted, &mut io::sink())?;
        }
        drop(counted);
        self.unpacked = unpacked;
        Ok(())
    }

    fn add(
        &mut self,
        path: &[u8],
        entry: tar::Entry,
        data: &mut tar::Reader,
        role: Role,
    ) -> io::Result<()> {
        let (parent, name) = tree::split(path)?;
        if let (Some(hidden), Role::Layer) = (name.strip_prefix(WHITEOUT), role) {
            if hidden.is_empty() {
                return Err(invalid("it is a whiteout that names nothing"));
            }
            return self.tree.white_out(parent, (hidden != OPAQUE).then_some(hidden));
        }
        let kind = match entry.body {
            tar::Body::HardLink(target) => return self.tree.hard_link(path, &target),
            tar::Body::Other(kind) => kind,
            tar::Body::File { size, ranges } => {
                // The header reveals a huge file before any of it is read.
                check_unpacked(self.unpacked.saturating_add(data.left()), self.max_unpacked)?;
                // Each piece of a sparse file can take a block for one byte.
                self.pieces += ranges.len().saturating_sub(1) as u64;
                check_unpacked(self.pieces * ext4::BLOCK, self.max_unpacked)?;
                Kind::File(
                    self.blocks.store(size, &ranges, &mut |piece, _| data.read_exact(piece))?,
                )
            }
        };
        self.tree.insert(path, Node { attributes: entry.attributes, kind }).map(drop)
    }

    /// Refuses an empty archive, which is what any file that starts with zeros looks like.
    pub(crate) fn require_content(&self) -> io::Result<()> {
        if self.tree.nodes().len() == 1 {
            return Err(invalid(format!("it holds no files; {}", tar::ACCEPTED)));
        }
        Ok(())
    }

    /// Returns the raw image.
    pub(crate) fn finish(self, free_bytes: u64) -> io::Result<File> {
        ext4::finish(self.tree, self.blocks, free_bytes)
    }
}

pub(crate) fn check_unpacked(bytes: u64, limit: u64) -> io::Result<()> {
    if bytes > limit {
        return Err(too_large(format!("the content takes more than {limit} bytes")));
    }
    Ok(())
}
