//! `calve build`

use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use calve_builder::{Build, Error, Event};
use calve_sandbox::{Builder, CpuFeatures, Home};
use calve_store::units;
use calve_vm::MAX_VCPUS;

use super::cpu::parse_baseline;
use crate::flags::NetworkKind;
use crate::output::escaped;
use crate::output::status_line::StatusLine;
use crate::process::{OWN_PROGRAM, report};
use crate::pull_flag::PullWhen;
use crate::{help, progress, status};

const SNAPSHOT: &str = "Warm snapshot";
const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
const MAX_SHOWN_STEP_LEN: usize = 200;
/// Enough for the library to see that a Dockerfile is too long.
const MAX_STDIN_LEN: u64 = 2 << 20;
/// How much of a step's output `--quiet` keeps, to show if the step fails.
const KEPT_OUTPUT_LEN: usize = 16 << 10;

/// Build an image from a Dockerfile, and perhaps a warm snapshot of it
#[derive(clap::Args)]
#[command(after_help = "\
It needs no Docker and no root. Each RUN runs in a jailed sandbox, and each step is cached. The steps
and their output go to standard error, and the image's id to standard output.

Exit status:
  1    A RUN failed, or the image's command ended before it was ready
  124  The --timeout expired
  125  The Dockerfile was refused, or calve itself failed

Examples:
  calve build -t app . && calve run --image app
  calve build -f docker/test.Dockerfile --target tests --build-arg PYTHON=3.13 .
  calve build --snapshot web.snap --ready 'curl -sf localhost:8000' . && calve clone web.snap -d")]
pub(super) struct Args {
    /// The directory whose files COPY and ADD can use
    #[arg(value_name = "DIR")]
    context: PathBuf,
    /// Give the image a name, for `calve run --image`
    #[arg(short, long, value_name = "NAME")]
    tag: Vec<String>,
    /// The Dockerfile, or - for standard input [default: the one in DIR]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Set the value of an ARG; NAME alone passes on your own value, if you have one
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step, whatever the cache has
    #[arg(long)]
    no_cache: bool,
    /// When to ask the registries of the base images; --pull alone is `always` [default: missing]
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "always")]
    pull: Option<PullWhen>,
    /// Show no steps, and a step's output only if it fails
    #[arg(short, long)]
    quiet: bool,

    /// Also start the image's command, wait until it is ready, and save a snapshot here
    #[arg(long, help_heading = SNAPSHOT, value_name = "DIR")]
    snapshot: Option<PathBuf>,
    /// Wait until this line of shell succeeds in the guest, and not for a read of /run/calve/ready
    #[arg(long, help_heading = SNAPSHOT, value_name = "COMMAND", requires = "snapshot")]
    ready: Option<String>,
    /// Give up if the command is not ready after this long
    #[arg(long, help_heading = SNAPSHOT, value_name = "TIME", requires = "snapshot")]
    #[arg(default_value = "10m", value_parser = units::parse_duration)]
    timeout: Duration,

    /// Let a RUN reach a name, *.name, address, CIDR range or `private`. Once a name or a public
    /// address is allowed, no other is
    #[arg(long, help_heading = help::MACHINE, value_name = "HOSTS[:PORT]", value_delimiter = ',')]
    allow: Vec<String>,
    /// Keep it from reaching these. The more specific rule wins, and --deny wins a tie
    #[arg(long, help_heading = help::MACHINE, value_name = "HOSTS[:PORT]", value_delimiter = ',')]
    deny: Vec<String>,
    #[command(flatten)]
    machine: MachineFlags,
}

/// What the sandboxes of the RUN steps and that of the snapshot are given.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = help::MACHINE)]
struct MachineFlags {
    /// A bzImage or ELF kernel [default: the one that `calve run` boots]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The kernel's modules [default: in its build tree, beside it, or else the host's]
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// The guest's RAM [default: 2G for a RUN, and 512M for the snapshot]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    mem: Option<u64>,
    /// The number of vCPUs [default: the host's, up to 8, for a RUN, and 1 for the snapshot]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_VCPUS)))]
    cpus: Option<u8>,
    /// Limit the CPU's features, as for `calve run` [default: this host's]
    #[arg(long, value_name = "BASELINE", value_parser = parse_baseline)]
    cpu: Option<CpuFeatures>,
    /// How much the guest can write to its root disk, besides its image [default: 8G]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    disk_size: Option<u64>,
    /// The kind of network [default: user for a RUN, and none for the snapshot]
    #[arg(long, value_name = "KIND")]
    net: Option<NetworkKind>,
    /// Run the VMM as your user, confined only by its seccomp filter
    #[arg(long)]
    no_jail: bool,
}

impl MachineFlags {
    fn apply(&self, mut builder: Builder) -> Builder {
        builder = set(builder, self.kernel.clone(), Builder::kernel);
        builder = set(builder, self.modules.clone(), Builder::modules);
        builder = set(builder, self.mem, Builder::memory_mib);
        builder = set(builder, self.cpus, Builder::vcpus);
        builder = set(builder, self.cpu, Builder::cpu);
        builder = set(builder, self.disk_size, Builder::disk_size_mib);
        builder = set(builder, self.net.map(Into::into), Builder::network);
        if self.no_jail { builder.without_jail() } else { builder }
    }
}

