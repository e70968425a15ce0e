//! Boots, saves and restores the Linux guest through Firecracker's API or Cloud Hypervisor's.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use calve_harness::{Snapshot, TIMEOUT, Vm};
use calve_probe::Probe;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::job::{Job, Worker};
use super::setup::{Program, Setup};
use crate::subject::check;

/// Cloud Hypervisor takes input from a terminal or a socket, and not from a pipe. Its snapshot
/// holds this path, which is relative so that each clone has its own.
const SERIAL_SOCKET: &str = "serial";

/// From Firecracker's default command line. Without it, Linux waits half a second for its keyboard.
const NO_KEYBOARD_PROBE: &str = "i8042.noaux i8042.nomux i8042.dumbkbd";

#[derive(Clone, Copy)]
pub(super) enum Api {
    Firecracker,
    CloudHypervisor,
}

/// A VMM's process, whose guest runs `worker.py` on the serial console. Dropping it kills it.
pub(super) struct Guest {
    api: Api,
    pub(super) vm: Vm,
    /// Without it, the console is the VMM's standard streams.
    serial: Option<Probe<UnixStream, UnixStream>>,
    sockets: TempDir,
}

impl Guest {
    /// Makes a directory for a guest's sockets, which is no part of the time to start it.
    pub(super) fn prepare(program: &Program) -> Result<TempDir> {
        Ok(TempDir::new_in(&program.directory)?)
    }

    pub(super) fn spawn(program: &Program, api: Api, sockets: TempDir) -> Result<Self> {
        let (mut command, socket) = (Command::new(&program.path), sockets.path().join("api"));
        match api {
            Api::Firecracker => command.arg("--api-sock"),
            Api::CloudHypervisor => command.current_dir(&sockets).arg("--api-socket"),
        };
        Ok(Self { api, vm: Vm::spawn(command.arg(&socket), &socket)?, serial: None, sockets })
    }

    /// Returns once the worker has given its first answer.
    pub(super) fn boot(&mut self, setup: &Setup, worker: Worker, memory_mib: u64) -> Result<()> {
        let arguments = |own: &str| {
            let init = format!("init=/usr/bin/python3 -- /worker.py console {}", worker.name());
            format!("console=ttyS0 quiet reboot=k panic=-1 {NO_KEYBOARD_PROBE} {own} {init}")
        };
        let (vm, kernel, disk) = (&mut self.vm, setup.vmlinux(), setup.disk());
        match self.api {
            Api::Firecracker => {
                vm.put("/machine-config", json!({"vcpu_count": 1, "mem_size_mib": memory_mib}))?;
                let source =
                    json!({"kernel_image_path": kernel, "boot_args": arguments("pci=off")});
                vm.put("/boot-source", source)?;
                let drive = json!({
                    "drive_id": "root",
                    "path_on_host": disk,
                    "is_root_device": true,
                    "is_read_only": true,
                });
                vm.put("/drives/root", drive)?;
                vm.start()?;
            }
            Api::CloudHypervisor => {
                let config = json!({
                    "cpus": {"boot_vcpus": 1, "max_vcpus": 1},
                    "memory": {"size": memory_mib << 20},
                    "payload": {"kernel": kernel, "cmdline": arguments("root=/dev/vda ro")},
                    "disks": [{"path": disk, "readonly": true, "image_type": "Raw"}],
                    "serial": {"mode": "Socket", "socket": SERIAL_SOCKET},
                    "console": {"mode": "Off"},
                });
                vm.put("/api/v1/vm.create", config)?;
                vm.put("/api/v1/vm.boot", Value::Null)?;
                self.connect_serial()?;
            }
        }
        check("boot", self.answer()?, 0)
    }

    /// Pauses the guest for good, and saves it in a new directory.
    pub(super) fn save(&mut self, directory: &Path) -> Result<()> {
        fs::create_dir(directory)?;
        match self.api {
            Api::Firecracker => {
                self.vm.pause()?;
                self.vm.save(&Snapshot::in_directory(directory))
            }
            Api::CloudHypervisor => {
                self.vm.put("/api/v1/vm.pause", Value::Null)?;
                self.vm.put("/api/v1/vm.snapshot", json!({"destination_url": url(directory)}))
            }
        }
    }

    /// Each VMM maps the snapshot's memory copy-on-write.
    pub(super) fn restore(&mut self, directory: &Path) -> Result<()> {
        match self.api {
            Api::Firecracker => self.vm.load(&Snapshot::in_directory(directory)),
            Api::CloudHypervisor => {
                let restore = json!({
                    "source_url": url(directory),
                    "memory_restore_mode": "CopyOnWrite",
                    "resume": true,
                });
                self.vm.put("/api/v1/vm.restore", restore)?;
                self.connect_serial()
            }
        }
    }

    pub(super) fn ask(&mut self, job: Job) -> Result<u64> {
        match &mut self.serial {
            Some(serial) => serial.send(job.name())?,
            None => self.vm.probe().send(job.name())?,
        }
        self.answer().with_context(|| format!("`{}`", job.name()))
    }

    fn answer(&mut self) -> Result<u64> {
        let Some(serial) = &mut self.serial else { return self.vm.answer() };
        serial.answer().with_context(|| self.vm.stderr().unwrap_or_default())
    }

    fn connect_serial(&mut self) -> Result<()> {
        let stream = UnixStream::connect(self.sockets.path().join(SERIAL_SOCKET))
            .context("cannot connect to the serial port")?;
        self.serial.insert(Probe::new(stream.try_clone()?, stream)).set_timeout(TIMEOUT);
        Ok(())
    }
}

fn url(directory: &Path) -> String {
    format!("file://{}", directory.display())
}
