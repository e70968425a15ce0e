//! What is kept of a detached process, and the connections that read from it and write to it.
//!
//! No reader misses any output after it has begun: the process waits rather than push out bytes
//! that a reader has not been sent.

use std::collections::VecDeque;
use std::time::Duration;

use calve_wire::request::Command;
use calve_wire::{Frame, HEADER_BYTES, KEPT_OUTPUT_BYTES, extent, kind};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::history::History;
use super::input::{self, Input};
use super::output::{CHUNK_BYTES, Sink};
use crate::connection::Connection;
use crate::poll::Poll;

/// How much of the arguments is kept for a description, and how much of the environment.
const MAX_LIST_BYTES: usize = 8 << 10;
/// The same for its tag, its user and its working directory.
const MAX_STRING_BYTES: usize = 4 << 10;

pub(super) struct Record {
    pub(super) id: u32,
    pid: u32,
    /// The fields of `PROCESS` that never change.
    description: Vec<u8>,
    history: History,
    /// The payload of `EXIT`.
    exit: Option<Vec<u8>>,
    readers: Vec<Reader>,
    /// They take turns, so that their bytes never mix.
    writers: VecDeque<Writer>,
}

/// A `FOLLOW` that is being answered.
struct Reader {
    connection: Connection,
    /// The offset of the next byte to send, unless it only waits for the status.
    offset: Option<u64>,
    /// Where it ends, if it does not wait for more.
    limit: Option<u64>,
    /// What is left of the frame that is being sent.
    unsent: Vec<u8>,
    is_on_last_frame: bool,
}

/// A `SEND` that has not been answered.
struct Writer {
    connection: Connection,
    /// The input takes them when its turn comes.
    bytes: Vec<u8>,
    has_begun: bool,
    closes: bool,
}

impl Record {
    /// `offset` is how much output has gone elsewhere already.
    pub(super) fn new(id: u32, pid: Pid, tag: &[u8], command: &Command, offset: u64) -> Self {
        let mut frame = Frame::new(0).flag(command.terminal_size.is_some());
        for string in [tag, command.user, command.workdir] {
            frame = frame.bytes(&string[..string.len().min(MAX_STRING_BYTES)]);
        }
        let (frame, has_all_arguments) = append_start_of(&command.arguments, frame);
        let (frame, has_all_variables) = append_start_of(&command.environment, frame);
        let is_truncated = !(has_all_arguments && has_all_variables);
        Self {
            id,
            pid: pid.as_raw_nonzero().get().cast_unsigned(),
            description: frame.flag(is_truncated).finish().split_off(HEADER_BYTES),
            history: History::starting_at(offset),
            exit: None,
            readers: Vec::new(),
            writers: VecDeque::new(),
        }
    }

    pub(super) fn has_finished(&self) -> bool {
        self.exit.is_some()
    }

    pub(super) fn has_readers(&self) -> bool {
        !self.readers.is_empty()
    }

    pub(super) fn kept_bytes(&self) -> usize {
        (self.history.end() - self.history.start()) as usize
    }

    /// It must have no readers.
    pub(super) fn forget_output(&mut self) {
        self.history = History::starting_at(self.history.end());
    }

    pub(super) fn started(&self, offset: u64) -> Frame {
        Frame::new(kind::STARTED).u32(self.id).u32(self.pid).u64(offset)
    }

    pub(super) fn describe(&self) -> Frame {
        Frame::new(kind::PROCESS)
            .u32(self.id)
            .u32(self.pid)
            .u64(self.history.start())
            .u64(self.history.end())
            .bytes(self.exit.as_deref().unwrap_or_default())
            .array(&self.description)
    }

    /// It begins at the kept byte that is nearest to `offset`.
    pub(super) fn add_reader(&mut self, connection: Connection, extent: u8, offset: u64) {
        let offset = offset.clamp(self.history.start(), self.history.end());
        let mut reader = Reader {
            connection,
            offset: (extent != extent::STATUS).then_some(offset),
            limit: (extent == extent::SO_FAR && !self.has_finished()).then(|| self.history.end()),
            unsent: self.started(offset).finish(),
            is_on_last_frame: false,
        };
        if reader.send(&self.history, self.exit.as_deref()) {
            self.readers.push(reader);
        }
    }

