//! The kernel that a sandbox boots unless it is given one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use calve_home::user_cache;

use crate::error::{During, from_image};
use crate::{Error, Home, Progress, Result};

/// Where a wheel and a release's archive have it, seen from the directory of `calve`.
const BUNDLED: &str = "share/calve/kernel/vmlinux";
/// A bzImage spends most of its boot on unpacking itself.
const BUILT: [&str; 2] = ["kernels/small/vmlinux", "kernels/small/bzImage"];
const DOWNLOADED: &str = "kernels/downloaded";

impl Home {
    /// The kernel that a sandbox boots unless it is given one. It is the first that exists of the one
    /// that was installed with calve, the one that `tools/kernel/build` has built, the one from
    /// [`Self::install_kernel`], and the host's.
    pub fn default_kernel(&self) -> Result<PathBuf> {
        let caches = Vec::from_iter([Some(self.cache.clone()), user_cache()].into_iter().flatten());
        let built = caches.iter().flat_map(|cache| BUILT.map(|path| cache.join(path)));
        let downloaded = caches.iter().filter_map(|cache| kernel_in(&cache.join(DOWNLOADED)));
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let host = [format!("/boot/vmlinuz-{release}"), format!("/lib/modules/{release}/vmlinuz")];
        let own = self.bundled_kernel().into_iter().chain(built).chain(downloaded);
        own.chain(host.map(PathBuf::from)).find(|path| File::open(path).is_ok()).ok_or_else(|| {
            Error::Config(format!(
                "there is no kernel to boot: calve has none, and /boot/vmlinuz-{release} cannot be \
                 read. Run `calve kernel install`, or give one with --kernel"
            ))
        })
    }

    /// Downloads Debian's kernel for cloud guests with its modules, in place of any earlier download,
    /// and returns its path. `mirror` is the URL of a Debian archive, by default Debian's own.
    pub fn install_kernel(
        &self,
        mirror: Option<&str>,
        mut progress: impl FnMut(Progress),
    ) -> Result<PathBuf> {
        let target = self.cache.join(DOWNLOADED);
        let (new, writing) = (target.with_extension("new"), || format!("write {target:?}"));
        fs::create_dir_all(&target).during(writing)?;
        let lock = File::create(target.with_extension("lock")).during(writing)?;
        lock.lock().during(writing)?;
        let _ = fs::remove_dir_all(&new);
        fs::create_dir(&new).during(writing)?;

        let mut install = || {
            let report = &mut |phase, done, total| progress(Progress::of_image(phase, done, total));
            let mirror = mirror.unwrap_or(calve_image::DEBIAN_MIRROR);
            calve_image::download_debian_kernel(mirror, &new, report).map_err(from_image)?;
            let kernel = kernel_in(&new).and_then(|it| Some(it.file_name()?.to_owned()));
            let kernel = kernel.ok_or_else(|| Error::Config("the package has no kernel".into()))?;
            let publish = || {
                rustix::fs::syncfs(&lock)?;
                // NFS cannot exchange two names.
                let old = target.with_extension("old");
                let _ = fs::remove_dir_all(&old);
                fs::rename(&target, &old)?;
                fs::rename(&new, &target)?;
                fs::remove_dir_all(old)
            };
            publish().during(writing).map(|()| target.join("boot").join(kernel))
        };
        install().inspect_err(|_| _ = fs::remove_dir_all(&new))
    }

    fn bundled_kernel(&self) -> Option<PathBuf> {
        let mut program = self.find_program();
        if program.parent() == Some(Path::new("")) {
            let directories = std::env::var_os("PATH")?;
            let mut places = std::env::split_paths(&directories).map(|it| it.join(&program));
            program = places.find(|place| place.is_file())?;
        }
        Some(program.canonicalize().ok()?.parent()?.parent()?.join(BUNDLED))
    }
}

/// The kernel of an unpacked package.
fn kernel_in(package: &Path) -> Option<PathBuf> {
    let mut entries = fs::read_dir(package.join("boot")).ok()?.flatten();
    let kernel =
        entries.find(|entry| entry.file_name().as_encoded_bytes().starts_with(b"vmlinuz-"));
    Some(kernel?.path())
}
