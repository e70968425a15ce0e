//! Waits for file descriptors.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};

use crate::failure::{check, tolerate};

/// The fds of one wait, each at the index of its number.
///
/// It holds numbers and borrows nothing, so that an fd's owner can change while it handles the
/// result. A number can therefore be closed and reused while it is still marked as ready, and
/// readiness is only ever a reason to try something that does not block.
#[derive(Default)]
pub(crate) struct Poll {
    entries: Vec<libc::pollfd>,
    timeout: Option<Duration>,
}

impl Poll {
    /// Only errors and hang-ups, which the other events include too.
    pub(crate) const HANG_UP: PollFlags = PollFlags::empty();
    pub(crate) const READABLE: PollFlags = PollFlags::IN;
    pub(crate) const WRITABLE: PollFlags = PollFlags::OUT;
    /// The content of a cgroup's file has changed since it was read.
    pub(crate) const CHANGED: PollFlags = PollFlags::PRI;

    pub(crate) fn clear(&mut self) {
        self.entries.clear();
        self.timeout = None;
    }

    pub(crate) fn watch(&mut self, fd: impl AsFd, events: PollFlags) {
        let fd = fd.as_fd().as_raw_fd();
        let index = fd as usize;
        if self.entries.len() <= index {
            self.entries.resize(index + 1, libc::pollfd { fd: -1, events: 0, revents: 0 });
        }
        self.entries[index].fd = fd;
        self.entries[index].events |= events.bits().cast_signed();
    }

    /// Ends the next wait after this long, even if no fd is ready.
    pub(crate) fn wake_within(&mut self, timeout: Duration) {
        self.timeout = Some(self.timeout.map_or(timeout, |earlier| earlier.min(timeout)));
    }

    #[allow(unsafe_code)]
    pub(crate) fn wait(&mut self) -> Result<()> {
        let to_millis = |it: Duration| it.as_nanos().div_ceil(1_000_000).try_into();
        let millis = self.timeout.map_or(-1, |it| to_millis(it).unwrap_or(i32::MAX));
        let count = self.entries.len() as libc::nfds_t;
        // SAFETY: the kernel writes only within the entries.
        let result = check(unsafe { libc::poll(self.entries.as_mut_ptr(), count, millis) });
        tolerate(Errno::INTR, result.map(drop)).map(drop)
    }

    /// Whether the last wait reported any event for `fd`.
    pub(crate) fn is_ready(&self, fd: impl AsFd) -> bool {
        self.entries.get(fd.as_fd().as_raw_fd() as usize).is_some_and(|entry| entry.revents != 0)
    }

    /// Checks one fd without waiting.
    pub(crate) fn is_now(fd: impl AsFd, events: PollFlags) -> bool {
        rustix::event::poll(&mut [PollFd::new(&fd, events)], Some(&Timespec::default())) == Ok(1)
    }

    /// The result of a wait that does not block, for the fds that `watch` adds.
    #[cfg(test)]
    pub(crate) fn once(watch: impl FnOnce(&mut Self)) -> Self {
        let mut poll = Self::default();
        watch(&mut poll);
        poll.wake_within(Duration::ZERO);
        poll.wait().unwrap();
        poll
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fd;

    #[test]
    fn only_watched_fds_with_an_event_are_ready() {
        let (left, right) = fd::socket_pair().unwrap();
        fd::write_all(&left, b"x").unwrap();
        let poll = Poll::once(|poll| {
            poll.watch(&left, Poll::READABLE);
            poll.watch(&right, Poll::READABLE);
            poll.watch(&right, Poll::HANG_UP);
        });
        assert!(!poll.is_ready(&left) && poll.is_ready(&right));
        assert!(!Poll::default().is_ready(&right));

        assert!(!Poll::is_now(&right, Poll::HANG_UP));
        drop(left);
        assert!(Poll::is_now(&right, Poll::HANG_UP));
    }
}
