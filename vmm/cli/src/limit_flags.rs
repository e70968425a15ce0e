//! The flags for limits and labels, which a new sandbox and `calve update` share.

use std::time::Duration;

use calve_sandbox::{Builder, Update};
use calve_store::units::{parse_duration, parse_rate};

use crate::help;
use crate::placeholder::numbered;

/// A flag's value, which may be the word `none`.
#[derive(Clone, Copy)]
pub(crate) struct OrNone<T>(pub(crate) Option<T>);

fn or_none<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<OrNone<T>, String> {
    match text {
        "none" => Ok(OrNone(None)),
        _ => parse(text).map(|value| OrNone(Some(value))),
    }
}

pub(crate) fn parse_ttl(text: &str) -> Result<OrNone<Duration>, String> {
    or_none(text, parse_duration)
}

fn parse_cpus(text: &str) -> Result<OrNone<f64>, String> {
    or_none(text, |text| text.parse().map_err(|_| "expected a number of CPUs, such as 0.5".into()))
}

fn parse_bytes(text: &str) -> Result<OrNone<u64>, String> {
    or_none(text, parse_rate)
}

fn parse_count(text: &str) -> Result<OrNone<u64>, String> {
    or_none(text, |text| text.parse().map_err(|_| "expected a whole number".into()))
}

#[derive(clap::Args)]
#[command(next_help_heading = help::LIMITS)]
pub(crate) struct LimitFlags {
    /// Limit the CPU time to this many CPUs, such as 0.5. `none` lifts this or any other limit
    #[arg(long, value_name = "CPUS", value_parser = parse_cpus)]
    cpu_limit: Option<OrNone<f64>>,
    /// Limit the disk's reads and writes to this many bytes a second, such as 50M
    #[arg(long, value_name = "RATE", value_parser = parse_bytes)]
    disk_rate: Option<OrNone<u64>>,
    /// Limit the disk to this many requests a second
    #[arg(long, value_name = "N", value_parser = parse_count)]
    disk_iops: Option<OrNone<u64>>,
    /// Limit the network to this many bytes a second in each direction, such as 500K
    #[arg(long, value_name = "RATE", value_parser = parse_bytes)]
    net_rate: Option<OrNone<u64>>,
    /// Set a label, by which `calve ps --label` finds the sandbox
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    label: Vec<String>,
}

impl LimitFlags {
    pub(crate) fn is_empty(&self) -> bool {
        let rates = [self.disk_rate, self.disk_iops, self.net_rate];
        self.cpu_limit.is_none() && rates.iter().all(Option::is_none) && self.label.is_empty()
    }

    /// The number of `clone` takes the place of each `{i}` in a label's value.
    pub(crate) fn apply(&self, clone: Option<u32>, mut builder: Builder) -> Builder {
        builder = set(builder, self.cpu_limit, Builder::cpu_limit);
        builder = set(builder, self.disk_rate, Builder::disk_rate);
        builder = set(builder, self.disk_iops, Builder::disk_iops);
        builder = set(builder, self.net_rate, Builder::network_rate);
        for (key, value) in self.labels() {
            builder = builder.label(key, numbered(value.as_ref(), clone).to_string_lossy());
        }
        builder
    }

    pub(crate) fn add_to(&self, mut update: Update) -> Update {
        update = set(update, self.cpu_limit, Update::cpu_limit);
        update = set(update, self.disk_rate, Update::disk_rate);
        update = set(update, self.disk_iops, Update::disk_iops);
        update = set(update, self.net_rate, Update::network_rate);
        for (key, value) in self.labels() {
            update = update.label(key, value);
        }
        update
    }

    fn labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.label.iter().map(|label| label.split_once('=').unwrap_or((label, "")))
    }
}

/// Calls `setter` if the flag was given.
fn set<S, T>(settings: S, flag: Option<OrNone<T>>, setter: fn(S, Option<T>) -> S) -> S {
    match flag {
        Some(OrNone(value)) => setter(settings, value),
        None => settings,
    }
}
