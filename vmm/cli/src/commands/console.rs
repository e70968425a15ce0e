//! `calve run --kernel` with no sandbox: a VM in this process, which jails itself, with its console
//! on the terminal.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use calve_devices::virtio::VsockConnector;
use calve_supervisor::{ConsoleJail, GdbSocket};
use calve_vm::{BootConfig, Exit, Host, Machine, Resource, Source, VmConfig};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::console_devices::limits;
use super::run::Args;
use crate::process::report;
use crate::tail::Tail;
use crate::{seccomp, status, terminal};

pub(super) fn run(args: &Args, kernel: &Path) -> Result<u8> {
    let mut vm = VmConfig::new(Source::Boot(boot_config(args, kernel)?));
    let host = Host::open()?;
    let (devices, _vsock_name) = args.devices.open()?;
    let (debug, gdb_socket) = args.sandbox.debug.open()?;
    vm.devices = devices;
    vm.debug = debug;
    vm.has_exit_ports = true;

    let mut _jail = None;
    if !args.sandbox.no_jail {
        let limits = limits(args.cpus, args.mem, &vm.devices);
        let gdb = gdb_socket.as_ref().map(GdbSocket::path);
        let (jail, warnings) = ConsoleJail::enter(limits, args.devices.vsock.as_deref(), gdb)?;
        warnings.iter().for_each(report);
        // The process outside removes it, and the jail keeps no handle to the host's files.
        drop(gdb_socket);
        let jail = Arc::new(jail);
        for device in &mut vm.devices {
            if let Resource::Vsock(socket) = &mut device.resource {
                let jail = jail.clone();
                socket.connector = Some(VsockConnector(Box::new(move |port| jail.connect(port))));
            }
        }
        _jail = Some(Jail(jail));
    }
    seccomp::install()?;

    vm.console = terminal::console().context("cannot attach the console")?;
    let (tail, pipe) = Tail::start().context("cannot attach the console")?;
    vm.console.output = Some(pipe.into());
    let mut machine = Machine::new(&host, vm).with_context(|| format!("cannot boot {kernel:?}"))?;
    if terminal::is_taken() {
        report("Ctrl-A x quits");
    }
    machine.resume()?;
    let exit = wait(&machine, args.command.timeout)?;
    conclude(machine, exit, tail)
}

fn boot_config(args: &Args, kernel: &Path) -> Result<BootConfig> {
    let mut config = if args.firmware.is_some() {
        BootConfig::firmware(open("firmware", kernel)?)
    } else {
        let mut config = BootConfig::kernel(open("kernel", kernel)?);
        let root = args.devices.root_arguments().filter(|_| args.devices.initrd.is_none());
        // The user's arguments come last, so that they win.
        for argument in root.into_iter().chain(args.append.iter().map(String::as_str)) {
            config.command_line += &format!(" {argument}");
        }
        config
    };
    if let Some(path) = &args.devices.initrd {
        config.initrd = Some(open("initrd", path)?.into());
    }
    config.vcpus = args.cpus;
    config.memory_mib = args.mem;
    config.cpu.baseline = args.cpu;
    config.has_pci = args.devices.pci;
    Ok(config)
}

/// Dropping it frees the names of the VM's sockets.
struct Jail(Arc<ConsoleJail>);

impl Drop for Jail {
    fn drop(&mut self) {
        self.0.remove_sockets();
    }
}

/// Returns `None` if the time limit passes first.
fn wait(machine: &Machine, limit: Option<Duration>) -> Result<Option<Exit>> {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    let mut end = [PollFd::from_borrowed_fd(machine.exit_fd(), PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut end, limit.as_ref())).context("cannot wait")?;
    Ok(machine.try_wait())
}

/// Reports how the machine ended, after all of its guest's output, and returns the status.
fn conclude(machine: Machine, exit: Option<Exit>, tail: Tail) -> Result<u8> {
    let crash = machine.crash_report();
    drop(machine);
    // A reader that has stalled must not hold up a time limit.
    let timeout = if exit.is_some() { Duration::MAX } else { Duration::from_secs(1) };
    let tail = tail.finish(timeout).context("cannot write the console to standard output")?;
    if !tail.is_empty() && matches!(exit, None | Some(Exit::Panic | Exit::TripleFault)) {
        report(format_args!("the console ended with:\n{tail}"));
    }
    crash.iter().for_each(report);
    let Some(exit) = exit else {
        report(calve_sandbox::Error::TimedOut);
        return Ok(status::TIMED_OUT);
    };
    report(&exit);
    Ok(status::of_exit(&exit))
}

fn open(what: &str, path: &Path) -> Result<File> {
    // Opening a FIFO would wait for a writer.
    let is_special = path.metadata().is_ok_and(|stat| !stat.is_file());
    ensure!(!is_special, "the {what} {path:?} is not a regular file");
    File::open(path).with_context(|| format!("cannot open the {what} {path:?}"))
}
