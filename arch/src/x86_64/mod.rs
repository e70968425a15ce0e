//! x86-64: a PC with hardware-reduced ACPI.

mod acpi;
mod board;
mod boot;
mod clock;
pub mod cpu;
mod cpuid;
pub(crate) mod debug;
mod dirty;
mod firmware;
#[cfg(test)]
mod fuzz;
mod ioctls;
mod kvm;
mod mapped;
mod msr;
mod pit;
mod platform;
mod saved;
mod signals;
mod vcpu;
mod vm;

pub use board::Board;
pub use ioctls::KVM_IOCTLS;
pub use kvm::{KVM_MODULES, check_kvm, hardware_backend, has_nested_paging, is_pvm};
pub use platform::{Platform, PlatformConfig, PlatformCounters, SavedPlatform};
pub use saved::SavedVm;
pub use vcpu::{Trap, Vcpu};
pub use vm::Vm;

/// Puts Linux's console on the serial port, and makes a panic end the VM with a reset that says so.
pub const DEFAULT_COMMAND_LINE: &str = "console=ttyS0 panic=-1 reboot=panic_warm";
