//! Writes the sandbox's own saved states: its changes since the last one, or the disk that it leaves.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use calve_home::saved::{Description, Layers, Place, SavedStates};
use calve_protocol::control::SavedCost;
use calve_protocol::manifest::ROOT_DRIVE;
use calve_protocol::snapshot::MemoryFds;
use calve_protocol::{During, Error, Fd, Result, lock};
use calve_snapshot::memory::Image;
use calve_snapshot::{
    Contents, HugePages, LayerFile, SnapshotFiles, SnapshotId, SnapshotInfo, directory,
};

use crate::lineage::Lineage;
use crate::running::Running;
use crate::saving;

/// Saves the VM at `place`. If that fails, nothing has changed.
pub(crate) fn save(
    running: &Running<'_>,
    tasks: &UnixStream,
    states: &SavedStates,
    place: Place<'_>,
) -> Result<SavedCost> {
    let mut lineage = lock(&running.lineage);
    let mut layers = lineage.to_build_on();
    let mut draft = states.draft()?;
    let parent = layers.memory.clone().map(MemoryFds::into_image).transpose()?;
    let mut files = SnapshotFiles {
        state: draft.add_state()?,
        memory: draft.add_memory(&layers)?,
        layers: Default::default(),
        contents: match &parent {
            Some(parent) => Contents::Diff(new_id()?, parent.clone()),
            None => Contents::Full,
        },
        will_be_synced: true,
    };
    if let Some(below) = layers.disk.last() {
        let (file, base_name) = draft.add_layer(&layers)?;
        let parent = Some(below.file().try_clone().during(|| "duplicate an fd")?);
        files.layers.insert(ROOT_DRIVE.into(), LayerFile { file, base_name, parent });
    }
    let (cost, pages) = saving::save(running, tasks, &files, None)?;
    saving::check_runs(&pages, &running.manifest)?;

    // No later worker may get an fd through which it could change this state.
    let memory = saving::open_read_only(&files.memory)?;
    layers.memory = Some(MemoryFds::of(&match parent {
        Some(parent) => parent.with_diff(memory, &pages),
        None => Image::flat(memory),
    }));
    for layer in files.layers.values() {
        layers.disk.push(Fd::new(saving::open_read_only(&layer.file)?));
    }
    sync_record(running)?;
    let summary =
        draft.publish(place, describe(&mut lineage, running)?, &layers, lineage.are_durable)?;
    // Any file that had to be copied is shared from here on.
    let published = states.load(place).ok().flatten().map(|state| state.layers);
    lineage.are_durable = published.is_some();
    lineage.layers = published.unwrap_or(layers);
    lineage.streamed_from = None;
    lineage.origin.iter_mut().for_each(|origin| origin.is_superseded = true);
    Ok(SavedCost { cost, created: summary.created, stored_bytes: summary.stored_bytes })
}

/// Keeps the disk of a VM that has ended, so that it can be booted.
pub(crate) fn keep_disk(running: &Running<'_>) -> Result<()> {
    let Some(overlay) = &*lock(&running.overlay) else { return Ok(()) };
    let mut lineage = lock(&running.lineage);
    // The holes in a disk that is still arriving would be taken for zeros.
    if lineage.streamed_from.as_ref().is_some_and(|it| !it.join(directory::MEMORY).exists()) {
        return Err(Error::Config("it had not fully arrived from its store".into()));
    }
    let states = SavedStates::create(running.directory)?;
    let inode = |file: &File| file.metadata().map(|it| it.ino()).ok();
    if states.load(Place::Stopped)?.is_some_and(|kept| inode(kept.top.file()) == inode(overlay)) {
        return Ok(());
    }
    states.delete(Place::Stopped)?;
    let mut draft = states.draft()?;
    draft.add_overlay(overlay)?;
    sync_record(running)?;
    let layers = Layers { memory: None, disk: lineage.under_overlay.clone() };
    draft.publish(Place::Stopped, describe(&mut lineage, running)?, &layers, false)?;
    states.hold(&Layers::default());
    Ok(())
}

fn new_id() -> Result<SnapshotId> {
    Ok(SnapshotInfo::new(0, HugePages::None)?.id)
}

fn describe(lineage: &mut Lineage, running: &Running<'_>) -> Result<Description> {
    let id = new_id()?;
    Ok(Description {
        id,
        family: *lineage.family.get_or_insert(id),
        manifest: running.manifest.clone(),
        exit_code: running.record().info.exit_code,
    })
}

fn sync_record(running: &Running<'_>) -> Result<()> {
    let _unchanging = running.record();
    running.directory.sync_record()
}
