//! Opening the files of a layered disk, and checking that they belong together.

use std::fs::File;
use std::sync::Arc;

use crate::error::{Error, LayerDefect, Result};
use crate::file::DataFile;
use crate::header::{BackingName, HEADER_BLOCK_LEN, HeaderBlock, LayerInfo};
use crate::layer::{Layer, Stack};
use crate::layout::{Layout, REFCOUNT_TABLE_OFFSET};
use crate::map::ClusterMap;
use crate::private::PrivateLayer;
use crate::{LayerId, Supplier, sys};

/// Where a layered disk keeps its writes.
///
/// The file must be open for reading and writing, and no other disk may be using it.
#[derive(Debug)]
pub enum Top {
    /// Nowhere: the disk is read-only.
    None,
    /// In a new private layer. The file stays empty until the first change or flush.
    New {
        /// An empty file.
        file: File,
        /// The path of the topmost immutable layer, relative to this file's directory or absolute.
        /// It is stored for `qemu-img`; calve never follows it.
        backing_name: String,
    },
    /// In a private layer that was used before, whether its disk was dropped or crashed.
    Existing {
        /// The layer's file, which may still be empty.
        file: File,
        /// As for `New`. It is used only if the file has yet to be written.
        backing_name: String,
    },
}

pub(crate) struct Chain {
    /// Base first, and never empty.
    pub(crate) lower: Vec<Layer>,
    pub(crate) private: Option<PrivateLayer>,
    pub(crate) base_id: LayerId,
    /// The header of the last layer in `lower`.
    pub(crate) last_immutable: LayerInfo,
}

impl Chain {
    pub(crate) fn open(files: Vec<(File, Option<Arc<dyn Supplier>>)>, top: Top) -> Result<Self> {
        let mut lower = Vec::with_capacity(files.len());
        let (mut base, mut below) = (None, None);
        for (position, (file, supplier)) in files.into_iter().enumerate() {
            let (layer, info) = open_immutable(file, supplier, below, position)?;
            lower.push(layer);
            base = base.or(Some(info.id));
            below = Some(info);
        }
        let (Some(base_id), Some(parent)) = (base, below) else {
            return Err(Error::Invalid("a layered disk needs a base".into()));
        };
        let private = match top {
            Top::None => None,
            Top::New { file, backing_name } => {
                sys::require_empty(&file)?;
                Some(PrivateLayer::new(file, parent, BackingName::new(backing_name)?))
            }
            Top::Existing { file, backing_name } => {
                Some(reopen_private(file, parent, BackingName::new(backing_name)?, lower.len())?)
            }
        };
        Ok(Self { lower, private, base_id, last_immutable: parent })
    }

    pub(crate) fn stack(&self) -> Stack<'_> {
        Stack { lower: &self.lower, top: self.private.as_ref().map(|private| &private.layer) }
    }

    /// Fails if a copy of the disk might lack writes that were accepted.
    pub(crate) fn check_intact(&self) -> Result<()> {
        self.private.as_ref().map_or(Ok(()), |private| private.layer.file.check_intact())
    }
}

fn open_immutable(
    file: File,
    supplier: Option<Arc<dyn Supplier>>,
    below: Option<LayerInfo>,
    position: usize,
) -> Result<(Layer, LayerInfo)> {
    let len = sys::len(&file)?;
    let info = HeaderBlock::read(&file)?.decode().map_err(|defect| defect.at(position))?;
    let Some(expected) = info.immutable_len else {
        let reason = format!("({}) is a private layer, which can only be the top", info.id);
        return Err(Error::WrongLayer { position, reason });
    };
    check_link(info, below, position)?;
    if len != expected {
        let detail = format!("its file has {len} bytes, but was written with {expected}");
        return Err(LayerDefect::damaged(detail).at(position));
    }
    let layout = Layout::new(info.size);
    if len < layout.fixed_len() {
        return Err(too_short(len, position));
    }
    let map = ClusterMap::stored(layout.bounds(len), position, supplier.clone());
    Ok((Layer { file: DataFile::supplied_by(file, supplier), map }, info))
}

fn reopen_private(
    file: File,
    parent: LayerInfo,
    backing_name: BackingName,
    position: usize,
) -> Result<PrivateLayer> {
    let len = sys::len(&file)?;
    let block = HeaderBlock::read(&file)?;
    // The header is durable before anything follows it, so such a file never held a write.
    let at_most_a_header = len <= HEADER_BLOCK_LEN as u64;
    if !(at_most_a_header && block.is_blank()) {
        let info = block.decode().map_err(|defect| defect.at(position))?;
        if info.immutable_len.is_some() {
            let reason = format!("({}) is immutable, so it cannot take writes", info.id);
            return Err(Error::WrongLayer { position, reason });
        }
        check_link(info, Some(parent), position)?;
    }
    let mut private = PrivateLayer::new(file, parent, backing_name);
    if at_most_a_header {
        return Ok(private);
    }
    if len < REFCOUNT_TABLE_OFFSET {
        return Err(too_short(len, position));
    }
    private.recover(len, position)?;
    Ok(private)
}

fn too_short(len: u64, position: usize) -> Error {
    LayerDefect::damaged(format_args!("its file has {len} bytes, fewer than its tables need"))
        .at(position)
}

fn check_link(info: LayerInfo, below: Option<LayerInfo>, position: usize) -> Result<()> {
    let reason = match (info.parent, below) {
        (Some(parent), None) => format!("({}) is not a base: it lies over {parent}", info.id),
        (None, Some(below)) => {
            format!("({}) is a base, so it cannot lie over {}", info.id, below.id)
        }
        (Some(parent), Some(below)) if parent != below.id => {
            format!("was made over {parent}, but layer {} is {}", position - 1, below.id)
        }
        (_, Some(below)) if info.size != below.size => format!(
            "is a disk of {} bytes, but layer {} is one of {}",
            info.size,
            position - 1,
            below.size
        ),
        _ => return Ok(()),
    };
    Err(Error::WrongLayer { position, reason })
}
