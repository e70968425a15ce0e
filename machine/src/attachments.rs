//! The builder for a machine's files and sockets.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use calve_vm::{
    Console, Device, DeviceConfig, DiskFiles, GdbListener, Link, OpenFile, Overlay, Resource,
    Source, VmConfig, VsockSocket,
};

use crate::error::public;
use crate::{Error, Host, Result, Tap};

/// The host's files and sockets behind a machine's devices. A snapshot cannot hold them, so each
/// clone gets its own.
///
/// Drives and network interfaces are matched with their [`DeviceConfig`](crate::DeviceConfig) by
/// id.
#[derive(Debug, Default)]
#[must_use]
pub struct Attachments {
    console: Console,
    disks: BTreeMap<String, OpenFile>,
    layers: BTreeMap<String, File>,
    overlays: BTreeMap<String, Overlay>,
    pmem: BTreeMap<String, OpenFile>,
    taps: BTreeMap<String, Tap>,
    vsock: Option<VsockSocket>,
    has_exit_ports: bool,
    gdb: Option<GdbListener>,
}

impl Attachments {
    /// Nothing is attached: the console has no input, and its output is dropped.
    pub fn new() -> Self {
        Self::default()
    }

    /// Feeds the serial console from a pipe, socket, terminal or file, as fast as the guest reads.
    pub fn console_input(mut self, input: impl Into<OwnedFd>) -> Self {
        self.console.input = Some(input.into());
        self
    }

    /// Sends the serial console's output here. While it is full, the vCPU that writes waits.
    pub fn console_output(mut self, output: impl Into<OwnedFd>) -> Self {
        self.console.output = Some(output.into());
        self
    }

    /// Gives a drive its raw image or, if it is copy-on-write, its base, which
    /// [`import_disk`](crate::import_disk) made. `path` is where the file was found.
    ///
    /// A snapshot directory has the bases and layers of its own drives.
    pub fn disk(mut self, id: impl Into<String>, file: File, path: impl Into<PathBuf>) -> Self {
        self.disks.insert(id.into(), OpenFile { file, path: path.into() });
        self
    }

    /// Gives a copy-on-write drive the layer that a snapshot captured over its base.
    pub fn disk_layer(mut self, id: impl Into<String>, file: File) -> Self {
        self.layers.insert(id.into(), file);
        self
    }

    /// Gives a copy-on-write drive the file, open for reading and writing, that takes its writes.
    ///
    /// The file is empty or, for a boot, was this drive's overlay before. If it has no name, it is
    /// never synced. `below` is the path of the file under it, for `qemu-img` to follow.
    pub fn disk_overlay(
        mut self,
        id: impl Into<String>,
        file: File,
        below: impl Into<PathBuf>,
    ) -> Self {
        self.overlays.insert(id.into(), Overlay { file, backing_name: below.into() });
        self
    }

    /// Gives a pmem device its file, which must be open for writing unless the device is read-only.
    /// `path` is where the file was found.
    pub fn pmem(mut self, id: impl Into<String>, file: File, path: impl Into<PathBuf>) -> Self {
        self.pmem.insert(id.into(), OpenFile { file, path: path.into() });
        self
    }

    /// Connects a network interface.
    pub fn tap(mut self, id: impl Into<String>, tap: Tap) -> Self {
        self.taps.insert(id.into(), tap);
        self
    }

    /// Connects the vsock device. A client of `listener` sends `CONNECT <port>\n` and gets
    /// `OK <number>\n`. The guest's own connections go to the sockets `<path>_<port>`, and are
    /// refused if there is no path.
    pub fn vsock(self, listener: UnixListener, path: Option<PathBuf>) -> Self {
        Self { vsock: Some(VsockSocket { listener, path, connector: None }), ..self }
    }

    /// Lets the guest end the machine with [`Exit::Panic`](crate::Exit) through pvpanic, and with
    /// [`Exit::Status`](crate::Exit) by writing a byte to port 0xf4. Otherwise both are ignored.
    pub fn exit_ports(self) -> Self {
        Self { has_exit_ports: true, ..self }
    }

    /// Serves gdb's remote protocol to one client after another, on a thread of its own. With
    /// `waits`, even a resumed guest stays at its first instruction until gdb continues it.
    pub fn gdb(self, listener: UnixListener, waits: bool) -> Self {
        Self { gdb: Some(GdbListener { listener, waits }), ..self }
    }

    /// Builds a machine with these devices, and fails if an attachment is left over.
    pub(crate) fn build(
        mut self,
        host: &Host,
        mut source: Source,
        devices: Vec<DeviceConfig>,
    ) -> Result<calve_vm::Machine> {
        if let Source::Restore(snapshot) = &mut source {
            // The caller's files win over those that were found with the snapshot.
            snapshot.disk_bases.append(&mut self.disks);
            snapshot.disk_layers.append(&mut self.layers);
            self.disks = std::mem::take(&mut snapshot.disk_bases);
            self.layers = std::mem::take(&mut snapshot.disk_layers);
        }
        let mut vm = VmConfig::new(source);
        for config in devices {
            let resource = self.take_resource(&config).unwrap_or_default();
            vm.devices.push(Device { config, resource });
        }
        let leftover = self.leftover();
        vm.console = self.console;
        vm.debug.gdb = self.gdb;
        vm.has_exit_ports = self.has_exit_ports;
        // With a mistyped id, the device that lacks its attachment is the better thing to report.
        let machine = calve_vm::Machine::new(&host.inner, vm).map_err(public)?;
        match leftover {
            Some(leftover) => Err(Error::Config(format!("the machine has no use for {leftover}"))),
            None => Ok(machine),
        }
    }

    fn take_resource(&mut self, device: &DeviceConfig) -> Option<Resource> {
        Some(match device {
            DeviceConfig::Drive(drive) => Resource::Disk(DiskFiles {
                image: self.disks.remove(&drive.id)?,
                layer: self.layers.remove(&drive.id),
                increments: Vec::new(),
                overlay: self.overlays.remove(&drive.id),
                stream: None,
            }),
            DeviceConfig::Net(net) => Resource::Link(Link::Tap(self.taps.remove(&net.id)?)),
            DeviceConfig::Vsock(_) => Resource::Vsock(self.vsock.take()?),
            DeviceConfig::Pmem(pmem) => Resource::Pmem(self.pmem.remove(&pmem.id)?),
            DeviceConfig::Entropy(_) | DeviceConfig::Balloon(_) | DeviceConfig::Share(..) => {
                Resource::None
            }
        })
    }

    /// Names something that no device has taken.
    fn leftover(&self) -> Option<String> {
        let disks = self.disks.keys().chain(self.layers.keys()).chain(self.overlays.keys());
        (disks.map(|id| format!("a file for the drive {id:?}")))
            .chain(self.taps.keys().map(|id| format!("a tap for the network interface {id:?}")))
            .chain(self.pmem.keys().map(|id| format!("a file for the pmem device {id:?}")))
            .chain(self.vsock.iter().map(|_| "a vsock listener".into()))
            .next()
    }
}
