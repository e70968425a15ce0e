//! The socket of one call.
//!
//! Each way it carries frames: a length of 8 bytes, little-endian, and then that many bytes. The
//! first frame in is the request's words, each ended by a NUL. A frame out is a line of JSON and
//! then raw bytes. The last has `value` or `error`, and those before it have `event`. The
//! event `fd` is followed by one byte that carries an fd.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use calve_sandbox::Error;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

use crate::process::describe;

/// How often a wait that has no fd looks whether its call was cancelled.
const CANCEL_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Call(UnixStream);

impl Call {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self(socket.into())
    }

    pub(super) fn receive(&self) -> io::Result<Vec<u8>> {
        let (mut length, mut bytes) = ([0; 8], Vec::new());
        (&self.0).read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        if (&self.0).take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes)
    }

    pub(super) fn receive_words(&self) -> Result<Vec<OsString>> {
        let bytes = self.receive()?;
        let words = bytes.strip_suffix(b"\0").context("the request does not end in a NUL")?;
        Ok(words.split(|&byte| byte == 0).map(|word| OsStr::from_bytes(word).into()).collect())
    }

    /// Sends an event, and waits for as long as the caller does not read.
    pub(super) fn send(&self, event: Value, bytes: &[u8]) -> io::Result<()> {
        self.send_frame(&json!({"event": event}), bytes)
    }

    pub(super) fn send_fd(&self, fd: &impl AsFd) -> io::Result<()> {
        self.send(json!("fd"), &[])?;
        let (fds, mut space) =
            ([fd.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub(super) fn finish(&self, result: Result<Value>, warnings: &[String]) {
        let last = match result {
            Ok(value) => json!({"value": value, "warnings": warnings}),
            Err(error) => {
                json!({"error": describe(&error), "kind": kind(&error), "warnings": warnings})
            }
        };
        // A caller that has cancelled wants no answer.
        let _ = self.send_frame(&last, &[]);
    }

    fn send_frame(&self, header: &Value, bytes: &[u8]) -> io::Result<()> {
        let line = format!("{header}\n");
        let length = (line.len() + bytes.len()) as u64;
        (&self.0).write_all(&[&length.to_le_bytes()[..], line.as_bytes(), bytes].concat())
    }

    /// Waits until `source` is readable or the deadline has passed. It fails on a cancellation.
    pub(super) fn wait_for(&self, source: &impl AsFd, deadline: Option<Instant>) -> Result<()> {
        let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        let mut waits =
            [PollFd::new(&self.0, PollFlags::RDHUP), PollFd::new(source, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut waits, timeout.as_ref()))?;
        ensure!(waits[0].revents().is_empty(), "the call was cancelled");
        Ok(())
    }

    pub(super) fn check_cancelled(&self) -> Result<()> {
        self.wait_for(&self.0, Some(Instant::now()))
    }

    /// Runs `work`, and calls `cancel` from another thread if the call is cancelled meanwhile.
    pub(super) fn cancelling_with<T>(
        &self,
        cancel: impl FnOnce() + Send,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        std::thread::scope(|scope| {
            let (has_ended, _is_working) = io::pipe()?;
            let watch = move || self.wait_for(&has_ended, None).unwrap_or_else(|_| cancel());
            std::thread::Builder::new().spawn_scoped(scope, watch)?;
            work()
        })
    }

    /// Repeats `wait` with short timeouts until it ends, `timeout` passes or the call is cancelled.
    pub(super) fn wait_in_steps<T>(
        &self,
        timeout: Option<Duration>,
        wait: impl Fn(Option<Duration>) -> calve_sandbox::Result<T>,
    ) -> Result<T> {
        let started = Instant::now();
        loop {
            let left = timeout.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
            match wait(Some(left.min(CANCEL_INTERVAL))) {
                Err(Error::TimedOut) if left > CANCEL_INTERVAL => self.check_cancelled()?,
                ended => return Ok(ended?),
            }
        }
    }
}

/// Each write is an event `data`. A flush fails if the call has been cancelled.
impl Write for &Call {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(json!("data"), bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.check_cancelled().map_err(io::Error::other)
    }
}

/// Chooses the exception.
fn kind(error: &anyhow::Error) -> &'static str {
    let within_stream = || error.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref::<Error>();
    match error.downcast_ref::<Error>().or_else(within_stream) {
        Some(Error::Config(_)) => "invalid",
        Some(Error::NotFound(_) | Error::NoGroup(_)) => "no_sandbox",
        Some(Error::AlreadyExists(_) | Error::GroupExists(_)) => "sandbox_exists",
        Some(Error::GuestEnded { .. } | Error::Stopped { .. }) => "stopped",
        Some(Error::Suspended(_)) => "suspended",
        Some(Error::Interrupted(_)) => "interrupted",
        Some(Error::NoCheckpoint { .. }) => "no_checkpoint",
        Some(Error::TimedOut | Error::StartTimedOut(_)) => "timed_out",
        Some(Error::Registry { .. } | Error::Store { .. }) => "transfer",
        Some(Error::Guest(cause) | Error::CannotRun(cause)) => match cause.kind() {
            ErrorKind::NotFound => "guest_not_found",
            ErrorKind::AlreadyExists => "guest_exists",
            ErrorKind::PermissionDenied => "guest_permission",
            ErrorKind::ConnectionRefused => "guest_refused",
            ErrorKind::Unsupported => "unsupported",
            _ => "guest",
        },
        _ => "failed",
    }
}
