//! One run of code: the request to `kernel.py`, and the lines that answer it.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::time::Duration;

use calve_sandbox::{Error, Process, ProcessEvent, ProcessEvents, ProcessExit};
use rustix::process::Signal;
use serde_json::json;

use crate::credentials::new_id;
use crate::fault::{Kind, Result};

const MAX_LINE_LEN: usize = 32 << 20;
const END: &[u8] = b"{\"type\": \"end_of_execution\"}\n";
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_COMPLAINT_LEN: usize = 2048;

/// Dropping it before its end interrupts the code, and the context keeps its state.
pub(crate) struct Execution<'a> {
    process: Process<'a>,
    events: ProcessEvents,
    lines: Lines,
    /// What the kernel itself has written to standard error, which it does only if it fails.
    complaint: Vec<u8>,
    is_over: bool,
    has_died: bool,
}

/// Picks one request's lines out of a kernel's output, which may begin in the middle of a line.
struct Lines {
    prefix: Vec<u8>,
    unfinished: Vec<u8>,
    whole: VecDeque<Vec<u8>>,
}

impl<'a> Execution<'a> {
    pub(super) fn begin(
        process: Process<'a>,
        code: &str,
        sandbox_env: &[(OsString, OsString)],
        env: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let id = new_id();
        let as_text = |(name, value): &(OsString, OsString)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        };
        let sandbox_env = BTreeMap::from_iter(sandbox_env.iter().map(as_text));
        let request = json!({"id": id, "code": code, "sandbox_env": sandbox_env, "env": env});
        let execution = Self {
            events: process.follow(u64::MAX)?,
            process,
            lines: Lines::new(&id),
            complaint: Vec::new(),
            is_over: false,
            has_died: false,
        };
        // The first line break ends whatever a server that was killed has left unfinished.
        match execution.process.write(format!("\n{request}\n").as_bytes(), Some(WRITE_TIMEOUT)) {
            // If it has died, its exit says why.
            Ok(()) | Err(Error::Guest(_)) => Ok(execution),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether the last line has been returned.
    pub(crate) fn is_over(&self) -> bool {
        self.is_over
    }

    pub(crate) fn has_died(&self) -> bool {
        self.has_died
    }

    /// The next line in E2B's form, with its line break. It waits no longer than `timeout` for one.
    pub(crate) fn next(&mut self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        if self.lines.whole.is_empty() {
            match self.events.next(Some(timeout)) {
                Ok(ProcessEvent::Stdout(bytes)) => self.lines.add(&bytes)?,
                Ok(ProcessEvent::Stderr(bytes)) => {
                    self.complaint
                        .extend(bytes.iter().take(MAX_COMPLAINT_LEN - self.complaint.len()));
                }
                Ok(ProcessEvent::Exit(exit)) => {
                    (self.is_over, self.has_died) = (true, true);
                    return Ok(Some(self.describe_death(exit)));
                }
                Ok(_) | Err(Error::TimedOut) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let line = self.lines.whole.pop_front();
        self.is_over = line.as_deref() == Some(END);
        Ok(line)
    }

    fn describe_death(&self, exit: ProcessExit) -> Vec<u8> {
        let how = match exit.is_out_of_memory {
            true => "ran out of memory".into(),
            false => format!("ended ({})", exit.status),
        };
        let value = format!("the context's Python process {how}, and its state is lost");
        error_line("DeadKernelError", &value, &String::from_utf8_lossy(&self.complaint))
    }
}

impl Drop for Execution<'_> {
    fn drop(&mut self) {
        if !self.is_over {
            // Any request takes the place of the one before.
            let written = self.process.write(b"\n{}\n", Some(WRITE_TIMEOUT));
            // Other programs ignore this signal, and so does a kernel that is still starting.
            let _ = written.and_then(|()| self.process.signal(Signal::URG.as_raw()));
        }
    }
}

/// Python's SDK would split a line at U+2028, so it is all ASCII.
pub(super) fn error_line(name: &str, value: &str, traceback: &str) -> Vec<u8> {
    let error = json!({"type": "error", "name": name, "value": value, "traceback": traceback});
    format!("{error}\n").replace(|it: char| !it.is_ascii(), "?").into()
}

impl Lines {
    fn new(id: &str) -> Self {
        Self { prefix: format!("{id} ").into(), unfinished: Vec::new(), whole: VecDeque::new() }
    }

    fn add(&mut self, mut bytes: &[u8]) -> Result<()> {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            let mut line = std::mem::take(&mut self.unfinished);
            line.extend(&bytes[..=end]);
            bytes = &bytes[end + 1..];
            if line
                .strip_prefix(&*self.prefix)
                .is_some_and(|it| it.starts_with(b"{") && it.is_ascii())
            {
                line.drain(..self.prefix.len());
                self.whole.push_back(line);
            }
        }
        self.unfinished.extend(bytes);
        match self.unfinished.len() > MAX_LINE_LEN {
            true => Err(Kind::TooLarge
                .because(format!("a result has more than {} MiB", MAX_LINE_LEN >> 20))),
            false => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_e2b_kernel_lines() {
        let sample = "ld\"}\nold {}\nnew {\"type\": \"stdout\"}\n\nnew {\"é\"}\nnew {}\nnew {";
        let pick = |input: &[u8], part_len| {
            let mut lines = Lines::new("new");
            input.chunks(part_len).for_each(|part| lines.add(part).unwrap());
            lines.whole
        };
        assert_eq!(pick(sample.as_bytes(), 3), [&b"{\"type\": \"stdout\"}\n"[..], b"{}\n"]);
        calve_fuzz::check(&[sample.into()], 5000, |input| {
            let lines = pick(input, usize::MAX);
            assert_eq!(lines, pick(input, 1));
            assert!(lines.iter().all(|it| it.is_ascii() && it.len() > 1 && it.ends_with(b"\n")));
        });
    }
}
