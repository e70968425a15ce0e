//! Starts a supervisor that takes over a sandbox which exists, from one of its saved states.

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use calve_home::saved::{FirstUse, SavedState};
use calve_home::{Directory, GroupLock};
use calve_protocol::control::{Reply, Request};
use calve_protocol::launch::{Event, JobId, RestoreSpec, WorkingSetSpec};
use calve_protocol::manifest::NetworkKind;
use calve_protocol::record::Record;
use calve_protocol::relaunch::Relaunch;
use calve_protocol::snapshot::{DiskFds, SnapshotFds};
use calve_protocol::takeover::{Handover, Takeover};
use calve_protocol::{Fd, Text, channel};

use super::boot::Boot;
use super::launch::launch_error;
use super::plan::{Files, Plan};
use super::secrets::Provision;
use crate::connection::Connection;
use crate::error::{During, from_protocol, from_wire};
use crate::owner::Owner;
use crate::secrets::Inherited;
use crate::source::Source;
use crate::{Builder, Error, Home, Result};

/// The work that follows a rollback, which is likely to be the same each time.
const AFTER_ROLLBACK: JobId = JobId(0);

/// Why a sandbox gets a new VM.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Resume,
    Rollback,
    Boot,
    /// A boot with no network and no shares, which is never committed.
    ReachFiles,
}

/// A sandbox that has no supervisor, or one that is ready to give it up.
pub(crate) struct Vacancy {
    pub(crate) record: Record,
    pub(crate) handover: Handover,
    pub(crate) predecessor: Option<Fd>,
}

/// A guest that has its identity, and that no other client can reach yet. Dropping it ends its VM,
/// and leaves the sandbox as it was.
pub(crate) struct Successor {
    connection: Connection,
}

impl Successor {
    pub(crate) fn start(
        home: &Home,
        vacancy: Vacancy,
        state: SavedState,
        purpose: Purpose,
    ) -> Result<Self> {
        let Vacancy { record, handover, predecessor } = vacancy;
        let SavedState { description, layers, top, first_use } = state;
        let (mut builder, mut manifest) = (builder_of(&record, home)?, description.manifest);
        manifest.defaults = record.defaults.clone();
        let mut disk = layers.disk.into_iter();
        let (files, overlay, exit_code) = match layers.memory {
            Some(memory) => {
                builder.resumes = true;
                builder.keeps_random_state |= first_use.is_some();
                let (id, job) = match purpose {
                    Purpose::Rollback => (description.id, Some(AFTER_ROLLBACK)),
                    _ => (description.family, None),
                };
                let cache = Some((Text::new(home.cache_of("working-sets")), id));
                let disk = disk.next().zip(disk.next()).map(|(base, layer)| DiskFds {
                    base,
                    layer,
                    increments: disk.by_ref().collect(),
                });
                let restore = RestoreSpec {
                    snapshot: SnapshotFds { disk, state: top, memory },
                    working_sets: WorkingSetSpec { prefetches: true, cache, job },
                    new_shares: 0,
                    is_pooled: false,
                    is_saved_state: true,
                    streamed_from: None,
                };
                (Files::Restore(restore), None, description.exit_code)
            }
            None => {
                match purpose {
                    Purpose::ReachFiles => manifest.network = NetworkKind::None,
                    _ => builder.shares = manifest.shares.clone(),
                }
                let mut boot = Boot::open(&builder, home, &mut manifest, &mut |_| {})?;
                boot.root_disk = disk.next();
                (Files::Boot(boot), Some(top), None)
            }
        };
        let directory = handover.directory.as_fd().as_raw_fd();
        let sealed = format!("/proc/self/fd/{directory}/{}", Directory::SECRETS);
        builder.secrets.inherited =
            Inherited::open(&record.info.settings.secrets, sealed.as_ref())?;
        let is_restore = matches!(files, Files::Restore(_));
        let secrets = Provision::new(&builder, home, &mut manifest, is_restore)?;
        let (name, settings) = (record.info.name.clone(), record.info.settings.clone());
        let mut plan = Plan {
            builder: &builder,
            home: home.clone(),
            manifest,
            settings,
            secrets,
            files,
            listeners: Vec::new(),
            layers: disk.collect(),
            peers: Vec::new(),
        };
        if purpose == Purpose::ReachFiles {
            plan.settings.group = None;
        }
        let turn = plan.rejoin_group()?;
        let takeover = Takeover { record, handover, predecessor, overlay, exit_code };
        let owner = plan.start_supervisor(&name, Some(takeover))?;
        Self::greet(&plan, &name, owner, turn, first_use)
    }

