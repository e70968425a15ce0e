//! The routes that look at one sandbox, or change it.

use std::time::Duration;

use hyper::StatusCode;
use serde::Deserialize;

use super::create::check_size;
use super::describe::{detail, with_tokens};
use super::{DEFAULT_TIMEOUT, MAX_BODY_LEN};
use crate::app::App;
use crate::fault::{Kind, Result, unsupported};
use crate::http::{Extra, Reply, Request};
use crate::network::Egress;

/// How long a guest may take to answer, and still count as healthy.
const HEALTH_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
    cpu_count: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u64>,
    #[serde(flatten)]
    extra: Extra,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Timeout {
    timeout: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    extra: Extra,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Retention {
    paused_retention_seconds: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    extra: Extra,
}

pub(super) fn info(app: &App, id: &str) -> Result<Reply> {
    let record = app.sandboxes.describe(id)?;
    let mut object = detail(app, &record);
    object["envdAccessToken"] = record.access_token.as_str().into();
    Ok(Reply::json(StatusCode::OK, &object))
}

pub(super) fn connect(app: &App, id: &str, request: &mut Request) -> Result<Reply> {
    let body: Connect = request.json(MAX_BODY_LEN)?;
    body.extra.refuse()?;
    if body.memory == Some(false) {
        return unsupported("booting a paused sandbox from its disk (memory: false)");
    }
    if body.cpu_count.or(body.memory_mb).is_some() {
        check_size(&app.sandboxes.describe(id)?.terms.profile, body.cpu_count, body.memory_mb)?;
    }
    let timeout = super::timeout(app, body.timeout, DEFAULT_TIMEOUT)?;
    let (entry, is_resumed) = app.sandboxes.connect(id, timeout)?;
    let status = if is_resumed { StatusCode::CREATED } else { StatusCode::OK };
    Ok(Reply::json(status, &with_tokens(app, &entry.record())))
}

pub(super) fn timeout(app: &App, id: &str, request: &mut Request) -> Result<()> {
    let Timeout { timeout } = request.json(MAX_BODY_LEN)?;
    app.sandboxes.set_timeout(id, super::timeout(app, Some(timeout), DEFAULT_TIMEOUT)?)
}

pub(super) fn pause(app: &App, id: &str, request: &mut Request) -> Result<()> {
    let body: Pause = request.json(MAX_BODY_LEN)?;
    body.extra.refuse()?;
    if body.memory == Some(false) {
        return unsupported("pausing without the memory (memory: false)");
    }
    if body.require_healthy_guest == Some(true)
        && let Ok(entry) = app.sandboxes.find(id)
        && let Err(calve_sandbox::Error::TimedOut) = entry.sandbox.guest_usage(Some(HEALTH_TIMEOUT))
    {
        return Err(Kind::Internal.because("the guest does not answer, so it was not paused"));
    }
    app.sandboxes.pause(id)
}

pub(super) fn retention(app: &App, id: &str, request: &mut Request) -> Result<()> {
    let body: Retention = request.json(MAX_BODY_LEN)?;
    app.sandboxes.set_retention(id, body.paused_retention_seconds)
}

pub(super) fn network(app: &App, id: &str, request: &mut Request) -> Result<()> {
    let body: Network = request.json(MAX_BODY_LEN)?;
    body.extra.refuse()?;
    let (allow, deny) = (body.allow_out.unwrap_or_default(), body.deny_out.unwrap_or_default());
    app.sandboxes.set_egress(id, Egress { allow_internet: body.allow_internet_access, allow, deny })
}
