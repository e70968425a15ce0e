//! A snapshot that has been opened and checked, ready to be restored.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::{fmt, io};

use calve_arch::cpu::{CpuConfig, CpuReport};
use calve_arch::{SavedPlatform, SavedVm};
use calve_devices::config::DeviceConfig;
use calve_memory::{Backing, PAGE_SIZE, Ram, Stream};
use calve_snapshot::chain::Chain;
use calve_snapshot::memory::{Image, WorkingSet};
use calve_snapshot::{HugePages, LoosePaths, SnapshotInfo, StateReader, directory, layer_path};

use crate::{Error, Host, OpenFile, Result};

/// Hands RAM, once it is mapped, to whatever supplies its pages.
pub type PageSupplier = Box<dyn FnOnce(&Ram, HugePages) -> io::Result<()> + Send>;

/// A snapshot's parsed state and its open files. The public fields say how to restore it.
pub struct Snapshot {
    pub(crate) info: SnapshotInfo,
    pub(crate) vm: SavedVm,
    pub(crate) platform: SavedPlatform,
    pub(crate) backing: Backing,
    pub(crate) supplier: Option<PageSupplier>,
    /// The size of the host's pages under the clone's RAM. It starts out as the parent's.
    pub huge_pages: HugePages,
    /// The pages that the clone prefetches.
    pub working_set: Option<WorkingSet>,
    /// For a clone that is made ahead of time. KVM then maps all of the working set, and the restore
    /// waits for this to return before it starts the guest's clocks.
    pub hold: Option<Box<dyn Fn() + Send>>,
    /// Whether the guest's clocks jump by the time that has passed since the snapshot.
    pub advances_clock: bool,
    /// Devices that it lacks, for [the spare slots](crate::BootConfig::spare_slots) of its guest.
    pub new_devices: Vec<DeviceConfig>,
    /// The bases that were found with it, by their drives' ids.
    pub disk_bases: BTreeMap<String, OpenFile>,
    /// The layers that were found with it, likewise.
    pub disk_layers: BTreeMap<String, File>,
}

impl Snapshot {
    /// Opens a snapshot directory and, if it is a diff, its parents.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        let path = directory.as_ref();
        directory::retry_if_replaced(path, || Self::open_once(path))
    }

    fn open_once(path: &Path) -> Result<Self> {
        let chain = Chain::open(path)?;
        let files = chain.directory();
        let mut snapshot = Self::from_image(&files.file(directory::STATE)?, chain.image.clone())?;
        for id in snapshot.copy_on_write_drives() {
            let layer = files.file(&directory::disk_layer(&id))?;
            let name = directory::disk_base(&id);
            let base = OpenFile { file: files.file(&name)?, path: files.path_of(&name) };
            snapshot.disk_bases.insert(id.clone(), base);
            snapshot.disk_layers.insert(id, layer);
        }
        Ok(snapshot)
    }

    /// Opens a snapshot in loose files, with the layers that lie beside its state file.
    pub fn open_files(state: &Path, memory: &Path) -> Result<Self> {
        let (paths, state_file, memory) = LoosePaths::open(state, memory)?;
        let mut snapshot = Self::from_image(&state_file, memory)?;
        for id in snapshot.copy_on_write_drives() {
            let path = paths.find(&layer_path(state, &id));
            if path.is_file() {
                let layer = File::open(&path).map_err(Error::during(&format!("open {path:?}")))?;
                snapshot.disk_layers.insert(id, layer);
            }
        }
        Ok(snapshot)
    }

    /// Reads a state file, for RAM that is mapped from `image`.
    pub fn from_image(state: &File, image: Image) -> Result<Self> {
        Self::read(state, Backing::Image(image), None)
    }

    /// The same for an `image` that no other machine maps, which is restored sooner for that.
    pub fn from_own_image(state: &File, image: Image) -> Result<Self> {
        Self::read(state, Backing::OwnImage(image), None)
    }

    /// Reads a state file, for RAM that another process supplies through userfaultfd.
    pub fn from_supplier(state: &File, supplier: PageSupplier) -> Result<Self> {
        Self::read(state, Backing::External, Some(supplier))
    }

    fn read(state: &File, backing: Backing, supplier: Option<PageSupplier>) -> Result<Self> {
        let mut sections = StateReader::read_from(state)?;
        let vm = SavedVm::read(&mut sections)?;
        let info: SnapshotInfo = sections.take()?;
        let platform = SavedPlatform::read(&mut sections)?;
        let working_set = sections.take_all()?.pop();
        sections.finish()?;
        if info.pages != (vm.board.memory_mib() << 20) / PAGE_SIZE as u64 {
            return Err(Error::Snapshot(
                "the state file is malformed: its sections disagree on the size of RAM".into(),
            ));
        }
        log::trace!("state read");
        Ok(Self {
            info,
            vm,
            platform,
            backing,
            supplier,
            huge_pages: info.huge_pages,
            working_set,
            hold: None,
            advances_clock: false,
            new_devices: Vec::new(),
            disk_bases: BTreeMap::new(),
            disk_layers: BTreeMap::new(),
        })
    }

    /// Fetches RAM through `stream`, because the memory file is still being downloaded.
    pub fn stream(&mut self, stream: Stream) {
        self.supplier = Some(Box::new(|ram, _| stream.start(ram)));
    }

    /// The number of its vCPUs.
    pub fn vcpus(&self) -> u8 {
        self.vm.board.vcpus
    }

    /// The size of its RAM.
    pub fn memory_mib(&self) -> u64 {
        self.vm.board.memory_mib()
    }

    /// Its virtio devices.
    pub fn devices(&self) -> Vec<DeviceConfig> {
        self.platform.virtio.iter().map(|saved| saved.config()).collect()
    }

    fn copy_on_write_drives(&self) -> Vec<String> {
        let mut ids = Vec::new();
        for device in self.devices() {
            if let DeviceConfig::Drive(drive) = device
                && drive.copy_on_write
            {
                ids.push(drive.id);
            }
        }
        ids
    }

    /// The CPU that its guest needs.
    pub fn cpu_report(&self) -> CpuReport {
        self.vm.cpu_report()
    }

    /// How its guest's CPU was configured at the boot.
    pub fn cpu_config(&self) -> &CpuConfig {
        self.vm.cpu_config()
    }

    /// Checks that `host` has the CPU that the guest needs, as a restore would.
    pub fn check_host(&self, host: &Host) -> Result<()> {
        Ok(self.vm.check_host(host.kvm())?)
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Snapshot").field("info", &self.info).finish_non_exhaustive()
    }
}
