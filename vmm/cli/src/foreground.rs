//! Runs a guest's command in the foreground, with this process's streams, signals and exit status.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use calve_sandbox::{Child, ChildStdin, Command, Controller, ProcessEvents, Sandbox};
use rustix::event::PollFlags;
use rustix::stdio::{stdin, stdout};
use rustix::termios;

use crate::output::{Stream, wait_until};
use crate::{signals, status, tty};

const FORWARDED: [libc::c_int; 7] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGWINCH,
];

/// Reports calve's own outcome separately from the command's streams and status.
#[derive(clap::Args)]
#[command(next_help_heading = crate::help::COMMAND)]
pub(crate) struct StatusFlag {
    /// Write the outcome to this file as JSON, to tell calve's failures from the command's
    #[arg(long, value_name = "FILE")]
    pub(crate) status_file: Option<PathBuf>,
}

impl StatusFlag {
    /// Creates the file before `run`, so that a bad path fails before the command has run.
    pub(crate) fn record(&self, run: impl FnOnce() -> Result<u8>) -> Result<u8> {
        let Some(path) = &self.status_file else { return run() };
        let failure = || format!("cannot write {path:?}");
        let mut file = File::create(path).with_context(failure)?;
        let result = run();
        let line = format!("{}\n", status::to_json(&result));
        file.write_all(line.as_bytes()).with_context(failure)?;
        Ok(result.unwrap_or_else(|error| status::of_run_error(&error)))
    }
}

/// Whether the command gets this process's standard input.
#[derive(clap::Args)]
#[command(next_help_heading = crate::help::COMMAND)]
pub(crate) struct InputFlags {
    /// Pass on your standard input, which is the default
    #[arg(short, long)]
    interactive: bool,
    /// Give the command no input, and leave yours unread
    #[arg(short, long, conflicts_with = "interactive")]
    no_stdin: bool,
}

impl InputFlags {
    pub(crate) fn apply(&self) -> Result<()> {
        if self.no_stdin {
            let null = File::open("/dev/null").context("cannot open /dev/null")?;
            rustix::stdio::dup2_stdin(null).context("cannot replace the standard input")?;
        }
        Ok(())
    }
}

/// When a command gets SIGTERM, and how much later SIGKILL.
#[derive(Clone, Copy)]
pub(crate) struct TimeLimit {
    timeout: Duration,
    kill_after: Duration,
}

impl TimeLimit {
    pub(crate) fn new(timeout: Option<Duration>, kill_after: Option<Duration>) -> Option<Self> {
        let kill_after = kill_after.unwrap_or(Command::DEFAULT_KILL_AFTER);
        timeout.map(|timeout| Self { timeout, kill_after })
    }

    pub(crate) fn apply(self, command: &mut Command) {
        command.timeout(self.timeout).kill_after(self.kill_after);
    }

    /// The time until it is killed, for which its output is passed on.
    pub(crate) fn total(self) -> Duration {
        self.timeout.saturating_add(self.kill_after)
    }
}

/// Starts `argv` with no input or, if it is empty, attaches to the sandbox's main process.
pub(crate) fn spawn_or_attach(
    sandbox: &Sandbox,
    argv: &[OsString],
    limit: Option<TimeLimit>,
) -> calve_sandbox::Result<ProcessEvents> {
    let child = match (argv, limit) {
        ([], None) => sandbox.attach(None),
        ([], Some(limit)) => sandbox.attach_with_timeout(limit.timeout, limit.kill_after),
        ([program, arguments @ ..], _) => {
            let mut command = sandbox.command(program);
            if let Some(limit) = limit {
                limit.apply(&mut command);
            }
            command.args(arguments).spawn()
        }
    };
    child.map(Child::into_events)
}

/// Gives it a terminal like this process's.
pub(crate) fn give_terminal(command: &mut Command) {
    let (rows, columns) = window_size();
    command.terminal(rows, columns);
    if let Some(kind) = std::env::var_os("TERM") {
        command.env("TERM", kind);
    }
}

/// Starts `command` with `spawn`, and returns its exit status.
pub(crate) fn run<'a>(
    command: &mut Command<'a>,
    spawn: fn(&mut Command<'a>) -> calve_sandbox::Result<Child>,
    wants_terminal: bool,
    limit: Option<TimeLimit>,
) -> Result<u8> {
    if wants_terminal {
        give_terminal(command);
    }
    if let Some(limit) = limit {
        limit.apply(command);
    }
    let [mut out, mut errors] = Stream::for_command(limit.map(TimeLimit::total));
    let mut child = spawn(command)?;

    // Before any other thread, so that they all inherit the mask.
    let (next_signal, controller) = (signals::take_over(&FORWARDED), child.controller());
    std::thread::spawn(move || forward_signals(next_signal, &controller, wants_terminal));
    let (send_input_error, input_error) = mpsc::channel();
    // Touching the terminal would stop a background job.
    if !(io::stdin().is_terminal() && tty::is_in_background()) {
        if wants_terminal && let Ok(modes) = termios::tcgetattr(stdin()) {
            tty::make_raw(modes).context("cannot put the terminal in raw mode")?;
        }
        if let Some(mut input) = child.stdin.take() {
            let controller = child.controller();
            std::thread::spawn(move || {
                if let Err(error) = forward_input(&mut input) {
                    // Otherwise the command would mistake truncated input for complete input.
                    let _ = send_input_error.send(error);
                    let _ = controller.signal(libc::SIGKILL);
                }
            });
        }
    }
    let status = status::of_command(child.into_events().wait_into(&mut out, &mut errors))?;
    input_error.try_recv().map_or(Ok(status), Err)
}

fn forward_input(input: &mut ChildStdin) -> Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let count = read_input(&mut buffer).context("cannot read the command's input")?;
        if count == 0 {
            return Ok(());
        }
        match input.write_all(&buffer[..count]) {
            // A command need not read all of its input.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            written => written.context("cannot pass on the command's input")?,
        }
    }
}

pub(crate) fn read_input(buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match io::stdin().read(buffer) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                wait_until(stdin(), PollFlags::IN)?;
            }
            // A terminal gives EIO when it hangs up or the job is orphaned. That is its end.
            Err(error) if error.raw_os_error() == Some(libc::EIO) && is_device() => return Ok(0),
            read => return read,
        }
    }
}

/// Whether standard input is a character device. `isatty` fails on a terminal that has hung up.
fn is_device() -> bool {
    rustix::fs::fstat(stdin()).is_ok_and(|stat| stat.st_mode & libc::S_IFMT == libc::S_IFCHR)
}

/// A guest may ignore a signal, or hang, so the third Ctrl-C ends calve and the command with it.
fn forward_signals(
    next_signal: impl Fn() -> libc::c_int,
    controller: &Controller,
    has_terminal: bool,
) {
    let mut interrupts = 0;
    loop {
        let (signal, controller) = (next_signal(), controller.clone());
        interrupts += u8::from(signal == libc::SIGINT);
        if interrupts == 3 {
            signals::die_of(signal);
        }
        std::thread::spawn(move || match (signal, window_size()) {
            (libc::SIGWINCH, (rows, columns)) if has_terminal => controller.resize(rows, columns),
            (libc::SIGWINCH, _) => Ok(()),
            _ => controller.signal(signal),
        });
    }
}

pub(crate) fn window_size() -> (u16, u16) {
    let size = termios::tcgetwinsize(stdout()).or_else(|_| termios::tcgetwinsize(stdin()));
    size.ok().filter(|size| size.ws_row > 0).map_or((24, 80), |size| (size.ws_row, size.ws_col))
}
