//! Counts what has passed between the guest and its users, so that an idle one can be told.

use calve_protocol::control::Activity;
use calve_vm::{DeviceConfig, Machine};

/// `own_connections` are those to the agent that the worker itself keeps open.
pub(crate) fn measure(machine: &Machine, own_connections: u64) -> Activity {
    let mut activity = Activity::default();
    for (config, counters) in machine.device_counters() {
        if let DeviceConfig::Vsock(_) | DeviceConfig::Net(_) = config {
            activity.packets += counters.to_guest.operations + counters.from_guest.operations;
            activity.connections += counters.connections_opened - counters.connections_closed;
        }
    }
    activity.connections = activity.connections.saturating_sub(own_connections);
    activity
}
