//! CPUID tables in KVM's form: finding a leaf, and reading its registers.

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::VcpuFd;

use crate::error::{During, Result};

pub(super) const EAX: usize = 0;
pub(super) const EBX: usize = 1;
pub(super) const ECX: usize = 2;
pub(super) const EDX: usize = 3;

pub(super) fn is_leaf(entry: &kvm_cpuid_entry2, leaf: u32, subleaf: u32) -> bool {
    (entry.function, entry.index) == (leaf, subleaf)
}

pub(super) fn find(
    table: &[kvm_cpuid_entry2],
    leaf: u32,
    subleaf: u32,
) -> Option<&kvm_cpuid_entry2> {
    table.iter().find(|entry| is_leaf(entry, leaf, subleaf))
}

pub(super) fn registers(entry: &kvm_cpuid_entry2) -> [u32; 4] {
    [entry.eax, entry.ebx, entry.ecx, entry.edx]
}

pub(super) fn registers_mut(entry: &mut kvm_cpuid_entry2) -> [&mut u32; 4] {
    [&mut entry.eax, &mut entry.ebx, &mut entry.ecx, &mut entry.edx]
}

/// The registers of one of the host's own leaves.
#[allow(unsafe_code, unused_unsafe)]
pub(super) fn of_host(leaf: u32) -> [u32; 4] {
    // SAFETY: Every x86-64 CPU has the instruction, which takes any leaf.
    let leaf = unsafe { std::arch::x86_64::__cpuid(leaf) };
    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
}

/// Whether KVM would let the guest run guests. It ignores the subleaf for these bits.
pub(super) fn allows_nesting(entry: &kvm_cpuid_entry2) -> bool {
    const VMX: u32 = 1 << 5;
    const SVM: u32 = 1 << 2;
    entry.function == 1 && entry.ecx & VMX != 0
        || entry.function == 0x8000_0001 && entry.ecx & SVM != 0
}

/// What a vCPU really shows. PVM adds the features that it has no way to hide from ring 3.
pub(super) fn seen(vcpu: &VcpuFd) -> Result<Vec<kvm_cpuid_entry2>> {
    let table = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES).during("read a vCPU's CPUID")?;
    Ok(table.as_slice().to_vec())
}

pub(super) fn is_amd(features: &[kvm_cpuid_entry2]) -> bool {
    features.iter().any(|entry| entry.function == 0 && entry.ebx.to_le_bytes() == *b"Auth")
}

/// An entry from its leaf, its subleaf and its registers.
#[cfg(test)]
pub(super) fn entry(leaf: (u32, u32, [u32; 4])) -> kvm_cpuid_entry2 {
    let (function, index, [eax, ebx, ecx, edx]) = leaf;
    kvm_cpuid_entry2 { function, index, flags: 1, eax, ebx, ecx, edx, padding: [0; 3] }
}
