//! The calls on a sandbox that exists.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use calve_sandbox::{Log, Sandbox, Update};
use calve_store::units::parse_duration;
use serde_json::{Value, json};

use super::call::Call;
use super::secrets::SecretValues;
use super::{files, ports, processes};
use crate::commands::{checkpoint, process, snapshot, stats};
use crate::describe;
use crate::limit_flags::{LimitFlags, OrNone, parse_ttl};
use crate::process::report;
use crate::rule_flags::RuleUpdateFlags;
use crate::secret_flags::SecretFlags;

#[derive(clap::Args)]
pub(super) struct Paths {
    #[arg(long)]
    guest: OsString,
    #[arg(long, default_value = "")]
    host: OsString,
}

#[derive(clap::Args)]
pub(super) struct Tag {
    #[arg(long)]
    tag: String,
}

#[derive(clap::Subcommand)]
pub(super) enum Operation {
    Info,
    Remove,
    Logs {
        #[arg(long)]
        console: bool,
        #[arg(long, conflicts_with = "console")]
        denied: bool,
        #[arg(long)]
        follow: bool,
    },
    Stats {
        #[arg(long)]
        guest: bool,
    },
    Update {
        #[arg(long, value_parser = parse_ttl)]
        ttl: Option<OrNone<Duration>>,
        #[arg(long)]
        remove_label: Vec<String>,
        #[command(flatten)]
        limits: LimitFlags,
        #[command(flatten)]
        rules: RuleUpdateFlags,
    },
    Rename {
        #[arg(long)]
        name: String,
    },
    Wait {
        #[arg(long, value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    Snapshot {
        #[arg(long)]
        output: PathBuf,
        #[arg(long)]
        parent: Option<PathBuf>,
        #[arg(long)]
        when_ready: bool,
        #[arg(long, value_parser = parse_duration)]
        timeout: Option<Duration>,
    },
    Suspend {
        #[arg(long)]
        to: Option<String>,
    },
    Resume,
    GiveSecrets {
        #[command(flatten)]
        flags: SecretFlags,
        #[command(flatten)]
        values: SecretValues,
    },
    Start {
        argv: Vec<OsString>,
    },
    Checkpoint(Tag),
    Rollback(Tag),
    DeleteCheckpoint(Tag),
    Checkpoints,
    CopyIn(Paths),
    CopyOut(Paths),
    ReadFile(Paths),
    /// The content follows in a frame.
    WriteFile(Paths),
    File(files::Request),
    #[command(flatten)]
    Port(ports::Operation),
    Exec(processes::Exec),
    Spawn(processes::Exec),
    Processes,
    Process {
        id: u32,
        #[command(subcommand)]
        operation: processes::Operation,
    },
}

impl Operation {
    pub(super) fn run(&self, mut call: &Call, mut sandbox: Sandbox) -> Result<Value> {
        match self {
            Self::Info => return Ok(describe::to_json(&sandbox.info())),
            Self::Remove => sandbox.remove()?,
            Self::Logs { console, denied, follow } => {
                let log = match (console, denied) {
                    (true, _) => Log::Console,
                    (_, true) => Log::Denials,
                    _ => Log::Output,
                };
                if *follow {
                    call.send(json!("open"), &[])?;
                    sandbox.follow_log(log, &mut call)?;
                } else {
                    call.write_all(&sandbox.log(log)?)?;
                }
            }
            Self::Stats { guest } => return stats::of_one(&sandbox, *guest),
            Self::Update { ttl, remove_label, limits, rules } => {
                let mut update = remove_label.iter().fold(Update::new(), Update::remove_label);
                if let Some(OrNone(ttl)) = *ttl {
                    update = update.time_to_live(ttl);
                }
                sandbox.update(&rules.add_to(limits.add_to(update)))?;
            }
            Self::Rename { name } => sandbox.rename(name)?,
            Self::Wait { timeout } => {
                let info = call.wait_in_steps(*timeout, |step| sandbox.wait(step))?;
                return Ok(describe::to_json(&info));
            }
            Self::Snapshot { output, parent, when_ready, timeout } => {
                if *when_ready {
                    call.wait_in_steps(*timeout, |step| sandbox.wait_until_ready(step))
                        .with_context(|| format!("{:?} did not get ready", sandbox.name()))?;
                    call.check_cancelled()?;
                }
                let saved = match parent {
                    Some(parent) => sandbox.snapshot_diff(output, parent),
                    None => sandbox.snapshot(output),
                }?;
                saved.warnings.iter().for_each(report);
                snapshot::explain_long_pause(&saved);
            }
            Self::Suspend { to: None } => sandbox.suspend()?,
            Self::Suspend { to: Some(url) } => sandbox.suspend_to(url, |_| {})?,
            Self::Start { argv } => sandbox.boot(argv)?,
            Self::Resume => sandbox.resume()?,
            Self::GiveSecrets { flags, values } => {
                sandbox.give_secrets([values.secrets()?, flags.secrets()?].concat())?;
            }
            Self::Checkpoint(Tag { tag }) => {
                return Ok(checkpoint::to_json(&sandbox.checkpoint(tag)?));
            }
            Self::Rollback(Tag { tag }) => sandbox.rollback(tag)?,
            Self::DeleteCheckpoint(Tag { tag }) => sandbox.delete_checkpoint(tag)?,
            Self::Checkpoints => {
                return Ok(sandbox.checkpoints()?.iter().map(checkpoint::to_json).collect());
            }
            Self::CopyIn(Paths { guest, host }) => {
                sandbox.with_files(|it| it.copy_in(host, guest))?;
            }
            Self::CopyOut(Paths { guest, host }) => {
                sandbox.with_files(|it| it.copy_out(guest, host))?;
            }
            Self::ReadFile(Paths { guest, .. }) => sandbox.read_file(guest, call)?,
            Self::WriteFile(Paths { guest, .. }) => write_file(&sandbox, guest, &call.receive()?)?,
            Self::File(request) => return request.run(call, &sandbox),
            Self::Port(operation) => return operation.run(call, &sandbox),
            Self::Exec(exec) => return exec.run(call, &sandbox),
            Self::Spawn(exec) => return exec.spawn(call, &sandbox),
            Self::Processes => {
                return Ok(sandbox.processes()?.iter().map(process::list::to_json).collect());
            }
            Self::Process { id, operation } => return operation.run(call, &sandbox, *id),
        }
        Ok(Value::Null)
    }
}

/// A guest from calve 0.1.0 can only be sent a copy.
fn write_file(sandbox: &Sandbox, path: &OsString, content: &[u8]) -> Result<()> {
    match sandbox.files().create(path) {
        Err(error) if crate::commands::fs::content::is_unsupported(&error) => {
            Ok(sandbox.write_file(path, content)?)
        }
        created => {
            let mut file = created?;
            file.write_all(content)?;
            Ok(file.finish()?)
        }
    }
}
