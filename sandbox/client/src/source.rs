//! What a sandbox starts from, and the opening of a snapshot's files.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use calve_memory::Userfault;
use calve_memory::page_server::Request;
use calve_protocol::group::{GroupManifest, Member};
use calve_protocol::manifest::{Manifest, ROOT_DRIVE};
use calve_protocol::settings::Settings;
use calve_protocol::snapshot::{DiskFds, MemoryFds, SnapshotFds};
use calve_protocol::{Fd, lock};
use calve_snapshot::chain::Chain;
use calve_snapshot::{SnapshotId, directory};
use calve_store::{Cache, Entry, Store};

use crate::error::{from_protocol, from_snapshot, from_store};
use crate::secrets::Inherited;
use crate::{Error, Home, Phase, Progress, Result};

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Rootfs(PathBuf),
    Image(String),
    KernelAlone,
    Snapshot(Arc<LocalSnapshot>),
    Url(Arc<StoredSnapshot>),
    Fork(Box<OpenSnapshot>),
    Group(Arc<GroupSource>),
}

/// A snapshot whose files are open.
#[derive(Clone, Debug)]
pub(crate) struct OpenSnapshot {
    pub(crate) manifest: Manifest,
    pub(crate) fds: SnapshotFds,
    /// What its working sets are kept under. A fork has none.
    pub(crate) id: Option<SnapshotId>,
    /// Its directory in the cache, if its RAM or its disk is still arriving from a store.
    pub(crate) streamed_from: Option<PathBuf>,
}

impl OpenSnapshot {
    fn open(
        path: &Path,
        open: impl FnOnce(&Path) -> calve_snapshot::Result<Chain>,
    ) -> Result<Self> {
        let chain = open(path).map_err(from_snapshot)?;
        let file = |name: &str| chain.directory().file(name).map(Fd::new).map_err(from_snapshot);
        let is_not_sandbox =
            |error| Error::Config(format!("{path:?} is not the snapshot of a sandbox: {error}"));
        let manifest = file(directory::MANIFEST).map_err(is_not_sandbox)?;
        let manifest = Manifest::read(manifest.file()).map_err(from_protocol)?;
        let mut disk = None;
        if manifest.has_disk {
            let base = file(&directory::disk_base(ROOT_DRIVE))?;
            disk = Some(DiskFds {
                base,
                layer: file(&directory::disk_layer(ROOT_DRIVE))?,
                increments: Vec::new(),
            });
        }
        let own_memory = chain.image.files().last().and_then(|file| file.metadata().ok());
        let (state, memory) = (file(directory::STATE)?, MemoryFds::of(&chain.image));
        Ok(Self {
            manifest,
            fds: SnapshotFds { disk, state, memory },
            id: own_memory.map(|it| chain.info().id.of_copy(&it)),
            streamed_from: None,
        })
    }
}

/// A snapshot directory. It is opened only once, so that all its clones come from one snapshot.
#[derive(Debug)]
pub(crate) struct LocalSnapshot {
    pub(crate) path: PathBuf,
    opened: Mutex<Option<OpenSnapshot>>,
}

impl LocalSnapshot {
    pub(crate) fn new(path: &Path) -> Self {
        Self { path: path.into(), opened: Mutex::default() }
    }

    pub(crate) fn open(&self) -> Result<OpenSnapshot> {
        let mut opened = lock(&self.opened);
        if let Some(snapshot) = &*opened {
            return Ok(snapshot.clone());
        }
        let open = || OpenSnapshot::open(&self.path, Chain::open);
        Ok(opened.insert(directory::retry_if_replaced(&self.path, open)?).clone())
    }
}

/// What the members of a group's copy are cloned from.
#[derive(Debug)]
pub(crate) enum GroupSource {
    /// A directory, which is opened only once.
    Snapshot(PathBuf, Mutex<Option<Vec<MemberSource>>>),
    Fork(Vec<MemberSource>),
}

