//! What a guest uses, as its own kernel sees it.

use std::time::Instant;

use calve_wire::kind;

use crate::request::request;
use crate::{Agent, Result};

/// A guest's figures for its memory and its root file system, in bytes. It can make them up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// The RAM that its kernel manages: `MemTotal`.
    pub memory_total: u64,
    /// The RAM that holds nothing: `MemFree`.
    pub memory_free: u64,
    /// The RAM that programs could still get: `MemAvailable`.
    pub memory_available: u64,
    /// Its page cache, with the files of any tmpfs.
    pub memory_cached: u64,
    /// The size of the root file system.
    pub disk_total: u64,
    /// How much of that is in use.
    pub disk_used: u64,
    /// How much more any user can write.
    pub disk_available: u64,
    /// How many processes it has killed for lack of memory since it booted, if its kernel counts.
    pub oom_kills: Option<u64>,
}

impl Agent {
    /// The guest's figures. The agent answers even while the workload is frozen.
    pub fn usage(&self, deadline: Option<Instant>) -> Result<Usage> {
        let mut connection = self.connector.open(request(kind::USAGE), deadline)?;
        let (_version, mut fields) = connection
            .await_done_with_fields(deadline)
            .map_err(|error| error.or_too_old("report its usage"))?;
        Ok(Usage {
            memory_total: fields.u64()?,
            memory_free: fields.u64()?,
            memory_available: fields.u64()?,
            memory_cached: fields.u64()?,
            disk_total: fields.u64()?,
            disk_used: fields.u64()?,
            disk_available: fields.u64()?,
            oom_kills: fields.flag()?.then_some(fields.u64()?),
        })
    }

    /// Syncs the root file system and discards its free blocks. It fails if the root is not a disk
    /// that takes discards.
    pub fn trim(&self, deadline: Option<Instant>) -> Result<()> {
        let trimmed = self.connector.call(request(kind::TRIM), deadline);
        trimmed.map_err(|error| error.or_too_old("trim its disk"))
    }
}
