//! A command's cgroup, which holds all that it starts, in whatever process group or session.

use std::fs::File;
use std::path::PathBuf;
use std::rc::Rc;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::poll::Poll;
use crate::procfs::parse_pid;
use crate::text::lines;
use crate::{fd, files};

pub(crate) struct Cgroup {
    workload: Rc<File>,
    /// Relative to the workload's directory.
    path: PathBuf,
    is_killed: bool,
}

pub(crate) struct NewCgroup {
    pub(crate) cgroup: Cgroup,
    /// Its `cgroup.procs`. A process joins by writing 0 to that.
    pub(crate) procs: File,
}

impl Cgroup {
    pub(crate) fn create(workload: &Rc<File>, path: PathBuf) -> Result<NewCgroup> {
        rustix::fs::mkdirat(workload, &path, Mode::from_raw_mode(0o755))?;
        let cgroup = Self { workload: workload.clone(), path, is_killed: false };
        match cgroup.open("cgroup.procs", OFlags::WRONLY) {
            Ok(procs) => Ok(NewCgroup { cgroup, procs }),
            Err(errno) => {
                let _ = cgroup.remove_tree();
                Err(errno)
            }
        }
    }

    pub(crate) fn threads(&self) -> Vec<Pid> {
        self.members("cgroup.threads")
    }

    /// Linux has `cgroup.kill` only from 5.14, so this freezes the processes and signals each. One
    /// that is being forked starts frozen, and [`Draining`] kills it when the cgroup reports that.
    pub(crate) fn kill(&mut self) {
        self.is_killed = true;
        if let Ok(freeze) = self.open("cgroup.freeze", OFlags::WRONLY) {
            let _ = rustix::io::write(freeze, b"1");
        }
        for pid in self.members("cgroup.procs") {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    /// Sends `SIGTERM` to each process, and wakes any that is stopped.
    pub(crate) fn terminate(&self) {
        for pid in self.members("cgroup.procs") {
            let _ = kill_process(pid, Signal::TERM).and_then(|()| kill_process(pid, Signal::CONT));
        }
    }

    /// Removes the cgroup or, if it has processes, returns what removes it after the last exits.
    pub(crate) fn remove_when_empty(self) -> Option<Draining> {
        if self.remove() != Err(Errno::BUSY) {
            return None;
        }
        let events = self.open("cgroup.events", OFlags::RDONLY).ok()?;
        let mut draining = Draining { cgroup: self, events };
        draining.check().then_some(draining)
    }

    /// Includes those of any cgroups that the command has made within it.
    fn members(&self, list: &str) -> Vec<Pid> {
        let text = self.open(list, OFlags::RDONLY).and_then(fd::read_to_end).unwrap_or_default();
        let mut all: Vec<_> = lines(&text).filter_map(parse_pid).collect();
        for child in self.children() {
            all.extend(child.members(list));
        }
        all
    }

    fn remove(&self) -> Result<()> {
        rustix::fs::unlinkat(&self.workload, &self.path, AtFlags::REMOVEDIR)
    }

    fn remove_tree(&self) -> Result<()> {
        self.children().iter().try_for_each(Self::remove_tree)?;
        self.remove()
    }

    fn children(&self) -> Vec<Self> {
        let names = self.open(".", OFlags::RDONLY).and_then(files::subdirectories);
        let paths = names.unwrap_or_default().into_iter().map(|name| self.path.join(name));
        paths.map(|path| Self { workload: self.workload.clone(), path, is_killed: false }).collect()
    }

    fn open(&self, name: &str, flags: OFlags) -> Result<File> {
        files::open_at(&self.workload, &self.path.join(name), flags, 0)
    }
}

/// The cgroup of a command that has finished. It still holds daemons, or processes that are dying.
pub(crate) struct Draining {
    cgroup: Cgroup,
    events: File,
}

impl Draining {
    pub(crate) fn watch(&self, poll: &mut Poll) {
        poll.watch(&self.events, Poll::CHANGED);
    }

    /// Returns whether the cgroup still exists.
    pub(crate) fn advance(&mut self, poll: &Poll) -> bool {
        !poll.is_ready(&self.events) || self.check()
    }

    /// Returns whether the cgroup has processes, and removes it if not.
    fn check(&mut self) -> bool {
        let is_populated = has_line(&self.events, b"populated 1");
        if !is_populated {
            let _ = self.cgroup.remove_tree();
        } else if self.cgroup.is_killed {
            self.cgroup.kill();
        }
        is_populated
    }
}

/// Whether an open `cgroup.events` has this line.
pub(crate) fn has_line(events: &File, wanted: &[u8]) -> bool {
    lines(&fd::read_at(events, 0, 128).unwrap_or_default()).any(|line| line == wanted)
}
