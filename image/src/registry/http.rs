//! Requests, and the rules on where they and their credentials may go.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use proxyvars::NoProxy;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};
use url::{Host, Origin, Url};

use crate::error::{NETWORK, invalid, quoted};
use crate::source::oci::MANIFEST_TYPES;

/// For each step of a request, and for a pause that a registry asks for.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;
/// A body may take any time, so long as each timeout brings at least this much of it.
const MIN_PROGRESS_BYTES: usize = 32 << 10;

/// The `Authorization` header for each server that is to get one.
pub(crate) type Authorizations = HashMap<Origin, String>;

pub(crate) struct Client {
    agent: Agent,
    no_proxy: Option<NoProxy>,
    registry_is_local: bool,
    timeout: Duration,
}

pub(crate) struct Response {
    pub(crate) status: u16,
    /// Where it came from, after any redirects.
    pub(super) url: Url,
    /// The `WWW-Authenticate` headers.
    pub(super) challenges: Vec<String>,
    pub(super) retry_after: Duration,
    body: ureq::BodyReader<'static>,
    timeout: Duration,
    /// The bytes towards the next [`MIN_PROGRESS_BYTES`], and the time spent waiting for them.
    recent_bytes: usize,
    recent_wait: Duration,
}

impl Read for Response {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.recent_wait > self.timeout {
            return Err(io::Error::new(NETWORK, "the registry sends too slowly"));
        }
        let started = Instant::now();
        let len = self.body.read(buffer).map_err(|cause| io::Error::new(NETWORK, cause))?;
        self.recent_bytes += len;
        self.recent_wait += started.elapsed();
        if self.recent_bytes >= MIN_PROGRESS_BYTES {
            (self.recent_bytes, self.recent_wait) = (0, Duration::ZERO);
        }
        Ok(len)
    }
}

impl Client {
    /// A client for the server at `root`, and for any that it redirects to.
    pub(crate) fn for_server(root: &Url, timeout: Duration) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned());
        #[allow(deprecated, reason = "aws-lc, the other provider, runs code at every start-up")]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::from(roots))
            .unversioned_rustls_crypto_provider(Arc::new(crypto));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("calve/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_send_request(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout));
        let (agent, no_proxy) = (config.build().new_agent(), proxyvars::no_proxy());
        Self { agent, no_proxy, registry_is_local: is_loopback(root), timeout }
    }

    /// Returns the client and the URL of the registry's root.
    pub(super) fn new(registry: &str, timeout: Duration) -> io::Result<(Self, Url)> {
        let plain = parse(&format!("http://{registry}/v2/"))?;
        let client = Self::for_server(&plain, timeout);
        // A server that wants TLS hangs up on a plain request, or calls it bad.
        let is_plain = client.registry_is_local
            && client.get(&plain, &[].into()).is_ok_and(|reply| reply.status != 400);
        Ok((client, if is_plain { plain } else { parse(&format!("https://{registry}/v2/"))? }))
    }

    /// Follows redirects. Each server on the way gets only the authorization that is its own.
    pub(crate) fn get(&self, first: &Url, authorizations: &Authorizations) -> io::Result<Response> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.route(self.agent.get(url.as_str()), &url)?;
            request = request.header("Accept", MANIFEST_TYPES.join(", ") + ", */*");
            if let Some(authorization) = authorizations.get(&url.origin()) {
                request = request.header("Authorization", authorization);
            }
            let reply = request.call().map_err(|cause| failure(&url, cause))?;
            let location = reply.headers().get("Location").and_then(|it| it.to_str().ok());
            match (reply.status().as_u16(), location) {
                (301..=303 | 307 | 308, Some(location)) => url = join(&url, location)?,
                _ => return Ok(self.response(url, reply)),
            }
        }
        Err(invalid(format!("the registry redirects more than {MAX_REDIRECTS} times")))
    }

    /// Follows no redirect, because the form holds a secret.
    pub(super) fn post(&self, url: &Url, form: &[(&str, &str)]) -> io::Result<Response> {
        let reply = self.route(self.agent.post(url.as_str()), url)?.send_form(form.iter().copied());
        Ok(self.response(url.clone(), reply.map_err(|cause| failure(url, cause))?))
    }

    /// Checks that a request may go to `url`, and chooses whether it takes the proxy.
    fn route<B>(&self, request: RequestBuilder<B>, url: &Url) -> io::Result<RequestBuilder<B>> {
        check_scheme(url, self.registry_is_local)?;
        let is_direct = is_direct(url, self.no_proxy.as_ref());
        Ok(if is_direct { request.config().proxy(None).build() } else { request })
    }

    fn response(&self, url: Url, reply: ureq::http::Response<Body>) -> Response {
        let (head, body) = reply.into_parts();
        let values = |name| head.headers.get_all(name).iter().filter_map(|it| it.to_str().ok());
        let seconds = values("Retry-After").find_map(|text| text.parse().ok());
        Response {
            status: head.status.as_u16(),
            url,
            challenges: values("WWW-Authenticate").map(str::to_owned).collect(),
            retry_after: Duration::from_secs(seconds.unwrap_or(0)),
            body: body.into_reader(),
            timeout: self.timeout,
            recent_bytes: 0,
            recent_wait: Duration::ZERO,
        }
    }
}

