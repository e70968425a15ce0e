//! `calve rollback`

use anyhow::Result;

use crate::secret_flags::SecretFlags;
use crate::status;

/// Put a sandbox's memory, processes and disk back as they were at a checkpoint
#[derive(clap::Args)]
#[command(after_help = "\
Every checkpoint stays, so you can also roll forward again. What has happened since the last one is
lost. The sandbox may hang, be suspended or have stopped. If the rollback fails, it is as it was.

Example:
  calve rollback agent before-upgrade")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    /// The checkpoint's tag
    tag: String,
    #[command(flatten)]
    secrets: SecretFlags,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let sandbox = super::open_sandbox(&args.name)?;
    args.secrets.give_to(&sandbox)?;
    sandbox.rollback(&args.tag)?;
    Ok(status::SUCCESS)
}
