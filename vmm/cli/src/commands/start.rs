//! `calve start`

use std::ffi::OsString;

use anyhow::Result;

use crate::secret_flags::SecretFlags;
use crate::{progress, status};

/// Boot a sandbox that has stopped, on the disk that it left
#[derive(clap::Args)]
#[command(after_help = "\
It keeps its name, settings, logs and checkpoints, and the kernel that it was booted with. A clone
gets the default kernel.

Examples:
  calve start agent
  calve start agent -- python3 /srv/server.py")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    #[command(flatten)]
    secrets: SecretFlags,
    /// The program to run as its main process, and its arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    argv: Vec<OsString>,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let sandbox = super::open_sandbox(&args.name)?;
    args.secrets.give_to(&sandbox)?;
    progress::show("starting", |_| sandbox.boot(&args.argv))?;
    Ok(status::SUCCESS)
}
