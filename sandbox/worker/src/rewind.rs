//! Rolls the VM back in place, to the saved state that it was restored from.

use std::io::{self, PipeWriter};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Instant;

use calve_agent::{Agent, Identity, RandomState};
use calve_devices::virtio::{Link, VsockHost};
use calve_protocol::launch::{RestoreSpec, VmSource};
use calve_protocol::manifest::{Manifest, NetworkKind};
use calve_protocol::settings::Limits;
use calve_protocol::stop::WorkerExit;
use calve_protocol::takeover::{Rewind, Rewound};
use calve_protocol::{During, Error, Fd, Result};
use calve_vm::{DebugFds, Machine};

use crate::exit::exit;
use crate::fds::VmFds;
use crate::save::FREEZE_TIMEOUT;
use crate::usage;
use crate::vm::{self, Resources};

const DUPLICATING: &str = "duplicate an fd";

/// What the VM's devices were built from, so that they can be built again.
pub(crate) struct Rewinder<'a> {
    manifest: &'a Manifest,
    origin: RestoreSpec,
    console: PipeWriter,
    vsock: UnixListener,
    disk_full: Option<PipeWriter>,
}

impl<'a> Rewinder<'a> {
    /// There is none for a guest with a network or shares, whose state is partly in other processes.
    pub(crate) fn new(manifest: &'a Manifest, source: &VmSource, fds: &VmFds) -> Option<Self> {
        let VmSource::Restore(origin @ RestoreSpec { is_saved_state: true, .. }) = source else {
            return None;
        };
        let has_network = manifest.network != NetworkKind::None || fds.link.is_some();
        if has_network || !manifest.shares.is_empty() {
            return None;
        }
        Some(Self {
            manifest,
            origin: origin.clone(),
            console: fds.console.try_clone().ok()?,
            vsock: fds.vsock.try_clone().ok()?,
            disk_full: fds.disk_full.as_ref().map(PipeWriter::try_clone).transpose().ok()?,
        })
    }

    /// If it returns an error, the guest is as it was or the machine has ended.
    pub(crate) fn rewind(
        &self,
        machine: &mut Machine,
        request: Rewind,
        overlay: Option<Fd>,
        limits: Limits,
        has_nested_paging: bool,
    ) -> Result<Rewound> {
        let resources = self.resources(overlay).during(|| DUPLICATING)?;
        let alarm = self.disk_full.as_ref().map(PipeWriter::try_clone).transpose();
        let alarm = alarm.during(|| DUPLICATING)?;
        let source = VmSource::Restore(self.origin.clone());
        let config = vm::describe(self.manifest, source, None, resources)?;
        if !machine.rewind(config, has_nested_paging)? {
            return Ok(None);
        }
        if let Some(alarm) = alarm {
            machine.hold_writes_when_full(alarm);
        }
        match usage::limit_rates(machine, limits).and_then(|()| resume(machine, request)) {
            Ok(warnings) => Ok(Some(warnings)),
            // No client may reach a guest that has not been reseeded.
            Err(error) => exit(WorkerExit::Failed(error.into())),
        }
    }

    fn resources(&self, overlay: Option<Fd>) -> io::Result<Resources> {
        Ok(Resources {
            console: self.console.try_clone()?,
            vsock: self.vsock.try_clone()?,
            overlay: overlay.map(Fd::into_file).transpose()?,
            link: Link::Unplugged,
            shares: Vec::new(),
            debug: DebugFds::default(),
        })
    }
}

/// Reseeds and thaws the guest, and only then lets clients in. Returns its warnings.
fn resume(machine: &mut Machine, request: Rewind) -> Result<Vec<String>> {
    let Rewind { hostname, message, keeps_random_state, socket_pair: [own, devices], .. } = request;
    let stream = |fd: Fd| fd.into_file().map(|file| UnixStream::from(OwnedFd::from(file)));
    let devices = stream(devices).during(|| DUPLICATING)?;
    machine.with_vsock_host(|host| host.reserve_for(devices))?;
    machine.resume()?;

    let identity = Identity { hostname, message: message.into(), ..Identity::default() };
    let random_state = if keeps_random_state { RandomState::Kept } else { RandomState::Fresh };
    let identified = Agent::new(move || stream(own.clone()))
        .resume(&identity, random_state, Some(Instant::now() + FREEZE_TIMEOUT))
        .map_err(|cause| Error::Agent { operation: "reseed the guest", cause })?;
    machine.with_vsock_host(VsockHost::admit_all)?;
    Ok(identified.warnings)
}
