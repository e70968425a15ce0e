//! The latest output of a detached process, with both streams in the order in which they were read.
//!
//! An offset counts the bytes of both streams since the process started.

use std::collections::VecDeque;

use calve_wire::{Frame, KEPT_OUTPUT_BYTES};

pub(super) struct History {
    /// The offset of the first of `bytes`.
    start: u64,
    bytes: VecDeque<u8>,
    /// Each run of one stream: the offset at which it ends, and the type of its frames.
    runs: VecDeque<(u64, u8)>,
}

impl History {
    pub(super) fn starting_at(start: u64) -> Self {
        Self { start, bytes: VecDeque::new(), runs: VecDeque::new() }
    }

    pub(super) fn start(&self) -> u64 {
        self.start
    }

    pub(super) fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// Drops the earliest bytes if there is no room. `bytes` must fit by themselves.
    pub(super) fn push(&mut self, kind: u8, bytes: &[u8]) {
        let surplus = (self.bytes.len() + bytes.len()).saturating_sub(KEPT_OUTPUT_BYTES);
        self.bytes.drain(..surplus);
        self.start += surplus as u64;
        self.runs.drain(..self.run_at(self.start));

        // Left to itself, the buffer would grow to twice the limit.
        let capacity = (self.bytes.len() + bytes.len()).next_power_of_two();
        self.bytes.reserve_exact(capacity.min(KEPT_OUTPUT_BYTES) - self.bytes.len());
        self.bytes.extend(bytes);
        if self.runs.back().is_some_and(|&(_, last)| last == kind) {
            self.runs.pop_back();
        }
        self.runs.push_back((self.end(), kind));
    }

    /// A frame of the bytes from `offset`, which must be kept, up to `limit` or the end of their
    /// run. Also returns the offset after them.
    pub(super) fn frame(&self, offset: u64, limit: u64) -> (Frame, u64) {
        let (run_end, kind) = self.runs[self.run_at(offset)];
        let end = run_end.min(limit);
        let [from, to] = [offset, end].map(|it| (it - self.start) as usize);
        let (front, back) = self.bytes.as_slices();
        let in_front = from.min(front.len())..to.min(front.len());
        let in_back = from.saturating_sub(front.len())..to.saturating_sub(front.len());
        (Frame::new(kind).array(&front[in_front]).array(&back[in_back]), end)
    }

    fn run_at(&self, offset: u64) -> usize {
        self.runs.partition_point(|&(end, _)| end <= offset)
    }
}

#[cfg(test)]
mod tests {
    use calve_wire::{HEADER_BYTES, kind};

    use super::*;

    #[test]
    fn the_latest_bytes_keep_their_streams_and_offsets() {
        let (mut history, mut all) = (History::starting_at(5), vec![(0, 0); 5]);
        for step in 1..200_usize {
            let kind = if step % 3 == 0 { kind::STDERR } else { kind::STDOUT };
            let bytes = Vec::from_iter((0..step * 7919 % 30_000 + 1).map(|it| (it + step) as u8));
            history.push(kind, &bytes);
            all.extend(bytes.iter().map(|&byte| (kind, byte)));
        }
        assert_eq!(history.start() as usize, all.len() - KEPT_OUTPUT_BYTES);
        assert_eq!(history.bytes.capacity(), KEPT_OUTPUT_BYTES);

        let (mut offset, mut read) = (history.start(), Vec::new());
        while offset < history.end() {
            let (frame, next) = history.frame(offset, offset + 9000);
            let frame = frame.finish();
            read.extend(frame[HEADER_BYTES..].iter().map(|&byte| (frame[0], byte)));
            offset = next;
        }
        assert!(read == all[history.start() as usize..]);
    }
}
