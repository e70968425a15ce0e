//! Two FIFOs whose reads return only in a clone: `/run/calve/ready`, which is the ready call, and
//! `/run/calve/cloned`, which does not ask for a snapshot.
//!
//! The agent holds a FIFO's write end, so a reader's `open` returns at once and its `read` blocks.
//! Inotify reports the `open`. A new FIFO then takes the name, so that the next reader, of this
//! generation or a later one, gets a complete message of its own.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::failure::{Context, Failure, Result, tolerate};
use crate::poll::Poll;
use crate::{console, fd, files};

/// It is in RAM, so a read-only or full root does not hinder it.
pub(crate) const DIRECTORY: &str = "/dev/.calve/run";
const LINK: &str = "/run/calve";

/// Gives the directory its public name, unless that exists. A user may have emptied `/run`.
pub(crate) fn link_directory() -> Result {
    tolerate(Errno::EXIST, rustix::fs::symlink(DIRECTORY, LINK)).or_cannot("make", LINK).map(drop)
}

/// Removes what an image or an earlier boot has at that name.
pub(crate) fn remove_foreign_link() {
    if std::fs::read_link(LINK).ok().is_none_or(|target| target != Path::new(DIRECTORY)) {
        let _ = std::fs::remove_file(LINK).or_else(|_| std::fs::remove_dir_all(LINK));
    }
}

pub(crate) struct Fifos {
    pub(crate) ready: Fifo,
    pub(crate) cloned: Fifo,
}

impl Fifos {
    pub(crate) fn new(directory: &Path) -> Result<Self> {
        let mut fifos = Self {
            ready: Fifo::new(directory.join("ready"))?,
            cloned: Fifo::new(directory.join("cloned"))?,
        };
        files::make_directory(directory, 0o755)?;
        fifos.ready.replace()?;
        fifos.cloned.replace()?;
        Ok(fifos)
    }

    pub(crate) fn watch(&self, poll: &mut Poll) {
        self.ready.watch(poll);
        self.cloned.watch(poll);
    }

    pub(crate) fn advance(&mut self, poll: &Poll) {
        self.ready.advance(poll);
        self.cloned.advance(poll);
    }
}

/// The write ends of FIFOs that have a reader.
#[derive(Default)]
pub(crate) struct Readers(Vec<File>);

impl Readers {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives each reader the message and then the end of the file, without waiting for any.
    pub(crate) fn release(self, message: &[u8]) -> Result {
        const SUBJECT: &str = "a FIFO in /run/calve";
        for fifo in self.0 {
            rustix::pipe::fcntl_setpipe_size(&fifo, message.len()).or_cannot("enlarge", SUBJECT)?;
            tolerate(Errno::PIPE, fd::write_all(&fifo, message)).or_cannot("write", SUBJECT)?;
        }
        Ok(())
    }
}

/// One name, and the FIFOs that have had it.
pub(crate) struct Fifo {
    path: PathBuf,
    inotify: OwnedFd,
    /// The write end of the FIFO that has the name.
    unopened: Option<File>,
    /// The write ends of those that a reader has opened.
    opened: Vec<File>,
}

impl Fifo {
    fn new(path: PathBuf) -> Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .map_err(|_| Failure::missing_kernel_option("INOTIFY_USER"))?;
        Ok(Self { path, inotify, unopened: None, opened: Vec::new() })
    }

    pub(crate) fn has_reader(&self) -> bool {
        self.opened.iter().any(has_reader)
    }

    /// Takes the current readers. Later ones wait for the next generation.
    pub(crate) fn take_readers(&mut self) -> Readers {
        self.check_for_reader();
        Readers(self.opened.drain(..).filter(has_reader).collect())
    }

    fn watch(&self, poll: &mut Poll) {
        poll.watch(&self.inotify, Poll::READABLE);
        for fifo in &self.opened {
            poll.watch(fifo, Poll::HANG_UP);
        }
    }

    fn advance(&mut self, poll: &Poll) {
        if poll.is_ready(&self.inotify) {
            self.check_for_reader();
        }
        self.opened.retain(|fifo| !poll.is_ready(fifo) || has_reader(fifo));
    }

    fn check_for_reader(&mut self) {
        let mut buffer = [std::mem::MaybeUninit::uninit(); 256];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut was_opened = false;
        while let Ok(event) = events.next() {
            was_opened |= event.events().contains(inotify::ReadFlags::OPEN);
        }
        if was_opened {
            self.opened.extend(self.unopened.take());
            if let Err(failure) = self.replace() {
                console::log(&failure.to_string());
            }
        }
    }

    /// Gives the name to a new FIFO.
    fn replace(&mut self) -> Result {
        self.unopened = Some(self.create().or_cannot("make", &self.path)?);
        Ok(())
    }

    fn create(&self) -> rustix::io::Result<File> {
        let next = self.path.with_file_name(".next");
        rustix::fs::mknodat(CWD, &next, FileType::Fifo, Mode::from_raw_mode(0o600), 0)?;
        // The write end can be opened only while there is a reader.
        let _reader = files::open(&next, OFlags::RDONLY | OFlags::NONBLOCK)?;
        let writer = files::open(&next, OFlags::WRONLY | OFlags::NONBLOCK)?;
        rustix::fs::fchmod(&writer, Mode::from_raw_mode(0o444))?;
        inotify::add_watch(&self.inotify, &next, WatchFlags::OPEN | WatchFlags::ONESHOT)?;
        rustix::fs::rename(&next, &self.path)?;
        Ok(writer)
    }
}

fn has_reader(fifo: &File) -> bool {
    !Poll::is_now(fifo, Poll::HANG_UP)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_and_advance(fifos: &mut Fifos, name: &str) -> File {
        let reader =
            files::open(fifos.ready.path.with_file_name(name), OFlags::RDONLY | OFlags::NONBLOCK);
        fifos.advance(&Poll::once(|poll| fifos.watch(poll)));
        reader.unwrap()
    }

    #[test]
    fn each_reader_gets_the_whole_message_of_its_own_generation() {
        let top = tempfile::tempdir().unwrap();
        let mut fifos = Fifos::new(&top.path().join("calve")).unwrap();
        let early = [(); 2].map(|()| open_and_advance(&mut fifos, "ready"));
        let readers = fifos.ready.take_readers();
        let late = open_and_advance(&mut fifos, "ready");

        let message = vec![7; 100_000];
        readers.release(&message).unwrap();
        for reader in early {
            assert_eq!(fd::read_to_end(reader).unwrap(), message);
        }
        assert_eq!(fd::read_to_end(late), Err(Errno::AGAIN));
    }

    #[test]
    fn only_an_open_ready_fifo_counts_as_the_ready_call() {
        let top = tempfile::tempdir().unwrap();
        let mut fifos = Fifos::new(&top.path().join("calve")).unwrap();
        let _cloned = open_and_advance(&mut fifos, "cloned");
        assert!(!fifos.ready.has_reader());
        let ready = open_and_advance(&mut fifos, "ready");
        assert!(fifos.ready.has_reader());
        drop(ready);
        assert!(!fifos.ready.has_reader() && fifos.ready.take_readers().is_empty());
    }
}
