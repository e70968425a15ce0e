//! The routes that E2B's code interpreter has on port 49999.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::contexts::{Context, DEFAULT_CONTEXT, Interpreter};
use super::execution::error_line;
use crate::app::App;
use crate::credentials::{matches, new_uuid};
use crate::fault::{Kind, Result, invalid, unsupported};
use crate::http::{Extra, Reply, Request, Sink};
use crate::sandboxes::{ACCESS_TOKEN, Entry, Record, TRAFFIC_TOKEN};

const MAX_BODY_LEN: u64 = 8 << 20;
/// How soon a hang-up interrupts the code.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    extra: Extra,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
    #[serde(flatten)]
    extra: Extra,
}

pub(crate) fn handle(app: &App, id: &str, mut request: Request) -> Result<Reply> {
    let (entry, (method, parts)) = (app.sandboxes.find(id)?, request.route());
    let (record, parts) = (entry.record(), Vec::from_iter(parts.iter().map(String::as_str)));
    // The SDKs send no access token for contexts. The traffic token runs no code.
    let is_allowed = matches(request.header(ACCESS_TOKEN), &record.access_token)
        || parts.first() == Some(&"contexts")
            && matches(request.header(TRAFFIC_TOKEN), &record.traffic_token);
    if !is_allowed {
        return Err(Kind::Unauthenticated.because("the sandbox's token is missing or wrong"));
    }
    let (lease, entry) = (entry.owners_requests.admit()?, app.sandboxes.awake(entry)?);
    let interpreter = interpreter_of(&entry, &record);
    match (method.as_str(), &parts[..]) {
        ("POST", ["execute"]) => {
            execute(entry.clone(), request.json(MAX_BODY_LEN)?).map(|reply| reply.holding(lease))
        }
        ("GET", ["contexts"]) => {
            Ok(Reply::json(StatusCode::OK, &interpreter.list()?.iter().map(describe).collect()))
        }
        ("POST", ["contexts"]) => {
            let body: NewContext = request.json(MAX_BODY_LEN)?;
            body.extra.refuse().and(check_language(body.language.as_deref()))?;
            let directory = interpreter.directory.join(body.cwd.unwrap_or_default());
            let context = interpreter.create(new_uuid(), directory.components().collect())?;
            Ok(Reply::json(StatusCode::OK, &describe(&context)))
        }
        ("POST", ["contexts", id, "restart"]) => {
            // First, so that code which is running gives up its turn.
            let context = interpreter.find(id)?;
            interpreter.end(&context)?;
            let _turn = entry.interpreter_turns.take(id);
            if interpreter.find(id).is_err_and(|fault| fault.kind == Kind::NotFound) {
                interpreter.start(&context)?;
            }
            Ok(Reply::empty(StatusCode::NO_CONTENT))
        }
        ("DELETE", ["contexts", id]) => {
            interpreter.end(&interpreter.find(id)?)?;
            // Code that was running has it started again.
            let _turn = entry.interpreter_turns.take(id);
            interpreter.find(id).map_or(Ok(()), |context| interpreter.end(&context))?;
            Ok(Reply::empty(StatusCode::NO_CONTENT))
        }
        _ => Err(request.no_such_route()),
    }
}

/// As on E2B, code runs as root.
fn interpreter_of<'a>(entry: &'a Entry, record: &'a Record) -> Interpreter<'a> {
    let profile = &record.terms.profile;
    let directory = Path::new(profile.workdir.as_ref().unwrap_or(&profile.home));
    Interpreter { sandbox: &entry.sandbox, user: Some("root"), directory }
}

fn describe(context: &Context) -> Value {
    json!({"id": context.id, "language": "python", "cwd": context.directory.to_string_lossy()})
}

fn check_language(language: Option<&str>) -> Result<()> {
    match language.filter(|name| !name.trim().eq_ignore_ascii_case("python")) {
        Some(other) => unsupported(format_args!("the language {other:?}; only python")),
        None => Ok(()),
    }
}

fn execute(entry: Arc<Entry>, body: Execute) -> Result<Reply> {
    body.extra.refuse().and(check_language(body.language.as_deref()))?;
    if let Some(id) = &body.context_id {
        if body.language.is_some() {
            return invalid("give a context or a language, and not both");
        }
        interpreter_of(&entry, &entry.record()).find(id)?;
    }
    Ok(Reply::stream("application/x-ndjson", move |sink| match run(&entry, &body, sink) {
        // The SDKs ask whether the sandbox lives when a connection is cut.
        Err(fault) if fault.kind == Kind::Gone => Err(fault),
        // A stream that just ended would read as success.
        Err(fault) => sink.send(error_line("SandboxError", &fault.message, "")),
        Ok(()) => Ok(()),
    }))
}

/// It sends no keepalives, since Python's SDK times a run out only when the stream is quiet.
fn run(entry: &Entry, body: &Execute, sink: &Sink) -> Result<()> {
    let id = body.context_id.as_deref().unwrap_or(DEFAULT_CONTEXT);
    let _turn = loop {
        sink.check_open()?;
        if let Some(turn) = entry.interpreter_turns.take_within(id, CHECK_INTERVAL) {
            break turn;
        }
    };
    let (record, env) = (entry.record(), body.env_vars.clone().unwrap_or_default());
    let interpreter = interpreter_of(entry, &record);
    let context = interpreter.find(id)?;
    let mut execution = interpreter.execute(&context, &body.code, &env)?;
    while !execution.is_over() {
        match execution.next(CHECK_INTERVAL)? {
            Some(line) => sink.send(line)?,
            None => sink.check_open()?,
        }
    }
    if execution.has_died() && id != DEFAULT_CONTEXT {
        interpreter.start(&context)?;
    }
    Ok(())
}
