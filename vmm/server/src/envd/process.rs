//! The RPCs on processes and terminals. Each process is a detached one, so that it outlasts its
//! stream, the server, a pause and a fork.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use calve_protocol::lock;
use calve_sandbox::{Error, Process, ProcessInfo};
use rustix::process::Signal;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::connect::{Call, Rest};
use super::output::relay;
use crate::fault::{Fault, Kind, Result, invalid};
use crate::interpreter::is_kernel_tag;
use crate::sandboxes::Entry;

const BASH: &str = "/bin/bash";
const MAX_REMEMBERED_PIDS: usize = 1024;
/// For a client that has set none, and may have gone.
const INPUT_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    stdin: Option<bool>,
    tag: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

#[derive(Deserialize)]
struct Selector {
    pid: Option<u32>,
    tag: Option<String>,
}

/// The fields of all the RPCs that are about one process.
#[derive(Deserialize)]
pub(super) struct Target {
    process: Selector,
    input: Option<Input>,
    signal: Option<Value>,
    pty: Option<Terminal>,
}

#[derive(Deserialize)]
struct Input {
    #[serde(alias = "pty")]
    stdin: Option<String>,
}

#[derive(Deserialize)]
struct InputEvent {
    start: Option<Target>,
    data: Option<InputData>,
}

#[derive(Deserialize)]
struct InputData {
    input: Option<Input>,
}

pub(super) fn start(call: &mut Call) -> Result<Rest> {
    let Start { process: config, pty, stdin, tag } = call.receive_one()?;
    let (account, sandbox) = (call.account()?, &call.entry.sandbox);
    let (cwd, tag) =
        (account.resolve(config.cwd.as_deref().unwrap_or_default())?, tag.unwrap_or_default());
    if is_kernel_tag(&tag) {
        return invalid("that tag is the code interpreter's");
    }
    let (inherited, name) = (sandbox.defaults().env, account.user.split(':').next());
    let spawn = |program: &str| {
        let mut command = sandbox.command(program);
        command.args(&config.args).user(&account.user).current_dir(&cwd).tag(&tag);
        for variable in ["USER", "LOGNAME"] {
            if inherited.iter().all(|(own, _)| own != variable) {
                command.env(variable, name.unwrap_or_default());
            }
        }
        for (name, value) in &config.envs {
            command.env(name, value);
        }
        if let Some(Terminal { size }) = &pty {
            command.terminal(size.rows, size.cols);
        } else if stdin == Some(false) {
            command.no_input();
        }
        if let Some(timeout) = call.timeout {
            command.timeout(timeout).kill_after(Duration::ZERO);
        }
        command.spawn_detached()
    };
    let spawned = match spawn(&config.cmd) {
        Err(Error::CannotRun(cause))
            if config.cmd == BASH && cause.kind() == ErrorKind::NotFound =>
        {
            spawn("/bin/sh")
        }
        spawned => spawned,
    };
    // It is the program or the directory that is missing.
    let (process, events) =
        spawned.map_err(|it| Fault::from(it).recast(Kind::NotFound, Kind::Invalid))?;
    remember(&call.entry, &process);
    Ok(relay(process.pid(), pty.is_some(), events))
}

fn remember(entry: &Entry, process: &Process<'_>) {
    let mut ids = lock(&entry.process_ids);
    if ids.len() == MAX_REMEMBERED_PIDS {
        ids.clear();
    }
    ids.insert(process.pid(), process.id());
}

/// Those that clients have started, the latest last.
fn clients_processes(entry: &Entry) -> Result<Vec<ProcessInfo>> {
    let mut all = entry.sandbox.processes()?;
    all.retain(|info| !info.tag.as_deref().is_some_and(is_kernel_tag));
    Ok(all)
}

