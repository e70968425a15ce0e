//! `calve process`

mod attach;
pub(super) mod list;
mod signal;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use calve_sandbox::{Process, ProcessEvent};
use calve_store::units::parse_duration;
use serde_json::json;

use super::{open_sandbox, print_result};
use crate::foreground::read_input;
use crate::output::{Stream, add_text};
use crate::process::report;
use crate::status;

/// List, read, write to, signal and wait for the processes of `calve exec -d`
#[derive(clap::Subcommand)]
#[command(after_help = "\
A detached process is part of its guest's state, so it has the same id in a fork or a clone. The
guest keeps its last 1 MiB of output. An offset counts the bytes of both streams from its start.

Examples:
  id=$(calve exec -d w7 -- python3 train.py)
  calve process logs w7 $id
  calve process wait w7 $id --timeout 1h")]
pub(super) enum Command {
    /// List a sandbox's detached processes
    Ls(list::Args),
    /// Print what a process has written so far
    Logs {
        #[command(flatten)]
        target: Target,
        /// Begin at this byte of its output
        #[arg(long, value_name = "N", default_value_t = 0)]
        offset: u64,
        /// Print a JSON object, with the offset to go on from
        #[arg(long)]
        json: bool,
    },
    /// Print a process's output as it comes, and exit with its status
    Attach(attach::Args),
    /// Copy standard input to a process's input
    Write {
        #[command(flatten)]
        target: Target,
        /// Then end its input
        #[arg(long)]
        close: bool,
    },
    /// Send SIGTERM to all that a process has started, and later SIGKILL
    Kill {
        #[command(flatten)]
        target: Target,
        /// Send only this signal, such as HUP or 10, to its process group
        #[arg(short, long, value_parser = signal::parse, conflicts_with = "kill_after")]
        signal: Option<i32>,
        /// The time between the two signals [default: 2s]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        kill_after: Option<Duration>,
    },
    /// Change the size of a process's terminal
    Resize {
        #[command(flatten)]
        target: Target,
        /// Its height
        rows: u16,
        /// Its width
        columns: u16,
    },
    /// Wait for a process to end, and exit with its status
    Wait {
        #[command(flatten)]
        target: Target,
        /// Give up after this long with status 124, and leave it running
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        timeout: Option<Duration>,
        /// Print how it ended as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub(super) struct Target {
    /// The sandbox's name
    name: String,
    /// The id that `calve exec -d` printed
    id: u32,
}

impl Target {
    fn with<T>(&self, action: impl FnOnce(&Process) -> Result<T>) -> Result<T> {
        action(&open_sandbox(&self.name)?.process(self.id)?)
    }
}

pub(super) fn run(command: Command) -> Result<u8> {
    match command {
        Command::Ls(args) => list::run(&args)?,
        Command::Logs { target, offset, json } => target.with(|it| logs(it, offset, json))?,
        Command::Attach(args) => return attach::run(&args),
        Command::Write { target, close } => target.with(|it| write(it, close))?,
        Command::Kill { target, signal: Some(signal), .. } => {
            target.with(|it| Ok(it.signal(signal)?))?;
        }
        Command::Kill { target, signal: None, kill_after } => {
            let grace = kill_after.unwrap_or(calve_sandbox::Command::DEFAULT_KILL_AFTER);
            target.with(|it| Ok(it.terminate(grace)?))?;
        }
        Command::Resize { target, rows, columns } => {
            target.with(|it| Ok(it.resize(rows, columns)?))?;
        }
        Command::Wait { target, timeout, json } => {
            let exit = target.with(|it| Ok(it.wait(timeout)?))?;
            if json {
                print_result(&list::exit_to_json(Some(exit)).to_string(), None)?;
            }
            return status::of_command(Ok(exit));
        }
    }
    Ok(status::SUCCESS)
}

fn logs(process: &Process, offset: u64, is_json: bool) -> Result<()> {
    let output = process.output(offset)?;
    if !is_json {
        warn_of_gap(offset, output.range.start);
        let copied = copy(&output.events, &mut Stream::stdout(), &mut Stream::stderr());
        return copied.map_err(|cause| status::write_error("pass on the process's output", cause));
    }
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    copy(&output.events, &mut stdout, &mut stderr)?;
    let mut object = list::exit_to_json(match output.events.last() {
        Some(&ProcessEvent::Exit(exit)) => Some(exit),
        _ => None,
    });
    object["offset"] = json!(output.range.start);
    object["next_offset"] = json!(output.range.end);
    add_text(&mut object, "stdout", &stdout);
    add_text(&mut object, "stderr", &stderr);
    print_result(&object.to_string(), None)
}

fn copy(events: &[ProcessEvent], stdout: &mut dyn Write, stderr: &mut dyn Write) -> io::Result<()> {
    events.iter().try_for_each(|event| match event {
        ProcessEvent::Stdout(bytes) => stdout.write_all(bytes),
        ProcessEvent::Stderr(bytes) => stderr.write_all(bytes),
        _ => Ok(()),
    })
}

fn warn_of_gap(wanted: u64, start: u64) {
    if start > wanted {
        report(format_args!("the output before byte {start} is not kept, so it begins there"));
    }
}

fn write(process: &Process, closes: bool) -> Result<()> {
    let mut buffer = vec![0; 256 << 10];
    while let count @ 1.. = read_input(&mut buffer).context("cannot read standard input")? {
        process.write(&buffer[..count], None)?;
    }
    if closes {
        process.close_input(None)?;
    }
    Ok(())
}
