//! `calve record`

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use calve_sandbox::Builder;

use crate::foreground::TimeLimit;
use crate::job::JobFlag;
use crate::output::Stream;
use crate::process::OWN_PROGRAM;
use crate::{foreground, share, status};
use calve_store::units;

/// Record the pages that a trial clone uses, so that the next clone prefetches them
#[derive(clap::Args)]
#[command(after_help = "\
The trial must exit with status 0. Its working set is then saved in the snapshot's state file, and
as that of its job. Without this command, calve learns a job's working set from its first clones.

Example:
  calve record py.snap -- python3 job.py")]
pub(super) struct Args {
    /// The snapshot's directory
    snapshot: PathBuf,
    /// Text for the clone, which it finds as `input` in the JSON of /run/calve/ready
    #[arg(long, value_name = "TEXT")]
    input: Option<String>,
    #[command(flatten)]
    job: JobFlag,
    /// Mount the host directory HOST at GUEST; give one for each share that the snapshot has
    #[arg(long, value_name = "HOST:GUEST[:ro]")]
    share: Vec<OsString>,
    /// Give up after this long, such as 30s or 5m, and exit with status 124
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    timeout: Option<Duration>,
    /// The program to run in the clone, and its arguments [default: resume the main process]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    argv: Vec<OsString>,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let mut builder =
        Builder::from_snapshot(&args.snapshot).program(OWN_PROGRAM).without_prefetch();
    builder = args.job.apply(&args.argv, args.input.as_deref(), builder);
    for text in &args.share {
        builder = share::apply(builder, text, None)?;
    }
    if let Some(input) = &args.input {
        builder = builder.input(input);
    }
    let trial = builder.start()?;
    let limit = TimeLimit::new(args.timeout, None);
    let [mut stdout, mut stderr] = Stream::for_command(limit.map(TimeLimit::total));
    let mut child = foreground::spawn_or_attach(&trial, &args.argv, limit)?;
    let status = status::of_command(child.wait_into(&mut stdout, &mut stderr))?;
    ensure!(status == 0, "the trial ended with status {status}, so nothing was recorded");
    trial.record_working_set(&args.snapshot)?;
    Ok(status::SUCCESS)
}
