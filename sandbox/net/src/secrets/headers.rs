//! Checks the head of a request to a secret's host, and puts the values into it.

use std::cmp::Reverse;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use calve_protocol::secrets::Replacement;
use hyper::header::{AUTHORIZATION, HOST, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};

/// The most that the values of a message's headers may add up to, once they have been replaced.
pub(super) const MAX_VALUES_LEN: usize = 128 << 10;
/// A shorter value would be found in a response by chance.
const MIN_HIDDEN_LEN: usize = 8;

/// Why a request is not passed on.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(super) enum Refusal {
    #[error(
        "a request with secrets must have one Host header, which names the host of its TLS session"
    )]
    OtherHost,
    #[error("TRACE and CONNECT are not passed on to a secret's host")]
    Method,
    #[error("with their secrets, the headers would have more than {} KiB", MAX_VALUES_LEN >> 10)]
    TooLarge,
}

impl Refusal {
    pub(super) fn status(self) -> StatusCode {
        match self {
            Self::OtherHost => StatusCode::MISDIRECTED_REQUEST,
            Self::Method => StatusCode::METHOD_NOT_ALLOWED,
            Self::TooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        }
    }
}

/// A text to find, and the one that takes its place.
type Pair<'a> = (&'a [u8], &'a [u8]);

/// The rules for one host.
pub(super) struct Rules<'a> {
    host: &'a str,
    port: u16,
    outgoing: Vec<Pair<'a>>,
    incoming: Vec<Pair<'a>>,
}

impl<'a> Rules<'a> {
    pub(super) fn new(
        host: &'a str,
        port: u16,
        replacements: impl Iterator<Item = &'a Replacement>,
    ) -> Self {
        let outgoing: Vec<_> =
            replacements.map(|it| (it.placeholder.as_bytes(), it.value.expose())).collect();
        let reversed = outgoing.iter().map(|&(placeholder, value)| (value, placeholder));
        let mut incoming: Vec<_> =
            reversed.filter(|(value, _)| value.len() >= MIN_HIDDEN_LEN).collect();
        // One value may begin with another.
        incoming.sort_by_key(|(value, _)| Reverse(value.len()));
        Self { host, port, outgoing, incoming }
    }

    /// After an error the request may hold some values, and must be dropped.
    pub(super) fn add_secrets<B>(&self, request: &mut Request<B>) -> Result<(), Refusal> {
        // TRACE sends the headers back, and CONNECT would hand them to a proxy.
        if matches!(*request.method(), Method::TRACE | Method::CONNECT) {
            return Err(Refusal::Method);
        }
        // One server may front for many hosts, and picks among them by either of these.
        let hosts: Vec<_> = request.headers().get_all(HOST).iter().collect();
        let is_for_host = matches!(hosts[..], [host] if self.is_host(host.as_bytes()))
            && request.uri().authority().is_none_or(|it| self.is_host(it.as_str().as_bytes()));
        if !is_for_host {
            return Err(Refusal::OtherHost);
        }
        replace_in_headers(request.headers_mut(), &self.outgoing)
    }

    /// Servers often repeat a request's header in the response, as they do a request id.
    pub(super) fn hide_secrets(&self, response: &mut HeaderMap) -> Result<(), Refusal> {
        replace_in_headers(response, &self.incoming)
    }

    fn is_host(&self, authority: &[u8]) -> bool {
        let port = format!(":{}", self.port);
        let name = authority.strip_suffix(port.as_bytes()).unwrap_or(authority);
        name.strip_suffix(b".").unwrap_or(name).eq_ignore_ascii_case(self.host.as_bytes())
    }
}

fn replace_in_headers(headers: &mut HeaderMap, pairs: &[Pair<'_>]) -> Result<(), Refusal> {
    let mut space = MAX_VALUES_LEN;
    for (name, value) in headers {
        let credentials = basic_credentials(value).filter(|_| name == AUTHORIZATION);
        let replaced = match credentials {
            Some(credentials) => replace(&credentials, pairs, space)?
                .map(|credentials| format!("Basic {}", STANDARD.encode(credentials)).into_bytes()),
            None => replace(value.as_bytes(), pairs, space)?,
        };
        // The client has refused any value that a header cannot hold.
        if let Some(Ok(replaced)) = replaced.map(HeaderValue::try_from) {
            *value = replaced;
        }
        space = space.checked_sub(value.len()).ok_or(Refusal::TooLarge)?;
    }
    Ok(())
}

/// The `USER:PASSWORD` of Basic authentication.
fn basic_credentials(value: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.as_bytes().split_at_checked("Basic ".len())?;
    let encoded = scheme.eq_ignore_ascii_case(b"Basic ").then_some(encoded)?;
    STANDARD_PAD_INDIFFERENT.decode(encoded.trim_ascii()).ok()
}

/// Returns `None` if there is nothing to replace. What it has put in is not searched again.
fn replace(text: &[u8], pairs: &[Pair<'_>], max_len: usize) -> Result<Option<Vec<u8>>, Refusal> {
    let (mut replaced, mut copied, mut index) = (Vec::new(), 0, 0);
    while index < text.len() {
        let Some((old, new)) = pairs.iter().find(|(old, _)| text[index..].starts_with(old)) else {
            index += 1;
            continue;
        };
        replaced.extend_from_slice(&text[copied..index]);
        replaced.extend_from_slice(new);
        if replaced.len() > max_len {
            return Err(Refusal::TooLarge);
        }
        index += old.len();
        copied = index;
    }
    Ok((copied > 0).then(|| [&replaced, &text[copied..]].concat()))
}
