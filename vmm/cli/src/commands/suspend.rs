//! `calve suspend`

use anyhow::Result;

use crate::{progress, status};

/// Save a sandbox and end its VM, until it is next used
#[derive(clap::Args)]
#[command(after_help = "\
A suspended sandbox holds no RAM, and outlasts a restart of the host. `calve resume`, any command
that uses its guest, and a connection to a published port all wake it, with its processes running.

Examples:
  calve suspend agent
  calve suspend agent --to s3://bucket/agent")]
pub(super) struct Args {
    /// The name of a detached sandbox
    name: String,
    /// Also push it to a store, for `calve resume --from` on any host
    #[arg(long, value_name = "URL")]
    to: Option<String>,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let sandbox = super::open_sandbox(&args.name)?;
    progress::show("saving", |set_label| match &args.to {
        Some(url) => sandbox.suspend_to(url, |report| set_label(progress::label(report))),
        None => sandbox.suspend(),
    })?;
    Ok(status::SUCCESS)
}
