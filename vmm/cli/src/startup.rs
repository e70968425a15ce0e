//! Sets the process up, in place of Rust's start-up code.

use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::LazyLock;
use std::time::Instant;

use rustix::fs::{Mode, OFlags};

use crate::process::report;
use crate::signals;

/// What `--trace` counts from.
static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(crate) fn prepare() {
    LazyLock::force(&STARTED);
    open_missing_streams();
    use_one_heap();
    signals::install();
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

/// Opens /dev/null as any closed standard stream. Otherwise the next file would get that number.
#[allow(unsafe_code)]
fn open_missing_streams() {
    for stream in 0..=2 {
        // SAFETY: The call only asks whether the number is in use.
        if unsafe { libc::fcntl(stream, libc::F_GETFD) } == -1
            && let Ok(null) = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty())
            && null.as_raw_fd() == stream
        {
            let _ = null.into_raw_fd();
        }
    }
}

/// A malloc arena for each thread would cost every clone memory, and its threads rarely allocate.
#[allow(unsafe_code)]
fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: No other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        // Other crates would log whatever a guest makes them log, as often as it likes.
        metadata.target().starts_with("calve")
    }

    fn log(&self, record: &log::Record<'_>) {
        match record.level() {
            _ if !self.enabled(record.metadata()) => {}
            _ if calve_api::logger::take(record) || calve_server::logging::take(record) => {}
            log::Level::Trace => {
                report(format_args!("{:6} µs  {}", STARTED.elapsed().as_micros(), record.args()))
            }
            _ => report(record.args()),
        }
    }

    fn flush(&self) {}
}
