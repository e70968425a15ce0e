//! Returns a restored machine to its snapshot in place, so that KVM's mappings stay warm.
//!
//! Only the VM, the vCPUs and the mapping of RAM are kept. The devices and the threads are built
//! anew, as in any restore.

use std::io;
use std::sync::Arc;

use calve_arch::{Platform, PlatformConfig, Slot};
use calve_devices::virtio::{AnyBackend, Virtio, VsockHost};
use calve_memory::PageSet;

use super::Machine;
use super::build::match_devices;
use crate::gate::Gate;
use crate::sync::lock;
use crate::{Error, Exit, Result, Snapshot, Source, VmConfig, backends};

/// The pages that are copied back stay private, and are copied again each time. Past this many, a
/// new machine is about as fast, and gives them back to the host.
const MAX_PAGES: u64 = 16_384;

/// All that a rewind needs and that can be had without changing the machine.
struct Parts {
    snapshot: Snapshot,
    backends: Vec<(AnyBackend, Slot)>,
    platform: PlatformConfig,
    changed: PageSet,
    gate: Arc<Gate>,
}

impl Machine {
    /// Puts a running machine back as [`Self::new`] left it, paused. `config` names the same
    /// snapshot, with a new overlay. The caller finds out whether the host `has_nested_paging`.
    ///
    /// It returns false if a new machine is the better way. Then, and after most errors, the guest
    /// runs on. After any other error the machine has ended.
    pub fn rewind(&mut self, config: VmConfig, has_nested_paging: bool) -> Result<bool> {
        if !self.is_running() || !self.platform.can_be_unplugged() || self.gdb_server.is_some() {
            return Ok(false);
        }
        self.pause()?;
        match self.prepare_rewind(config) {
            Ok(Some(parts)) => self.replace_state(parts, has_nested_paging).map(|()| true),
            declined => self.resume().and(declined).map(|_| false),
        }
    }

    /// Runs `change` on the host's side of its vsock device.
    pub fn with_vsock_host(
        &self,
        change: impl FnOnce(&mut VsockHost) -> io::Result<()>,
    ) -> Result<()> {
        let mut change = Some(change);
        let mut devices = self.platform.virtio().iter();
        let changed =
            devices.find_map(|it| it.with_vsock_host(|host| Some(change.take()?(host)))?);
        let changed = changed.unwrap_or_else(|| Err(io::ErrorKind::NotFound.into()));
        changed.map_err(Error::during("watch the vsock device's sockets"))
    }

    fn prepare_rewind(&mut self, config: VmConfig) -> Result<Option<Parts>> {
        let VmConfig { source, devices, console, has_exit_ports, boot_timer, metadata, .. } =
            config;
        let snapshot = match source {
            Source::Restore(snapshot) if self.origin == Some(snapshot.info.id) => snapshot,
            _ => return Ok(None),
        };
        let mut changed = self.dirty_log.peek_since_checkpoint(&self.ram)?;
        changed.merge(&self.ram.changed_by_freeing(&self.pages_of_devices(Virtio::freed_pages)));
        if changed.count() > MAX_PAGES || self.waits_for_space() {
            return Ok(None);
        }
        let mut backends = Vec::new();
        for (device, saved) in
            match_devices(&snapshot, devices)?.into_iter().zip(&snapshot.platform.virtio)
        {
            let backend =
                backends::build(device, &self.vm, metadata.as_ref(), Some(&saved.backend))?;
            backends.push((backend, Slot { address: saved.address, irq: saved.irq }));
        }
        let platform = PlatformConfig {
            spare_slots: Vec::new(),
            console_input: console.input,
            console_output: console.output,
            console_rules: console.rules,
            boot_timer,
            has_exit_ports,
            has_pci: false,
        };
        let gate = Gate::new().map_err(Error::during("create an eventfd"))?;
        Ok(Some(Parts { snapshot, backends, platform, changed, gate }))
    }

    /// The machine counts as ended from the first step to the last, so it never runs half restored.
    #[allow(unsafe_code)]
    fn replace_state(&mut self, parts: Parts, has_nested_paging: bool) -> Result<()> {
        let Parts { snapshot, backends, platform, changed, gate } = parts;
        self.gate.end(Exit::Failed("it could not be rolled back in place".into()));
        self.gate.join();
        self.platform.unplug(&self.vm)?;
        // SAFETY: The vCPUs' threads have ended, and the devices were quiesced by the pause.
        unsafe { self.ram.revert(&changed) }?;
        if !has_nested_paging {
            self.vm.forget_shadow_pages()?;
        } else if !self.dirty_log.has_checkpoint() {
            // From here on the log tells what has changed, and the page map need not be read.
            self.dirty_log.set_checkpoint()?;
        }
        let mut locks: Vec<_> = self.vcpus.iter().map(|vcpu| lock(vcpu)).collect();
        self.vm.rewind(&snapshot.vm, &mut Vec::from_iter(locks.iter_mut().map(|it| &mut **it)))?;
        drop(locks);
        let saved = Some(&snapshot.platform);
        self.platform = Arc::new(Platform::new(&self.vm, platform, backends, saved)?);
        self.dirty_log.rewind(self.platform.clone());
        self.gate = gate;
        Ok(())
    }
}
