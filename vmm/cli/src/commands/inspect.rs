//! `calve inspect`: describes a snapshot or a sandbox.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use calve_arch::cpu::CpuReport;
use calve_sandbox::{Home, Info};
use calve_snapshot::chain::{Chain, Link};
use calve_snapshot::directory::{STATE, is_group};
use calve_snapshot::memory::{PAGE_SIZE, Pages};
use calve_vm::{DeviceConfig, Host, Snapshot};
use serde::Serialize;

use crate::status;

/// Describe a snapshot and say whether this host can run it, or describe a sandbox
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  calve inspect py.snap --json\n  calve inspect w7")]
pub(super) struct Args {
    /// The snapshot's directory or, if there is no such snapshot, a sandbox's name
    snapshot: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Description {
    cpus: u8,
    memory_mib: u64,
    cpu: CpuReport,
    age_seconds: u64,
    runs_here: bool,
    why_not: Option<String>,
    devices: Vec<Device>,
    working_set: Option<WorkingSet>,
    /// The snapshot itself, and then each parent.
    chain: Vec<Directory>,
}

#[derive(Serialize)]
struct Device {
    kind: &'static str,
    /// Only for a kind of which a machine can have several.
    id: Option<String>,
}

impl Device {
    fn of(config: &DeviceConfig) -> Self {
        let (kind, id) = config.kind_and_id();
        Self { kind, id: id.map(String::from) }
    }

    fn label(&self) -> String {
        self.id.as_ref().map_or(self.kind.into(), |id| format!("{} {id:?}", self.kind))
    }
}

#[derive(Serialize)]
struct WorkingSet {
    used_bytes: u64,
    written_bytes: u64,
}

#[derive(Serialize)]
struct Directory {
    path: String,
    id: String,
    created: u64,
    /// The RAM that a diff holds.
    diff_bytes: Option<u64>,
    stored_bytes: u64,
}

/// The sandbox that is meant, if it is not a snapshot.
fn find_sandbox(path: &Path) -> Option<Info> {
    let name = path.to_str().filter(|_| !path.join(STATE).exists() && !is_group(path))?;
    (!name.contains('/')).then(|| Home::from_env().ok()?.info(name).ok())?
}

pub(super) fn run(args: &Args) -> Result<u8> {
    if let Some(info) = find_sandbox(&args.snapshot) {
        super::inspect_sandbox::print(&info, args.json)?;
        return Ok(status::SUCCESS);
    }
    if is_group(&args.snapshot) {
        super::inspect_group::run(&args.snapshot, args.json, describe_snapshot, print)?;
        return Ok(status::SUCCESS);
    }
    let description = describe_snapshot(&args.snapshot)?;
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&description)?)?;
    } else {
        print(&description, &mut io::stdout())?;
    }
    Ok(status::SUCCESS)
}

fn describe_snapshot(path: &Path) -> Result<Description> {
    let snapshot = Snapshot::open(path)?;
    let chain = Chain::open(path)?;
    let chain = chain.links.iter().map(describe).collect::<Result<Vec<_>>>()?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let why_not = Host::open().and_then(|host| snapshot.check_host(&host)).err();
    Ok(Description {
        cpus: snapshot.vcpus(),
        memory_mib: snapshot.memory_mib(),
        cpu: snapshot.cpu_report(),
        age_seconds: now.saturating_sub(chain[0].created),
        runs_here: why_not.is_none(),
        why_not: why_not.map(|error| error.to_string()),
        devices: snapshot.devices().iter().map(Device::of).collect(),
        working_set: snapshot.working_set.as_ref().map(|set| WorkingSet {
            used_bytes: bytes_in(&set.used),
            written_bytes: bytes_in(&set.written),
        }),
        chain,
    })
}

fn describe(Link { directory, info, runs }: &Link) -> Result<Directory> {
    let stored = |name: &String| Ok(directory.file(name)?.metadata()?.blocks() * 512);
    Ok(Directory {
        path: directory.path().to_string_lossy().into(),
        id: info.id.to_string(),
        created: info.created,
        diff_bytes: runs.as_deref().map(bytes_in),
        stored_bytes: directory.own_names()?.iter().map(stored).sum::<Result<_>>()?,
    })
}

fn bytes_in(runs: &[Pages]) -> u64 {
    // A snapshot is refused unless its runs are in order and in bounds, so this cannot overflow.
    runs.iter().map(|run| (run.end - run.start) * PAGE_SIZE as u64).sum()
}

/// In the largest unit of which there are two.
fn age(seconds: u64) -> String {
    let mut units = [(86_400, "days"), (3600, "hours"), (60, "minutes")].into_iter();
    let (len, unit) = units.find(|(len, _)| seconds >= 2 * len).unwrap_or((1, "s"));
    format!("{} {unit}", seconds / len)
}

fn print(description: &Description, out: &mut impl Write) -> io::Result<()> {
    let Description { cpus, memory_mib, cpu, why_not, devices, working_set, chain, .. } =
        description;
    let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    writeln!(out, "Machine      {cpus} vCPUs, {memory_mib} MiB")?;
    writeln!(out, "CPU          {}", cpu.summary())?;
    writeln!(
        out,
        "Runs here    {}",
        why_not.as_ref().map_or("yes".into(), |why| format!("no; {why}"))
    )?;
    writeln!(out, "Age          {}", age(description.age_seconds))?;
    let devices: Vec<_> = devices.iter().map(Device::label).collect();
    writeln!(
        out,
        "Devices      {}",
        if devices.is_empty() { "none".into() } else { devices.join(", ") }
    )?;
    match working_set {
        Some(set) => writeln!(
            out,
            "Working set  {} used, {} written",
            mib(set.used_bytes),
            mib(set.written_bytes)
        )?,
        None => writeln!(out, "Working set  none; `calve record` makes one")?,
    }
    for (index, Directory { path, id, diff_bytes, stored_bytes, .. }) in chain.iter().enumerate() {
        let kind = diff_bytes.map_or("full".into(), |bytes| format!("a diff of {}", mib(bytes)));
        let label = if index == 0 { "Snapshot" } else { "Parent" };
        writeln!(out, "{label:13}{path:?}: {kind}, {} on disk, id {id}", mib(*stored_bytes))?;
    }
    Ok(())
}
