//! The settings of a new sandbox.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddrV4;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use calve_protocol::Text;
use calve_protocol::launch::{GdbSpec, JobId};
use calve_protocol::manifest::{Defaults, Share};
use calve_protocol::network::policy::RuleChanges;
use calve_protocol::settings::{Change, Settings};

use crate::secrets::{Given, Secret};
use crate::source::{GroupSource, LocalSnapshot, Source, StoredSnapshot};
use crate::{CpuFeatures, Home};

/// Describes a sandbox to boot or to clone. One builder can start any number of them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) source: Source,
    pub(crate) name: Option<String>,
    pub(crate) home: Option<Home>,
    pub(crate) program: Option<PathBuf>,
    pub(crate) kernel: Option<PathBuf>,
    pub(crate) modules: Option<PathBuf>,
    pub(crate) kernel_arguments: Vec<String>,
    pub(crate) vcpus: Option<u8>,
    pub(crate) cpu: Option<CpuFeatures>,
    pub(crate) memory_mib: Option<u64>,
    pub(crate) disk_size_mib: Option<u64>,
    pub(crate) pull: Pull,
    pub(crate) entrypoint: Option<Vec<OsString>>,
    /// What a fork has from its parent.
    pub(crate) inherited: Settings,
    /// The members of a group each have their own `inherited`.
    pub(crate) inherits_deadline: bool,
    pub(crate) changes: Vec<Change>,
    pub(crate) group: Option<String>,
    pub(crate) main_member: Option<String>,
    pub(crate) network: Option<Network>,
    pub(crate) rules: RuleChanges,
    pub(crate) published: Vec<(SocketAddrV4, u16)>,
    pub(crate) shares: Vec<Share>,
    pub(crate) secrets: Given,
    pub(crate) defaults: Defaults,
    pub(crate) input: Option<String>,
    pub(crate) time_to_live: Option<Duration>,
    pub(crate) start_timeout: Option<Duration>,
    pub(crate) shows_console: bool,
    pub(crate) is_jailed: bool,
    pub(crate) prefetches: bool,
    pub(crate) job: Option<JobId>,
    pub(crate) may_use_pool: bool,
    pub(crate) may_stream: bool,
    pub(crate) keeps_random_state: bool,
    pub(crate) resumes: bool,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) traces_start: bool,
    pub(crate) traces_exits: bool,
    pub(crate) gdb: Option<GdbSpec>,
}

/// A sandbox's network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Network {
    /// Only loopback.
    None,
    /// A tap device and a /30 in the sandbox's own network namespace. It reaches nothing until you
    /// connect that namespace.
    Tap,
    /// Outbound connections, which a confined process makes from the host. They reach only public
    /// addresses, unless [`Builder::allow`] says otherwise.
    User,
}

/// When an image's registry is asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pull {
    /// At each start. Only the layers that this host lacks are downloaded.
    Always,
    /// If this host has no image of that name.
    #[default]
    Missing,
    /// Not at all.
    Never,
}

impl Builder {
    /// The most bytes that [`Self::input`] may have.
    pub const MAX_INPUT_LEN: usize = 128 << 10;

    pub(crate) fn new(source: Source) -> Self {
        Self {
            source,
            name: None,
            home: None,
            program: None,
            kernel: None,
            modules: None,
            kernel_arguments: Vec::new(),
            vcpus: None,
            cpu: None,
            memory_mib: None,
            disk_size_mib: None,
            pull: Pull::Missing,
            entrypoint: None,
            inherited: Settings::default(),
            inherits_deadline: true,
            changes: Vec::new(),
            group: None,
            main_member: None,
            network: None,
            rules: RuleChanges::default(),
            published: Vec::new(),
            shares: Vec::new(),
            secrets: Given::default(),
            defaults: Defaults::default(),
            input: None,
            time_to_live: None,
            start_timeout: None,
            shows_console: false,
            is_jailed: true,
            prefetches: true,
            job: None,
            may_use_pool: true,
            may_stream: true,
            keeps_random_state: false,
            resumes: false,
            idle_timeout: None,
            traces_start: false,
            traces_exits: false,
            gdb: None,
        }
    }

