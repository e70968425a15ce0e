//! Everything about a VM that depends on the CPU architecture: boot protocols, CPU features, the
//! board and its fixed devices, interrupt controllers, clocks and vCPU state. The crates above use
//! only the names that this root exports, which another architecture can export too.
//!
//! This code runs in the VMM's process, and makes all of calve's calls to KVM. It trusts KVM and
//! the host's CPU. It does not trust a kernel image, the guest's registers and page tables, or a
//! state file: none of them may make it panic or allocate without bound.
//!
//! This crate is internal to calve and has no stable interface, except for [`cpu::CpuFeatures`],
//! which the public crates re-export.

mod error;
mod identify;
mod raw;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::fs::File;
use std::slice::{Chunks, ChunksMut};

pub use calve_devices::StopRequest;
pub use error::{BootInput, CpuSetting, Error, Result};
#[cfg(target_arch = "x86_64")]
pub use x86_64::debug::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::{
    Board, DEFAULT_COMMAND_LINE, KVM_IOCTLS, KVM_MODULES, Platform, PlatformConfig,
    PlatformCounters, SavedPlatform, SavedVm, Trap, Vcpu, Vm, check_kvm, cpu, hardware_backend,
    has_nested_paging, is_pvm,
};

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("calve runs on x86-64 Linux only");

/// The most vCPUs that a machine can have.
pub const MAX_VCPUS: u8 = 32;
/// The most RAM that a machine can have, in MiB.
pub const MAX_MEMORY_MIB: u64 = 1 << 20;

/// Where a new VM's first instruction comes from.
pub enum Start<'a> {
    /// A kernel's entry point.
    Boot(Boot<'a>),
    /// A snapshot.
    Restore {
        /// The state of the vCPUs, the interrupt controllers and the clocks.
        saved: &'a SavedVm,
        /// Moves the guest's clocks on by the time that has passed since the snapshot.
        advance_clock: bool,
        /// Called with the first vCPU once that exists, before any state is set or any clock runs.
        before_state: &'a dyn Fn(&Vcpu),
    },
}

/// What to boot.
#[derive(Debug)]
pub struct Boot<'a> {
    /// The kernel, in any format that the architecture knows.
    pub kernel: &'a File,
    /// Whether `kernel` is a ROM instead, which starts at the reset vector.
    pub is_firmware: bool,
    /// The initial RAM disk.
    pub initrd: Option<&'a File>,
    /// The whole command line.
    pub command_line: &'a str,
    /// The virtio MMIO devices to describe to it.
    pub virtio: &'a [Slot],
    /// Whether to describe a PCI bus to it.
    pub has_pci: bool,
    /// How the CPU differs from the host's.
    pub cpu: &'a cpu::CpuConfig,
    /// Whether each pair of vCPUs appears as the two threads of a core.
    pub has_smt: bool,
    /// Whether KVM's backend is PVM, on which a stock Linux cannot run.
    pub on_pvm: bool,
}

/// Where a memory-mapped device is.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// The address of its page of registers.
    pub address: u64,
    /// Its interrupt line.
    pub irq: u32,
}

/// Why a vCPU came back from the guest.
#[derive(Debug)]
pub enum VcpuExit<'a> {
    /// The guest reads from a device, and expects the data of each access to be filled in.
    Read(Space, u64, ChunksMut<'a, u8>),
    /// The guest writes to a device. A string instruction can make several accesses in one exit.
    Write(Space, u64, Chunks<'a, u8>),
    /// A signal, `finish_only` or KVM stopped it, and it can run again. No access is half done.
    Interrupted,
    /// It hit a breakpoint or a watchpoint, or has done a single step.
    Trap(Trap),
    /// The guest faulted while it could not handle faults.
    TripleFault,
    /// The host could not supply a page of the guest's RAM.
    MemoryFault,
    /// KVM cannot go on, for this reason.
    Failed(String),
}

/// The address space of a device's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    /// I/O ports.
    Port,
    /// Physical memory.
    Memory,
}

impl std::fmt::Display for Space {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Port => "port",
            Self::Memory => "mmio",
        })
    }
}
