//! What a newly booted vCPU says of itself: the host's features, as one socket.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm, VcpuFd};

use super::cpu::CpuFeatures;
use crate::error::{During, Result};

pub(super) const EAX: usize = 0;
pub(super) const EBX: usize = 1;
pub(super) const ECX: usize = 2;
pub(super) const EDX: usize = 3;

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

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

/// Features whose state a snapshot does not hold. Only `KVM_GET_ONE_REG` gives the pointer of a
/// shadow stack.
pub(super) const NEVER_SAVED: &str = "vmx svm sgx shstk";

/// The features that KVM offers, less those that would not work or not outlast a snapshot.
pub(super) fn offered(kvm: &Kvm) -> Result<Vec<kvm_cpuid_entry2>> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("read KVM's CPUID")?;
    let mut table = supported.as_slice().to_vec();
    make_usable(&mut table, kvm.check_extension(Cap::TscDeadlineTimer));
    Ok(table)
}

fn make_usable(table: &mut [kvm_cpuid_entry2], has_tsc_deadline: bool) {
    const TSC_DEADLINE: u32 = 1 << 24;
    const HYPERVISOR: u32 = 1 << 31;
    const TILE_CONFIG: u32 = 1 << 17;
    const TILE_DATA: u32 = 1 << 18;

    CpuFeatures::known(NEVER_SAVED).hide(table);
    CpuFeatures::known("sgx_lc pdcm dts dtes64 perfctr_core").hide(table);
    // A process gets the tiles only by asking with `arch_prctl`. Otherwise KVM still lists AMX
    // and, before Linux 6.4, the tiles' configuration, with which a Linux guest dies at XSETBV.
    let has_tiles = find(table, 0xd, 0).is_some_and(|entry| entry.eax & TILE_DATA != 0);
    if !has_tiles {
        CpuFeatures::known("amx_tile amx_int8 amx_bf16 amx_fp16 amx_complex").hide(table);
    }
    for entry in table {
        let kvm_cpuid_entry2 { function, index, .. } = *entry;
        let mut clear = || registers_mut(entry).into_iter().for_each(|register| *register = 0);
        match (function, index) {
            (1, _) => entry.ecx |= HYPERVISOR | if has_tsc_deadline { TSC_DEADLINE } else { 0 },
            (0xd, 0) if !has_tiles => entry.eax &= !TILE_CONFIG,
            (0xd, 17) | (0x1d | 0x1e, _) if !has_tiles => clear(),
            // Performance monitoring, SGX and nested SVM.
            (0xa | 0x12 | 0x8000_000a | 0x8000_0022, _) => clear(),
            _ => {}
        }
    }
}

/// Whether KVM would let the guest run guests. It heeds no subleaf for these bits.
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

/// `features` with the identity of vCPU `id` of `count`, in place of the host's topology.
/// With `has_smt`, each pair of vCPUs is one core.
pub(super) fn with_topology(
    features: &[kvm_cpuid_entry2],
    id: u8,
    count: u8,
    has_smt: bool,
) -> Vec<kvm_cpuid_entry2> {
    const MANY_CORES: u32 = 1 << 28;
    let (id, count) = (u32::from(id), u32::from(count));
    let addressable = count.next_power_of_two();
    let threads = if has_smt { count.min(2) } else { 1 };
    let mut entries = Vec::with_capacity(features.len() + 4);
    for mut entry in features.iter().copied() {
        match entry.function {
            1 => {
                entry.ebx = id << 24 | addressable << 16 | entry.ebx & 0xffff;
                entry.edx = entry.edx & !MANY_CORES | if count > 1 { MANY_CORES } else { 0 };
            }
            // Caches: the third level is shared by all cores, and the others by none.
            4 | 0x8000_001d if entry.eax & 0x1f != 0 => {
                let sharers = if entry.eax >> 5 & 7 >= 3 { addressable } else { threads };
                let cores = if entry.function == 4 { addressable / threads } else { 1 };
                entry.eax = (cores - 1) << 26 | (sharers - 1) << 14 | entry.eax & 0x3fff;
            }
            leaf if TOPOLOGY_LEAVES.contains(&leaf) => {
                if entry.index == 0 {
                    entries.extend(topology_levels(leaf, id, threads, count));
                }
                continue;
            }
            // Intel keeps this register zero.
            0x8000_0008 if entry.ecx != 0 || is_amd(features) => {
                entry.ecx = addressable.ilog2() << 12 | (count - 1);
            }
            0x8000_001e => {
                (entry.eax, entry.ebx, entry.ecx) = (id, (threads - 1) << 8 | (id / threads), 0)
            }
            _ => {}
        }
        entries.push(entry);
    }
    entries
}

pub(super) fn is_amd(features: &[kvm_cpuid_entry2]) -> bool {
    features.iter().any(|entry| entry.function == 0 && entry.ebx.to_le_bytes() == *b"Auth")
}

/// The threads in a core, the `count` of them in a package, and an invalid level to end the list.
fn topology_levels(leaf: u32, id: u32, threads: u32, count: u32) -> [kvm_cpuid_entry2; 3] {
    let level = |index: u32, kind: u32, members: u32| kvm_cpuid_entry2 {
        function: leaf,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax: members.next_power_of_two().ilog2(),
        ebx: members,
        ecx: kind << 8 | index,
        edx: id,
        ..Default::default()
    };
    [level(0, 1, threads), level(1, 2, count), level(2, 0, 0)]
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::x86_64) fn entry(leaf: (u32, u32, [u32; 4])) -> kvm_cpuid_entry2 {
        let (function, index, [eax, ebx, ecx, edx]) = leaf;
        kvm_cpuid_entry2 { function, index, flags: 1, eax, ebx, ecx, edx, padding: [0; 3] }
    }

    #[test]
    fn amx_is_offered_whole_or_not_at_all_and_what_is_not_saved_never() {
        for (listed, kept) in [(0x2_02e7, 0x2e7), (0x2e7, 0x2e7), (0x6_02e7, 0x6_02e7)] {
            let all = [1, 7, 0x1d, 0x8000_0001].map(|leaf| entry((leaf, 0, [!0; 4])));
            let mut table = [&all[..], &[entry((0xd, 0, [listed, 0, 0, 0]))]].concat();
            make_usable(&mut table, true);
            let (features, has_tiles) = (CpuFeatures::of(&table), kept != 0x2e7);
            assert_eq!(find(&table, 0xd, 0).unwrap().eax, kept);
            assert_eq!(features.has("amx_tile"), has_tiles);
            assert_eq!(find(&table, 0x1d, 0).unwrap().eax != 0, has_tiles);
            assert!(!features.has("shstk") && !table.iter().any(allows_nesting));
        }
    }
}
