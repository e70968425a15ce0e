//! Builds a machine. A boot and a restore are one constructor, so nothing is ever half restored.

use std::fs::File;
use std::sync::{Arc, Mutex};

use calve_arch::{Board, Boot, Platform, PlatformConfig, Slot, Start, Vcpu, Vm};
use calve_memory::{Backing, Ram};
use calve_snapshot::{FilesInUse, HugePages};

use super::Machine;
use crate::debug::{Debugging, GdbServer, Guest};
use crate::dirty_log::DirtyLog;
use crate::gate::Gate;
use crate::purpose::claim_files_of;
use crate::{
    BootConfig, Console, Device, Error, GdbListener, Host, Purpose, Resource, Result, Snapshot,
    Source, VmConfig, backends,
};

/// A VM that has its RAM and its vCPUs, but no devices yet.
struct BareVm {
    vm: Arc<Vm>,
    vcpus: Vec<Vcpu>,
    ram: Ram,
    huge_pages: HugePages,
    /// Where each virtio device goes, and then the spare slots.
    slots: Vec<Slot>,
}

impl Machine {
    /// Builds a machine that is paused at its kernel's first instruction, or where its snapshot was
    /// taken.
    pub fn new(host: &Host, config: VmConfig) -> Result<Self> {
        let VmConfig {
            mut source,
            mut devices,
            console,
            debug,
            has_exit_ports,
            boot_timer,
            metadata,
            mut files,
        } = config;
        if let Source::Restore(snapshot) = &source {
            devices = match_devices(snapshot, devices)?;
        }
        check_devices(&source, &devices)?;
        claim_files(&source, &devices, &console, &mut files)?;
        let BareVm { vm, vcpus, ram, huge_pages, mut slots } = match &mut source {
            Source::Boot(config) => boot(host, config, devices.len(), debug.gdb.is_some())?,
            Source::Restore(snapshot) => restore(host, snapshot)?,
        };

        let (kernel, has_pci, origin, saved) = match &source {
            Source::Boot(config) => (Some(config.kernel.clone()), config.has_pci, None, None),
            Source::Restore(snapshot) => {
                (None, false, Some(snapshot.info.id), Some(&snapshot.platform))
            }
        };
        let (mut virtio, spare_slots) = (Vec::new(), slots.split_off(devices.len()));
        for (index, (device, slot)) in devices.into_iter().zip(slots).enumerate() {
            let saved = saved.and_then(|saved| Some(&saved.virtio.get(index)?.backend));
            virtio.push((backends::build(device, &vm, metadata.as_ref(), saved)?, slot));
        }
        let platform_config = PlatformConfig {
            console_input: console.input,
            console_output: console.output,
            console_rules: console.rules,
            boot_timer,
            has_exit_ports,
            has_pci,
            spare_slots,
        };
        let platform = Arc::new(Platform::new(&vm, platform_config, virtio, saved)?);
        log::trace!("devices ready");

        // To drop its log, KVM visits every page for those that could be huge again. With PVM's
        // shadow paging, a vCPU that faults meanwhile waits about 10 ms for each GiB.
        let keeps_kvm_log = host.is_pvm() && huge_pages == HugePages::None;
        let exit_trace = debug.exit_trace.map(File::from);
        let mut machine = Self {
            gate: Gate::new().map_err(Error::during("create an eventfd"))?,
            gdb_server: None,
            vcpus: vcpus.into_iter().map(|vcpu| Arc::new(Mutex::new(vcpu))).collect(),
            dirty_log: DirtyLog::new(vm.clone(), platform.clone(), keeps_kvm_log),
            platform,
            vm,
            ram: Arc::new(ram),
            huge_pages,
            origin,
            debugging: Arc::new(Debugging { exit_trace, kernel, ..Debugging::default() }),
            files,
        };
        if let Some(socket) = debug.gdb {
            machine.serve_gdb(socket).map_err(Error::during("start the gdb stub"))?;
        }
        Ok(machine)
    }

    fn serve_gdb(&mut self, socket: GdbListener) -> std::io::Result<()> {
        let guest = Guest::new(self.vcpus.clone(), self.ram.clone(), self.gate.clone())?;
        self.debugging.gdb.get_or_init(|| guest.stops.clone());
        self.gdb_server = Some(GdbServer::start(guest, socket)?);
        Ok(())
    }
}

/// The snapshot's devices in their order, each with the resource that was given for it.
pub(super) fn match_devices(snapshot: &Snapshot, mut given: Vec<Device>) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    for config in snapshot.devices().into_iter().chain(snapshot.new_devices.iter().cloned()) {
        let resource = match given.iter().position(|device| device.config.is_same_device(&config)) {
            Some(index) => given.swap_remove(index).resource,
            None => Resource::None,
        };
        devices.push(Device { config, resource });
    }
    match given.first() {
        Some(Device { config, .. }) => {
            Err(Error::Config(format!("the snapshot does not have {config}")))
        }
        None => Ok(devices),
    }
}

