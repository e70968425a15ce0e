//! The calls that start sandboxes, and the list of those that end with the Python process.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, anyhow};
use calve_protocol::lock;
use calve_sandbox::{Builder, Error, Sandbox};
use serde_json::{Value, json};

use super::call::Call;
use super::output::{outcome, pass_on};
use super::secrets::SecretValues;
use crate::commands::snapshot::explain_long_pause;
use crate::commands::{open_group, open_sandbox};
use crate::flags::{CommandFlags, SandboxFlags, reference};
use crate::job::JobFlag;
use crate::placeholder::numbered;
use crate::process::{describe, report};
use crate::{foreground, status, stores};

/// `NAME@ID` by id.
pub(super) static OWNED: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

pub(super) fn release(ids: &[String]) {
    let mut owned = lock(&OWNED);
    for id in ids {
        owned.remove(id);
    }
}

#[derive(clap::Args)]
pub(super) struct Create {
    #[arg(long, conflicts_with = "image")]
    rootfs: Option<PathBuf>,
    #[arg(long)]
    image: Option<String>,
    #[arg(long)]
    kernel: Option<PathBuf>,
    #[arg(long, default_value_t = 512)]
    memory_mib: u64,
    #[arg(long)]
    disk_size_mib: Option<u64>,
    #[arg(long, default_value_t = 1)]
    cpus: u8,
    #[command(flatten)]
    command: CommandFlags,
    #[command(flatten)]
    sandbox: SandboxFlags,
    #[command(flatten)]
    secret_values: SecretValues,
    argv: Vec<OsString>,
}

impl Create {
    pub(super) fn run(&self, call: &Call) -> Result<Value> {
        let builder = match (&self.rootfs, &self.image, &self.kernel) {
            (Some(path), ..) => Builder::from_rootfs(path),
            (_, Some(image), _) => Builder::from_image(image),
            (.., Some(kernel)) => Builder::from_kernel(kernel),
            _ => return Err(Error::Config("give a rootfs, an image or a kernel".into()).into()),
        };
        let builder = self.secret_values.apply(builder)?;
        let mut builder = self.sandbox.apply(&self.command, None, builder)?;
        if let Some(kernel) = &self.kernel {
            builder = builder.kernel(kernel);
        }
        if let Some(mib) = self.disk_size_mib {
            builder = builder.disk_size_mib(mib);
        }
        let sandbox = builder.vcpus(self.cpus).memory_mib(self.memory_mib).start()?;
        if let Some(mut command) = sandbox.image_command(&self.argv) {
            command.start_main()?;
        }
        hand_over(call, vec![sandbox])
    }
}

/// What a clone, a fork and a job have in common.
#[derive(clap::Args)]
struct CloneFlags {
    #[arg(long)]
    snapshot: Option<PathBuf>,
    /// The sandbox to fork.
    #[arg(long)]
    parent: Option<String>,
    /// The snapshot or the parent is a group.
    #[arg(long)]
    group: bool,
    #[arg(long)]
    member: Option<String>,
    /// The input, which may hold a NUL, follows in a frame.
    #[arg(long)]
    has_input: bool,
    #[arg(long)]
    keep_random_state: bool,
    #[command(flatten)]
    job: JobFlag,
    #[command(flatten)]
    command: CommandFlags,
    #[command(flatten)]
    sandbox: SandboxFlags,
    #[command(flatten)]
    secret_values: SecretValues,
}

impl CloneFlags {
    /// In a batch, all inputs share a working set.
    fn builder(&self, call: &Call, argv: &[OsString], is_in_batch: bool) -> Result<Builder> {
        let input = if self.has_input { Some(String::from_utf8(call.receive()?)?) } else { None };
        let mut builder = match &self.snapshot {
            Some(path) if self.group => Builder::from_group_snapshot(path),
            Some(path) => {
                stores::as_url(path).map_or_else(|| Builder::from_snapshot(path), Builder::from_url)
            }
            None => {
                let parent = self.parent.as_ref().context("there is nothing to clone")?;
                let (builder, saved) = match self.group {
                    true => open_group(parent)?.fork()?,
                    false => open_sandbox(parent)?.fork()?,
                };
                explain_long_pause(&saved);
                builder
            }
        };
        builder = self.secret_values.apply(builder)?;
        builder = self.job.apply(argv, input.as_deref().filter(|_| !is_in_batch), builder);
        if let Some(hostname) = &self.member {
            builder = builder.main_member(hostname);
        }
        if let Some(input) = input {
            builder = builder.input(input);
        }
        Ok(if self.keep_random_state { builder.keep_random_state() } else { builder })
    }

    fn numbered(&self, builder: &Builder, number: u32) -> Result<Builder> {
        self.sandbox.apply(&self.command, Some(number), builder.clone())
    }
}

#[derive(clap::Args)]
pub(super) struct Clones {
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    count: u32,
    /// Its guest goes on as the sandbox that was suspended.
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    flags: CloneFlags,
}

