//! The files of a machine's disks, while they are still being downloaded.
//!
//! A thread that is about to read one asks the page server for those bytes, unless the server has
//! already said that they are there. All the threads share one connection, and whichever has it
//! asks for what the others are waiting for too.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::page_server::{Connection, DiskPart, MAX_DISK_PARTS, Request, connection_error};

/// A machine's connection to the page server, for all its disks.
#[derive(Clone, Debug)]
pub struct DiskStream(Arc<Shared>);

/// One base or layer.
#[derive(Debug)]
pub struct StreamedFile {
    stream: DiskStream,
    inode: u64,
}

#[derive(Debug)]
struct Shared {
    /// Its lock is never held during a request.
    state: Mutex<State>,
    answered: Condvar,
    on_failure: fn(&str) -> !,
}

#[derive(Debug, Default)]
struct State {
    /// `None` while a thread is using it, and once the download is complete.
    server: Option<Connection>,
    is_complete: bool,
    /// The end of each range that has arrived, by its inode and its start. No two touch.
    arrived: BTreeMap<(u64, u64), u64>,
    wanted: Vec<DiskPart>,
}

impl DiskStream {
    pub(crate) fn new(server: Connection, on_failure: fn(&str) -> !) -> Self {
        let state = Mutex::new(State { server: Some(server), ..State::default() });
        Self(Arc::new(Shared { state, answered: Condvar::new(), on_failure }))
    }

    /// The download of `file`, which must be one of the snapshot's.
    pub fn of(&self, file: &File) -> io::Result<StreamedFile> {
        Ok(StreamedFile { stream: self.clone(), inode: file.metadata()?.ino() })
    }

    /// Notes that every file is complete, and lets the server go.
    pub(crate) fn finish(&self) {
        *self.lock() = State { is_complete: true, ..State::default() };
        self.0.answered.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fetch(&self, server: &mut Connection, parts: &[DiskPart]) -> Vec<Range<u64>> {
        let answer = server.request(&Request::Disks(parts.into()), |_, _| {});
        match answer.map_err(connection_error).and_then(|it| it.map_err(io::Error::other)) {
            Ok(arrived) => arrived.ranges,
            Err(error) => {
                (self.0.on_failure)(&format!("the guest's disk could not be fetched: {error}"))
            }
        }
    }
}

impl StreamedFile {
    /// Whether these bytes are known to have arrived.
    pub fn has(&self, range: Range<u64>) -> bool {
        self.stream.lock().has(&DiskPart { inode: self.inode, range })
    }

    /// Returns once these bytes of the file have arrived, or else ends the process.
    pub fn wait_for(&self, range: Range<u64>) {
        let (Self { stream, .. }, part) = (self, DiskPart { inode: self.inode, range });
        let mut state = stream.lock();
        if !state.has(&part) {
            state.wanted.push(part.clone());
        }
        while !state.has(&part) {
            let Some(mut server) = state.server.take() else {
                state = stream.0.answered.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let count = state.wanted.len().min(MAX_DISK_PARTS);
            let parts: Vec<_> = state.wanted.drain(..count).collect();
            drop(state);
            let widened = stream.fetch(&mut server, &parts);
            state = stream.lock();
            if !state.is_complete {
                state.server = Some(server);
                for (DiskPart { inode, range }, around) in parts.into_iter().zip(widened) {
                    state.add(inode, range);
                    state.add(inode, around);
                }
            }
            stream.0.answered.notify_all();
        }
    }
}

impl State {
    fn has(&self, DiskPart { inode, range }: &DiskPart) -> bool {
        let before = self.arrived.range((*inode, 0)..=(*inode, range.start)).next_back();
        self.is_complete || before.is_some_and(|(_, &end)| end >= range.end)
    }

    fn add(&mut self, inode: u64, Range { mut start, mut end }: Range<u64>) {
        while let Some((&key, &other_end)) =
            self.arrived.range((inode, 0)..=(inode, end)).next_back()
            && other_end >= start
        {
            self.arrived.remove(&key);
            (start, end) = (start.min(key.1), end.max(other_end));
        }
        self.arrived.insert((inode, start), end);
    }
}
