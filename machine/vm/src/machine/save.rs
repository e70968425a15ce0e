//! Writes a machine to a snapshot's open files.
//!
//! A running guest is saved by pre-copy. It keeps running while its RAM and disks are copied, and
//! again while what it dirtied meanwhile is, until little enough is left to copy in a short pause.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use calve_devices::config::{DeviceConfig, DriveConfig};
use calve_devices::virtio::Virtio;
use calve_disk::{Capture, Disk};
use calve_memory::{ImageWriter, PAGE_SIZE, PageSet, Pages, Remainder};
use calve_snapshot::memory::Image;
use calve_snapshot::{Contents, LayerFile, SnapshotFiles, SnapshotInfo, StateWriter};

use super::Machine;
use crate::sync::lock;
use crate::{Error, Result};

/// Copying this many pages takes a fraction of a millisecond, so another pass would gain nothing.
const FEW_PAGES: u64 = 512;
/// A remainder up to this is set aside in RAM. A larger one is written while the guest waits.
const MAX_REMAINDER_PAGES: u64 = 16_384;
/// With the rule that each must shrink the remainder, this bounds the time that a snapshot takes.
const MAX_PASSES: usize = 16;

/// What a snapshot cost the guest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SnapshotReport {
    /// How long a running guest was stopped.
    pub pause: Duration,
    /// The RAM that was copied in that time. It is large if the guest writes faster than calve
    /// copies.
    pub bytes_copied_in_pause: u64,
}

/// What a caller does just before and after a snapshot's pause. `()` does nothing.
pub trait SaveHooks {
    /// Called when the pre-copy has done all that it can. For as long as it returns false, pages
    /// that the guest dirties are copied again, so it should wait a little first.
    fn ends_pre_copy(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Called when the pre-copy is done, while the guest still runs. It returns the guest frame
    /// numbers of pages that must be zeros in the snapshot, whatever they hold.
    fn before_pause(&mut self) -> Result<Vec<Range<u64>>> {
        Ok(Vec::new())
    }

    /// Called last of all before the pause, while the devices still work.
    fn await_instant(&mut self, _machine: &Machine) -> Result<()> {
        Ok(())
    }

    /// Called as soon as the guest is paused.
    fn after_pause(&mut self) -> Result<()> {
        Ok(())
    }

    /// Called when all has been taken, while the guest is still paused.
    fn before_resume(&mut self) -> Result<()> {
        Ok(())
    }

    /// Called when the guest runs again, unless the snapshot has failed by then.
    fn after_resume(&mut self) {}
}

impl SaveHooks for () {}

/// A copy-on-write drive.
pub(super) struct LayeredDrive {
    device: Arc<Virtio>,
    pub(super) config: DriveConfig,
    pub(super) disk: Arc<Disk>,
}

/// The copying of one drive to its layer.
struct DriveCapture {
    device: Arc<Virtio>,
    capture: Capture,
}

/// What was taken during the pause, and is written after it.
struct PauseCopy {
    state: StateWriter,
    remainder: Remainder,
    wiped_frames: Vec<Range<u64>>,
    report: SnapshotReport,
}

impl Machine {
    /// Fills a snapshot's files, which the caller then publishes. For a diff, it also returns the
    /// pages that the memory file holds.
    pub fn save(
        &mut self,
        files: &SnapshotFiles,
        hooks: &mut dyn SaveHooks,
    ) -> Result<(SnapshotReport, Vec<Pages>)> {
        let ram = self.ram.clone();
        let saved = match &files.contents {
            Contents::Full => self.save_image(files, None, false, hooks),
            Contents::Diff(id, parent) => {
                let is_the_backing = self.origin == Some(*id) && ram.image().is_some();
                self.save_image(files, Some(parent), is_the_backing, hooks)
            }
            Contents::DiffFromOrigin => {
                self.save_image(files, ram.image(), ram.image().is_some(), hooks)
            }
            Contents::DirtyPages => self.save_dirty_pages(files),
        }?;
        // A snapshot leaves raw images and pmem files out. They are flushed, so that a copy of one
        // that is made next has every write.
        for device in self.platform.virtio() {
            device.flush()?;
        }
        Ok(saved)
    }

    fn save_image(
        &mut self,
        files: &SnapshotFiles,
        parent: Option<&Image>,
        is_parent_the_backing: bool,
        hooks: &mut dyn SaveHooks,
    ) -> Result<(SnapshotReport, Vec<Pages>)> {
        let ram = self.ram.clone();
        let mut writer = ImageWriter::new(&ram, &files.memory, parent, files.will_be_synced)?;
        let copied = self.copy(files, &mut writer, is_parent_the_backing, hooks);
        self.dirty_log.set(false)?;
        let PauseCopy { state, remainder, wiped_frames, report } = copied?;
        let runs = writer.finish(remainder, &ram.pages_at_frames(&wiped_frames))?;
        state.write_to(&files.state)?;
        Ok((report, runs))
    }