#[derive(Clone, Debug)]
pub(crate) struct MemberSource {
    pub(crate) member: Member,
    pub(crate) source: Source,
    pub(crate) inherited: Settings,
    pub(crate) secrets: Inherited,
}

impl GroupSource {
    pub(crate) fn open(&self) -> Result<Vec<MemberSource>> {
        let (path, mut opened) = match self {
            Self::Fork(members) => return Ok(members.clone()),
            Self::Snapshot(path, opened) => (path, lock(opened)),
        };
        if let Some(members) = &*opened {
            return Ok(members.clone());
        }
        Ok(opened.insert(directory::retry_if_replaced(path, || open_members(path))?).clone())
    }
}

fn open_members(group: &Path) -> Result<Vec<MemberSource>> {
    let mut members = Vec::new();
    for saved in GroupManifest::open(group).map_err(from_protocol)?.members {
        let path = directory::member_of(group, &saved.member.name);
        let opened = Mutex::new(Some(OpenSnapshot::open(&path, |_| saved.open(group))?));
        let source = Source::Snapshot(Arc::new(LocalSnapshot { path, opened }));
        let (inherited, secrets) = Default::default();
        members.push(MemberSource { member: saved.member, source, inherited, secrets });
    }
    Ok(members)
}

/// The index of the member with this hostname or, if none is given, of the last.
pub(crate) fn find_member<'a>(
    members: impl Iterator<Item = &'a Member>,
    hostname: Option<&str>,
) -> Result<usize> {
    let members = Vec::from_iter(members);
    let is_meant = |member: &&Member| hostname.is_none_or(|name| member.is_called(name));
    members.iter().rposition(is_meant).ok_or_else(|| {
        let all = Vec::from_iter(members.iter().map(|member| member.name.as_str())).join(", ");
        let hostname = hostname.unwrap_or_default();
        Error::Config(format!("the group has no member {hostname:?}; it has {all}"))
    })
}

/// A snapshot in a store. Its URL is looked up only once, and its cache entry is then held.
#[derive(Debug)]
pub(crate) struct StoredSnapshot {
    pub(crate) url: String,
    entry: Mutex<Option<Entry>>,
}

impl StoredSnapshot {
    pub(crate) fn new(url: String) -> Self {
        Self { url, entry: Mutex::default() }
    }

    /// Gets all of it into the cache or, if it `may_stream`, only what a clone needs to start.
    /// `calve` is the program to run as its page server.
    pub(crate) fn open(
        &self,
        home: &Home,
        calve: &Path,
        may_stream: bool,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<OpenSnapshot> {
        let store_error = |error| from_store(&self.url, error);
        let mut held = lock(&self.entry);
        let entry = match &mut *held {
            Some(entry) => entry,
            None => held.insert(self.look_up(home).map_err(store_error)?),
        };
        if !(entry.is_complete() || may_stream && entry.is_streaming()) {
            let request = if may_stream { request_to_start() } else { Request::All };
            let progress = RefCell::new(progress);
            let report = |done_bytes, total_bytes| {
                progress.borrow_mut()(Progress {
                    phase: Phase::Downloading,
                    done_bytes,
                    total_bytes,
                });
            };
            entry.fetch(&request, calve, &report).map_err(store_error)?;
        }
        // Asked before the files are opened, because the last chunk may arrive at any time.
        let is_arriving = !entry.is_complete();
        let directory = entry.directory().to_owned();
        drop(held);
        let snapshot = OpenSnapshot::open(&directory, Chain::open_cached)?;
        Ok(OpenSnapshot { streamed_from: is_arriving.then_some(directory), ..snapshot })
    }

    fn look_up(&self, home: &Home) -> calve_store::Result<Entry> {
        let location = self.url.parse()?;
        Cache::from_env(home.snapshot_cache())?.entry(&Store::from_env(location)?)
    }
}

fn request_to_start() -> Request {
    if Userfault::open().is_some() {
        return Request::Start;
    }
    log::warn!("pulling all of the guest's RAM first; to stream it, {}", Userfault::REMEDY);
    Request::StartAndRam
}
