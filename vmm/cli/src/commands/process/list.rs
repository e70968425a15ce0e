//! `calve process ls`, and how a process's state is shown.

use std::os::unix::process::ExitStatusExt;

use anyhow::Result;
use calve_protocol::stop::exit_code;
use calve_sandbox::{ProcessExit, ProcessInfo};
use serde_json::{Value, json};

use crate::commands::{open_sandbox, print_result};
use crate::output::{escaped, table};

#[derive(clap::Args)]
pub(in crate::commands) struct Args {
    /// The sandbox's name
    name: String,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let processes = open_sandbox(&args.name)?.processes()?;
    if args.json {
        return print_result(&processes.iter().map(to_json).collect::<Value>().to_string(), None);
    }
    let heading = ["ID", "PID", "STATE", "TAG", "COMMAND"].map(String::from);
    let rows: Vec<_> = [heading].into_iter().chain(processes.iter().map(to_row)).collect();
    Ok(table::print(&rows)?)
}

pub(super) fn exit_to_json(exit: Option<ProcessExit>) -> Value {
    json!({
        "state": if exit.is_some() { "exited" } else { "running" },
        "exit_code": exit.map(|exit| exit_code(exit.status)),
        "signal": exit.and_then(|exit| exit.status.signal()),
        "timed_out": exit.is_some_and(|exit| exit.has_timed_out),
        "out_of_memory": exit.is_some_and(|exit| exit.is_out_of_memory),
    })
}

pub(in crate::commands) fn to_json(info: &ProcessInfo) -> Value {
    let mut object = exit_to_json(info.exit);
    object["id"] = json!(info.id);
    object["pid"] = json!(info.pid);
    object["tag"] = json!(info.tag);
    object["command"] = info.argv.iter().map(|word| word.to_string_lossy()).collect();
    object["user"] = json!(info.user);
    object["workdir"] = json!(info.current_dir.as_ref().map(|path| path.to_string_lossy()));
    object["terminal"] = json!(info.has_terminal);
    object["offset"] = json!(info.kept_output.start);
    object["next_offset"] = json!(info.kept_output.end);
    object
}

fn to_row(info: &ProcessInfo) -> [String; 5] {
    let state = match info.exit {
        None => "running".into(),
        Some(exit) if exit.has_timed_out => "timed out".into(),
        Some(exit) if exit.is_out_of_memory => "out of memory".into(),
        Some(exit) => format!("exited with {}", exit_code(exit.status)),
    };
    let tag = info.tag.as_ref().map_or("-".into(), escaped);
    [info.id.to_string(), info.pid.to_string(), state, tag, escaped(info.argv.join(" ".as_ref()))]
}
