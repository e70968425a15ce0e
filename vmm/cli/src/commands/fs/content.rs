//! `calve fs read` and `calve fs write`
//!
//! A guest from calve 0.1.0 can still copy a whole file, so without flags they fall back on that.

use std::io::{self, ErrorKind, Read, Write};

use anyhow::{Context, Result};
use calve_sandbox::{Error, WriteMode};

use super::Target;
use crate::commands::open_sandbox;
use crate::foreground::read_input;
use crate::output::Stream;
use crate::status;

#[derive(clap::Args)]
pub(in crate::commands) struct ReadArgs {
    #[command(flatten)]
    target: Target,
    /// Begin at this byte
    #[arg(long, value_name = "N")]
    offset: Option<u64>,
    /// Read at most this many bytes
    #[arg(long, value_name = "N")]
    length: Option<u64>,
    /// Refuse a symlink
    #[arg(long, conflicts_with_all = ["user", "offset", "length"])]
    no_follow: bool,
}

#[derive(clap::Args)]
#[command(after_help = "\
A file that exists is replaced only once all of the input has arrived, and keeps its owner and mode.")]
pub(in crate::commands) struct WriteArgs {
    #[command(flatten)]
    target: Target,
    /// Add to the file's end
    #[arg(long)]
    append: bool,
    /// Give the file these permissions, such as 755 [default for a new file: 644]
    #[arg(long, value_name = "OCTAL", value_parser = parse_mode)]
    mode: Option<u32>,
    /// Fail unless the input has exactly this many bytes, as when its writer is killed
    #[arg(long, value_name = "N")]
    length: Option<u64>,
}

fn parse_mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.context("give up to four octal digits, such as 644")
}

pub(super) fn read(ReadArgs { target, offset, length, no_follow }: &ReadArgs) -> Result<()> {
    let sandbox = open_sandbox(&target.name)?;
    let copy_whole = || Ok(sandbox.read_file(&target.path, Stream::stdout())?);
    if *no_follow {
        return copy_whole();
    }
    let is_plain = target.user.is_none() && offset.is_none() && length.is_none();
    let (offset, length) = (offset.unwrap_or(0), length.unwrap_or(u64::MAX));
    let mut file = match target.files(&sandbox).open_range(&target.path, offset, length) {
        Err(error) if is_plain && is_unsupported(&error) => return copy_whole(),
        opened => opened?,
    };
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = file.read(&mut buffer).map_err(unwrap_error)? {
        let written = Stream::stdout().write_all(&buffer[..count]);
        written.map_err(|cause| status::write_error("write to standard output", cause))?;
    }
    Ok(())
}

pub(super) fn write(WriteArgs { target, append, mode, length }: &WriteArgs) -> Result<()> {
    let sandbox = open_sandbox(&target.name)?;
    let is_plain = target.user.is_none() && !append && mode.is_none();
    let how = if *append { WriteMode::Append } else { WriteMode::Replace };
    let mut input = Input { remaining: *length };
    let mut file = match target.files(&sandbox).create_with(&target.path, how, *mode) {
        Err(error) if is_plain && is_unsupported(&error) => {
            return Ok(sandbox.write_file(&target.path, input)?);
        }
        created => created?,
    };
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = input.read(&mut buffer).context("cannot read standard input")? {
        file.write_all(&buffer[..count]).map_err(unwrap_error)?;
    }
    Ok(file.finish()?)
}

pub(in crate::commands) fn is_unsupported(error: &Error) -> bool {
    matches!(error, Error::Guest(cause) if cause.kind() == ErrorKind::Unsupported)
}

/// The library's error within a stream's, which decides the exit status.
fn unwrap_error(error: io::Error) -> anyhow::Error {
    error.downcast::<Error>().map_or_else(Into::into, Into::into)
}

/// Standard input, which fails if it does not have the length that was promised.
struct Input {
    remaining: Option<u64>,
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = read_input(buffer)?;
        let Some(remaining) = &mut self.remaining else { return Ok(count) };
        if count == 0 && *remaining > 0 && !buffer.is_empty() {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "it is shorter than --length"));
        }
        let too_long = || io::Error::new(ErrorKind::InvalidData, "it is longer than --length");
        *remaining = remaining.checked_sub(count as u64).ok_or_else(too_long)?;
        Ok(count)
    }
}
