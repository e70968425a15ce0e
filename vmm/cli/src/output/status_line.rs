//! The terminal's last line, which shows progress and gives way to any other output.

use std::io::{Write, stderr};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

const CLEAR: &str = "\r\x1b[K";

/// Set while something may draw it, so that other output otherwise costs nothing more.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);
static IS_DRAWN: Mutex<bool> = Mutex::new(false);

/// Dropping it clears the line.
pub(crate) struct StatusLine(());

impl StatusLine {
    pub(crate) fn new() -> Self {
        IS_IN_USE.store(true, Ordering::Relaxed);
        Self(())
    }

    pub(crate) fn draw(&self, text: &str) {
        let mut is_drawn = lock();
        let _ = stderr().write_all(format!("{CLEAR}{text}").as_bytes());
        *is_drawn = true;
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        drop(clear());
        IS_IN_USE.store(false, Ordering::Relaxed);
    }
}

/// Runs `write`, which writes whole lines to `fd`, with the line out of its way.
pub(crate) fn make_way<T>(fd: BorrowedFd<'_>, write: impl FnOnce() -> T) -> T {
    let is_in_the_way = IS_IN_USE.load(Ordering::Relaxed) && rustix::termios::isatty(fd);
    let _cleared = is_in_the_way.then(clear);
    write()
}

/// The line stays clear for as long as the result lives.
fn clear() -> MutexGuard<'static, bool> {
    let mut is_drawn = lock();
    if std::mem::take(&mut *is_drawn) {
        let _ = stderr().write_all(CLEAR.as_bytes());
    }
    is_drawn
}

fn lock() -> MutexGuard<'static, bool> {
    IS_DRAWN.lock().unwrap_or_else(PoisonError::into_inner)
}
