//! What a supervisor holds of a sandbox that runs, and how it gives the worker a task.

use std::fs::File;
use std::io::PipeReader;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use calve_home::Directory;
use calve_protocol::manifest::Manifest;
use calve_protocol::ports::Listener;
use calve_protocol::record::Record;
use calve_protocol::usage::Traffic;
use calve_protocol::worker::{Event, Task};
use calve_protocol::{Error, Fd, Result, channel, lock};
use calve_snapshot::memory::Image;

use crate::file_servers::FileServers;
use crate::gdb_socket::GdbSocket;
use crate::learning::Learner;
use crate::lease::Slot;
use crate::lineage::Lineage;
use crate::network::NetworkProcess;
use crate::users::User;
use crate::worker::WorkerProcess;

pub(crate) struct Running<'a> {
    pub(crate) directory: &'a Directory,
    pub(crate) manifest: Manifest,
    pub(crate) record: Mutex<Record>,
    pub(crate) worker: WorkerProcess,
    /// The socket to the worker, which is locked for the whole of a task.
    pub(crate) tasks: Mutex<UnixStream>,
    pub(crate) network: Option<NetworkProcess>,
    pub(crate) console: PipeReader,
    pub(crate) shows_console: bool,
    /// Where clients connect.
    pub(crate) control: UnixListener,
    /// The sockets of its published ports. They change only while `tasks` is locked.
    pub(crate) listeners: Mutex<Vec<Listener>>,
    /// Whether its cgroups' memory limit allows for connections to those.
    pub(crate) has_room_for_ports: AtomicBool,
    /// What the worker last said has passed through the devices.
    pub(crate) traffic: Mutex<Traffic>,
    /// The file that takes the writes to the root disk.
    pub(crate) overlay: Mutex<Option<File>>,
    /// Becomes readable when the host has no space for those writes.
    pub(crate) disk_full: Option<PipeReader>,
    /// The base of the root disk.
    pub(crate) disk_base: Option<File>,
    /// A clone's RAM as its snapshot has it.
    pub(crate) image: Option<Image>,
    /// For a clone whose working sets are kept.
    pub(crate) learner: Option<Learner>,
    pub(crate) lineage: Mutex<Lineage>,
    /// Whether another supervisor has taken the sandbox over.
    pub(crate) has_successor: AtomicBool,
    /// It comes after `worker`, so that the uid is leased until that has gone.
    pub(crate) leases: (User, Option<Slot>),
}

/// The guest's ways to the rest of the host. Dropping them ends them and frees their ports and names.
pub(crate) struct Services {
    pub(crate) _gdb_socket: Option<GdbSocket>,
    pub(crate) _file_servers: FileServers,
}

impl Running<'_> {
    /// As [`Self::ask`], for a task whose only answer is that it is done.
    pub(crate) fn order(&self, tasks: &UnixStream, task: &Task) -> Result<()> {
        match self.ask(tasks, task)? {
            Event::Done => Ok(()),
            _ => Err(Error::UnexpectedAnswer),
        }
    }

    /// Sends a task on the locked socket of [`Self::tasks`], and waits for its answer.
    pub(crate) fn ask(&self, tasks: &UnixStream, task: &Task) -> Result<Event> {
        let stopped = |_| Error::Stopped(None);
        channel::send(tasks, task).map_err(stopped)?;
        loop {
            match channel::receive(tasks).map_err(stopped)? {
                Event::NeedsAgent => {
                    // During a suspend it has its other name, which keeps clients away.
                    let connect = |name| UnixStream::connect(self.directory.file(name));
                    let agent =
                        connect(Directory::AGENT).or_else(|_| connect(Directory::STARTING_AGENT));
                    channel::send(tasks, &agent.ok().map(Fd::new)).map_err(stopped)?;
                }
                Event::Failed(error) => return Err(Error::Worker(error)),
                answer => return Ok(answer),
            }
        }
    }

    pub(crate) fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    pub(crate) fn has_successor(&self) -> bool {
        self.has_successor.load(Ordering::Relaxed)
    }

    pub(crate) fn is_detached(&self) -> bool {
        self.record().info.is_detached
    }

    /// Changes the record, on disk and here. If it cannot be written, neither changes.
    pub(crate) fn update_record(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record();
        if self.has_successor() {
            return Err(Error::Stopped(None));
        }
        let mut changed = record.clone();
        change(&mut changed);
        self.directory.write_record(&changed)?;
        *record = changed;
        Ok(())
    }
}
