//! The calls that run commands, and those on a detached process.

use std::ffi::OsString;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use calve_sandbox::{Command, Sandbox};
use calve_store::units::parse_duration;
use serde_json::{Value, json};

use super::call::Call;
use super::output::{outcome, pass_on};
use crate::commands::process::list::to_json;
use crate::flags::CommandFlags;

#[derive(clap::Args)]
pub(super) struct Exec {
    #[command(flatten)]
    flags: CommandFlags,
    #[arg(long, requires = "columns")]
    rows: Option<u16>,
    #[arg(long)]
    columns: Option<u16>,
    #[arg(long, default_value = "")]
    tag: String,
    #[arg(required = true)]
    argv: Vec<OsString>,
}

impl Exec {
    fn command<'a>(&self, sandbox: &'a Sandbox) -> Result<Command<'a>> {
        let mut command = sandbox.command(&self.argv[0]);
        command.args(&self.argv[1..]).tag(&self.tag);
        for (name, value) in self.flags.variables(None)? {
            command.env(name, value);
        }
        if let Some(directory) = &self.flags.workdir {
            command.current_dir(directory);
        }
        if let Some(user) = &self.flags.user {
            command.user(user);
        }
        if let Some((rows, columns)) = self.rows.zip(self.columns) {
            command.terminal(rows, columns);
        }
        if let Some(limit) = self.flags.time_limit() {
            limit.apply(&mut command);
        }
        Ok(command)
    }

    /// Its input follows in a frame. A cancellation drops the child, which kills it.
    pub(super) fn run(&self, call: &Call, sandbox: &Sandbox) -> Result<Value> {
        let input = call.receive()?;
        let mut child = match self.command(sandbox)?.spawn() {
            Ok(child) => child,
            Err(error) => return outcome(Err(error.into())),
        };
        if let Some(mut stdin) = child.stdin.take_if(|_| !input.is_empty()) {
            // A command need not read its input, and a lost connection shows in its events.
            let write = move || drop(stdin.write_all(&input));
            std::thread::Builder::new().spawn(write).context("cannot start a thread")?;
        }
        outcome(pass_on(call, child.into_events(), None)?)
    }

    pub(super) fn spawn(&self, call: &Call, sandbox: &Sandbox) -> Result<Value> {
        let process = self.command(sandbox)?.start_detached()?;
        // Nobody would learn its id.
        call.check_cancelled().inspect_err(|_| drop(process.signal(libc::SIGKILL)))?;
        Ok(json!({"id": process.id(), "pid": process.pid()}))
    }
}

#[derive(clap::Subcommand)]
pub(super) enum Operation {
    Info,
    Follow {
        #[arg(long)]
        offset: u64,
        #[arg(long, value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    /// The bytes follow in a frame.
    Write {
        #[arg(long, value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    CloseInput,
    Signal {
        number: i32,
    },
    Terminate {
        #[arg(value_parser = parse_duration)]
        kill_after: Duration,
    },
    Resize {
        rows: u16,
        columns: u16,
    },
}

impl Operation {
    pub(super) fn run(&self, call: &Call, sandbox: &Sandbox, id: u32) -> Result<Value> {
        let process = sandbox.process(id)?;
        match *self {
            Self::Info => return Ok(to_json(&process.info()?)),
            Self::Follow { offset, timeout } => {
                let give_up = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                return outcome(pass_on(call, process.follow(offset)?, give_up)?);
            }
            Self::Write { timeout } => process.write(&call.receive()?, timeout)?,
            Self::CloseInput => process.close_input(None)?,
            Self::Signal { number } => process.signal(number)?,
            Self::Terminate { kill_after } => process.terminate(kill_after)?,
            Self::Resize { rows, columns } => process.resize(rows, columns)?,
        }
        Ok(Value::Null)
    }
}
