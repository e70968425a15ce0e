//! A network process's life, from the fork to its exit.

use std::io::PipeWriter;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use calve_jailer::{Cgroup, Jail, Root, seccomp};
use calve_protocol::group::{Member, Peer};
use calve_protocol::network::policy::{Policy, ProxySettings};
use calve_protocol::secrets::SecretFds;
use calve_protocol::worker::JailUser;
use calve_protocol::{During, Error, Fd, Result, Subnet};
use rustix::process::{self, DumpableBehavior, Pid, Resource, Signal};
use tokio::task::{LocalSet, spawn_local};

use crate::egress::Egress;
use crate::group::Group;
use crate::secrets::Secrets;
use crate::stack::Stack;
use crate::{control, heap};

/// More than the limits on flows can take.
const MAX_OPEN_FILES: u64 = 8192;

/// All that a network process is given.
#[derive(Debug)]
pub struct NetSpec {
    /// The guest's network.
    pub subnet: Subnet,
    /// Carries the guest's frames.
    pub link: OwnedFd,
    /// Brings the supervisor's requests.
    pub control: UnixStream,
    /// Takes its own log.
    pub console: PipeWriter,
    /// What the guest may reach.
    pub policy: Policy,
    /// The file that holds the owner's [`ProxySettings`].
    pub proxy: Option<Fd>,
    /// What to add to the guest's HTTPS requests.
    pub secrets: Option<SecretFds>,
    /// Takes a line for each flow or query that is refused.
    pub denials: PipeWriter,
    /// What the guest is in its group, if it is in one.
    pub member: Option<Member>,
    /// The other members that have a VM.
    pub peers: Vec<Peer>,
    /// Whom the sandbox runs as, if it is jailed. Otherwise this process has only its seccomp filter.
    pub jail: Option<JailUser>,
    /// The cgroups that it has yet to join.
    pub cgroups: Vec<Cgroup>,
    /// The process that forked it.
    pub supervisor: Pid,
}

impl NetSpec {
    /// Serves until the VM has gone. The process must have just been forked from the supervisor.
    #[allow(unsafe_code)]
    pub fn run(self) -> ! {
        let outcome = self.serve();
        if let Err(error) = &outcome {
            log::error!("the network process failed: {error}");
        }
        // SAFETY: It takes no pointer. Any other way out would run the supervisor's clean-up.
        unsafe { libc::_exit(outcome.is_err().into()) }
    }

    fn serve(mut self) -> Result<()> {
        self.close_other_fds()?;
        self.cgroups.iter().try_for_each(Cgroup::join)?;
        heap::map_large_buffers();
        let proxy = self.proxy.as_ref().map(|fd| ProxySettings::from_file(fd.file())).transpose();
        let proxy = proxy.during(|| "read the proxy settings")?.unwrap_or_default();
        let secrets = self.secrets.take().map(Secrets::read).transpose();
        let secrets = Rc::new(secrets.during(|| "read the secrets")?.unwrap_or_default());
        let denials = self.denials.try_clone().during(|| "duplicate an fd")?;
        let egress = Egress::new(self.subnet, self.policy.clone(), &proxy, secrets, denials);
        let egress = Rc::new(egress.during(|| "watch the host's routes")?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.during(|| "start an event loop")?;
        self.confine()?;

        let tasks = LocalSet::new();
        let served = tasks.block_on(&runtime, async {
            let stack = Stack::new(self.link, self.subnet)?;
            let group = self.member.map(|own| Group::join(own, &stack));
            if let Some(group) = group.clone() {
                self.peers.into_iter().try_for_each(|peer| group.add(peer))?;
                egress.dns.local_names.get_or_init(|| Box::new(move |name| group.address_of(name)));
            }
            spawn_local(control::serve(self.control, stack.clone(), egress.clone(), group));
            stack.run(|flow| drop(spawn_local(egress.clone().serve(flow)))).await;
            std::io::Result::Ok(())
        });
        // Exiting closes the connections sooner than dropping them would.
        std::mem::forget((tasks, runtime));
        served.during(|| "watch the guest's network device")
    }

    /// Closes all that belongs to the supervisor, and sends this process's log to the console's.
    #[allow(unsafe_code)]
    fn close_other_fds(&self) -> Result<()> {
        rustix::thread::set_name(c"calve-net").during(|| "name the process")?;
        // The supervisor's standard input is its owner's socket, and its output goes nowhere.
        rustix::stdio::dup2_stdin(rustix::stdio::stdout())
            .and_then(|()| rustix::stdio::dup2_stderr(&self.console))
            .during(|| "redirect its streams")?;
        let mut kept = vec![self.link.as_raw_fd(), self.control.as_raw_fd()];
        kept.extend([&self.console, &self.denials].map(AsRawFd::as_raw_fd));
        kept.extend(self.proxy.iter().map(|fd| fd.file().as_raw_fd()));
        kept.extend(self.peers.iter().map(|peer| peer.link.file().as_raw_fd()));
        kept.extend(self.secrets.iter().flat_map(SecretFds::fds).map(|fd| fd.file().as_raw_fd()));
        // SAFETY: The process uses only those, and exits without returning to the others' owners.
        Ok(unsafe { calve_jailer::close_all_but(&kept) }?)
    }

    fn confine(&self) -> Result<()> {
        let most = process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
        let open_files = most.min(MAX_OPEN_FILES);
        match self.jail {
            Some(user) => enter_jail(user, open_files)?,
            None => {
                let limit = process::Rlimit { current: Some(open_files), maximum: Some(most) };
                process::setrlimit(Resource::Nofile, limit).during(|| "raise its limit on fds")?;
            }
        }
        // A change of credentials resets these two, so they come after the jail.
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .and_then(|()| process::set_parent_process_death_signal(Some(Signal::KILL)))
            .during(|| "tie it to its supervisor")?;
        if process::getppid() != Some(self.supervisor) {
            return Err(Error::Stopped(None));
        }
        Ok(seccomp::install(seccomp::Profile::Network, &[])?)
    }
}

fn enter_jail(user: JailUser, open_files: u64) -> Result<()> {
    let ids = match user {
        JailUser::Allocated(id) => Some((id, id)),
        // Anyone but root needs a user namespace for the right to build a jail.
        JailUser::Caller | JailUser::Subordinate => calve_jailer::unshare_user().map(|()| None)?,
    };
    let limits = vec![(Resource::Nofile, open_files)];
    Ok(Jail { root: Root::Empty, ids, limits }.enter_with_tcp()?)
}