    pub(super) fn add_writer(&mut self, connection: Connection, bytes: &[u8], closes: bool) {
        if self.has_finished() {
            return connection.report(if bytes.is_empty() { Ok(()) } else { Err(input::closed()) });
        }
        self.writers.push_back(Writer {
            connection,
            bytes: bytes.into(),
            has_begun: false,
            closes,
        });
    }

    pub(super) fn watch(&self, poll: &mut Poll) {
        for reader in &self.readers {
            poll.watch(&reader.connection.socket, Poll::READABLE);
            if !reader.unsent.is_empty() {
                poll.watch(&reader.connection.socket, Poll::WRITABLE);
            }
        }
        for writer in &self.writers {
            poll.watch(&writer.connection.socket, Poll::READABLE);
        }
    }

    /// Sends each reader what it can take, and drops those that are done or have gone.
    pub(super) fn advance(&mut self, poll: &Poll) {
        self.readers.retain_mut(|reader| {
            is_open(&mut reader.connection, poll)
                && reader.send(&self.history, self.exit.as_deref())
        });
    }

    /// Gives `input` the writers' bytes, and answers each writer once its own have been written.
    pub(super) fn feed(&mut self, poll: &Poll, input: &mut Input) {
        self.writers.retain_mut(|writer| is_open(&mut writer.connection, poll));
        while input.is_idle()
            && let Some(mut writer) = self.writers.pop_front()
        {
            if !writer.bytes.is_empty() {
                match input.push(std::mem::take(&mut writer.bytes)) {
                    Ok(()) => self.writers.push_front(Writer { has_begun: true, ..writer }),
                    Err(failure) => writer.connection.fail(&failure),
                }
            } else if writer.has_begun && input.has_lost_bytes() {
                writer.connection.fail(&input::closed());
            } else {
                if writer.closes {
                    input.end_unless_connected();
                }
                writer.connection.report(Ok(()));
            }
        }
    }

    /// Whether a writer waits although `input` could take its bytes.
    pub(super) fn can_feed(&self, input: &Input) -> bool {
        !self.writers.is_empty() && input.is_idle()
    }

    fn has_room(&self) -> bool {
        let end = self.history.end() + CHUNK_BYTES as u64;
        let mut offsets = self.readers.iter().filter_map(|reader| reader.offset);
        offsets.all(|offset| end - offset <= KEPT_OUTPUT_BYTES as u64)
    }
}

impl Sink for Record {
    /// Without room, a reader's connection ends the wait.
    fn watch_for_room(&self, poll: &mut Poll) {
        if self.has_room() {
            poll.wake_within(Duration::ZERO);
        }
    }

    fn may_have_room(&self, _: &Poll) -> bool {
        self.has_room()
    }

    fn write(&mut self, frame: &[u8]) -> Result<usize> {
        let payload = &frame[HEADER_BYTES..];
        match frame[0] {
            kind::EXIT => self.exit = Some(payload.into()),
            stream if self.has_room() => self.history.push(stream, payload),
            _ => return Err(Errno::AGAIN),
        }
        Ok(frame.len())
    }
}

impl Reader {
    /// Sends until it has caught up or the socket is full, and returns whether there is more to do.
    fn send(&mut self, history: &History, exit: Option<&[u8]>) -> bool {
        loop {
            while !self.unsent.is_empty() {
                match rustix::io::write(&self.connection.socket, &self.unsent) {
                    Ok(count) => drop(self.unsent.drain(..count)),
                    Err(errno) => return errno == Errno::AGAIN,
                }
            }
            if self.is_on_last_frame {
                return false;
            }
            let Some(frame) = self.next_frame(history, exit) else { return true };
            self.unsent = frame.finish();
        }
    }

    fn next_frame(&mut self, history: &History, exit: Option<&[u8]>) -> Option<Frame> {
        let end = self.limit.unwrap_or(history.end());
        if let Some(offset) = self.offset.filter(|&offset| offset < end) {
            let (frame, next) = history.frame(offset, end.min(offset + CHUNK_BYTES as u64));
            self.offset = Some(next);
            return Some(frame);
        }
        let last = match self.limit {
            Some(_) => Frame::new(kind::END),
            None => Frame::new(kind::EXIT).array(exit?),
        };
        self.is_on_last_frame = true;
        Some(last)
    }
}

