//! What all virtio devices share: set-up and reset, interrupts, pausing and saved state.
//!
//! A backend works in turns. In each it handles a bounded number of requests without blocking, and
//! then the core publishes the used buffers and raises one interrupt for all of them.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use calve_memory::PageSet;
use event_manager::{EventOps, EventSet, Events};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::GuestMemoryMmap;

use super::any_backend::ExternalFile;
use super::backend::{Core, CoreHandle};
use super::interrupts::{Interrupts, Route};
use super::memory::Memory;
use super::queue::{Queue, Queues};
use super::registers::{Register, Registers};
use super::saved::SavedCore;
use super::{
    AnyBackend, Backend, Balloon, Block, DeviceCounters, SavedDevice, Violation, VsockHost, Wake,
    has_feature,
};
use crate::config::DeviceConfig;
use crate::event_fd::EventFd;
use crate::{Error, LogLimit, lock};

const CORE_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// A virtio device, without its transport.
pub struct Virtio {
    state: Mutex<State>,
    pub(super) interrupts: Interrupts,
    /// One for all queues: looking at each is cheaper than an eventfd for each.
    kick: Arc<EventFd>,
    memory: Arc<Memory>,
    this: Weak<Self>,
}

struct State {
    registers: Registers,
    queues: Queues,
    backend: AnyBackend,
    /// A timerfd for a delayed turn. Most devices never need one.
    timer: Option<OwnedFd>,
    /// Stops a backend's own threads, which keep running when the event loop is paused.
    is_paused: bool,
    /// Whether the driver may have read the configuration's present generation. Only then does a
    /// change start another, so that 256 changes cannot look like none in PCI's one byte.
    is_generation_known: bool,
    warnings: LogLimit,
    turns: u64,
    host_events: u64,
    violations: u64,
}

impl Core for Virtio {
    fn serve_backend(&self) {
        self.give_turn(&mut lock(&self.state), Wake::Queues);
    }

    fn collect_finished(&self) {
        self.collect(&mut lock(&self.state), false);
    }
}

impl Virtio {
    /// A device that is fresh from reset, or whose core is as it was saved.
    pub(super) fn new(
        backend: AnyBackend,
        memory: &GuestMemoryMmap,
        route: Route,
        saved: Option<&SavedDevice>,
    ) -> Result<Arc<Self>, Error> {
        let (memory, count) = (Arc::new(Memory::new(memory.clone())), backend.queue_count());
        let registers = match saved {
            Some(saved) => saved
                .core
                .registers(count)
                .map_err(|cause| Error::restoring(backend.config(), cause))?,
            None => Registers::new(CORE_FEATURES | backend.features(), count),
        };
        let kick = EventFd::new().map_err(|cause| Error::creating(backend.config(), cause))?;
        let queues = Queues::idle(&memory, count);
        let state = State {
            registers,
            queues,
            backend,
            timer: None,
            is_paused: false,
            is_generation_known: true,
            warnings: LogLimit::default(),
            turns: 0,
            host_events: 0,
            violations: 0,
        };
        let device = Arc::new_cyclic(|this| Self {
            state: Mutex::new(state),
            interrupts: Interrupts::new(route, saved.map_or(0, |saved| saved.core.causes)),
            kick: Arc::new(kick),
            memory,
            this: this.clone(),
        });
        if let Some(saved) = saved {
            device.activate_if_live(&mut lock(&device.state), saved.core.positions());
            // A raw image may have been resized since the snapshot.
            device.with_block(Block::refresh_size);
        }
        Ok(device)
    }

    /// Its current settings.
    pub fn config(&self) -> DeviceConfig {
        lock(&self.state).backend.config()
    }

    /// Its counters, which start from zero when it is built.
    pub fn counters(&self) -> DeviceCounters {
        let State { ref backend, turns, host_events, violations, .. } = *lock(&self.state);
        DeviceCounters { turns, host_events, violations, ..backend.counters() }
    }

    /// Starts or stops logging the pages of guest RAM that it writes.
    pub fn set_dirty_logging(&self, is_on: bool) {
        self.memory.set_dirty_logging(is_on);
    }

    /// The pages that it has written since the last call. Those of requests in flight are
    /// missing, unless it has been quiesced.
    pub fn take_dirty_pages(&self) -> PageSet {
        lock(&self.state).queues.mark_dirty();
        self.memory.take_dirty_pages()
    }

    /// The pages that the guest has given back through it, in any way.
    pub fn freed_pages(&self) -> PageSet {
        self.memory.freed_pages()
    }

    /// Those that it has reported as unused. What one holds does not matter, unless it has been
    /// written since.
    pub fn reported_pages(&self) -> PageSet {
        self.memory.reported_pages()
    }

    /// Calls `change` on the backend, if this is a drive.
    pub fn with_block<T>(&self, change: impl FnOnce(&mut Block) -> T) -> Option<T> {
        self.change(|backend| {
            let AnyBackend::Block(block) = backend else { return None };
            Some(change(block))
        })
    }

