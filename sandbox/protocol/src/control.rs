//! The messages on a running supervisor's control socket: one [`Request`] and its reply for each
//! connection.
//!
//! A detached sandbox outlives an upgrade, so the two ends may be of different releases, and
//! nothing here changes its name or meaning. A supervisor refuses a request, or a field of one,
//! that it does not know, so a new field is left out unless it is used. A reply may gain fields
//! that have defaults.

use std::io;
use std::net::SocketAddrV4;
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use calve_snapshot::memory::Extent;
use serde::{Deserialize, Serialize};

use crate::channel;
use crate::error::{Error, Result};
use crate::fd::Fd;
use crate::group::Peer;
use crate::manifest::Manifest;
use crate::ports::{Listener, Route};
use crate::settings::Change;
use crate::snapshot::SnapshotFds;
use crate::takeover::Rewind;
use crate::text::Text;
use crate::wire_error::WireError;

/// What a client asks of a supervisor. Paths are absolute.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// Outlive the owner, and log the main process. The reply is empty.
    Detach,
    /// Publish a snapshot directory. The reply is a [`SnapshotCost`].
    Snapshot {
        /// Where it goes.
        path: Text,
        /// The snapshot that it is a diff of.
        parent: Option<Text>,
    },
    /// Take a snapshot in files that have no names. The reply is a [`Forked`].
    Fork,
    /// As [`Self::Snapshot`], in step with the rest of a group.
    SnapshotInGroup {
        /// Where it goes.
        path: Text,
        /// The socket on which it reports each [stage](crate::group::Stage).
        barrier: Fd,
    },
    /// The same for [`Self::Fork`].
    ForkInGroup {
        /// As above.
        barrier: Fd,
    },
    /// Pass frames to and from another member of its group. The reply is empty.
    Link(Peer),
    /// Store the pages that this clone has used in its snapshot. The reply is empty.
    RecordWorkingSet {
        /// The snapshot's directory.
        snapshot: Text,
    },
    /// The clone has just been given its identity, so what it has used is what every clone needs.
    /// There is no reply.
    Identified,
    /// Measure it. The reply is a [`Usage`](crate::usage::Usage).
    Usage,
    /// Make all of these changes, or none. The reply is empty.
    Update(Vec<Change>),
    /// Give it another name. The reply is empty.
    Rename {
        /// The new one.
        name: String,
    },
    /// Serve these ports too. The reply is empty.
    Publish {
        /// Their sockets.
        listeners: Vec<Listener>,
        /// How their connections reach the guest.
        route: Route,
    },
    /// Close the published port at this address. The reply is empty.
    Unpublish(SocketAddrV4),
    /// Share the sockets of the published ports. The reply is a list of [`Listener`]s.
    Listeners,
    /// Relay a TCP connection to the guest. The reply is empty. The connection then gets a `u32`,
    /// which is 0 or an errno, and after a 0 the guest's bytes.
    Connect {
        /// One end of it.
        socket: Fd,
        /// Where it goes.
        guest_port: u16,
    },
    /// Save a checkpoint. The reply is a [`SavedCost`].
    Checkpoint {
        /// Its name.
        tag: String,
    },
    /// Save the VM and end it. The reply is an optional [`SavedCost`].
    Suspend {
        /// If it has been used since this, it runs on, and the reply is `None`.
        idle_since: Option<Activity>,
        /// Whether to also write a snapshot directory, for a store.
        exports: bool,
    },
    /// Say how much it has been used. The reply is an [`Activity`].
    Activity,
    /// Roll back in place, if that can be done. The reply is a [`Rewound`](crate::takeover::Rewound).
    Rewind(Rewind),
    /// Stop the VM, and wait for a successor. The reply is a
    /// [`Handover`](crate::takeover::Handover).
    HandOver,
    /// Only for a successor: its guest has its identity. The reply is empty.
    Commit,
    /// Stop the sandbox and remove it. An empty reply says that its name is free. Without one, as
    /// from 0.1.0, the client waits for the supervisor to exit.
    Remove,
}

impl Request {
    /// Receives a request, which may come from a later release.
    pub fn receive(client: &UnixStream) -> io::Result<Result<Self>> {
        match channel::receive(client) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Ok(Err(Error::Config(format!(
                    "the sandbox was started by calve {}, which cannot do that; snapshot it, and \
                     use a clone",
                    env!("CARGO_PKG_VERSION")
                ))))
            }
            received => received.map(Ok),
        }
    }
}

/// A supervisor's reply.
pub type Reply<T> = std::result::Result<T, WireError>;

