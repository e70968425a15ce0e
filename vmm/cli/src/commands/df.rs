//! `calve df`

use std::io::{self, Write};

use anyhow::Result;
use calve_sandbox::{CacheKind, Home};
use serde_json::{Value, json};

use crate::output::table;
use crate::status;

/// Show the disk space that this host's caches and checkpoints take
#[derive(clap::Args)]
#[command(after_help = "\
RECLAIMABLE is what no sandbox or command is using, and so what `calve prune KIND` would free.

Example:
  calve df --json | jq 'map(.bytes) | add'")]
pub(super) struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let (home, mut objects) = (Home::from_env()?, Vec::new());
    let mut rows = vec![["KIND", "ENTRIES", "IN USE", "SIZE", "RECLAIMABLE"].map(String::from)];
    for &kind in CacheKind::ALL {
        let entries = home.cached(kind)?;
        let in_use = entries.iter().filter(|entry| entry.is_in_use).count();
        let bytes = entries.iter().map(|entry| entry.bytes).sum();
        let reclaimable = entries.iter().filter(|it| !it.is_in_use).map(|it| it.bytes).sum();
        objects.push(json!({
            "kind": kind.name(),
            "entries": entries.len(),
            "in_use": in_use,
            "bytes": bytes,
            "reclaimable_bytes": reclaimable,
        }));
        let [entries, in_use] = [entries.len(), in_use].map(|count| count.to_string());
        rows.push([kind.name().into(), entries, in_use, mib(bytes), mib(reclaimable)]);
    }
    if args.json {
        writeln!(io::stdout(), "{}", Value::from(objects))?;
    } else {
        table::print(&rows)?;
    }
    Ok(status::SUCCESS)
}

/// A size as the commands that free disk space print it.
pub(super) fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
