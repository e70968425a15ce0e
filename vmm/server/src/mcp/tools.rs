//! The tools. The comments on their arguments are what the model reads.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use calve_sandbox::{Error, ProcessEvent};
use rmcp::model::{CallToolResult, ContentBlock, JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::session::Session;
use super::transcript::Transcript;
use crate::fault::{Result, invalid};
use crate::interpreter::{DEFAULT_CONTEXT, Interpreter};

const DEFAULT_TIMEOUT_SECONDS: u32 = 120;
/// How soon a cancellation or a timeout is noticed.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
const MAX_TEXT_LEN: u64 = 64 << 10;
const MAX_IMAGE_LEN: u64 = 4 << 20;
const MAX_IMAGES: usize = 8;
const MAX_CHECKPOINTS: usize = 100;
const IMAGE_TYPES: [(&[u8], &str); 2] =
    [(b"\x89PNG", "image/png"), (b"\xff\xd8\xff", "image/jpeg")];

type IsCancelled<'a> = &'a dyn Fn() -> bool;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCommand {
    /// A line or a script of shell
    command: String,
    /// The working directory
    cwd: Option<String>,
    /// After this many seconds it is killed. The default is 120
    timeout: Option<u32>,
    /// A name that `fork` has returned. The default is the main sandbox
    sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RunCode {
    /// Python source
    code: String,
    /// After this many seconds it is interrupted, and its variables stay. The default is 120
    timeout: Option<u32>,
    /// A name that `fork` has returned. The default is the main sandbox
    sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadFile {
    /// Its path in the sandbox
    path: String,
    /// The byte to start from
    offset: Option<u64>,
    /// A name that `fork` has returned. The default is the main sandbox
    sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteFile {
    /// Its path in the sandbox
    path: String,
    /// Its whole new content
    content: String,
    /// Whether the content is base64, for a file that is not text
    base64: Option<bool>,
    /// A name that `fork` has returned. The default is the main sandbox
    sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Checkpoint {
    /// The checkpoint's name, of letters, digits, `-` and `_`
    name: String,
    /// A name that `fork` has returned. The default is the main sandbox
    sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Fork {
    /// The sandbox to copy. The default is the main one
    sandbox: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Remove {
    /// A name that `fork` has returned, or `main`, which then starts afresh
    sandbox: String,
}

pub(super) fn describe() -> Vec<Tool> {
    fn tool<T: JsonSchema + 'static>(name: &'static str, description: &'static str) -> Tool {
        Tool::new(name, description, JsonObject::new()).with_input_schema::<T>()
    }
    vec![
        tool::<RunCommand>(
            "run_command",
            "Runs shell in the sandbox, and returns its output and any status other than 0. To leave a \
             server running, redirect its output and end the line with &.",
        ),
        tool::<RunCode>(
            "run_code",
            "Runs Python in the sandbox as a notebook's cell: variables last between calls. Returns \
             its output, the value of its last expression, and any figures.",
        ),
        tool::<ReadFile>(
            "read_file",
            "Returns up to 64 KiB of a text file, or a PNG or JPEG image.",
        )
        .annotate(ToolAnnotations::new().read_only(true)),
        tool::<WriteFile>(
            "write_file",
            "Creates or replaces a file, and any directories above it.",
        ),
        tool::<Checkpoint>("checkpoint", "Saves the sandbox's files, processes and variables."),
        tool::<Checkpoint>("rollback", "Puts the sandbox back exactly as it was at a checkpoint."),
        tool::<Fork>(
            "fork",
            "Copies the sandbox with its files, processes and variables, and returns the copy's name.",
        ),
        tool::<Remove>("remove", "Deletes a sandbox with its files and checkpoints."),
    ]
}

/// It is `None` if there is no such tool.
pub(super) fn call(
    session: &Session,
    name: &str,
    arguments: Value,
    is_cancelled: IsCancelled<'_>,
) -> Option<Result<CallToolResult>> {
    Some(match name {
        "run_command" => parse(arguments).and_then(|it| run_command(session, it, is_cancelled)),
        "run_code" => parse(arguments).and_then(|it| run_code(session, it, is_cancelled)),
        "read_file" => parse(arguments).and_then(|it| read_file(session, it)),
        "write_file" => parse(arguments).and_then(|it| write_file(session, it)).map(text),
        "checkpoint" => parse(arguments).and_then(|it| checkpoint(session, it)).map(text),
        "rollback" => parse(arguments).and_then(|it| rollback(session, it)).map(text),
        "fork" => parse(arguments)
            .and_then(|it: Fork| session.fork(&*session.get(it.sandbox.as_deref())?))
            .map(text),
        "remove" => parse(arguments)
            .and_then(|it: Remove| session.remove(&it.sandbox))
            .map(|()| text("removed".into())),
        _ => return None,
    })
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T> {
    serde_json::from_value(arguments)
        .or_else(|it| invalid(format!("the arguments are wrong: {it}")))
}

fn text(text: String) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

fn outcome(is_success: bool, output: Transcript, images: Vec<ContentBlock>) -> CallToolResult {
    let content = [ContentBlock::text(output.into_text())].into_iter().chain(images).collect();
    if is_success { CallToolResult::success(content) } else { CallToolResult::error(content) }
}

fn seconds(timeout: Option<u32>) -> Duration {
    Duration::from_secs(timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into())
}

fn run_command(
    session: &Session,
    call: RunCommand,
    is_cancelled: IsCancelled<'_>,
) -> Result<CallToolResult> {
    let sandbox = session.get(call.sandbox.as_deref())?;
    let spawn = |shell| {
        let mut command = sandbox.command(shell);
        command.args(["-c", &call.command]).timeout(seconds(call.timeout));
        if let Some(directory) = &call.cwd {
            command.current_dir(directory);
        }
        command.spawn()
    };
    let child = match spawn("/bin/bash") {
        Err(Error::CannotRun(cause)) if cause.kind() == ErrorKind::NotFound => spawn("/bin/sh"),
        spawned => spawned,
    };
    let mut output = Transcript::default();
    let mut events = match child {
        // On a busy host, a short timeout can pass before the command has started.
        Err(Error::TimedOut) => {
            output.add_line("[timed out]");
            return Ok(outcome(false, output, Vec::new()));
        }
        child => child?.into_events(),
    };
    let failure = loop {
        let is_late = events.deadline().is_some_and(|deadline| deadline <= Instant::now());
        match events.next(Some(CHECK_INTERVAL)) {
            _ if is_cancelled() => break Some("cancelled".into()),
            Ok(ProcessEvent::Stdout(bytes) | ProcessEvent::Stderr(bytes)) => output.add(&bytes),
            Ok(ProcessEvent::Exit(exit)) if exit.has_timed_out => break Some("timed out".into()),
            Ok(ProcessEvent::Exit(exit)) if exit.is_out_of_memory => {
                break Some("out of memory".into());
            }
            Ok(ProcessEvent::Exit(it)) => {
                break (!it.status.success()).then(|| it.status.to_string());
            }
            Err(Error::TimedOut) if is_late => break Some("timed out".into()),
            Ok(_) | Err(Error::TimedOut) => {}
            Err(error) => break Some(error.to_string()),
        }
    };
    failure.iter().for_each(|reason| output.add_line(&format!("[{reason}]")));
    Ok(outcome(failure.is_none(), output, Vec::new()))
}

fn run_code(
    session: &Session,
    call: RunCode,
    is_cancelled: IsCancelled<'_>,
) -> Result<CallToolResult> {
    let sandbox = session.get(call.sandbox.as_deref())?;
    let _turn = session.interpreter_turns.take(sandbox.name());
    let directory = sandbox.defaults().current_dir.unwrap_or("/".into());
    let interpreter = Interpreter { sandbox: &sandbox, user: None, directory: &directory };
    let context = interpreter.find(DEFAULT_CONTEXT)?;
    let mut execution = interpreter.execute(&context, &call.code, &BTreeMap::new())?;
    let (mut output, mut images, mut is_success) = (Transcript::default(), Vec::new(), true);
    let started = Instant::now();
    while !execution.is_over() {
        if is_cancelled() || started.elapsed() >= seconds(call.timeout) {
            output.add_line("[timed out, and interrupted]");
            return Ok(outcome(false, output, images));
        }
        let Some(line) = execution.next(CHECK_INTERVAL)? else { continue };
        let message: Value = serde_json::from_slice(&line).unwrap_or_default();
        let field = |name: &str| message[name].as_str().unwrap_or_default();
        match field("type") {
            "stdout" | "stderr" => output.add(field("text").as_bytes()),
            "result" => {
                output.add_line(&format!("{}\n", field("text")));
                let fits = |kind: &&str| (1..=MAX_IMAGE_LEN).contains(&(field(kind).len() as u64));
                let kind =
                    ["png", "jpeg"].into_iter().find(fits).filter(|_| images.len() < MAX_IMAGES);
                images.extend(
                    kind.map(|it| ContentBlock::image(field(it).trim(), format!("image/{it}"))),
                );
            }
            "error" => {
                let summary = format!("{}: {}", field("name"), field("value"));
                output.add_line(field("traceback"));
                if !field("traceback").contains(&summary) {
                    output.add_line(&summary);
                }
                is_success = false;
            }
            _ => {}
        }
    }
    Ok(outcome(is_success, output, images))
}

fn read_file(session: &Session, call: ReadFile) -> Result<CallToolResult> {
    let (sandbox, offset) = (session.get(call.sandbox.as_deref())?, call.offset.unwrap_or(0));
    let mut file = sandbox.files().open_range(&call.path, offset, MAX_IMAGE_LEN + 1)?;
    let mut bytes = Vec::new();
    file.by_ref().take(MAX_TEXT_LEN + 1).read_to_end(&mut bytes)?;
    if let Some((_, kind)) = IMAGE_TYPES.iter().find(|(magic, _)| bytes.starts_with(magic)) {
        file.read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_IMAGE_LEN {
            return invalid(format!("the image has more than {} MiB", MAX_IMAGE_LEN >> 20));
        }
        let image = ContentBlock::image(BASE64_STANDARD.encode(bytes), *kind);
        return Ok(CallToolResult::success(vec![image]));
    }
    let has_more = bytes.len() as u64 > MAX_TEXT_LEN;
    bytes.truncate(MAX_TEXT_LEN as usize);
    let content = match str::from_utf8(&bytes) {
        Ok(content) => content,
        // The limit has cut a character.
        Err(error) if has_more && error.error_len().is_none() => {
            bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
        }
        Err(_) => return invalid("the file is not UTF-8 text; look at it with run_command"),
    };
    let mut blocks = vec![ContentBlock::text(content)];
    if has_more {
        let next = offset.saturating_add(content.len() as u64);
        blocks.push(ContentBlock::text(format!(
            "[the file goes on; read it with the offset {next}]"
        )));
    }
    Ok(CallToolResult::success(blocks))
}

fn write_file(session: &Session, call: WriteFile) -> Result<String> {
    let bytes = match call.base64 {
        Some(true) => {
            BASE64_STANDARD.decode(call.content).or_else(|_| invalid("that is not base64"))?
        }
        _ => call.content.into(),
    };
    let mut file = session.get(call.sandbox.as_deref())?.files().create(&call.path)?;
    file.write_all(&bytes)?;
    file.finish()?;
    Ok(format!("wrote {} bytes", bytes.len()))
}

fn checkpoint(session: &Session, call: Checkpoint) -> Result<String> {
    let sandbox = session.get(call.sandbox.as_deref())?;
    if sandbox.checkpoints()?.len() >= MAX_CHECKPOINTS {
        return invalid(format!(
            "a sandbox has at most {MAX_CHECKPOINTS} checkpoints; a fork has none"
        ));
    }
    Ok(format!("saved {}", sandbox.checkpoint(&call.name)?.tag))
}

fn rollback(session: &Session, call: Checkpoint) -> Result<String> {
    session.get(call.sandbox.as_deref())?.rollback(&call.name)?;
    Ok(format!("rolled back to {}", call.name))
}
