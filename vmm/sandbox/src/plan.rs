//! Turns a builder into open files and a supervisor's orders, and sees the start through.

use std::ffi::OsString;
use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use calve_image::{Cache, Image, Phase};
use calve_machine::BootConfig;
use calve_machine::internal::cpu::CpuConfig;
use calve_snapshot::chain::Chain;
use calve_snapshot::folder;
use calve_snapshot::memory::{self, Extent};

use crate::builder::Source;
use crate::error::{During, from_agent, from_snapshot};
use crate::home::{Folder, check_name, user_cache};
use crate::linux::{Detours, Linux};
use crate::manifest::{Defaults, Manifest, NetworkKind, ROOT, Share, Text};
use crate::sandbox::Owner;
use crate::supervisor::{self, Orders, Report, Start};
use crate::{Builder, Error, Home, Network, Progress, Result, Sandbox, channel, share};

/// Long enough for a distribution's kernel on a busy host that emulates its KVM.
const START_PATIENCE: Duration = Duration::from_secs(300);
const MAX_INPUT_LEN: usize = 128 << 10;

/// A snapshot whose files are open.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) manifest: Manifest,
    /// As [`Start::Restore`] lists them.
    pub(crate) files: Vec<Arc<File>>,
    pub(crate) extents: Vec<Extent>,
}

impl Origin {
    pub(crate) fn new(
        manifest: Manifest,
        disk: Vec<File>,
        state: File,
        image: &memory::Image,
    ) -> Self {
        let files =
            disk.into_iter().chain([state]).map(Arc::new).chain(image.files().iter().cloned());
        Self { manifest, files: files.collect(), extents: image.extents().into() }
    }

    fn open(path: &Path, open: fn(&Path) -> calve_snapshot::Result<Chain>) -> Result<Self> {
        let chain = open(path).map_err(from_snapshot)?;
        let file = |name: &str| chain.folder().file(name).map_err(from_snapshot);
        let is_not_sandbox =
            |error| Error::Config(format!("{path:?} is not the snapshot of a sandbox: {error}"));
        let manifest = Manifest::read(file(folder::MANIFEST).map_err(is_not_sandbox)?)?;
        let disk = [folder::disk_base(ROOT), folder::disk_layer(ROOT)];
        let disk = disk
            .iter()
            .filter(|_| manifest.has_disk)
            .map(|name| file(name))
            .collect::<Result<_>>()?;
        Ok(Self::new(manifest, disk, file(folder::STATE)?, &chain.image))
    }
}