/// What a snapshot cost the guest.
#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotCost {
    /// How long its vCPUs were stopped.
    pub pause: Duration,
    /// How long its processes were frozen at most.
    pub frozen: Duration,
    /// The RAM that was copied during the pause.
    pub bytes_copied_in_pause: u64,
    /// The guest's words on each process that clones may not be able to reseed.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// What a checkpoint or a suspend cost.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedCost {
    /// What it cost the guest.
    pub cost: SnapshotCost,
    /// When it was saved.
    pub created: SystemTime,
    /// The disk space that its new files take.
    pub stored_bytes: u64,
}

/// How much a guest has been used from outside. The worker counts it, and can only keep itself awake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// The clients that are connected to its agent.
    pub connections: u64,
    /// All that have passed to and from its agent and its network.
    pub packets: u64,
}

/// The snapshot that a fork took.
#[derive(Debug)]
pub struct Forked {
    /// What it cost the guest.
    pub cost: SnapshotCost,
    /// It names the directories that the clones share, so it comes from the supervisor's memory.
    /// A guest may have reached any copy on disk.
    pub manifest: Manifest,
    /// Its files.
    pub snapshot: SnapshotFds,
}

/// [`Forked`] as 0.1.0 defined it. The files come beside it, in the order of [`SnapshotFds::fds`].
#[derive(Serialize, Deserialize)]
struct ForkedJson {
    cost: SnapshotCost,
    extents: Vec<Extent>,
    manifest: Manifest,
}

impl Forked {
    /// Sends it as the reply to [`Request::Fork`].
    pub fn send(self, client: &UnixStream) -> io::Result<()> {
        let Self { cost, manifest, snapshot } = self;
        let fds: Vec<_> = snapshot.fds().cloned().collect();
        let reply = Reply::Ok(ForkedJson { cost, extents: snapshot.memory.extents, manifest });
        channel::send_encoded(client, &serde_json::to_vec(&reply)?, &fds)
    }

    /// Receives the reply to [`Request::Fork`].
    pub fn receive(supervisor: &UnixStream) -> io::Result<Reply<Self>> {
        let (reply, fds) = channel::receive_with_unnamed_fds::<Reply<_>>(supervisor)?;
        let ForkedJson { cost, extents, manifest } = match reply {
            Ok(json) => json,
            Err(error) => return Ok(Err(error)),
        };
        let snapshot = SnapshotFds::from_fds(fds, manifest.has_disk, extents)
            .ok_or_else(|| io::Error::other("the fork came without its files"))?;
        Ok(Ok(Self { cost, manifest, snapshot }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{json, to_value};

    use super::*;

    fn received(request: &serde_json::Value) -> Result<Request> {
        let (client, supervisor) = UnixStream::pair().unwrap();
        channel::send(&client, request).unwrap();
        Request::receive(&supervisor).unwrap()
    }

    #[test]
    fn the_first_releases_requests_keep_their_form_and_no_other_is_half_understood() {
        for request in [
            json!("detach"),
            json!({"snapshot": {"path": "/a", "parent": [47, 255]}}),
            json!("fork"),
            json!({"record_working_set": {"snapshot": "/a"}}),
            json!("remove"),
        ] {
            assert_eq!(to_value(received(&request).unwrap()).unwrap(), request);
        }
        for later in [json!("pause"), json!({"snapshot": {"path": "/a", "compress": true}})] {
            assert!(matches!(received(&later), Err(Error::Config(_))));
        }
    }

    #[test]
    fn the_first_releases_fork_is_read_and_so_is_a_longer_one() {
        let time = json!({"secs": 1, "nanos": 0});
        let mut manifest = crate::manifest::tests::first_release();
        manifest["has_disk"] = json!(true);
        let reply = json!({"Ok": {
            "cost": {"pause": time, "frozen": time, "bytes_copied_in_pause": 7, "later": 1},
            "extents": [{"pages": {"start": 2, "end": 3}, "file": 1}],
            "manifest": manifest,
            "later": 1,
        }});
        let file_of_len = |len| {
            let file = tempfile::tempfile().unwrap();
            file.set_len(len).unwrap();
            Fd::new(file)
        };
        let (supervisor, client) = UnixStream::pair().unwrap();
        let fds = [1, 2, 3, 4, 5].map(file_of_len);
        channel::send_encoded(&supervisor, reply.to_string().as_bytes(), &fds).unwrap();

        let Forked { cost, snapshot, .. } = Forked::receive(&client).unwrap().unwrap();
        let SnapshotFds { disk, state, memory } = snapshot;
        let disk = disk.unwrap();
        let files = [&disk.base, &disk.layer, &state, &memory.files[0], &memory.files[1]];
        assert_eq!(files.map(|fd| fd.file().metadata().unwrap().len()), [1, 2, 3, 4, 5]);
        assert_eq!((cost.bytes_copied_in_pause, &memory.extents[0].pages), (7, &(2..3)));
    }
}
