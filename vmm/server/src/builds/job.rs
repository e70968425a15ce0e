//! One build's state and log, which its client polls.

use std::sync::Mutex;

use calve_protocol::lock;
use jiff::Timestamp;
use serde::Serialize;

use crate::credentials::new_uuid;
use crate::fault::{Kind, Result};
use crate::templates::Name;

const MAX_LOG_LEN: usize = 1 << 20;
const MAX_LINE_LEN: usize = 4096;
/// What an entry takes besides its text.
const ENTRY_OVERHEAD: usize = 64;
const MAX_PAGE_LEN: usize = 100;
/// How much of a step's last output goes into the reason for its failure.
const KEPT_OUTPUT_LEN: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) vcpus: u8,
    pub(crate) memory_mib: u64,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) enum Status {
    #[default]
    Waiting,
    Building,
    Ready,
    Failed {
        /// `base`, `finalize` or a number from 1.
        step: String,
        message: String,
    },
}

#[derive(Clone, Serialize)]
pub(crate) struct LogEntry {
    timestamp: Timestamp,
    level: &'static str,
    message: String,
}

pub(crate) struct Job {
    pub(crate) id: String,
    pub(crate) name: Name,
    pub(crate) size: Size,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    status: Status,
    entries: Vec<LogEntry>,
    log_len: usize,
    unfinished_line: Vec<u8>,
    last_output: Vec<u8>,
}

impl Job {
    pub(super) fn new(name: Name, size: Size) -> Self {
        Self { id: new_uuid(), name, size, progress: Mutex::default() }
    }

    /// Its status, and a page of its log.
    pub(crate) fn progress(&self, offset: usize) -> (Status, Vec<LogEntry>) {
        let progress = lock(&self.progress);
        let entries = progress.entries.iter().skip(offset).take(MAX_PAGE_LEN);
        (progress.status.clone(), entries.cloned().collect())
    }

    pub(super) fn is_building(&self) -> bool {
        lock(&self.progress).status == Status::Building
    }

    pub(super) fn begin(&self) -> Result<()> {
        let status = &mut lock(&self.progress).status;
        if *status != Status::Waiting {
            return Err(Kind::Conflict.because("this build has been started already"));
        }
        *status = Status::Building;
        Ok(())
    }

    pub(super) fn end(&self, mut status: Status) {
        let progress = &mut *lock(&self.progress);
        progress.end_line();
        if let Status::Failed { message, .. } = &mut status {
            progress.add("error", message);
            if !progress.last_output.is_empty() {
                *message +=
                    &format!(", after:\n{}", String::from_utf8_lossy(&progress.last_output));
            }
        }
        progress.status = status;
    }

    pub(super) fn announce(&self, heading: &str) {
        let progress = &mut *lock(&self.progress);
        progress.end_line();
        progress.last_output.clear();
        progress.add("info", heading);
    }

    pub(super) fn warn(&self, warning: &str) {
        lock(&self.progress).add("warn", warning);
    }

    pub(super) fn add_output(&self, bytes: &[u8]) {
        let progress = &mut *lock(&self.progress);
        progress.last_output.extend(bytes);
        progress.last_output.drain(..progress.last_output.len().saturating_sub(KEPT_OUTPUT_LEN));
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            progress.unfinished_line.extend(piece);
            if piece.ends_with(b"\n") || progress.unfinished_line.len() >= MAX_LINE_LEN {
                progress.end_line();
            }
        }
    }
}

impl Progress {
    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.unfinished_line);
        if !line.is_empty() {
            self.add("info", String::from_utf8_lossy(&line).trim_end());
        }
    }

    fn add(&mut self, mut level: &'static str, mut message: &str) {
        if self.log_len > MAX_LOG_LEN {
            return;
        }
        self.log_len += message.len() + ENTRY_OVERHEAD;
        if self.log_len > MAX_LOG_LEN {
            (level, message) = ("warn", "the rest of the log is left out, since it is too long");
        }
        self.entries.push(LogEntry { timestamp: Timestamp::now(), level, message: message.into() });
    }
}
