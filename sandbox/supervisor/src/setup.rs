//! Creates what a sandbox needs on the host, and forks its worker.

use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use calve_home::{Directory, Registry};
use calve_jailer::cgroup::Plan;
use calve_net::NetSpec;
use calve_protocol::launch::{Event, LaunchSpec, VmSource};
use calve_protocol::manifest::{Manifest, NetworkKind};
use calve_protocol::network::policy::Policy;
use calve_protocol::record::{Record, RecordedInfo};
use calve_protocol::takeover::Takeover;
use calve_protocol::{During, Fd, Result, Subnet, channel};
use calve_snapshot::memory::Image;
use calve_worker::{DebugFds, GdbListener, VmFds, Worker};

use crate::file_servers::FileServers;
use crate::gdb_socket::GdbSocket;
use crate::learning::{self, Learner};
use crate::lease::Slot;
use crate::limits::Limits;
use crate::lineage::Lineage;
use crate::network::{self, NetworkProcess};
use crate::running::{Running, Services};
use crate::users::User;
use crate::worker::WorkerProcess;
use crate::{pooled, successor, update};

/// The other ends of the pipes and sockets in [`VmFds`].
struct SupervisorFds {
    tasks: UnixStream,
    exit: UnixStream,
    console: PipeReader,
    shares: Vec<UnixStream>,
    overlay: Option<File>,
    disk_full: Option<PipeReader>,
}

