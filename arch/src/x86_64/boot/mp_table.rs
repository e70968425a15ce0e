//! The table of Intel's MultiProcessor Specification 1.4, by which a kernel that does not read ACPI
//! finds its vCPUs and its IOAPIC.

use crate::x86_64::board::{Board, IOAPIC, IOAPIC_PINS, LOCAL_APIC, LOW_RAM_END};

/// The last KiB of base memory, which is one of the places that a kernel searches.
pub(super) const ADDRESS: u64 = LOW_RAM_END;

const POINTER_LEN: u32 = 16;
const HEADER_LEN: usize = 44;
const REVISION: u8 = 4;

// The types of entries.
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

/// The floating pointer and, after it, the configuration table.
pub(super) fn table(board: &Board) -> Vec<u8> {
    let entries = entries(board);
    let body = entries.concat();
    let (len, count) = ((HEADER_LEN + body.len()) as u16, entries.len() as u16);
    let (no_oem_table, no_extended_table) = ([0; 6], [0; 4]);
    let configuration = [
        &b"PCMP"[..],
        &len.to_le_bytes(),
        &[REVISION, 0],
        b"CALVE   MICROVM     ",
        &no_oem_table,
        &count.to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &no_extended_table,
        &body,
    ];
    let address = (ADDRESS as u32 + POINTER_LEN).to_le_bytes();
    let pointer = [&b"_MP_"[..], &address, &[1, REVISION], &[0; 6]];
    [with_checksum(pointer.concat(), 10), with_checksum(configuration.concat(), 7)].concat()
}

fn entries(board: &Board) -> Vec<Vec<u8>> {
    const ENABLED: u8 = 1;
    const BOOTS: u8 = 2;
    const APIC_VERSION: u8 = 0x14;
    const IOAPIC_VERSION: u8 = 0x11;
    const FAMILY_6: u32 = 0x600;
    const FPU_AND_APIC: u32 = 1 | 1 << 9;
    const VECTORED: u8 = 0;
    const NMI: u8 = 1;
    const FROM_PIC: u8 = 3;
    const ALL_CPUS: u8 = 0xff;

    let mut entries = Vec::new();
    for id in 0..board.vcpus {
        let start = [PROCESSOR, id, APIC_VERSION, if id == 0 { ENABLED | BOOTS } else { ENABLED }];
        entries.push(
            [start, FAMILY_6.to_le_bytes(), FPU_AND_APIC.to_le_bytes(), [0; 4], [0; 4]].concat(),
        );
    }
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    let ioapic_id = board.vcpus;
    entries.push([[IO_APIC, ioapic_id, IOAPIC_VERSION, ENABLED], IOAPIC.to_le_bytes()].concat());
    // KVM connects each line to the pin of its own number. All trigger on a rising edge, as on ISA.
    for line in 0..IOAPIC_PINS as u8 {
        entries.push(vec![IO_INTERRUPT, VECTORED, 0, 0, 0, line, ioapic_id, line]);
    }
    entries.push(vec![LOCAL_INTERRUPT, FROM_PIC, 0, 0, 0, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, 0, 0, ALL_CPUS, 1]);
    entries
}

fn with_checksum(mut bytes: Vec<u8>, offset: usize) -> Vec<u8> {
    bytes[offset] = bytes.iter().fold(0_u8, |sum, &byte| sum.wrapping_sub(byte));
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_VCPUS;

    #[test]
    fn the_largest_table_fits_in_its_kib_and_has_its_checksums() {
        let table = table(&Board::new(MAX_VCPUS, 1).unwrap());
        assert_eq!(table.len(), 16 + 44 + 20 * usize::from(MAX_VCPUS) + 8 * 28);
        assert!(ADDRESS + table.len() as u64 <= 640 << 10);
        for part in [&table[..16], &table[16..]] {
            assert_eq!(part.iter().map(|&byte| u32::from(byte)).sum::<u32>() % 256, 0);
        }
    }
}