    fn greet(
        plan: &Plan<'_>,
        name: &str,
        owner: Owner,
        turn: Option<GroupLock>,
        first_use: Option<FirstUse>,
    ) -> Result<Self> {
        let (record, directory, learns_start) = match channel::receive(&owner.socket) {
            Ok(Event::Started { record, directory, learns_start }) => {
                (*record, directory, learns_start)
            }
            failure => return Err(launch_error(failure)),
        };
        drop(turn);
        let handle = directory.into_file().during(|| "keep the sandbox's directory")?;
        let directory = Directory { handle, path: plan.home.registry()?.path_of(name) };
        let identity = plan.identity(name, record.info.address)?;
        let connection = Connection::new(directory, record, Some(owner));
        // Only here, so that the sync goes on while the worker builds its VM.
        first_use.map(FirstUse::spend).transpose().map_err(from_protocol)?;
        for warning in plan.set_up_guest(&connection, &identity)? {
            log::warn!("{warning}");
        }
        if learns_start {
            let _ = connection.send(&Request::Identified);
        }
        Ok(Self { connection })
    }

    /// A connection to its guest, which owns nothing.
    pub(crate) fn connection(&self) -> Connection {
        self.connection.while_starting()
    }

    /// Makes its VM the sandbox's.
    pub(crate) fn commit(mut self) -> Result<()> {
        let reply = self.connection.send(&Request::Commit).and_then(|it| channel::receive(&it));
        let reply: Reply<()> = reply.during(|| "get an answer from the sandbox's supervisor")?;
        reply.map_err(from_wire)?;
        self.connection.owner.take().into_iter().for_each(Owner::release);
        Ok(())
    }
}

impl Builder {
    /// What a sandbox has to remember of it.
    pub(crate) fn relaunch(&self) -> Relaunch {
        let absolute =
            |path: &Option<PathBuf>| std::path::absolute(path.as_ref()?).ok().map(Text::new);
        Relaunch {
            is_unjailed: !self.is_jailed,
            cgroup: calve_jailer::cgroup::parent_from_env(),
            keeps_random_state: self.keeps_random_state,
            idle_timeout: self.idle_timeout,
            kernel: absolute(&self.kernel),
            modules: absolute(&self.modules),
            kernel_arguments: self.kernel_arguments.clone(),
            cpu: self.cpu.map(|features| features.to_string()),
        }
    }
}

/// The reverse of [`Builder::relaunch`]. The other settings go to the supervisor as they are.
fn builder_of(record: &Record, home: &Home) -> Result<Builder> {
    let stored = &record.info.settings.relaunch;
    let cpu = stored.cpu.as_deref().map(str::parse::<crate::CpuFeatures>).transpose();
    Ok(Builder {
        is_jailed: !stored.is_unjailed,
        keeps_random_state: stored.keeps_random_state,
        kernel: stored.kernel.as_ref().map(Text::to_path_buf),
        modules: stored.modules.as_ref().map(Text::to_path_buf),
        kernel_arguments: stored.kernel_arguments.clone(),
        cpu: cpu.map_err(|error| Error::Config(error.to_string()))?,
        defaults: record.defaults.clone(),
        ..Builder::new(Source::KernelAlone).home(home.clone())
    })
}