/// Calls `setter` if the flag was given.
fn set<S, T>(settings: S, flag: Option<T>, setter: fn(S, T) -> S) -> S {
    match flag {
        Some(value) => setter(settings, value),
        None => settings,
    }
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let home = Home::from_env()?.program(OWN_PROGRAM);
    let mut display = Display { is_quiet: args.quiet, ..Display::default() };
    let image = match describe(args)?.home(home.clone()).run(&mut |event| display.show(event)) {
        Ok(image) => image,
        Err(error) => return display.fail(error),
    };
    if let Some(directory) = &args.snapshot {
        let mut builder = args.machine.apply(Builder::from_image(image.id()).home(home));
        if matches!(args.machine.net, Some(NetworkKind::User)) {
            builder = args.allow.iter().fold(builder, Builder::allow);
            builder = args.deny.iter().fold(builder, Builder::deny);
        }
        let (ready, timeout) = (args.ready.as_deref(), Some(args.timeout));
        display.heading(&match ready {
            Some(line) => format!("[snapshot] waiting for {} to succeed", escaped(line)),
            None => "[snapshot] waiting for the image's command to read /run/calve/ready".into(),
        });
        let sandbox =
            match calve_builder::warm_up(&builder, ready, timeout, &mut |it| display.show(it)) {
                Ok(sandbox) => sandbox,
                Err(error) => return display.fail(error),
            };
        display.end_line();
        progress::show("saving", |_| sandbox.snapshot(directory))?.warnings.iter().for_each(report);
    }
    display.end_line();
    super::print_result(image.id(), None)?;
    Ok(status::SUCCESS)
}

fn describe(args: &Args) -> Result<Build> {
    let machine = args.machine.clone();
    let mut build = Build::new(&args.context).sandbox(move |builder| machine.apply(builder));
    if args.file.as_deref() == Some(Path::new("-")) {
        let mut content = Vec::new();
        let read = io::stdin().take(MAX_STDIN_LEN).read_to_end(&mut content);
        read.context("cannot read the Dockerfile from standard input")?;
        build = build.dockerfile_content(content);
    } else {
        build = set(build, args.file.clone(), Build::dockerfile);
    }
    for text in &args.build_arg {
        let (name, value) = match text.split_once('=') {
            Some((name, value)) => (name, Some(value.into())),
            None => (&**text, std::env::var(text).ok()),
        };
        ensure!(!name.is_empty(), "a --build-arg has no name; write NAME=VALUE");
        if let Some(value) = value {
            build = build.arg(name, value);
        }
    }
    build = args.allow.iter().fold(build, Build::allow);
    build = args.deny.iter().fold(build, Build::deny);
    build = args.tag.iter().fold(build, Build::tag);
    build = set(build, args.target.clone(), Build::target);
    build = set(build, args.pull.map(Into::into), Build::pull);
    build = set(build, args.snapshot.clone(), Build::output);
    Ok(if args.no_cache { build.without_cache() } else { build })
}

/// Shows a build on standard error. A build goes on if that cannot be written.
#[derive(Default)]
struct Display {
    is_quiet: bool,
    /// The end of the present step's output, if it is not shown.
    kept: Vec<u8>,
    is_within_line: bool,
    /// The progress line, and when it was drawn.
    progress: Option<(StatusLine, Instant)>,
}

impl Display {
    fn show(&mut self, event: Event<'_>) {
        match event {
            Event::Step { stage, number, count, text, is_cached } => {
                let shown: String = text.chars().take(MAX_SHOWN_STEP_LEN).collect();
                let place = format!("{stage} {number}/{count}");
                let cut = if shown.len() < text.len() { "..." } else { "" };
                let note = if is_cached { " (cached)" } else { "" };
                let shown = shown.replace(char::is_control, " ");
                self.heading(&format!("[{}] {shown}{cut}{note}", place.trim_start()));
            }
            Event::Output(bytes) if self.is_quiet => {
                self.kept.extend(bytes);
                self.kept.drain(..self.kept.len().saturating_sub(KEPT_OUTPUT_LEN));
            }
            Event::Output(bytes) => self.write(bytes),
            Event::Progress { activity, done_bytes, total_bytes } => {
                self.draw(activity, done_bytes >> 20, total_bytes >> 20);
            }
            Event::Warning(warning) => {
                self.end_line();
                report(warning);
            }
            _ => {}
        }
    }

    fn heading(&mut self, line: &str) {
        self.kept.clear();
        if !self.is_quiet {
            self.end_line();
            self.write(format!("{line}\n").as_bytes());
        }
    }

    fn draw(&mut self, activity: &str, done_mib: u64, total_mib: u64) {
        let (line, drawn) =
            self.progress.get_or_insert_with(|| (StatusLine::new(), Instant::now()));
        if drawn.elapsed() >= REDRAW_INTERVAL && !self.is_within_line {
            *drawn = Instant::now();
            if io::stderr().is_terminal() {
                line.draw(&format!("calve: {activity}, {done_mib} of {total_mib} MiB"));
            }
        }
    }

    fn write(&mut self, bytes: &[u8]) {
        self.progress = None;
        if let Some(&last) = bytes.last() {
            let _ = io::stderr().write_all(bytes);
            self.is_within_line = last != b'\n';
        }
    }

    fn end_line(&mut self) {
        self.write(if self.is_within_line { b"\n" } else { b"" });
    }

    fn fail(mut self, error: Error) -> Result<u8> {
        let (status, hint) = match error.without_line() {
            Error::RunFailed(_) | Error::Sandbox(calve_sandbox::Error::CannotRun(_)) => {
                (status::FAILURE, "")
            }
            Error::EndedEarly(exit) if exit.status.success() => {
                (status::FAILURE, "; to save the sandbox all the same, add --ready true")
            }
            Error::EndedEarly(_) => (status::FAILURE, ""),
            Error::NotReady => (status::TIMED_OUT, "; see --ready and --timeout"),
            _ => (status::OWN_FAILURE, ""),
        };
        let kept = std::mem::take(&mut self.kept);
        self.write(&kept);
        self.end_line();
        report(format_args!("{error}{hint}"));
        Ok(status)
    }
}