    /// Calls `change` on the backend, if this is the balloon.
    pub fn with_balloon<T>(&self, change: impl FnOnce(&mut Balloon) -> T) -> Option<T> {
        self.change(|backend| {
            let AnyBackend::Balloon(balloon) = backend else { return None };
            Some(change(balloon))
        })
    }

    /// Calls `change` on the host's side, if this is the vsock device.
    pub fn with_vsock_host<T>(&self, change: impl FnOnce(&mut VsockHost) -> T) -> Option<T> {
        let AnyBackend::Vsock(vsock) = &mut lock(&self.state).backend else { return None };
        Some(change(&mut vsock.host))
    }

    /// Flushes a raw disk or a pmem file. A snapshot leaves those out, and this gives a copy of the
    /// file that is made afterwards every write.
    pub fn flush(&self) -> Result<(), Error> {
        // The device must not stay locked for as long as a flush takes.
        let file = lock(&self.state).backend.external_file();
        match file {
            Some(ExternalFile::RawDisk(disk)) => disk
                .flush()
                .map_err(|cause| Error::Disk { device: self.config().to_string(), cause }),
            Some(ExternalFile::Pmem(file)) => file.sync_data().map_err(|cause| Error::Io {
                operation: format!("flush {}", self.config()),
                cause,
            }),
            None => Ok(()),
        }
    }

    /// Applies those settings in `config` that can change while the guest runs.
    pub fn update(&self, config: &DeviceConfig) {
        self.change(|backend| backend.update(config));
        self.kick();
    }

    /// Calls `change` on the backend, and tells the driver if the configuration space has changed.
    fn change<T>(&self, change: impl FnOnce(&mut AnyBackend) -> T) -> T {
        let mut state = lock(&self.state);
        let before = state.backend.config_space();
        let result = change(&mut state.backend);
        if state.backend.config_space() != before {
            self.notify_config_change(&mut state);
        }
        result
    }

    fn notify_config_change(&self, state: &mut State) {
        if std::mem::take(&mut state.is_generation_known) {
            state.registers.config_generation = state.registers.config_generation.wrapping_add(1);
        }
        if state.registers.is_live() {
            self.interrupts.raise_for_config();
        }
    }

    pub(super) fn device_id(&self) -> u32 {
        lock(&self.state).backend.device_id()
    }

    pub(super) fn get(&self, register: Register) -> u32 {
        let mut state = lock(&self.state);
        state.is_generation_known |= register == Register::ConfigGeneration;
        state.registers.get(register)
    }

    pub(super) fn set(&self, register: Register, value: u32) {
        let state = &mut *lock(&self.state);
        if (register, value) == (Register::Status, 0) {
            self.deactivate(state);
            state.registers = Registers::new(state.registers.offered, state.backend.queue_count());
            self.interrupts.reset();
        } else if (register, value) == (Register::QueueReady, 0) {
            self.stop_queue(state);
        } else {
            let was_live = state.registers.is_live();
            state.registers.set(register, value);
            if !was_live {
                self.activate_if_live(state, std::iter::repeat(0));
            }
        }
    }

    /// Stops the selected queue. The driver may reuse its memory as soon as this returns.
    fn stop_queue(&self, state: &mut State) {
        let index = state.registers.queue_select as usize;
        if index < state.registers.queues.len() {
            self.collect(state, true);
            state.queues.stop(index);
            state.registers.queues[index].is_ready = false;
        }
    }

    /// Beyond its end, the configuration space reads as zeros.
    pub(super) fn read_config_space(&self, offset: usize, data: &mut [u8]) {
        let mut space = lock(&self.state).backend.config_space().into_iter().skip(offset);
        data.fill_with(|| space.next().unwrap_or(0));
    }

    pub(super) fn write_config_space(&self, offset: usize, data: &[u8]) {
        lock(&self.state).backend.write_config_space(offset, data);
    }

    /// Ends with a kick, so that requests from before a snapshot need no new one.
    fn activate_if_live(&self, state: &mut State, positions: impl Iterator<Item = u16>) {
        if !state.registers.is_live() {
            return;
        }
        let features = state.registers.accepted;
        let event_idx = has_feature(features, VIRTIO_RING_F_EVENT_IDX);
        let layouts = state.registers.queues.iter().zip(positions);
        match layouts.map(|(layout, at)| Queue::new(&self.memory, layout, event_idx, at)).collect()
        {
            Ok(queues) => state.queues = Queues::new(&self.memory, queues),
            Err(violation) => return self.fail(state, &violation),
        }
        state.backend.activate(features, CoreHandle::new(self.this.clone(), self.kick.clone()));
        self.kick();
    }

    /// After this, nothing touches the driver's rings and buffers.
    fn deactivate(&self, state: &mut State) {
        state.queues = Queues::idle(&self.memory, state.backend.queue_count());
        state.backend.collect(&mut state.queues, true);
        state.backend.reset();
    }

