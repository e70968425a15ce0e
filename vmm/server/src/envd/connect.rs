//! The Connect protocol in its JSON form: unary calls, and streams of framed messages.

use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::account::Account;
use crate::fault::{Fault, Kind, Result, invalid, unsupported};
use crate::http::{Body, Reply, Request, Sink, parse_json};
use crate::sandboxes::Entry;

const MAX_MESSAGE_LEN: u64 = 8 << 20;
const MESSAGE: u8 = 0;
const END_OF_STREAM: u8 = 2;
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);
/// The protocol allows ten digits of milliseconds.
const MAX_TIMEOUT: Duration = Duration::from_millis(9_999_999_999);
/// How soon a quiet stream notices that its client has hung up.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// One RPC, whose token has been checked.
pub(super) struct Call {
    pub(super) entry: Arc<Entry>,
    pub(super) request: Request,
    /// The client's, which counts from `arrived`.
    pub(super) timeout: Option<Duration>,
    arrived: Instant,
}

/// The messages of a reply.
pub(super) struct Outbox<'a> {
    sink: &'a Sink,
    deadline: Option<Instant>,
    keepalive: Duration,
    last_sent: Instant,
}

/// The rest of a streaming call, once it has been accepted.
pub(super) type Rest = Box<dyn FnOnce(&mut Outbox<'_>) -> Result<()>>;

impl Call {
    pub(super) fn new(entry: Arc<Entry>, request: Request) -> Self {
        let millis = request.header("connect-timeout-ms").and_then(|text| text.parse().ok());
        let timeout = millis.filter(|&millis| millis > 0).map(Duration::from_millis);
        Self {
            entry,
            request,
            timeout: timeout.map(|it| it.min(MAX_TIMEOUT)),
            arrived: Instant::now(),
        }
    }

    pub(super) fn account(&self) -> Result<Account> {
        let Some(header) =
            self.request.header("authorization").and_then(|it| it.strip_prefix("Basic "))
        else {
            return Account::find(&self.entry, None);
        };
        let malformed = |_| Kind::Unauthenticated.because("the Authorization header is malformed");
        let pair = BASE64_STANDARD.decode(header).map_err(malformed)?;
        Account::find(&self.entry, String::from_utf8_lossy(&pair).split(':').next())
    }

    /// The next message of a streaming call's request.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        read_frame(&mut self.request.body)?.map(|message| parse_json(&message)).transpose()
    }

    /// The only message of a streaming call's request.
    pub(super) fn receive_one<T: DeserializeOwned>(&mut self) -> Result<T> {
        match (self.receive()?, read_frame(&mut self.request.body)?) {
            (Some(message), None) => Ok(message),
            _ => invalid("the request must have one message"),
        }
    }

    fn check_encoding(&self) -> Result<()> {
        let header = |name| self.request.header(name);
        let is_json = header("content-type").is_none_or(|kind| kind.contains("json"));
        match is_json && header("content-encoding").is_none_or(|it| it == "identity") {
            true => Ok(()),
            false => unsupported("an RPC in any form but uncompressed JSON"),
        }
    }

    pub(super) fn unary<T: DeserializeOwned, Json: ToString>(
        mut self,
        handle: fn(&Self, T) -> Result<Json>,
    ) -> Result<Reply> {
        let message = self.check_encoding().and_then(|()| self.request.json(MAX_MESSAGE_LEN));
        match message.and_then(|message| handle(&self, message)) {
            Ok(reply) => Ok(Reply::whole(StatusCode::OK, "application/json", reply.to_string())),
            Err(fault) if fault.kind == Kind::Gone => Err(fault),
            Err(fault) => {
                let (status, error) = describe(&fault);
                Ok(Reply::json(status, &error))
            }
        }
    }

    /// Every failure but that of the whole sandbox goes into the stream's last frame.
    pub(super) fn stream(mut self, accept: fn(&mut Self) -> Result<Rest>) -> Result<Reply> {
        let accepted = match self.check_encoding().and_then(|()| accept(&mut self)) {
            Err(fault) if fault.kind == Kind::Gone => return Err(fault),
            accepted => accepted,
        };
        let seconds = self.request.header("keepalive-ping-interval").and_then(|it| it.parse().ok());
        let keepalive = seconds.filter(|&it| it > 0).map_or(DEFAULT_KEEPALIVE, Duration::from_secs);
        let deadline = self.timeout.map(|timeout| self.arrived + timeout);
        Ok(Reply::stream("application/connect+json", move |sink| {
            let mut outbox = Outbox { sink, deadline, keepalive, last_sent: Instant::now() };
            let end = match accepted.and_then(|rest| rest(&mut outbox)) {
                Ok(()) => json!({}),
                Err(fault) => json!({"error": describe(&fault).1}),
            };
            sink.send(frame(END_OF_STREAM, &end.to_string()))
        }))
    }
}

