//! Output for a model to read, whose context is small.

use std::collections::VecDeque;

/// How much is kept of the start, and how much of the end.
const KEPT_LEN: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Transcript {
    start: Vec<u8>,
    end: VecDeque<u8>,
    left_out: u64,
}

impl Transcript {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(KEPT_LEN - self.start.len()));
        self.start.extend(first);
        self.end.extend(rest);
        let surplus = self.end.len().saturating_sub(KEPT_LEN);
        self.end.drain(..surplus);
        self.left_out += surplus as u64;
    }

    /// Adds text on a line of its own.
    pub(super) fn add_line(&mut self, text: &str) {
        if self.end.back().or(self.start.last()).is_some_and(|&last| last != b'\n') {
            self.add(b"\n");
        }
        self.add(text.as_bytes());
    }

    pub(super) fn into_text(mut self) -> String {
        if self.left_out > 0 {
            self.start.extend(format!("\n[{} bytes are left out]\n", self.left_out).bytes());
        }
        self.start.extend(self.end);
        String::from_utf8_lossy(&self.start).into_owned()
    }
}
