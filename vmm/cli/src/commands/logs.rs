//! `calve logs`

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use calve_sandbox::{Error, Log};

use crate::output::Stream;
use crate::status;

/// Print the output of a detached sandbox's main process
#[derive(clap::Args)]
#[command(after_help = "Example:\n  calve logs -f w7")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    /// Print the guest kernel's console instead
    #[arg(long)]
    console: bool,
    /// Print what the user network has denied instead
    #[arg(long, conflicts_with = "console")]
    denied: bool,
    /// Keep printing until the process ends or, with --console or --denied, the sandbox stops
    #[arg(short, long)]
    follow: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let sandbox = super::open_sandbox(&args.name)?;
    let log = match args {
        Args { console: true, .. } => Log::Console,
        Args { denied: true, .. } => Log::Denials,
        _ => Log::Output,
    };
    if args.follow {
        sandbox.follow_log(log, &mut Stream::stdout()).map_err(|error| match error {
            Error::Io { operation, cause, .. } => status::write_error(&operation, cause),
            error => error.into(),
        })?;
    } else {
        let (bytes, mut out) = (sandbox.log(log)?, io::stdout());
        out.write_all(&bytes)
            .and_then(|()| out.flush())
            .context("cannot write to standard output")?;
    }
    if let Some(error) = sandbox.log_error(log) {
        bail!("a part of the log of {:?} could not be stored: {error}", sandbox.name());
    }
    Ok(status::SUCCESS)
}
