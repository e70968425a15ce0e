//! The life of one machine as the API sees it: configured, then booted or loaded, then running.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use calve_machine::internal::BootTimer;
use calve_machine::{
    Attachments, BootConfig, DeviceConfig, Host, HugePages, MAX_MEMORY_MIB, MAX_VCPUS, Machine,
    Snapshot,
};

use serde_json::{Value, json};

use crate::bodies::{
    BootSource, MachineConfig, MemoryBackendType, PageSize, SnapshotCreate, SnapshotLoad,
    SnapshotType, VmState, VmUpdate, WorkingSetRecord,
};
use crate::cpu::{Cpu, Modifiers};
use crate::devices::bodies::{Balloon, NetworkInterface};
use crate::devices::{Devices, Overrides, Taps};
use crate::fault::{Fault, Result, ensure};
use crate::files::open;
use crate::metrics::{self, Metrics};
use crate::mmds::Mmds;
use crate::mmds::config::MmdsConfig;
use crate::serial::Serial;
use crate::userfault::Userfault;
use crate::{config_file, logger};

// Some clients match on the wording of these two.
pub(crate) const AFTER_START: &str =
    "The requested operation is not supported after starting the microVM.";
const BEFORE_START: &str = "The requested operation is not supported before starting the microVM.";

/// Holds the configuration until there is a machine, and the machine from then on.
pub struct Monitor {
    id: String,
    host: Host,
    console: Box<dyn FnMut() -> io::Result<Attachments>>,
    vcpus: u8,
    cpu: Cpu,
    memory_mib: u64,
    huge_pages: HugePages,
    tracks_dirty_pages: bool,
    /// Whether a machine that boots gets the PCI transport. A load keeps its snapshot's.
    pub has_pci: bool,
    userfault: Userfault,
    boot_source: BootSource,
    boot: Option<BootFiles>,
    has_boot_timer: bool,
    serial: Serial,
    pub(crate) metrics: Metrics,
    devices: Devices,
    taps: Taps,
    pub(crate) mmds: Arc<Mmds>,
    /// Something was set that only a boot would use, so a load would have to ignore it.
    is_configured_for_boot: bool,
    machine: Option<Machine>,
}

/// The boot source's open files.
struct BootFiles {
    kernel: File,
    initrd: Option<File>,
}

impl Monitor {
    /// A monitor with nothing configured. It calls `console` when it is about to build the machine.
    pub fn new(
        id: String,
        host: Host,
        taps: Taps,
        userfault: Userfault,
        mmds: Mmds,
        console: impl FnMut() -> io::Result<Attachments> + 'static,
    ) -> Self {
        Self {
            id,
            host,
            console: Box::new(console),
            vcpus: 1,
            cpu: Cpu::default(),
            memory_mib: 128,
            huge_pages: HugePages::None,
            tracks_dirty_pages: false,
            has_pci: false,
            userfault,
            boot_source: BootSource::default(),
            boot: None,
            has_boot_timer: false,
            serial: Serial::default(),
            metrics: Metrics::default(),
            devices: Devices::default(),
            taps,
            mmds: Arc::new(mmds),
            is_configured_for_boot: false,
            machine: None,
        }
    }

    /// Configures the machine from the text of a config file, and starts it.
    pub fn start_from_config(&mut self, json: &[u8]) -> Result<()> {
        config_file::start(self, json).inspect_err(|_| self.devices.abandon())
    }

    /// Gives a machine that boots the register through which it logs how long that took.
    pub fn enable_boot_timer(&mut self) {
        self.has_boot_timer = true;
    }

    /// Sends metrics to a file or a FIFO.
    pub fn write_metrics_to(&mut self, metrics_path: PathBuf) -> Result<()> {
        self.put_metrics(metrics::Settings { metrics_path, ..Default::default() })
    }

    /// Has the metrics say how long the process took to start, on the clock and on the CPU.
    pub fn set_startup_times(&mut self, wall: Option<Duration>, cpu: Option<Duration>) {
        for (field, time) in [("us", wall), ("cpu_us", cpu)] {
            let Some(time) = time else { continue };
            self.metrics.set_time(format!("api_server/process_startup_time_{field}"), time);
        }
    }

