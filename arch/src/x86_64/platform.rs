//! Puts a machine's devices on its two buses: I/O ports and memory.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use calve_devices::virtio::{AnyBackend, Mmio, Pci, PciBus, Placeholder, SavedDevice, Virtio};
use calve_devices::x86::{
    AcpiPower, Cmos, DebugExit, DebugPort, FirmwareConfig, Keyboard, PciPorts, PvPanic, ResetPort,
    SavedFirmwareDevices, SavedKeyboard, SavedPciBus,
};
use calve_devices::{
    Accesses, BootTimer, Bus, Device, Error, Interrupt, OutputRules, SavedSerial, Serial,
    StopRequest, Traffic, vmgenid,
};
use calve_snapshot::StateReader;

use super::board::{
    BOOT_TIMER, CMOS_PORT, DEBUG_EXIT_PORT, FIRMWARE_LOG_PORT, FW_CFG_PORT, PCI_PORT, PCI_WINDOW,
    PVPANIC_PORT, RESET_PORT,
};
use super::vm::Vm;
use crate::{Slot, Space};

/// The choices about a machine's fixed devices.
#[derive(Debug, Default)]
pub struct PlatformConfig {
    /// Where the serial console's input comes from.
    pub console_input: Option<OwnedFd>,
    /// Where the serial console's output goes.
    pub console_output: Option<OwnedFd>,
    /// When that output is dropped.
    pub console_rules: OutputRules,
    /// The boot timer, if the machine is to have one.
    pub boot_timer: Option<BootTimer>,
    /// Whether the guest can report a panic or an exit status through QEMU's ports.
    pub has_exit_ports: bool,
    /// Whether a new machine's virtio devices are on PCI. A restored one keeps its transport.
    pub has_pci: bool,
    /// The MMIO slots that a booting guest is told of, although they are empty.
    pub spare_slots: Vec<Slot>,
}

/// The devices' sections of a state file.
#[derive(Debug)]
pub struct SavedPlatform {
    serial: SavedSerial,
    keyboard: Option<SavedKeyboard>,
    firmware: Option<SavedFirmwareDevices>,
    /// The virtio devices, in the order in which the guest finds them.
    pub virtio: Vec<SavedDevice>,
    pci: Option<SavedPciBus>,
}

impl SavedPlatform {
    /// Takes those sections out of a state file.
    pub fn read(state: &mut StateReader) -> calve_snapshot::Result<Self> {
        Ok(Self {
            serial: state.take()?,
            keyboard: state.take_all()?.pop(),
            firmware: SavedFirmwareDevices::read(state)?,
            virtio: SavedDevice::read_all(state)?,
            pci: state.take_all()?.pop(),
        })
    }
}

/// What the guest has done with the fixed devices since the machine was built.
#[derive(Clone, Copy, Debug)]
pub struct PlatformCounters {
    /// The bytes of the serial console.
    pub serial: Traffic,
    /// The bytes of the keyboard controller.
    pub keyboard: Traffic,
    /// The accesses to I/O ports that exited to the VMM.
    pub port_exits: Accesses,
    /// The accesses to memory-mapped registers that exited to the VMM.
    pub memory_exits: Accesses,
}

/// Every device of one machine.
pub struct Platform {
    ports: Bus,
    memory: Bus,
    serial: Arc<Serial>,
    keyboard: Arc<Keyboard>,
    virtio: Vec<Arc<Virtio>>,
    /// The transports of those, unless they are on PCI.
    mmio: Vec<Arc<Mmio>>,
}

impl Platform {
    /// Builds the devices, new or as they were `saved`, and gives the guest a new generation ID.
    ///
    /// For a restore, `backends` has one entry for each of the saved virtio devices, in order, and
    /// then any new ones.
    pub fn new(
        vm: &Arc<Vm>,
        config: PlatformConfig,
        backends: Vec<(AnyBackend, Slot)>,
        saved: Option<&SavedPlatform>,
    ) -> Result<Self, Error> {
        let board = vm.board();
        let serial = Serial::new(
            interrupt(vm, board.serial_irq),
            config.console_input,
            config.console_output,
            config.console_rules,
            saved.map(|saved| &saved.serial),
        )?;
        let saved_keyboard = saved.and_then(|saved| saved.keyboard.as_ref());
        let keyboard = Keyboard::new(interrupt(vm, board.keyboard_irq), saved_keyboard);
        let mut platform = Self {
            ports: Bus::default(),
            memory: Bus::default(),
            serial: Arc::new(serial),
            keyboard: Arc::new(keyboard),
            virtio: Vec::new(),
            mmio: Vec::new(),
        };

        platform.add_ports(board.serial_port, Serial::LEN, platform.serial.clone());
        platform.add_ports(board.keyboard_port, Keyboard::LEN, platform.keyboard.clone());
        platform.add_firmware_devices(vm, saved);
        platform.add_ports(board.power_port, AcpiPower::LEN, Arc::new(AcpiPower));
        if config.has_exit_ports {
            platform.add_ports(PVPANIC_PORT, 1, Arc::new(PvPanic));
            platform.add_ports(DEBUG_EXIT_PORT, 1, Arc::new(DebugExit));
        }
        if let Some(timer) = config.boot_timer {
            platform.memory.insert(BOOT_TIMER, 1, Arc::new(timer));
        }

        for slot in config.spare_slots {
            platform.memory.insert(slot.address, Mmio::LEN, Arc::new(Placeholder));
        }

        let new_bus = SavedPciBus { port: PCI_PORT, window: PCI_WINDOW, selected: 0 };
        let (pci, saved_virtio) = match saved {
            Some(saved) => (saved.pci.as_ref(), &saved.virtio[..]),
            None => (config.has_pci.then_some(&new_bus), &[][..]),
        };
        match pci {
            Some(bus) => platform.add_pci_devices(vm, bus, backends, saved_virtio)?,
            None => platform.add_mmio_devices(vm, backends, saved_virtio)?,
        }

        vmgenid::renew(vm.memory(), board.generation_id_address)?;
        if saved.is_some() {
            vm.pulse(board.generation_id_irq);
        }
        Ok(platform)
    }

