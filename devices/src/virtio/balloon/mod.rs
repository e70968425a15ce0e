//! The memory balloon, with statistics, and free page hinting and reporting.

mod hinting;

use std::time::{Duration, Instant};

use calve_snapshot::Section;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::GuestAddress;

pub use self::hinting::Hinting;
use self::hinting::SavedHinting;
use super::buffers::Buffers;
use super::memory::Memory;
use super::{
    Backend, CoreHandle, DeviceCounters, Queues, Result, Wake, feature, field, has_feature,
};
use crate::config::{BalloonConfig, BalloonStatistics, DeviceConfig};

const F_STATISTICS: u32 = 1;
const F_DEFLATE_ON_OOM: u32 = 2;
const F_HINTING: u32 = 3;
const F_REPORTING: u32 = 5;

// A queue whose feature was not accepted has no index, so those of hints and reports vary.
const INFLATE: usize = 0;
const DEFLATE: usize = 1;
const STATISTICS: usize = 2;

/// The balloon's pages have this size on every architecture.
const PAGE_SIZE: usize = 4096;
const PAGES_IN_MIB: u32 = 256;
/// Linux sends 256 at a time. Pages past this stay with the guest, which is always safe.
const MAX_PAGES_IN_REQUEST: usize = 1024;
/// The specification has 16 tags so far.
const MAX_TAGS: usize = 64;
const STATISTIC_LEN: usize = 10;

/// The balloon device.
pub struct Balloon {
    config: BalloonConfig,
    statistics: BalloonStatistics,
    hinting: Hinting,
    features: u64,
    /// When to hand back the buffer that the driver last filled, which asks it for new values.
    next_poll: Option<Instant>,
    counters: DeviceCounters,
}

/// Its part of a snapshot.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedBalloon {
    target_mib: u32,
    deflate_on_oom: bool,
    statistics_interval: Duration,
    free_page_reporting: bool,
    actual_pages: u32,
    statistics: Vec<(u16, u64)>,
    /// Present if the device offers hinting.
    hinting: Option<SavedHinting>,
}

impl Section for SavedBalloon {
    const KIND: &'static str = "balloon";
    const VERSION: u32 = 1;
}

impl SavedBalloon {
    pub(super) fn config(&self) -> BalloonConfig {
        let Self { target_mib, deflate_on_oom, statistics_interval, free_page_reporting, .. } =
            *self;
        let free_page_hinting = self.hinting.is_some();
        BalloonConfig {
            target_mib,
            deflate_on_oom,
            statistics_interval,
            free_page_reporting,
            free_page_hinting,
        }
    }
}

impl Balloon {
    /// A device that is new, or as it was saved.
    pub(super) fn new(config: BalloonConfig, saved: Option<&SavedBalloon>) -> Self {
        let (mut statistics, mut hinting) = (BalloonStatistics::default(), Hinting::default());
        if let Some(saved) = saved {
            statistics.actual_pages = saved.actual_pages;
            statistics.values.extend(saved.statistics.iter().copied());
            hinting = saved.hinting.as_ref().map_or(hinting, Hinting::restore);
        }
        Self {
            config,
            statistics,
            hinting,
            features: 0,
            next_poll: None,
            counters: DeviceCounters::default(),
        }
    }

    pub(super) fn save(&self) -> SavedBalloon {
        let BalloonConfig {
            target_mib,
            deflate_on_oom,
            statistics_interval,
            free_page_reporting,
            ..
        } = self.config;
        SavedBalloon {
            target_mib,
            deflate_on_oom,
            statistics_interval,
            free_page_reporting,
            actual_pages: self.statistics.actual_pages,
            statistics: self.statistics.values.clone().into_iter().collect(),
            hinting: self.config.free_page_hinting.then(|| self.hinting.save()),
        }
    }

    /// The statistics that the guest last reported.
    pub fn statistics(&self) -> BalloonStatistics {
        self.statistics.clone()
    }

    /// Its free page hinting, if the driver has accepted that.
    pub fn hinting(&mut self) -> Option<&mut Hinting> {
        has_feature(self.features, F_HINTING).then_some(&mut self.hinting)
    }

