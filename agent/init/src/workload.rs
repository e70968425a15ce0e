//! The cgroup that holds every user process, with a cgroup within it for each command.
//!
//! A container engine makes cgroups of its own beside it. Those are frozen and thawed with it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::OFlags;

use crate::cgroup::{self, Cgroup, NewCgroup};
use crate::failure::{Context, Result};
use crate::poll::Poll;
use crate::{child, files};

const NAME: &str = "workload";
const DIRECTORY: &str = "/sys/fs/cgroup/workload";
const FREEZE: &str = "/sys/fs/cgroup/workload/cgroup.freeze";
const EVENTS: &str = "/sys/fs/cgroup/workload/cgroup.events";

/// Its files stay open, so it works whatever is mounted over them.
pub(crate) struct Workload {
    directory: Rc<File>,
    freeze: File,
    events: File,
    is_freezing: bool,
    /// The cgroups beside it that were frozen with it.
    siblings: Vec<OsString>,
    last_number: u32,
    /// Made before a snapshot, so that no clone has to make one for its first command.
    spare: Option<NewCgroup>,
}

impl Workload {
    pub(crate) fn new() -> Result<Self> {
        files::make_directory(DIRECTORY, 0o755)?;
        let open = |path, flags| files::open(path, flags).or_cannot("open", path);
        Ok(Self {
            directory: Rc::new(open(DIRECTORY, OFlags::RDONLY)?),
            freeze: open(FREEZE, OFlags::WRONLY)?,
            events: open(EVENTS, OFlags::RDONLY)?,
            is_freezing: false,
            siblings: Vec::new(),
            last_number: 0,
            spare: None,
        })
    }

    /// An empty cgroup for a command.
    pub(crate) fn new_cgroup(&mut self) -> rustix::io::Result<NewCgroup> {
        if let Some(spare) = self.spare.take() {
            return Ok(spare);
        }
        self.last_number = self.last_number.wrapping_add(1);
        Cgroup::create(&self.directory, self.last_number.to_string().into())
    }

    pub(crate) fn set_freezing(&mut self, is_freezing: bool) -> Result {
        // A child of the agent may freeze the workload too, but it starts no command.
        if is_freezing && child::is_init() {
            self.spare = self.new_cgroup().ok();
            if !self.is_freezing {
                self.siblings = self.running_siblings();
            }
        }
        let value = if is_freezing { b"1" } else { b"0" };
        rustix::io::write(&self.freeze, value).or_cannot("write", FREEZE)?;
        for name in &self.siblings {
            // It may have been removed.
            let _ = self.write(&sibling(name, "cgroup.freeze"), value);
        }
        self.is_freezing = is_freezing;
        Ok(())
    }

    fn running_siblings(&self) -> Vec<OsString> {
        let names = self.open("..".as_ref(), OFlags::RDONLY).and_then(files::subdirectories);
        let mut names = names.unwrap_or_default();
        names.retain(|name| name != NAME && self.sibling_has(name, "cgroup.freeze", b"0"));
        names
    }

    /// No event says when this changes.
    pub(crate) fn are_siblings_frozen(&self) -> bool {
        !self.siblings.iter().any(|name| self.sibling_has(name, "cgroup.events", b"frozen 0"))
    }

    fn sibling_has(&self, name: &OsStr, file: &str, line: &[u8]) -> bool {
        self.open(&sibling(name, file), OFlags::RDONLY).is_ok_and(|it| cgroup::has_line(&it, line))
    }

    /// Lets an init system limit its services. Accounting has a cost, so it is otherwise off.
    pub(crate) fn delegate_controllers(&self) {
        for file in ["../cgroup.subtree_control", "cgroup.subtree_control"] {
            for controller in ["+cpu", "+cpuset", "+io", "+memory", "+pids"] {
                // A kernel may lack it.
                let _ = self.write(file.as_ref(), controller.as_bytes());
            }
        }
    }

    fn open(&self, path: &Path, flags: OFlags) -> rustix::io::Result<File> {
        files::open_at(&self.directory, path, flags, 0)
    }

    fn write(&self, path: &Path, value: &[u8]) -> rustix::io::Result<usize> {
        rustix::io::write(self.open(path, OFlags::WRONLY)?, value)
    }

    /// What a child of the agent has to keep open to freeze and thaw.
    pub(crate) fn freezer_fds(&self) -> [BorrowedFd<'_>; 3] {
        [self.freeze.as_fd(), self.events.as_fd(), self.directory.as_fd()]
    }

    pub(crate) fn is_freezing(&self) -> bool {
        self.is_freezing
    }

    /// Whether every process has stopped. This also clears the event of [`watch`](Self::watch).
    pub(crate) fn is_frozen(&self) -> bool {
        cgroup::has_line(&self.events, b"frozen 1")
    }

    pub(crate) fn watch(&self, poll: &mut Poll) {
        poll.watch(&self.events, Poll::CHANGED);
    }
}

fn sibling(name: &OsStr, file: &str) -> PathBuf {
    Path::new("..").join(name).join(file)
}