    /// Boots Linux on a directory, an ext4 image, a tar archive, a `docker save` archive or an OCI
    /// layout. The source is only read, and its conversion is cached.
    pub fn from_rootfs(path: impl AsRef<Path>) -> Self {
        Self::new(Source::Rootfs(path.as_ref().into()))
    }

    /// Boots Linux on [an image that this host has](Home::images), or else on one from a registry.
    pub fn from_image(reference: impl Into<String>) -> Self {
        Self::new(Source::Image(reference.into()))
    }

    /// Boots a kernel with no disk. Linux gets a root in RAM, with a read-only view of the host's
    /// programs or else its busybox. Any other kernel has to speak the agent's protocol itself.
    pub fn from_kernel(path: impl AsRef<Path>) -> Self {
        Self::new(Source::KernelAlone).kernel(path)
    }

    /// Clones what [`Sandbox::snapshot`](crate::Sandbox::snapshot) saved. The snapshot fixes the
    /// kernel, the memory and the vCPUs.
    ///
    /// The first start opens the snapshot. This builder and its copies keep using that one, even
    /// if it is replaced, moved or deleted.
    pub fn from_snapshot(directory: impl AsRef<Path>) -> Self {
        Self::new(Source::Snapshot(Arc::new(LocalSnapshot::new(directory.as_ref()))))
    }

    /// Clones a snapshot that `calve push` stored at `s3://BUCKET/NAME` or
    /// `file:///DIRECTORY/NAME`.
    ///
    /// The snapshot goes into [the home's cache](Home::snapshot_cache). A clone starts before its
    /// RAM and its disk have arrived, and a `calve` process fetches their parts on demand. Where
    /// this process may not use userfaultfd, all of RAM is downloaded first, with a warning.
    ///
    /// The first start looks the URL up. This builder and its copies keep using that snapshot, even
    /// if the name is pushed again, and it is not evicted from the cache while they live.
    ///
    /// The environment configures it as it does `calve clone`: the standard `AWS_*` variables,
    /// `CALVE_CACHE_SIZE` and `CALVE_STORE_PATIENCE`.
    ///
    /// ```no_run
    /// let clone = calve_sandbox::Builder::from_url("s3://bucket/py:v3").start()?;
    /// let output = clone.command("python3").arg("job.py").output()?;
    /// # Ok::<(), calve_sandbox::Error>(())
    /// ```
    pub fn from_url(url: impl Into<String>) -> Self {
        Self::new(Source::Url(Arc::new(StoredSnapshot::new(url.into()))))
    }

    /// Clones what [`Group::snapshot`](crate::Group::snapshot) saved, with [`Self::start_group`].
    /// As with [`Self::from_snapshot`], the first start opens it.
    pub fn from_group_snapshot(directory: impl AsRef<Path>) -> Self {
        let source = GroupSource::Snapshot(directory.as_ref().into(), Default::default());
        Self::new(Source::Group(Arc::new(source)))
    }

    /// Puts the sandbox on the private network of the [group](crate::Group) with this name, where
    /// the members find each other by their hostnames. That leads nowhere else, unless it also has
    /// [`Network::User`]. A clone or a fork of one member is in no group unless it is given one.
    pub fn group(self, name: impl Into<String>) -> Self {
        Self { group: Some(name.into()), ..self }
    }

    /// For [`Self::start_group`], chooses the member that gets the published ports and gdb. The
    /// default is the last of [`Group::members`](crate::Group::members).
    pub fn main_member(self, hostname: impl Into<String>) -> Self {
        Self { main_member: Some(hostname.into()), ..self }
    }

