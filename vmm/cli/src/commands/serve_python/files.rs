//! The calls on one path in a guest.

use std::ffi::OsString;
use std::io::{self, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::Result;
use calve_sandbox::{Error, Files, Sandbox, Watcher, WriteMode};
use serde_json::{Value, json};

use super::call::Call;
use crate::commands::fs::listing::to_json;
use crate::commands::fs::watch::event_name;

#[derive(clap::Args)]
pub(super) struct Request {
    #[arg(long)]
    path: OsString,
    #[arg(long)]
    user: Option<String>,
    #[command(subcommand)]
    operation: Operation,
}

#[derive(clap::Subcommand)]
enum Operation {
    Stat,
    List {
        depth: u32,
    },
    Mkdir {
        #[arg(long)]
        parents: bool,
    },
    Rename {
        #[arg(long)]
        to: OsString,
    },
    Symlink {
        #[arg(long)]
        target: OsString,
    },
    Remove {
        #[arg(long)]
        recursive: bool,
    },
    Read {
        #[arg(long)]
        offset: u64,
        #[arg(long)]
        length: Option<u64>,
    },
    /// The content follows in frames, up to an empty one. Without that, nothing is replaced.
    Write {
        #[arg(long)]
        append: bool,
        #[arg(long, value_parser = clap::value_parser!(u32).range(..=0o7777))]
        mode: Option<u32>,
    },
    Watch {
        #[arg(long)]
        recursive: bool,
    },
}

impl Request {
    pub(super) fn run(&self, mut call: &Call, sandbox: &Sandbox) -> Result<Value> {
        let path = &self.path;
        let files = self.user.iter().fold(sandbox.files(), Files::user);
        match &self.operation {
            Operation::Stat => return Ok(to_json(&files.stat(path)?)),
            Operation::List { depth } => {
                for entry in files.list(path, *depth)? {
                    call.send(to_json(&entry), &[])?;
                }
            }
            Operation::Mkdir { parents: true } => files.create_dir_all(path)?,
            Operation::Mkdir { parents: false } => files.create_dir(path)?,
            Operation::Rename { to } => files.rename(path, to)?,
            Operation::Symlink { target } => files.symlink(target, path)?,
            Operation::Remove { recursive: true } => files.remove_all(path)?,
            Operation::Remove { recursive: false } => files.remove(path)?,
            Operation::Read { offset, length } => {
                let file = files.open_range(path, *offset, length.unwrap_or(u64::MAX))?;
                call.send(json!("open"), &[])?;
                io::copy(&mut BufReader::with_capacity(64 << 10, file), &mut call)?;
            }
            Operation::Write { append, mode } => {
                let how = if *append { WriteMode::Append } else { WriteMode::Replace };
                let mut file = files.create_with(path, how, *mode)?;
                while let bytes @ [_, ..] = &call.receive()?[..] {
                    file.write_all(bytes)?;
                }
                file.finish()?;
            }
            Operation::Watch { recursive } => watch(call, files.watch(path, *recursive)?)?,
        }
        Ok(Value::Null)
    }
}

fn watch(call: &Call, mut watcher: Watcher) -> Result<()> {
    call.send(json!("open"), &[])?;
    loop {
        match watcher.next(Some(Duration::ZERO)) {
            Ok(Some(change)) => {
                let event = json!([event_name(change.kind), change.is_directory]);
                call.send(event, change.path.as_os_str().as_bytes())?;
            }
            Ok(None) => return Ok(()),
            Err(Error::TimedOut) => call.wait_for(&watcher, None)?,
            Err(error) => return Err(error.into()),
        }
    }
}
