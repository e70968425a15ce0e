//! `calve stats`

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use calve_sandbox::{Error, GuestUsage, Home, Info, Sandbox, Usage};
use calve_store::units::parse_duration;
use serde_json::{Value, json};

use crate::describe::Filter;
use crate::flags::reference;
use crate::output::table::{self, size};
use crate::process::report;
use crate::status;

const TABLE_INTERVAL: Duration = Duration::from_millis(500);
const GUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Show the CPU, memory, disk and network that sandboxes use
#[derive(clap::Args)]
#[command(after_help = "\
CPU is in percent of one CPU. MEMORY is a sandbox's own, and SHARED is what it maps from files such
as its snapshot. DISK is the space that its writes take on the host. The rest are totals.

Examples:
  calve stats
  calve stats w7 --guest --json")]
pub(super) struct Args {
    /// The names of the sandboxes [default: all that are running]
    names: Vec<String>,
    #[command(flatten)]
    filter: Filter,
    /// Measure the CPU's use over this long [default: 500ms, or with --json not at all]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    interval: Option<Duration>,
    /// Also ask each guest how much memory and disk space it has left
    #[arg(long)]
    guest: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

struct Sample {
    info: Info,
    usage: Usage,
    taken: Instant,
    cpu_percent: Option<f64>,
    guest: Option<GuestUsage>,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let home = Home::from_env()?;
    let mut sandboxes = if args.names.is_empty() {
        home.list()?.into_iter().filter(|info| info.stop.is_none() && !info.is_suspended).collect()
    } else {
        args.names.iter().map(|name| Ok(home.open(name)?.info())).collect::<Result<Vec<_>>>()?
    };
    sandboxes.retain(|info| args.filter.admits(info));

    let mut status = status::SUCCESS;
    let mut keep = |sample| match sample {
        Ok(sample) => Some(sample),
        // Sandboxes come and go while all are measured.
        Err(
            Error::NotFound(_) | Error::Starting(_) | Error::Suspended(_) | Error::Stopped { .. },
        ) if args.names.is_empty() => None,
        Err(error) => {
            report(error);
            status = status::OWN_FAILURE;
            None
        }
    };
    let mut samples: Vec<_> =
        sandboxes.into_iter().filter_map(|info| keep(measure(&home, info))).collect();
    if let Some(interval) = args.interval.or((!args.json).then_some(TABLE_INTERVAL)) {
        samples =
            samples.into_iter().filter_map(|it| keep(measure_again(&home, it, interval))).collect();
    }
    if args.guest {
        for sample in samples.iter_mut().filter(|sample| !sample.info.waits_for_space) {
            let usage =
                open(&home, &sample.info).and_then(|it| it.guest_usage(Some(GUEST_TIMEOUT)));
            let name = &sample.info.name;
            sample.guest = usage.inspect_err(|error| report(format_args!("{name}: {error}"))).ok();
        }
    }
    if args.json {
        writeln!(io::stdout(), "{}", samples.iter().map(to_json).collect::<Value>())?;
    } else {
        print_table(&samples, args.guest)?;
    }
    Ok(status)
}

/// One sandbox's object, as `--json` prints it.
pub(super) fn of_one(sandbox: &Sandbox, asks_guest: bool) -> Result<Value> {
    let (info, usage) = (sandbox.info(), sandbox.usage()?);
    let guest = asks_guest.then(|| sandbox.guest_usage(Some(GUEST_TIMEOUT))).transpose()?;
    Ok(to_json(&Sample { info, usage, taken: Instant::now(), cpu_percent: None, guest }))
}

/// No handle is kept, since there may be more sandboxes than fds.
fn open(home: &Home, info: &Info) -> calve_sandbox::Result<Sandbox> {
    home.open(&reference(info))
}

fn measure(home: &Home, info: Info) -> calve_sandbox::Result<Sample> {
    let usage = open(home, &info)?.usage().map_err(|error| match error {
        Error::Config(message) => Error::Config(format!("{}: {message}", info.name)),
        error => error,
    })?;
    Ok(Sample { info, usage, taken: Instant::now(), cpu_percent: None, guest: None })
}

fn measure_again(home: &Home, first: Sample, interval: Duration) -> calve_sandbox::Result<Sample> {
    std::thread::sleep(interval.saturating_sub(first.taken.elapsed()));
    let second = measure(home, first.info)?;
    let used = second.usage.cpu_time.saturating_sub(first.usage.cpu_time);
    let share = used.div_duration_f64(second.taken - first.taken);
    Ok(Sample { cpu_percent: Some((share * 1000.0).round() / 10.0), ..second })
}

fn to_json(Sample { info, usage, cpu_percent, guest, .. }: &Sample) -> Value {
    let guest = guest.map(|guest| {
        json!({
            "memory_total_bytes": guest.memory_total_bytes,
            "memory_available_bytes": guest.memory_available_bytes,
            "disk_total_bytes": guest.disk_total_bytes,
            "disk_available_bytes": guest.disk_available_bytes,
            "oom_kills": guest.oom_kills,
        })
    });
    json!({
        "name": info.name,
        "id": info.id(),
        "cpu_seconds": usage.cpu_time.as_secs_f64(),
        "cpu_percent": cpu_percent,
        "memory_bytes": usage.memory_bytes,
        "shared_memory_bytes": usage.shared_memory_bytes,
        "disk_bytes": usage.disk_bytes,
        "disk_read_bytes": usage.disk_read_bytes,
        "disk_written_bytes": usage.disk_written_bytes,
        "net_received_bytes": usage.network_received_bytes,
        "net_sent_bytes": usage.network_sent_bytes,
        "guest": guest,
    })
}

fn print_table(samples: &[Sample], shows_guest: bool) -> io::Result<()> {
    let heading = [
        "NAME",
        "CPU",
        "MEMORY",
        "SHARED",
        "DISK",
        "READ",
        "WRITTEN",
        "RECEIVED",
        "SENT",
        "FREE MEMORY",
        "FREE DISK",
    ];
    let mut rows = vec![heading.map(String::from)];
    for Sample { info, usage, cpu_percent, guest, .. } in samples {
        rows.push([
            info.name.clone(),
            format!("{:.0}%", cpu_percent.unwrap_or_default()),
            size(usage.memory_bytes),
            size(usage.shared_memory_bytes),
            size(usage.disk_bytes),
            size(usage.disk_read_bytes),
            size(usage.disk_written_bytes),
            size(usage.network_received_bytes),
            size(usage.network_sent_bytes),
            guest.map_or("-".into(), |guest| size(guest.memory_available_bytes)),
            guest.map_or("-".into(), |guest| size(guest.disk_available_bytes)),
        ]);
    }
    if shows_guest {
        return table::print(&rows);
    }
    table::print(&Vec::from_iter(rows.into_iter().map(|[host @ .., _, _]| host)))
}
