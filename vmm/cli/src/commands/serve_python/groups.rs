//! The calls on a whole group. Its copies are started as clones are.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use calve_store::units::parse_duration;
use serde_json::Value;

use super::call::Call;
use crate::commands::{open_group, snapshot};
use crate::process::report;

#[derive(clap::Args)]
pub(super) struct Snapshot {
    #[arg(long)]
    group: String,
    #[arg(long)]
    output: PathBuf,
    #[arg(long)]
    when_ready: bool,
    #[arg(long)]
    member: Option<String>,
    #[arg(long, value_parser = parse_duration)]
    timeout: Option<Duration>,
}

impl Snapshot {
    pub(super) fn run(&self, call: &Call) -> Result<Value> {
        if self.when_ready {
            let group = open_group(&self.group)?;
            let main = group.main_member(self.member.as_deref())?;
            call.wait_in_steps(self.timeout, |step| main.wait_until_ready(step))
                .with_context(|| format!("{:?} did not get ready", main.name()))?;
            call.check_cancelled()?;
        }
        // Members may have joined during the wait.
        let saved = open_group(&self.group)?.snapshot(&self.output)?;
        saved.warnings.iter().for_each(report);
        snapshot::explain_long_pause(&saved);
        Ok(Value::Null)
    }
}
