//! `calve process attach`

use std::io::{self, ErrorKind, IsTerminal};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use calve_sandbox::{Error, Sandbox};
use rustix::termios;

use super::{Target, warn_of_gap};
use crate::commands::open_sandbox;
use crate::foreground::{read_input, window_size};
use crate::output::Stream;
use crate::{signals, status, tty};

/// Ctrl-].
const DETACH_KEY: u8 = 0x1d;

#[derive(clap::Args)]
#[command(after_help = "\
Ending calve leaves the process running. With --input on a terminal process, every key goes to the
process except Ctrl-], which leaves.")]
pub(in crate::commands) struct Args {
    #[command(flatten)]
    target: Target,
    /// Begin at this byte of its output
    #[arg(long, value_name = "N", default_value_t = 0)]
    offset: u64,
    /// Leave out what it has written so far
    #[arg(long, conflicts_with = "offset")]
    new: bool,
    /// Copy standard input to its input, which stays open afterwards
    #[arg(short, long)]
    input: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let (sandbox, id) = (Arc::new(open_sandbox(&args.target.name)?), args.target.id);
    let process = sandbox.process(id)?;
    let offset = if args.new { u64::MAX } else { args.offset };
    let mut events = process.follow(offset)?;
    warn_of_gap(offset, events.offset());
    if args.input {
        let is_raw = io::stdin().is_terminal() && process.info()?.has_terminal;
        if is_raw {
            take_terminal(sandbox.clone(), id)?;
        }
        let sandbox = sandbox.clone();
        thread::Builder::new().spawn(move || {
            if let Err(error) = forward_input(&sandbox, id, is_raw) {
                status::report_error(&error);
                exit(status::of_error(&error));
            }
        })?;
    }
    status::of_command(events.wait_into(&mut Stream::stdout(), &mut Stream::stderr()))
}

/// Puts this terminal in raw mode, and keeps the process's as large as it.
fn take_terminal(sandbox: Arc<Sandbox>, id: u32) -> Result<()> {
    let modes = termios::tcgetattr(io::stdin()).map_err(io::Error::from);
    modes.and_then(tty::make_raw).context("cannot put the terminal in raw mode")?;
    // Before any other thread, so that they all inherit the mask.
    let next_signal = signals::take_over(&[libc::SIGWINCH]);
    thread::Builder::new().spawn(move || {
        loop {
            let (rows, columns) = window_size();
            // It may have ended.
            let _ = sandbox.process(id).and_then(|process| process.resize(rows, columns));
            next_signal();
        }
    })?;
    Ok(())
}

fn forward_input(sandbox: &Sandbox, id: u32, is_raw: bool) -> Result<()> {
    let (process, mut buffer) = (sandbox.process(id)?, vec![0; 64 << 10]);
    while let count @ 1.. = read_input(&mut buffer).context("cannot read standard input")? {
        let key = buffer[..count].iter().position(|&byte| is_raw && byte == DETACH_KEY);
        match process.write(&buffer[..key.unwrap_or(count)], None) {
            // A process need not read all of its input.
            Err(Error::Guest(cause)) if cause.kind() == ErrorKind::BrokenPipe && !is_raw => break,
            Err(Error::Guest(cause)) if cause.kind() == ErrorKind::BrokenPipe => {}
            written => written?,
        }
        if key.is_some() {
            exit(status::SUCCESS);
        }
    }
    Ok(())
}

fn exit(status: u8) -> ! {
    tty::restore();
    std::process::exit(status.into())
}
