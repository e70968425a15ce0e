//! Starts many clones and collects their results, for `calve clone` and `calve fork`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use calve_sandbox::{Builder, Info, Log, Sandbox};
use calve_store::units::parse_mib;
use serde_json::{Value, json};

use crate::flags::{CommandFlags, SandboxFlags};
use crate::foreground::TimeLimit;
use crate::job::JobFlag;
use crate::output::{Captured, Labelled, Stream, milliseconds};
use crate::placeholder::numbered;
use crate::process::{raise_open_file_limit, report};
use crate::{foreground, help, progress, status};

/// How many clones to start, and what they do.
#[derive(clap::Args)]
pub(super) struct FanOut {
    /// The program to run in each clone, and its arguments [default: resume the main process]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    argv: Vec<OsString>,
    /// The number of clones
    #[arg(short = 'n', long, help_heading = help::CLONES, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    clones: u32,
    /// Text for each clone, which it finds as `input` in the JSON of /run/calve/ready
    #[arg(long, help_heading = help::CLONES, value_name = "TEXT")]
    input: Option<String>,
    /// Read that text from a file, or - for standard input, to keep it out of the process list
    #[arg(long, help_heading = help::CLONES, value_name = "FILE", conflicts_with = "input")]
    input_file: Option<PathBuf>,
    /// Do not reseed Python's random number generators, so every clone draws the same numbers
    #[arg(long, help_heading = help::CLONES)]
    keep_random_state: bool,
    #[command(flatten)]
    job: JobFlag,
    /// Start the clones cold, even if `calve pool` has some ready
    #[arg(long, help_heading = help::CLONES)]
    no_pool: bool,
    /// Print a line of JSON for each clone as it ends, with its status and output
    #[arg(long, help_heading = help::CLONES)]
    json: bool,
    /// The number of the first clone
    #[arg(long, hide = true, default_value_t = 0, value_parser = clap::value_parser!(u32).range(..1 << 31))]
    first_index: u32,
    // A snapshot fixes these two. They are parsed so that the error can say so.
    #[arg(long, hide = true, value_parser = parse_mib)]
    mem: Option<u64>,
    #[arg(long, hide = true)]
    cpus: Option<u8>,
    #[command(flatten)]
    command: CommandFlags,
    #[command(flatten)]
    sandbox: SandboxFlags,
    /// Print the time at which each phase of each clone's start ended
    #[arg(long, help_heading = help::DEBUGGING)]
    trace: bool,
}

/// What the clones are made from.
pub(super) struct Parent {
    pub(super) builder: Builder,
    /// Whether the snapshot is in a store.
    pub(super) may_download: bool,
    /// For a fork, how long the sandbox was paused.
    pub(super) pause: Option<Duration>,
}

/// What is known about one clone when it ends.
#[derive(Default)]
struct Outcome {
    /// `None` if it did not start.
    info: Option<Info>,
    stdout: Captured,
    stderr: Captured,
    start_time: Option<Duration>,
    run_time: Option<Duration>,
}

/// Checks the flags, calls `parent`, runs every clone, and returns the exit status.
pub(super) fn run(args: &FanOut, parent: impl FnOnce() -> Result<Parent>) -> Result<u8> {
    args.command.die_with_caller()?;
    let is_numbered = args.sandbox.name.as_ref().is_none_or(|name| name.contains("{i}"));
    ensure!(args.clones == 1 || is_numbered, "--name needs {{i}} in it to name several clones");
    let shared_input = args.input_file.as_deref().map(read_input).transpose()?;
    let Parent { mut builder, may_download, pause } = parent()?;
    let input = shared_input.as_ref().or(args.input.as_ref()).map(String::as_str);
    builder = args.job.apply(&args.argv, input, builder);
    if args.no_pool {
        builder = builder.without_pool();
    }
    if let Some(input) = shared_input {
        builder = builder.input(input);
    }
    let mut builders = Vec::new();
    for index in args.first_index..args.first_index + args.clones {
        builders.push(args.apply(index, builder.clone())?);
    }
    // An error that every clone would have is reported once.
    if may_download {
        progress::show("pulling", |set_label| {
            builders[0].prepare(|it| set_label(progress::label(it)))
        })?;
    } else {
        builders[0].prepare(|_| {})?;
    }
    raise_open_file_limit();

    let statuses = if args.sandbox.detach && !args.json {
        progress::show("starting clones", |_| run_all(args, &builders, pause))
    } else {
        run_all(args, &builders, pause)
    };
    // A result that could not be printed matters more than any clone's status.
    let statuses = statuses.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(statuses.into_iter().find(|&status| status != status::SUCCESS).unwrap_or(status::SUCCESS))
}

impl FanOut {
    /// Applies the flags to the builder of the clone with this number.
    fn apply(&self, index: u32, builder: Builder) -> Result<Builder> {
        let mut builder = self.sandbox.apply(&self.command, Some(index), builder)?;
        if let Some(input) = &self.input {
            builder = builder.input(numbered(input.as_ref(), Some(index)).to_string_lossy());
        }
        if let Some(mib) = self.mem {
            builder = builder.memory_mib(mib);
        }
        if let Some(vcpus) = self.cpus {
            builder = builder.vcpus(vcpus);
        }
        if self.keep_random_state {
            builder = builder.keep_random_state();
        }
        Ok(if self.trace { builder.trace_start() } else { builder })
    }
}

