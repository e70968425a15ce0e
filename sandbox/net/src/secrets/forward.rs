//! Passes HTTP/1.1 between the guest and a secret's host. Bodies are streamed, and never changed.

use std::cell::Cell;
use std::convert::Infallible;
use std::fmt::Display;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::Poll;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1 as client;
use hyper::header::{CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::Mutex;

use super::headers::{Refusal, Rules};

/// The most that is buffered in each direction, which is also the limit on a message's head.
const MAX_BUFFER_LEN: usize = 64 << 10;
const MAX_HEADERS: usize = 256;

type Body = Either<Incoming, Full<Bytes>>;

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// No request is waiting for the head of its response.
    Answered,
    Waiting,
    Upgraded,
    Refused(Refusal),
}

/// What the requests of one connection share.
struct Exchange<'a> {
    rules: Rules<'a>,
    host: Mutex<client::SendRequest<Incoming>>,
    state: Cell<State>,
}

impl Exchange<'_> {
    /// After an error, the guest's connection is closed as the host's was, so that it can retry.
    async fn answer(&self, mut request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        if let Err(refusal) = self.rules.add_secrets(&mut request) {
            return Ok(self.refuse(refusal));
        }
        self.state.set(State::Waiting);
        let mut host = self.host.lock().await;
        host.ready().await?;
        let mut response = host.send_request(request).await?;
        if let Err(refusal) = self.rules.hide_secrets(response.headers_mut()) {
            return Ok(self.refuse(refusal));
        }
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        self.state.set(if is_upgrade { State::Upgraded } else { State::Answered });
        Ok(response.map(Either::Left))
    }

    fn refuse(&self, refusal: Refusal) -> Response<Body> {
        self.state.set(State::Refused(refusal));
        own_response(refusal.status(), refusal)
    }
}

/// Serves the guest until either side is done. The only error is a request that was refused.
pub(super) async fn serve(
    guest: impl AsyncRead + AsyncWrite + Unpin,
    upstream: impl AsyncRead + AsyncWrite + Unpin,
    rules: Rules<'_>,
) -> io::Result<()> {
    let (sender, to_host) = client::Builder::new()
        .preserve_header_case(true)
        .max_buf_size(MAX_BUFFER_LEN)
        .max_headers(MAX_HEADERS)
        .handshake(TokioIo::new(upstream))
        .await
        .map_err(io::Error::other)?;
    let exchange = &Exchange { rules, host: Mutex::new(sender), state: Cell::new(State::Answered) };
    let service = service_fn(|request| Box::pin(exchange.answer(request)));
    let mut from_guest = server_builder().serve_connection(TokioIo::new(guest), service);

    let (mut to_host, mut host_end) = (pin!(to_host.without_shutdown()), None);
    let served = poll_fn(|context| {
        if host_end.is_none()
            && let Poll::Ready(end) = to_host.as_mut().poll(context)
        {
            host_end = Some(end);
        }
        let polled = from_guest.poll_without_shutdown(context);
        if polled.is_ready() || host_end.is_none() || exchange.state.get() != State::Answered {
            return polled;
        }
        // The host has hung up, so the guest gets the rest of any response and then sees the same.
        Pin::new(&mut from_guest).graceful_shutdown();
        from_guest.poll_without_shutdown(context)
    })
    .await;

    let server::Parts { io: guest, read_buf: guests_start, .. } = from_guest.into_parts();
    let mut guest = guest.into_inner();
    if served.is_ok() && exchange.state.get() == State::Upgraded {
        let host_end = match host_end {
            Some(end) => end,
            None => to_host.await,
        };
        if let Ok(client::Parts { io: host, read_buf: hosts_start, .. }) = host_end {
            let _ = tunnel(guest, &guests_start, host.into_inner(), &hosts_start).await;
        }
        return Ok(());
    }
    // Without this the guest gets a reset, so it cannot take a body that was cut off for a whole one.
    if served.as_ref().map_or_else(hyper::Error::is_parse, |()| true) {
        let _ = guest.shutdown().await;
    }
    match exchange.state.get() {
        State::Refused(refusal) => Err(io::Error::other(refusal)),
        _ => Ok(()),
    }
}

/// Answers the guest's first request with the reason why its host cannot be reached.
pub(super) async fn explain(guest: impl AsyncRead + AsyncWrite + Unpin, reason: &io::Error) {
    let answer = |_| async { Ok::<_, Infallible>(own_response(StatusCode::BAD_GATEWAY, reason)) };
    let _ = server_builder().serve_connection(TokioIo::new(guest), service_fn(answer)).await;
}

/// Copies a protocol such as WebSocket. Each side's first bytes were read with the HTTP before them.
async fn tunnel(
    mut guest: impl AsyncRead + AsyncWrite + Unpin,
    guests_start: &[u8],
    mut host: impl AsyncRead + AsyncWrite + Unpin,
    hosts_start: &[u8],
) -> io::Result<()> {
    tokio::try_join!(guest.write_all(hosts_start), host.write_all(guests_start))?;
    tokio::try_join!(guest.flush(), host.flush())?;
    tokio::io::copy_bidirectional(&mut guest, &mut host).await.map(drop)
}

fn server_builder() -> server::Builder {
    let mut builder = server::Builder::new();
    builder
        .preserve_header_case(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_buf_size(MAX_BUFFER_LEN)
        .max_headers(MAX_HEADERS);
    builder
}

fn own_response(status: StatusCode, reason: impl Display) -> Response<Body> {
    let mut response = Response::new(Either::Right(format!("calve: {reason}\n").into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
