//! A machine, and its life: resumed, paused and ended.

mod build;
mod devices;
mod full_disk;
mod rewind;
mod save;
mod snapshots;

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use calve_arch::cpu::CpuConfig;
use calve_arch::{Platform, Vcpu, Vm};
use calve_memory::Ram;
use calve_snapshot::{FilesInUse, HugePages, SnapshotId};

pub use self::save::{SaveHooks, SnapshotReport};
use crate::debug::{Debugging, GdbServer};
use crate::dirty_log::DirtyLog;
use crate::event_loop::EventLoop;
use crate::gate::Gate;
use crate::state::VmState;
use crate::sync::lock;
use crate::vcpu_thread::VcpuThread;
use crate::{Error, Exit, Result};

/// A virtual machine. It starts out paused, and dropping it ends it.
pub struct Machine {
    gate: Arc<Gate>,
    gdb_server: Option<GdbServer>,
    /// A vCPU's thread holds its lock while the gate is open.
    vcpus: Vec<Arc<Mutex<Vcpu>>>,
    dirty_log: DirtyLog,
    platform: Arc<Platform>,
    vm: Arc<Vm>,
    ram: Arc<Ram>,
    huge_pages: HugePages,
    /// The snapshot that it was restored from.
    origin: Option<SnapshotId>,
    debugging: Arc<Debugging>,
    files: FilesInUse,
}

impl Machine {
    /// Lets the guest run.
    pub fn resume(&mut self) -> Result<()> {
        match self.gate.open() {
            VmState::Created => {
                let started = self.start_threads().map_err(Error::during("start a thread"));
                // A guest that lacks a vCPU or its devices cannot run.
                started.inspect_err(|error| self.gate.end(Exit::Failed(error.to_string())))
            }
            VmState::Running | VmState::Paused => Ok(()),
            VmState::Ended(exit) => Err(Error::Ended(exit)),
        }
    }

    fn start_threads(&self) -> io::Result<()> {
        for (index, vcpu) in self.vcpus.iter().enumerate() {
            let thread = VcpuThread {
                index,
                ram: self.ram.clone(),
                platform: self.platform.clone(),
                debugging: self.debugging.clone(),
            };
            let vcpu = vcpu.clone();
            let work = move |gate: &Gate| thread.run(&mut lock(&vcpu), gate);
            self.gate.spawn(format!("vcpu{index}"), Some(index), work)?;
        }
        let mut events = EventLoop::new(&self.platform)?;
        self.gate.spawn("events".into(), None, move |gate| events.run(gate))
    }

    /// Stops the vCPUs, and the devices once they have finished their requests.
    pub fn pause(&mut self) -> Result<()> {
        self.gate.close();
        self.quiesce_devices();
        match self.try_wait() {
            Some(exit) => Err(Error::Ended(exit)),
            None => Ok(()),
        }
    }

    /// Whether the guest is running: resumed, and neither paused nor ended since.
    pub fn is_running(&self) -> bool {
        self.gate.is_open()
    }

    /// Waits for the machine to end. A paused machine never does.
    pub fn wait(&self) -> Exit {
        self.gate.wait_for_exit()
    }

    /// Why the machine ended, if it has.
    pub fn try_wait(&self) -> Option<Exit> {
        self.gate.exit()
    }

    /// An fd to poll, which becomes readable when the machine ends. Do not read from it.
    pub fn exit_fd(&self) -> BorrowedFd<'_> {
        self.gate.exit_fd()
    }

    /// If a vCPU's crash has ended the machine, that vCPU's registers and where it was.
    pub fn crash_report(&self) -> Option<String> {
        self.debugging.crash_report(&self.vcpus, &self.ram)
    }

    /// The number of vCPUs.
    pub fn vcpus(&self) -> u8 {
        self.vm.board().vcpus
    }

    /// The size of RAM.
    pub fn memory_mib(&self) -> u64 {
        self.vm.board().memory_mib()
    }

    /// The size of the host's pages under RAM.
    pub fn huge_pages(&self) -> HugePages {
        self.huge_pages
    }

    /// How its CPU was configured, and whether its cores have two threads.
    pub fn cpu_config(&self) -> (&CpuConfig, bool) {
        self.vm.cpu_config()
    }

    /// Waits for the devices' requests in flight. They start no others until a pause has ended.
    fn quiesce_devices(&self) {
        for device in self.platform.devices() {
            device.quiesce();
        }
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.gate.join();
        self.quiesce_devices();
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Machine").field("board", self.vm.board()).finish_non_exhaustive()
    }
}