/// Starts the sandbox, and tells its owner. Even if it fails, `cgroup_paths` has the cgroups that
/// it may have created.
pub(crate) fn start<'a>(
    mut spec: LaunchSpec,
    takeover: Option<&Takeover>,
    registry: &Registry,
    directory: &'a mut Directory,
    owner: &UnixStream,
    cgroup_paths: &mut Vec<PathBuf>,
) -> Result<(Running<'a>, Services)> {
    let mut warnings = Vec::new();
    let cgroups = plan_cgroups(&spec, directory, &mut warnings)?;
    *cgroup_paths = cgroups.paths();
    let home = spec.home.to_path_buf();
    // A member's address is its group's to give, so it says nothing of its slot.
    let member = spec.settings.group.as_ref().map(|place| place.member.clone());
    let leases_subnet = spec.manifest.network != NetworkKind::None && member.is_none();
    let needs_slot = leases_subnet || spec.is_jailed && User::wants_slot();
    let take_slot = || match takeover.and_then(|it| Some((it.record.info.address?, &it.handover))) {
        Some((address, handover)) if member.is_none() => {
            Slot::reclaim(&home, Subnet::of_guest(address), &handover.lease)
        }
        _ => Slot::allocate(Some(&home)),
    };
    let slot = needs_slot.then(take_slot).transpose()?;
    let mut user = if spec.is_jailed {
        User::choose(slot.as_ref(), Some(&home), &mut warnings)?
    } else {
        User::Caller
    };
    let subnet = match &member {
        Some(member) => Some(Subnet::of_guest(member.address)),
        None => slot.as_ref().filter(|_| leases_subnet).map(|slot| Subnet::nth(slot.index)),
    };
    let mut record = first_record(&spec, subnet, &user, warnings, cgroup_paths);
    match takeover {
        Some(takeover) => record = successor::prepare_record(takeover, record, directory)?,
        None => directory.write_record(&record)?,
    }
    let cgroups = cgroups.create(&mut record.info.warnings)?;
    let limits = spec.settings.limits;
    if limits.cpus.is_some() {
        update::limit_cpu(cgroup_paths, spec.manifest.vcpus, limits.cpus)?;
    }

    let (gdb_socket, debug) = open_debug_fds(&mut spec)?;
    let served_subnet = subnet.filter(|_| has_network_process(&spec));
    let links = served_subnet.map(|_| network::create_link()).transpose();
    let (link, gateway_link) = links.during(|| "create the sandbox's network")?.unzip();
    let (learner, learning_fds) = match &spec.source {
        VmSource::Boot(_) => None,
        VmSource::Restore(restore) => Learner::new(restore, spec.manifest.memory_mib),
    }
    .unzip();
    let (mut learner, learning_fds) = (learner, learning_fds.unwrap_or_default());
    let overlay = takeover.and_then(|it| it.overlay.as_ref());
    let (fds, own) = create_fds(&spec.manifest, directory, overlay, link, learning_fds, debug)
        .during(|| "create the sandbox's sockets and disk")?;
    let control = UnixListener::bind(directory.file(Directory::CONTROL))
        .during(|| "create the sandbox's control socket")?;
    let (disk_base, image) = keep_for_snapshots(&spec.source)?;
    let lineage = Lineage::of(&spec.source, image.as_ref(), takeover.is_some());
    let lineage = Mutex::new(lineage.during(|| "duplicate the fd of the root disk")?);

    let LaunchSpec { mut manifest, source, is_jailed, mut time_to_live, .. } = spec;
    let is_pooled = matches!(&source, VmSource::Restore(restore) if restore.is_pooled);
    let supervisor = rustix::process::getpid();
    let network = match served_subnet.zip(gateway_link) {
        Some((subnet, link)) => {
            let (own_control, control) = UnixStream::pair().during(|| "create a socket")?;
            let console = fds.console.try_clone().during(|| "duplicate an fd")?;
            let (jail, cgroups) = (is_jailed.then(|| user.in_jail()), cgroups.clone());
            let (own_denials, denials) = io::pipe().during(|| "create a pipe")?;
            let spec = NetSpec {
                subnet,
                link,
                control,
                console,
                policy: match manifest.network {
                    NetworkKind::User => spec.settings.policy,
                    NetworkKind::None | NetworkKind::Tap => Policy::closed(),
                },
                member,
                peers: spec.peers,
                proxy: spec.proxy,
                secrets: spec.secrets,
                denials,
                jail,
                cgroups,
                supervisor,
            };
            Some((spec, own_control, own_denials))
        }
        None => None,
    };
    let worker = Worker {
        manifest: &manifest,
        source,
        fds,
        subnet,
        limits,
        is_jailed,
        user: user.in_jail(),
        cgroups,
        supervisor,
    };
    let worker = WorkerProcess::fork(worker, own.exit)?;
    let network = network
        .map(|(spec, control, denials)| NetworkProcess::fork(spec, control, denials))
        .transpose()?;
    let file_servers = FileServers::start(&manifest.shares, own.shares)?;
    record.info.warnings.extend(user.map_into(worker.id(), &own.tasks));
    record.info.pid = worker.id();
    record.info.uid = user.host_uid();
    if is_pooled {
        calve_jailer::restrict_supervisor()?;
        let claim = pooled::await_claim(&worker, &own.tasks, owner)?;
        registry.rename(directory, &claim.name)?;
        record.info.name = claim.name;
        (record.info.started, record.info.is_from_pool) = (SystemTime::now(), true);
        (record.defaults, manifest.defaults) = (claim.defaults.clone(), claim.defaults);
        (record.info.settings, time_to_live) = (claim.settings, claim.time_to_live);
        if let Some(learner) = &mut learner {
            learner.job = claim.job;
        }
    }
    if time_to_live.is_some() {
        record.info.settings.set_time_to_live(time_to_live);
    }
    if takeover.is_none() {
        directory.write_record(&record)?;
    }
    announce(owner, &record, directory, learner.as_ref().is_some_and(|it| it.learns_start))?;
    if !is_pooled {
        calve_jailer::restrict_supervisor()?;
    }
    let running = Running {
        directory,
        manifest,
        record: Mutex::new(record),
        worker,
        tasks: Mutex::new(own.tasks),
        network,
        console: own.console,
        shows_console: spec.shows_console,
        control,
        listeners: takeover.map(|it| it.handover.listeners.clone()).unwrap_or_default().into(),
        has_room_for_ports: false.into(),
        traffic: Mutex::default(),
        overlay: Mutex::new(own.overlay),
        disk_full: own.disk_full,
        disk_base,
        image,
        learner,
        lineage,
        has_successor: false.into(),
        leases: (user, slot),
    };
    Ok((running, Services { _gdb_socket: gdb_socket, _file_servers: file_servers }))
}

fn has_network_process(spec: &LaunchSpec) -> bool {
    spec.manifest.network == NetworkKind::User || spec.settings.group.is_some()
}

fn plan_cgroups(
    spec: &LaunchSpec,
    directory: &Directory,
    warnings: &mut Vec<String>,
) -> Result<Plan> {
    if !spec.is_jailed {
        return Ok(Plan::default());
    }
    let mut limits = Limits::new(spec.manifest.vcpus, spec.manifest.memory_mib);
    if has_network_process(spec) {
        limits.add_network();
    }
    if spec.settings.group.is_some() {
        limits.add_group();
    }
    if spec.secrets.is_some() {
        limits.add_secrets();
    }
    if let Some(base) = spec.source.disk_base() {
        limits.add_writes(base.file(), &directory.file("."));
    }
    limits.plan(&spec.name, spec.cgroup.as_deref(), warnings)
}