    fn add_ports(&mut self, first: u16, count: u64, device: Arc<dyn Device>) {
        self.ports.insert(first.into(), count, device);
    }

    /// A machine that booted a kernel directly has none of these.
    fn add_firmware_devices(&mut self, vm: &Vm, saved: Option<&SavedPlatform>) {
        let board = vm.board();
        let new = || SavedFirmwareDevices::new(board.vcpus, board.firmware_files(vm.memory()));
        let state = match saved {
            Some(saved) => saved.firmware.clone(),
            None => vm.has_firmware().then(new),
        };
        let Some(SavedFirmwareDevices { config, cmos }) = state else { return };
        self.add_ports(FW_CFG_PORT, FirmwareConfig::LEN, Arc::new(FirmwareConfig::new(config)));
        self.add_ports(CMOS_PORT, Cmos::LEN, Arc::new(Cmos::new(cmos)));
        self.add_ports(RESET_PORT, 1, Arc::new(ResetPort));
        self.add_ports(FIRMWARE_LOG_PORT, 1, Arc::new(DebugPort(self.serial.clone())));
    }

    fn add_mmio_devices(
        &mut self,
        vm: &Arc<Vm>,
        backends: Vec<(AnyBackend, Slot)>,
        saved: &[SavedDevice],
    ) -> Result<(), Error> {
        for (index, (backend, Slot { address, irq })) in backends.into_iter().enumerate() {
            let pulse = interrupt(vm, irq);
            let mmio = Mmio::new(backend, vm.memory(), address, irq, pulse, saved.get(index))?;
            let mmio = Arc::new(mmio);
            set_ioeventfds(vm, &mmio, true)?;
            self.mmio.push(mmio.clone());
            self.virtio.push(mmio.core().clone());
            self.memory.insert(address, Mmio::LEN, mmio);
        }
        Ok(())
    }

    /// Whether [`Self::unplug`] frees all its addresses.
    pub fn can_be_unplugged(&self) -> bool {
        self.mmio.len() == self.virtio.len()
    }

    /// Disconnects its registers from KVM, so that another platform can take its place.
    pub fn unplug(&self, vm: &Vm) -> Result<(), Error> {
        self.mmio.iter().try_for_each(|mmio| set_ioeventfds(vm, mmio, false))
    }

    fn add_pci_devices(
        &mut self,
        vm: &Arc<Vm>,
        state: &SavedPciBus,
        backends: Vec<(AnyBackend, Slot)>,
        saved: &[SavedDevice],
    ) -> Result<(), Error> {
        let SavedPciBus { port, ref window, selected } = *state;
        let mut functions = Vec::new();
        for (index, (backend, Slot { address, .. })) in backends.into_iter().enumerate() {
            let saved = saved.get(index);
            let function =
                Pci::new(backend, vm.memory(), address, window.clone(), vm.clone(), saved)?;
            let function = Arc::new(function);
            self.virtio.push(function.core().clone());
            // It has no fixed addresses: the bus finds it wherever the guest puts its BAR.
            self.memory.insert(0, 0, function.clone());
            functions.push(function);
        }
        let bus = Arc::new(PciBus::new(window.clone(), functions));
        self.memory.insert(window.start, window.end.saturating_sub(window.start), bus.clone());
        self.add_ports(port, PciPorts::LEN, Arc::new(PciPorts::new(bus, port, selected)));
        Ok(())
    }

    /// Handles the guest's read of a device's register.
    pub fn read(&self, space: Space, address: u64, data: &mut [u8]) {
        self.bus(space).read(address, data);
    }

    /// Handles the guest's write to a device's register.
    pub fn write(&self, space: Space, address: u64, data: &[u8]) -> Option<StopRequest> {
        self.bus(space).write(address, data)
    }

    fn bus(&self, space: Space) -> &Bus {
        match space {
            Space::Port => &self.ports,
            Space::Memory => &self.memory,
        }
    }

    /// Every device, in the order in which they are saved.
    pub fn devices(&self) -> impl Iterator<Item = &Arc<dyn Device>> {
        self.ports.devices().chain(self.memory.devices())
    }

    /// The virtio devices, in the order in which the guest finds them.
    pub fn virtio(&self) -> &[Arc<Virtio>] {
        &self.virtio
    }

    /// Presses those keys. Returns false if the guest has left too many earlier presses unread.
    pub fn press_ctrl_alt_del(&self) -> bool {
        self.keyboard.press_ctrl_alt_del()
    }

    /// The counters of the fixed devices and of the buses.
    pub fn counters(&self) -> PlatformCounters {
        PlatformCounters {
            serial: self.serial.traffic(),
            keyboard: self.keyboard.traffic(),
            port_exits: self.ports.accesses(),
            memory_exits: self.memory.accesses(),
        }
    }
}

fn set_ioeventfds(vm: &Vm, mmio: &Mmio, is_on: bool) -> Result<(), Error> {
    let set = mmio.ioeventfds().into_iter().try_for_each(|it| vm.set_ioeventfd(it, is_on));
    set.map_err(|cause| Error::Io {
        operation: format!("connect the registers of {} to KVM", mmio.core().config()),
        cause,
    })
}

fn interrupt(vm: &Arc<Vm>, irq: u32) -> Interrupt {
    let vm = vm.clone();
    Box::new(move || vm.pulse(irq))
}
