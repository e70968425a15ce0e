//! Counts and limits what passes through the devices, and pauses the guest for a full disk.

use std::time::Duration;

use calve_protocol::Result;
use calve_protocol::settings::Limits;
use calve_protocol::usage::Traffic;
use calve_protocol::worker::Event;
use calve_vm::{DeviceConfig, Machine, TokenBucket};

pub(crate) fn count_traffic(machine: &Machine) -> Traffic {
    let mut traffic = Traffic::default();
    for (config, counters) in machine.device_counters() {
        let bytes = (counters.to_guest.bytes, counters.from_guest.bytes);
        if let DeviceConfig::Drive(_) = config {
            (traffic.disk_read_bytes, traffic.disk_written_bytes) = bytes;
        } else if let DeviceConfig::Net(_) = config {
            (traffic.received_bytes, traffic.sent_bytes) = bytes;
        }
    }
    traffic
}

/// Gives the devices exactly these rates. A clone's come with those of its snapshot.
pub(crate) fn limit_rates(machine: &mut Machine, limits: Limits) -> Result<()> {
    let bucket = |rate: Option<u64>| Some(TokenBucket::new(rate?, Duration::from_secs(1)));
    for old in machine.devices() {
        let mut new = old.clone();
        if let DeviceConfig::Drive(drive) = &mut new {
            drive.rate_limit.bytes = bucket(limits.disk_rate);
            drive.rate_limit.operations = bucket(limits.disk_iops);
        } else if let DeviceConfig::Net(net) = &mut new {
            net.receive_limit.bytes = bucket(limits.network_rate);
            net.transmit_limit.bytes = bucket(limits.network_rate);
        }
        if new != old {
            machine.update_device(&new)?;
        }
    }
    Ok(())
}

/// The pause of a guest whose writes wait for space on the host.
#[derive(Default)]
pub(crate) struct SpaceWait {
    has_paused: bool,
}

impl SpaceWait {
    /// Tries the writes again, and lets the guest run only if none is left.
    pub(crate) fn retry(&mut self, machine: &mut Machine) -> Result<Event> {
        if machine.waits_for_space() {
            self.has_paused |= machine.is_running();
            machine.pause_and_retry_writes()?;
        }
        let waits_for_space = machine.waits_for_space();
        if !waits_for_space && std::mem::take(&mut self.has_paused) {
            machine.resume()?;
        }
        Ok(Event::Retried { waits_for_space })
    }
}
