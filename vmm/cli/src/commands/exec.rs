//! `calve exec`

use std::ffi::OsString;

use anyhow::Result;
use calve_sandbox::Command;

use crate::flags::CommandFlags;
use crate::foreground::{self, InputFlags, StatusFlag};
use crate::status;

/// Run a command in a running sandbox
#[derive(clap::Args)]
#[command(after_help = "\
The command gets your standard streams and signals, and the third Ctrl-C kills it. calve exits with
the command's status, or with one of those in `calve run --help`. With -d it runs on by itself, and
`calve process` acts on it.

Examples:
  calve exec warm -- cat /etc/os-release
  calve exec warm -t -- sh
  calve exec -d warm -- python3 -m http.server
  tar c src | calve exec warm --workdir /srv --timeout 30s -- tar x")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    /// Give the command a terminal
    #[arg(short, long, help_heading = crate::help::COMMAND)]
    tty: bool,
    /// Start it in the background, and print its id
    #[arg(short, long, help_heading = crate::help::COMMAND, conflicts_with = "status_file")]
    detach: bool,
    /// A text by which to find it in `calve process ls`
    #[arg(long, help_heading = crate::help::COMMAND, value_name = "TEXT", requires = "detach")]
    tag: Option<String>,
    /// The program to run, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    argv: Vec<OsString>,
    #[command(flatten)]
    command: CommandFlags,
    #[command(flatten)]
    input: InputFlags,
    #[command(flatten)]
    status: StatusFlag,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    args.status.record(|| exec(args))
}

fn exec(args: &Args) -> Result<u8> {
    args.input.apply()?;
    let sandbox = super::open_sandbox(&args.name)?;
    let mut command = sandbox.command(&args.argv[0]);
    command.args(&args.argv[1..]);
    for (name, value) in args.command.variables(None)? {
        command.env(name, value);
    }
    if let Some(directory) = &args.command.workdir {
        command.current_dir(directory);
    }
    if let Some(user) = &args.command.user {
        command.user(user);
    }
    if args.detach {
        return start_detached(args, &mut command);
    }
    foreground::run(&mut command, Command::spawn, args.tty, args.command.time_limit())
}

fn start_detached(args: &Args, command: &mut Command) -> Result<u8> {
    if args.tty {
        foreground::give_terminal(command);
    }
    if let Some(limit) = args.command.time_limit() {
        limit.apply(command);
    }
    let process = command.tag(args.tag.as_deref().unwrap_or_default()).start_detached()?;
    super::print_result(&process.id().to_string(), None)?;
    Ok(status::SUCCESS)
}
