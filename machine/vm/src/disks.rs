//! Turns a drive's files into a disk, and a raw image into a base.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use calve_devices::config::{DeviceConfig, DriveConfig};
use calve_devices::virtio::{AnyBackend, SavedBackend};
use calve_disk::{Disk, Supplier, Top};
use calve_memory::StreamedFile;
use calve_snapshot::{FilesInUse, NewFile, Role};

use crate::{DiskFiles, Error, Overlay, Result};

/// Makes the immutable base of copy-on-write drives from a raw image, which is only read.
pub fn import_disk(raw: &File, base: &Path) -> Result<()> {
    let mut files = FilesInUse::default();
    files.add("the image", raw, Role::Input)?;
    files.add_path("the base", base, Role::Output)?;
    let mode = raw.metadata().map_err(Error::during("read the image"))?.mode() & 0o444 | 0o400;
    let new = NewFile::create_with_mode(base, mode).map_err(Error::of_destination)?;
    calve_disk::import(raw, new.file()).map_err(|error| Error::of_disk("the image", error))?;
    Ok(new.publish()?)
}

pub(crate) fn open_drive(
    mut config: DriveConfig,
    files: DiskFiles,
    saved: Option<&SavedBackend>,
) -> Result<AnyBackend> {
    let DiskFiles { image, layer, increments, overlay, stream } = files;
    config.path = image.path;
    let device = DeviceConfig::Drive(config.clone());
    let mut is_scratch = false;
    let disk = if config.copy_on_write {
        let top = match overlay {
            None if config.read_only => Top::None,
            None => return Err(Error::missing(&device, "an overlay to write to")),
            Some(overlay) => {
                let top;
                (top, is_scratch) = open_overlay(&device, overlay, saved.is_some())?;
                top
            }
        };
        let mut lower = Vec::new();
        for file in [image.file].into_iter().chain(layer).chain(increments) {
            let streamed = stream.as_ref().map(|stream| stream.of(&file)).transpose();
            let streamed = streamed.map_err(Error::during("identify a disk's file"))?;
            lower.push((file, streamed.map(|it| Arc::new(PageServer(it)) as Arc<dyn Supplier>)));
        }
        Disk::supplied(lower, top)
    } else if layer.is_some() || !increments.is_empty() || overlay.is_some() {
        let problem = "is not copy-on-write, so it takes no layer and no overlay";
        return Err(Error::Config(format!("{device} {problem}")));
    } else {
        Disk::raw(image.file, config.read_only)
    };
    let disk = disk.map_err(|error| Error::of_disk(&device, error))?;
    Ok(AnyBackend::block(config, disk, is_scratch, saved)?)
}

/// Supplies a base or a layer that is arriving from a store.
struct PageServer(StreamedFile);

impl Supplier for PageServer {
    fn has(&self, range: Range<u64>) -> bool {
        self.0.has(range)
    }

    fn wait_for(&self, range: Range<u64>) {
        self.0.wait_for(range);
    }
}

/// Locks an overlay. Also returns whether it has no name, and so need never be synced.
fn open_overlay(device: &DeviceConfig, overlay: Overlay, is_clone: bool) -> Result<(Top, bool)> {
    let Overlay { file, backing_name } = overlay;
    let backing_name = backing_name.to_string_lossy().into();
    let metadata =
        file.metadata().map_err(Error::during(&format!("read the overlay of {device}")))?;
    if file.try_lock().is_err() {
        return Err(Error::Config(format!(
            "{device} has an overlay that another machine is using"
        )));
    }
    let top = if metadata.len() == 0 {
        Top::New { file, backing_name }
    } else if is_clone {
        return Err(Error::Config(format!(
            "{device} needs an empty overlay, because a clone's disk must match its snapshot's RAM"
        )));
    } else {
        Top::Existing { file, backing_name }
    };
    Ok((top, metadata.nlink() == 0))
}
