//! Starts many clones and collects their results, for `calve clone` and `calve fork`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, Once};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use calve_protocol::lock;
use calve_sandbox::{Builder, Group, Info, Log, Sandbox};
use calve_store::units::parse_mib;
use serde_json::{Value, json};

use super::batch::{BatchFlags, INPUT_VARIABLE, read_text};
use crate::flags::{CommandFlags, SandboxFlags};
use crate::foreground::TimeLimit;
use crate::job::JobFlag;
use crate::output::{Captured, Labelled, Stream, milliseconds};
use crate::placeholder::numbered;
use crate::process::{raise_open_file_limit, report};
use crate::semaphore::{Permit, Semaphore};
use crate::{foreground, help, progress, rule_flags, status};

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
    /// In a group's copy, the member that runs the command and gets the published ports [default: the last to have joined]
    #[arg(long, help_heading = help::CLONES, value_name = "HOSTNAME")]
    member: Option<String>,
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
    // A snapshot fixes these three. They are parsed so that the error can say so.
    #[arg(long, hide = true, value_parser = parse_mib)]
    mem: Option<u64>,
    #[arg(long, hide = true)]
    cpus: Option<u8>,
    #[arg(long, hide = true, value_parser = parse_mib)]
    disk_size: Option<u64>,
    #[command(flatten)]
    batch: BatchFlags,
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
    /// Whether each clone is a whole group.
    pub(super) is_group: bool,
    /// Whether the snapshot is in a store.
    pub(super) may_download: bool,
    /// For a fork, how long the sandbox was paused.
    pub(super) pause: Option<Duration>,
}

/// A clone that runs.
enum Started {
    Sandbox(Box<Sandbox>),
    Group(Group),
}

/// What is known about one clone when it ends.
#[derive(Default)]
struct Outcome {
    /// For a group, that of its main member. It is `None` if it did not start.
    info: Option<Info>,
    stdout: Captured,
    stderr: Captured,
    start_time: Option<Duration>,
    run_time: Option<Duration>,
}

/// The clones of one command line.
struct Clones<'a> {
    args: &'a FanOut,
    count: u32,
    /// What all their builders have in common.
    builder: Builder,
    is_group: bool,
    /// The line of `--inputs` for each.
    inputs: Option<Vec<String>>,
    parent_pause: Option<Duration>,
}

/// How the clones have ended so far.
#[derive(Default)]
struct Tally {
    done: u32,
    failed: u32,
    /// The number and the status of the lowest-numbered clone that failed.
    first_failure: Option<(u32, u8)>,
    print_error: Option<anyhow::Error>,
}

impl Tally {
    fn add(&mut self, index: u32, printed: Result<u8>) {
        self.done += 1;
        match printed {
            Ok(status::SUCCESS) => {}
            Ok(status) => {
                self.failed += 1;
                let failure = (index, status);
                self.first_failure = Some(self.first_failure.map_or(failure, |it| it.min(failure)));
            }
            Err(error) => drop(self.print_error.get_or_insert(error)),
        }
    }
}

