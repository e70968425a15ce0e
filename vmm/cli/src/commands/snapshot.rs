//! `calve snapshot`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use calve_sandbox::{Sandbox, SnapshotReport};

use crate::process::report;
use crate::{progress, signals, status};
use calve_store::units;

/// Save a running sandbox's memory, devices and disk to a directory
#[derive(clap::Args)]
#[command(after_help = "\
The sandbox pauses briefly and keeps running. A program in it says that it is ready for a snapshot by
reading /run/calve/ready. That read blocks in this sandbox, and returns in each clone.

Examples:
  calve snapshot warm -o py.snap
  calve snapshot warm --when-ready --timeout 2m -o py.snap
  calve snapshot warm -o later.snap --parent py.snap
  calve snapshot --group shop -o shop.snap")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    /// NAME is that of a group; save all its members as of one instant
    #[arg(long, conflicts_with = "parent")]
    group: bool,
    /// The directory to create, or an older snapshot to replace
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Save only the memory that differs from this snapshot. The new one then depends on it
    #[arg(long, value_name = "DIR")]
    parent: Option<PathBuf>,
    /// First wait until a process in the sandbox reads /run/calve/ready
    #[arg(long)]
    when_ready: bool,
    /// In a group, wait for the member with this hostname [default: the last to have joined]
    #[arg(long, value_name = "HOSTNAME", requires_all = ["group", "when_ready"])]
    member: Option<String>,
    /// Stop waiting after this long, such as 30s or 5m, and exit with status 124
    #[arg(long, value_name = "TIME", requires = "when_ready", value_parser = units::parse_duration)]
    timeout: Option<Duration>,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let saved = if args.group { save_group(args)? } else { save_sandbox(args)? };
    saved.warnings.iter().for_each(report);
    explain_long_pause(&saved);
    Ok(status::SUCCESS)
}

fn save_sandbox(args: &Args) -> Result<SnapshotReport> {
    let sandbox = super::open_unless_group(&args.name)?;
    if args.when_ready {
        await_ready(&sandbox, args.timeout)?;
    }
    Ok(progress::show("saving", |_| match &args.parent {
        Some(parent) => sandbox.snapshot_diff(&args.output, parent),
        None => sandbox.snapshot(&args.output),
    })?)
}

fn save_group(args: &Args) -> Result<SnapshotReport> {
    if args.when_ready {
        await_ready(
            super::open_group(&args.name)?.main_member(args.member.as_deref())?,
            args.timeout,
        )?;
    }
    // Members may have joined during the wait.
    let group = super::open_group(&args.name)?;
    signals::with_cleanup(|| Ok(progress::show("saving", |_| group.snapshot(&args.output))?))
}

fn await_ready(sandbox: &Sandbox, timeout: Option<Duration>) -> Result<()> {
    let name = sandbox.name();
    progress::show("waiting for a read of /run/calve/ready", |_| sandbox.wait_until_ready(timeout))
        .with_context(|| format!("{name:?} did not get ready (see `calve logs {name}`)"))
}

pub(super) fn explain_long_pause(saved: &SnapshotReport) {
    let (mib, milliseconds) = (saved.bytes_copied_in_pause >> 20, saved.pause.as_millis());
    if mib >= 16 {
        report(format_args!(
            "the guest wrote memory about as fast as it was copied, so it was paused for {milliseconds} ms to copy {mib} MiB"
        ));
    }
}
