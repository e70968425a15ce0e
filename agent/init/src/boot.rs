//! Gets from the initramfs to a root file system on which ordinary programs run.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use calve_wire::NO_DISK_MARK;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{chdir, chroot};

use crate::failure::{Context, Failure, Result, tolerate};
use crate::files::{self, make_directory};
use crate::{child, network};

const MODULES: &str = "/modules";
const ROOT_DISK: &str = "/dev/vda";
const ROOT_DISK_TIMEOUT_MILLIS: u32 = 5000;

pub(crate) fn set_up() -> Result {
    // Dispositions stay at their defaults, so that a child has only the mask to undo.
    child::block_all_signals().or_cannot("block", "signals")?;
    child::raise_fd_limit().or_cannot("raise", "RLIMIT_NOFILE")?;
    rustix::process::umask(Mode::empty());
    mount("devtmpfs", "/dev", MountFlags::NOSUID, c"")?;
    fill_standard_streams()?;
    load_modules()?;
    match fs::remove_file(NO_DISK_MARK) {
        Ok(()) => fs::remove_file("/init").or_cannot("remove", "/init")?,
        Err(_) => enter_root_disk()?,
    }
    mount_kernel_file_systems()?;
    make_directory("/tmp", 0o1777)?;
    make_directory("/run", 0o755)?;
    make_directory(files::AGENT_DIRECTORY, 0o755)?;
    open_to_all_users();
    for (path, target) in [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        tolerate(Errno::EXIST, rustix::fs::symlink(target, path)).or_cannot("make", path)?;
    }
    network::bring_up_loopback()
}

/// Lets any user ping and listen on any port, as in a container, and open the devices that udev
/// would open to them. A kernel may lack any of these.
fn open_to_all_users() {
    for device in ["/dev/fuse", "/dev/net/tun"] {
        let _ = rustix::fs::chmod(device, Mode::from_raw_mode(0o666));
    }
    let _ = fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647");
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
}

/// Without a console the standard streams are closed, and other fds would take their numbers.
fn fill_standard_streams() -> Result {
    loop {
        let null = files::open("/dev/null", OFlags::RDWR).or_cannot("open", "/dev/null")?;
        if null.as_raw_fd() > 2 {
            return Ok(());
        }
        let _stays_open = null.into_raw_fd();
    }
}

fn load_modules() -> Result {
    let mut names = match files::list(MODULES) {
        Err(Errno::NOENT) => return Ok(()),
        names => names.or_cannot("list", MODULES)?,
    };
    names.retain(|name| name.as_encoded_bytes().ends_with(b".ko"));
    names.sort_unstable();
    for name in names {
        let path = Path::new(MODULES).join(name);
        let file = files::open(&path, OFlags::RDONLY).or_cannot("open", &path)?;
        match rustix::system::finit_module(file, c"", 0) {
            // It is for a feature that this CPU lacks, or the kernel has it already.
            Err(Errno::NODEV | Errno::EXIST) => {}
            result => result.or_cannot("load", &path)?,
        }
        fs::remove_file(&path).or_cannot("remove", &path)?;
    }
    Ok(())
}

fn enter_root_disk() -> Result {
    let mut waited_millis = 0;
    while !Path::new(ROOT_DISK).exists() {
        if waited_millis == ROOT_DISK_TIMEOUT_MILLIS {
            let problem =
                "there is no /dev/vda: the kernel needs CONFIG_VIRTIO_MMIO and CONFIG_VIRTIO_BLK";
            return Err(Failure::new(Errno::NODEV, problem));
        }
        thread::sleep(Duration::from_millis(1));
        waited_millis += 1;
    }
    make_directory("/disk", 0o755)?;
    // Access times would make a clone write to its disk when it only reads. With `discard`,
    // the space of a deleted file goes back to the host.
    match rustix::mount::mount(ROOT_DISK, "/disk", "ext4", MountFlags::NOATIME, c"discard") {
        Err(Errno::NODEV) => return Err(Failure::missing_kernel_option("EXT4_FS")),
        result => result.or_cannot("mount", "/dev/vda as a writable ext4 file system")?,
    }
    switch_root("/disk").or_cannot("switch to", "the root disk")?;
    mount("devtmpfs", "/dev", MountFlags::NOSUID, c"")
}

/// Makes the mount at `path` the root. `pivot_root` does not work from an initramfs.
fn switch_root(path: &str) -> rustix::io::Result<()> {
    chdir(path)?;
    mount_move(".", "/")?;
    chroot(".")
}

fn mount_kernel_file_systems() -> Result {
    let programs = MountFlags::NOSUID | MountFlags::NODEV;
    let data = programs | MountFlags::NOEXEC;
    let devices = MountFlags::NOSUID | MountFlags::NOEXEC;
    mount("devpts", "/dev/pts", devices, c"gid=5,mode=620,ptmxmode=666")?;
    // A user namespace may mount proc only if some mount of it has nothing mounted over any of its
    // files, and /proc will have a mount on `boot_id`. The next mount hides this spare one.
    make_directory("/dev/shm", 0o755)?;
    mount("proc", "/dev/shm/proc", data, c"")?;
    mount("tmpfs", "/dev/shm", programs, c"mode=1777")?;
    mount("proc", "/proc", data, c"")?;
    mount("sysfs", "/sys", data, c"")?;
    // From Linux 6.0, without this option each command waits for RCU as it joins its cgroup.
    mount("cgroup2", "/sys/fs/cgroup", data, c"favordynmods")
        .or_else(|_| mount("cgroup2", "/sys/fs/cgroup", data, c""))
}

fn mount(file_system: &str, target: &str, flags: MountFlags, options: &CStr) -> Result {
    make_directory(target, 0o755)?;
    match rustix::mount::mount(file_system, target, file_system, flags, options) {
        Err(Errno::NODEV) => Err(Failure::missing_kernel_option(match file_system {
            "devtmpfs" => "DEVTMPFS",
            "devpts" => "UNIX98_PTYS",
            "proc" => "PROC_FS",
            "sysfs" => "SYSFS",
            "cgroup2" => "CGROUPS",
            _ => "TMPFS",
        })),
        result => result.or_cannot("mount", target),
    }
}
