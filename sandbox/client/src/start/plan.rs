//! Checks a builder, and opens what it names.

use std::path::Path;

use calve_protocol::group::Peer;
use calve_protocol::launch::{RestoreSpec, WorkingSetSpec};
use calve_protocol::manifest::{Manifest, NetworkKind};
use calve_protocol::network::policy::{self, Policy};
use calve_protocol::ports::Listener;
use calve_protocol::settings::{Origin, Settings};
use calve_protocol::{Fd, Text};

use super::boot::Boot;
use super::secrets::Provision;
use super::shares;
use crate::error::from_protocol;
use crate::home::{check_group_name, check_name};
use crate::source::{OpenSnapshot, Source};
use crate::{Builder, Error, Home, Network, Progress, Result, ports};

pub(crate) struct Plan<'a> {
    pub(super) builder: &'a Builder,
    pub(super) home: Home,
    pub(super) manifest: Manifest,
    pub(super) settings: Settings,
    pub(super) secrets: Provision,
    pub(super) files: Files,
    /// The sockets of a new sandbox's published ports.
    pub(super) listeners: Vec<Listener>,
    /// What lies over the root disk of a sandbox that is booted again.
    pub(super) layers: Vec<Fd>,
    /// The links to the rest of its group, until its supervisor has them.
    pub(crate) peers: Vec<Peer>,
}

/// What the VM is made from.
pub(super) enum Files {
    Boot(Boot),
    Restore(RestoreSpec),
}

impl<'a> Plan<'a> {
    pub(crate) fn new(builder: &'a Builder, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        if let Some(name) = &builder.name {
            check_name(name)?;
        }
        let (len, limit) = (builder.input.as_ref().map_or(0, String::len), Builder::MAX_INPUT_LEN);
        if len > limit {
            return Err(Error::Config(format!(
                "the input has {len} bytes, and the limit is {limit}"
            )));
        }
        let mut settings =
            builder.inherited.clone().with(&builder.changes).map_err(from_protocol)?;
        settings.deadline = settings.deadline.filter(|_| builder.inherits_deadline);
        let makes_disk = matches!(builder.source, Source::Rootfs(_) | Source::Image(_));
        if builder.entrypoint.is_some() && !makes_disk {
            return Err(Error::Config(
                "only a root file system or an image has an entry point; give a command".into(),
            ));
        }
        if builder.disk_size_mib.is_some() && !makes_disk {
            return Err(Error::Config(
                "a disk's size is set when it is made of a root file system or an image; a clone has \
                 its parent's, and a kernel alone has no disk"
                    .into(),
            ));
        }
        let network = builder.network.as_ref().map(|network| match network {
            Network::None => NetworkKind::None,
            Network::Tap => NetworkKind::Tap,
            Network::User => NetworkKind::User,
        });
        // A mistake in a rule is reported before an image is pulled.
        Policy::default().with(&builder.rules).map_err(from_protocol)?;
        let listeners = ports::bind_all(&builder.published)?;
        let has_disk = !matches!(builder.source, Source::KernelAlone);
        let (vcpus, memory_mib) = (builder.vcpus.unwrap_or(1), builder.memory_mib.unwrap_or(512));
        let mut home = builder.home.clone().map_or_else(Home::from_env, Ok)?;
        home.program = builder.program.clone().or(home.program);
        let (mut manifest, files) = match &builder.source {
            Source::Snapshot(snapshot) => plan_clone(snapshot.open()?, builder, &home)?,
            Source::Url(snapshot) => {
                let calve = home.find_program();
                plan_clone(
                    snapshot.open(&home, &calve, builder.may_stream, progress)?,
                    builder,
                    &home,
                )?
            }
            Source::Fork(snapshot) => plan_clone((**snapshot).clone(), builder, &home)?,
            Source::Group(_) => {
                return Err(Error::Config("a group is not one sandbox; call `start_group`".into()));
            }
            Source::KernelAlone | Source::Rootfs(_) | Source::Image(_) => {
                let network = network.unwrap_or(NetworkKind::None);
                let mut manifest = Manifest::new(vcpus, memory_mib, has_disk, network);
                manifest.has_interface |= builder.is_member();
                let boot = Boot::open(builder, &home, &mut manifest, progress)?;
                (manifest, Files::Boot(boot))
            }
        };
        manifest.network = network.unwrap_or(manifest.network);
        settings.policy = take_policy(&mut manifest, builder).map_err(from_protocol)?;
        manifest.defaults = manifest.defaults.with(&builder.defaults);
        let is_clone = matches!(files, Files::Restore(_));
        let secrets = Provision::new(builder, &home, &mut manifest, is_clone)?;
        settings.secrets = secrets.bindings();
        // A manifest that is too long would make the sandbox's snapshots unreadable.
        manifest.to_json().map_err(from_protocol)?;
        if builder.is_member() {
            check_member(builder, &manifest)?;
        }
        let needs_interface = manifest.network != NetworkKind::None || builder.is_member();
        if needs_interface && !manifest.has_interface {
            return Err(Error::Config("the snapshot was made without a network interface".into()));
        }
        settings.published = calve_protocol::ports::describe(&listeners);
        settings.shares = manifest.shares.clone();
        settings.shares.retain(|share| manifest.has_disk || !share.is_host_tools());
        settings.origin = origin(builder);
        settings.relaunch = builder.relaunch();
        Ok(Self {
            builder,
            home,
            manifest,
            settings,
            secrets,
            files,
            listeners,
            layers: Vec::new(),
            peers: Vec::new(),
        })
    }
}