/// The record before there is a worker.
fn first_record(
    spec: &LaunchSpec,
    subnet: Option<Subnet>,
    user: &User,
    warnings: Vec<String>,
    cgroups: &[PathBuf],
) -> Record {
    let info = RecordedInfo {
        name: spec.name.clone(),
        started: SystemTime::now(),
        stop_reason: None,
        is_detached: false,
        exit_code: None,
        vcpus: spec.manifest.vcpus,
        memory_mib: spec.manifest.memory_mib,
        address: subnet.map(Subnet::guest),
        pid: 0,
        supervisor_pid: std::process::id(),
        uid: user.host_uid(),
        warnings,
        is_from_pool: false,
        ran_out_of_memory: false,
        waits_for_space: false,
        is_suspended: false,
        restored: None,
        first_supervisor_pid: None,
        settings: spec.settings.clone(),
    };
    Record::new(info, spec.manifest.defaults.clone(), cgroups.into())
}

fn open_debug_fds(spec: &mut LaunchSpec) -> Result<(Option<GdbSocket>, DebugFds)> {
    let exit_trace = spec.exit_trace.take().map(Fd::into_file).transpose();
    let exit_trace = exit_trace.during(|| "duplicate an fd")?.map(Into::into);
    let Some(gdb) = &spec.gdb else { return Ok((None, DebugFds { gdb: None, exit_trace })) };
    let (socket, listener) = GdbSocket::bind(&gdb.socket.to_path_buf())?;
    Ok((
        Some(socket),
        DebugFds { gdb: Some(GdbListener { listener, waits: gdb.waits }), exit_trace },
    ))
}

fn create_fds(
    manifest: &Manifest,
    directory: &Directory,
    kept_overlay: Option<&Fd>,
    link: Option<OwnedFd>,
    learning::WorkerFds { working_set, layout }: learning::WorkerFds,
    debug: DebugFds,
) -> io::Result<(VmFds, SupervisorFds)> {
    let (tasks, supervisor) = UnixStream::pair()?;
    let (own_exit, exit) = UnixStream::pair()?;
    let (console_reader, console) = io::pipe()?;
    let share_pairs = manifest.shares.iter().map(|_| UnixStream::pair());
    let (servers, shares) = share_pairs.collect::<io::Result<_>>()?;
    // A new one has no name, so it cannot be left behind, and is never synced.
    let create_overlay = || match kept_overlay {
        Some(kept) => kept.file().try_clone(),
        None => tempfile::tempfile_in(directory.file(".")),
    };
    let overlay = manifest.has_disk.then(create_overlay).transpose()?;
    let own_overlay = overlay.as_ref().map(File::try_clone).transpose()?;
    let (own_disk_full, disk_full) = manifest.has_disk.then(io::pipe).transpose()?.unzip();
    let vsock = UnixListener::bind(directory.file(Directory::STARTING_AGENT))?;
    Ok((
        VmFds {
            supervisor,
            exit,
            console,
            vsock,
            overlay,
            disk_full,
            link,
            shares,
            working_set,
            layout,
            debug,
        },
        SupervisorFds {
            tasks,
            exit: own_exit,
            console: console_reader,
            shares: servers,
            overlay: own_overlay,
            disk_full: own_disk_full,
        },
    ))
}

/// The supervisor's own fds for the root disk's base and for a clone's RAM.
fn keep_for_snapshots(source: &VmSource) -> Result<(Option<File>, Option<Image>)> {
    let base = source.disk_base().map(|base| base.file().try_clone()).transpose();
    let image = match source {
        VmSource::Boot(_) => None,
        VmSource::Restore(restore) => Some(restore.snapshot.memory.clone().into_image()?),
    };
    Ok((base.during(|| "duplicate the fd of the root disk")?, image))
}

fn announce(
    owner: &UnixStream,
    record: &Record,
    directory: &Directory,
    learns_start: bool,
) -> Result<()> {
    // It is opened anew, so that the owner does not share the lock.
    let opened = File::open(directory.file(".")).during(|| format!("open {:?}", directory.path))?;
    let started = Event::Started {
        record: Box::new(record.clone()),
        directory: Fd::new(opened),
        learns_start,
    };
    // If the owner has gone, the main loop sees that.
    let _ = channel::send(owner, &started);
    Ok(())
}
