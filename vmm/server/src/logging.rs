//! The server's log: a line of JSON on standard error for each request and each event.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};

use serde_json::{Value, json};

use crate::credentials::is_id_character;

/// A reader that falls further behind loses lines, and holds up no request.
const MAX_WAITING_LINES: usize = 4096;
const MAX_TEXT_CHARS: usize = 2000;
/// A run of letters and digits this long may be an id or a token.
const SECRET_LEN: usize = 20;
const SHOWN_LEN: usize = 10;

static LINES: OnceLock<SyncSender<String>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

pub(crate) fn start() -> std::io::Result<()> {
    let (sender, lines) = sync_channel::<String>(MAX_WAITING_LINES);
    std::thread::Builder::new().name("calve-log".into()).spawn(move || {
        for line in lines {
            if std::io::stderr().write_all(line.as_bytes()).is_err() {
                DROPPED.fetch_add(1, Ordering::Relaxed);
            }
        }
    })?;
    LINES.get_or_init(|| sender);
    Ok(())
}

/// Logs a record of the `log` crate, or returns false if this process is not a server.
pub fn take(record: &log::Record<'_>) -> bool {
    let is_serving = LINES.get().is_some();
    if is_serving {
        write("warning", json!({"message": record.args().to_string()}));
    }
    is_serving
}

/// `fields` is an object.
pub(crate) fn write(event: &str, mut fields: Value) {
    for value in fields.as_object_mut().into_iter().flat_map(|it| it.values_mut()) {
        if let Value::String(text) = value {
            *text = masked(text);
        }
    }
    fields["time"] = format!("{:.3}", jiff::Timestamp::now()).into();
    fields["event"] = event.into();
    if LINES.get().is_some_and(|lines| lines.try_send(format!("{fields}\n")).is_err()) {
        DROPPED.fetch_add(1, Ordering::Relaxed);
    }
}

pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

/// A sandbox's id opens its public ports, so only its start is shown.
fn masked(text: &str) -> String {
    let text: String = text.chars().take(MAX_TEXT_CHARS).collect();
    let mut masked = String::new();
    for piece in text.split_inclusive(|it| !is_id_character(it)) {
        let run = piece.trim_end_matches(|it| !is_id_character(it));
        match run.len() >= SECRET_LEN {
            true => masked.extend([&run[..SHOWN_LEN], "*", &piece[run.len()..]]),
            false => masked += piece,
        }
    }
    masked
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_start_of_an_id_is_shown() {
        let path = "/sandboxes/0123456789abcdef01234567é/0123456789abcdef0123";
        assert_eq!(super::masked(path), "/sandboxes/0123456789*é/0123456789*");
    }
}
