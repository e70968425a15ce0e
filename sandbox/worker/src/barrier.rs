//! Keeps a snapshot in step with those of the other members of a group.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use calve_protocol::Fd;
use calve_protocol::group::Stage;
use calve_vm::{DeviceConfig, Machine, SaveHooks};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// How often a member that waits for slower ones copies what its guest has written meanwhile.
const PRE_COPY_INTERVAL: Duration = Duration::from_millis(20);
/// How long a member stays paused for one that has been stopped, or for a client that has.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);
/// A network on which nothing has passed for this long has no frame on its way.
const QUIET_TIME: Duration = Duration::from_millis(1);
/// A kernel can go on sending for ever. A frame that is then lost has to be sent again.
const SETTLE_TIMEOUT: Duration = Duration::from_millis(50);

/// Waits at each [`Stage`], around the hooks that freeze and thaw the guest's processes.
pub(crate) struct Barrier<'a> {
    socket: UnixStream,
    freezer: &'a mut dyn SaveHooks,
    /// How long another member may take to freeze.
    freeze_timeout: Duration,
    has_pre_copied: bool,
}

impl<'a> Barrier<'a> {
    pub(crate) fn new(
        socket: Fd,
        freezer: &'a mut dyn SaveHooks,
        freeze_timeout: Duration,
    ) -> calve_vm::Result<Self> {
        let socket = OwnedFd::from(socket.into_file().map_err(out_of_step)?).into();
        Ok(Self { socket, freezer, freeze_timeout, has_pre_copied: false })
    }

    fn reach(&self, stage: Stage) -> calve_vm::Result<()> {
        (&self.socket).write_all(&[stage as u8]).map_err(out_of_step)
    }

    /// Whether all the members have reached the stage within this time.
    fn opens_within(&self, time: Duration) -> calve_vm::Result<bool> {
        let (mut polled, time) =
            ([PollFd::new(&self.socket, PollFlags::IN)], Timespec::try_from(time));
        let ready = rustix::io::retry_on_intr(|| poll(&mut polled, time.as_ref().ok()));
        if ready.map_err(|errno| out_of_step(errno.into()))? == 0 {
            return Ok(false);
        }
        (&self.socket).read_exact(&mut [0]).map(|()| true).map_err(out_of_step)
    }

    fn await_others(&self, timeout: Duration) -> calve_vm::Result<()> {
        match self.opens_within(timeout)? {
            true => Ok(()),
            false => Err(out_of_step(ErrorKind::TimedOut.into())),
        }
    }

    /// A frame that is between two guests at the instant is in neither's snapshot, and TCP in their
    /// clones would wait for 200 ms or more before it sent that again.
    fn await_quiet(&self, machine: &Machine) -> calve_vm::Result<()> {
        let count_frames = || -> u64 {
            let counters = machine.device_counters().into_iter();
            let of_network = counters.filter(|(config, _)| matches!(config, DeviceConfig::Net(_)));
            of_network.map(|(_, it)| it.to_guest.operations + it.from_guest.operations).sum()
        };
        let deadline = Instant::now() + SETTLE_TIMEOUT;
        loop {
            let before = count_frames();
            // The next stage cannot open yet, so this only waits, unless the snapshot has failed.
            self.opens_within(QUIET_TIME)?;
            if count_frames() == before || Instant::now() >= deadline {
                return Ok(());
            }
        }
    }
}

impl SaveHooks for Barrier<'_> {
    fn ends_pre_copy(&mut self) -> calve_vm::Result<bool> {
        if !std::mem::replace(&mut self.has_pre_copied, true) {
            self.reach(Stage::PreCopied)?;
        }
        self.opens_within(PRE_COPY_INTERVAL)
    }

    fn before_pause(&mut self) -> calve_vm::Result<Vec<Range<u64>>> {
        self.freezer.before_pause()
    }

    fn await_instant(&mut self, machine: &Machine) -> calve_vm::Result<()> {
        self.reach(Stage::Frozen)?;
        // A member that does not freeze should be the first to fail, since its error says why.
        self.await_others(self.freeze_timeout + PAUSE_TIMEOUT)?;
        self.await_quiet(machine)?;
        self.reach(Stage::Settled)?;
        self.await_others(PAUSE_TIMEOUT)
    }

    fn after_pause(&mut self) -> calve_vm::Result<()> {
        self.reach(Stage::Paused)
    }

    fn before_resume(&mut self) -> calve_vm::Result<()> {
        self.await_others(PAUSE_TIMEOUT)
    }

    fn after_resume(&mut self) {
        self.freezer.after_resume();
    }
}

fn out_of_step(cause: io::Error) -> calve_vm::Error {
    calve_vm::Error::Io { operation: "wait for the rest of the group".into(), cause }
}
