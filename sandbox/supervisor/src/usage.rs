//! Measures what a sandbox uses. Apart from the devices' traffic, the figures are the kernel's.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use calve_protocol::usage::{Traffic, Usage};
use calve_protocol::worker::{Event, Task};
use calve_protocol::{During, Error, Result, lock};

use crate::running::Running;

/// The unit of the times in `/proc`, which is the same on every architecture that has KVM.
const TICK: Duration = Duration::from_millis(10);

pub(crate) fn measure(running: &Running<'_>) -> Result<Usage> {
    let traffic = traffic(running)?;
    let read = |file| fs::read_to_string(format!("/proc/{}/{file}", running.worker.id()));
    let measure = || {
        let status = read("status")?;
        let bytes = |name| bytes_in_status(&status, name).unwrap_or(0);
        let overlay = lock(&running.overlay).as_ref().map(fs::File::metadata).transpose()?;
        io::Result::Ok(Usage {
            cpu_time: cpu_time(&read("stat")?).ok_or(ErrorKind::InvalidData)?,
            memory_bytes: bytes("RssAnon:") + bytes("VmSwap:"),
            shared_memory_bytes: bytes("RssFile:") + bytes("RssShmem:"),
            disk_bytes: overlay.map_or(0, |overlay| overlay.blocks() * 512),
            traffic,
        })
    };
    measure().during(|| "measure the sandbox's VMM")
}

/// While the worker has a long task, such as a snapshot, its last answer has to do.
fn traffic(running: &Running<'_>) -> Result<Traffic> {
    let mut known = lock(&running.traffic);
    if let Ok(tasks) = running.tasks.try_lock() {
        let Event::Traffic(traffic) = running.ask(&tasks, &Task::CountTraffic)? else {
            return Err(Error::UnexpectedAnswer);
        };
        *known = traffic;
    }
    Ok(*known)
}

/// The sum of `utime`, which includes the guest's time, and `stime`. The process chooses the name
/// that comes before them.
fn cpu_time(stat: &str) -> Option<Duration> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    let mut next = || fields.next()?.parse::<u64>().ok();
    let ticks = next()?.checked_add(next()?)?;
    Some(Duration::from_millis(ticks.checked_mul(TICK.as_millis() as u64)?))
}

fn bytes_in_status(status: &str, name: &str) -> Option<u64> {
    let kib = status.lines().find_map(|line| line.strip_prefix(name))?.strip_suffix("kB")?;
    kib.trim().parse::<u64>().ok()?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_other_fields() {
        let stat = "7 (a) S 1 2 (b) S 1 7 7 0 -1 4194560 90 0 0 0 150 25 3 4 20 0 3 0 1000";
        assert_eq!(cpu_time(stat), Some(Duration::from_millis(1750)));
    }
}
