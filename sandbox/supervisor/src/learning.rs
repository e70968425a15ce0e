//! Chooses the working set that a clone prefetches, and learns from the pages that it then uses.
//!
//! A page that was prefetched looks used. So a clone reports only on a set that includes all that it
//! has prefetched: its own job's, or that of the start, which every job's includes.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use calve_home::working_sets::{Subject, WorkingSets};
use calve_memory::PageMap;
use calve_protocol::channel;
use calve_protocol::launch::{JobId, RestoreSpec};
use calve_protocol::worker::RamLayout;
use calve_snapshot::memory::{PAGE_SIZE, Pages, WorkingSet};
use rustix::fs::PROC_SUPER_MAGIC;

/// A machine's RAM has no more regions than this.
const MAX_SPANS: usize = 4;

pub(crate) struct Learner {
    sets: WorkingSets,
    pub(crate) job: Option<JobId>,
    /// `None` if the clone neither prefetches nor learns.
    prefetched: Option<Subject>,
    pub(crate) learns_start: bool,
    ram_pages: u64,
    layout_socket: UnixStream,
    layout: OnceLock<Option<RamLayout>>,
}

/// The worker's part in learning.
#[derive(Default)]
pub(crate) struct WorkerFds {
    pub(crate) working_set: Option<File>,
    pub(crate) layout: Option<UnixStream>,
}

impl Learner {
    /// There is none for a clone that has no place in the cache.
    pub(crate) fn new(spec: &RestoreSpec, memory_mib: u64) -> Option<(Self, WorkerFds)> {
        let (cache, snapshot) = spec.working_sets.cache.as_ref()?;
        let (sets, job) = (WorkingSets::of(&cache.to_path_buf(), *snapshot), spec.working_sets.job);
        // A pool expects more of the same.
        let expected = if spec.is_pooled { job.or_else(|| sets.latest_job()) } else { job };
        let (mut prefetched, mut working_set) = (None, None);
        if spec.working_sets.prefetches {
            let subject = expected.map_or(Subject::Unnamed, Subject::Job);
            (prefetched, working_set) = match sets.open(subject) {
                Some(file) => (Some(subject), Some(file)),
                None => (Some(Subject::Start), sets.open(Subject::Start)),
            };
        }
        if working_set.is_none() {
            sets.create().ok()?;
        }
        let (layout_socket, layout) = UnixStream::pair().ok()?;
        // A worker that sends half a message must not make this process wait.
        layout_socket.set_nonblocking(true).ok()?;
        let learner = Self {
            // A thread that waits for a streamed page cannot be stopped, and would hold the rest up.
            learns_start: spec.streamed_from.is_none()
                && prefetched == Some(Subject::Start)
                && sets.is_learning(Subject::Start),
            sets,
            job,
            prefetched,
            ram_pages: (memory_mib << 20) / PAGE_SIZE as u64,
            layout_socket,
            layout: OnceLock::new(),
        };
        Some((learner, WorkerFds { working_set, layout: Some(layout) }))
    }

    /// The pages that the clone has used. The worker should be stopped.
    pub(crate) fn measure(&self) -> Option<WorkingSet> {
        let receive = || {
            let layout: RamLayout = channel::receive(&self.layout_socket).ok()?;
            let is_ram = |(pages, _): &(Pages, _)| !pages.is_empty() && pages.end <= self.ram_pages;
            // Reading another kind of fd, such as a tap's, could wait for ever.
            let is_page_map =
                rustix::fs::fstatfs(&layout.page_map).ok()?.f_type == PROC_SUPER_MAGIC;
            (is_page_map && layout.spans.len() <= MAX_SPANS && layout.spans.iter().all(is_ram))
                .then_some(layout)
        };
        let RamLayout { page_map, spans } = self.layout.get_or_init(receive).as_ref()?;
        PageMap::shared(page_map.clone().into_file().ok()?).working_set(spans).ok()
    }

    /// Takes what [`Self::measure`] found just after the start. A cache that cannot be written costs
    /// only speed, here and below.
    pub(crate) fn learn_start(&self, working_set: Option<WorkingSet>) {
        let _ = self.sets.learn(Subject::Start, || working_set);
    }

    /// Call it when the clone has done its job, and its worker is stopped but still there.
    pub(crate) fn learn_job(&self) {
        let (Some(job), Some(prefetched)) = (self.job.map(Subject::Job), self.prefetched) else {
            return;
        };
        let is_witness = prefetched == job || prefetched == Subject::Start;
        let _ = self.sets.learn(job, || is_witness.then(|| self.measure())?);
    }

    /// Takes a working set that the user has asked to record.
    pub(crate) fn record(&self, working_set: &WorkingSet) {
        let _ = self.sets.record(self.job.map_or(Subject::Unnamed, Subject::Job), working_set);
    }
}
