//! Times calve, and optionally another VMM with Firecracker's API beside it.
//!
//! This is a developer's tool. It starts the VMMs that it is given as its children, and trusts
//! them. Groups that use jails or taps need root.

mod block;
mod chain;
mod chart;
mod context;
mod devices;
mod fork;
mod lifecycle;
mod linux;
mod listing;
mod net;
mod report;
mod sandbox;
mod scale;
mod serve;
mod stream;
mod subject;
mod vsock;
mod working_set;

use std::fs;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use calve_harness::{Namespace, Tap};
use clap::{Parser, Subcommand, ValueEnum};

use crate::subject::Subject;
use crate::working_set::Cache;

/// Times calve with the probe guest, alternating with a peer if one is given.
///
/// Boot and restore clocks start before the process exists and stop at the guest's checked answer.
/// Unless a group says otherwise, the guest has 512 MiB, 128 of them used, and the page cache is
/// warm. Files go in TMPDIR.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Options {
    #[command(subcommand)]
    guest: Option<OtherGuest>,
    /// The VMM [default: calve, beside this program]
    #[arg(long, value_name = "PATH")]
    calve: Option<PathBuf>,
    /// Its jailer [default: calve-jailer, beside this program]
    #[arg(long, value_name = "PATH")]
    jailer: Option<PathBuf>,
    /// Another VMM with Firecracker's API, to compare with
    #[arg(long, value_name = "VMM[,JAILER]")]
    peer: Option<String>,
    /// Samples for each row; slow rows take a quarter as many
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How many jailed clones start at once
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(2..))]
    clones: u32,
    /// How many are alive at once in the groups `thousand`, `listing` and `serve`
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(2..))]
    crowd: u32,
    /// Also draw how many times better than the peer calve is, as SVG
    #[arg(long, value_name = "FILE", requires = "peer")]
    chart: Option<PathBuf>,
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
    /// Run only these groups of rows
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    only: Vec<Group>,
}

#[derive(Subcommand)]
enum OtherGuest {
    /// Times a warm Python on real Linux, in place of the probe; run it by tools/bench/linux
    Linux(linux::Options),
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Group {
    Boot,
    Snapshot,
    Restore,
    /// Needs root
    Jailed,
    Block,
    /// Needs root
    Net,
    Vsock,
    /// Restore with and without devices; needs root
    Devices,
    /// The pause of a guest that uses 1.5 GiB and keeps rewriting 4 MiB
    Fork,
    /// Restore with and without a working set, on a warm and a cold cache
    WorkingSet,
    /// Clone from 8 diffs of 1 MiB each; calve only
    Chain,
    /// Restore of an 8 GiB guest; calve only
    Large,
    /// 8 clones read 512 MiB and 4 of them write 64, which takes 768 MiB at best
    Sharing,
    /// 1,000 jailed clones at once; calve only, needs root
    Thousand,
    /// `ps` and `stats` with 100 sandboxes and with 1,000; calve only
    Listing,
    /// `build` with a context of 20,000 files and of 200,000; calve only
    Context,
    /// `calve serve` beside the library, and with 1,000 sandboxes and 100 clients; calve only
    Serve,
    /// Clones of 1 GiB of random RAM in SeaweedFS, from an empty cache; calve only, needs root
    Stream,
}

impl Group {
    fn needs_root(self) -> bool {
        matches!(self, Self::Jailed | Self::Net | Self::Devices | Self::Thousand | Self::Stream)
    }

