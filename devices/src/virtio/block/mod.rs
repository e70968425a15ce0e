//! The block device. Reads from the host's cache are served at once, and the rest by threads.

mod held;
mod request;
mod workers;

use std::ffi::OsString;
use std::io::PipeWriter;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use calve_disk::{Disk, LayerId};
use calve_snapshot::Section;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_F_WRITE_ZEROES,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use self::held::Held;
use self::request::{Failure, Finished, MAX_RANGE_SECTORS, MAX_RANGES, Request, SECTOR_SIZE};
use self::workers::Workers;
use super::limiter::{Limiter, SavedLimiter};
use super::queue::QUEUE_SIZE;
use super::{Backend, CoreHandle, DeviceCounters, Queues, Result, Wake, feature, has_feature};
use crate::config::{DeviceConfig, DriveConfig};
use crate::{Error, LogLimit, StateError};

/// The block device.
pub struct Block {
    config: DriveConfig,
    storage: Arc<Storage>,
    /// The layer that a snapshot's disk must end with.
    captured: Option<LayerId>,
    /// The size that the driver knows, which after a restore may not be the disk's.
    size: u64,
    limiter: Limiter,
    workers: Workers,
    /// Without it, a request fails if the host's disk is full.
    held: Option<Held>,
    /// A driver that turns down the offer of flush expects every write to be durable.
    writes_through: bool,
    failures: LogLimit,
    counters: DeviceCounters,
}

/// A disk, and how the drive uses it.
struct Storage {
    disk: Arc<Disk>,
    /// Nothing can read it after a crash of the host, so it needs no syncs.
    is_scratch: bool,
    /// The drive's setting. A disk with an overlay could take writes despite it.
    is_read_only: bool,
}

/// Its part of a snapshot.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedBlock {
    id: String,
    path: Vec<u8>,
    read_only: bool,
    flush: bool,
    size: u64,
    /// For a copy-on-write drive, the id of the layer that holds its content.
    layer: Option<[u8; 16]>,
    limiter: SavedLimiter,
}

impl Section for SavedBlock {
    const KIND: &'static str = "block";
    const VERSION: u32 = 1;
}

impl SavedBlock {
    pub(super) fn config(&self) -> DriveConfig {
        DriveConfig {
            id: self.id.clone(),
            path: OsString::from_vec(self.path.clone()).into(),
            read_only: self.read_only,
            copy_on_write: self.layer.is_some(),
            flush: self.flush,
            rate_limit: self.limiter.config(),
        }
    }
}

impl Block {
    pub(super) fn new(
        config: DriveConfig,
        disk: Disk,
        is_scratch: bool,
        saved: Option<&SavedBlock>,
    ) -> std::result::Result<Self, Error> {
        let captured = disk.last_immutable_id();
        if let Some((expected, found)) =
            saved.and_then(|saved| saved.layer.map(LayerId::from_bytes)).zip(captured)
            && expected != found
        {
            let cause = StateError::WrongLayer { expected, found };
            return Err(Error::restoring(DeviceConfig::Drive(config), cause));
        }
        Ok(Self {
            limiter: Limiter::new(config.rate_limit, saved.map(|saved| &saved.limiter)),
            size: saved.map_or(disk.size(), |saved| saved.size),
            storage: Arc::new(Storage {
                disk: Arc::new(disk),
                is_scratch,
                is_read_only: config.read_only,
            }),
            config,
            captured,
            workers: Workers::default(),
            held: None,
            writes_through: false,
            failures: LogLimit::default(),
            counters: DeviceCounters::default(),
        })
    }

    pub(super) fn save(&self) -> SavedBlock {
        SavedBlock {
            id: self.config.id.clone(),
            path: self.config.path.as_os_str().as_bytes().into(),
            read_only: self.config.read_only,
            flush: self.config.flush,
            size: self.size,
            layer: self.captured.map(LayerId::to_bytes),
            limiter: self.limiter.save(),
        }
    }

    /// Updates the size that the driver sees to that of the disk.
    pub(super) fn refresh_size(&mut self) {
        self.size = self.storage.disk.size();
    }

    /// Swaps a raw image for another. Requests that have begun finish on the old one.
    pub fn replace_disk(&mut self, disk: Disk, path: PathBuf) {
        let storage = Storage {
            disk: Arc::new(disk),
            is_scratch: false,
            is_read_only: self.config.read_only,
        };
        (self.storage, self.config.path) = (Arc::new(storage), path);
        self.refresh_size();
    }

    /// Its disk.
    pub fn disk(&self) -> Arc<Disk> {
        self.storage.disk.clone()
    }

    /// Records the layer into which the snapshot that is being taken has captured the disk.
    pub fn set_captured(&mut self, layer: LayerId) {
        self.captured = Some(layer);
    }

    /// Holds back the requests that find the host's disk full, and all after them, until there is
    /// space. It then writes a byte to `alarm`, once between two calls of [`Self::waits_for_space`].
    pub fn hold_when_full(&mut self, alarm: Arc<PipeWriter>) {
        self.held = Some(Held::new(alarm));
    }

