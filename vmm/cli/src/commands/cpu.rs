//! `calve cpu`, and the value of `--cpu`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use calve_machine::internal::cpu::{Component, Cpu};
use calve_machine::{CpuFeatures, Host};
use serde::{Deserialize, Serialize};

use crate::status;

/// A hundred times what a host's report takes.
const MAX_FILE_LEN: u64 = 256 << 10;

/// Print the CPU that this host can give a guest, or the baseline that several hosts share
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  ssh old calve cpu >old.cpu; ssh new calve cpu >new.cpu
  calve cpu old.cpu new.cpu >fleet.cpu
  calve run -d --name warm --cpu fleet.cpu --rootfs ./py")]
pub(super) struct Args {
    /// What this command printed on each host, as text or JSON
    #[arg(value_name = "FILE")]
    reports: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The CPU of a host, of a baseline or of a snapshot.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) vendor: String,
    pub(super) level: Option<String>,
    pub(super) tsc_khz: Option<u32>,
    can_scale_tsc: Option<bool>,
    pub(super) features: Vec<String>,
    /// What else must be equal for two hosts to share a feature.
    details: BTreeMap<String, String>,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let report = match &args.reports[..] {
        [] => Report::of_host(&Host::open()?)?,
        [first, others @ ..] => others.iter().try_fold(Report::read(first)?, |common, path| {
            common.shared_with(&Report::read(path)?).with_context(|| format!("{path:?} is apart"))
        })?,
    };
    if args.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    } else {
        report.print(&mut io::stdout())?;
    }
    Ok(status::SUCCESS)
}

/// Parses levels and features, or else reads the file of that name.
pub(super) fn parse_baseline(text: &str) -> Result<CpuFeatures, String> {
    match text.parse::<CpuFeatures>() {
        Ok(features) if features.is_empty() => Err("it names no level and no feature".into()),
        Ok(features) => Ok(features),
        Err(error) if !Path::new(text).exists() => {
            Err(format!("{error}, and there is no such file"))
        }
        Err(_) => Report::read(text.as_ref())
            .and_then(|report| report.feature_set())
            .map_err(|error| format!("{error:#}")),
    }
}

impl Report {
    pub(super) fn of(cpu: &Cpu, tsc_khz: u32) -> Self {
        let mut details = BTreeMap::<_, String>::new();
        for component @ Component { offset, size, .. } in &cpu.xsave {
            let places = details.entry(component.feature().into()).or_default();
            *places += &format!("{}{size}@{offset}", if places.is_empty() { "" } else { "," });
        }
        Self { tsc_khz: Some(tsc_khz), ..Self::new(cpu.vendor(), cpu.features, details) }
    }

    fn new(vendor: String, features: CpuFeatures, details: BTreeMap<String, String>) -> Self {
        Self {
            vendor,
            level: features.level().map(String::from),
            features: features.to_string().split_whitespace().map(String::from).collect(),
            details,
            ..Self::default()
        }
    }

    fn of_host(host: &Host) -> Result<Self> {
        const FLAWS: &str = "arch_capabilities";
        let (cpu, tsc) = host.cpu()?;
        let mut report = Self::of(&cpu, tsc.khz);
        report.can_scale_tsc = Some(tsc.can_scale);
        if let Some(bits) = host.arch_capabilities()
            && report.features.iter().any(|name| name == FLAWS)
        {
            report.details.insert(FLAWS.into(), format!("{bits:#x}"));
        }
        Ok(report)
    }

    fn feature_set(&self) -> Result<CpuFeatures> {
        Ok(self.features.join(" ").parse()?)
    }

    fn shared_with(&self, other: &Self) -> Result<Self> {
        let (own, vendor) = (&self.vendor, &other.vendor);
        ensure!(own == vendor, "no snapshot runs on both {own:?} and {vendor:?}");
        let (details, unequal): (BTreeMap<_, _>, _) = (self.details.clone().into_iter())
            .partition(|(feature, detail)| other.details.get(feature) == Some(detail));
        let unequal = unequal.into_keys().collect::<Vec<_>>().join(" ").parse()?;
        let features = self.feature_set()?.intersection(other.feature_set()?).difference(unequal);
        Ok(Self::new(vendor.clone(), features, details))
    }

    fn read(path: &Path) -> Result<Self> {
        let read = || {
            let text = io::read_to_string(File::open(path)?.take(MAX_FILE_LEN))?;
            ensure!(text.len() < MAX_FILE_LEN as usize, "it is too long");
            let text = text.trim_start_matches('\u{feff}').trim_start();
            let report: Self = if text.starts_with('{') {
                serde_json::from_str(text)?
            } else {
                Self::parse(text)?
            };
            let features = report.feature_set()?;
            ensure!(!features.is_empty(), "it lists no features");
            Ok(Self::new(report.vendor, features, report.details))
        };
        read().with_context(|| format!("cannot read {path:?} as the output of `calve cpu`"))
    }

    fn parse(text: &str) -> Result<Self> {
        let row = |label| {
            let row = text.lines().find_map(|line| line.strip_prefix(label));
            row.map(str::split_whitespace).with_context(|| format!("it has no line {label:?}"))
        };
        let details = row("Details")?.filter_map(|detail| detail.split_once('='));
        Ok(Self {
            vendor: row("Vendor")?.collect::<Vec<_>>().join(" "),
            features: row("Features")?.map(String::from).collect(),
            details: details.map(|(feature, detail)| (feature.into(), detail.into())).collect(),
            ..Self::default()
        })
    }

    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "Vendor    {}", self.vendor)?;
        writeln!(out, "Level     {}", self.level.as_deref().unwrap_or("none"))?;
        if let Some((khz, can_scale)) = self.tsc_khz.zip(self.can_scale_tsc) {
            let verb = if can_scale { "can" } else { "cannot" };
            writeln!(out, "TSC       {khz} kHz, which KVM {verb} scale")?;
        }
        writeln!(out, "Features  {}", self.features.join(" "))?;
        let details = self.details.iter().map(|(feature, detail)| format!(" {feature}={detail}"));
        writeln!(out, "Details  {}", details.collect::<String>())
    }
}
