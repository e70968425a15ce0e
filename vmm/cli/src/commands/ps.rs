//! `calve ps`

use std::io::{self, Write};

use anyhow::Result;
use calve_sandbox::{Home, Info};
use serde_json::Value;

use crate::describe::{self, Details, Filter};
use crate::output::table;
use crate::status;

/// List sandboxes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  calve ps --json | jq -r '.[].name'
  calve ps -q --label run=7 | xargs -r calve rm")]
pub(super) struct Args {
    #[command(flatten)]
    filter: Filter,
    /// Also list the detached sandboxes that have expired within the last day
    #[arg(short, long)]
    all: bool,
    /// Also show the time to live, ports, shares, source and labels
    #[arg(short, long, conflicts_with_all = ["quiet", "json"])]
    wide: bool,
    /// Print only the names
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let home = Home::from_env()?;
    let mut sandboxes = home.list()?;
    if args.all || args.filter.state.iter().any(|state| state == "expired") {
        sandboxes.extend(home.list_expired()?);
        sandboxes.sort_by_key(|info| (info.started, info.stop.is_none()));
        // One that is just expiring is in both lists.
        sandboxes.dedup_by_key(|info| info.id());
    }
    sandboxes.retain(|info| args.filter.admits(info));
    if args.json {
        writeln!(io::stdout(), "{}", sandboxes.iter().map(describe::to_json).collect::<Value>())?;
    } else if args.quiet {
        sandboxes.iter().try_for_each(|info| writeln!(io::stdout(), "{}", info.name))?;
    } else if args.wide {
        let heading = [
            "NAME", "AGE", "CPUS", "MEMORY", "ADDRESS", "TTL", "PORTS", "SHARES", "SOURCE",
            "LABELS", "STATE",
        ];
        print(heading, &sandboxes, wide_row)?;
    } else {
        print(["NAME", "AGE", "CPUS", "MEMORY", "ADDRESS", "STATE"], &sandboxes, row)?;
    }
    Ok(status::SUCCESS)
}

/// If any is in a group, a column for that comes before the state.
fn print<const N: usize>(
    heading: [&str; N],
    sandboxes: &[Info],
    row: fn(&Info) -> [String; N],
) -> io::Result<()> {
    let mut rows = vec![Vec::from(heading.map(String::from))];
    rows.extend(sandboxes.iter().map(|info| row(info).into()));
    if sandboxes.iter().any(|info| info.group.is_some()) {
        let groups = sandboxes.iter().map(|info| describe::list(info.group.clone()));
        for (row, cell) in rows.iter_mut().zip(["NETWORK".into()].into_iter().chain(groups)) {
            row.insert(N - 1, cell);
        }
    }
    table::print(&rows)
}

fn row(info: &Info) -> [String; 6] {
    [
        info.name.clone(),
        table::age(info.started),
        info.vcpus.to_string(),
        format!("{}M", info.memory_mib),
        info.address.map_or("-".into(), |address| address.to_string()),
        describe::state_text(info),
    ]
}

fn wide_row(info: &Info) -> [String; 11] {
    let [name, age, cpus, memory, address, state] = row(info);
    let Details { time_left, ports, shares, source, labels } = Details::of(info);
    [name, age, cpus, memory, address, time_left, ports, shares, source, labels, state]
}