    /// Whether it is holding requests back. It must not be saved while it is.
    pub fn waits_for_space(&mut self) -> bool {
        self.held.iter_mut().for_each(Held::rearm);
        self.time_to_retry().is_some()
    }

    /// Starts the requests again that it has held back.
    pub fn retry_held(&mut self) {
        for chain in self.held.iter_mut().flat_map(Held::take) {
            // It was parsed before, and only its lengths can make that fail.
            if let Ok(request) = Request::parse(chain, self.storage.clone(), self.writes_through) {
                self.workers.submit(request);
            }
        }
    }

    fn time_to_retry(&self) -> Option<Duration> {
        self.held.as_ref()?.time_to_retry()
    }

    fn complete(&mut self, finished: Finished, queues: &mut Queues) {
        if let Err(Failure::Disk(calve_disk::Error::NoSpace { .. })) = finished.outcome
            && let Some(held) = &mut self.held
        {
            held.push(finished.chain);
            return queues.serve_again_in(Duration::ZERO);
        }
        finished.count(&mut self.counters);
        if let Err(Failure::Disk(error)) = finished.outcome {
            self.failures
                .warn(format_args!("the drive {:?} failed a request: {error}", self.config.id));
        }
        queues[0].complete(finished.chain, finished.written);
    }

    /// Bounds the requests in flight, because a hostile driver can offer the same one many times.
    fn is_saturated(&self) -> bool {
        self.workers.in_flight() >= QUEUE_SIZE.into()
    }
}

impl Storage {
    fn flush(&self) -> std::result::Result<(), calve_disk::Error> {
        if self.is_scratch { self.disk.flush_to_cache() } else { self.disk.flush() }
    }
}

impl Drop for Storage {
    /// A disk that is closed with its tables unwritten syncs, which for a scratch one is wasted.
    fn drop(&mut self) {
        if self.is_scratch {
            let _ = self.flush();
        }
    }
}

impl Backend for Block {
    fn device_id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn queue_count(&self) -> usize {
        1
    }

    fn features(&self) -> u64 {
        let DriveConfig { read_only, flush, .. } = self.config;
        feature(VIRTIO_BLK_F_SEG_MAX, true)
            | feature(VIRTIO_BLK_F_RO, read_only)
            | feature(VIRTIO_BLK_F_FLUSH, flush)
            | feature(VIRTIO_BLK_F_DISCARD, !read_only)
            | feature(VIRTIO_BLK_F_WRITE_ZEROES, !read_only)
    }

    fn config_space(&self) -> Vec<u8> {
        const DISCARD_ALIGNMENT: u32 = 4096 / SECTOR_SIZE as u32;
        const MAY_UNMAP: u32 = 1;
        // The header and the status take a descriptor each.
        let max_segments = u32::from(QUEUE_SIZE) - 2;
        let ranges = [MAX_RANGE_SECTORS, MAX_RANGES as u32];
        let words = [
            &[0, max_segments, 0, 0, 0, 0, 0][..],
            &ranges,
            &[DISCARD_ALIGNMENT],
            &ranges,
            &[MAY_UNMAP],
        ];
        let capacity = (self.size / SECTOR_SIZE).to_le_bytes();
        capacity.into_iter().chain(words.concat().into_iter().flat_map(u32::to_le_bytes)).collect()
    }

    fn config(&self) -> DeviceConfig {
        DeviceConfig::Drive(self.config.clone())
    }

    fn update(&mut self, config: &DeviceConfig) {
        if let DeviceConfig::Drive(config) = config {
            self.config.rate_limit = config.rate_limit;
            self.limiter.update(config.rate_limit);
        }
    }

    fn activate(&mut self, features: u64, core: CoreHandle) {
        self.writes_through = self.config.flush && !has_feature(features, VIRTIO_BLK_F_FLUSH);
        self.workers.set_core(core);
    }

    fn reset(&mut self) {
        self.held.iter_mut().for_each(|held| drop(held.take()));
    }

    fn takes_kicks(&self) -> bool {
        self.workers.has_threads()
    }

    fn serve(&mut self, _wake: Wake, queues: &mut Queues) -> Result<()> {
        match self.time_to_retry() {
            Some(Duration::ZERO) => self.retry_held(),
            Some(delay) => {
                queues.serve_again_in(delay);
                return Ok(());
            }
            None => {}
        }
        while !self.is_saturated() && queues[0].peek()?.is_some() && self.limiter.admits(queues) {
            let request =
                Request::parse(queues[0].take(), self.storage.clone(), self.writes_through)?;
            self.limiter.charge(request.data_len());
            match request.try_now(&self.config.id) {
                Ok(finished) => self.complete(finished, queues),
                Err(request) => self.workers.submit(request),
            }
        }
        self.workers.start();
        Ok(())
    }

    fn collect(&mut self, queues: &mut Queues, wait: bool) {
        if self.is_saturated() {
            queues.serve_again_in(Duration::ZERO);
        }
        for finished in self.workers.take_finished(wait) {
            self.complete(finished, queues);
        }
    }

    fn counters(&self) -> DeviceCounters {
        DeviceCounters { throttled: self.limiter.flow.throttled, ..self.counters }
    }
}
