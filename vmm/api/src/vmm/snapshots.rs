//! `/snapshot/create`, `/snapshot/load` and `/snapshot/working-set`.

use std::path::{Path, PathBuf};

use calve_snapshot::{Destination, FilesInUse, LoosePaths, Role};
use calve_vm::{Snapshot, Source, VmConfig};
use serde::Deserialize;

use super::Vmm;
use crate::devices::Overrides;
use crate::devices::bodies::{DriveOverride, NetworkOverride, VsockOverride};
use crate::fault::{Fault, Result, ensure};
use crate::files::{open, real_path};
use crate::machine_config::PageSize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SnapshotCreate {
    pub(crate) snapshot_type: Option<SnapshotType>,
    snapshot_path: PathBuf,
    mem_file_path: PathBuf,
}

#[derive(Deserialize, PartialEq)]
pub(crate) enum SnapshotType {
    Full,
    Diff,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SnapshotLoad {
    snapshot_path: PathBuf,
    mem_backend: Option<MemoryBackend>,
    mem_file_path: Option<PathBuf>,
    resume_vm: Option<bool>,
    clock_realtime: Option<bool>,
    drive_overrides: Option<Vec<DriveOverride>>,
    network_overrides: Option<Vec<NetworkOverride>>,
    vsock_override: Option<VsockOverride>,
    track_dirty_pages: Option<bool>,
    enable_diff_snapshots: Option<bool>,
    huge_pages: Option<PageSize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MemoryBackend {
    backend_type: MemoryBackendType,
    backend_path: PathBuf,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
enum MemoryBackendType {
    File,
    Uffd,
}

/// This request is calve's own, and not Firecracker's.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WorkingSetRecord {
    snapshot_path: PathBuf,
}

impl Vmm {
    pub(crate) fn create_snapshot(&mut self, request: SnapshotCreate) -> Result<()> {
        let tracks_dirty_pages = self.settings.tracks_dirty_pages;
        let machine = self.started()?;
        ensure(!machine.is_running(), || "the microVM is running; PATCH /vm to Paused first")?;
        machine.snapshot(Destination::Loose {
            state: &request.snapshot_path,
            memory: &request.mem_file_path,
            is_diff: request.snapshot_type == Some(SnapshotType::Diff),
        })?;
        // Not sooner: up to the first snapshot the page map has all that a diff needs, at no cost.
        if tracks_dirty_pages {
            machine.track_dirty_pages()?;
        }
        Ok(())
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
            _ => return Err(Fault::new("give exactly one of mem_backend and mem_file_path")),
        };
        let mut files = self.files.clone();
        let (mut snapshot, paths) =
            self.open_snapshot(&request.snapshot_path, backend, &memory, &mut files)?;
        self.settings.cpu.check_load(&snapshot)?;
        if let Some(huge_pages) = request.huge_pages.and_then(PageSize::chosen) {
            snapshot.huge_pages = huge_pages;
        }
        snapshot.advances_clock = request.clock_realtime == Some(true);
        let overrides = Overrides {
            drives: request.drive_overrides.unwrap_or_default(),
            networks: request.network_overrides.unwrap_or_default(),
            vsock: request.vsock_override,
        };
        let restore = || {
            let state = &request.snapshot_path;
            self.devices.reopen(snapshot.devices(), state, paths, overrides, &mut self.taps)?;
            self.build(VmConfig { files, ..VmConfig::new(Source::Restore(snapshot)) }).map(drop)
        };
        restore().inspect_err(|_| self.devices.abandon())?;
        if backend == MemoryBackendType::File {
            self.userfault.release();
        }
        self.settings.tracks_dirty_pages =
            [request.track_dirty_pages, request.enable_diff_snapshots].contains(&Some(true));
        if request.resume_vm == Some(true) {
            crate::devices::live::resume(self.started()?)?;
        }
        Ok(())
    }

    /// Also adds the snapshot's files to `files`.
    fn open_snapshot(
        &self,
        state_path: &Path,
        backend: MemoryBackendType,
        memory_path: &Path,
        files: &mut FilesInUse,
    ) -> Result<(Snapshot, LoosePaths)> {
        let real_state_path = real_path(state_path);
        let (paths, state, snapshot) = match backend {
            MemoryBackendType::File => {
                let (paths, state, memory) =
                    LoosePaths::open(&real_state_path, &real_path(memory_path))
                        .map_err(Fault::of)?;
                files.add("the memory file that was loaded", &memory.files()[0], Role::Memory)?;
                let snapshot = Snapshot::from_image(&state, memory);
                (paths, state, snapshot)
            }
            MemoryBackendType::Uffd => {
                let paths = LoosePaths::of(&real_state_path);
                ensure(!paths.is_set_aside(), || set_aside(&real_state_path))?;
                let state = open("state file", state_path)?;
                let snapshot =
                    Snapshot::from_supplier(&state, self.userfault.supplier(memory_path)?);
                (paths, state, snapshot)
            }
        };
        let snapshot =
            snapshot.map_err(|error| Fault::cannot(&format!("load {state_path:?}"), error))?;
        files.add("the state file that was loaded", &state, Role::State)?;
        Ok((snapshot, paths))
    }
}

/// A userfaultfd's server opens the memory file by its name, which may be the newer one's by now.
fn set_aside(state: &Path) -> String {
    format!(
        "cannot load {state:?} with Uffd: it is being replaced, or its writer was killed; in that \
         case rename each .calve-previous-NAME beside its files to NAME, the state file last"
    )
}
