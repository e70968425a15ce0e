//! A reply, whose body may be written bit by bit on the handler's thread.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use hyper::body::Frame;
use hyper::header::{HeaderMap, HeaderValue};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::fault::{Fault, Kind, Result};

/// With this, a client that stops reading holds its handler back, and costs no more memory.
const MAX_WAITING_PARTS: usize = 2;

pub(crate) type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;
/// Writes the body of a response whose head is on its way.
pub(crate) type Streamer = Box<dyn FnOnce()>;

type Writer = Box<dyn FnOnce(&Sink) -> Result<()>>;

pub(crate) struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    content: Content,
}

enum Content {
    Whole(Bytes),
    Stream(Writer),
}

/// Takes the parts of a body.
pub(crate) struct Sink(mpsc::Sender<Part>);

enum Part {
    Data(Bytes),
    End,
}

struct Parts(mpsc::Receiver<Part>);

impl Reply {
    pub(crate) fn empty(status: StatusCode) -> Self {
        Self { status, headers: HeaderMap::new(), content: Content::Whole(Bytes::new()) }
    }

    pub(crate) fn whole(status: StatusCode, content_type: &str, body: impl Into<Bytes>) -> Self {
        Self { content: Content::Whole(body.into()), ..Self::empty(status) }
            .header("content-type", content_type)
    }

    pub(crate) fn json(status: StatusCode, body: &Value) -> Self {
        Self::whole(status, "application/json", body.to_string())
    }

    /// If `write` fails, the connection is cut, so that the body cannot pass for a whole one.
    pub(crate) fn stream(
        content_type: &str,
        write: impl FnOnce(&Sink) -> Result<()> + 'static,
    ) -> Self {
        Self { content: Content::Stream(Box::new(write)), ..Self::empty(StatusCode::OK) }
            .header("content-type", content_type)
            .header("x-accel-buffering", "no")
    }

    /// The form of every error but an RPC's.
    pub(crate) fn fault(fault: &Fault) -> Self {
        let status = fault.kind.status();
        let reply = Self::json(status, &json!({"code": status.as_u16(), "message": fault.message}));
        match fault.kind {
            Kind::TooFast => reply.header("retry-after", "1"),
            Kind::AtLimit | Kind::TimedOut => reply.header("should-retry", "false"),
            _ => reply,
        }
    }

    pub(crate) fn header(mut self, name: &'static str, value: &str) -> Self {
        if let Ok(value) = HeaderValue::from_str(value) {
            self.headers.insert(name, value);
        }
        self
    }

    /// Keeps `guard` until a stream has been written.
    pub(crate) fn holding(mut self, guard: impl Sized + 'static) -> Self {
        if let Content::Stream(write) = self.content {
            self.content = Content::Stream(Box::new(move |sink| {
                let _guard = guard;
                write(sink)
            }));
        }
        self
    }

    pub(crate) fn into_response(self) -> (Response, Option<Streamer>) {
        let (body, streamer) = match self.content {
            Content::Whole(bytes) => {
                (Full::new(bytes).map_err(|never| match never {}).boxed_unsync(), None)
            }
            Content::Stream(write) => {
                let (sender, parts) = mpsc::channel(MAX_WAITING_PARTS);
                let streamer: Streamer = Box::new(move || {
                    let sink = Sink(sender);
                    if write(&sink).is_ok() {
                        let _ = sink.0.blocking_send(Part::End);
                    }
                });
                (Parts(parts).boxed_unsync(), Some(streamer))
            }
        };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        (response, streamer)
    }
}

impl Sink {
    /// Waits while the client is behind, and fails if it has hung up.
    pub(crate) fn send(&self, bytes: impl Into<Bytes>) -> Result<()> {
        self.0.blocking_send(Part::Data(bytes.into())).or_else(|_| self.check_open())
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        match self.0.is_closed() {
            true => Err(Kind::Invalid.because("the client has hung up")),
            false => Ok(()),
        }
    }
}

impl hyper::body::Body for Parts {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context).map(|part| match part {
            Some(Part::Data(bytes)) => Some(Ok(Frame::data(bytes))),
            Some(Part::End) => None,
            None => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    }
}
