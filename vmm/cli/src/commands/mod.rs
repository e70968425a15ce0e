//! The subcommands, a file each.

mod attend;
mod batch;
mod build;
mod checkpoint;
mod clone;
mod console;
mod console_devices;
mod cp;
mod cpu;
mod demo;
mod df;
mod disk;
mod doctor;
mod dump;
mod exec;
mod fan_out;
mod flatten;
mod fork;
mod fs;
mod images;
mod inspect;
mod inspect_group;
mod inspect_sandbox;
mod kernel;
mod logs;
mod manuals;
mod mcp;
mod pool;
mod port;
mod process;
mod prune;
mod ps;
mod pull;
mod push;
mod record;
mod rename;
mod resume;
mod rm;
mod rmi;
mod rollback;
mod run;
mod serve;
mod serve_pages;
mod serve_python;
mod snapshot;
mod start;
mod stats;
mod store;
mod suspend;
mod try_jail;
mod update;
mod verify;
mod wait;

use std::io::{self, Write};

use anyhow::{Context, Result};
use calve_sandbox::{Group, Home, Info, Sandbox};
use clap::{CommandFactory, FromArgMatches, Parser};

use crate::flags::reference;
use crate::output::Stream;
use crate::process::{OWN_PROGRAM, must_outlive_children, report};
use crate::status::BrokenPipe;
use crate::{help, status, vmm};

/// Boot a microVM once, then start jailed clones of it in milliseconds
#[derive(Parser)]
#[command(name = "calve", defer = true)]
#[command(override_usage = "calve <COMMAND>\n       calve --api-sock PATH [FLAGS]")]
enum Command {
    Run(Box<run::Args>),
    Exec(exec::Args),
    Snapshot(snapshot::Args),
    Clone(Box<clone::Args>),
    Fork(Box<fork::Args>),
    Pool(pool::Args),
    #[command(subcommand)]
    Process(process::Command),
    Cp(cp::Args),
    #[command(subcommand)]
    Fs(fs::Command),
    Port(port::Args),
    Ps(ps::Args),
    Stats(stats::Args),
    Logs(logs::Args),
    Wait(wait::Args),
    Update(update::Args),
    Rename(rename::Args),
    Rm(rm::Args),
    Build(Box<build::Args>),
    Images(images::Args),
    Rmi(rmi::Args),
    Suspend(suspend::Args),
    Resume(resume::Args),
    Checkpoint(checkpoint::Args),
    Rollback(rollback::Args),
    Start(start::Args),
    Serve(Box<serve::Args>),
    Mcp(mcp::Args),
    Inspect(inspect::Args),
    Cpu(cpu::Args),
    Verify(verify::Args),
    Flatten(flatten::Args),
    Dump(dump::Args),
    Record(record::Args),
    Push(push::Args),
    Pull(pull::Args),
    #[command(subcommand)]
    Store(store::Command),
    Df(df::Args),
    Prune(prune::Args),
    #[command(subcommand)]
    Disk(disk::Command),
    Demo(demo::Args),
    Doctor(doctor::Args),
    #[command(subcommand)]
    Kernel(kernel::Command),
    /// Print a completion script for a shell
    #[command(
        after_help = "Example:\n  calve completions bash >~/.local/share/bash-completion/completions/calve"
    )]
    Completions {
        /// The shell that will load the script
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    ManPages {
        directory: std::path::PathBuf,
    },
    #[command(hide = true)]
    TryJail(try_jail::Args),
    #[command(hide = true)]
    ServePages(serve_pages::Args),
    #[command(hide = true)]
    ServePython(serve_python::Args),
    #[command(hide = true)]
    Attend(attend::Args),
}

fn parser() -> clap::Command {
    help::lay_out(Command::command(), vmm::HELP)
}

