//! The rows on real Linux. `tools/bench/linux` builds the guest, and runs this where Linux boots.

mod api;
mod boot;
mod build;
mod commands;
mod group;
mod home;
mod job;
mod life;
mod memory;
mod network;
mod serve;
mod setup;
mod store;
mod vmm;

use std::env;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use serde_json::json;

use self::api::Vmm;
use self::setup::Setup;
use self::vmm::Api;
use crate::report;
use crate::subject::CALVE;

#[derive(Args)]
pub(crate) struct Options {
    /// The calve to measure
    #[arg(long, value_name = "PATH")]
    calve: PathBuf,
    /// The small kernel's directory, which has its vmlinux and its bzImage
    #[arg(long, value_name = "DIR")]
    kernel: PathBuf,
    /// An ext4 image with Python, NumPy and /worker.py
    #[arg(long, value_name = "FILE")]
    disk: PathBuf,
    /// A tar archive with Python and NumPy
    #[arg(long, value_name = "FILE")]
    archive: PathBuf,
    /// Firecracker, to compare with in the groups `api` and `life`
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// A Cloud Hypervisor that has copy-on-write restore, to compare with in the group `api`
    #[arg(long, value_name = "PATH")]
    cloud_hypervisor: Option<PathBuf>,
    /// Another calve, to compare the small job's clones and the network with
    #[arg(long, value_name = "PATH")]
    baseline: Option<PathBuf>,
    /// Another kernel's directory, to compare with in the group `boot`, on any --baseline
    #[arg(long, value_name = "DIR")]
    baseline_kernel: Option<PathBuf>,
    /// Samples for each row; slow rows take a third as many [default: 15, or in the lab 3]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
    /// Run only these groups of rows
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    only: Vec<Group>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Group {
    /// Boots and clones through each VMM's API
    Api,
    /// Whole `calve` commands
    Commands,
    /// Suspends, checkpoints and rollbacks
    Life,
    /// What the first clone on a host fetches from a store
    Store,
    /// What a VMM still holds after its guest has freed 150 MiB
    Memory,
    /// What the user network carries and costs
    Network,
    /// Forks of a group of 3 sandboxes in mid-traffic
    Groups,
    /// A boot, up to its command's exit
    Boot,
    /// A build of a Dockerfile, and its rebuild
    Build,
    /// The memory of `calve serve` while 1 GiB passes through it, or a client stops reading
    Serve,
}

impl Group {
    /// Its key in the JSON, and its table's title.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Api => ("api", "Through the API, from spawn to the answer"),
            Self::Boot => ("boot", "A boot, from spawn to exit"),
            Self::Build => ("build", "A Dockerfile that adds Python and NumPy, and runs them"),
            Self::Commands => ("commands", "Whole commands, from spawn to exit"),
            Self::Groups => ("groups", "A group of 3 guests of 512 MiB, forked in mid-traffic"),
            Self::Life => ("life", "A 1 GiB guest, saved after 10 MiB of change, and restored"),
            Self::Memory => {
                ("memory", "The host's memory after a guest has used and freed 150 MiB")
            }
            Self::Network => ("network", "The user network, to a server on the same host"),
            Self::Serve => ("serve", "The peak resident memory of `calve serve`"),
            Self::Store => ("store", "The first clone from a store, with a 1 GiB root disk"),
        }
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (clock, default_rounds) = clock(&options.only)?;
    let rounds = options.rounds.unwrap_or(default_rounds);
    let setup = Setup::new(&options.kernel, &options.disk, rounds)?;
    let calve = setup.install(CALVE, &options.calve)?;
    let install = |name, path: &Option<PathBuf>| {
        path.as_ref().map(|path| setup.install(name, path)).transpose()
    };
    let firecracker = install("firecracker", &options.firecracker)?;
    let cloud_hypervisor = install("cloud-hypervisor", &options.cloud_hypervisor)?;
    let baseline = install("baseline", &options.baseline)?;

    if !options.json {
        println!("Clock: {clock}");
        println!("\"Added\" is a clone's time less its parent's.");
        println!("\"Times better\" compares the first two columns.");
    }
    let mut results = json!({"clock": clock});
    let groups = if options.only.is_empty() { Group::value_variants() } else { &options.only };
    for group in groups {
        let columns = match group {
            Group::Api => {
                let peers =
                    [(&firecracker, Api::Firecracker), (&cloud_hypervisor, Api::CloudHypervisor)];
                let mut vmms = vec![Vmm::new(calve.clone(), Api::Firecracker)];
                for (program, api) in peers {
                    vmms.extend(program.clone().map(|program| Vmm::new(program, api)));
                }
                api::measure(&mut vmms, &setup)?;
                vmms.into_iter().map(|vmm| (vmm.program.name, vmm.samples)).collect()
            }
            Group::Commands => {
                let mut columns = vec![(calve.name, commands::measure(&calve, &setup)?)];
                if let Some(other) = &baseline {
                    columns.push((other.name, commands::measure_baseline(other, &setup)?));
                }
                columns
            }
            Group::Groups => vec![(calve.name, group::measure(&calve, &setup)?)],
            Group::Life => {
                let mut columns = vec![(calve.name, life::measure_calve(&calve, &setup)?)];
                if let Some(peer) = &firecracker {
                    columns.push((peer.name, life::measure_firecracker(peer, &setup)?));
                }
                columns
            }
            Group::Boot => {
                let mut columns =
                    vec![(calve.name, boot::measure(&calve, &setup, &setup.kernels())?)];
                if let Some(kernel) = &options.baseline_kernel {
                    let kernel = setup.copy_baseline_kernel(kernel)?;
                    let program = baseline.as_ref().unwrap_or(&calve);
                    columns.push(("baseline", boot::measure(program, &setup, &kernel)?));
                }
                columns
            }
            Group::Build => vec![(calve.name, build::measure(&calve, &setup, &options.archive)?)],
            Group::Memory => vec![(calve.name, memory::measure(&calve, &setup)?)],
            Group::Network => {
                let mut columns = vec![(calve.name, network::measure(&calve, &setup, false)?)];
                if let Some(other) = &baseline {
                    columns.push((other.name, network::measure(other, &setup, true)?));
                }
                columns
            }
            Group::Serve => vec![(calve.name, serve::measure(&calve, &setup)?)],
            Group::Store => vec![(calve.name, store::measure(&calve, &setup)?)],
        };
        let columns: Vec<_> = columns.iter().map(|(name, samples)| (*name, samples)).collect();
        let (key, title) = group.names();
        if options.json {
            results[key] = report::json(&columns).parse()?;
        } else {
            println!("\n{title}\n{}", report::table(&columns));
        }
    }
    if options.json {
        println!("{results:#}");
    }
    Ok(())
}

/// Says what a millisecond is here, and how many samples a row needs. The lab is slow, but its
/// figures repeat.
fn clock(groups: &[Group]) -> Result<(&'static str, u32)> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    match (is_set("CALVE_LAB"), is_set("LAB_SLOW_CLOCK")) {
        (false, _) => Ok(("real time", 15)),
        (true, true) => {
            Ok(("the lab's instruction clock, where 1 ms is a million instructions", 3))
        }
        (true, false) if matches!(groups, [Group::Serve]) => Ok(("none, as nothing is timed", 1)),
        (true, false) => bail!("times in the lab mean nothing unless it has LAB_SLOW_CLOCK=1"),
    }
}