    fn fail(&self, state: &mut State, violation: &Violation) {
        let device = state.backend.config();
        state.warnings.warn(format_args!(
            "the guest's driver broke the virtio protocol, so {device} has stopped: {}",
            violation.0
        ));
        state.violations += 1;
        self.deactivate(state);
        state.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        self.interrupts.raise_for_config();
    }

    pub(super) fn kick(&self) {
        self.kick.set();
    }

    pub(super) fn kick_fd(&self) -> BorrowedFd<'_> {
        self.kick.as_fd()
    }

    pub(super) fn watch(&self, ops: &mut EventOps<'_>) {
        let state = lock(&self.state);
        for fd in [Some(self.kick_fd()), state.backend.host_fd()].into_iter().flatten() {
            watch_edges(fd, ops, &*state.backend);
        }
    }

    /// Handles an fd's event for the event loop.
    pub(super) fn serve(&self, events: Events, ops: &mut EventOps<'_>) {
        let state = &mut *lock(&self.state);
        let is_host = state.backend.host_fd().is_some_and(|fd| fd.as_raw_fd() == events.fd());
        let had_timer = state.timer.is_some();
        self.give_turn(state, if is_host { Wake::Host } else { Wake::Queues });
        // Another thread cannot have the loop watch a timer, so one must be there beforehand.
        if state.backend.takes_kicks() && timer(&mut state.timer).is_ok() {
            let _ = ops.remove(Events::empty(&self.kick_fd()));
        }
        if let Some(timer) = state.timer.as_ref().filter(|_| !had_timer) {
            watch_edges(timer.as_fd(), ops, &*state.backend);
        }
    }

    fn give_turn(&self, state: &mut State, wake: Wake) {
        if !state.is_paused {
            match wake {
                Wake::Queues => state.turns += 1,
                Wake::Host => state.host_events += 1,
            }
            let served = state.backend.serve(wake, &mut state.queues);
            self.end_turn(state);
            if let Err(violation) = served {
                self.fail(state, &violation);
            }
        }
    }

    fn collect(&self, state: &mut State, wait: bool) {
        state.backend.collect(&mut state.queues, wait);
        self.end_turn(state);
    }

    fn end_turn(&self, state: &mut State) {
        let (interrupting, next_turn) = state.queues.end_turn();
        if interrupting != 0 {
            self.interrupts.raise_for_queues(interrupting);
        }
        if std::mem::take(&mut state.queues.has_new_config) {
            self.notify_config_change(state);
        }
        match next_turn {
            Some(Duration::ZERO) => self.kick(),
            Some(delay) => {
                if let Err(error) =
                    timer(&mut state.timer).and_then(|timer| set_timer(timer, delay))
                {
                    let device = state.backend.config();
                    state.warnings.warn(format_args!("{device} will stall: {error}"));
                }
            }
            None => {}
        }
    }

    /// Finishes what is in flight, and starts nothing more until [`Self::resume`].
    pub(super) fn quiesce(&self) {
        let state = &mut *lock(&self.state);
        state.is_paused = true;
        self.collect(state, true);
    }

    /// Does now what the backend's own threads would do in their own time.
    #[cfg(test)]
    pub(super) fn catch_up(&self) {
        self.resume();
        let state = &mut *lock(&self.state);
        if state.backend.takes_kicks() {
            self.give_turn(state, Wake::Queues);
        }
        self.collect(state, true);
    }

    pub(super) fn resume(&self) {
        if std::mem::take(&mut lock(&self.state).is_paused) {
            self.kick();
        }
    }

    /// All its state but the transport's. Nothing may be in flight.
    pub(super) fn save(&self) -> (SavedCore, super::SavedBackend) {
        let state = lock(&self.state);
        let core =
            SavedCore::new(&state.registers, state.queues.positions(), self.interrupts.causes());
        (core, state.backend.save())
    }
}

/// Edge-triggered, so that no fd has to be drained or unwatched while the guest has no buffers.
fn watch_edges(fd: BorrowedFd<'_>, ops: &mut EventOps<'_>, backend: &dyn Backend) {
    let events = Events::new_raw(fd.as_raw_fd(), EventSet::IN | EventSet::EDGE_TRIGGERED);
    if let Err(error) = ops.add(events) {
        log::error!("{} will stall: {error}", backend.config());
    }
}

fn timer(timer: &mut Option<OwnedFd>) -> io::Result<&OwnedFd> {
    Ok(match timer {
        Some(timer) => timer,
        None => {
            timer.insert(time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?)
        }
    })
}

fn set_timer(timer: &OwnedFd, delay: Duration) -> io::Result<()> {
    // An early turn does no harm, and a day fits any clock.
    let it_value =
        Timespec::try_from(delay.min(Duration::from_secs(86_400))).map_err(io::Error::other)?;
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    Ok(time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &once).map(drop)?)
}
