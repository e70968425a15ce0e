//! A progress line on the terminal, for slow operations.

use std::io::{IsTerminal, stderr};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use calve_sandbox::{Phase, Progress};

use crate::output::status_line::StatusLine;

/// How often the line is redrawn. Work that ends sooner shows nothing.
const INTERVAL: Duration = Duration::from_millis(250);
const BAR_WIDTH: u32 = 20;

/// Shows `label` on standard error while `work` runs. `work` gets a callback to change the label.
pub(crate) fn show<T>(label: &str, work: impl FnOnce(&(dyn Fn(String) + Sync)) -> T) -> T {
    if !stderr().is_terminal() {
        return work(&|_| {});
    }
    let (label, started) = (&Mutex::new(label.to_owned()), Instant::now());
    let lock = || label.lock().unwrap_or_else(PoisonError::into_inner);
    std::thread::scope(|scope| {
        let (_is_working, has_ended) = channel::<()>();
        let line = StatusLine::new();
        scope.spawn(move || {
            while has_ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let text = format!("calve: {} ({} s)", lock(), started.elapsed().as_secs());
                line.draw(&text);
            }
        });
        work(&|new| *lock() = new)
    })
}

/// The label for a batch of which `done` clones have ended.
pub(crate) fn bar(done: u32, failed: u32, total: u32) -> String {
    let (filled, width) = ("#".repeat((done * BAR_WIDTH / total) as usize), BAR_WIDTH as usize);
    let failures = if failed > 0 { format!(", {failed} failed") } else { String::new() };
    format!("[{filled:-<width$}] {done} of {total}{failures}")
}

/// The label for a sandbox that is on its way to starting.
pub(crate) fn label(Progress { phase, done_bytes, total_bytes, .. }: Progress) -> String {
    let activity = match phase {
        Phase::Waiting => return "waiting for another conversion of the image".into(),
        Phase::Downloading => "downloading",
        Phase::Uploading => {
            return format!("pushing {} of {} MiB", done_bytes >> 20, total_bytes >> 20);
        }
        Phase::Unpacking => "unpacking",
        _ => "storing",
    };
    match total_bytes {
        0 => format!("{activity} {} MiB", done_bytes >> 20),
        _ if done_bytes >= total_bytes => "starting".into(),
        _ => format!("{activity} {} of {} MiB", done_bytes >> 20, total_bytes >> 20),
    }
}

/// As [`show`], for work that reports the bytes done and their total.
pub(crate) fn show_bytes<T>(label: &str, work: impl FnOnce(&calve_store::Progress<'_>) -> T) -> T {
    show(label, |set_label| {
        work(&|done, total| set_label(format!("{label}, {} of {} MiB", done >> 20, total >> 20)))
    })
}
