//! A worker's life, from the fork to its exit.

use std::os::fd::{AsFd, AsRawFd};

use calve_devices::virtio::{FrameSocket, Link, TAP_IOCTLS};
use calve_jailer::{Cgroup, seccomp};
use calve_memory::{PAGE_SIZE, Stream, Userfault};
use calve_protocol::launch::{RestoreSpec, VmSource};
use calve_protocol::manifest::{Manifest, NetworkKind};
use calve_protocol::settings::Limits;
use calve_protocol::stop::WorkerExit;
use calve_protocol::worker::JailUser;
use calve_protocol::{During, Error, Result, Subnet, WireError};
use calve_vm::{Exit, Host, Machine, Source};
use rustix::process::{self, Pid, Signal};

use crate::exit::{self, exit};
use crate::fds::VmFds;
use crate::ports::Ports;
use crate::rewind::Rewinder;
use crate::vm::{self, Resources};
use crate::{clone, jail, tap, tasks, usage};

/// All that a worker is given.
#[derive(Debug)]
pub struct Worker<'a> {
    /// The sandbox's size and devices.
    pub manifest: &'a Manifest,
    /// The kernel or the snapshot.
    pub source: VmSource,
    /// The fds behind its devices.
    pub fds: VmFds,
    /// The guest's network, if it has one.
    pub subnet: Option<Subnet>,
    /// The rates of its devices.
    pub limits: Limits,
    /// Whether it enters a jail. Without one it has only its seccomp filter.
    pub is_jailed: bool,
    /// Whom it runs as.
    pub user: JailUser,
    /// The cgroups that it has yet to join.
    pub cgroups: Vec<Cgroup>,
    /// The process that forked it.
    pub supervisor: Pid,
}

impl Worker<'_> {
    /// Runs the VM until it ends. The process must have just been forked from the supervisor.
    pub fn run(self) -> ! {
        exit(match self.run_vm() {
            Ok(end) => end.into(),
            Err(error) => WorkerExit::Failed(error.into()),
        })
    }

    fn run_vm(self) -> Result<Exit> {
        let closed = self.close_other_fds();
        let Self { manifest, source, fds, subnet, limits, is_jailed, user, cgroups, supervisor } =
            self;
        let rewinder = Rewinder::new(manifest, &source, &fds);
        exit::report_to(fds.exit);
        closed?;
        log::trace!("VMM forked");
        cgroups.iter().try_for_each(Cgroup::join)?;
        let host = Host::open()?;
        log::trace!("cgroups joined and KVM opened");
        let stream = open_stream(&source)?;

        let needs_namespaces = is_jailed || manifest.network == NetworkKind::Tap;
        let id = if needs_namespaces { jail::unshare(user, &fds.supervisor)? } else { None };
        let link = match (fds.link, subnet) {
            (Some(socket), _) => {
                Link::Socket(FrameSocket::new(socket).during(|| "plug the network in")?)
            }
            (None, Some(subnet)) => {
                Link::Tap(tap::create(subnet).during(|| "create the sandbox's tap")?)
            }
            (None, None) => Link::Unplugged,
        };
        if is_jailed {
            jail::enter(id)?;
        } else {
            jail::allow_open_files();
        }
        log::trace!("jail entered");
        // Only here, because a change of uid would undo it.
        die_with(supervisor)?;
        install_filter(&link, stream.is_some())?;
        log::trace!("seccomp filter installed");

        let VmFds { console, vsock, overlay, shares, working_set, layout, debug, .. } = fds;
        let resources = Resources { console, vsock, overlay, link, shares, debug };
        let restore = match &source {
            VmSource::Boot(_) => None,
            VmSource::Restore(spec) => Some((spec.working_sets.prefetches, spec.is_pooled)),
        };
        let mut config = vm::describe(manifest, source, stream, resources)?;
        if let (Source::Restore(snapshot), Some((prefetches, is_pooled))) =
            (&mut config.source, restore)
        {
            let recorded = snapshot.working_set.take().filter(|_| prefetches);
            let ram_pages = (manifest.memory_mib << 20) / PAGE_SIZE as u64;
            snapshot.working_set = clone::choose_working_set(recorded, working_set, ram_pages);
            if is_pooled {
                snapshot.hold = Some(clone::hold_until_claimed(&fds.supervisor)?);
            }
        }
        let mut machine = Machine::new(&host, config)?;
        // Whoever takes this process over can then create no other VM.
        drop(host);
        if let Some(socket) = layout {
            clone::send_layout(&machine, &socket);
        }
        usage::limit_rates(&mut machine, limits)?;
        if let Some(alarm) = fds.disk_full {
            machine.hold_writes_when_full(alarm);
        }
        machine.resume()?;
        let ports = Ports::new(limits.network_rate);
        let end = tasks::serve(&mut machine, fds.supervisor, ports, rewinder);
        // Exiting closes the VM sooner than dropping it would.
        std::mem::forget(machine);
        end
    }

    /// Closes all that belongs to the supervisor, and sends this process's log to the console's.
    #[allow(unsafe_code)]
    fn close_other_fds(&self) -> Result<()> {
        // The supervisor's standard input is its owner's socket, and its output goes nowhere.
        rustix::stdio::dup2_stdin(rustix::stdio::stdout())
            .and_then(|()| rustix::stdio::dup2_stderr(&self.fds.console))
            .during(|| "redirect the VMM's streams")?;
        let kept = self.source.fds().into_iter().map(AsFd::as_fd).chain(self.fds.all());
        let kept: Vec<_> = kept.map(|fd| fd.as_raw_fd()).collect();
        // SAFETY: The worker uses only those, and exits without returning to the others' owners.
        Ok(unsafe { calve_jailer::close_all_but(&kept) }?)
    }
}

/// Connects to the page server, if the snapshot's RAM is still being downloaded.
fn open_stream(source: &VmSource) -> Result<Option<Stream>> {
    let VmSource::Restore(RestoreSpec { streamed_from: Some(directory), .. }) = source else {
        return Ok(None);
    };
    let on_failure = |reason: &str| exit(WorkerExit::Failed(WireError::Failed(reason.into())));
    Ok(Some(Stream::open(&directory.to_path_buf(), on_failure)?))
}

fn die_with(supervisor: Pid) -> Result<()> {
    let operation = "tie the VMM to its supervisor";
    process::set_parent_process_death_signal(Some(Signal::KILL)).during(|| operation)?;
    if process::getppid() != Some(supervisor) {
        let cause = rustix::io::Errno::SRCH.into();
        return Err(Error::Io { operation: operation.into(), cause });
    }
    Ok(())
}

fn install_filter(link: &Link, is_streamed: bool) -> Result<()> {
    let mut ioctls = calve_arch::KVM_IOCTLS.to_vec();
    if let Link::Tap(_) = link {
        ioctls.extend(TAP_IOCTLS);
    }
    if is_streamed {
        ioctls.extend(Userfault::IOCTLS);
    }
    Ok(seccomp::install(seccomp::Profile::Supervised, &ioctls)?)
}
