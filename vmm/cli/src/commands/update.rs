//! `calve update`

use std::time::Duration;

use anyhow::{Result, ensure};
use calve_sandbox::{Home, Update};

use crate::limit_flags::{LimitFlags, OrNone, parse_ttl};
use crate::process::report;
use crate::rule_flags::RuleUpdateFlags;
use crate::status;

/// Change the limits, time to live, labels or network rules of running sandboxes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  calve update w7 --ttl 30m
  calve update w7 w8 --cpu-limit 0.5 --disk-rate none
  calve update w7 --allow pypi.org --remove-rule github.com")]
pub(super) struct Args {
    /// The names of the sandboxes
    #[arg(required = true)]
    names: Vec<String>,
    /// Remove the sandbox this long from now, or with `none` never
    #[arg(long, value_name = "TIME", value_parser = parse_ttl)]
    ttl: Option<OrNone<Duration>>,
    #[command(flatten)]
    limits: LimitFlags,
    /// Remove the label with this key
    #[arg(long, value_name = "KEY")]
    remove_label: Vec<String>,
    #[command(flatten)]
    rules: RuleUpdateFlags,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    ensure!(
        args.ttl.is_some()
            || !args.limits.is_empty()
            || !args.remove_label.is_empty()
            || !args.rules.is_empty(),
        "give something to change; see `calve update --help`"
    );
    let mut update = args.rules.add_to(Update::new());
    for key in &args.remove_label {
        update = update.remove_label(key);
    }
    if let Some(OrNone(ttl)) = args.ttl {
        update = update.time_to_live(ttl);
    }
    let (update, home) = (args.limits.add_to(update), Home::from_env()?);
    let mut status = status::SUCCESS;
    for name in &args.names {
        if let Err(error) = home.open(name).and_then(|sandbox| sandbox.update(&update)) {
            report(error);
            status = status::OWN_FAILURE;
        }
    }
    Ok(status)
}
