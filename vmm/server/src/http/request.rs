//! A request, whose body is read on the handler's thread.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::str::FromStr;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::fault::{Fault, Kind, Result, invalid, unsupported};

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// For how long the rest of a body is read and dropped after an early reply. Most clients read no
/// reply until they have sent all, and would otherwise see only a reset.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Request {
    pub(crate) head: Parts,
    query: Vec<(String, String)>,
    pub(crate) body: Body,
}

/// Each of its errors holds a [`Fault`].
pub(crate) struct Body {
    /// It is `None` after the end.
    incoming: Option<Incoming>,
    runtime: Handle,
    part: Bytes,
    /// Whether the client holds the body back until it is told to go on, which any read does.
    is_held_back: bool,
    /// How long the client may send nothing.
    pub(crate) stall_timeout: Duration,
}

impl Request {
    pub(crate) fn new(request: hyper::Request<Incoming>) -> Self {
        let (head, incoming) = request.into_parts();
        let query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let body = Body {
            incoming: Some(incoming),
            runtime: Handle::current(),
            part: Bytes::new(),
            is_held_back: head.headers.get("expect").is_some_and(|it| it == "100-continue"),
            stall_timeout: STALL_TIMEOUT,
        };
        Self { query: query.into_owned().collect(), head, body }
    }

    /// The method, and the decoded parts of the path.
    pub(crate) fn route(&self) -> (String, Vec<String>) {
        let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let parts = self.head.uri.path().split('/').skip(1).map(decode);
        (self.head.method.to_string(), parts.collect())
    }

    pub(crate) fn no_such_route(&self) -> Fault {
        // The SDKs would take 404 to be about a sandbox or a file.
        let (method, path) = (&self.head.method, self.head.uri.path());
        Kind::Unsupported.because(format!("calve does not support {method} {path:.200}"))
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    /// The first value, unless it is empty.
    pub(crate) fn query(&self, name: &str) -> Option<&str> {
        self.query_all(name).next().filter(|value| !value.is_empty())
    }

    pub(crate) fn query_all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.query.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn parse_query<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parsed = self.query(name).map(str::parse).transpose();
        parsed.or_else(|_| invalid(format!("the query's {name} is malformed")))
    }

    /// Refuses a body that says that it is too long, before any of it is read.
    pub(crate) fn check_len(&self, limit: u64) -> Result<()> {
        match &self.body.incoming {
            Some(incoming) if incoming.size_hint().lower() > limit => Err(Body::too_large(limit)),
            _ => Ok(()),
        }
    }

    pub(crate) fn bytes(&mut self, limit: u64) -> Result<Vec<u8>> {
        self.check_len(limit)?;
        let mut bytes = Vec::new();
        if self.body.by_ref().take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
            return Err(Body::too_large(limit));
        }
        Ok(bytes)
    }

    pub(crate) fn json<T: DeserializeOwned>(&mut self, limit: u64) -> Result<T> {
        parse_json(&self.bytes(limit)?)
    }
}

/// No bytes count as an object with no fields.
pub(crate) fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(if bytes.is_empty() { b"{}" } else { bytes })
        .or_else(|error| invalid(format!("the request is malformed: {:.300}", error.to_string())))
}

/// The fields of an object that calve does not act on.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct Extra(BTreeMap<String, Value>);

impl Extra {
    /// Only those that ask for nothing are let through.
    pub(crate) fn refuse(&self) -> Result<()> {
        let is_empty = |value: &Value| match value {
            Value::Null => true,
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            _ => false,
        };
        match self.0.iter().find(|(_, value)| !is_empty(value)) {
            Some((name, _)) => unsupported(format_args!("the field `{name:.100}`")),
            None => Ok(()),
        }
    }
}

impl Body {
    pub(crate) fn too_large(limit: u64) -> Fault {
        Kind::TooLarge.because(format!("the request has more than {} MiB", limit >> 20))
    }

    fn receive(&mut self) -> Result<()> {
        let Some(incoming) = &mut self.incoming else { return Ok(()) };
        self.is_held_back = false;
        let next = async { timeout(self.stall_timeout, incoming.frame()).await };
        match self.runtime.block_on(next) {
            Ok(Some(Ok(frame))) => self.part = frame.into_data().unwrap_or_default(),
            Ok(None) => self.incoming = None,
            Ok(Some(Err(error))) => return invalid(format!("the request was cut off: {error}")),
            Err(_) => return invalid("the rest of the request did not come in time"),
        }
        Ok(())
    }
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.part.is_empty() && self.incoming.is_some() {
            self.receive().map_err(io::Error::other)?;
        }
        let len = buffer.len().min(self.part.len());
        self.part.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        let is_coming = |incoming: &Incoming| !self.is_held_back && !incoming.is_end_stream();
        if let Some(mut incoming) = self.incoming.take().filter(is_coming) {
            let drain = async move { while let Some(Ok(_)) = incoming.frame().await {} };
            self.runtime.spawn(async { timeout(DRAIN_TIMEOUT, drain).await });
        }
    }
}
