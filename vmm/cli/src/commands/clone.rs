//! `calve clone`

use std::path::PathBuf;

use anyhow::Result;
use calve_sandbox::Builder;
use calve_snapshot::directory;

use super::fan_out::{self, FanOut, Parent};
use crate::{help, stores};

/// Start jailed clones of a snapshot
#[derive(clap::Args)]
#[command(after_help = "\
With no command, each clone resumes the snapshot's main process: the command of `calve run`.
calve collects every clone's output and removes the clones, unless you give --detach.
The exit status is 0 if every clone succeeded, or else that of the lowest-numbered one that failed.

In --name, --env, --input, --collect, --label, --network, --publish, --share and --gdb, {i} stands
for the clone's number, from 0. Write {{i}} for a literal {i}.

A group's snapshot starts as a group on a new network, which --name names. The command, --publish
and --collect are for its --member.

Examples:
  calve clone py.snap -n 30 --json -- python3 job.py
  calve clone py.snap -n 30 --input 'task {i}'
  calve clone py.snap --inputs tasks.txt --jobs 8 --collect '/out/.:results/{i}'
  calve clone py.snap -n 30 -d --name 'w{i}' --env 'TASK={i}'
  calve clone s3://bucket/py:v3 -n 30 -- python3 job.py")]
pub(super) struct Args {
    /// The snapshot's directory, or its URL in a store: s3://BUCKET/NAME or file:///DIRECTORY/NAME
    snapshot: PathBuf,
    /// For a URL, download the whole snapshot first instead of streaming it on demand
    #[arg(long, help_heading = help::CLONES)]
    pull: bool,
    #[command(flatten)]
    fan_out: FanOut,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let url = stores::as_url(&args.snapshot);
    let is_group = url.is_none() && directory::is_group(&args.snapshot);
    let builder = match url {
        Some(url) if args.pull => Builder::from_url(url).without_streaming(),
        Some(url) => Builder::from_url(url),
        None if is_group => Builder::from_group_snapshot(&args.snapshot),
        None => Builder::from_snapshot(&args.snapshot),
    };
    fan_out::run(&args.fan_out, || {
        Ok(Parent { builder, is_group, may_download: url.is_some(), pause: None })
    })
}
