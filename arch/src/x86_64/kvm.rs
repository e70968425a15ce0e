//! This host's KVM: whether it will do, and which backend it has.

use std::path::Path;

use kvm_bindings::KVM_API_VERSION;
use kvm_ioctls::{Cap, Kvm, VmFd};

use crate::error::{During, Error, Result};

/// The kernel modules to load when there is no `/dev/kvm`, for a message.
pub const KVM_MODULES: &str = "kvm_intel or kvm_amd";

/// Whether KVM's backend is PVM, which needs no hardware support but cannot boot a stock Linux.
pub fn is_pvm() -> bool {
    is_loaded("kvm_pvm")
}

/// The name of the CPU extension that KVM uses, if its module is loaded.
pub fn hardware_backend() -> Option<&'static str> {
    let backends = [("kvm_intel", "Intel VT-x"), ("kvm_amd", "AMD-V")];
    backends.into_iter().find(|(module, _)| is_loaded(module)).map(|(_, name)| name)
}

/// Whether the CPU walks a guest's page tables itself. Otherwise KVM keeps shadows of them.
pub fn has_nested_paging() -> bool {
    let is_on = |path| std::fs::read(path).is_ok_and(|value| value == b"Y\n" || value == b"1\n");
    ["/sys/module/kvm_intel/parameters/ept", "/sys/module/kvm_amd/parameters/npt"]
        .into_iter()
        .any(is_on)
}

fn is_loaded(module: &str) -> bool {
    Path::new("/sys/module").join(module).exists()
}

/// Checks that this KVM has everything that calve uses.
pub fn check_kvm(kvm: &Kvm) -> Result<()> {
    let version = kvm.get_api_version();
    if version != KVM_API_VERSION as i32 {
        return Err(Error::Unsupported(format!(
            "this KVM's API is version {version}, and calve needs version {KVM_API_VERSION}"
        )));
    }
    // The first came in Linux 4.11, after all else. A kernel's config or CPU can lack the others.
    let needed = [Cap::ImmediateExit, Cap::PitState2, Cap::Xcrs];
    match needed.into_iter().find(|&capability| !kvm.check_extension(capability)) {
        Some(missing) => {
            Err(Error::Unsupported(format!("this KVM lacks the capability {missing:?}")))
        }
        None => Ok(()),
    }
}

/// Checks that this CPU has the address bits for guest memory that ends at `end`.
#[allow(unsafe_code, unused_unsafe)]
pub(super) fn check_addressable(end: u64) -> Result<()> {
    // Every CPU has 36, and the instruction traps if the host is itself a guest.
    if end <= 1 << 36 {
        return Ok(());
    }
    // SAFETY: Every x86-64 CPU has the instruction and the leaf.
    let bits = unsafe { std::arch::x86_64::__cpuid(0x8000_0008) }.eax & 0xff;
    if (end - 1).ilog2() < bits {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "the guest's memory would end at {} GiB, and this CPU's {bits} address bits reach {} GiB",
        end.div_ceil(1 << 30),
        1_u64 << (bits - 30)
    )))
}

/// KVM gives up if any signal arrives while it locks this process's mappings.
pub(super) fn create_vm(kvm: &Kvm) -> Result<VmFd> {
    loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => return result.during("create a VM"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_must_end_within_the_cpus_address_bits() {
        check_addressable(1 << 36).unwrap();
        let refusal = check_addressable((1 << 52) + 1).unwrap_err().to_string();
        assert!(refusal.contains("address bits"), "{refusal}");
    }
}