/// Checks the flags, calls `parent`, runs every clone, and returns the exit status.
pub(super) fn run(args: &FanOut, parent: impl FnOnce() -> Result<Parent>) -> Result<u8> {
    let inputs = args.batch.read_inputs()?;
    let count = inputs.as_ref().map_or(args.clones, |inputs| inputs.len() as u32);
    let is_numbered = args.sandbox.name.as_ref().is_none_or(|name| name.contains("{i}"));
    ensure!(count == 1 || is_numbered, "--name needs {{i}} in it to name several clones");
    args.batch.check(count)?;
    let is_job_a_number =
        args.job.job.as_ref().and_then(|it| it.to_str()?.parse::<u16>().ok()).is_some();
    if is_job_a_number && count > 1 && args.batch.jobs.is_none() && !args.sandbox.detach {
        report("--job names a working set; to bound how many clones run at once, give --jobs");
    }
    let shared_input =
        args.input_file.as_deref().map(|path| read_text(path, Builder::MAX_INPUT_LEN));
    let shared_input = shared_input.transpose()?;
    let Parent { mut builder, is_group, may_download, pause } = parent()?;
    if let Some(hostname) = &args.member {
        ensure!(is_group, "--member is for a group's snapshot, or for `calve fork --group`");
        builder = builder.main_member(hostname);
    }
    // The lines of `--inputs` are left out, so that a whole batch is one job.
    let input = shared_input.as_ref().or(args.input.as_ref()).map(String::as_str);
    // A detached clone gets no job by default, or later commands would be learned as its work.
    if !args.sandbox.detach || args.job.job.is_some() {
        builder = args.job.apply(&args.argv, input, builder);
    }
    if args.no_pool {
        builder = builder.without_pool();
    }
    if let Some(input) = shared_input {
        builder = builder.input(input);
    }
    let clones = Clones { args, count, builder, is_group, inputs, parent_pause: pause };
    // An error in the flags, or one that every clone would have, is reported once.
    let first = clones.builder(0)?;
    if count > 1 {
        drop(clones.builder(count - 1)?);
    }
    if may_download {
        progress::show("pulling", |set_label| first.prepare(|it| set_label(progress::label(it))))?;
    } else {
        first.prepare(|_| {})?;
    }
    raise_open_file_limit();

    let tally = if count > 1 && !args.batch.is_empty() {
        progress::show(&progress::bar(0, 0, count), |set_label| {
            clones.run_all(&|tally| set_label(progress::bar(tally.done, tally.failed, count)))
        })
    } else if args.sandbox.detach && !args.json {
        progress::show("starting clones", |_| clones.run_all(&|_| {}))
    } else {
        clones.run_all(&|_| {})
    };
    match tally {
        // A result that could not be printed matters more than any clone's status.
        Tally { print_error: Some(error), .. } => Err(error),
        Tally { first_failure, .. } => Ok(first_failure.map_or(status::SUCCESS, |(_, it)| it)),
    }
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
        if let Some(mib) = self.disk_size {
            builder = builder.disk_size_mib(mib);
        }
        if self.keep_random_state {
            builder = builder.keep_random_state();
        }
        Ok(if self.trace { builder.trace_start() } else { builder })
    }
}

impl Clones<'_> {
    fn input(&self, index: u32) -> Option<&str> {
        Some(&self.inputs.as_ref()?[index as usize])
    }

    fn builder(&self, index: u32) -> Result<Builder> {
        let builder = self.args.apply(index, self.builder.clone())?;
        Ok(match self.input(index) {
            Some(input) => builder.input(input).env(INPUT_VARIABLE, input),
            None => builder,
        })
    }

    fn run_all(&self, progress: &(dyn Fn(&Tally) + Sync)) -> Tally {
        if self.count > 1 {
            return self.run_in_threads(progress);
        }
        // A thread, and counting the CPUs, would add to the time of every single clone.
        let (index, mut outcome, mut tally) = (0, Outcome::default(), Tally::default());
        let result = run_one(self, index, &mut outcome, None);
        tally.add(index, print_outcome(self, index, &outcome, result));
        tally
    }

    /// However many run at once, only a few start at once: more would only slow each other down.
    fn run_in_threads(&self, progress: &(dyn Fn(&Tally) + Sync)) -> Tally {
        let Self { args, count, .. } = *self;
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        let default_jobs =
            if self.inputs.is_some() && !args.sandbox.detach { cpus } else { usize::MAX };
        let running = Semaphore::new(args.batch.jobs.map_or(default_jobs, usize::from));
        let (starting, tally) = (Semaphore::new(4 * cpus), Mutex::new(Tally::default()));
        let finish = &|index, outcome: &Outcome, result| {
            let printed = print_outcome(self, index, outcome, result);
            let mut tally = lock(&tally);
            tally.add(index, printed);
            progress(&tally);
        };
        thread::scope(|scope| {
            for index in 0..count {
                let (runs, starts) = (running.acquire(), starting.acquire());
                // Nobody would learn the results of the rest.
                if !args.batch.is_empty() && lock(&tally).print_error.is_some() {
                    break;
                }
                let thread = thread::Builder::new().spawn_scoped(scope, move || {
                    let mut outcome = Outcome::default();
                    let result = run_one(self, index, &mut outcome, Some(starts));
                    finish(index, &outcome, result);
                    drop(runs);
                });
                if let Err(error) = thread.context("cannot start a thread") {
                    finish(index, &Outcome::default(), Err(error));
                }
            }
        });
        std::mem::take(&mut lock(&tally))
    }
}

