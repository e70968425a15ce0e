//! `calve demo`

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use calve_probe::Arena;
use calve_sandbox::{Builder, Home, Sandbox};
use calve_snapshot::directory;
use calve_vm::Host;
use serde::Serialize;

use super::try_jail::JailKind;
use crate::output::milliseconds;
use crate::process::{OWN_PROGRAM, raise_open_file_limit, report};
use crate::status;

const GUEST_MIB: u64 = 256;
const WARM_MIB: u64 = 32;
const DIRTY_MIB: u64 = 1;

/// Try calve on a built-in guest: boot it, snapshot it, and time its clones
#[derive(clap::Args)]
pub(super) struct Args {
    /// The number of clones
    #[arg(short = 'n', long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..=2000))]
    clones: u16,
    /// Keep the snapshot in this directory
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Figures {
    boot_ms: f64,
    snapshot_ms: f64,
    snapshot_kib: u64,
    jail: Option<JailKind>,
    clones: Vec<CloneFigures>,
}

#[derive(Serialize)]
struct CloneFigures {
    uid: u32,
    /// From before the process is spawned until the guest reports that it has its own identity.
    restore_ms: f64,
    /// This and the next two add up the VMM and its supervisor.
    shared_kib: u64,
    private_kib: u64,
    pss_kib: u64,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    Host::open()?;
    raise_open_file_limit();
    let scratch = tempfile::tempdir().context("cannot create a temporary directory")?;
    let (kernel, home) = (scratch.path().join("probe"), Home::at(&scratch)?);
    fs::write(&kernel, calve_probe::ELF).with_context(|| format!("cannot write {kernel:?}"))?;
    let snapshot = args.keep.clone().unwrap_or_else(|| scratch.path().join("snapshot"));
    let not_jailed =
        |error: &_| report(format_args!("the clones are not jailed: {error}; see `calve doctor`"));
    let jail = JailKind::best().inspect_err(not_jailed).ok();
    let start = |builder: Builder| {
        let builder = builder.home(home.clone()).program(OWN_PROGRAM);
        if jail.is_some() { builder.start() } else { builder.without_jail().start() }
    };

    let started = Instant::now();
    let parent = start(Builder::from_kernel(kernel).memory_mib(GUEST_MIB))?;
    let boot_ms = milliseconds(started.elapsed());
    parent.info().warnings.iter().for_each(report);
    let mut warm = Arena::default();
    warm.stamp(WARM_MIB, 0xca1fe);
    run_in_probe(&parent, &format!("stamp {WARM_MIB} 0xca1fe"))?;
    let started = Instant::now();
    parent.snapshot(&snapshot)?;
    let snapshot_ms = milliseconds(started.elapsed());
    let snapshot_kib = snapshot.join(directory::MEMORY).metadata()?.blocks() / 2;
    drop(parent);

    let clone = |_| {
        let started = Instant::now();
        let clone = start(Builder::from_snapshot(&snapshot))?;
        Ok((clone, milliseconds(started.elapsed())))
    };
    let (clones, times): (Vec<_>, Vec<_>) = (0..args.clones).map(clone).collect::<Result<_>>()?;
    check_memory(&clones, &warm)?;
    let measured = clones.iter().zip(times).map(|(clone, time)| measure(clone, time));
    let figures = Figures {
        boot_ms,
        snapshot_ms,
        snapshot_kib,
        jail,
        clones: measured.collect::<Result<_>>()?,
    };
    // Closing a VM waits in the kernel for milliseconds, so close them all at once.
    std::thread::scope(|scope| {
        for clone in clones {
            scope.spawn(|| drop(clone));
        }
    });
    home.wait_for_teardown()?;

    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&figures)?)?;
    } else {
        describe(&figures, args.keep.as_deref(), &mut io::stdout())?;
    }
    Ok(status::SUCCESS)
}

