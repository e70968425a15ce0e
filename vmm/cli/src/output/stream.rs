//! This process's standard output and error, for a command's output and for results.

use std::io::{self, ErrorKind, Write};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::status_line;

/// Output from just before a command's timeout has this much longer to be written.
const GRACE: Duration = Duration::from_millis(250);

static STDOUT: Shared = Shared::new(rustix::stdio::stdout());
static STDERR: Shared = Shared::new(rustix::stdio::stderr());

/// Each write is whole and unbuffered, and never mixes with another thread's.
pub(crate) struct Stream {
    shared: &'static Shared,
    deadline: Option<Instant>,
}

impl Stream {
    pub(crate) fn stdout() -> Self {
        Self { shared: &STDOUT, deadline: None }
    }

    pub(crate) fn stderr() -> Self {
        Self { shared: &STDERR, deadline: None }
    }

    /// Standard output and error for a command that is about to start. After its timeout, a blocked
    /// write fails with [`ErrorKind::TimedOut`].
    pub(crate) fn for_command(timeout: Option<Duration>) -> [Self; 2] {
        let deadline = timeout.and_then(|it| Instant::now().checked_add(it.saturating_add(GRACE)));
        [&STDOUT, &STDERR].map(|shared| Self { shared, deadline })
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.deadline {
            None => self.shared.write_all(bytes)?,
            Some(deadline) => self.shared.write_all_before(bytes, deadline)?,
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A write for the writer thread to make.
struct WriteRequest {
    bytes: Vec<u8>,
    reply: Sender<io::Result<()>>,
}

struct Shared {
    fd: BorrowedFd<'static>,
    write_lock: Mutex<()>,
    writer: Mutex<Option<Sender<WriteRequest>>>,
}

impl Shared {
    const fn new(fd: BorrowedFd<'static>) -> Self {
        Self { fd, write_lock: Mutex::new(()), writer: Mutex::new(None) }
    }

    fn write_all(&self, bytes: &[u8]) -> io::Result<()> {
        status_line::make_way(self.fd, || self.write_in_turn(bytes))
    }

    fn write_in_turn(&self, mut bytes: &[u8]) -> io::Result<()> {
        let _guard = self.write_lock.lock().unwrap_or_else(PoisonError::into_inner);
        while !bytes.is_empty() {
            match rustix::io::write(self.fd, bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(count) => bytes = &bytes[count..],
                Err(Errno::AGAIN | Errno::INTR) => wait_until(self.fd, PollFlags::OUT)?,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// The fd is shared with other processes, so it cannot be made non-blocking. A thread blocks in
    /// the caller's place.
    fn write_all_before(&'static self, bytes: &[u8], deadline: Instant) -> io::Result<()> {
        let (reply, outcome) = mpsc::channel();
        self.writer()?
            .send(WriteRequest { bytes: bytes.into(), reply })
            .map_err(io::Error::other)?;
        let time_left = deadline.saturating_duration_since(Instant::now());
        outcome.recv_timeout(time_left).unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))
    }

    fn writer(&'static self) -> io::Result<Sender<WriteRequest>> {
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(writer) = &*writer {
            return Ok(writer.clone());
        }
        let (sender, requests) = mpsc::channel::<WriteRequest>();
        std::thread::Builder::new().name("output".into()).spawn(move || {
            for WriteRequest { bytes, reply } in requests {
                // If the caller has gone, it has already reported its timeout.
                let _ = reply.send(self.write_all(&bytes));
            }
        })?;
        Ok(writer.insert(sender).clone())
    }
}

/// Waits for `event` on a standard stream that another process has made non-blocking.
pub(crate) fn wait_until(fd: BorrowedFd, event: PollFlags) -> io::Result<()> {
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::from_borrowed_fd(fd, event)], None))?;
    Ok(())
}
