//! `calve fs watch`

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use calve_sandbox::ChangeKind;
use serde_json::json;

use super::Target;
use crate::commands::print_result;
use crate::output::{add_text, escaped};

#[derive(clap::Args)]
#[command(after_help = "\
The first line says `watching`, and no later change is missed. Paths are relative to the directory.
It runs until the directory is removed or moved.")]
pub(in crate::commands) struct Args {
    #[command(flatten)]
    target: Target,
    /// Watch the directories below it too, and those that are made later
    #[arg(short, long)]
    recursive: bool,
    /// Print each line as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let print = |event: &str, path: &Path, is_directory: bool| {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        if !args.json {
            return print_result(&format!("{event} {}", escaped(path)), None);
        }
        let mut object = json!({"event": event, "directory": is_directory});
        add_text(&mut object, "path", path.as_os_str().as_bytes());
        print_result(&object.to_string(), None)
    };
    let mut watcher = args.target.with(|files| files.watch(&args.target.path, args.recursive))?;
    print("watching", "".as_ref(), true)?;
    while let Some(change) = watcher.next(None)? {
        print(event_name(change.kind), &change.path, change.is_directory)?;
    }
    Ok(())
}

pub(in crate::commands) fn event_name(kind: ChangeKind) -> &'static str {
    match kind {
        ChangeKind::Created => "created",
        ChangeKind::Modified => "modified",
        ChangeKind::Removed => "removed",
        ChangeKind::MovedFrom => "moved_from",
        ChangeKind::MovedTo => "moved_to",
        ChangeKind::Attributes => "attributes",
        _ => "overflow",
    }
}
