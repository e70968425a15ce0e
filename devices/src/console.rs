//! The host's side of the serial console: fds that may be slow, shared or at end of file.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use event_manager::{EventOps, EventSet, Events};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::config::{RateLimit, TokenBucket};
use crate::lock;
use crate::virtio::Limiter;

/// The most output that waits for its reader, with [`OutputRules::keeps_backlog`].
const MAX_BACKLOG: usize = 256 << 10;
/// What a pipe, a socket or a terminal takes at once if it is ready for any.
const READY_LEN: usize = 256;
/// How long the backlog of a machine that has ended waits for a reader that takes none of it.
const LAST_WAIT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// When the guest's output is dropped. By default it never is.
#[derive(Clone, Copy, Debug, Default)]
pub struct OutputRules {
    /// Drops the bytes that a non-blocking fd cannot take at once.
    pub never_waits: bool,
    /// Keeps what the fd is not ready for in place of waiting, and drops what exceeds 256 KiB.
    pub keeps_backlog: bool,
    /// Drops the bytes that exceed this rate.
    pub limit: Option<TokenBucket>,
}

/// The bytes that a guest has moved through a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// The bytes that it has read.
    pub read: u64,
    /// The bytes that it has written.
    pub written: u64,
    /// The written bytes that the output fd did not take.
    pub lost: u64,
    /// The written bytes that a rate limit dropped.
    pub over_limit: u64,
}

/// Where the guest's output goes. A slow reader holds up at most the vCPU that writes.
pub(crate) struct Output {
    fd: Option<OwnedFd>,
    /// Taken from the guest, but not yet written: the backlog, or a wait that a pause interrupted.
    unsent: Mutex<Vec<u8>>,
    rules: OutputRules,
    /// Whether the event loop waits for the fd to take more of the backlog.
    is_watched: AtomicBool,
    limiter: Mutex<Limiter>,
    /// Has a lock of its own, because `unsent` is held while the output is full.
    pub(crate) traffic: Mutex<Traffic>,
}

impl Output {
    pub(crate) fn new(fd: Option<OwnedFd>, rules: OutputRules, unsent: Vec<u8>) -> Self {
        let mut limiter = Limiter::default();
        limiter.update(RateLimit { bytes: rules.limit, operations: None });
        Self {
            fd,
            unsent: Mutex::new(unsent),
            rules,
            is_watched: AtomicBool::new(false),
            limiter: Mutex::new(limiter),
            traffic: Mutex::default(),
        }
    }

    pub(crate) fn unsent(&self) -> Vec<u8> {
        lock(&self.unsent).clone()
    }

    /// Writes what is left over and then `bytes`, unless a signal interrupts the wait. Returns
    /// whether a backlog has begun, which the event loop must then [flush](Self::flush).
    pub(crate) fn send(&self, bytes: &[u8]) -> bool {
        lock(&self.traffic).written += bytes.len() as u64;
        let Some(fd) = &self.fd else { return false };
        let mut unsent = lock(&self.unsent);
        let had_backlog = !unsent.is_empty();
        for &byte in bytes {
            if !lock(&self.limiter).try_charge(1) {
                lock(&self.traffic).over_limit += 1;
            } else if self.rules.keeps_backlog && unsent.len() >= MAX_BACKLOG {
                lock(&self.traffic).lost += 1;
            } else {
                unsent.push(byte);
            }
        }
        if self.rules.keeps_backlog {
            return !had_backlog && !self.write_while_ready(fd, &mut unsent, Timespec::default());
        }
        while !unsent.is_empty() {
            let sent = match rustix::io::write(fd, &unsent) {
                Err(Errno::AGAIN) if !self.rules.never_waits => {
                    poll(&mut [PollFd::new(fd, PollFlags::OUT)], None).map(|_| 0)
                }
                result => result,
            };
            match sent {
                Ok(count) => drop(unsent.drain(..count)),
                Err(Errno::INTR) => break,
                // Nobody is listening. As on a real line, that is not the guest's problem.
                Err(_) => lock(&self.traffic).lost += unsent.drain(..).len() as u64,
            }
        }
        false
    }

    /// Writes what the fd takes of the backlog, and has the event loop wait until it takes more.
    pub(crate) fn flush(&self, ops: &mut EventOps<'_>) {
        let Some(fd) = self.fd.as_ref().filter(|_| self.rules.keeps_backlog) else { return };
        let wanted = !self.write_while_ready(fd, &mut lock(&self.unsent), Timespec::default());
        if self.is_watched.swap(wanted, Ordering::Relaxed) != wanted {
            let events = Events::new_raw(fd.as_raw_fd(), EventSet::OUT);
            if let Err(error) = if wanted { ops.add(events) } else { ops.remove(events) } {
                log::error!("the console's output may stall: {error}");
            }
        }
    }

    /// Returns whether all is gone. The fd may be shared, so it is never made non-blocking.
    fn write_while_ready(&self, fd: &OwnedFd, unsent: &mut Vec<u8>, timeout: Timespec) -> bool {
        let is_ready = || poll(&mut [PollFd::new(fd, PollFlags::OUT)], Some(&timeout)) == Ok(1);
        let mut done = 0;
        while done < unsent.len() && is_ready() {
            match rustix::io::write(fd, &unsent[done..unsent.len().min(done + READY_LEN)]) {
                Ok(count) => done += count,
                Err(Errno::AGAIN | Errno::INTR) => break,
                Err(_) => lock(&self.traffic).lost += unsent.drain(done..).len() as u64,
            }
        }
        unsent.drain(..done);
        unsent.is_empty()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(fd) = self.fd.as_ref().filter(|_| self.rules.keeps_backlog) {
            self.write_while_ready(fd, &mut lock(&self.unsent), LAST_WAIT);
        }
    }
}

/// Where the guest's input comes from. It is read only when the receive FIFO has space.
///
/// The fd is often shared with a shell, so it is never made non-blocking.
pub(crate) struct Input {
    fd: Option<OwnedFd>,
    is_watched: bool,
}

impl Input {
    pub(crate) fn new(fd: Option<OwnedFd>) -> Self {
        Self { fd, is_watched: false }
    }

    /// Reads what is there, and has the event loop wait for more only if `buffer` is not full.
    pub(crate) fn receive(&mut self, buffer: &mut [u8], ops: &mut EventOps<'_>) -> usize {
        let mut count = 0;
        while count < buffer.len() {
            match self.read_ready(&mut buffer[count..]) {
                Ok(read) if read > 0 => count += read,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => {
                    self.set_watched(false, ops);
                    self.fd = None;
                    return count;
                }
            }
        }
        self.set_watched(count < buffer.len(), ops);
        count
    }

    fn read_ready(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(fd) = &self.fd else { return Ok(0) };
        if poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Default::default()))? == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(rustix::io::read(fd.as_fd(), buffer)?)
    }

    /// A regular file cannot be watched, and never needs to be: it is always readable.
    fn set_watched(&mut self, wanted: bool, ops: &mut EventOps<'_>) {
        let Some(fd) = self.fd.as_ref().filter(|_| wanted != self.is_watched) else { return };
        let events = Events::new_raw(fd.as_raw_fd(), EventSet::IN);
        let outcome = if wanted { ops.add(events) } else { ops.remove(events) };
        if outcome.is_ok() {
            self.is_watched = wanted;
        }
    }
}