/// Messages name only the server, because the rest of a URL can hold a signature.
fn failure(url: &Url, cause: ureq::Error) -> io::Error {
    let server = url.host_str().unwrap_or_default();
    let tls = match &cause {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    if let Some(error @ rustls::Error::InvalidCertificate(_)) = tls {
        let remedy = "install its authority's certificate, or name that in SSL_CERT_FILE";
        return invalid(format!("{server} is not trusted: {error}; {remedy}"));
    }
    io::Error::new(NETWORK, format!("{server}: {cause}"))
}

pub(crate) fn parse(text: &str) -> io::Result<Url> {
    Url::parse(text).map_err(|cause| invalid_url(text, cause))
}

/// Where a path or a `Location` header leads from `base`.
pub(crate) fn join(base: &Url, location: &str) -> io::Result<Url> {
    base.join(location).map_err(|cause| invalid_url(location, cause))
}

fn invalid_url(text: &str, cause: url::ParseError) -> io::Error {
    let without_signature = text.split('?').next().unwrap_or_default();
    invalid(format!("{} is not a valid URL: {cause}", quoted(without_signature.as_bytes())))
}

/// Whether to go around any proxy. ureq's own reading of `NO_PROXY` has no networks and no ports.
fn is_direct(url: &Url, no_proxy: Option<&NoProxy>) -> bool {
    is_loopback(url) || no_proxy.is_some_and(|list| list.matches(url.as_str()))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

/// Only a registry on this host may send calve to a plain HTTP service, and only on this host.
fn check_scheme(url: &Url, registry_is_local: bool) -> io::Result<()> {
    match url.scheme() {
        "https" => Ok(()),
        "http" if registry_is_local && is_loopback(url) => Ok(()),
        _ => Err(invalid(format!(
            "the registry refers to {:?} without HTTPS; have its operator correct that",
            url.host_str().unwrap_or_default()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    #[test]
    fn a_reply_that_trickles_is_given_up() {
        for start in ["HTTP/1.1 200 OK\r\nA: ", "HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"]
        {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = listener.local_addr().unwrap().to_string();
            thread::spawn(move || {
                for mut client in listener.incoming().flatten() {
                    BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                    let mut next = start;
                    while client.write_all(std::mem::replace(&mut next, "x").as_bytes()).is_ok() {
                        thread::sleep(Duration::from_millis(10));
                    }
                }
            });
            let (client, _) = Client::new(&address, Duration::from_millis(200)).unwrap();
            let reply = client.get(&parse(&format!("http://{address}/")).unwrap(), &[].into());
            let outcome = reply.and_then(|mut reply| io::copy(&mut reply, &mut io::sink()));
            assert_eq!(outcome.unwrap_err().kind(), NETWORK);
        }
    }

    #[test]
    fn plain_http_is_only_from_loopback_to_loopback() {
        let allowed = |url, local| parse(url).and_then(|url| check_scheme(&url, local)).is_ok();
        for url in ["http://localhost:1/", "http://127.0.0.2/", "http://[::1]:1/"] {
            assert!(allowed(url, true) && !allowed(url, false), "{url}");
        }
        for url in ["http://r.example/", "http://localhost@r.example/", "ftp://localhost/", "/a"] {
            assert!(!allowed(url, true), "{url}");
        }
        assert!(allowed("https://r.example/", false));
    }

    #[test]
    fn no_proxy_has_networks_ports_and_subdomains() {
        let list = NoProxy::from("192.0.2.0/24, r.example:5000,s.example,[2001:db8::1]:443");
        let is_direct = |host| is_direct(&parse(&format!("https://{host}/")).unwrap(), Some(&list));
        for host in ["192.0.2.9:1", "r.example:5000", "a.s.example", "[2001:db8::1]", "localhost"] {
            assert!(is_direct(host), "{host}");
        }
        for host in ["198.51.100.9", "r.example", "as.example", "[2001:db8::1]:1"] {
            assert!(!is_direct(host), "{host}");
        }
    }

    #[test]
    fn locations_may_be_relative() {
        let base = parse("https://r.example:1/a/b?c").unwrap();
        for (location, url) in [
            ("https://s.example/x", "https://s.example/x"),
            ("//s.example/x", "https://s.example/x"),
            ("/x?y=https://z", "https://r.example:1/x?y=https://z"),
            ("x/y", "https://r.example:1/a/x/y"),
            ("?x", "https://r.example:1/a/b?x"),
        ] {
            assert_eq!(join(&base, location).unwrap().as_str(), url);
        }
    }
}
