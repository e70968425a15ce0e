//! The flags that make a batch of clones: their inputs, how many run at once, and their files.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use calve_sandbox::Sandbox;
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::help;
use crate::placeholder::numbered;

/// Holds a clone's line of `--inputs`, for a command that makes no ready call.
pub(super) const INPUT_VARIABLE: &str = "CALVE_INPUT";
const MAX_INPUTS: usize = 100_000;
const MAX_FILE_LEN: usize = 256 << 20;
/// Well within what Linux allows for one variable.
const MAX_LINE_LEN: usize = 64 << 10;

#[derive(clap::Args)]
#[command(next_help_heading = help::BATCHES)]
pub(super) struct BatchFlags {
    /// Start a clone for each line of this file, or of standard input for -. The line is its
    /// `input`, and is also in $CALVE_INPUT
    #[arg(long, value_name = "FILE", conflicts_with_all = ["clones", "input", "input_file"])]
    pub(super) inputs: Option<PathBuf>,
    /// Run at most this many clones at once [default: all, or with --inputs one for each CPU]
    #[arg(short, long, value_name = "N", value_parser = parse_jobs, conflicts_with = "detach")]
    pub(super) jobs: Option<NonZeroUsize>,
    /// When a clone's command has ended, copy its path GUEST into the directory HOST
    #[arg(long, value_name = "GUEST:HOST", conflicts_with = "detach")]
    #[arg(value_parser = OsStringValueParser::new().try_map(Collect::parse))]
    collect: Vec<Collect>,
}

fn parse_jobs(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| {
        "expected how many clones may run at once, from 1; it is --job that names a working set"
    })
}

#[derive(Clone)]
struct Collect {
    guest: OsString,
    host: OsString,
}

impl Collect {
    fn parse(text: OsString) -> Result<Self, &'static str> {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b':').map(OsStr::from_bytes);
        match (parts.next(), parts.next()) {
            (Some(guest), Some(host)) if !guest.is_empty() && !host.is_empty() => {
                Ok(Self { guest: guest.into(), host: host.into() })
            }
            _ => Err("expected a path in the guest and a directory, such as /out:results/{i}"),
        }
    }
}

impl BatchFlags {
    pub(super) fn is_empty(&self) -> bool {
        self.inputs.is_none() && self.jobs.is_none() && self.collect.is_empty()
    }

    /// The lines of `--inputs`.
    pub(super) fn read_inputs(&self) -> Result<Option<Vec<String>>> {
        let Some(path) = &self.inputs else { return Ok(None) };
        let lines = split_lines(&read_text(path, MAX_FILE_LEN)?);
        lines.map(Some).with_context(|| format!("cannot use {path:?} for --inputs"))
    }

    /// Refuses a `--collect` by which clones would overwrite each other's files.
    pub(super) fn check(&self, clones: u32) -> Result<()> {
        for Collect { host, .. } in &self.collect {
            ensure!(
                clones == 1 || numbered(host, Some(0)) != numbered(host, Some(1)),
                "--collect needs {{i}} in its directory {host:?}, to keep the clones' files apart"
            );
        }
        Ok(())
    }

    /// Call it before the clone starts. No work is then lost to a bad path, and no copy can put a
    /// symlink where another's directory is to be.
    pub(super) fn create_directories(&self, clone: u32) -> Result<()> {
        for Collect { host, .. } in &self.collect {
            let host = numbered(host, Some(clone));
            fs::create_dir_all(&host).with_context(|| format!("cannot create {host:?}"))?;
        }
        Ok(())
    }

    /// Copies all that it can, and returns the first failure.
    pub(super) fn collect(&self, sandbox: &Sandbox, clone: u32) -> Result<()> {
        let mut outcome = Ok(());
        for Collect { guest, host } in &self.collect {
            let guest = numbered(guest, Some(clone));
            let copied = sandbox.copy_out(&guest, numbered(host, Some(clone)));
            outcome = outcome.and(copied.with_context(|| format!("cannot collect {guest:?}")));
        }
        outcome
    }
}

/// Reads a file, or standard input for `-`, that may have up to `limit` bytes.
pub(super) fn read_text(path: &Path, limit: usize) -> Result<String> {
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path).with_context(|| format!("cannot open {path:?}"))?),
    };
    let mut bytes = Vec::new();
    let read = source.take(limit as u64 + 1).read_to_end(&mut bytes);
    read.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(bytes.len() <= limit, "the input in {path:?} is longer than {} KiB", limit >> 10);
    String::from_utf8(bytes)
        .with_context(|| format!("cannot read {path:?} as text; save it as UTF-8"))
}

fn split_lines(text: &str) -> Result<Vec<String>> {
    let mut inputs = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        // Files that were joined may each have brought a byte order mark.
        let line = line.trim_start_matches('\u{feff}').trim_end_matches('\r');
        if line.contains('\0') {
            bail!("line {number} has a NUL; save it as UTF-8");
        } else if line.contains('\r') {
            bail!("line {number} has a carriage return within it; end lines with LF or CRLF");
        } else if line.len() > MAX_LINE_LEN {
            bail!("line {number} is longer than {} KiB", MAX_LINE_LEN >> 10);
        } else if !line.trim().is_empty() {
            ensure!(inputs.len() < MAX_INPUTS, "it has more than {MAX_INPUTS} inputs; split it");
            inputs.push(line.into());
        }
    }
    ensure!(!inputs.is_empty(), "it has no line with any text");
    Ok(inputs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_the_same_inputs_however_it_was_saved() {
        for text in ["a {i}\n b", "a {i}\n b\n", "\u{feff}a {i}\r\n b\r\n", "\na {i}\n \t\n b\r"] {
            assert_eq!(split_lines(text).unwrap(), ["a {i}", " b"], "{text:?}");
        }
    }

    #[test]
    fn what_would_be_misread_is_refused() {
        let (long, many) = ("a".repeat(MAX_LINE_LEN + 1), "a\n".repeat(MAX_INPUTS + 1));
        for text in ["", "\r\n\n", "a\rb\r", "a\0\n\0", &long, &many] {
            assert!(split_lines(text).is_err());
        }
    }
}
