//! `calve fork`

use anyhow::Result;

use super::clone::{FanOut, fan_out};
use crate::progress;

/// Start jailed clones of a running sandbox, which hardly pauses
#[derive(clap::Args)]
#[command(after_help = "\
The clones are like those of `calve clone`, and so are {i}, the output and the status.

Examples:
  calve fork warm -n 8 --json -- python3 job.py
  calve fork warm -n 2 -d --name 'branch{i}'")]
pub(super) struct Args {
    /// The sandbox, which carries on
    #[arg(value_name = "NAME")]
    parent: String,
    #[command(flatten)]
    fan_out: FanOut,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    fan_out(&args.fan_out, || {
        let parent = super::open_sandbox(&args.parent)?;
        let (builder, cost) = progress::show("copying", |_| parent.fork())?;
        super::snapshot::explain_long_pause(&cost);
        Ok((builder, Some(cost.pause)))
    })
}
