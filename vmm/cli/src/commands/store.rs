//! `calve store`: lists a store's names, removes one, and collects its unused chunks.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use calve_store::units::parse_duration;
use calve_store::{Collected, Collection, Location, Name, Store};
use serde_json::{Value, json};

use super::df::mib;
use crate::output::table;
use crate::{progress, status};

/// List, remove and clean up the snapshots in a store
#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the names in a store
    #[command(after_help = "Example:\n  calve store ls s3://bucket --json | jq -r '.[].url'")]
    Ls {
        /// The store: s3://BUCKET, s3://BUCKET/PREFIX or file:///DIRECTORY
        #[arg(value_parser = Location::of_store)]
        store: Location,
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove a name from a store; `calve store gc` then frees its chunks
    #[command(after_help = "Example:\n  calve store rm s3://bucket/py:v2")]
    Rm {
        /// The name: s3://BUCKET/NAME or file:///DIRECTORY/NAME
        url: Location,
    },
    /// Delete the chunks that no name needs
    Gc(GcArgs),
}

#[derive(clap::Args)]
#[command(after_help = "\
It is safe while others push and clone, because it takes two runs to delete a chunk. The first sets
it aside, and one that starts after the grace period deletes it. So run this regularly.

Examples:
  calve store gc s3://bucket
  calve store gc file:///mnt/shared --now")]
pub(super) struct GcArgs {
    /// The store: s3://BUCKET, s3://BUCKET/PREFIX or file:///DIRECTORY
    #[arg(value_parser = Location::of_store)]
    store: Location,
    /// How long an unused chunk is kept; it must be longer than any push takes
    #[arg(long, value_name = "TIME", default_value = "1d", value_parser = parse_duration)]
    grace: Duration,
    /// Delete unused chunks at once; this damages any push that is under way
    #[arg(long, conflicts_with = "grace")]
    now: bool,
    /// Only say what would be deleted
    #[arg(long)]
    dry_run: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub(super) fn run(command: Command) -> Result<u8> {
    match command {
        Command::Ls { store, json } => list(&Store::from_env(store)?, json)?,
        Command::Rm { url } => calve_store::remove(&Store::from_env(url)?)?,
        Command::Gc(args) => collect(args)?,
    }
    Ok(status::SUCCESS)
}

fn list(store: &Store, is_json: bool) -> Result<()> {
    let names = progress::show("listing", |_| calve_store::names(store))?;
    if is_json {
        return Ok(writeln!(io::stdout(), "{}", names.iter().map(to_json).collect::<Value>())?);
    }
    let mut rows = vec![["NAME", "AGE", "ID"].map(String::from)];
    for name in &names {
        let id =
            name.id().map_or_else(|error| format!("unreadable: {error}"), |id| id[..12].into());
        rows.push([name.location.name().into(), table::age(name.pushed), id]);
    }
    Ok(table::print(&rows)?)
}

fn to_json(name: &Name) -> Value {
    json!({
        "name": name.location.name(),
        "url": name.location.to_string(),
        "pushed": name.pushed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
        "id": name.id().ok(),
        "error": name.id().err().map(ToString::to_string),
    })
}

fn collect(args: GcArgs) -> Result<()> {
    let store = Store::from_env(args.store)?;
    let collection =
        Collection { grace: (!args.now).then_some(args.grace), is_dry_run: args.dry_run };
    let Collected { names, used_bytes, waiting_bytes, deleted_bytes } =
        progress::show("collecting", |_| calve_store::collect(&store, collection))?;
    let line = if args.json {
        let totals = json!({
            "names": names,
            "used_bytes": used_bytes,
            "waiting_bytes": waiting_bytes,
            "deleted_bytes": deleted_bytes,
        });
        totals.to_string()
    } else {
        let verb = if args.dry_run { "would delete" } else { "deleted" };
        let [used, waiting, deleted] = [used_bytes, waiting_bytes, deleted_bytes].map(mib);
        format!("{verb} {deleted}; {used} is in use, and {waiting} waits for a later run")
    };
    Ok(writeln!(io::stdout(), "{line}")?)
}
