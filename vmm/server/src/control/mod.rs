//! The control routes, which take the API key.

mod builds;
mod create;
mod describe;
mod life;
mod listing;
mod monitoring;
mod paging;
mod templates;

use std::time::Duration;

use hyper::StatusCode;
use serde_json::json;

use crate::app::App;
use crate::credentials::matches;
use crate::fault::{Kind, Result, invalid};
use crate::http::{Reply, Request};

const MAX_BODY_LEN: u64 = 1 << 20;
/// In seconds, as E2B has them: for the current routes, and for forks and the older routes.
const DEFAULT_TIMEOUT: u64 = 300;
const SHORT_TIMEOUT: u64 = 15;

pub(crate) fn handle(app: &App, mut request: Request) -> Result<Reply> {
    let (method, parts) = request.route();
    let (parts, request) = (Vec::from_iter(parts.iter().map(String::as_str)), &mut request);
    match (method.as_str(), &parts[..]) {
        ("GET", ["health"]) => return Ok(Reply::json(StatusCode::OK, &json!({"status": "ok"}))),
        // Its URL is signed.
        ("PUT", ["uploads", hash]) => return builds::upload(app, hash, request),
        _ => authenticate(app, request)?,
    }
    app.control_rate.admit()?;
    let reply = match (method.as_str(), &parts[..]) {
        ("POST", ["v2", "sandboxes"]) => create::create(app, request, DEFAULT_TIMEOUT),
        ("POST", ["sandboxes"]) => create::create(app, request, SHORT_TIMEOUT),
        ("GET", ["v2", "sandboxes"]) => listing::list(app, request),
        ("GET", ["sandboxes", id]) => life::info(app, id),
        ("DELETE", ["sandboxes", id]) => app.sandboxes.kill(id).map(no_content),
        ("POST", ["v2", "sandboxes", id, "connect"] | ["sandboxes", id, "connect"]) => {
            life::connect(app, id, request)
        }
        ("POST", ["sandboxes", id, "timeout"]) => life::timeout(app, id, request).map(no_content),
        ("POST", ["sandboxes", id, "pause"]) => life::pause(app, id, request).map(no_content),
        ("PUT", ["sandboxes", id, "paused-retention"]) => {
            life::retention(app, id, request).map(no_content)
        }
        ("PUT", ["sandboxes", id, "network"]) => life::network(app, id, request).map(no_content),
        ("POST", ["sandboxes", id, "fork"]) => create::fork(app, id, request),
        ("GET", ["sandboxes", id, "metrics"]) => monitoring::of_sandbox(app, id, request),
        ("POST", ["sandboxes", id, "snapshots"]) => templates::snapshot(app, id, request),
        ("GET", ["snapshots"]) => templates::list_snapshots(app, request),
        ("POST", ["templates", "tags"]) => templates::assign_tags(app, request),
        ("DELETE", ["templates", "tags"]) => templates::remove_tags(app, request).map(no_content),
        ("GET", ["templates", "aliases", name]) => templates::exists(app, name),
        ("GET", ["templates", name, "tags"]) => templates::list_tags(app, name),
        ("DELETE", ["templates", name]) => app.templates.delete(name).map(no_content),
        ("POST", ["v3", "templates"]) => builds::request(app, request),
        ("GET", ["templates", _, "files", hash]) => builds::upload_link(app, hash),
        ("POST", ["v2", "templates", _, "builds", id]) => builds::start(app, id, request),
        ("GET", ["templates", _, "builds", id, "status"]) => builds::status(app, id, request),
        ("GET", ["metrics"]) => Ok(monitoring::of_server(app)),
        _ => Err(request.no_such_route()),
    };
    reply.map_err(|fault| fault.recast(Kind::Gone, Kind::NotFound))
}

/// Prometheus sends the key as a bearer token.
fn authenticate(app: &App, request: &Request) -> Result<()> {
    let bearer = || request.header("authorization")?.strip_prefix("Bearer ");
    match matches(request.header("x-api-key").or_else(bearer), app.api_key.expose()) {
        true => Ok(()),
        false => Err(Kind::Unauthenticated.because("the API key is missing or wrong")),
    }
}

fn no_content((): ()) -> Reply {
    Reply::empty(StatusCode::NO_CONTENT)
}

/// A sandbox's timeout, from the seconds that a request gave or else from the route's default.
fn timeout(app: &App, given: Option<u64>, default: u64) -> Result<Duration> {
    let limit = app.config.limits.timeout;
    match given.map(Duration::from_secs) {
        Some(timeout) if timeout > limit => {
            invalid(format!("a timeout is at most {} seconds (--max-timeout)", limit.as_secs()))
        }
        timeout => Ok(timeout.unwrap_or(Duration::from_secs(default).min(limit))),
    }
}
