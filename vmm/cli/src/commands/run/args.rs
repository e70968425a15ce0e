//! The command line of `calve run`, which sandboxes and console VMs share.

use std::ffi::OsString;
use std::path::PathBuf;

use calve_sandbox::CpuFeatures;
use calve_vm::MAX_VCPUS;

use crate::commands::console_devices::DeviceArgs;
use crate::commands::cpu::parse_baseline;
use crate::flags::{CommandFlags, SandboxFlags};
use crate::foreground::{InputFlags, StatusFlag};
use crate::help;
use crate::pull_flag::PullWhen;
use calve_store::units;

/// Run a command in a new sandbox, or boot a kernel on this terminal
#[derive(clap::Args)]
#[command(mut_arg("status_file", |flag| flag.conflicts_with("detach")))]
#[command(after_help = "\
A sandbox is a jailed microVM. It is removed when its command ends, unless you give --detach.
A Linux --kernel with no root file system gets a read-only view of the host's programs.

A console VM has no command, and its serial console is on this terminal; Ctrl-A x quits. You get one
with --firmware, a --kernel that is not Linux, or any of --initrd, --disk, --tap, --vsock and --pci.

Exit status:
  The command's own status, or 0 if a console VM powers off. Otherwise:
  120  The guest rebooted                       124  The --timeout expired
  121  The guest triple-faulted                 125  calve itself failed
  122  The guest's kernel panicked              126  The command cannot be executed
  123  The guest powered off mid-command        127  The command was not found

Examples:
  calve run --rootfs ./py -- python3 -V
  calve run --image python:3.13-slim --net user -t -- bash
  calve run -d --name warm --rootfs ./py --mem 512M -- python3 /srv/worker.py
  calve run --kernel bzImage --share .:/src --timeout 60s -- /src/selftest
  calve run --kernel bzImage --initrd initrd.cpio --append quiet --mem 1G --cpus 2
  calve run --kernel bzImage --disk root.ext4 --tap tap0 --vsock ./v.sock
  calve run --firmware /usr/share/seabios/bios-microvm.bin --disk distro.raw")]
pub(crate) struct Args {
    /// The program to run, and its arguments [default: the image's command, or else a shell]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub(crate) argv: Vec<OsString>,

    /// The root file system: a directory, ext4 image, tar or `docker save` archive, or OCI layout
    #[arg(long, help_heading = help::BOOT, value_name = "PATH", conflicts_with = "image")]
    pub(crate) rootfs: Option<PathBuf>,
    /// An image that this host has, or else one from a container registry, such as python:3.13-slim
    #[arg(long, help_heading = help::BOOT, value_name = "REFERENCE")]
    pub(crate) image: Option<String>,
    /// When to ask the image's registry [default: missing]
    #[arg(long, help_heading = help::BOOT, value_name = "WHEN", requires = "image")]
    pub(crate) pull: Option<PullWhen>,
    /// A bzImage or ELF kernel [default: what `calve kernel path` prints]
    #[arg(long, help_heading = help::BOOT, value_name = "FILE")]
    pub(crate) kernel: Option<PathBuf>,
    /// The kernel's modules [default: in its build tree, beside it, or else the host's]
    #[arg(long, help_heading = help::BOOT, value_name = "DIR")]
    pub(crate) modules: Option<PathBuf>,
    /// Add to the kernel's command line
    #[arg(long, help_heading = help::BOOT, value_name = "ARGS", allow_hyphen_values = true)]
    pub(crate) append: Vec<String>,
    /// Boot a ROM image such as SeaBIOS in a console VM, and let it boot a --disk
    #[arg(long, help_heading = help::BOOT, value_name = "FILE")]
    #[arg(conflicts_with_all = ["rootfs", "image", "kernel", "initrd", "append"])]
    pub(crate) firmware: Option<PathBuf>,

    /// The guest's RAM, such as 512M or 2G
    #[arg(long, help_heading = help::MACHINE, value_name = "SIZE", default_value = "512M")]
    #[arg(short, alias = "memory", value_parser = units::parse_mib)]
    pub(crate) mem: u64,
    /// How much the guest can write to its root disk, besides its image [default: 8G]
    #[arg(long, help_heading = help::MACHINE, value_name = "SIZE", value_parser = units::parse_mib)]
    pub(crate) disk_size: Option<u64>,
    /// The number of vCPUs
    #[arg(long, help_heading = help::MACHINE, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_VCPUS)))]
    pub(crate) cpus: u8,
    /// Limit the CPU's features, so that snapshots run on other hosts: a level such as x86-64-v3,
    /// with any extra features after commas, or a file from `calve cpu` [default: this host's]
    #[arg(long, help_heading = help::MACHINE, value_name = "BASELINE")]
    #[arg(value_parser = parse_baseline)]
    pub(crate) cpu: Option<CpuFeatures>,

    /// Run this program in place of the image's entry point and command; '' leaves it with none
    #[arg(long, help_heading = help::COMMAND, value_name = "PROGRAM")]
    pub(crate) entrypoint: Option<OsString>,
    /// Give the command a terminal
    #[arg(short, long, help_heading = help::COMMAND, conflicts_with = "detach")]
    pub(crate) tty: bool,
    #[command(flatten)]
    pub(crate) command: CommandFlags,
    #[command(flatten)]
    pub(crate) input: InputFlags,
    #[command(flatten)]
    pub(crate) status: StatusFlag,
    #[command(flatten)]
    pub(crate) sandbox: SandboxFlags,
    /// Remove the sandbox when its command ends, which is the default
    #[arg(long, help_heading = help::SANDBOX)]
    pub(crate) rm: bool,
    /// Show the guest kernel's messages on standard error
    #[arg(long, help_heading = help::DEBUGGING, conflicts_with = "detach")]
    pub(crate) console: bool,
    #[command(flatten)]
    pub(crate) devices: DeviceArgs,
}
