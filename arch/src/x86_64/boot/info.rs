//! What each boot protocol tells the kernel: the memory map, and where to find everything else.

use std::ops::Range;

use linux_loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use vm_memory::ByteValued;

use super::{BOOT_INFO, COMMAND_LINE};
use crate::x86_64::board::{ACPI_TABLES, Board, HIGH_RAM_START, LOW_RAM_END};

/// Address, size and type. Both protocols number the types as E820 does.
fn memory_map(board: &Board) -> impl Iterator<Item = (u64, u64, u32)> {
    const USABLE: u32 = 1;
    const RESERVED: u32 = 2;
    let high = board.ram.iter().map(|ram| (ram.start.max(HIGH_RAM_START)..ram.end, USABLE));
    let all =
        [(0..LOW_RAM_END, USABLE), (LOW_RAM_END..HIGH_RAM_START, RESERVED)].into_iter().chain(high);
    all.map(|(range, kind)| (range.start, range.end - range.start, kind))
}

/// Linux's `boot_params`.
pub(super) fn zero_page(
    board: &Board,
    header: Option<setup_header>,
    initrd: Option<Range<u64>>,
) -> Vec<u8> {
    const UNREGISTERED_LOADER: u8 = 0xff;
    let mut hdr = header.unwrap_or(setup_header {
        boot_flag: 0xaa55,
        header: u32::from_le_bytes(*b"HdrS"),
        kernel_alignment: 16 << 20,
        ..Default::default()
    });
    hdr.type_of_loader = UNREGISTERED_LOADER;
    hdr.cmd_line_ptr = COMMAND_LINE as u32;
    let Range { start, end } = initrd.unwrap_or_default();
    (hdr.ramdisk_image, hdr.ramdisk_size, hdr.setup_data) = (start as u32, (end - start) as u32, 0);
    let mut params = boot_params { hdr, acpi_rsdp_addr: ACPI_TABLES, ..Default::default() };
    for (addr, size, r#type) in memory_map(board) {
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr, size, r#type };
        params.e820_entries += 1;
    }
    params.as_slice().to_vec()
}

/// Xen's `hvm_start_info`, followed by the module list and the memory map that it points to.
pub(super) fn pvh_start_info(board: &Board, initrd: Option<Range<u64>>) -> Vec<u8> {
    let modlist_paddr = BOOT_INFO + size_of::<hvm_start_info>() as u64;
    let info = hvm_start_info {
        magic: 0x336e_c578,
        version: 1,
        nr_modules: initrd.is_some().into(),
        modlist_paddr,
        cmdline_paddr: COMMAND_LINE,
        rsdp_paddr: ACPI_TABLES,
        memmap_paddr: modlist_paddr + size_of::<hvm_modlist_entry>() as u64,
        memmap_entries: memory_map(board).count() as u32,
        ..Default::default()
    };
    let Range { start, end } = initrd.unwrap_or_default();
    let module = hvm_modlist_entry { paddr: start, size: end - start, ..Default::default() };
    let mut bytes = [info.as_slice(), module.as_slice()].concat();
    for (addr, size, type_) in memory_map(board) {
        bytes.extend(hvm_memmap_table_entry { addr, size, type_, reserved: 0 }.as_slice());
    }
    bytes
}
