//! Opens the files and sockets behind a device, from the names that a client gave.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use calve_snapshot::backing_name;
use calve_vm::{DiskFiles, DriveConfig, Link, OpenFile, Overlay, Resource, Tap, VsockSocket};
use rustix::fs::OFlags;

use crate::fault::{Fault, InField, Result};
use crate::files::{listen, open, open_private, open_with, scratch_file};

/// How many network interfaces a jailed VMM can have.
const TAPS_IN_JAIL: usize = 8;

/// Where taps come from.
#[derive(Debug, Default)]
pub struct Taps {
    /// In a jail, fds of `/dev/net/tun` that were opened outside it.
    reserved: Option<Vec<OwnedFd>>,
}

impl Taps {
    /// For a VMM that is about to lose sight of `/dev`. Call it in the guest's network namespace.
    pub fn reserve() -> Self {
        let open =
            |_| File::options().read(true).write(true).open("/dev/net/tun").map(OwnedFd::from).ok();
        Self { reserved: Some((0..TAPS_IN_JAIL).map_while(open).collect()) }
    }

    /// Refuses every tap.
    #[cfg(test)]
    pub(crate) fn none() -> Self {
        Self { reserved: Some(Vec::new()) }
    }

    /// Closes what is left, once no interface can be added.
    pub(crate) fn release(&mut self) {
        self.reserved.iter_mut().for_each(Vec::clear);
    }

    pub(super) fn open(&mut self, name: &str) -> Result<Resource> {
        let tap = self
            .attach(name)
            .map_err(|error| Fault::cannot(&format!("attach to the tap {name:?}"), error))
            .in_field("host_dev_name")?;
        Ok(Resource::Link(Link::Tap(tap)))
    }

    fn attach(&mut self, name: &str) -> io::Result<Tap> {
        let Some(reserved) = &mut self.reserved else { return Tap::open(name) };
        let Some(tun) = reserved.last() else {
            return Err(io::Error::other(format!(
                "the host has no /dev/net/tun, or this jail has used up its {TAPS_IN_JAIL} taps"
            )));
        };
        let tap = Tap::attach(tun.as_fd(), name)?;
        reserved.pop();
        Ok(tap)
    }
}

/// Opens a drive's files. A missing overlay is created. A writable copy-on-write drive that is
/// given none gets one with no name.
pub fn open_disk(
    config: &DriveConfig,
    image_path: &Path,
    layer_path: Option<&Path>,
    overlay_path: Option<&Path>,
) -> Result<Resource> {
    let is_written = !config.read_only && !config.copy_on_write;
    let access = if is_written { OFlags::RDWR } else { OFlags::RDONLY };
    let file = open_with("disk", image_path, access).in_field("path_on_host")?;
    let layer =
        layer_path.map(|path| open("disk layer", path)).transpose().in_field("layer_path")?;
    let below = layer_path.unwrap_or(image_path);
    let overlay = match overlay_path {
        Some(path) => {
            let file = open_private("overlay", path).in_field("overlay_path")?;
            Some(Overlay { file, backing_name: backing_name(path, below) })
        }
        None if config.copy_on_write && !config.read_only => {
            Some(Overlay { file: scratch_file()?, backing_name: below.into() })
        }
        None => None,
    };
    let image = OpenFile { file, path: image_path.into() };
    Ok(Resource::Disk(DiskFiles { image, layer, increments: Vec::new(), overlay, stream: None }))
}

/// Creates the vsock listener.
pub fn open_vsock(path: &Path) -> Result<Resource> {
    let listener = listen(path).in_field("uds_path")?;
    Ok(Resource::Vsock(VsockSocket { listener, path: Some(path.into()), connector: None }))
}

/// Duplicates the fds of a resource that this crate has opened.
pub(super) fn try_clone(resource: &Resource) -> io::Result<Resource> {
    let clone_file = |OpenFile { file, path }: &OpenFile| {
        file.try_clone().map(|file| OpenFile { file, path: path.clone() })
    };
    let clone_overlay = |Overlay { file, backing_name }: &Overlay| {
        file.try_clone().map(|file| Overlay { file, backing_name: backing_name.clone() })
    };
    Ok(match resource {
        Resource::None => Resource::None,
        Resource::Disk(files) => Resource::Disk(DiskFiles {
            image: clone_file(&files.image)?,
            layer: files.layer.as_ref().map(File::try_clone).transpose()?,
            increments: files.increments.iter().map(File::try_clone).collect::<io::Result<_>>()?,
            overlay: files.overlay.as_ref().map(clone_overlay).transpose()?,
            stream: files.stream.clone(),
        }),
        Resource::Link(Link::Tap(tap)) => Resource::Link(Link::Tap(tap.try_clone()?)),
        Resource::Vsock(VsockSocket { listener, path, .. }) => Resource::Vsock(VsockSocket {
            listener: listener.try_clone()?,
            path: path.clone(),
            connector: None,
        }),
        Resource::Pmem(file) => Resource::Pmem(clone_file(file)?),
        // Only a sandbox has these.
        Resource::Link(_) | Resource::FileServer(_) => {
            return Err(io::ErrorKind::Unsupported.into());
        }
    })
}
