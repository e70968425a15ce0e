//! `calve wait`

use std::time::{Duration, Instant};

use anyhow::Result;
use calve_sandbox::{Error, Home, Info, StopReason};
use calve_store::units::parse_duration;

use crate::flags::reference;
use crate::process::report;
use crate::{describe, status};

/// Wait until the main processes of detached sandboxes have ended
#[derive(clap::Args)]
#[command(after_help = "\
The exit status is 0 if every process succeeded, or else that of the first one named that failed. If
a sandbox stops before its process has ended, the status is one of those in `calve run --help`.

Example:
  calve wait w7 w8 --timeout 10m")]
pub(super) struct Args {
    /// The names of the sandboxes
    #[arg(required = true)]
    names: Vec<String>,
    /// Give up after this long, such as 30s or 5m, and exit with status 124
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Print a line of JSON for each sandbox, as `calve inspect --json` does
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let (home, started) = (Home::from_env()?, Instant::now());
    // All are looked up first, because a name may be taken again during the wait for another.
    let sandboxes = args.names.iter().map(|name| home.info(name)).collect::<Result<Vec<_>, _>>()?;
    let mut first_failure = None;
    for known in sandboxes {
        let time_left = args.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
        let info = match home.open(&reference(&known)) {
            Err(Error::NotFound(_)) => {
                home.info(&reference(&known)).unwrap_or_else(|_| removed(known))
            }
            opened => opened?.wait(time_left)?,
        };
        if args.json {
            super::print_result(&describe::to_json(&info).to_string(), None)?;
        } else if info.exit_code.is_none() || info.ran_out_of_memory {
            report(format_args!("{}: {}", info.name, describe::state_text(&info)));
        }
        first_failure =
            first_failure.or(Some(status_of(&info)).filter(|&it| it != status::SUCCESS));
    }
    Ok(first_failure.unwrap_or(status::SUCCESS))
}

fn removed(mut info: Info) -> Info {
    (info.stop, info.stop_reason) = (Some(StopReason::Removed), Some("it was removed".into()));
    info
}

fn status_of(info: &Info) -> u8 {
    match (info.exit_code, &info.stop) {
        (Some(code), _) => code as u8,
        (None, Some(StopReason::Guest(exit))) => status::of_exit_during_command(exit),
        (None, _) => status::OWN_FAILURE,
    }
}
