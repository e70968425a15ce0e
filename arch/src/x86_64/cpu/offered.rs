//! The CPUID that this host can offer to a guest.

use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm};

use super::CpuFeatures;
use crate::error::{During, Result};
use crate::x86_64::cpuid::{find, of_host, registers, registers_mut};

/// Features whose state a snapshot does not hold. Only `KVM_GET_ONE_REG` gives the pointer of a
/// shadow stack.
pub(super) const NEVER_SAVED: &str = "vmx svm sgx shstk";

/// The features that KVM offers, less those that would not work or not outlast a snapshot.
pub(super) fn offered(kvm: &Kvm) -> Result<Vec<kvm_cpuid_entry2>> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("read KVM's CPUID")?;
    let mut table = supported.as_slice().to_vec();
    make_usable(&mut table, kvm.check_extension(Cap::TscDeadlineTimer));
    describe_host(&mut table);
    Ok(table)
}

/// KVM leaves the brand string to the VMM and, before Linux 6.6, AMD's first-level caches too.
fn describe_host(table: &mut [kvm_cpuid_entry2]) {
    for entry in table {
        if (0x8000_0002..=0x8000_0005).contains(&entry.function) && registers(entry) == [0; 4] {
            [entry.eax, entry.ebx, entry.ecx, entry.edx] = of_host(entry.function);
        }
    }
}

pub(super) fn make_usable(table: &mut [kvm_cpuid_entry2], has_tsc_deadline: bool) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86_64::cpuid::{allows_nesting, entry};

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
