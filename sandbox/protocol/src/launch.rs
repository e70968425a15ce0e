//! The messages between a sandbox's owner and the supervisor that it starts.
//!
//! The owner sends one [`LaunchSpec`] on the supervisor's standard input, and then only reads
//! [`Event`]s. A pool passes that socket on, and the new owner first sends a [`Claim`]. An owner
//! that removes its sandbox sends one byte before it shuts the socket. All must be of one release.

use std::time::Duration;

use calve_arch::cpu::CpuConfig;
use calve_snapshot::SnapshotId;
use serde::{Deserialize, Serialize};

use crate::fd::Fd;
use crate::group::Peer;
use crate::manifest::{Defaults, Manifest};
use crate::record::Record;
use crate::secrets::SecretFds;
use crate::settings::Settings;
use crate::snapshot::SnapshotFds;
use crate::stop::Stop;
use crate::takeover::Takeover;
use crate::text::Text;
use crate::wire_error::WireError;

/// The first argument of a `calve` that is to be a supervisor. The sandbox's name follows it.
pub const SUPERVISE_FLAG: &str = "--supervise";
/// The release that both ends must be of.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Everything that a supervisor needs to start a sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct LaunchSpec {
    /// The owner's [`VERSION`].
    pub version: String,
    /// The sandbox's name.
    pub name: String,
    /// The directory that holds the home's state.
    pub home: Text,
    /// Its size, devices and defaults, which its snapshots keep.
    pub manifest: Manifest,
    /// What the VM is made from.
    pub source: VmSource,
    /// Its labels, limits, deadline and ports.
    pub settings: Settings,
    /// The other members of its group that have a VM.
    pub peers: Vec<Peer>,
    /// How long the sandbox may run from its start, in place of the deadline in `settings`.
    pub time_to_live: Option<Duration>,
    /// Its secrets, which only its network process reads.
    pub secrets: Option<SecretFds>,
    /// Whether the worker is jailed, and limited by cgroups.
    pub is_jailed: bool,
    /// The value of `CALVE_CGROUP`, since a supervisor has none of its owner's variables.
    pub cgroup: Option<String>,
    /// For the user network, the owner's [proxy settings](crate::network::policy::ProxySettings).
    pub proxy: Option<Fd>,
    /// Whether the console is also copied to the supervisor's standard error.
    pub shows_console: bool,
    /// Whether the time of each phase of the start goes to the console's log.
    pub traces_start: bool,
    /// Where to write a line for each of the guest's exits.
    pub exit_trace: Option<Fd>,
    /// Where to listen for gdb.
    pub gdb: Option<GdbSpec>,
    /// For a sandbox that exists already.
    pub takeover: Option<Box<Takeover>>,
}

/// What a VM is made from.
#[derive(Debug, Serialize, Deserialize)]
pub enum VmSource {
    /// A kernel.
    Boot(Box<BootSpec>),
    /// A snapshot.
    Restore(RestoreSpec),
}

/// What a boot needs.
#[derive(Debug, Serialize, Deserialize)]
pub struct BootSpec {
    /// The kernel's image.
    pub kernel: Fd,
    /// For Linux, the initramfs that holds the agent.
    pub initramfs: Option<Fd>,
    /// The base of the root disk.
    pub root_disk: Option<Fd>,
    /// The layers over that, for a sandbox that is booted again.
    pub layers: Vec<Fd>,
    /// The kernel's command line.
    pub command_line: String,
    /// The CPU that the guest is shown.
    pub cpu: CpuConfig,
    /// How the devices reach this kernel.
    pub transports: Transports,
    /// Whether the kernel is Linux. It then reads ACPI, and gives free memory back through a balloon.
    pub is_linux: bool,
}

/// How devices reach a kernel that lacks the usual drivers, as that of `make defconfig` does.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Transports {
    /// It has no virtio-mmio, so the devices go on a PCI bus.
    pub uses_pci: bool,
    /// It has no vsock, so the agent sends the same packets over a virtio console.
    pub has_vsock_over_console: bool,
}

/// What a restore needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RestoreSpec {
    /// The snapshot's files.
    pub snapshot: SnapshotFds,
    /// Where its working sets are learned and kept.
    pub working_sets: WorkingSetSpec,
    /// How many of the manifest's last shares the snapshot lacks.
    pub new_shares: u8,
    /// Whether it is for a pool, and so waits for a [`Claim`] before its guest runs.
    pub is_pooled: bool,
    /// Whether it is one of the sandbox's own saved states, which no other VM maps.
    pub is_saved_state: bool,
    /// The snapshot's directory in the cache, if its RAM is still arriving from a store.
    pub streamed_from: Option<Text>,
}

/// Which working set a clone prefetches.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkingSetSpec {
    /// Whether it prefetches any.
    pub prefetches: bool,
    /// The cache of working sets, and the snapshot's id there. A fork has neither.
    pub cache: Option<(Text, SnapshotId)>,
    /// The work that it will do, if that is known.
    pub job: Option<JobId>,
}

/// Stands for a kind of work. It is a hash, because a job's arguments may be secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobId(pub u64);

/// What makes a clone from a pool its new owner's.
#[derive(Debug, Serialize, Deserialize)]
pub struct Claim {
    /// The sandbox's name.
    pub name: String,
    /// What its commands get unless they say otherwise.
    pub defaults: Defaults,
    /// Its labels and its deadline. The limits must be those that it has.
    pub settings: Settings,
    /// How long it may run from here on, in place of that deadline.
    pub time_to_live: Option<Duration>,
    /// The work that it will do, if that is known.
    pub job: Option<JobId>,
}

/// A socket for gdb.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GdbSpec {
    /// Its absolute path.
    pub socket: Text,
    /// Whether the guest stays at its first instruction until gdb continues it.
    pub waits: bool,
}

impl VmSource {
    /// The base of the root disk.
    pub fn disk_base(&self) -> Option<&Fd> {
        match self {
            Self::Boot(boot) => boot.root_disk.as_ref(),
            Self::Restore(restore) => restore.snapshot.disk.as_ref().map(|disk| &disk.base),
        }
    }

    /// The files of the root disk, from the base up.
    pub fn disk_files(&self) -> Vec<&Fd> {
        match self {
            Self::Boot(boot) => boot.root_disk.iter().chain(&boot.layers).collect(),
            Self::Restore(restore) => {
                restore.snapshot.disk.iter().flat_map(|it| it.fds()).collect()
            }
        }
    }

    /// Every file that it holds.
    pub fn fds(&self) -> Vec<&Fd> {
        match self {
            Self::Boot(boot) => {
                [&boot.kernel].into_iter().chain(&boot.initramfs).chain(self.disk_files()).collect()
            }
            Self::Restore(restore) => restore.snapshot.fds().collect(),
        }
    }
}

/// What a supervisor tells the owner.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// A clone for a pool is restored, and waits for its [`Claim`].
    Pooled,
    /// The worker is on its way, and the agent's socket takes connections.
    Started {
        /// The sandbox's record.
        record: Box<Record>,
        /// Its directory in the home, so that the owner never has to find it by its name.
        directory: Fd,
        /// Whether to send [`Request::Identified`](crate::control::Request::Identified).
        learns_start: bool,
    },
    /// The sandbox could not be set up. This variant keeps its form, so that a library of another
    /// release can be told why it is refused.
    Refused(WireError),
    /// The guest can no longer run, and the name is free. The clean-up may still be under way.
    Stopped(Stop),
}