impl Outbox<'_> {
    pub(super) fn send(&mut self, json: &str) -> Result<()> {
        self.last_sent = Instant::now();
        self.sink.send(frame(MESSAGE, json))
    }

    /// Calls `next` with short timeouts until it has something, and sends `keepalive` meanwhile.
    pub(super) fn wait_for<T>(
        &mut self,
        keepalive: &str,
        mut next: impl FnMut(Option<Duration>) -> calve_sandbox::Result<T>,
    ) -> Result<T> {
        loop {
            let left = self.deadline.map_or(CHECK_INTERVAL, |deadline| deadline - Instant::now());
            if left.is_zero() {
                return Err(deadline_exceeded());
            }
            match next(Some(left.min(CHECK_INTERVAL))) {
                Err(calve_sandbox::Error::TimedOut) => self.sink.check_open()?,
                outcome => return Ok(outcome?),
            }
            if self.last_sent.elapsed() >= self.keepalive {
                self.send(keepalive)?;
            }
        }
    }
}

pub(super) fn deadline_exceeded() -> Fault {
    Kind::TimedOut.because("the call's timeout has passed")
}

fn describe(fault: &Fault) -> (StatusCode, Value) {
    let (code, like) = match fault.kind {
        Kind::Invalid => ("invalid_argument", Kind::Invalid),
        Kind::Unauthenticated => ("unauthenticated", Kind::Unauthenticated),
        Kind::Forbidden => ("permission_denied", Kind::Forbidden),
        Kind::NotFound => ("not_found", Kind::NotFound),
        Kind::Conflict => ("already_exists", Kind::Conflict),
        Kind::TooLarge | Kind::TooFast | Kind::AtLimit | Kind::NoSpace => {
            ("resource_exhausted", Kind::AtLimit)
        }
        Kind::Internal => ("internal", Kind::Internal),
        Kind::Unsupported => ("unimplemented", Kind::Unsupported),
        Kind::Gone | Kind::PortClosed | Kind::Unavailable => ("unavailable", Kind::Unavailable),
        Kind::TimedOut => ("deadline_exceeded", Kind::TimedOut),
    };
    (like.status(), json!({"code": code, "message": fault.message}))
}

fn frame(flags: u8, json: &str) -> Vec<u8> {
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
}

/// It is `None` at the end of the stream.
fn read_frame(stream: &mut impl Read) -> Result<Option<Vec<u8>>> {
    let mut read = |len: u64| {
        let mut bytes = Vec::new();
        stream.by_ref().take(len).read_to_end(&mut bytes).map(|_| bytes)
    };
    let len = match read(5)?[..] {
        [] => return Ok(None),
        [MESSAGE, a, b, c, d] => u64::from(u32::from_be_bytes([a, b, c, d])),
        _ => return invalid("a frame is cut short or compressed"),
    };
    if len > MAX_MESSAGE_LEN {
        return Err(Body::too_large(MAX_MESSAGE_LEN));
    }
    match read(len)? {
        message if message.len() as u64 == len => Ok(Some(message)),
        _ => invalid("a frame is cut short"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_e2b_frames() {
        let sample = [frame(MESSAGE, "{}"), frame(MESSAGE, ""), frame(MESSAGE, "[1]")].concat();
        calve_fuzz::check(&[sample], 10_000, |input| {
            let (mut rest, mut again) = (input, Vec::new());
            loop {
                match read_frame(&mut rest) {
                    Ok(Some(message)) => again.extend(
                        [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat(),
                    ),
                    Ok(None) => return assert_eq!(again, input),
                    Err(_) => {
                        return assert!(input.starts_with(&again) && input.len() > again.len());
                    }
                }
            }
        });
    }
}