fn is_open(connection: &mut Connection, poll: &Poll) -> bool {
    !poll.is_ready(&connection.socket) || connection.drain(drop)
}

/// Appends as a list as much of `strings` as the limit allows, and returns whether that is all.
fn append_start_of(strings: &[&[u8]], frame: Frame) -> (Frame, bool) {
    let (mut kept, mut room) = (Vec::new(), MAX_LIST_BYTES);
    for &string in strings {
        let Some(left) = room.checked_sub(size_of::<u32>()) else { break };
        let part = &string[..string.len().min(left)];
        room = left - part.len();
        kept.push(part);
    }
    let mut frame = frame.u32(kept.len() as u32);
    for part in &kept {
        frame = frame.bytes(part);
    }
    (frame, kept == strings)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fd;

    fn record() -> Record {
        Record::new(7, Pid::INIT, b"", &Command::default(), 0)
    }

    fn reader(record: &mut Record, extent: u8, offset: u64) -> Connection {
        let (host, agent) = Connection::pair();
        record.add_reader(agent, extent, offset);
        host
    }

    fn kinds(host: &mut Connection) -> Vec<u8> {
        host.frames().into_iter().map(|(kind, _)| kind).collect()
    }

    #[test]
    fn each_reader_gets_what_it_asked_for() {
        let mut record = record();
        record.write(&Frame::new(kind::STDOUT).array(b"abc").finish()).unwrap();
        let mut status = reader(&mut record, extent::STATUS, 0);
        let mut so_far = reader(&mut record, extent::SO_FAR, 1);
        let mut from_now = reader(&mut record, extent::ALL, u64::MAX);
        record.write(&Frame::new(kind::STDERR).array(b"d").finish()).unwrap();
        record.write(&Frame::new(kind::EXIT).u32(0).finish()).unwrap();
        record.advance(&Poll::default());
        assert_eq!(kinds(&mut status), [kind::STARTED, kind::EXIT]);
        assert_eq!(so_far.frames()[1..], [(kind::STDOUT, b"bc".into()), (kind::END, vec![])]);
        assert_eq!(kinds(&mut from_now), [kind::STARTED, kind::STDERR, kind::EXIT]);
        assert!(!record.has_readers());
    }

    #[test]
    fn a_slow_reader_holds_the_process_back_until_it_goes() {
        let mut record = record();
        let slow = reader(&mut record, extent::ALL, 0);
        let frame = Frame::new(kind::STDOUT).array(&[0; CHUNK_BYTES]).finish();
        while record.write(&frame).is_ok() {
            record.advance(&Poll::default());
        }
        assert!(record.readers[0].offset >= Some(record.history.start()));
        drop(slow);
        record.advance(&Poll::once(|poll| record.watch(poll)));
        assert_eq!(record.write(&frame), Ok(frame.len()));
    }

    #[test]
    fn writers_take_turns_and_are_told_if_their_bytes_were_lost() {
        let (program, sink) = fd::socket_pair().unwrap();
        let (mut record, mut input) = (record(), Input::new(sink, false));
        let mut hosts = [&b"ab"[..], &vec![0; 4 << 20], b"c"].map(|bytes| {
            let (host, agent) = Connection::pair();
            record.add_writer(agent, bytes, false);
            host
        });
        record.feed(&Poll::default(), &mut input);
        assert_eq!(hosts.each_mut().map(kinds), [vec![kind::DONE], vec![], vec![]]);
        drop(program);
        input.advance(&Poll::once(|poll| input.watch(poll)));
        record.feed(&Poll::default(), &mut input);
        assert_eq!(hosts.each_mut().map(kinds), [vec![], vec![kind::FAILED], vec![kind::FAILED]]);
    }

    #[test]
    fn a_long_command_is_described_in_one_frame() {
        let long = vec![b'a'; 100_000];
        let (arguments, environment) = (vec![&long[..]; 3], vec![&b""[..]; 50_000]);
        let command = Command { arguments, environment, workdir: &long, ..Command::default() };
        let frame = Record::new(1, Pid::INIT, b"", &command, 0).describe().finish();
        assert!(frame.len() < 32 << 10 && frame.last() == Some(&1));
    }
}