pub(crate) struct Plan<'a> {
    builder: &'a Builder,
    home: Home,
    manifest: Manifest,
    /// As [`Start`] lists them.
    files: Vec<Arc<File>>,
    /// For a clone, the pages that come from diffs.
    extents: Option<Vec<Extent>>,
    /// An image's entry point and its default arguments.
    image_command: [Vec<OsString>; 2],
    detours: Detours,
    /// What to add to the message if the guest does not come up.
    hint: String,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(builder: &'a Builder, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        builder.name.as_deref().map(check_name).transpose()?;
        if let Some(len) =
            builder.input.as_ref().map(String::len).filter(|&len| len > MAX_INPUT_LEN)
        {
            return Err(Error::Config(format!(
                "the input has {len} bytes, and the limit is {MAX_INPUT_LEN}"
            )));
        }
        let network = builder.network.map(|network| match network {
            Network::None => NetworkKind::None,
            Network::Tap => NetworkKind::Tap,
            Network::User => NetworkKind::User,
        });
        let has_disk = !matches!(builder.source, Source::KernelAlone);
        let (vcpus, memory_mib) = (builder.vcpus.unwrap_or(1), builder.memory_mib.unwrap_or(512));
        let mut plan = Self {
            builder,
            home: builder.home.clone().map_or_else(Home::from_env, Ok)?,
            manifest: Manifest::new(
                vcpus,
                memory_mib,
                has_disk,
                network.unwrap_or(NetworkKind::None),
            ),
            files: Vec::new(),
            extents: None,
            image_command: Default::default(),
            detours: Detours::default(),
            hint: String::new(),
        };
        match &builder.source {
            Source::Snapshot(path) => plan
                .adopt_origin(folder::despite_replacement(path, || {
                    Origin::open(path, Chain::open)
                })?)?,
            Source::Cached { folder, .. } => {
                plan.adopt_origin(Origin::open(folder, Chain::open_cached)?)?
            }
            Source::Fork(origin) => plan.adopt_origin(origin.clone())?,
            Source::KernelAlone | Source::Rootfs(_) | Source::Image(_) => {
                plan.open_boot(progress)?
            }
        }
        let manifest = &mut plan.manifest;
        manifest.network = network.unwrap_or(manifest.network);
        manifest.defaults = manifest.defaults.with(&builder.defaults);
        if manifest.network != NetworkKind::None && !manifest.has_interface {
            return Err(Error::Config("the snapshot was made without a network interface".into()));
        }
        if manifest.network != NetworkKind::User && !builder.published.is_empty() {
            return Err(Error::Config(
                "publishing a port needs the user network (--net user)".into(),
            ));
        }
        Ok(plan)
    }

    fn adopt_origin(&mut self, origin: Origin) -> Result<()> {
        (self.manifest, self.files, self.extents) =
            (origin.manifest, origin.files, Some(origin.extents));
        let is_trusted = matches!(self.builder.source, Source::Fork(_));
        share::choose::for_clone(&mut self.manifest, &self.builder.shares, is_trusted)?;
        let Builder { vcpus, memory_mib, kernel, modules, kernel_arguments, .. } = self.builder;
        if vcpus.is_some()
            || self.builder.cpu.is_some()
            || memory_mib.is_some()
            || kernel.is_some()
            || modules.is_some()
            || !kernel_arguments.is_empty()
        {
            let Manifest { vcpus, memory_mib, .. } = self.manifest;
            return Err(Error::Config(format!(
                "memory, vCPUs and the kernel are fixed when a snapshot is made, and this one has {memory_mib} MiB \
                 and {vcpus} vCPUs; to change them, run a new sandbox and snapshot that"
            )));
        }
        Ok(())
    }

    fn open_boot(&mut self, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        // The kernel first: its absence should not be news after a long download.
        let kernel = self.find_kernel()?;
        let kernel_file = open("kernel", &kernel)?;
        self.manifest.shares = share::choose::for_boot(&self.builder.shares)?;
        let is_linux = || calve_image::kernel_release(&kernel).is_ok_and(|it| it.is_some());
        if !self.manifest.has_disk && !is_linux() {
            if !self.manifest.shares.is_empty() {
                return Err(Error::Config(format!(
                    "{kernel:?} is not Linux, so it cannot mount a shared folder"
                )));
            }
            self.files = vec![kernel_file];
            return Ok(());
        }
        // A device cannot be added later, so a Linux guest always has one for its clones to plug in.
        self.manifest.has_interface = true;
        let cache = Cache::new(self.home.cache.join("images")).map_err(from_image)?;
        let linux =
            Linux { cache: &cache, kernel: &kernel, modules: self.builder.modules.as_deref() };
        let initramfs;
        (initramfs, self.detours) = linux.fit(&mut self.manifest)?;
        if initramfs.modules.folder.is_none() {
            self.hint = format!(
                "\nNo modules were found for {kernel:?}. If it needs some, name their folder with --modules."
            );
        }
        self.files = vec![kernel_file, open("initramfs", &initramfs.path)?];

        let mut report = |phase, done, total| {
            let activity = match phase {
                Phase::Wait => "waiting",
                Phase::Download => "downloading",
                Phase::Unpack => "unpacking",
                _ => "storing",
            };
            progress(Progress { activity, done, total });
        };
        let image = match &self.builder.source {
            Source::Image(reference) => cache.pull(reference, &Default::default(), &mut report),
            Source::Rootfs(path) => cache.rootfs(path, &Default::default(), &mut report),
            _ => return Ok(()),
        };
        let image = image.map_err(from_image)?;
        self.files.insert(0, open("root disk", &image.base)?);
        self.adopt_config(&image);
        Ok(())
    }

    fn adopt_config(&mut self, Image { config, .. }: &Image) {
        let env = config.env.iter().filter_map(|entry| entry.split_once('='));
        self.manifest.defaults = Defaults {
            env: env.map(|(name, value)| (Text::new(name), Text::new(value))).collect(),
            workdir: (!config.working_dir.is_empty()).then(|| Text::new(&config.working_dir)),
            user: (!config.user.is_empty()).then(|| config.user.clone()),
        };
        self.image_command = [&config.entrypoint, &config.cmd]
            .map(|words| words.iter().map(OsString::from).collect());
    }

    fn find_kernel(&self) -> Result<PathBuf> {
        let caches = [Some(self.home.cache.clone()), user_cache()].into_iter().flatten();
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let host = [format!("/boot/vmlinuz-{release}"), format!("/lib/modules/{release}/vmlinuz")];
        let mut candidates =
            caches.map(|cache| cache.join("kernels/small/bzImage")).chain(host.map(PathBuf::from));
        let found = self
            .builder
            .kernel
            .clone()
            .or_else(|| candidates.find(|path| File::open(path).is_ok()));
        found.ok_or_else(|| {
            Error::Config(format!(
                "there is no kernel to boot: calve's small one is not built, and /boot/vmlinuz-{release} cannot be \
                 read. Give one with --kernel, such as your distribution's, or build the small one with \
                 tools/kernel/build in calve's source"
            ))
        })
    }

    pub(crate) fn start(self) -> Result<Sandbox> {
        static SWEPT: Once = Once::new();
        SWEPT.call_once(|| drop(self.home.list()));
        let name = self
            .builder
            .name
            .clone()
            .map_or_else(|| random_hex(4).map(|hex| format!("sb-{hex}")), Ok)?;
        let owner = self.start_supervisor(&name)?;
        let record = match channel::receive(&owner.socket) {
            Ok((Report::Started(record), _)) => *record,
            Ok((Report::Refused(reason), _)) => return Err(Error::Config(reason)),
            Ok((Report::Ended(reason), _)) => return Err(Error::Failed(reason)),
            Err(cause) => {
                // It was killed, perhaps after it had made a folder and cgroups.
                drop(owner);
                let _ = self.home.list();
                return Err(cause).during(|| "hear from the sandbox's supervisor");
            }
        };
        let folder =
            Folder::open(self.home.sandboxes().join(&name)).map_err(|_| owner.last_words())?;
        let identity = self.identity(&name, record.info.address)?;
        let mut sandbox = Sandbox::new(self.home, folder, record, Some(owner));
        sandbox.image_command = self.image_command;

        let patience = self.builder.debugging.start_timeout().unwrap_or(START_PATIENCE);
        let (deadline, mut pause) = (Instant::now() + patience, Duration::from_millis(1));
        loop {
            // A clone has its parent's mounts.
            let shares = if self.extents.is_none() { &self.manifest.shares[..] } else { &[] };
            let mount = |(index, share): (_, &Share)| {
                let tag = Share::mount_tag(index);
                sandbox.agent().mount(&tag, &share.guest_path(), share.is_read_only, Some(deadline))
            };
            let identified = sandbox.agent().identify(&identity, Some(deadline));
            match identified.and_then(|_| shares.iter().enumerate().try_for_each(mount)) {
                Ok(()) => return Ok(sandbox),
                // Either the guest is still booting, or it has just died.
                Err(calve_agent::Error::NotListening)
                    if Instant::now() < deadline && !sandbox.ends_within(pause) =>
                {
                    pause = (pause * 2).min(Duration::from_millis(16));
                }
                Err(error @ calve_agent::Error::Guest { .. }) => return Err(from_agent(error)),
                Err(_) => {
                    let reason = sandbox.give_up().to_string();
                    // Only a kernel that ran, and so has lines on its console, can have missed modules.
                    let hint = if reason.contains('\n') { &*self.hint } else { "" };
                    return Err(crate::ending::did_not_start(&reason, hint));
                }
            }
        }
    }

    fn start_supervisor(&self, name: &str) -> Result<Owner> {
        let Self { builder, .. } = self;

        let own = if builder.shows_console { "calve.agent" } else { "quiet calve.agent" };
        let command_line = [BootConfig::DEFAULT_COMMAND_LINE, own].into_iter();
        let command_line: Vec<_> =
            command_line.chain(builder.kernel_arguments.iter().map(String::as_str)).collect();
        let orders = Orders {
            version: env!("CARGO_PKG_VERSION").into(),
            name: name.into(),
            home: Text::new(&self.home.state),
            manifest: self.manifest.clone(),
            start: match self.extents.clone() {
                Some(extents) => Start::Restore { extents, prefetches: builder.prefetches },
                None => Start::Boot {
                    command_line: command_line.join(" "),
                    cpu: CpuConfig { baseline: builder.cpu, ..CpuConfig::default() },
                },
            },
            detours: self.detours,
            shows_console: builder.shows_console,
            streamed_from: builder.source.streamed_from(),
            is_traced: builder.is_traced,
            debugging: builder.debugging.clone(),
            published: builder.published.clone(),
            time_to_live: builder.time_to_live,
            is_jailed: builder.is_jailed,
            cgroup: std::env::var("CALVE_CGROUP").ok().filter(|path| !path.is_empty()),
        };
        let program = builder.program.clone().unwrap_or_else(find_program);
        let start = || {
            let (socket, theirs) = UnixStream::pair()?;
            let mut command = std::process::Command::new(&program);
            command
                .arg(supervisor::FLAG)
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            let process = command
                .stdin(OwnedFd::from(theirs))
                .stdout(Stdio::null())
                .stderr(if builder.shows_console { Stdio::inherit() } else { Stdio::null() })
                .spawn()?;
            let owner = Owner::new(socket, process);
            channel::send(
                &owner.socket,
                &orders,
                &self
                    .files
                    .iter()
                    .map(AsFd::as_fd)
                    .chain(builder.debugging.last_file())
                    .collect::<Vec<_>>(),
            )
            .map(|()| owner)
        };
        start().during(|| format!("run {program:?}, which each sandbox needs"))
    }

    fn identity(&self, name: &str, address: Option<Ipv4Addr>) -> Result<calve_agent::Identity> {
        let variables = self.builder.defaults.env.iter();
        let lossy = |text: &Text| text.to_os_string().to_string_lossy().into_owned();
        let env: serde_json::Map<_, _> =
            variables.map(|(name, value)| (lossy(name), lossy(value).into())).collect();
        let message = serde_json::json!({
            "name": name,
            "address": address,
            "seed": random_hex(32)?,
            "input": self.builder.input,
            "env": env,
        });
        let network =
            address.map(|address| supervisor::guest_network(address, self.manifest.network));
        Ok(calve_agent::Identity {
            hostname: name.into(),
            network,
            message: format!("{message}\n").into(),
        })
    }
}

fn find_program() -> PathBuf {
    let beside = || {
        std::env::current_exe()
            .ok()
            .map(|own| own.with_file_name("calve"))
            .filter(|path| path.is_file())
    };
    std::env::var_os("CALVE_PROGRAM")
        .map(PathBuf::from)
        .or_else(beside)
        .unwrap_or_else(|| "calve".into())
}

fn open(what: &str, path: &Path) -> Result<Arc<File>> {
    File::open(path).map(Arc::new).during(|| format!("open the {what} {path:?}"))
}

fn from_image(error: calve_image::Error) -> Error {
    Error::Config(error.to_string())
}

pub(crate) fn random_hex(len: usize) -> Result<String> {
    let mut bytes = vec![0; len];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
        .during(|| "get random bytes")?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}
