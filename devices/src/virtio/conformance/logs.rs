//! A logger that counts each thread's lines, whichever crate they come from.

use std::cell::Cell;

thread_local! {
    static LINES: Cell<usize> = const { Cell::new(0) };
}

struct Counter;

impl log::Log for Counter {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, _: &log::Record<'_>) {
        LINES.set(LINES.get() + 1);
    }

    fn flush(&self) {}
}

/// How many lines this thread logs in `action`.
pub(super) fn lines_of(action: impl FnOnce()) -> usize {
    let _ = log::set_logger(&Counter);
    log::set_max_level(log::LevelFilter::Trace);
    LINES.set(0);
    action();
    LINES.get()
}
