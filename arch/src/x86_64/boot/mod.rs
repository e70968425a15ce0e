//! Puts a kernel, its initrd and its description of the machine into RAM.

mod entry;
mod info;
mod kernel;
mod mp_table;
mod source;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::ops::Range;

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub(super) use self::entry::Entry;
use self::kernel::Kernel;
use self::source::Source;
use super::acpi;
use super::board::{ACPI_TABLES, Board};
use crate::Boot;
use crate::error::{BootInput, During, Error, Result};

// What is handed to the kernel lies in the first MiB, which every board has.
const GDT: u64 = 0x500;
const BOOT_INFO: u64 = 0x7000;
const STACK_TOP: u64 = 0x8ff0;
const PAGE_TABLES: u64 = 0x9000;
const COMMAND_LINE: u64 = 0x2_0000;
const COMMAND_LINE_SPACE: usize = 0x1_0000;
const RESET_VECTOR: u64 = 0xf_fff0;

/// Lets a kernel that was built for PVM start on it.
const PVM_GUEST_ARGUMENT: &str = "calve.pvm_guest";

pub(super) fn load(board: &Board, memory: &GuestMemoryMmap, boot: &Boot<'_>) -> Result<Entry> {
    let low_ram_end = board.ram[0].end;
    let source = kernel::open(boot.kernel, low_ram_end)?;
    let kernel = Kernel::load(&source, memory, low_ram_end)?;
    if boot.on_pvm {
        check_runs_on_pvm(kernel.linux_release(&source), boot)?;
    }
    write_command_line(memory, boot.command_line, kernel.command_line_limit)?;
    let free = kernel.end..low_ram_end.min(kernel.initrd_limit);
    let initrd = boot.initrd.map(|file| load_initrd(memory, file, free)).transpose()?;

    write_low(memory, ACPI_TABLES, &acpi::tables(board, boot));
    write_low(memory, mp_table::ADDRESS, &mp_table::table(board));
    // Linux may reboot by jumping to the firmware: `mov al, 0xfe; out port, al; hlt`.
    write_low(memory, RESET_VECTOR, &[0xb0, 0xfe, 0xe6, board.keyboard_port as u8 + 4, 0xf4]);
    let info = match kernel.entry {
        Entry::Linux64(_) => info::zero_page(board, kernel.header, initrd),
        Entry::Pvh(_) => info::pvh_start_info(board, initrd),
    };
    write_low(memory, BOOT_INFO, &info);
    kernel.entry.write_tables(memory);
    Ok(kernel.entry)
}

fn write_low(memory: &GuestMemoryMmap, address: u64, bytes: &[u8]) {
    memory.write_slice(bytes, GuestAddress(address)).expect("every board has the first MiB");
}

fn check_runs_on_pvm(release: Option<String>, boot: &Boot<'_>) -> Result<()> {
    let is_declared_pvm_guest =
        boot.command_line.split_whitespace().any(|word| word == PVM_GUEST_ARGUMENT);
    let Some(release) = release else { return Ok(()) };
    if is_declared_pvm_guest || release.contains("pvm") {
        return Ok(());
    }
    let message = format!(
        "Linux {release:?} cannot run here: this host's KVM is PVM, a software backend on which a \
         stock kernel crawls and then dies in early boot. Use a host with VT-x or AMD-V, or the \
         emulated one that tools/lab/kvm-lab in calve's source starts. If this kernel was built as \
         a PVM guest, add {PVM_GUEST_ARGUMENT} to its command line"
    );
    Err(Error::host_lacks(BootInput::Kernel, message))
}

fn write_command_line(memory: &GuestMemoryMmap, text: &str, limit: usize) -> Result<()> {
    let limit = limit.min(COMMAND_LINE_SPACE - 1);
    if text.contains('\0') {
        return Err(Error::bad_input(
            BootInput::CommandLine,
            "the kernel command line contains a NUL character",
        ));
    }
    if text.len() > limit {
        let len = text.len();
        return Err(Error::bad_input(
            BootInput::CommandLine,
            format!(
                "the kernel command line has {len} bytes, and this kernel takes at most {limit}"
            ),
        ));
    }
    write_low(memory, COMMAND_LINE, &[text.as_bytes(), &[0]].concat());
    Ok(())
}

/// Loads the initrd at the top of `free`, out of the way of a kernel that unpacks itself.
fn load_initrd(memory: &GuestMemoryMmap, file: &File, free: Range<u64>) -> Result<Range<u64>> {
    const OPERATION: &str = "read the initrd";
    let source = Source::of(file).during(OPERATION)?;
    let source = source
        .ok_or_else(|| Error::bad_input(BootInput::Initrd, "the initrd is not a regular file"))?;
    let len = source.len();
    let start = free.end.saturating_sub(len) & !0xfff;
    if start < free.start {
        return Err(Error::bad_input(
            BootInput::Initrd,
            format!(
                "the initrd has {len} bytes, and only {} fit beside the kernel; give the machine \
             more memory",
                free.end.saturating_sub(free.start),
            ),
        ));
    }
    source.copy(0..len, memory, start).during(OPERATION)?;
    Ok(start..start + len)
}
