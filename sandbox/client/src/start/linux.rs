//! Fits a sandbox to a Linux kernel: its initramfs, and the devices that it has drivers for.

use std::path::Path;

use calve_agent::{NINEP_MODULES, VIRTIO_FS_MODULES};
use calve_image::{CORE_OPTIONS, Cache, CachedInitramfs, ExtraFile};
use calve_protocol::launch::Transports;
use calve_protocol::manifest::{Manifest, NetworkKind, Share};

use super::{host_tools, shares};
use crate::error::from_image;
use crate::{Error, Result};

const NINEP_OPTIONS: [&str; 3] = ["NET_9P", "NET_9P_VIRTIO", "9P_FS"];

pub(crate) struct Linux<'a> {
    pub(crate) cache: &'a Cache,
    pub(crate) kernel: &'a Path,
    pub(crate) modules: Option<&'a Path>,
    /// Whether the sandbox joins a group, and so uses its interface whatever its network.
    pub(crate) is_member: bool,
}

impl Linux<'_> {
    /// Builds the initramfs and chooses the transports. Without a disk the initramfs stays the
    /// root, and `manifest` gets shares with the host's programs.
    pub(crate) fn fit(&self, manifest: &mut Manifest) -> Result<(CachedInitramfs, Transports)> {
        let has_shares = !manifest.shares.is_empty();
        let (files, tools) =
            if manifest.has_disk { Default::default() } else { host_tools::view() };
        let mut initramfs = self.initramfs(&files, VIRTIO_FS_MODULES)?;
        let lacking = initramfs.modules.lacking.clone();
        let lacks = |option: &str| lacking.iter().any(|it| it == option);
        let has_virtio_fs = initramfs.modules.release.is_some() && !lacks("VIRTIO_FS");
        let can_share = has_virtio_fs || !NINEP_OPTIONS.into_iter().any(lacks);

        let transports = Transports {
            uses_pci: lacks("VIRTIO_MMIO") && !lacks("VIRTIO_PCI"),
            has_vsock_over_console: lacks("VIRTIO_VSOCKETS") && !lacks("VIRTIO_CONSOLE"),
        };
        let wants_busybox = !manifest.has_disk && !can_share;
        let busybox = wants_busybox.then(host_tools::busybox).flatten();
        let needs: [(bool, &[&str]); 6] = [
            (true, &CORE_OPTIONS),
            (!transports.uses_pci, &["VIRTIO_MMIO"]),
            (!transports.has_vsock_over_console, &["VIRTIO_VSOCKETS"]),
            (manifest.has_disk, &["VIRTIO_BLK", "EXT4_FS"]),
            (manifest.network != NetworkKind::None || self.is_member, &["VIRTIO_NET"]),
            (!can_share && (has_shares || wants_busybox && busybox.is_none()), &["VIRTIO_FS"]),
        ];
        let needed = needs.into_iter().filter_map(|(is_needed, all)| is_needed.then_some(all));
        let missing: Vec<_> = needed.flatten().copied().filter(|option| lacks(option)).collect();
        if !missing.is_empty() {
            return Err(self.missing_options_error(&missing, has_shares));
        }

        let can_add = has_virtio_fs && !transports.uses_pci;
        manifest.spare_shares = if can_add { shares::spare_for(manifest.shares.len()) } else { 0 };
        match busybox {
            Some(files) => initramfs = self.initramfs(&files, &[])?,
            None => manifest.shares = [tools, std::mem::take(&mut manifest.shares)].concat(),
        }
        if !manifest.shares.is_empty() && !has_virtio_fs {
            initramfs = self.initramfs(&files, NINEP_MODULES)?;
        }
        manifest.shares.iter_mut().for_each(|share| share.is_virtio_fs = has_virtio_fs);
        // So that a directory is mounted before those within it.
        manifest.shares.sort_by_key(Share::guest_path);
        Ok((initramfs, transports))
    }

    fn initramfs(
        &self,
        files: &[host_tools::File],
        share_modules: &[&str],
    ) -> Result<CachedInitramfs> {
        let files = files.iter().map(|(path, mode, content)| (&**path, *mode, &**content));
        let files: Vec<ExtraFile> = files.chain([("init", 0o755, calve_agent::INIT)]).collect();
        let modules = [calve_agent::MODULES, share_modules];
        self.cache
            .initramfs(self.kernel, self.modules, &files, &modules.concat())
            .map_err(from_image)
    }

    fn missing_options_error(&self, missing: &[&str], has_shares: bool) -> Error {
        let with_parents = |option: &&str| match *option {
            "VIRTIO_MMIO" => "VIRTIO_MENU -e VIRTIO_MMIO".into(),
            "VIRTIO_VSOCKETS" => "VSOCKETS -e VIRTIO_VSOCKETS".into(),
            "VIRTIO_FS" => "FUSE_FS -e VIRTIO_FS".into(),
            "TMPFS" => "SHMEM -e TMPFS".into(),
            "INET" => "NET -e INET".into(),
            other => other.to_owned(),
        };
        let switches: Vec<_> = missing.iter().map(with_parents).collect();
        let for_shares = match missing.contains(&"VIRTIO_FS") {
            false => "",
            true if has_shares => " virtio-fs is for --share.",
            true => " Without virtio-fs, a statically linked busybox in PATH would do.",
        };
        Error::Config(format!(
            "the kernel {:?} lacks CONFIG_{}.{for_shares} In its source, run `scripts/config -e {} && \
             make olddefconfig` and build it again. Or, if it has them as modules, run `make \
             modules` or give their directory with --modules",
            self.kernel,
            missing.join(", CONFIG_"),
            switches.join(" -e "),
        ))
    }
}
