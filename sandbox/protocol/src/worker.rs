//! The messages between a supervisor and its worker.
//!
//! The supervisor sends a [`Task`] and reads [`Event`]s until one answers it. It trusts none of
//! them. The worker's [last message](crate::stop::WorkerExit) has a socket of its own, because any
//! of its threads may have to send it at any time.

use std::collections::BTreeMap;
use std::fs::File;

use calve_snapshot::memory::{Pages, WorkingSet};
use calve_snapshot::{Contents, LayerFile, SnapshotFiles, SnapshotId};
use serde::{Deserialize, Serialize};

use crate::control::{Activity, SnapshotCost};
use crate::error::{During, Result};
use crate::fd::Fd;
use crate::ports::Listener;
use crate::settings::Limits;
use crate::snapshot::MemoryFds;
use crate::takeover::{Rewind, Rewound};
use crate::usage::Traffic;
use crate::wire_error::WireError;

const DUPLICATING: &str = "duplicate the fd of a snapshot's file";

/// What a supervisor asks of its worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// Write a snapshot. The answer is [`Event::Saved`].
    Save(SaveTask),
    /// The same, and report each [stage](crate::group::Stage) on this socket.
    SaveInGroup(SaveTask, Fd),
    /// List the pages of its snapshot that the guest has used. The answer is [`Event::WorkingSet`].
    WorkingSet,
    /// Relay the guest's main process from here on. The answer is [`Event::Logging`].
    LogMain {
        /// A pipe for its standard output and error.
        output: Fd,
        /// A pipe for two bytes: its exit code, and 1 if the guest killed it for lack of memory.
        exit_code: Fd,
    },
    /// Say what has passed through the devices. The answer is [`Event::Traffic`].
    CountTraffic,
    /// Give the devices these rates. The answer is [`Event::Limited`].
    LimitRates(Limits),
    /// Try the writes again that found the host's disk full, and keep the guest paused while any is
    /// left. The answer is [`Event::Retried`].
    RetryWrites,
    /// Accept connections at these ports and no others. The answer is [`Event::Done`].
    Listen(Vec<Listener>),
    /// Relay a [stream](crate::control::Request::Connect). The answer is [`Event::Done`].
    Connect {
        /// One end of it.
        socket: Fd,
        /// Where it goes.
        guest_port: u16,
    },
    /// Say how much the guest has been used. The answer is [`Event::Activity`].
    Activity,
    /// Fail if the guest's agent could not resume. This and the next three answer [`Event::Done`].
    CheckCanResume,
    /// Freeze the guest's processes and pause it, so that nothing follows the instant that is saved.
    Hold,
    /// Undo that, even if it failed.
    Release,
    /// Relay the last of the main process's output.
    FinishLog,
    /// Return to the state that it was restored from. The answer is [`Event::Rewound`].
    Rewind {
        /// What the client asked for.
        request: Rewind,
        /// An empty file for the writes to the root disk, if there is one.
        overlay: Option<Fd>,
        /// The rates of the new devices.
        limits: Limits,
        /// Whether this host's KVM has that, which cannot be seen from the jail.
        has_nested_paging: bool,
    },
}

/// A snapshot's [`SnapshotFiles`], on their way to the worker that fills them.
#[derive(Debug, Serialize, Deserialize)]
pub struct SaveTask {
    state: Fd,
    memory: Fd,
    /// The file for each drive's layer, the name of the one below, and that one unless it is the base.
    layers: BTreeMap<String, (Fd, String, Option<Fd>)>,
    contents: WireContents,
    will_be_synced: bool,
}

#[derive(Debug, Serialize, Deserialize)]
enum WireContents {
    Full,
    Diff(SnapshotId, MemoryFds),
    DiffFromOrigin,
    DirtyPages,
}