/// The rules that the sandbox inherits, with its own. Only a fork's are trusted to open anything.
fn take_policy(manifest: &mut Manifest, builder: &Builder) -> calve_protocol::Result<Policy> {
    let has_rules = !builder.rules.allow.is_empty() || !builder.rules.deny.is_empty();
    if has_rules && manifest.network != NetworkKind::User {
        return Err(policy::needs_user_network());
    }
    let inherited = match builder.source {
        Source::Fork(_) => manifest.take_policy(),
        _ => manifest.take_policy().distrusted(),
    };
    inherited.for_new_sandbox(&builder.rules)
}

impl Builder {
    /// Whether its sandbox joins a group, or is part of a group's copy.
    pub(super) fn is_member(&self) -> bool {
        self.group.is_some() || self.inherited.group.is_some()
    }
}

fn check_member(builder: &Builder, manifest: &Manifest) -> Result<()> {
    builder.group.as_deref().map(check_group_name).transpose()?;
    let problem = if manifest.network == NetworkKind::Tap {
        "a member of a group cannot have a tap; give --net none or --net user"
    } else if builder.idle_timeout.is_some() {
        "a member of a group cannot be suspended when it is idle, since the others would not wake it"
    } else {
        return Ok(());
    };
    Err(Error::Config(problem.into()))
}

fn origin(builder: &Builder) -> Option<Origin> {
    let absolute = |path: &Path| std::path::absolute(path).ok().map(Text::new);
    Some(match &builder.source {
        Source::Rootfs(path) => Origin::Rootfs { path: absolute(path)? },
        Source::Image(reference) => Origin::Image { reference: reference.clone() },
        Source::KernelAlone => Origin::Kernel { path: absolute(builder.kernel.as_ref()?)? },
        Source::Snapshot(snapshot) => Origin::Snapshot { path: absolute(&snapshot.path)? },
        Source::Url(snapshot) => Origin::Url { url: snapshot.url.clone() },
        Source::Fork(_) | Source::Group(_) => builder.inherited.origin.clone()?,
    })
}

/// Gives a clone its snapshot's manifest, with the builder's shares in it.
fn plan_clone(snapshot: OpenSnapshot, builder: &Builder, home: &Home) -> Result<(Manifest, Files)> {
    let OpenSnapshot { mut manifest, fds, id, streamed_from } = snapshot;
    let is_trusted = matches!(builder.source, Source::Fork(_));
    let new_shares = shares::for_clone(&mut manifest, &builder.shares, is_trusted)?;
    let Builder { vcpus, memory_mib, kernel, modules, kernel_arguments, .. } = builder;
    if vcpus.is_some()
        || builder.cpu.is_some()
        || memory_mib.is_some()
        || kernel.is_some()
        || modules.is_some()
        || !kernel_arguments.is_empty()
    {
        let Manifest { vcpus, memory_mib, .. } = manifest;
        return Err(Error::Config(format!(
            "memory, vCPUs and the kernel are fixed when a snapshot is made, and this one has \
             {memory_mib} MiB and {vcpus} vCPUs; to change them, run a new sandbox and snapshot that"
        )));
    }
    let streamed_from = streamed_from.map(Text::new);
    let working_sets = WorkingSetSpec {
        prefetches: builder.prefetches,
        cache: id.map(|id| (Text::new(home.cache_of("working-sets")), id)),
        job: builder.job,
    };
    let restore = RestoreSpec {
        snapshot: fds,
        working_sets,
        new_shares,
        is_pooled: false,
        is_saved_state: false,
        streamed_from,
    };
    Ok((manifest, Files::Restore(restore)))
}
