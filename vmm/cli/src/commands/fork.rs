//! `calve fork`

use anyhow::Result;

use super::fan_out::{self, FanOut, Parent};
use crate::{help, progress};

/// Start jailed clones of a running sandbox, without saving a snapshot
#[derive(clap::Args)]
#[command(after_help = "\
The sandbox pauses briefly and keeps running. `calve clone --help` explains {i}, the clones' output
and the exit status.

Examples:
  calve fork warm -n 8 --json -- python3 job.py
  calve fork warm -n 2 -d --name 'branch{i}'
  calve fork --group shop -n 3 -d --name 'shop{i}'")]
pub(super) struct Args {
    /// The name of the sandbox to clone
    #[arg(value_name = "NAME")]
    parent: String,
    /// NAME is that of a group; copy all its members as of one instant, onto a new network
    #[arg(long, help_heading = help::CLONES)]
    group: bool,
    #[command(flatten)]
    fan_out: FanOut,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    fan_out::run(&args.fan_out, || {
        let (builder, saved) = if args.group {
            let parent = super::open_group(&args.parent)?;
            progress::show("copying", |_| parent.fork())?
        } else {
            let parent = super::open_unless_group(&args.parent)?;
            progress::show("copying", |_| parent.fork())?
        };
        super::snapshot::explain_long_pause(&saved);
        Ok(Parent { builder, is_group: args.group, may_download: false, pause: Some(saved.pause) })
    })
}