impl SaveTask {
    /// Shares the files.
    pub fn of(files: &SnapshotFiles) -> Result<Self> {
        let share = |file: &File| file.try_clone().map(Fd::new).during(|| DUPLICATING);
        let mut layers = BTreeMap::new();
        for (id, layer) in &files.layers {
            let parent = layer.parent.as_ref().map(share).transpose()?;
            layers.insert(id.clone(), (share(&layer.file)?, layer.base_name.clone(), parent));
        }
        let contents = match &files.contents {
            Contents::Full => WireContents::Full,
            Contents::Diff(id, image) => WireContents::Diff(*id, MemoryFds::of(image)),
            Contents::DiffFromOrigin => WireContents::DiffFromOrigin,
            Contents::DirtyPages => WireContents::DirtyPages,
        };
        let (state, memory) = (share(&files.state)?, share(&files.memory)?);
        Ok(Self { state, memory, layers, contents, will_be_synced: files.will_be_synced })
    }

    /// The reverse of [`Self::of`].
    pub fn into_files(self) -> Result<SnapshotFiles> {
        let take = |fd: Fd| fd.into_file().during(|| DUPLICATING);
        let mut layers = BTreeMap::new();
        for (id, (fd, base_name, parent)) in self.layers {
            layers.insert(
                id,
                LayerFile { file: take(fd)?, base_name, parent: parent.map(take).transpose()? },
            );
        }
        let contents = match self.contents {
            WireContents::Full => Contents::Full,
            WireContents::Diff(id, memory) => Contents::Diff(id, memory.into_image()?),
            WireContents::DiffFromOrigin => Contents::DiffFromOrigin,
            WireContents::DirtyPages => Contents::DirtyPages,
        };
        let (state, memory) = (take(self.state)?, take(self.memory)?);
        Ok(SnapshotFiles { state, memory, layers, contents, will_be_synced: self.will_be_synced })
    }
}

/// What a worker tells its supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// It needs a connection to the guest's agent, which it cannot make from inside its jail. The
    /// supervisor replies with an `Option<Fd>`.
    NeedsAgent,
    /// It has written a snapshot.
    Saved {
        /// What that cost the guest.
        cost: SnapshotCost,
        /// For a diff, the pages that its memory file holds.
        pages: Vec<Pages>,
    },
    /// The pages that the guest has used.
    WorkingSet {
        /// The snapshot that they are from.
        snapshot: SnapshotId,
        /// The pages.
        working_set: WorkingSet,
    },
    /// It is relaying the main process.
    Logging,
    /// What has passed through the devices.
    Traffic(Traffic),
    /// The devices have their new rates.
    Limited,
    /// It has tried the writes again.
    Retried {
        /// Whether any is left.
        waits_for_space: bool,
    },
    /// How much the guest has been used.
    Activity(Activity),
    /// What has come of a rewind.
    Rewound(Rewound),
    /// It has done a task that has no result.
    Done,
    /// The task failed.
    Failed(WireError),
}

/// Sent once by the worker of a clone, on a socket of its own, so that its supervisor can measure
/// its working set even while it is stopped.
#[derive(Debug, Serialize, Deserialize)]
pub struct RamLayout {
    /// The worker's page map.
    pub page_map: Fd,
    /// Each range of RAM, and its address in the worker.
    pub spans: Vec<(Pages, usize)>,
}

/// Sent by a pool's worker when its VM is restored, and sent back when it has been claimed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Held;

/// Sent once by a worker that has made a user namespace, for its parent to map subordinate ids
/// into. The reply is a `bool` that says whether it did.
#[derive(Debug, Serialize, Deserialize)]
pub struct NeedsIdMap;

/// The uid and gid that a worker's subordinate ids have inside its user namespace.
pub const INNER_ID: u32 = 1000;

/// Whom a jailed worker runs as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JailUser {
    /// The caller, in a user namespace.
    Caller,
    /// This uid and gid, which root has allocated to it.
    Allocated(u32),
    /// Subordinate ids of the caller's, which it asks for with [`NeedsIdMap`].
    Subordinate,
}