/// Runs the subcommand on the command line, and returns the exit status.
pub(crate) fn run() -> u8 {
    // Only the chosen subcommand is built, unless there is help or an error to print.
    let matches = Command::command().try_get_matches().or_else(|_| parser().try_get_matches());
    let command = match matches.and_then(|mut it| Command::from_arg_matches_mut(&mut it)) {
        Ok(command) => command,
        Err(error) => return explain_usage(&crate::docker::with_tip(error)),
    };
    let runs_command = matches!(command, Command::Run(_) | Command::Exec(_));
    let removes_sandbox = match &command {
        // A console VM confines this process, and has no teardown.
        Command::Run(args) => {
            !args.argv.is_empty() || args.rootfs.is_some() || args.image.is_some()
        }
        Command::Clone(_) | Command::Fork(_) | Command::Record(_) | Command::Rm(_) => true,
        Command::Build(_) | Command::Mcp(_) => true,
        _ => false,
    };
    let result = match command {
        Command::Run(args) => run::run(&args),
        Command::Exec(args) => exec::run(&args),
        Command::Snapshot(args) => snapshot::run(&args),
        Command::Clone(args) => clone::run(&args),
        Command::Fork(args) => fork::run(&args),
        Command::Pool(args) => pool::run(&args),
        Command::Serve(args) => serve::run(*args),
        Command::Mcp(args) => mcp::run(args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Cpu(args) => cpu::run(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Flatten(args) => flatten::run(&args),
        Command::Dump(args) => dump::run(&args),
        Command::Record(args) => record::run(&args),
        Command::Push(args) => push::run(&args),
        Command::Pull(args) => pull::run(&args),
        Command::Store(command) => store::run(command),
        Command::Df(args) => df::run(&args),
        Command::Prune(args) => prune::run(&args),
        Command::ServePages(args) => serve_pages::run(&args),
        Command::Process(command) => process::run(command),
        Command::Fs(command) => fs::run(command),
        Command::Cp(args) => cp::run(&args),
        Command::Port(args) => port::run(&args),
        Command::Ps(args) => ps::run(&args),
        Command::Logs(args) => logs::run(&args),
        Command::Stats(args) => stats::run(&args),
        Command::Wait(args) => wait::run(&args),
        Command::Update(args) => update::run(&args),
        Command::Rename(args) => rename::run(&args),
        Command::Rm(args) => rm::run(&args),
        Command::Build(args) => build::run(&args),
        Command::Images(args) => images::run(&args),
        Command::Rmi(args) => rmi::run(&args),
        Command::Suspend(args) => suspend::run(&args),
        Command::Resume(args) => resume::run(&args),
        Command::Checkpoint(args) => checkpoint::run(&args),
        Command::Rollback(args) => rollback::run(&args),
        Command::Start(args) => start::run(&args),
        Command::Attend(args) => attend::run(&args),
        Command::Disk(command) => disk::run(command),
        Command::Demo(args) => demo::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Kernel(command) => kernel::run(&command),
        Command::Completions { shell } => manuals::completions(&parser(), shell),
        Command::ManPages { directory } => manuals::man_pages(parser(), &directory),
        Command::TryJail(args) => try_jail::run(&args),
        Command::ServePython(args) => serve_python::run(&args),
    };
    if removes_sandbox && must_outlive_children() {
        let _ = Home::from_env().and_then(|home| home.wait_for_teardown());
    }
    // Nothing else flushes it, because calve skips Rust's start-up code.
    let flushed = io::stdout().flush().context("cannot write to standard output");
    result.and_then(|status| flushed.map(|()| status)).unwrap_or_else(|error| {
        status::report_error(&error);
        if runs_command { status::of_run_error(&error) } else { status::of_error(&error) }
    })
}

/// Prints the help that was asked for, or what is wrong with the command line.
fn explain_usage(error: &clap::Error) -> u8 {
    match error.print().and_then(|()| io::stdout().flush()) {
        _ if error.use_stderr() => status::OWN_FAILURE,
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            report(format_args!("cannot print the help: {cause}"));
            status::OWN_FAILURE
        }
        _ => status::SUCCESS,
    }
}

/// Prints a line. If that fails, nobody learns the name of the `detached` sandbox, so it is
/// removed. A reader that closed its pipe on purpose is the exception.
fn print_result(line: &str, detached: Option<&Info>) -> Result<()> {
    let Err(cause) = Stream::stdout().write_all(format!("{line}\n").as_bytes()) else {
        return Ok(());
    };
    let error = status::write_error("write to standard output", cause);
    if let Some(sandbox) = detached.filter(|_| !error.is::<BrokenPipe>()) {
        let removed = open_sandbox(&reference(sandbox)).and_then(|it| Ok(it.remove()?));
        removed.unwrap_or_else(|error| status::report_error(&error));
    }
    Err(error)
}

fn open_sandbox(name: &str) -> Result<Sandbox> {
    Ok(Home::from_env()?.program(OWN_PROGRAM).open(name)?)
}

fn open_group(name: &str) -> Result<Group> {
    Ok(Home::from_env()?.program(OWN_PROGRAM).open_group(name)?)
}

/// For a command that takes `--group`, and was not given it.
fn open_unless_group(name: &str) -> Result<Sandbox> {
    open_sandbox(name).map_err(|error| match error.downcast_ref() {
        Some(calve_sandbox::Error::NotFound(_)) if open_group(name).is_ok() => {
            error.context(format!("give --group to mean the group {name:?}"))
        }
        _ => error,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        super::parser().debug_assert();
    }

    #[test]
    fn the_help_lists_each_visible_command_once() {
        let help = super::parser().render_help().to_string();
        for command in super::parser().get_subcommands() {
            let entry = format!("\n  {} ", command.get_name());
            assert_eq!(
                help.matches(&entry).count(),
                usize::from(!command.is_hide_set()),
                "{entry}"
            );
        }
    }
}
