//! `calve prune`

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use calve_sandbox::{CacheEntry, CacheKind, Home};
use calve_store::units::parse_duration;
use clap::builder::PossibleValuesParser;
use serde_json::{Value, json};

use super::df::mib;
use crate::status;

/// Remove what nothing is using from this host's caches
#[derive(clap::Args)]
#[command(after_help = "\
calve converts, fetches or learns again what it needs later. Your own snapshot directories, your
sandboxes and your stores are never touched. Checkpoints are deleted only if you name them.

Examples:
  calve prune
  calve prune snapshots --older-than 7d")]
pub(super) struct Args {
    /// The caches to prune; by default, all but checkpoints
    #[arg(value_name = "KIND")]
    #[arg(value_parser = PossibleValuesParser::new(CacheKind::ALL.iter().map(|kind| kind.name())))]
    kinds: Vec<String>,
    /// Keep what has been used within this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    older_than: Option<Duration>,
    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let is_named = |kind: &&CacheKind| {
        args.kinds.is_empty() && **kind != CacheKind::Checkpoints
            || args.kinds.iter().any(|name| name == kind.name())
    };
    let is_chosen = |entry: &CacheEntry| {
        let age = entry.last_used.elapsed().unwrap_or_default();
        !entry.is_in_use && args.older_than.is_none_or(|limit| age > limit)
    };
    let (home, mut objects) = (Home::from_env()?, Vec::new());
    for &kind in CacheKind::ALL.iter().filter(is_named) {
        let (verb, entries) = if args.dry_run {
            ("would remove", home.cached(kind)?.into_iter().filter(is_chosen).collect())
        } else {
            ("removed", home.prune(kind, is_chosen)?)
        };
        let (count, bytes) = (entries.len(), entries.iter().map(|entry| entry.bytes).sum());
        objects.push(json!({"kind": kind.name(), "entries": count, "bytes": bytes}));
        if !args.json {
            writeln!(io::stdout(), "{}: {verb} {count}, {}", kind.name(), mib(bytes))?;
        }
    }
    if args.json {
        writeln!(io::stdout(), "{}", Value::from(objects))?;
    }
    Ok(status::SUCCESS)
}