/// Runs one of the probe guest's commands, and returns the number that it prints.
fn run_in_probe(sandbox: &Sandbox, command: &str) -> Result<u64> {
    let output = sandbox.command(command).output()?;
    let answer = String::from_utf8_lossy(&output.stdout);
    let number =
        answer.trim_end().strip_prefix("= ").and_then(|hex| u64::from_str_radix(hex, 16).ok());
    number.with_context(|| {
        format!("the guest's `{command}` printed {answer:?}, with {}", output.status)
    })
}

/// Every clone must find its parent's memory, and after all have written, only its own changes.
fn check_memory(clones: &[Sandbox], warm: &Arena) -> Result<()> {
    let sum = format!("sum {WARM_MIB}");
    for (number, clone) in (1..).zip(clones) {
        ensure!(
            run_in_probe(clone, &sum)? == warm.sum(WARM_MIB),
            "the memory of clone {number} differs from its parent's"
        );
        run_in_probe(clone, &format!("stamp {DIRTY_MIB} {number}"))?;
    }
    for (number, clone) in (1..).zip(clones) {
        let mut own = warm.clone();
        own.stamp(DIRTY_MIB, number);
        ensure!(
            run_in_probe(clone, &sum)? == own.sum(WARM_MIB),
            "clone {number} lost its own writes, or sees another clone's"
        );
    }
    Ok(())
}

fn measure(clone: &Sandbox, restore_ms: f64) -> Result<CloneFigures> {
    let info = clone.info();
    let read = |pid| {
        fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))
            .context("cannot read a clone's memory map")
    };
    let text = read(info.pid)? + &read(info.supervisor_pid)?;
    let total = |prefix: &str| {
        let values = text
            .lines()
            .filter(|line| line.starts_with(prefix))
            .map(|line| line.split_whitespace().nth(1));
        values.filter_map(|value| value?.parse::<u64>().ok()).sum()
    };
    let (shared_kib, private_kib, pss_kib) = (total("Shared_"), total("Private_"), total("Pss:"));
    Ok(CloneFigures { uid: info.uid, restore_ms, shared_kib, private_kib, pss_kib })
}

fn describe(figures: &Figures, kept: Option<&Path>, out: &mut impl Write) -> io::Result<()> {
    let Figures { boot_ms, snapshot_ms, snapshot_kib, jail, clones } = figures;
    let count = clones.len();
    let mut times: Vec<_> = clones.iter().map(|clone| clone.restore_ms).collect();
    times.sort_by(f64::total_cmp);
    let total_mib =
        |kib: fn(&CloneFigures) -> u64| clones.iter().map(kib).sum::<u64>() as f64 / 1024.0;
    let shared = total_mib(|clone| clone.shared_kib) / count as f64;
    let private = total_mib(|clone| clone.private_kib) / count as f64;
    let jail = match jail {
        Some(JailKind::OwnUid) => {
            "each has its own uid, an empty root, no network and a seccomp filter"
        }
        Some(JailKind::UserNamespace) => {
            "each has a user namespace, an empty root, no network and a seccomp filter"
        }
        None => "none, only a seccomp filter",
    };
    writeln!(
        out,
        "Boot     a {GUEST_MIB} MiB guest in {boot_ms:.1} ms, which then filled {WARM_MIB} MiB"
    )?;
    writeln!(out, "Snapshot {} MiB on disk in {snapshot_ms:.0} ms", snapshot_kib / 1024)?;
    if let Some(directory) = kept {
        writeln!(out, "         kept in {directory:?}")?;
    }
    let (fastest, median, slowest) = (times[0], times[count / 2], times[count - 1]);
    writeln!(
        out,
        "Restore  {count} clones, {median:.1} ms from process start to first answer ({fastest:.1} to {slowest:.1})"
    )?;
    writeln!(out, "Jail     {jail}")?;
    writeln!(
        out,
        "Check    each summed its parent's memory, wrote {DIRTY_MIB} MiB, and saw no other's writes"
    )?;
    writeln!(out, "Memory   {shared:.1} MiB shared and {private:.1} MiB private in each clone")?;
    let (used, unshared) = (total_mib(|clone| clone.pss_kib), (shared + private) * count as f64);
    writeln!(out, "         {used:.0} MiB in all, where copies would take {unshared:.0} MiB")
}