    /// The filled buffer stays in its queue until the next poll, so a snapshot need not hold it.
    fn serve_statistics(&mut self, queues: &mut Queues) -> Result<()> {
        let Some(filled) = queues[STATISTICS].peek()? else { return Ok(()) };
        let now = Instant::now();
        if self.next_poll.is_none() {
            let mut bytes = [0; MAX_TAGS * STATISTIC_LEN];
            let len = filled.readable.read(0, &mut bytes);
            let entries = bytes[..len].chunks_exact(STATISTIC_LEN);
            let parse =
                |entry| (u16::from_le_bytes(field(entry, 0)), u64::from_le_bytes(field(entry, 2)));
            self.statistics.values = entries.map(parse).collect();
            self.counters.statistics_updates += 1;
            self.next_poll =
                now.checked_add(self.config.statistics_interval.max(Duration::from_millis(1)));
        }
        match self.next_poll {
            Some(due) if due > now => queues.serve_again_in(due - now),
            Some(_) => {
                let request = queues[STATISTICS].take();
                queues[STATISTICS].complete(request, 0);
                self.next_poll = None;
                // Looking at the empty queue is what asks the driver for a kick.
                queues.serve_again_in(Duration::ZERO);
            }
            None => {}
        }
        Ok(())
    }
}

/// Frees the pages whose numbers are listed, a run at a time.
fn discard_pages(list: &Buffers, memory: &Memory) {
    let mut bytes = [0; MAX_PAGES_IN_REQUEST * 4];
    let len = list.read(0, &mut bytes);
    let mut pages: Vec<u64> =
        bytes[..len].as_chunks().0.iter().map(|&page| u32::from_le_bytes(page).into()).collect();
    pages.sort_unstable();
    for run in pages.chunk_by(|page, next| page + 1 == *next) {
        memory.discard(GuestAddress(run[0] * PAGE_SIZE as u64), run.len() * PAGE_SIZE);
    }
}

impl Backend for Balloon {
    fn device_id(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn queue_count(&self) -> usize {
        4 + usize::from(self.config.free_page_hinting)
    }

    fn features(&self) -> u64 {
        feature(F_STATISTICS, !self.config.statistics_interval.is_zero())
            | feature(F_DEFLATE_ON_OOM, self.config.deflate_on_oom)
            | feature(F_HINTING, self.config.free_page_hinting)
            | feature(F_REPORTING, self.config.free_page_reporting)
    }

    fn config_space(&self) -> Vec<u8> {
        let target_pages = self.config.target_mib.saturating_mul(PAGES_IN_MIB);
        [target_pages, self.statistics.actual_pages, self.hinting.host_command]
            .map(u32::to_le_bytes)
            .concat()
    }

    fn write_config_space(&mut self, offset: usize, data: &[u8]) {
        if let (4, Ok(actual)) = (offset, data.try_into()) {
            self.statistics.actual_pages = u32::from_le_bytes(actual);
        }
    }

    fn config(&self) -> DeviceConfig {
        DeviceConfig::Balloon(self.config.clone())
    }

    fn update(&mut self, config: &DeviceConfig) {
        let DeviceConfig::Balloon(config) = config else { return };
        self.config.target_mib = config.target_mib;
        let (old, new) = (self.config.statistics_interval, config.statistics_interval);
        // Whether there are statistics at all is a negotiated feature, so it cannot change.
        if old != new && !old.is_zero() && !new.is_zero() {
            self.config.statistics_interval = new;
            self.next_poll = self.next_poll.map(|_| Instant::now());
        }
    }

    fn activate(&mut self, features: u64, _core: CoreHandle) {
        self.features = features;
    }

    fn reset(&mut self) {
        (self.statistics, self.hinting, self.features, self.next_poll) = Default::default();
    }

    fn serve(&mut self, _wake: Wake, queues: &mut Queues) -> Result<()> {
        while let Some(request) = queues[INFLATE].pop()? {
            discard_pages(&request.readable, queues.memory());
            self.counters.inflated.add(request.readable.len() / 4 * PAGE_SIZE);
            queues[INFLATE].complete(request, 0);
        }
        // A page comes back by itself when the guest touches it.
        while let Some(request) = queues[DEFLATE].pop()? {
            self.counters.deflated.add(request.readable.len() / 4 * PAGE_SIZE);
            queues[DEFLATE].complete(request, 0);
        }
        // A state file can claim features that the device has no queues for.
        let [has_statistics, has_hints, has_reports] = [F_STATISTICS, F_HINTING, F_REPORTING]
            .map(|bit| has_feature(self.features & self.features(), bit));
        let hints = STATISTICS + usize::from(has_statistics);
        if has_statistics {
            self.serve_statistics(queues)?;
        }
        if has_hints {
            self.hinting.serve(queues, hints, &mut self.counters.hinted)?;
        }
        if has_reports {
            let reports = &mut queues[hints + usize::from(has_hints)];
            while let Some(mut report) = reports.pop()? {
                self.counters.reported.add(report.writable.free());
                reports.complete(report, 0);
            }
        }
        Ok(())
    }

    fn counters(&self) -> DeviceCounters {
        self.counters
    }
}