    /// The machine, once it is booted or loaded.
    pub fn machine(&self) -> Option<&Machine> {
        self.machine.as_ref()
    }

    pub(crate) fn id(&self) -> &str {
        &self.id
    }

    pub(crate) fn state(&self) -> &'static str {
        match &self.machine {
            None => "Not started",
            Some(machine) if machine.is_running() => "Running",
            Some(_) => "Paused",
        }
    }

    pub(crate) fn machine_config(&self) -> Value {
        let reply = json!({
            "vcpu_count": self.vcpus,
            "mem_size_mib": self.memory_mib,
            "track_dirty_pages": self.tracks_dirty_pages,
            "huge_pages": PageSize::name_of(self.huge_pages),
        });
        self.cpu.describe(self.machine.as_ref(), reply)
    }

    /// A config file for the machine as it now is.
    pub(crate) fn export(&self) -> Value {
        let mut file = json!({
            "boot-source": self.boot_source,
            "machine-config": self.machine_config(),
            "drives": [], "network-interfaces": [], "pmem": [],
            "balloon": null, "entropy": null, "vsock": null,
            "mmds-config": MmdsConfig::of(&self.device_configs()),
            "cpu-config": null, "logger": null, "metrics": null, "memory-hotplug": null,
        });
        self.devices.export(&self.device_configs(), &mut file);
        file
    }

    pub(crate) fn put_logger(&mut self, settings: logger::Settings) -> Result<()> {
        self.check_not_started()?;
        logger::configure(&self.id, settings)
    }

    pub(crate) fn put_metrics(&mut self, settings: metrics::Settings) -> Result<()> {
        self.check_not_started()?;
        self.metrics.configure(&self.id, settings)
    }

    pub(crate) fn flush_metrics(&mut self) -> Result<()> {
        self.started()?;
        self.machine.iter().try_for_each(|machine| self.metrics.flush(machine, &self.mmds))
    }

    /// Writes the metrics if they are due, and says how long it is until they next are.
    pub(crate) fn tick(&mut self) -> Option<Duration> {
        self.metrics.tick(self.machine.as_ref()?, &self.mmds)
    }

    pub(crate) fn put_serial(&mut self, serial: Serial) -> Result<()> {
        self.check_not_started()?;
        self.serial = serial;
        Ok(())
    }

    pub(crate) fn put_machine_config(&mut self, config: MachineConfig) -> Result<()> {
        ensure(config.vcpu_count.is_some(), || "missing field `vcpu_count`")?;
        ensure(config.mem_size_mib.is_some(), || "missing field `mem_size_mib`")?;
        let (huge_pages, track_dirty_pages) =
            (config.huge_pages.or(Some(PageSize::None)), config.track_dirty_pages.or(Some(false)));
        let smt = config.smt.or(Some(false));
        self.patch_machine_config(MachineConfig { smt, huge_pages, track_dirty_pages, ..config })
    }

    pub(crate) fn patch_machine_config(&mut self, config: MachineConfig) -> Result<()> {
        self.check_not_started()?;
        ensure(config != MachineConfig::default(), || "the PATCH request is empty")?;
        let vcpus = config.vcpu_count.unwrap_or(self.vcpus);
        let memory_mib = config.mem_size_mib.unwrap_or(self.memory_mib);
        ensure((1..=MAX_VCPUS).contains(&vcpus), || {
            format!("vcpu_count must be from 1 to {MAX_VCPUS}, not {vcpus}")
        })?;
        ensure((1..=MAX_MEMORY_MIB).contains(&memory_mib), || {
            format!("mem_size_mib must be from 1 to {MAX_MEMORY_MIB}, not {memory_mib}")
        })?;
        let devices = self.devices.configs();
        devices.iter().try_for_each(|device| device.check(memory_mib)).map_err(Fault)?;
        ensure(
            config.huge_pages != Some(PageSize::Snapshot),
            || "huge_pages can be Snapshot only in a load",
        )?;
        let huge_pages = config.huge_pages.and_then(PageSize::chosen).unwrap_or(self.huge_pages);
        ensure(
            huge_pages != HugePages::Reserved || memory_mib.is_multiple_of(2),
            || "with 2M pages, mem_size_mib must be even",
        )?;
        self.cpu.update(vcpus, config.smt, config.cpu_template)?;
        self.huge_pages = huge_pages;
        self.tracks_dirty_pages = config.track_dirty_pages.unwrap_or(self.tracks_dirty_pages);
        (self.vcpus, self.memory_mib, self.is_configured_for_boot) = (vcpus, memory_mib, true);
        Ok(())
    }

    pub(crate) fn put_cpu_config(&mut self, modifiers: Modifiers) -> Result<()> {
        self.check_not_started()?;
        self.cpu.put_modifiers(modifiers)
    }

    pub(crate) fn put_boot_source(&mut self, source: BootSource) -> Result<()> {
        self.check_not_started()?;
        let kernel = open("kernel", &source.kernel_image_path)?;
        let initrd = source.initrd_path.as_ref().map(|path| open("initrd", path)).transpose()?;
        (self.boot, self.boot_source) = (Some(BootFiles { kernel, initrd }), source);
        self.is_configured_for_boot = true;
        Ok(())
    }

    /// Changes the devices that the machine will boot with.
    pub(crate) fn configure(
        &mut self,
        change: impl FnOnce(&mut Devices, &mut Taps) -> Result<()>,
    ) -> Result<()> {
        self.check_not_started()?;
        change(&mut self.devices, &mut self.taps)?;
        self.is_configured_for_boot = true;
        Ok(())
    }

    pub(crate) fn put_network_interface(&mut self, interface: &NetworkInterface) -> Result<()> {
        self.configure(|devices, taps| devices.put_network_interface(interface, taps))
    }

    pub(crate) fn put_balloon(&mut self, balloon: &Balloon) -> Result<()> {
        let memory_mib = self.memory_mib;
        self.configure(|devices, _| devices.put_balloon(balloon, memory_mib))
    }

    pub(crate) fn device_configs(&self) -> Vec<DeviceConfig> {
        self.machine.as_ref().map_or_else(|| self.devices.configs(), Machine::devices)
    }

    pub(crate) fn start(&mut self) -> Result<()> {
        self.check_not_started()?;
        let timer = self.has_boot_timer.then(BootTimer::start);
        let config = self.boot_config()?;
        let attachments = self.attachments()?.boot_timer(timer);
        let machine = Machine::boot(&self.host, &config, attachments)?;
        self.userfault.release();
        Ok(self.adopt(machine).resume()?)
    }

    fn boot_config(&self) -> Result<BootConfig> {
        let boot = self
            .boot
            .as_ref()
            .ok_or_else(|| Fault("there is no kernel to start; PUT /boot-source first".into()))?;
        let copy =
            |file: &File| file.try_clone().map_err(|error| Fault(format!("cannot start: {error}")));
        let mut config = BootConfig::from_kernel(copy(&boot.kernel)?)
            .pci(self.has_pci)
            .vcpus(self.vcpus)
            .memory_mib(self.memory_mib)
            .huge_pages(self.huge_pages);
        config = self.cpu.apply(&self.host, config)?;
        if let Some(initrd) = &boot.initrd {
            config = config.initrd(copy(initrd)?);
        }
        config = self.boot_source.boot_args.iter().fold(config, BootConfig::command_line);
        config =
            self.devices.root_arguments().into_iter().fold(config, BootConfig::kernel_argument);
        Ok(self.devices.configs().into_iter().fold(config, BootConfig::device))
    }

    /// Takes the machine, and closes what was kept for building it.
    fn adopt(&mut self, machine: Machine) -> &mut Machine {
        self.boot = None;
        self.devices.release();
        self.taps.release();
        (self.vcpus, self.memory_mib) = (machine.vcpus(), machine.memory_mib());
        self.huge_pages = machine.huge_pages();
        self.machine.insert(machine)
    }

    pub(crate) fn patch_vm(&mut self, update: VmUpdate) -> Result<()> {
        let machine = self.started()?;
        match update.state {
            VmState::Paused => Ok(machine.pause()?),
            VmState::Resumed => crate::devices::live::resume(machine),
        }
    }

    pub(crate) fn create_snapshot(&mut self, request: SnapshotCreate) -> Result<()> {
        let (tracks_dirty_pages, machine) = (self.tracks_dirty_pages, self.started()?);
        ensure(!machine.is_running(), || "the microVM is running; PATCH /vm to Paused first")?;
        match request.snapshot_type {
            Some(SnapshotType::Diff) => {
                machine.save_changes(&request.snapshot_path, &request.mem_file_path)?
            }
            _ => drop(machine.snapshot_to_files(&request.snapshot_path, &request.mem_file_path)?),
        }
        // Until now the page map has had all that a first diff needs, at no cost to the guest.
        Ok(if tracks_dirty_pages { machine.track_changes() } else { Ok(()) }?)
    }

    pub(crate) fn record_working_set(&mut self, request: &WorkingSetRecord) -> Result<()> {
        Ok(self.started()?.record_working_set(&request.snapshot_path)?)
    }

    pub(crate) fn load_snapshot(&mut self, request: SnapshotLoad) -> Result<()> {
        self.check_not_started()?;
        ensure(
            !self.is_configured_for_boot,
            || "Loading a microVM snapshot not allowed after configuring boot-specific resources.",
        )?;
        log::trace!("load requested");
        let (backend, memory) = match (request.mem_backend, request.mem_file_path) {
            (Some(backend), None) => (backend.backend_type, backend.backend_path),
            (None, Some(path)) => (MemoryBackendType::File, path),
            _ => return Err(Fault("give exactly one of mem_backend and mem_file_path".into())),
        };
        let state = open("state file", &request.snapshot_path)?;
        let snapshot = match backend {
            MemoryBackendType::File => Snapshot::from_files(&state, open("memory file", &memory)?),
            MemoryBackendType::Uffd => self.userfault.snapshot(&state, &memory)?,
        };
        let snapshot = snapshot
            .map_err(|error| Fault(format!("cannot load {:?}: {error}", request.snapshot_path)))?;
        self.cpu.check_load(&snapshot)?;
        let snapshot = request
            .huge_pages
            .and_then(PageSize::chosen)
            .into_iter()
            .fold(snapshot, Snapshot::with_huge_pages);
        let snapshot = snapshot.advance_clock(request.clock_realtime == Some(true));
        let overrides = Overrides {
            drives: request.drive_overrides.unwrap_or_default(),
            networks: request.network_overrides.unwrap_or_default(),
            vsock: request.vsock_override,
        };
        let restore = || {
            self.devices.reopen(
                snapshot.devices(),
                &request.snapshot_path,
                overrides,
                &mut self.taps,
            )?;
            let attachments = self.attachments()?;
            Result::Ok(Machine::restore(&self.host, snapshot, attachments)?)
        };
        let machine = restore().inspect_err(|_| self.devices.abandon())?;
        if backend == MemoryBackendType::File {
            self.userfault.release();
        }
        self.tracks_dirty_pages =
            [request.track_dirty_pages, request.enable_diff_snapshots].contains(&Some(true));
        let machine = self.adopt(machine);
        if request.resume_vm == Some(true) {
            crate::devices::live::resume(machine)?;
        }
        Ok(())
    }

    fn attachments(&mut self) -> Result<Attachments> {
        let console = self.serial.attach(&mut self.console)?;
        self.devices.attach(console.metadata(self.mmds.clone()))
    }

    fn check_not_started(&self) -> Result<()> {
        ensure(self.machine.is_none(), || AFTER_START)
    }

    pub(crate) fn started(&mut self) -> Result<&mut Machine> {
        self.machine.as_mut().ok_or_else(|| Fault(BEFORE_START.into()))
    }
}
