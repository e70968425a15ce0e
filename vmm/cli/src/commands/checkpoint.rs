//! `calve checkpoint`

use std::io::{self, Write};
use std::time::SystemTime;

use anyhow::Result;
use calve_sandbox::Checkpoint;
use serde_json::{Value, json};

use super::df::mib;
use crate::output::table;
use crate::{progress, status};

/// Save an instant of a sandbox to roll back to, or list or delete those
#[derive(clap::Args)]
#[command(after_help = "\
A checkpoint stores only the RAM and disk blocks that have changed. The sandbox pauses briefly and
keeps running. Checkpoints can be deleted in any order, and are removed with their sandbox.

Examples:
  calve checkpoint agent before-upgrade
  calve checkpoint agent --list
  calve checkpoint agent --delete before-upgrade")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    /// A name for the new checkpoint
    #[arg(required_unless_present_any = ["list", "delete"])]
    tag: Option<String>,
    /// List its checkpoints, oldest first
    #[arg(long, conflicts_with_all = ["tag", "delete"])]
    list: bool,
    /// Delete these checkpoints
    #[arg(long, value_name = "TAG", num_args = 1.., conflicts_with_all = ["tag", "json"])]
    delete: Vec<String>,
    /// Print the new checkpoint as a JSON object, or the list as an array
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let sandbox = super::open_sandbox(&args.name)?;
    if let Some(tag) = &args.tag {
        let checkpoint = progress::show("saving", |_| sandbox.checkpoint(tag))?;
        if args.json {
            writeln!(io::stdout(), "{}", to_json(&checkpoint))?;
        }
    } else if !args.list {
        args.delete.iter().try_for_each(|tag| sandbox.delete_checkpoint(tag))?;
    } else if args.json {
        writeln!(
            io::stdout(),
            "{}",
            sandbox.checkpoints()?.iter().map(to_json).collect::<Value>()
        )?;
    } else {
        let mut rows = vec![["TAG", "AGE", "STORED"].map(String::from)];
        for Checkpoint { tag, created, stored_bytes, .. } in sandbox.checkpoints()? {
            rows.push([tag, table::age(created), mib(stored_bytes)]);
        }
        table::print(&rows)?;
    }
    Ok(status::SUCCESS)
}

pub(super) fn to_json(checkpoint: &Checkpoint) -> Value {
    let created = checkpoint.created.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    json!({
        "tag": checkpoint.tag,
        "created": created.as_secs(),
        "stored_bytes": checkpoint.stored_bytes,
    })
}
