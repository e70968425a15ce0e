//! What a boot starts from: a kernel, and any initramfs and root disk.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use calve_agent::Agent;
use calve_image::{Cache, Image};
use calve_protocol::launch::Transports;
use calve_protocol::manifest::{Defaults, Manifest};
use calve_protocol::{Fd, Text};

use super::linux::Linux;
use super::shares;
use crate::command::ImageCommand;
use crate::error::{During, from_image, from_registry};
use crate::source::Source;
use crate::{Builder, Error, Home, Progress, Pull, Result};

/// The open files of a boot, and what was learnt about them.
pub(super) struct Boot {
    pub(super) kernel: Fd,
    pub(super) initramfs: Option<Fd>,
    pub(super) root_disk: Option<Fd>,
    pub(super) transports: Transports,
    pub(super) is_linux: bool,
    pub(super) image_command: ImageCommand,
    /// The directories that the image declares for its data.
    volumes: Vec<PathBuf>,
    /// What to add to the message if the guest does not come up.
    pub(super) hint: String,
}

impl Boot {
    /// Finds, converts and opens the files, and fits `manifest` to them.
    pub(super) fn open(
        builder: &Builder,
        home: &Home,
        manifest: &mut Manifest,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        // The kernel first: its absence should not be reported only after a long download.
        let kernel = builder.kernel.clone().map_or_else(|| home.default_kernel(), Ok)?;
        let mut boot = Self {
            kernel: open("kernel", &kernel)?,
            initramfs: None,
            root_disk: None,
            transports: Transports::default(),
            is_linux: false,
            image_command: Default::default(),
            volumes: Vec::new(),
            hint: String::new(),
        };
        manifest.shares = shares::for_boot(&builder.shares)?;
        let is_linux = || calve_image::kernel_release(&kernel).is_ok_and(|it| it.is_some());
        if !manifest.has_disk && !is_linux() {
            if !manifest.shares.is_empty() {
                return Err(Error::Config(format!(
                    "{kernel:?} is not Linux, so it cannot mount a shared directory"
                )));
            }
            return Ok(boot);
        }
        // A device cannot be added later, so Linux always gets an interface, which a clone may use.
        manifest.has_interface = true;
        let cache = Cache::new(home.image_cache()).map_err(from_image)?;
        let (modules, is_member) = (builder.modules.as_deref(), builder.is_member());
        let linux = Linux { cache: &cache, kernel: &kernel, modules, is_member };
        let initramfs;
        (initramfs, boot.transports) = linux.fit(manifest)?;
        boot.is_linux = initramfs.modules.release.is_some();
        if initramfs.modules.directory.is_none() {
            boot.hint = format!(
                "\nNo modules were found for {kernel:?}. If it needs some, name their directory with --modules."
            );
        }
        boot.initramfs = Some(open("initramfs", &initramfs.path)?);

        let mut report = |phase, done, total| progress(Progress::of_image(phase, done, total));
        let mut options = calve_image::Options::default();
        options.pull = match builder.pull {
            Pull::Always => calve_image::Pull::Always,
            Pull::Missing => calve_image::Pull::Missing,
            Pull::Never => calve_image::Pull::Never,
        };
        if let Some(mib) = builder.disk_size_mib {
            (options.free_bytes, options.must_be_sized) = (mib.saturating_mul(1 << 20), true);
        }
        let image = match &builder.source {
            Source::Image(reference) => cache
                .pull(reference, &options, &mut report)
                .map_err(|error| from_registry(reference, error))?,
            Source::Rootfs(path) => {
                cache.rootfs(path, &options, &mut report).map_err(from_image)?
            }
            _ => return Ok(boot),
        };
        let root_disk = boot.root_disk.insert(open("root disk", &image.base)?);
        // While the sandbox has this fd, the cache counts the disk as in use.
        let _ = root_disk.file().try_lock_shared();
        boot.apply_image_config(&image, manifest);
        if let Some(entrypoint) = &builder.entrypoint {
            boot.image_command.entry_point = entrypoint.clone();
            boot.image_command.default_args.clear();
        }
        Ok(boot)
    }

    /// Makes the working directory, for the sandbox's user, and the volumes, where those are
    /// missing. If that fails, so does the command that needs one, with the reason.
    pub(super) fn make_directories(&self, agent: &Agent, manifest: &Manifest) {
        let Defaults { workdir, user, .. } = &manifest.defaults;
        let workdir = workdir.as_ref().map(|path| (path.to_path_buf(), user.as_deref()));
        let volumes = self.volumes.iter().map(|path| (path.clone(), None));
        for (path, owner) in workdir.into_iter().chain(volumes).filter(|_| self.is_linux) {
            let _ = agent.files(owner, true).make_directory(&Path::new("/").join(path), true);
        }
    }

    fn apply_image_config(&mut self, Image { config, .. }: &Image, manifest: &mut Manifest) {
        let env = config.env.iter().filter_map(|entry| entry.split_once('='));
        manifest.defaults = Defaults {
            env: env.map(|(name, value)| (Text::new(name), Text::new(value))).collect(),
            workdir: (!config.working_dir.is_empty()).then(|| Text::new(&config.working_dir)),
            user: (!config.user.is_empty()).then(|| config.user.clone()),
        };
        self.volumes = config.volumes.iter().map(PathBuf::from).collect();
        // This is how an image clears its base's entry point.
        let entry_point = if config.entrypoint == [""] { &[] } else { &config.entrypoint[..] };
        self.image_command = ImageCommand {
            entry_point: entry_point.iter().map(OsString::from).collect(),
            stop_signal: calve_image::parse_signal(&config.stop_signal),
            default_args: config.cmd.iter().map(OsString::from).collect(),
        };
    }
}

fn open(what: &str, path: &Path) -> Result<Fd> {
    // Opening a FIFO would wait for a writer.
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(Error::Config(format!("the {what} {path:?} is not a regular file")));
    }
    File::open(path).map(Fd::new).during(|| format!("open the {what} {path:?}"))
}
