//! Decides which service a request is for, runs its handler, and logs the outcome.

use std::sync::Arc;
use std::time::Instant;

use hyper::body::Incoming;
use hyper::{HeaderMap, Method};
use serde_json::json;
use tokio::sync::oneshot;

use crate::app::App;
use crate::credentials::is_id;
use crate::fault::{Fault, Result, invalid};
use crate::http::{Reply, Request, Response};
use crate::limits::Lease;
use crate::{control, envd, interpreter, logging, proxy};

const ENVD_PORT: u16 = 49983;
const INTERPRETER_PORT: u16 = 49999;

#[derive(Clone, Debug, PartialEq)]
enum Target {
    Control,
    /// A signed URL may name no sandbox.
    Envd(Option<String>),
    Interpreter(String),
    Port(String, u16),
}

/// What is logged of a request.
struct Visit {
    app: Arc<App>,
    service: &'static str,
    sandbox: Option<String>,
    method: Method,
    /// Never the query, which may hold a signature.
    path: Option<String>,
    started: Instant,
}

/// `connection` counts the client's connection for as long as any work is done for it.
pub(crate) async fn answer(
    app: Arc<App>,
    request: hyper::Request<Incoming>,
    connection: Arc<Lease>,
) -> std::result::Result<Response, oneshot::error::RecvError> {
    let target = Target::of(request.headers(), request.uri().path());
    let visit = Visit::new(&app, target.as_ref().unwrap_or(&Target::Control), &request);
    let handle: Box<dyn FnOnce(Request) -> Result<Reply> + Send> = match target {
        Err(fault) => Box::new(|_| Err(fault)),
        Ok(Target::Control) => Box::new(move |it| control::handle(&app, it)),
        Ok(Target::Envd(id)) => Box::new(move |it| envd::handle(&app, id.as_deref(), it)),
        Ok(Target::Interpreter(id)) => Box::new(move |it| interpreter::handle(&app, &id, it)),
        Ok(Target::Port(id, port)) => {
            return Ok(visit.finish(proxy::forward(app, &id, port, request, connection).await));
        }
    };
    let (request, (sender, response)) = (Request::new(request), oneshot::channel());
    tokio::task::spawn_blocking(move || {
        let (outcome, streamer) = match handle(request).map(Reply::into_response) {
            Ok((response, streamer)) => (Ok(response), streamer),
            Err(fault) => (Err(fault), None),
        };
        // Even if the client has gone: a stream may have work to finish or to undo.
        let _ = sender.send(visit.finish(outcome));
        streamer.into_iter().for_each(|write| write());
        drop(connection);
    });
    response.await
}

impl Target {
    /// The host comes first, so that all of a guest's site is the guest's.
    fn of(headers: &HeaderMap, path: &str) -> Result<Self> {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let (id, port) = match (header("host").and_then(parse_host), header("e2b-sandbox-id")) {
            (Some(named), _) => named,
            (None, Some(id)) => {
                match header("e2b-sandbox-port").map_or(Ok(ENVD_PORT), str::parse) {
                    Ok(port @ 1..) => (id.into(), port),
                    _ => return invalid("E2b-Sandbox-Port must be from 1 to 65535"),
                }
            }
            (None, None) if path == "/files" => return Ok(Self::Envd(None)),
            (None, None) => return Ok(Self::Control),
        };
        Ok(match port {
            ENVD_PORT => Self::Envd(Some(id)),
            INTERPRETER_PORT => Self::Interpreter(id),
            _ => Self::Port(id, port),
        })
    }
}

/// Reads `PORT-ID.DOMAIN`.
fn parse_host(host: &str) -> Option<(String, u16)> {
    let (port, id) = host.split_once('.')?.0.split_once('-')?;
    let (id, port) = (id.to_ascii_lowercase(), port.parse().ok()?);
    (is_id(&id) && port != 0).then_some((id, port))
}

impl Visit {
    fn new(app: &Arc<App>, target: &Target, request: &hyper::Request<Incoming>) -> Self {
        let (service, sandbox) = match target {
            Target::Control => ("control", None),
            Target::Envd(id) => ("envd", id.clone()),
            Target::Interpreter(id) => ("interpreter", Some(id.clone())),
            Target::Port(id, _) => ("port", Some(id.clone())),
        };
        // The paths of a guest's own site may be its secrets.
        let path = (!matches!(target, Target::Port(..))).then(|| request.uri().path().into());
        let method = request.method().clone();
        Self { app: app.clone(), service, sandbox, method, path, started: Instant::now() }
    }

    fn finish(self, outcome: Result<Response>) -> Response {
        // A refusal may quote the request.
        let is_own = |fault: &&Fault| fault.kind.status().is_server_error();
        let error = outcome.as_ref().err().filter(is_own).map(Fault::to_string);
        let response = outcome.unwrap_or_else(|fault| Reply::fault(&fault).into_response().0);
        let status = response.status().as_u16();
        self.app.telemetry.count_request(self.service, status);
        let fields = json!({
            "service": self.service,
            "sandbox": self.sandbox,
            "method": self.method.as_str(),
            "path": self.path,
            "status": status,
            "ms": self.started.elapsed().as_micros() as f64 / 1000.0,
            "error": error,
        });
        logging::write("request", fields);
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "0123456789abcdef01234567";

    #[test]
    fn a_guests_host_wins_over_headers_and_never_leads_to_the_control_routes() {
        let mut headers = HeaderMap::new();
        headers.insert("host", "my-api.example.com".parse().unwrap());
        assert_eq!(Target::of(&headers, "/files").unwrap(), Target::Envd(None));
        headers.insert("host", format!("80-{ID}.localhost:7420").parse().unwrap());
        headers.insert("e2b-sandbox-id", "other".parse().unwrap());
        assert_eq!(Target::of(&headers, "/sandboxes").unwrap(), Target::Port(ID.into(), 80));
    }

    #[test]
    fn fuzz_e2b_host() {
        calve_fuzz::check(&[format!("8000-{ID}.example.com:443").into()], 5000, |input| {
            if let Some((id, port)) = parse_host(&String::from_utf8_lossy(input)) {
                assert!(port != 0 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()));
            }
        });
    }
}
