//! `calve rename`

use anyhow::Result;

use crate::status;

/// Give a sandbox another name
#[derive(clap::Args)]
#[command(after_help = "\
The sandbox keeps its id, and its guest keeps its hostname.

Example:
  calve rename branch1 best")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    /// Its new name
    new_name: String,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    super::open_sandbox(&args.name)?.rename(&args.new_name)?;
    Ok(status::SUCCESS)
}
