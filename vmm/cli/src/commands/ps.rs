//! `calve ps`

use std::io::{self, Write};
use std::time::SystemTime;

use anyhow::Result;
use calve_sandbox::{Home, Info};
use serde_json::{Value, json};

use crate::output::table;
use crate::status;

/// List sandboxes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  calve ps --json | jq -r '.[].name'")]
pub(super) struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let (sandboxes, mut out) = (Home::from_env()?.list()?, io::stdout().lock());
    if args.json {
        writeln!(out, "{}", sandboxes.iter().map(to_json).collect::<Value>())?;
        return Ok(status::SUCCESS);
    }
    let heading = ["NAME", "AGE", "CPUS", "MEMORY", "ADDRESS", "STATE"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(sandboxes.iter().map(to_row)).collect();
    table::print(&rows)?;
    Ok(status::SUCCESS)
}

fn to_json(info: &Info) -> Value {
    let is_running = info.stop_reason.is_none();
    json!({
        "name": info.name,
        "id": info.id(),
        "state": if is_running { "running" } else { "stopped" },
        "reason": info.stop_reason,
        "exit_code": info.exit_code,
        "detached": info.is_detached,
        "started": info.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
        "cpus": info.vcpus,
        "memory_mib": info.memory_mib,
        "address": info.address,
        "pid": is_running.then_some(info.pid),
        "supervisor_pid": is_running.then_some(info.supervisor_pid),
        "uid": info.uid,
    })
}

fn to_row(info: &Info) -> [String; 6] {
    let state = match (&info.stop_reason, info.exit_code) {
        (Some(reason), _) => format!("stopped: {reason}"),
        (None, Some(code)) => format!("running; its command exited with {code}"),
        (None, None) => "running".into(),
    };
    let address = info.address.map_or("-".into(), |address| address.to_string());
    [
        info.name.clone(),
        table::age(info.started),
        info.vcpus.to_string(),
        format!("{}M", info.memory_mib),
        address,
        state,
    ]
}