fn read_input(path: &Path) -> Result<String> {
    const LIMIT: usize = Builder::MAX_INPUT_LEN;
    let source: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path).with_context(|| format!("cannot open {path:?}"))?),
    };
    let mut bytes = Vec::new();
    let read = source.take(LIMIT as u64 + 1).read_to_end(&mut bytes);
    read.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(bytes.len() <= LIMIT, "the input in {path:?} is longer than {} KiB", LIMIT >> 10);
    String::from_utf8(bytes).with_context(|| format!("cannot read {path:?} as text"))
}

/// All run at once, but only a few start at once: more would only slow each other down.
fn run_all(args: &FanOut, builders: &[Builder], parent_pause: Option<Duration>) -> Vec<Result<u8>> {
    let max_starting = 4 * thread::available_parallelism().map_or(1, usize::from);
    // A semaphore: sending takes a slot, and receiving frees one.
    let (take_slot, slots) = mpsc::sync_channel(max_starting);
    let slots = &Mutex::new(slots);
    let free_slot = move || drop(slots.lock().map(|receiver| receiver.recv()));
    thread::scope(|scope| {
        let mut threads = Vec::new();
        for (index, builder) in (args.first_index..).zip(builders) {
            let _ = take_slot.send(());
            let thread = thread::Builder::new().spawn_scoped(scope, move || {
                let mut outcome = Outcome::default();
                let result = run_one(args, builder, &mut outcome, free_slot);
                print_outcome(args, index, parent_pause, &outcome, result)
            });
            threads.push(thread.context("cannot start a thread").map_err(|error| {
                free_slot();
                print_outcome(args, index, parent_pause, &Outcome::default(), Err(error))
            }));
        }
        let statuses = threads.into_iter().map(|thread| match thread {
            Ok(thread) => thread.join().unwrap_or(Ok(status::OWN_FAILURE)),
            Err(status) => status,
        });
        statuses.collect()
    })
}

/// Returns the command's status, or 0 once the clone is detached.
fn run_one(
    args: &FanOut,
    builder: &Builder,
    outcome: &mut Outcome,
    after_start: impl FnOnce(),
) -> Result<u8> {
    static WARNED: Once = Once::new();
    let started = Instant::now();
    let sandbox = builder.start();
    after_start();
    let sandbox = sandbox?;
    outcome.start_time = Some(started.elapsed());
    let info = outcome.info.insert(sandbox.info());
    WARNED.call_once(|| info.warnings.iter().for_each(report));
    if args.trace {
        let mut trace = Labelled::new(sandbox.name(), Stream::stderr());
        trace.write_all(&sandbox.log(Log::Console)?).and_then(|()| trace.finish())?;
    }
    if !args.sandbox.detach {
        return collect(args, &sandbox, outcome);
    }
    if let [program, arguments @ ..] = &args.argv[..] {
        sandbox.command(program).args(arguments).start_main()?;
    }
    args.sandbox.detach(sandbox).map(|_| status::SUCCESS)
}

fn collect(args: &FanOut, sandbox: &Sandbox, outcome: &mut Outcome) -> Result<u8> {
    let started = Instant::now();
    let limit = args.command.time_limit();
    let [mut stdout, mut stderr] = Stream::for_command(limit.map(TimeLimit::total));
    let mut child = foreground::spawn_or_attach(sandbox, &args.argv, limit)?;
    let mut last_lines = Ok(());
    let result = if args.json {
        child.wait_into(&mut outcome.stdout, &mut outcome.stderr)
    } else if args.clones == 1 {
        child.wait_into(&mut stdout, &mut stderr)
    } else {
        let [mut stdout, mut stderr] = [stdout, stderr].map(|it| Labelled::new(sandbox.name(), it));
        let result = child.wait_into(&mut stdout, &mut stderr);
        last_lines = stdout.finish().and(stderr.finish());
        result
    };
    outcome.run_time = Some(started.elapsed());
    let status = status::of_command(result)?;
    last_lines.map_err(|cause| status::write_error("pass on the command's output", cause))?;
    Ok(status)
}

/// Prints how a clone ended, and returns its status. It fails only if it cannot print.
fn print_outcome(
    args: &FanOut,
    index: u32,
    parent_pause: Option<Duration>,
    outcome: &Outcome,
    result: Result<u8>,
) -> Result<u8> {
    let status = result.as_ref().map_or_else(status::of_run_error, |&status| status);
    let detached = outcome.info.as_ref().filter(|_| args.sandbox.detach && result.is_ok());
    let name = match (&outcome.info, &args.sandbox.name) {
        (Some(info), _) => Some(info.name.clone()),
        (None, Some(name)) => Some(numbered(name.as_ref(), Some(index)).display().to_string()),
        (None, None) => None,
    };
    if args.json {
        let mut line = status::to_json(&result);
        if detached.is_some() {
            (line["outcome"], line["exit_code"]) = (json!("detached"), Value::Null);
        }
        line["name"] = json!(name);
        line["id"] = json!(outcome.info.as_ref().map(Info::id));
        line["index"] = json!(index);
        line["from_pool"] = json!(outcome.info.as_ref().is_some_and(|info| info.is_from_pool));
        line["start_ms"] = json!(outcome.start_time.map(milliseconds));
        line["run_ms"] = json!(outcome.run_time.map(milliseconds));
        if let Some(pause) = parent_pause {
            line["parent_pause_ms"] = json!(milliseconds(pause));
        }
        outcome.stdout.add_to(&mut line, "stdout");
        outcome.stderr.add_to(&mut line, "stderr");
        super::print_result(&line.to_string(), detached)?;
    } else if let Err(error) = result {
        status::report_error(&error.context(name.unwrap_or_else(|| format!("clone {index}"))));
    } else if let Some(info) = detached {
        super::print_result(&info.name, detached)?;
    }
    Ok(status)
}
