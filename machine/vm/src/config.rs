//! The description of a VM, which every front end fills in.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use calve_arch::Board;
use calve_arch::cpu::CpuConfig;
use calve_devices::virtio::metadata;
use calve_devices::{BootTimer, OutputRules};
use calve_snapshot::{FilesInUse, HugePages};

use crate::{Device, Error, Result, Snapshot, command_line};

/// All that a machine is built from.
#[derive(Debug)]
pub struct VmConfig {
    /// What it boots or is restored from.
    pub source: Source,
    /// Its virtio devices. A booted guest finds them in this order.
    ///
    /// A restored machine has the devices and the settings of its snapshot. Each takes only its
    /// resource from the entry of the same kind and id, and needs no entry if it needs no resource.
    pub devices: Vec<Device>,
    /// Its serial console.
    pub console: Console,
    /// The ways to debug its guest.
    pub debug: DebugFds,
    /// Whether the guest can end it with [`Exit::Panic`](crate::Exit) through pvpanic, and with
    /// [`Exit::Status`](crate::Exit).
    pub has_exit_ports: bool,
    /// Logs when the guest says that it has booted.
    pub boot_timer: Option<BootTimer>,
    /// Answers the guest on the network interfaces that have the metadata service.
    pub metadata: Option<Arc<dyn metadata::Server>>,
    /// The caller's own files, which no device or snapshot may overwrite.
    pub files: FilesInUse,
}

impl VmConfig {
    /// A machine with no virtio devices, and with nothing attached to its console.
    pub fn new(source: Source) -> Self {
        Self {
            source,
            devices: Vec::new(),
            console: Console::default(),
            debug: DebugFds::default(),
            has_exit_ports: false,
            boot_timer: None,
            metadata: None,
            files: FilesInUse::default(),
        }
    }
}

/// Where a machine's first state comes from.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a process has one, and only until its VM is built")]
pub enum Source {
    /// A kernel or firmware.
    Boot(BootConfig),
    /// A snapshot.
    Restore(Snapshot),
}

/// What to boot, and on how large a machine.
#[derive(Clone, Debug)]
pub struct BootConfig {
    /// The kernel, in any format that the architecture knows.
    pub kernel: Arc<File>,
    /// Whether `kernel` is a firmware ROM instead.
    pub is_firmware: bool,
    /// The initial RAM disk.
    pub initrd: Option<Arc<File>>,
    /// The kernel's command line.
    pub command_line: String,
    /// The number of vCPUs.
    pub vcpus: u8,
    /// Whether each pair of vCPUs is the two threads of a core.
    pub has_smt: bool,
    /// How the guest's CPU differs from the host's.
    pub cpu: CpuConfig,
    /// The size of RAM.
    pub memory_mib: u64,
    /// The size of the host's pages under RAM.
    pub huge_pages: HugePages,
    /// Whether the virtio devices are on PCI, and not on MMIO.
    pub has_pci: bool,
    /// Whether the kernel is known to find its MMIO devices through ACPI.
    pub reads_acpi: bool,
    /// How many empty MMIO slots follow those of the devices, for a clone to fill.
    pub spare_slots: u8,
}

impl BootConfig {
    /// Boots `kernel` with the default command line, on 1 vCPU with 128 MiB.
    pub fn kernel(kernel: impl Into<Arc<File>>) -> Self {
        Self {
            kernel: kernel.into(),
            is_firmware: false,
            initrd: None,
            command_line: calve_arch::DEFAULT_COMMAND_LINE.into(),
            vcpus: 1,
            has_smt: false,
            cpu: CpuConfig::default(),
            memory_mib: 128,
            huge_pages: HugePages::None,
            has_pci: false,
            reads_acpi: false,
            spare_slots: 0,
        }
    }

    /// Starts the firmware in `rom`, on a machine of the same size.
    pub fn firmware(rom: File) -> Self {
        Self { is_firmware: true, command_line: String::new(), ..Self::kernel(rom) }
    }

    /// Adds to the command line, before any `--` and the arguments for init.
    pub fn add_argument(&mut self, argument: &str) {
        self.command_line = command_line::add_argument(&self.command_line, argument);
    }

    pub(crate) fn board(&self) -> Result<Board> {
        let board = Board::new(self.vcpus, self.memory_mib)?;
        if !self.is_firmware {
            return Ok(board);
        }
        if self.initrd.is_some() || !self.command_line.is_empty() {
            return Err(Error::Config("firmware takes no initrd and no command line".into()));
        }
        if self.has_pci {
            // SeaBIOS would move their registers out of the bus's window.
            return Err(Error::Config("firmware takes its devices on MMIO, and not on PCI".into()));
        }
        Ok(board.for_firmware()?)
    }
}

/// The host's side of the serial console.
#[derive(Debug, Default)]
pub struct Console {
    /// Is read as fast as the guest reads.
    pub input: Option<OwnedFd>,
    /// Without one, the output is dropped.
    pub output: Option<OwnedFd>,
    /// Whether a vCPU waits for a full output, and how much it may write.
    pub rules: OutputRules,
}

/// The fds through which a guest is debugged.
#[derive(Debug, Default)]
pub struct DebugFds {
    /// Where gdb connects.
    pub gdb: Option<GdbListener>,
    /// Takes a line for each access to a device that KVM passes on. While it is full, the vCPU
    /// waits.
    pub exit_trace: Option<OwnedFd>,
}

/// A socket for gdb.
#[derive(Debug)]
pub struct GdbListener {
    /// Where gdb connects.
    pub listener: UnixListener,
    /// Whether the guest stays at its first instruction until gdb continues it.
    pub waits: bool,
}