/// Returns the command's status, or 0 once the clone is detached.
fn run_one(
    clones: &Clones,
    index: u32,
    outcome: &mut Outcome,
    starts: Option<Permit>,
) -> Result<u8> {
    static WARNED: Once = Once::new();
    let (args, builder) = (clones.args, clones.builder(index)?);
    args.batch.create_directories(index)?;
    let began = Instant::now();
    let started = match clones.is_group {
        true => Started::Group(builder.start_group()?),
        false => Started::Sandbox(Box::new(builder.start()?)),
    };
    drop(starts);
    outcome.start_time = Some(began.elapsed());
    let sandbox = match &started {
        Started::Sandbox(sandbox) => sandbox,
        Started::Group(group) => group.main_member(args.member.as_deref())?,
    };
    let info = outcome.info.insert(sandbox.info());
    WARNED.call_once(|| info.warnings.iter().for_each(report));
    if args.trace {
        let mut trace = Labelled::new(sandbox.name(), Stream::stderr());
        trace.write_all(&sandbox.log(Log::Console)?).and_then(|()| trace.finish())?;
    }
    if !args.sandbox.detach {
        let result = run_command(clones, sandbox, outcome);
        rule_flags::report_denials(sandbox, &result);
        return match (result, args.batch.collect(sandbox, index)) {
            (Ok(status::SUCCESS), Err(error)) => Err(error),
            // A command that failed may well have left no files, and its own status says more.
            (result, _) => result,
        };
    }
    if let [program, arguments @ ..] = &args.argv[..] {
        sandbox.command(program).args(arguments).start_main()?;
    }
    match started {
        Started::Sandbox(sandbox) => drop(sandbox.detach()?),
        Started::Group(group) => group.detach()?,
    }
    Ok(status::SUCCESS)
}

fn run_command(clones: &Clones, sandbox: &Sandbox, outcome: &mut Outcome) -> Result<u8> {
    let (args, started) = (clones.args, Instant::now());
    let limit = args.command.time_limit();
    let [mut stdout, mut stderr] = Stream::for_command(limit.map(TimeLimit::total));
    let mut child = foreground::spawn_or_attach(sandbox, &args.argv, limit)?;
    let mut last_lines = Ok(());
    let result = if args.json {
        child.wait_into(&mut outcome.stdout, &mut outcome.stderr)
    } else if clones.count == 1 {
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

/// If nobody learns the name of a detached group, all of it is removed.
fn print_result(clones: &Clones, line: &str, detached: Option<&Info>) -> Result<()> {
    let Some(group) = detached.and_then(|info| info.group.as_ref()).filter(|_| clones.is_group)
    else {
        return super::print_result(line, detached);
    };
    super::print_result(line, None).inspect_err(|error| {
        if !error.is::<status::BrokenPipe>() {
            let removed = super::open_group(group).and_then(|group| Ok(group.remove()?));
            removed.unwrap_or_else(|error| status::report_error(&error));
        }
    })
}

/// Prints how a clone ended, and returns its status. It fails only if it cannot print.
fn print_outcome(clones: &Clones, index: u32, outcome: &Outcome, result: Result<u8>) -> Result<u8> {
    let args = clones.args;
    let status = result.as_ref().map_or_else(status::of_run_error, |&status| status);
    let detached = outcome.info.as_ref().filter(|_| args.sandbox.detach && result.is_ok());
    let name = match (&outcome.info, &args.sandbox.name) {
        (Some(info), _) if clones.is_group => info.group.clone(),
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
        if let Some(input) = clones.input(index) {
            line["input"] = json!(input);
        }
        if clones.is_group {
            line["member"] = json!(outcome.info.as_ref().map(|info| &info.name));
        }
        if let Some(pause) = clones.parent_pause {
            line["parent_pause_ms"] = json!(milliseconds(pause));
        }
        outcome.stdout.add_to(&mut line, "stdout");
        outcome.stderr.add_to(&mut line, "stderr");
        print_result(clones, &line.to_string(), detached)?;
    } else if let Err(error) = result {
        if error.is::<status::BrokenPipe>() && !args.batch.is_empty() {
            return Err(error);
        }
        status::report_error(&error.context(name.unwrap_or_else(|| format!("clone {index}"))));
    } else if let Some(name) = name.filter(|_| detached.is_some()) {
        print_result(clones, &name, detached)?;
    } else if let Some(input) = clones.input(index).filter(|_| status != status::SUCCESS) {
        let start: String = input.chars().take(200).collect();
        report(format_args!("clone {index} exited with status {status}, on the input {start:?}"));
    }
    Ok(status)
}
