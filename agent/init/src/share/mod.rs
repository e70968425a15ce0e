//! Mounts shared directories and files.

mod lock_waits;

use std::fs::File;
use std::path::{Path, PathBuf};

use calve_wire::Fields;
use calve_wire::share::{FILE_NAME, NEW_DEVICE, ONE_FILE, READ_ONLY, VIRTIO_FS};
use rustix::fs::{CWD, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, OpenTreeFlags};

use crate::failure::{Context, Failure, Result};
use crate::files::{self, as_path};

/// With any cache Linux hides `O_APPEND` from the server, and appends overwrite each other.
const NINEP_OPTIONS: &std::ffi::CStr =
    c"trans=virtio,version=9p2000.L,msize=262144,access=any,cache=none,locktimeout=1";

#[derive(Default)]
pub(crate) struct Shares {
    virtio_fs_roots: Vec<File>,
    /// Where single files are mounted.
    pub(crate) files: Vec<PathBuf>,
}

impl Shares {
    /// Mounts a share, and makes the directories that lead to the mount point.
    pub(crate) fn mount(&mut self, mut fields: Fields) -> Result {
        let tag = fields.bytes()?;
        let target = as_path(fields.bytes()?);
        let options = fields.u8()?;
        if options & NEW_DEVICE != 0 {
            probe_next_slot().or_cannot("find the device of", target)?;
        }
        if options & ONE_FILE == 0 {
            return self.mount_directory(tag, target, options);
        }
        let directory = Path::new(files::AGENT_DIRECTORY).join(as_path(tag));
        self.mount_directory(tag, &directory, options)?;
        make_directories(target.parent().unwrap_or(target))?;
        let flags = OFlags::RDONLY | OFlags::CREATE | OFlags::NONBLOCK;
        files::open_at(CWD, target, flags, 0o644)
            .and_then(|_| rustix::mount::mount_bind(directory.join(FILE_NAME), target))
            .or_cannot("mount a shared file on", target)?;
        // The mount is where any symlink leads.
        self.files.extend(target.canonicalize());
        self.files.push(target.into());
        Ok(())
    }

    fn mount_directory(&mut self, tag: &[u8], target: &Path, options: u8) -> Result {
        make_directories(target)?;
        let mut flags = MountFlags::NOSUID | MountFlags::NODEV;
        flags.set(MountFlags::RDONLY, options & READ_ONLY != 0);
        let is_virtio_fs = options & VIRTIO_FS != 0;
        let (kind, data) = if is_virtio_fs { ("virtiofs", c"") } else { ("9p", NINEP_OPTIONS) };
        match rustix::mount::mount(tag, target, kind, flags, data) {
            Err(Errno::NODEV | Errno::INVAL) => {
                return Err(Failure::missing_kernel_option("VIRTIO_FS"));
            }
            result => result.or_cannot("mount a shared directory on", target)?,
        }
        if is_virtio_fs {
            let root = open_root(target).or_cannot("open", target)?;
            lock_waits::spawn_watcher(&root).or_cannot("watch the locks in", target)?;
            self.virtio_fs_roots.push(root);
        }
        Ok(())
    }

    /// Writes dirty pages back before a snapshot. Otherwise each clone would write the same mapped
    /// pages back, over newer data.
    pub(crate) fn write_back(&self) {
        for root in &self.virtio_fs_roots {
            let _ = rustix::fs::syncfs(root);
        }
    }
}

/// Has Linux look again at the first of ACPI's virtio slots in which it found no device.
fn probe_next_slot() -> std::io::Result<()> {
    let devices = Path::new("/sys/bus/platform/devices");
    let slots = (0..).map(|index: u32| format!("LNRO0005:{index:02x}"));
    let mut slots = slots.take_while(|name| devices.join(name).exists());
    let empty = slots.find(|name| !devices.join(name).join("driver").exists());
    std::fs::write("/sys/bus/platform/drivers_probe", empty.ok_or(Errno::NODEV)?)
}

fn make_directories(path: &Path) -> Result {
    let directories: Vec<_> = path.ancestors().filter(|it| it.parent().is_some()).collect();
    directories.into_iter().rev().try_for_each(|it| files::make_directory(it, 0o755).map(drop))
}

/// Opens a mount's root through a copy of the mount, so that the original can still be unmounted.
fn open_root(mount_point: &Path) -> rustix::io::Result<File> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let copy = rustix::mount::open_tree(CWD, mount_point, flags)?;
    files::open_at(copy, ".".as_ref(), OFlags::RDONLY, 0)
}