fn check_devices(source: &Source, devices: &[Device]) -> Result<()> {
    match source {
        Source::Boot(config) => check_settings(devices, config.memory_mib),
        // The settings are the snapshot's, so the caller cannot change them.
        Source::Restore(snapshot) => check_settings(devices, snapshot.memory_mib())
            .map_err(|error| Error::Snapshot(format!("the state file is malformed: {error}"))),
    }
}

fn check_settings(devices: &[Device], memory_mib: u64) -> Result<()> {
    for (index, Device { config, .. }) in devices.iter().enumerate() {
        if devices[..index].iter().any(|earlier| earlier.config.is_same_device(config)) {
            return Err(Error::Config(format!("{config} occurs twice")));
        }
        config.check(memory_mib)?;
    }
    Ok(())
}

fn claim_files(
    source: &Source,
    devices: &[Device],
    console: &Console,
    files: &mut FilesInUse,
) -> Result<()> {
    if let Source::Boot(config) = source {
        Purpose::kernel().claim(&config.kernel, files)?;
        if let Some(initrd) = &config.initrd {
            Purpose::initrd().claim(initrd, files)?;
        }
    }
    for device in devices {
        claim_files_of(device, matches!(source, Source::Restore(_)), files)?;
    }
    if let Some(output) = console.output.as_ref().and_then(|fd| fd.try_clone().ok()) {
        Purpose::console().claim(&output.into(), files)?;
    }
    Ok(())
}

fn boot(
    host: &Host,
    config: &mut BootConfig,
    device_count: usize,
    has_gdb: bool,
) -> Result<BareVm> {
    let board = config.board()?;
    let mut slots = Vec::new();
    for index in 0..device_count + usize::from(config.spare_slots) {
        slots.push(board.slot(index, config.has_pci)?);
    }
    let mmio_slots = if config.has_pci { &[][..] } else { &slots };
    // A kernel with ACPI would find each device twice, and log an error for the second time.
    let on_command_line = if config.reads_acpi { &[] } else { mmio_slots };
    for Slot { address, irq } in on_command_line {
        config.add_argument(&format!("virtio_mmio.device=4K@{address:#x}:{irq}"));
    }
    let ram = map_ram(host, &board, Backing::Zeros, config.huge_pages)?;
    log::trace!("memory mapped");
    let start = Start::Boot(Boot {
        kernel: &config.kernel,
        is_firmware: config.is_firmware,
        initrd: config.initrd.as_deref(),
        command_line: &config.command_line,
        virtio: mmio_slots,
        has_pci: config.has_pci,
        cpu: &config.cpu,
        has_smt: config.has_smt,
        // A kernel that cannot run on PVM can still be debugged as far as it gets.
        on_pvm: host.is_pvm() && !has_gdb,
    });
    let (vm, vcpus) = Vm::new(host.kvm(), &board, ram.memory(), &start)?;
    Ok(BareVm { vm, vcpus, ram, huge_pages: config.huge_pages, slots })
}

fn restore(host: &Host, snapshot: &mut Snapshot) -> Result<BareVm> {
    let (board, huge_pages) = (&snapshot.vm.board, snapshot.huge_pages);
    let backing = std::mem::replace(&mut snapshot.backing, Backing::Zeros);
    let ram = map_ram(host, board, backing, huge_pages)?;
    if let Some(supplier) = snapshot.supplier.take() {
        supplier(&ram, huge_pages).map_err(Error::during("reach the page server"))?;
    }
    // Before there is a VM, which would have to be told of every page that is copied.
    if let Some(working_set) = &snapshot.working_set {
        ram.prefetch(working_set)?;
    }
    log::trace!("memory mapped");
    let before_state = |vcpu: &Vcpu| {
        let Some(hold) = &snapshot.hold else { return };
        // That takes about as long as the guest's own faults, so it pays only ahead of time.
        let used = snapshot.working_set.iter().flat_map(|set| set.used.iter().cloned());
        vcpu.prefault(used.flat_map(|pages| ram.guest_addresses(pages)));
        hold();
    };
    let start = Start::Restore {
        saved: &snapshot.vm,
        advance_clock: snapshot.advances_clock,
        before_state: &before_state,
    };
    let (vm, vcpus) = Vm::new(host.kvm(), board, ram.memory(), &start)?;
    let saved = snapshot.platform.virtio.iter();
    let mut slots = Vec::from_iter(saved.map(|it| Slot { address: it.address, irq: it.irq }));
    for _ in &snapshot.new_devices {
        slots.push(board.slot(slots.len(), false)?);
    }
    Ok(BareVm { vm, vcpus, ram, huge_pages, slots })
}

fn map_ram(host: &Host, board: &Board, backing: Backing, huge_pages: HugePages) -> Result<Ram> {
    let mib = board.memory_mib();
    if huge_pages == HugePages::Reserved && mib % 2 == 1 {
        return Err(Error::Config(format!(
            "with 2 MiB pages, RAM must be an even number of MiB, not {mib}"
        )));
    }
    Ok(Ram::map(&board.ram, backing, huge_pages, host.page_map.clone())?)
}
