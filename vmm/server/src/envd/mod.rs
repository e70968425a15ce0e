//! The services of envd, E2B's daemon in a guest: commands, terminals and files. Here they run on the
//! host and use calve's agent, so an image needs nothing of E2B's.

mod account;
mod connect;
mod filesystem;
mod multipart;
mod output;
mod process;
mod signature;
mod transfer;
mod watch;

use std::sync::Arc;

use hyper::StatusCode;

use self::connect::Call;
use self::signature::Signature;
use crate::app::App;
use crate::credentials::matches;
use crate::fault::{Fault, Kind, Result};
use crate::http::{Reply, Request};
use crate::sandboxes::{ACCESS_TOKEN, Entry};

pub(crate) fn handle(app: &App, id: Option<&str>, request: Request) -> Result<Reply> {
    let (method, parts) = request.route();
    let named = id.map(|id| app.sandboxes.find(id)).transpose()?;
    match (method.as_str(), &Vec::from_iter(parts.iter().map(String::as_str))[..], named) {
        ("GET", ["health"], Some(entry)) => match entry.record().is_paused() || entry.has_stopped()
        {
            true => Err(Fault::gone()),
            false => Ok(Reply::empty(StatusCode::NO_CONTENT)),
        },
        (method @ ("GET" | "POST"), ["files"], named) => {
            let is_download = method == "GET";
            let (lease, entry) = match named {
                Some(entry) if request.header(ACCESS_TOKEN).is_some() => {
                    let entry = authenticate(entry, &request)?;
                    (entry.owners_requests.admit()?, entry)
                }
                named => {
                    let entry = find_signer(app, named, &request, is_download)?;
                    (entry.signed_requests.admit()?, entry)
                }
            };
            let entry = app.sandboxes.awake(entry)?;
            let reply = match is_download {
                true => transfer::download(&entry, &request),
                false => transfer::upload(&app.state, &entry, request),
            };
            // A web page can then use a signed URL. No cookie is involved.
            Ok(reply?.header("access-control-allow-origin", "*").holding(lease))
        }
        (method, parts, Some(entry)) => {
            let entry = authenticate(entry, &request)?;
            let ("POST", [service, name]) = (method, parts) else {
                return Err(request.no_such_route());
            };
            let (lease, entry) = (entry.owners_requests.admit()?, app.sandboxes.awake(entry)?);
            call(Call::new(entry, request), service, name).map(|reply| reply.holding(lease))
        }
        (_, _, None) => Err(unauthenticated()),
    }
}

fn call(call: Call, service: &str, name: &str) -> Result<Reply> {
    match (service, name) {
        ("process.Process", "Start") => call.stream(process::start),
        ("process.Process", "Connect") => call.stream(process::connect),
        ("process.Process", "StreamInput") => call.stream(process::stream_input),
        ("process.Process", "List") => call.unary(process::list),
        ("process.Process", "SendInput") => call.unary(process::send_input),
        ("process.Process", "CloseStdin") => call.unary(process::close_stdin),
        ("process.Process", "SendSignal") => call.unary(process::send_signal),
        ("process.Process", "Update") => call.unary(process::update),
        ("filesystem.Filesystem", "Stat") => call.unary(filesystem::stat),
        ("filesystem.Filesystem", "MakeDir") => call.unary(filesystem::make_directory),
        ("filesystem.Filesystem", "Move") => call.unary(filesystem::rename),
        ("filesystem.Filesystem", "Remove") => call.unary(filesystem::remove),
        ("filesystem.Filesystem", "ListDir") => call.unary(filesystem::list),
        ("filesystem.Filesystem", "WatchDir") => call.stream(watch::stream),
        ("filesystem.Filesystem", "CreateWatcher") => call.unary(watch::create),
        ("filesystem.Filesystem", "GetWatcherEvents") => call.unary(watch::poll),
        ("filesystem.Filesystem", "RemoveWatcher") => call.unary(watch::remove),
        _ => Err(call.request.no_such_route()),
    }
}

fn unauthenticated() -> Fault {
    Kind::Unauthenticated
        .because("the sandbox's access token or the URL's signature is missing or wrong")
}

fn authenticate(entry: Arc<Entry>, request: &Request) -> Result<Arc<Entry>> {
    let is_right = matches(request.header(ACCESS_TOKEN), &entry.record().access_token);
    is_right.then_some(entry).ok_or_else(unauthenticated)
}

/// The sandbox whose token has signed the URL: `named`, or else any.
fn find_signer(
    app: &App,
    named: Option<Arc<Entry>>,
    request: &Request,
    is_download: bool,
) -> Result<Arc<Entry>> {
    let query = |name: &str| request.query(name);
    let signature = Signature::parse(query, is_download)?.ok_or_else(unauthenticated)?;
    let candidates = match named {
        Some(entry) => vec![entry],
        None => app.search_rate.admit().map(|()| app.sandboxes.all())?,
    };
    let signer = candidates.into_iter().find(|it| signature.is_by(&it.record().access_token));
    signer.ok_or_else(unauthenticated)
}