impl Clones {
    /// Until they are handed over, an error drops the clones, which removes them.
    pub(super) fn run(&self, call: &Call) -> Result<Value> {
        let Self { count, resume, flags } = self;
        if *count > 1 && flags.sandbox.name.as_ref().is_some_and(|name| !name.contains("{i}")) {
            return Err(Error::Config("name needs {i} in it to name several clones".into()).into());
        }
        let mut builder = flags.builder(call, &[], false)?;
        if *resume {
            builder = builder.resume();
        }
        let start = &|number| -> Result<Vec<Sandbox>> {
            let builder = flags.numbered(&builder, number)?;
            Ok(if flags.group {
                builder.start_group()?.into_members()
            } else {
                vec![builder.start()?]
            })
        };
        let mut clones = start(0)?;
        // More at once would only slow each other down.
        let width = 4 * thread::available_parallelism().map_or(1, usize::from);
        for numbers in Vec::from_iter(1..*count).chunks(width) {
            call.check_cancelled()?;
            thread::scope(|scope| -> Result<()> {
                let spawn = |&number: &u32| {
                    thread::Builder::new().spawn_scoped(scope, move || start(number))
                };
                let threads: Vec<_> = numbers.iter().map(spawn).collect();
                for thread in threads {
                    clones
                        .extend(thread?.join().map_err(|_| anyhow!("a clone's start panicked"))??);
                }
                Ok(())
            })?;
        }
        hand_over(call, clones)
    }
}

/// Detaches the sandboxes, and removes them again unless the caller confirms that it has them.
fn hand_over(call: &Call, sandboxes: Vec<Sandbox>) -> Result<Value> {
    let infos: Vec<_> = sandboxes.iter().map(Sandbox::info).collect();
    infos.iter().take(1).flat_map(|info| &info.warnings).for_each(report);
    lock(&OWNED).extend(infos.iter().map(|info| (info.id(), reference(info))));
    let confirm = || -> Result<Value> {
        sandboxes.into_iter().try_for_each(|sandbox| sandbox.detach().map(drop))?;
        call.send(
            infos.iter().map(|info| json!([info.name, info.id(), info.group])).collect(),
            &[],
        )?;
        call.receive()?;
        Ok(Value::Null)
    };
    confirm().inspect_err(|_| {
        for info in &infos {
            let _ = open_sandbox(&reference(info)).map(Sandbox::remove);
            release(&[info.id()]);
        }
    })
}

#[derive(clap::Args)]
pub(super) struct Job {
    /// Its number in a batch.
    #[arg(long)]
    number: Option<u32>,
    /// Only finds the errors that every job of a batch would have.
    #[arg(long)]
    check: bool,
    #[arg(long)]
    collect_from: Vec<OsString>,
    #[arg(long)]
    collect_into: Vec<OsString>,
    #[command(flatten)]
    flags: CloneFlags,
    argv: Vec<OsString>,
}

impl Job {
    pub(super) fn run(&self, call: &Call) -> Result<Value> {
        let (flags, number) = (&self.flags, self.number.unwrap_or(0));
        let builder = flags.builder(call, &self.argv, self.number.is_some())?;
        let builder = flags.numbered(&builder, number)?;
        if self.check {
            builder.prepare(|_| {})?;
            return Ok(Value::Null);
        }
        // First, so that no work is lost to a bad path, and no copy puts a symlink in one's place.
        for path in self.paths(&self.collect_into) {
            std::fs::create_dir_all(&path).with_context(|| format!("cannot create {path:?}"))?;
        }
        let sandbox = builder.start()?;
        let info = sandbox.info();
        info.warnings.iter().filter(|_| number == 0).for_each(report);
        // A guest can stall the command's start or a copy, and only its removal ends those.
        let remove = || drop(open_sandbox(&reference(&info)).map(Sandbox::remove));
        call.cancelling_with(remove, || self.run_in(&sandbox, call))
    }

    fn paths<'a>(&'a self, all: &'a [OsString]) -> impl Iterator<Item = OsString> + 'a {
        all.iter().map(|path| numbered(path, self.number.or(Some(0))))
    }

    fn run_in(&self, sandbox: &Sandbox, call: &Call) -> Result<Value> {
        let limit = self.flags.command.time_limit();
        let end = match foreground::spawn_or_attach(sandbox, &self.argv, limit) {
            Ok(events) => pass_on(call, events, None)?,
            Err(error) => Err(error.into()),
        };
        let mut outcome = outcome(end)?;
        for (guest, host) in self.paths(&self.collect_from).zip(self.paths(&self.collect_into)) {
            let copied = sandbox.copy_out(&guest, host);
            // A command that failed may well have left no files, and its own status says more.
            if let Err(error) = copied.with_context(|| format!("cannot collect {guest:?}"))
                && outcome["exit_code"] == status::SUCCESS
            {
                outcome["exit_code"] = json!(status::OWN_FAILURE);
                outcome["error"] = json!(describe(&error));
            }
        }
        Ok(outcome)
    }
}