    /// Gives the guest a placeholder in the secret's variable, and replaces that with the value in
    /// the headers of HTTPS requests to the secret's host. It needs [`Network::User`].
    ///
    /// A fork has its parent's secrets, apart from those with a name that is given here. A snapshot
    /// has none, so give them to its clones again. The host's certificate is verified against this
    /// process's roots, for which `SSL_CERT_FILE` and `SSL_CERT_DIR` are honoured.
    ///
    /// ```no_run
    /// use calve_sandbox::{Builder, Network, Secret};
    ///
    /// let key = Secret::from_env("API_KEY", "api.example.com")?;
    /// let sandbox = Builder::from_image("python:3").network(Network::User).secret(key).start()?;
    /// # Ok::<(), calve_sandbox::Error>(())
    /// ```
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secrets.own.retain(|earlier| earlier.binding != secret.binding);
        self.secrets.own.push(secret);
        self
    }

    /// Sets when [`Self::from_image`] asks the image's registry.
    pub fn pull(self, pull: Pull) -> Self {
        Self { pull, ..self }
    }

    /// Replaces the image's entry point in [its command](crate::Sandbox::image_command), and drops
    /// its default arguments. An empty one leaves it with none.
    pub fn entrypoint(self, argv: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        Self { entrypoint: Some(argv.into_iter().map(|it| it.as_ref().into()).collect()), ..self }
    }

    /// Sets the name and hostname. The default is a random one.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets where the sandbox and the caches are kept. The default is [`Home::from_env`].
    pub fn home(self, home: Home) -> Self {
        Self { home: Some(home), ..self }
    }

    /// Runs this `calve`. The default is `$CALVE_PROGRAM`, else the one beside this program, else
    /// the one in `PATH`.
    pub fn program(self, path: impl AsRef<Path>) -> Self {
        Self { program: Some(path.as_ref().into()), ..self }
    }

    /// Boots this kernel. The default is [`Home::default_kernel`].
    pub fn kernel(self, path: impl AsRef<Path>) -> Self {
        Self { kernel: Some(path.as_ref().into()), ..self }
    }

    /// Looks for the kernel's modules here, and not beside the kernel or on the host.
    pub fn modules(self, directory: impl AsRef<Path>) -> Self {
        Self { modules: Some(directory.as_ref().into()), ..self }
    }

    /// Adds to the kernel's command line.
    pub fn kernel_argument(mut self, argument: impl Into<String>) -> Self {
        self.kernel_arguments.push(argument.into());
        self
    }

    /// Sets the number of vCPUs. The default is 1.
    pub fn vcpus(self, vcpus: u8) -> Self {
        Self { vcpus: Some(vcpus), ..self }
    }

    /// Shows the guest only these CPU features and those that every host has, so that its
    /// snapshots run on any host with them. By default it gets all of this host's.
    pub fn cpu(self, baseline: CpuFeatures) -> Self {
        Self { cpu: Some(baseline), ..self }
    }

    /// Sets the size of RAM. The default is 512 MiB.
    pub fn memory_mib(self, memory_mib: u64) -> Self {
        Self { memory_mib: Some(memory_mib), ..self }
    }

    /// Sets how much the guest can write to its root disk, besides the files of its image. It gets
    /// up to 128 MiB more. The default is 8 GiB, of which only what is written takes space.
    pub fn disk_size_mib(self, disk_size_mib: u64) -> Self {
        Self { disk_size_mib: Some(disk_size_mib), ..self }
    }

    /// Limits its CPU time to this many CPUs, such as 0.5. It needs a cgroup, and so a jail. This
    /// and the rates take `None` to lift a limit that a fork would inherit.
    pub fn cpu_limit(self, cpus: impl Into<Option<f64>>) -> Self {
        self.change(Change::Cpus(cpus.into()))
    }

    /// Limits the root disk's reads and writes together.
    pub fn disk_rate(self, bytes_per_second: impl Into<Option<u64>>) -> Self {
        self.change(Change::DiskRate(bytes_per_second.into()))
    }

    /// Limits the root disk's requests.
    pub fn disk_iops(self, requests_per_second: impl Into<Option<u64>>) -> Self {
        self.change(Change::DiskIops(requests_per_second.into()))
    }

    /// Limits the network's traffic, in each direction.
    pub fn network_rate(self, bytes_per_second: impl Into<Option<u64>>) -> Self {
        self.change(Change::NetworkRate(bytes_per_second.into()))
    }

    /// Gives it a label, by which to find it in [`Home::list`]. A key has up to 128 letters, digits
    /// and `-_./`, and a value up to 1,024 bytes. A sandbox can have 64, which no clone inherits.
    pub fn label(self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.change(Change::Label(key.into(), Some(value.into())))
    }

    fn change(mut self, change: Change) -> Self {
        self.changes.push(change);
        self
    }

    /// Sets the network. The default is none or, for a clone, the same kind as its parent's.
    pub fn network(self, network: Network) -> Self {
        Self { network: Some(network), ..self }
    }

    /// Lets the [user network](Network::User) reach a name, `*.name`, an address, a CIDR range or
    /// `private`, on any port or with `:PORT` on that one. Once a name or a public address is
    /// allowed, no other is, not even those that a clone would inherit. A loopback, link-local or
    /// metadata address, or one of the host's own, opens only to a rule for that one address.
    ///
    /// ```no_run
    /// use calve_sandbox::{Builder, Network};
    ///
    /// let builder = Builder::from_image("python:3.13-slim").network(Network::User);
    /// let sandbox = builder.allow("pypi.org").allow("*.pythonhosted.org:443").start()?;
    /// # Ok::<(), calve_sandbox::Error>(())
    /// ```
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.rules.allow.push(rule.into());
        self
    }

    /// Keeps the user network from reaching hosts, which are written as for [`Self::allow`]. The
    /// more specific rule wins, and this one wins a tie.
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.rules.deny.push(rule.into());
        self
    }

    /// Gives a clone none of the rules of its snapshot or its parent.
    pub fn reset_rules(mut self) -> Self {
        self.rules.resets = true;
        self
    }

    /// Forwards a TCP port on the host to one in the guest, where the server may listen on just the
    /// loopback. It needs no network, and gives the guest no way out. With the port 0 it takes any
    /// that is free, which [`Info::published`](crate::Info::published) then shows.
    pub fn publish(mut self, host: SocketAddrV4, guest_port: u16) -> Self {
        self.published.push((host, guest_port));
        self
    }

    /// Mounts the directory `host` at the absolute path `guest`. No symlink or `..` leads out of
    /// it, and what the guest makes there belongs to this user.
    ///
    /// A snapshot does not hold the directory, so its clones must be given one for the same
    /// `guest`.
    pub fn share(mut self, host: impl AsRef<Path>, guest: impl AsRef<Path>) -> Self {
        self.shares.push(Share::new(host, guest, false));
        self
    }

    /// As [`Self::share`], but the guest can change nothing there.
    pub fn share_read_only(mut self, host: impl AsRef<Path>, guest: impl AsRef<Path>) -> Self {
        self.shares.push(Share::new(host, guest, true));
        self
    }

    /// Sets an environment variable for every command. A clone also finds it in the JSON of
    /// `/run/calve/ready`.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.defaults.env.push((Text::new(name), Text::new(value)));
        self
    }

    /// Sets the directory in which commands start.
    pub fn current_dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.defaults.workdir = Some(Text::new(directory.as_ref()));
        self
    }

    /// Sets the user that commands run as: a name or a uid, optionally followed by `:group`.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.defaults.user = Some(user.into());
        self
    }

    /// Sets the text that the guest finds as `input` in the JSON of `/run/calve/ready`.
    pub fn input(self, input: impl Into<String>) -> Self {
        Self { input: Some(input.into()), ..self }
    }

    /// Removes the sandbox this long after its start, even if it is detached.
    pub fn time_to_live(self, duration: Duration) -> Self {
        Self { time_to_live: Some(duration), ..self }
    }

    /// Gives it no [time to live](Self::time_to_live), not even a fork's parent's.
    pub fn without_deadline(mut self) -> Self {
        (self.time_to_live, self.inherits_deadline) = (None, false);
        self
    }

    /// Once it is detached, [suspends](crate::Sandbox::suspend) it whenever it has been idle for
    /// this long: with no client connected, no network traffic, and less than a tenth of a CPU used.
    pub fn idle_suspend(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    /// Has the guest go on as the sandbox that [`Sandbox::suspend_to`](crate::Sandbox::suspend_to)
    /// saved, and not as a clone of it. It keeps its commands and its machine id, and a ready call
    /// does not return. It is reseeded all the same.
    pub fn resume(self) -> Self {
        Self { resumes: true, ..self }
    }

    /// Gives up with [`Error::StartTimedOut`](crate::Error::StartTimedOut) if the guest takes no
    /// commands this long after its VM has started. The default is five minutes or, with
    /// [`Self::gdb`], no limit.
    pub fn start_timeout(self, timeout: Duration) -> Self {
        Self { start_timeout: Some(timeout), ..self }
    }

    /// Listens on a Unix socket for gdb, which gets full control of the guest. With `waits`, the
    /// guest stays at its first instruction, and [`Self::start`] does not return, until gdb
    /// continues it.
    pub fn gdb(mut self, socket: impl AsRef<Path>, waits: bool) -> Self {
        // The supervisor has a different working directory, and refuses an empty path.
        let socket = std::path::absolute(socket).unwrap_or_default();
        self.gdb = Some(GdbSpec { socket: Text::new(socket), waits });
        self
    }

    /// Runs the VMM as this user, confined only by seccomp. For hosts that allow no namespaces.
    pub fn without_jail(self) -> Self {
        Self { is_jailed: false, ..self }
    }

    /// Names the kind of work that a clone will do. calve learns which pages the first three clones
    /// of a job use, and from the third on each prefetches them. A clone with no job prefetches only
    /// what every start needs.
    pub fn job(self, name: impl AsRef<OsStr>) -> Self {
        let mut hasher = DefaultHasher::new();
        name.as_ref().hash(&mut hasher);
        Self { job: Some(JobId(hasher.finish())), ..self }
    }

    /// Starts a clone cold, even if a [`Pool`](crate::Pool) has one ready.
    pub fn without_pool(self) -> Self {
        Self { may_use_pool: false, ..self }
    }

    /// Neither prefetches a working set nor learns one. Use it for a clone that will
    /// [record a new one](crate::Sandbox::record_working_set).
    pub fn without_prefetch(self) -> Self {
        Self { prefetches: false, ..self }
    }

    /// For [`Self::from_url`], downloads the whole snapshot before the first clone starts, so that
    /// no clone depends on the store.
    pub fn without_streaming(self) -> Self {
        Self { may_stream: false, ..self }
    }

    /// Does not reseed the random number generators of a clone's Python processes, so all such
    /// clones draw the same numbers.
    pub fn keep_random_state(self) -> Self {
        Self { keeps_random_state: true, ..self }
    }

    /// Copies the guest's console to this process's standard error, and boots without the kernel
    /// argument `quiet`.
    pub fn show_console(self) -> Self {
        Self { shows_console: true, ..self }
    }

    /// Writes the time at which each phase of the start ends to
    /// [`Log::Console`](crate::Log::Console).
    pub fn trace_start(self) -> Self {
        Self { traces_start: true, ..self }
    }

    /// Prints each of the guest's port and MMIO accesses on this process's standard error. The
    /// jailed VMM gets that file descriptor to do so.
    pub fn trace_exits(self) -> Self {
        Self { traces_exits: true, ..self }
    }
}