/// It may have ended.
fn find<'a>(entry: &'a Entry, selector: &Selector) -> Result<Process<'a>> {
    let known = selector.pid.and_then(|pid| lock(&entry.process_ids).get(&pid).copied());
    if let Some(id) = known {
        return Ok(entry.sandbox.process(id)?);
    }
    let is_meant = |info: &&ProcessInfo| match selector.pid {
        Some(pid) => info.pid == pid,
        None => info.tag.is_some() && info.tag == selector.tag,
    };
    let id = clients_processes(entry)?.iter().rfind(is_meant).map(|info| info.id);
    let process = entry
        .sandbox
        .process(id.ok_or_else(|| Kind::NotFound.because("there is no such process"))?)?;
    remember(entry, &process);
    Ok(process)
}

pub(super) fn connect(call: &mut Call) -> Result<Rest> {
    let target: Target = call.receive_one()?;
    let process = find(&call.entry, &target.process)?;
    Ok(relay(process.pid(), process.info()?.has_terminal, process.follow(u64::MAX)?))
}

pub(super) fn list(call: &Call, _: IgnoredAny) -> Result<Value> {
    let (inherited, mut processes) = (call.entry.sandbox.defaults().env, Vec::new());
    let text = |text: &OsString| text.to_string_lossy().into_owned();
    for info in clients_processes(&call.entry)?.into_iter().filter(|info| info.exit.is_none()) {
        let is_own = |pair: &&(OsString, OsString)| {
            !inherited.contains(pair) && pair.0 != "USER" && pair.0 != "LOGNAME"
        };
        let envs = info.env.iter().filter(is_own).map(|(name, value)| (text(name), text(value)));
        let config = json!({
            "cmd": info.argv.first().map(text),
            "args": Vec::from_iter(info.argv.iter().skip(1).map(text)),
            "envs": BTreeMap::from_iter(envs),
            "cwd": info.current_dir.as_deref().map(|path| path.to_string_lossy()),
        });
        processes.push(json!({"pid": info.pid, "tag": info.tag, "config": config}));
    }
    Ok(json!({"processes": processes}))
}

fn write(process: &Process<'_>, input: Option<Input>, timeout: Option<Duration>) -> Result<()> {
    let bytes = BASE64_STANDARD.decode(input.and_then(|input| input.stdin).unwrap_or_default());
    let bytes = bytes.or_else(|_| invalid("the input is not base64"))?;
    Ok(process.write(&bytes, timeout.or(Some(INPUT_TIMEOUT)))?)
}

pub(super) fn send_input(call: &Call, target: Target) -> Result<Value> {
    write(&find(&call.entry, &target.process)?, target.input, call.timeout).map(|()| json!({}))
}

pub(super) fn stream_input(call: &mut Call) -> Result<Rest> {
    let (entry, mut process) = (call.entry.clone(), None);
    call.request.body.stall_timeout = call.timeout.unwrap_or(INPUT_TIMEOUT);
    while let Some(InputEvent { start, data }) = call.receive()? {
        if let Some(target) = start {
            process = Some(find(&entry, &target.process)?);
        }
        match (data, &process) {
            (Some(data), Some(process)) => write(process, data.input, call.timeout)?,
            (Some(_), None) => return invalid("the stream must first name a process"),
            (None, _) => {}
        }
    }
    Ok(Box::new(|outbox| outbox.send("{}")))
}

pub(super) fn close_stdin(call: &Call, target: Target) -> Result<Value> {
    find(&call.entry, &target.process)?.close_input(call.timeout.or(Some(INPUT_TIMEOUT)))?;
    Ok(json!({}))
}

pub(super) fn send_signal(call: &Call, target: Target) -> Result<Value> {
    // An enum comes as its name or as its number.
    let signal = match target.signal.unwrap_or_default() {
        given if given == "SIGNAL_SIGKILL" || given == 9 => Signal::KILL,
        given if given == "SIGNAL_SIGTERM" || given == 15 => Signal::TERM,
        _ => return invalid("the signal is SIGNAL_SIGKILL or SIGNAL_SIGTERM"),
    };
    find(&call.entry, &target.process)?.signal(signal.as_raw())?;
    Ok(json!({}))
}

pub(super) fn update(call: &Call, target: Target) -> Result<Value> {
    let process = find(&call.entry, &target.process)?;
    if let Some(Terminal { size }) = target.pty {
        process.resize(size.rows, size.cols)?;
    }
    Ok(json!({}))
}
