//! Passes requests to a guest's own ports, and then any protocol that they upgrade to.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HOST, HeaderValue, UPGRADE};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Method, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::app::App;
use crate::credentials::matches;
use crate::fault::{Fault, Kind, Result, unsupported};
use crate::http::Response;
use crate::limits::Lease;
use crate::sandboxes::{Entry, TRAFFIC_TOKEN};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// Without it, a guest that never closes would keep each of its visitors' connections for good.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(30);
const HOP_HEADERS: [&str; 5] = ["connection", "keep-alive", "proxy-connection", "te", "upgrade"];
const OWN_HEADERS: [&str; 3] = [TRAFFIC_TOKEN, "e2b-sandbox-id", "e2b-sandbox-port"];

pub(crate) async fn forward(
    app: Arc<App>,
    id: &str,
    port: u16,
    mut request: hyper::Request<Incoming>,
    connection: Arc<Lease>,
) -> Result<Response> {
    let entry = app.sandboxes.find(id)?;
    let record = entry.record();
    let token = request.headers().get(TRAFFIC_TOKEN).and_then(|value| value.to_str().ok());
    if !record.terms.ingress.is_public && !matches(token, &record.traffic_token) {
        let message = "this sandbox's ports need its token in E2B-Traffic-Access-Token";
        return Err(Kind::Forbidden.because(message));
    }
    if request.method() == Method::CONNECT {
        return unsupported("CONNECT to a guest's port");
    }
    entry.port_rate.admit()?;
    let from_client = hyper::upgrade::on(&mut request);
    let host =
        record.terms.ingress.host_mask.as_ref().map(|it| it.replace("${PORT}", &port.to_string()));
    rewrite(&app, &mut request, host.as_deref());

    let held = connection.clone();
    let connected = tokio::task::spawn_blocking(move || {
        let _held = held;
        connect(&app, entry, port)
    });
    let stream = TcpStream::from_std(connected.await.map_err(io::Error::other)??)?;
    let no_answer =
        |error| Kind::PortClosed.because(format!("The sandbox's port {port} failed: {error}"));
    let (mut sender, to_guest) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(no_answer)?;
    tokio::spawn(to_guest.with_upgrades());
    let mut response = sender.send_request(request).await.map_err(no_answer)?;

    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    remove_hop_headers(response.headers_mut(), is_upgrade);
    if is_upgrade {
        tokio::spawn(splice(from_client, hyper::upgrade::on(&mut response), connection));
    }
    *response.version_mut() = hyper::Version::HTTP_11;
    Ok(response.map(|body| body.map_err(io::Error::other).boxed_unsync()))
}

fn connect(app: &App, entry: Arc<Entry>, port: u16) -> Result<std::net::TcpStream> {
    match app.sandboxes.awake(entry)?.sandbox.connect(port, Some(CONNECT_TIMEOUT)) {
        Ok(stream) => Ok(stream.set_nonblocking(true).map(|()| stream)?),
        // Python's SDK looks for the last four words.
        Err(calve_sandbox::Error::Guest(cause)) if cause.kind() == ErrorKind::ConnectionRefused => {
            Err(Kind::PortClosed.because("The sandbox is running but port is not open"))
        }
        Err(error) => Err(Fault::from(error).recast(Kind::Internal, Kind::PortClosed)),
    }
}

/// Leaves the guest none of the server's headers, and no API key that a client sent by mistake.
fn rewrite(app: &App, request: &mut hyper::Request<Incoming>, host: Option<&str>) {
    *request.uri_mut() = request.uri().path_and_query().cloned().map_or(Uri::default(), Uri::from);
    let headers = request.headers_mut();
    let is_upgrade = headers.contains_key(UPGRADE);
    remove_hop_headers(headers, is_upgrade);
    for name in OWN_HEADERS {
        headers.remove(name);
    }
    if matches(headers.get("x-api-key").and_then(|it| it.to_str().ok()), app.api_key.expose()) {
        headers.remove("x-api-key");
    }
    let scheme = if app.url.starts_with("https:") { "https" } else { "http" };
    headers.entry("x-forwarded-proto").or_insert(HeaderValue::from_static(scheme));
    if let Some(host) = host.and_then(|host| HeaderValue::from_str(host).ok())
        && let Some(original) = headers.insert(HOST, host)
    {
        headers.insert("x-forwarded-host", original);
    }
}

fn remove_hop_headers(headers: &mut HeaderMap, is_upgrade: bool) {
    let protocol = headers.get(UPGRADE).filter(|_| is_upgrade).cloned();
    for name in HOP_HEADERS {
        headers.remove(name);
    }
    if let Some(protocol) = protocol {
        headers.insert(UPGRADE, protocol);
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    }
}

async fn splice(client: OnUpgrade, guest: OnUpgrade, _connection: Arc<Lease>) {
    if let Ok((client, guest)) = tokio::try_join!(client, guest) {
        let [(from_client, to_client), (from_guest, to_guest)] =
            [client, guest].map(|side| tokio::io::split(TokioIo::new(side)));
        let mut inward = pin!(pass_on(from_client, to_guest));
        let mut outward = pin!(pass_on(from_guest, to_client));
        let rest = tokio::select! {
            () = &mut inward => outward,
            () = &mut outward => inward,
        };
        let _ = tokio::time::timeout(HALF_CLOSED_TIMEOUT, rest).await;
    }
}

async fn pass_on(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let _ = tokio::io::copy(&mut from, &mut to).await;
    let _ = to.shutdown().await;
}
