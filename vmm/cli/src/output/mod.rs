//! Destinations for a guest command's output: a JSON field, or lines prefixed with a name. Also the
//! tables that commands print.

mod guest_text;
pub(crate) mod status_line;
mod stream;
pub(crate) mod table;

use std::io::{self, Write};
use std::time::Duration;

use serde_json::Value;

pub(crate) use self::guest_text::{add_text, escaped};
pub(crate) use self::stream::{Stream, wait_until};

const MAX_CAPTURED_LEN: usize = 16 << 20;
const MAX_LINE_LEN: usize = 64 << 10;

/// A time as the JSON keys that end in `_ms` have it, to the microsecond.
pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

/// Keeps the start of a stream, for a line of JSON.
#[derive(Default)]
pub(crate) struct Captured {
    bytes: Vec<u8>,
    is_truncated: bool,
}

impl Captured {
    /// Sets `key` to the text. Adds `KEY_base64` if it is not UTF-8, and `KEY_truncated` if it is
    /// cut.
    pub(crate) fn add_to(&self, object: &mut Value, key: &str) {
        add_text(object, key, &self.bytes);
        if self.is_truncated {
            object[format!("{key}_truncated")] = true.into();
        }
    }
}

impl Write for Captured {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let kept = bytes.len().min(MAX_CAPTURED_LEN - self.bytes.len());
        self.bytes.extend(&bytes[..kept]);
        self.is_truncated |= kept < bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes whole lines, each prefixed with a name, so that several writers' lines do not mix.
pub(crate) struct Labelled<'a, W: Write> {
    name: &'a str,
    line: Vec<u8>,
    /// Whole lines, which are written before a write returns.
    batch: Vec<u8>,
    out: W,
}

impl<'a, W: Write> Labelled<'a, W> {
    pub(crate) fn new(name: &'a str, out: W) -> Self {
        Self { name, line: Vec::new(), batch: Vec::new(), out }
    }

    /// Writes a last line that has no newline.
    pub(crate) fn finish(mut self) -> io::Result<()> {
        if !self.line.is_empty() {
            self.end_line()?;
        }
        self.write_batch()
    }

    fn end_line(&mut self) -> io::Result<()> {
        let line = std::mem::take(&mut self.line);
        let text = line.strip_suffix(b"\n").unwrap_or(&line);
        let labelled = [self.name.as_bytes(), b": ", text, b"\n"].concat();
        // Writes to a pipe are atomic only up to this size.
        if self.batch.len() + labelled.len() > libc::PIPE_BUF {
            self.write_batch()?;
        }
        self.batch.extend(labelled);
        Ok(())
    }

    fn write_batch(&mut self) -> io::Result<()> {
        self.out.write_all(&std::mem::take(&mut self.batch))
    }
}

impl<W: Write> Write for Labelled<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece);
            if piece.ends_with(b"\n") || self.line.len() >= MAX_LINE_LEN {
                self.end_line()?;
            }
        }
        self.write_batch().map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_labelled_however_they_arrive() {
        let mut out = Vec::new();
        let mut labelled = Labelled::new("w0", &mut out);
        [&b"on"[..], b"e\n\ntw", b"o"].iter().for_each(|piece| labelled.write_all(piece).unwrap());
        labelled.finish().unwrap();
        assert_eq!(out, b"w0: one\nw0: \nw0: two\n");
    }

    #[test]
    fn bytes_that_are_not_text_survive_in_json() {
        let (mut captured, mut object) = (Captured::default(), serde_json::json!({}));
        captured.write_all(b"a\xff").unwrap();
        captured.add_to(&mut object, "stdout");
        assert_eq!(object, serde_json::json!({"stdout": "a\u{fffd}", "stdout_base64": "Yf8="}));
    }
}
