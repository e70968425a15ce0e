//! What a sandbox uses of the host, as its supervisor reports it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The wire form of `calve_sandbox::Usage`, which describes the fields.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Usage {
    pub cpu_time: Duration,
    pub memory_bytes: u64,
    pub shared_memory_bytes: u64,
    pub disk_bytes: u64,
    pub traffic: Traffic,
}

/// What has passed through the devices. The worker counts it, so it is only ever shown.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Traffic {
    pub disk_read_bytes: u64,
    pub disk_written_bytes: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}
