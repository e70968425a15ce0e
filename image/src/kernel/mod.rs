//! An initramfs with the caller's files and the modules that a kernel needs.

mod cpio;
mod debian;
mod modules;
mod options;
mod release;

use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::cpio::SYMLINK;
pub use self::debian::{DEBIAN_MIRROR, download_debian_kernel};
pub use self::options::CORE_OPTIONS;
pub use self::release::kernel_release;
use crate::cache::Entry;
use crate::digest::{Key, wait_for_next_tick};
use crate::{Cache, Error};

const ARCHIVE: &str = "initramfs.cpio";
/// More than the code and constants of a kernel with every sanitizer.
const MAX_SEARCHED: u64 = 256 << 20;

/// A path in the initramfs, the file's permissions, and its content.
pub type ExtraFile<'a> = (&'a str, u32, &'a [u8]);

/// An uncompressed cpio archive in the cache. This value holds it there until the file is open.
#[derive(Debug)]
pub struct CachedInitramfs {
    /// The archive.
    pub path: PathBuf,
    /// What became of the wanted modules.
    pub modules: Modules,
    _entry: Entry,
}

/// What was found of a kernel's modules, for explaining a boot that fails.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Modules {
    /// The kernel's release, or `None` if it is not Linux.
    pub release: Option<String>,
    /// Where the modules are. With `None`, the kernel was taken to have everything built in.
    #[serde(skip)]
    pub directory: Option<PathBuf>,
    /// The files in `directory` that were packed, in the order in which to load them.
    pub packed: Vec<String>,
    /// The wanted modules that are neither built in nor in `directory`.
    pub missing: Vec<String>,
    /// The options that a sandbox may need and the kernel is known to lack, without `CONFIG_`.
    pub lacking: Vec<String>,
}

impl Cache {
    /// Packs `extra`, `/dev/console`, and what `kernel` needs for `wanted_modules`. A repeated call
    /// only looks at the metadata of the files involved.
    ///
    /// Modules are decompressed and named `/modules/NNN-name.ko`, so that they load in the order of
    /// their names. One that is for a feature which the CPU lacks fails to load with `ENODEV`, and
    /// init should go on. `docs/guides/images.md` says where they are looked for without `modules`.
    pub fn initramfs(
        &self,
        kernel: &Path,
        modules: Option<&Path>,
        extra: &[ExtraFile],
        wanted_modules: &[&str],
    ) -> Result<CachedInitramfs, Error> {
        let recipe = Recipe { kernel, modules, extra, wanted_modules };
        let operation = || format!("make an initramfs for {kernel:?}");
        recipe.cached(self).map_err(|cause| Error::new(operation(), cause))
    }
}

pub(crate) struct Recipe<'a> {
    pub(crate) kernel: &'a Path,
    pub(crate) modules: Option<&'a Path>,
    pub(crate) extra: &'a [ExtraFile<'a>],
    pub(crate) wanted_modules: &'a [&'a str],
}

impl Recipe<'_> {
    fn locate(&self, release: Option<&str>) -> io::Result<Option<PathBuf>> {
        release.map_or(Ok(None), |release| modules::locate(self.kernel, release, self.modules))
    }

    pub(crate) fn build(&self) -> io::Result<(Vec<u8>, Modules)> {
        let mut archive = cpio::Archive::default();
        archive.add_console();
        for &(path, permissions, data) in self.extra {
            archive.add_file(path, permissions, data)?;
        }
        let release = release::read(self.kernel)?;
        let directory = self.locate(release.as_deref())?;
        let (mut packed, mut missing) = (Vec::new(), Vec::new());
        let place = directory.as_ref().zip(release.as_ref());
        let resolver = place.map(|(directory, release)| modules::Resolver::new(directory, release));
        let resolver = resolver.transpose()?;
        let lacking =
            release.iter().flat_map(|it| options::lacking(self.kernel, it, resolver.as_ref()));
        let lacking = lacking.collect();
        if let Some(mut resolver) = resolver {
            for &name in self.wanted_modules {
                if !resolver.add(name)? {
                    missing.push(name.to_owned());
                }
            }
            for (number, module) in resolver.ordered.into_iter().enumerate() {
                let path = format!("modules/{number:03}-{}.ko", module.name);
                archive.add_file(&path, 0o644, &module.elf)?;
                packed.push(module.path);
            }
        }
        Ok((archive.finish(), Modules { release, directory, packed, missing, lacking }))
    }

    fn cached(&self, cache: &Cache) -> io::Result<CachedInitramfs> {
        let mut name = Key::new().bytes("initramfs");
        for path in [Some(self.kernel), self.modules].into_iter().flatten() {
            name = name.bytes(std::path::absolute(path)?.as_os_str().as_bytes());
        }
        for text in self.extra.iter().map(|(path, ..)| path).chain(self.wanted_modules) {
            name = name.bytes(text);
        }
        let slot = cache.slot(name);
        let kernel = fs::metadata(self.kernel)?;
        let hit = || {
            let entry = slot.current()?;
            let mut modules: Modules = entry.record(ARCHIVE)?;
            modules.directory = self.locate(modules.release.as_deref()).ok()?;
            let is_fresh = entry.has_key(&self.key(&kernel, &modules));
            is_fresh.then(|| CachedInitramfs { path: entry.path(ARCHIVE), modules, _entry: entry })
        };
        if let Some(found) = hit() {
            return Ok(found);
        }
        let work = slot.lock(&mut || {})?;
        if let Some(found) = hit() {
            return Ok(found);
        }
        wait_for_next_tick(&kernel);
        let (bytes, modules) = self.build()?;
        work.create(ARCHIVE)?.write_all(&bytes)?;
        let entry = work.publish(&self.key(&kernel, &modules), ARCHIVE, &modules)?;
        Ok(CachedInitramfs { path: entry.path(ARCHIVE), modules, _entry: entry })
    }

    fn key(&self, kernel: &fs::Metadata, modules: &Modules) -> String {
        let mut key = Key::new().stat(kernel);
        // This runs before every boot, and the files are the caller's own, so a CRC serves.
        for &(path, permissions, data) in self.extra {
            key = key.bytes(path).number(permissions.into());
            key = key.number(data.len() as u64).number(crc32fast::hash(data).into());
        }
        let config = modules.release.as_ref().and_then(|it| options::config_file(self.kernel, it));
        if let Some(stat) = config.and_then(|path| fs::metadata(path).ok()) {
            key = key.stat(&stat);
        }
        if let Some(directory) = &modules.directory {
            // Installing a module runs `depmod`, which changes the directory itself.
            let files = ["", "modules.builtin", "modules.order"]
                .into_iter()
                .chain(modules.packed.iter().map(String::as_str));
            for stat in files.filter_map(|file| fs::metadata(directory.join(file)).ok()) {
                key = key.stat(&stat);
            }
        }
        key.finish()
    }
}
