//! Finds out from the kernel's log whether its out-of-memory killer ended a command.
//!
//! The log is read only after a suspicious exit. The kernel writes its line before the victim can
//! exit, and it needs no memory controller, which a kernel may lack.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::Pid;

use crate::text::{parse_decimal, split};
use crate::{fd, files, usage};

/// How many victims are remembered until an exit is put down to them.
const MAX_VICTIMS: usize = 64;
/// A read of the log fails unless a whole record fits.
const MAX_RECORD_BYTES: usize = 8 << 10;

#[derive(Default)]
pub(crate) struct OomKills {
    log: Option<File>,
    victims: Vec<i32>,
}

impl OomKills {
    /// Whether the killer ended this process or, if it exited as a shell does when its child is
    /// killed, a process that started after it.
    pub(crate) fn explain(&mut self, pid: Pid, status: ExitStatus) -> bool {
        let was_killed = status.signal() == Some(libc::SIGKILL);
        if !was_killed && status.code() != Some(128 + libc::SIGKILL) {
            return false;
        }
        self.read_log();
        let pid = pid.as_raw_nonzero().get();
        let latest = if was_killed { pid } else { latest_pid().unwrap_or(pid) };
        let count = self.victims.len();
        self.victims.retain(|&victim| !is_within(victim, pid, latest));
        self.victims.len() < count
    }

    fn read_log(&mut self) {
        if self.log.is_none() && usage::oom_kills() != Some(0) {
            self.log = files::open("/dev/kmsg", OFlags::RDONLY | OFlags::NONBLOCK).ok();
        }
        let Some(log) = &self.log else { return };
        let mut record = Vec::new();
        // `EPIPE` says that earlier records were overwritten.
        while let Ok(1..) | Err(Errno::PIPE) = fd::read_into(log, &mut record, MAX_RECORD_BYTES) {
            self.victims.extend(victim(&record));
            record.clear();
        }
        self.victims.drain(..self.victims.len().saturating_sub(MAX_VICTIMS));
    }
}

/// Pids are given out in order, and wrap around.
fn is_within(pid: i32, first: i32, last: i32) -> bool {
    if first <= last { (first..=last).contains(&pid) } else { pid >= first || pid <= last }
}

fn latest_pid() -> Option<i32> {
    parse_decimal(split(files::read("/proc/loadavg").ok()?.trim_ascii(), b' ').nth(4)?)
}

fn victim(record: &[u8]) -> Option<i32> {
    const BEFORE_PID: &[u8] = b": Killed process ";
    let start = record.windows(BEFORE_PID.len()).position(|window| window == BEFORE_PID)?;
    parse_decimal(split(&record[start + BEFORE_PID.len()..], b' ').next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_line_of_a_kill_names_a_victim() {
        let kill = b"3,412,9120,-;Out of memory: Killed process 71 (python3) total-vm:9kB\n";
        assert_eq!(victim(kill), Some(71));
        assert_eq!(victim(b"6,413,9121,-;oom_reaper: reaped process 71 (python3)\n"), None);
    }

    #[test]
    fn later_pids_may_have_wrapped_around() {
        assert_eq!([9, 10, 20, 21].map(|pid| is_within(pid, 10, 20)), [false, true, true, false]);
        assert_eq!([9, 15, 21].map(|pid| is_within(pid, 20, 10)), [true, false, true]);
    }
}