    fn measure(self, subjects: &mut [Subject], options: &Options) -> Result<()> {
        let Options { rounds, clones, .. } = *options;
        let slow_rounds = (rounds / 4).max(3).min(rounds);
        let mut interleave = |rounds, step: &dyn Fn(&mut Subject) -> Result<()>| {
            subject::interleave(subjects, rounds, step)
        };
        match self {
            Self::Boot => interleave(rounds, &lifecycle::boot),
            Self::Snapshot => interleave(slow_rounds, &lifecycle::snapshot),
            Self::Restore => {
                interleave(rounds, &lifecycle::restore)?;
                interleave(rounds, &lifecycle::restore_and_work)
            }
            Self::Jailed => {
                // Interleaved, so that the library's rows can be compared with the API's.
                for (rounds, count) in [(rounds, 1), (slow_rounds, clones)] {
                    for _ in 0..rounds {
                        interleave(1, &|subject| lifecycle::jailed(subject, count))?;
                        interleave(1, &|subject| sandbox::clones(subject, count))?;
                    }
                }
                Ok(())
            }
            Self::Block => interleave(slow_rounds, &block::measure),
            Self::Net => interleave(slow_rounds, &net::measure),
            Self::Vsock => interleave(slow_rounds, &vsock::measure),
            Self::Devices => {
                let namespace = Namespace::new()?;
                let tap = Tap::new(&namespace, net::TAP)?;
                for _ in 0..rounds {
                    interleave(1, &devices::restore_bare)?;
                    interleave(1, &|subject| devices::restore(subject, &namespace, &tap))?;
                }
                Ok(())
            }
            Self::Fork => interleave(1, &|subject| fork::measure(subject, slow_rounds)),
            Self::WorkingSet => {
                interleave(rounds, &|subject| working_set::measure(subject, Cache::Warm))?;
                interleave(slow_rounds, &|subject| working_set::measure(subject, Cache::Cold))
            }
            Self::Chain => subject::interleave(&mut subjects[..1], rounds, chain::measure),
            Self::Large => subject::interleave(&mut subjects[..1], rounds, scale::large),
            Self::Sharing => interleave(slow_rounds.min(3), &scale::sharing),
            Self::Thousand => scale::many_clones(&mut subjects[0], options.crowd),
            Self::Listing => listing::measure(&mut subjects[0], options.crowd, slow_rounds),
            Self::Context => context::measure(&mut subjects[0], slow_rounds.min(3)),
            Self::Serve => serve::measure(&mut subjects[0], rounds, options.crowd),
            Self::Stream => stream::measure(&mut subjects[0], slow_rounds),
        }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(OtherGuest::Linux(options)) = &options.guest {
        return linux::run(options);
    }
    let mut subjects = subjects(&options)?;
    let groups = if options.only.is_empty() { Group::value_variants() } else { &options.only };
    for group in groups {
        if group.needs_root() && !rustix::process::geteuid().is_root() {
            ensure!(options.only.is_empty(), "the {group:?} rows need root");
            eprintln!("calve-bench: leaving out the {group:?} rows, which need root");
            continue;
        }
        group.measure(&mut subjects, &options)?;
    }
    let columns: Vec<_> = subjects.iter().map(|subject| (subject.name, &subject.samples)).collect();
    println!("{}", if options.json { report::json(&columns) } else { report::table(&columns) });
    if let Some(path) = &options.chart {
        let chart = chart::svg(&report::ratios(&columns));
        fs::write(path, chart).with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(())
}

fn subjects(options: &Options) -> Result<Vec<Subject>> {
    let own_path = std::env::current_exe()?;
    let locate = |given: &Option<PathBuf>, name| match given {
        Some(path) => path::absolute(path),
        None => Ok(own_path.with_file_name(name)),
    };
    let (calve, jailer) =
        (locate(&options.calve, "calve")?, locate(&options.jailer, "calve-jailer")?);
    let mut subjects = vec![Subject::new(subject::CALVE, calve, Some(jailer))?];
    if let Some(peer) = &options.peer {
        let (vmm, jailer) = match peer.split_once(',') {
            Some((vmm, jailer)) => (vmm, Some(path::absolute(jailer)?)),
            None => (peer.as_str(), None),
        };
        subjects.push(Subject::new("peer", path::absolute(vmm)?, jailer)?);
    }
    Ok(subjects)
}
