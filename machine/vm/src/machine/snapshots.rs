//! Snapshots and working sets that the machine's own process publishes. A jailed machine leaves
//! that to another process, and only fills the files.

use std::path::Path;

use calve_memory::Ram;
use calve_snapshot::memory::WorkingSet;
use calve_snapshot::{
    Destination, DiskBase, NewFile, Role, SnapshotId, SnapshotWriter, directory, layer_path,
};

use super::{Machine, SnapshotReport};
use crate::{Error, Result};

impl Machine {
    /// Takes a snapshot and publishes it.
    pub fn snapshot(&mut self, destination: Destination<'_>) -> Result<SnapshotReport> {
        let drives = self.layered_drives();
        let mut bases = Vec::new();
        for drive in &drives {
            let (id, path) = (drive.config.id.clone(), drive.config.path.clone());
            bases.extend(drive.disk.base_file().map(|file| DiskBase { id, file, path }));
        }
        if let Destination::Loose { state, memory, .. } = destination {
            let mut files = self.files.clone();
            files.add_path("the new state file", state, Role::State)?;
            files.add_path("the new memory file", memory, Role::Memory)?;
            for base in &bases {
                files.add_path("a new disk layer", &layer_path(state, &base.id), Role::Layer)?;
            }
        }
        let writer = SnapshotWriter::create(destination, self.ram.pages(), &bases)
            .map_err(Error::of_destination)?;
        let (report, runs) = self.save(writer.files(), &mut ())?;
        writer.publish(runs)?;
        Ok(report)
    }

    /// Makes this instant the one from which the next of Firecracker's diffs counts dirty pages.
    /// The machine must be paused.
    pub fn track_dirty_pages(&mut self) -> Result<()> {
        self.dirty_log.set_checkpoint()
    }

    /// The snapshot that this clone maps, and the pages of it that have been used so far.
    pub fn working_set(&self) -> Result<(SnapshotId, WorkingSet)> {
        let Some(origin) = self.origin.filter(|_| self.ram.image().is_some()) else {
            let problem = "only a clone that maps its snapshot has a working set";
            return Err(Error::Config(problem.into()));
        };
        Ok((origin, self.ram.working_set()?))
    }

    /// Its RAM, for another process to measure its working set.
    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    /// Adds its working set to its snapshot, which is a directory or a loose state file.
    pub fn record_working_set(&self, snapshot: &Path) -> Result<()> {
        let (id, working_set) = self.working_set()?;
        let state =
            if snapshot.is_dir() { snapshot.join(directory::STATE) } else { snapshot.into() };
        let new = NewFile::create(&state).map_err(Error::of_destination)?;
        Ok(working_set.store(id, new)?)
    }
}
