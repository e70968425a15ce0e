//! What each virtio device needs from the host. A snapshot cannot hold any of it.

use std::fs::File;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;

use calve_devices::config::DeviceConfig;
use calve_devices::virtio::{Link, VsockConnector};
use calve_memory::DiskStream;

/// One virtio device of a [`VmConfig`](crate::VmConfig).
#[derive(Debug)]
pub struct Device {
    /// Its settings. The paths and the tap's name in them are taken from `resource`.
    pub config: DeviceConfig,
    /// Its files or sockets.
    pub resource: Resource,
}

/// The open files or sockets behind one device.
#[derive(Debug, Default)]
pub enum Resource {
    /// For a device that needs nothing.
    #[default]
    None,
    /// For a drive.
    Disk(DiskFiles),
    /// For a network interface.
    Link(Link),
    /// For the vsock device.
    Vsock(VsockSocket),
    /// For a pmem device. It must be open for writing unless the device is read-only.
    Pmem(OpenFile),
    /// For a shared directory: the connection to its file server.
    FileServer(UnixStream),
}

/// A file, and where it was found. A machine only records the path, and never opens it.
#[derive(Debug)]
pub struct OpenFile {
    /// The file.
    pub file: File,
    /// Its path.
    pub path: PathBuf,
}

/// The files of a drive.
#[derive(Debug)]
pub struct DiskFiles {
    /// The raw image or, for a copy-on-write drive, the base.
    pub image: OpenFile,
    /// What a snapshot captured over the base.
    pub layer: Option<File>,
    /// Later layers, each over the one before.
    pub increments: Vec<File>,
    /// Takes the writes to a copy-on-write drive.
    pub overlay: Option<Overlay>,
    /// Fetches the base and the layer, if they are still being downloaded.
    pub stream: Option<DiskStream>,
}

/// The file that takes the writes to a copy-on-write drive.
#[derive(Debug)]
pub struct Overlay {
    /// It is empty or, for a boot, was this drive's overlay before. If it has no name, it is never
    /// synced.
    pub file: File,
    /// The path of the file under it, for `qemu-img` to follow.
    pub backing_name: PathBuf,
}

/// The host's side of the vsock device.
#[derive(Debug)]
pub struct VsockSocket {
    /// Brings connections to the guest.
    pub listener: UnixListener,
    /// The guest's own connections go to the sockets `<path>_<port>`, and are refused without this.
    pub path: Option<PathBuf>,
    /// Makes those connections instead, for a process that cannot reach the path.
    pub connector: Option<VsockConnector>,
}