    /// The pre-copy and the pause. It leaves the dirty log on.
    fn copy(
        &mut self,
        files: &SnapshotFiles,
        writer: &mut ImageWriter<'_>,
        is_parent_the_backing: bool,
        hooks: &mut dyn SaveHooks,
    ) -> Result<PauseCopy> {
        let was_running = self.is_running();
        self.dirty_log.set(was_running)?;
        let mut captures = self.begin_captures(files)?;
        writer.leave_out(self.pages_of_devices(Virtio::reported_pages));
        writer.write_all(is_parent_the_backing)?;
        let mut pending = self.pre_copy(writer, &mut captures)?;
        while !hooks.ends_pre_copy()? {
            writer.rewrite(&pending)?;
            pending = self.pre_copy(writer, &mut captures)?;
        }
        let capacity = (2 * pending.count() + 2 * FEW_PAGES).min(MAX_REMAINDER_PAGES);
        let mut remainder = Remainder::with_capacity(if was_running { capacity } else { 0 });
        let wiped_frames = hooks.before_pause()?;
        hooks.await_instant(self)?;

        self.quiesce_devices();
        let paused_at = Instant::now();
        let taken = self.pause().and_then(|()| {
            hooks.after_pause()?;
            let mut pages = self.dirty_log.take_last()?;
            pages.merge(&pending);
            if !remainder.take(&self.ram, &pages) {
                writer.rewrite(&pages)?;
            }
            let state = self.save_state(captures)?;
            hooks.before_resume()?;
            Ok((state, pages.count() * PAGE_SIZE as u64))
        });
        let mut pause = Duration::ZERO;
        if was_running {
            self.resume()?;
            pause = paused_at.elapsed();
        }
        let (state, bytes_copied_in_pause) = taken?;
        hooks.after_resume();
        let report = SnapshotReport { pause, bytes_copied_in_pause };
        Ok(PauseCopy { state, remainder, wiped_frames, report })
    }

    /// Copies dirty pages and disk blocks for as long as that helps. Returns the pages that are
    /// left to copy.
    fn pre_copy(
        &mut self,
        writer: &mut ImageWriter<'_>,
        captures: &mut [DriveCapture],
    ) -> Result<PageSet> {
        let mut previous = u64::MAX;
        for _ in 0..MAX_PASSES {
            let mut disk_bytes = 0;
            for DriveCapture { device, capture } in captures.iter_mut() {
                disk_bytes += capture.copy_changes().map_err(disk_error(device))?;
            }
            let pages = self.dirty_log.take()?;
            // What a disk's pass had to copy is the best guess at what it has left.
            let count = pages.count() + disk_bytes / PAGE_SIZE as u64;
            if count <= FEW_PAGES || count > previous / 8 * 7 {
                return Ok(pages);
            }
            writer.rewrite(&pages)?;
            previous = count;
        }
        Ok(PageSet::default())
    }

    /// Firecracker's diff has no pre-copy, and leaves the machine paused.
    fn save_dirty_pages(&mut self, files: &SnapshotFiles) -> Result<(SnapshotReport, Vec<Pages>)> {
        self.pause()?;
        self.save_state(self.begin_captures(files)?)?.write_to(&files.state)?;
        let pages = self.dirty_log.since_checkpoint(&self.ram)?;
        calve_memory::write_pages(&self.ram, &pages, &files.memory)?;
        let bytes_copied_in_pause = pages.count() * PAGE_SIZE as u64;
        Ok((SnapshotReport { pause: Duration::ZERO, bytes_copied_in_pause }, pages.runs()))
    }

    pub(super) fn pages_of_devices(&self, pages_of: fn(&Virtio) -> PageSet) -> PageSet {
        let mut pages = PageSet::default();
        for device in self.platform.virtio() {
            pages.merge(&pages_of(device));
        }
        pages
    }

    pub(super) fn layered_drives(&self) -> Vec<LayeredDrive> {
        let mut drives = Vec::new();
        for device in self.platform.virtio() {
            if let DeviceConfig::Drive(config) = device.config()
                && config.copy_on_write
                && let Some(disk) = device.with_block(|block| block.disk())
            {
                drives.push(LayeredDrive { device: device.clone(), config, disk });
            }
        }
        drives
    }

    fn begin_captures(&self, files: &SnapshotFiles) -> Result<Vec<DriveCapture>> {
        let mut captures = Vec::new();
        for LayeredDrive { device, config, disk } in self.layered_drives() {
            let Some(LayerFile { file, base_name, parent }) = files.layers.get(&config.id) else {
                return Err(Error::missing(&device.config(), "a file for its layer"));
            };
            let file = file.try_clone().map_err(Error::during("duplicate a layer's fd"))?;
            let capture = match parent {
                Some(parent) => disk.begin_increment(file, parent, base_name),
                None => disk.begin_capture(file, base_name),
            };
            let capture = capture.map_err(disk_error(&device))?;
            captures.push(DriveCapture { device, capture });
        }
        Ok(captures)
    }

    /// Everything but RAM. The machine must be paused.
    fn save_state(&self, captures: Vec<DriveCapture>) -> Result<StateWriter> {
        self.debugging.check_has_no_breakpoints()?;
        self.check_has_space()?;
        for DriveCapture { device, capture } in captures {
            let layer = capture.finish().map_err(disk_error(&device))?;
            device.with_block(|block| block.set_captured(layer));
        }
        let mut sections = StateWriter::default();
        sections.add(&SnapshotInfo::new(self.ram.pages(), self.huge_pages)?);
        for device in self.platform.devices() {
            device.save(&mut sections);
        }
        let locks: Vec<_> = self.vcpus.iter().map(|vcpu| lock(vcpu)).collect();
        let vcpus: Vec<_> = locks.iter().map(|vcpu| &**vcpu).collect();
        self.vm.save(&vcpus, &mut sections)?;
        Ok(sections)
    }
}

fn disk_error(device: &Virtio) -> impl FnOnce(calve_disk::Error) -> Error {
    |error| Error::of_disk(device.config(), error)
}
