//! Copies of files, directories and symlinks, in both directions.

mod receive;
mod send;
mod staging;
mod version_1;

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::error::escape;
use crate::{Agent, Result};

/// A copy can take any time, but not stall for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_WARNINGS: usize = 100;

impl Agent {
    /// Copies a file, directory or symlink to the guest as `cp -r` does, and returns any warnings.
    /// New entries there belong to `owner`, a `USER` or `USER:GROUP`, or else to root.
    pub fn copy_in(&self, host: &Path, guest: &Path, owner: Option<&str>) -> Result<Vec<String>> {
        send::send(self, host, guest, owner)
    }

    /// Creates or replaces the file at the absolute path `guest`, and makes the directories that
    /// lead to it. It is otherwise as [`Self::copy_in`].
    pub fn write_file(
        &self,
        content: &mut dyn Read,
        guest: &Path,
        owner: Option<&str>,
    ) -> Result<Vec<String>> {
        send::write_file(self, content, guest, owner)
    }

    /// Copies a file, directory or symlink from the guest as `cp -r` does, but follows no symlink
    /// at or below `host`. Fails once files and symlinks add up to more than `max_bytes`. Returns
    /// any warnings.
    pub fn copy_out(&self, guest: &Path, host: &Path, max_bytes: u64) -> Result<Vec<String>> {
        receive::receive(self, guest, host, max_bytes)
    }

    /// Writes the content of a regular file of at most `max_bytes` to `content`.
    pub fn read_file(&self, guest: &Path, content: &mut dyn Write, max_bytes: u64) -> Result<()> {
        receive::read_file(self, guest, content, max_bytes)
    }

    /// For a process that a signal is about to end. Removes the files that its copies have under
    /// temporary names, and blocks those copies forever.
    pub fn abandon_copies() {
        std::mem::forget(staging::abandon_all());
    }
}

pub(crate) fn next_deadline() -> Option<Instant> {
    Some(Instant::now() + STALL_TIMEOUT)
}

/// The name that a source gets in an existing directory. With none, as for `a/.`, the two merge.
fn name_in_directory(source: &Path) -> Option<&OsStr> {
    let mut parts = source.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
    parts.find(|part| !part.is_empty()).filter(|&last| last != b".").and(source.file_name())
}

/// Quotes and escapes a path that a guest may have chosen.
fn quoted(path: &Path) -> String {
    format!("\"{}\"", escape(path.as_os_str().as_bytes()))
}

/// Keeps only the first few warnings, because a guest chooses how many there are.
#[derive(Default)]
struct Warnings {
    first: Vec<String>,
    others: usize,
}

impl Warnings {
    fn add(&mut self, warning: String) {
        if self.first.len() < MAX_WARNINGS {
            self.first.push(warning);
        } else {
            self.others += 1;
        }
    }

    fn left_out(&mut self, path: &Path, has_vanished: bool) {
        let reason = if has_vanished {
            "it vanished during the copy"
        } else {
            "it is not a file, a directory or a symlink"
        };
        self.add(format!("left out {}: {reason}", quoted(path)));
    }

    fn finish(mut self) -> Vec<String> {
        if self.others > 0 {
            self.first.push(format!("the copy had {} more warnings", self.others));
        }
        self.first
    }
}
