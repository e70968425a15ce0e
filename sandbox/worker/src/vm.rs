//! Describes a sandbox's VM, for a boot or a restore.

use std::fs::File;
use std::io::PipeWriter;
use std::os::unix::net::{UnixListener, UnixStream};

use calve_devices::config::ShareProtocol;
use calve_memory::{DiskStream, Stream};
use calve_protocol::launch::{BootSpec, RestoreSpec, VmSource};
use calve_protocol::manifest::{INTERFACE, Manifest, ROOT_DRIVE, Share};
use calve_protocol::{During, Fd, Result};
use calve_snapshot::directory;
use calve_vm::{
    BalloonConfig, BootConfig, DebugFds, Device, DeviceConfig, DiskFiles, DriveConfig, Link,
    NetConfig, OpenFile, Overlay, Resource, Snapshot, Source, VmConfig, VsockConfig, VsockSocket,
};

/// The files and sockets behind the VM's devices.
pub(crate) struct Resources {
    pub(crate) console: PipeWriter,
    pub(crate) vsock: UnixListener,
    pub(crate) overlay: Option<File>,
    pub(crate) link: Link,
    pub(crate) shares: Vec<UnixStream>,
    pub(crate) debug: DebugFds,
}

pub(crate) fn describe(
    manifest: &Manifest,
    source: VmSource,
    stream: Option<Stream>,
    resources: Resources,
) -> Result<VmConfig> {
    let mut vsock = VsockConfig::default();
    let disks = stream.as_ref().map(Stream::disks);
    let has_new_balloon = matches!(&source, VmSource::Boot(spec) if spec.is_linux);
    let mut disk_files = Vec::from_iter(source.disk_files().into_iter().cloned()).into_iter();
    let source = match source {
        VmSource::Boot(spec) => {
            vsock.is_over_console = spec.transports.has_vsock_over_console;
            Source::Boot(boot_config(manifest, *spec)?)
        }
        VmSource::Restore(spec) => Source::Restore(open_snapshot(manifest, spec, stream)?),
    };
    let mut vm = VmConfig::new(source);
    vm.console.output = Some(resources.console.into());
    vm.debug = resources.debug;
    vm.has_exit_ports = true;

    if let Some(base) = disk_files.next() {
        vm.devices.push(root_drive(base, disk_files, resources.overlay, disks)?);
    }
    if manifest.has_interface {
        let config = DeviceConfig::Net(NetConfig::new(INTERFACE));
        vm.devices.push(Device { config, resource: Resource::Link(resources.link) });
    }
    let socket = VsockSocket { listener: resources.vsock, path: None, connector: None };
    vm.devices
        .push(Device { config: DeviceConfig::Vsock(vsock), resource: Resource::Vsock(socket) });
    for (config, server) in share_devices(manifest).zip(resources.shares) {
        vm.devices.push(Device { config, resource: Resource::FileServer(server) });
    }
    if has_new_balloon {
        let mut balloon = BalloonConfig::default();
        balloon.free_page_reporting = true;
        vm.devices
            .push(Device { config: DeviceConfig::Balloon(balloon), resource: Resource::None });
    }
    Ok(vm)
}

fn share_devices(manifest: &Manifest) -> impl Iterator<Item = DeviceConfig> {
    manifest.shares.iter().enumerate().map(|(index, share)| {
        let protocol =
            if share.is_virtio_fs { ShareProtocol::VirtioFs } else { ShareProtocol::NineP };
        DeviceConfig::Share(Share::mount_tag(index), protocol)
    })
}

fn boot_config(manifest: &Manifest, spec: BootSpec) -> Result<BootConfig> {
    Ok(BootConfig {
        reads_acpi: spec.is_linux,
        spare_slots: manifest.spare_shares,
        initrd: spec.initramfs.map(take).transpose()?.map(Into::into),
        command_line: spec.command_line,
        vcpus: manifest.vcpus,
        memory_mib: manifest.memory_mib,
        cpu: spec.cpu,
        has_pci: spec.transports.uses_pci,
        ..BootConfig::kernel(take(spec.kernel)?)
    })
}

fn open_snapshot(
    manifest: &Manifest,
    spec: RestoreSpec,
    stream: Option<Stream>,
) -> Result<Snapshot> {
    let image = spec.snapshot.memory.into_image()?;
    let read = if spec.is_saved_state { Snapshot::from_own_image } else { Snapshot::from_image };
    let mut snapshot = read(spec.snapshot.state.file(), image)?;
    let inherited = manifest.shares.len().saturating_sub(spec.new_shares.into());
    snapshot.new_devices = share_devices(manifest).skip(inherited).collect();
    if let Some(stream) = stream {
        snapshot.stream(stream);
    }
    Ok(snapshot)
}

fn root_drive(
    base: Fd,
    mut layers: impl Iterator<Item = Fd>,
    overlay: Option<File>,
    stream: Option<DiskStream>,
) -> Result<Device> {
    let mut config = DriveConfig::new(ROOT_DRIVE);
    config.copy_on_write = true;
    let base_name = || directory::disk_base(ROOT_DRIVE).into();
    let files = DiskFiles {
        image: OpenFile { file: take(base)?, path: base_name() },
        layer: layers.next().map(take).transpose()?,
        increments: layers.map(take).collect::<Result<_>>()?,
        overlay: overlay.map(|file| Overlay { file, backing_name: base_name() }),
        stream,
    };
    Ok(Device { config: DeviceConfig::Drive(config), resource: Resource::Disk(files) })
}

fn take(fd: Fd) -> Result<File> {
    fd.into_file().during(|| "duplicate an fd")
}
