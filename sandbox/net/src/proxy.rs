//! The host's HTTP proxies: which one a connection takes, and how to open a tunnel through it.

use std::io;
use std::net::IpAddr;

use calve_protocol::network::policy::{HostName, ProxySettings};
use hyper::Uri;
use hyper::header::HeaderValue;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_REPLY_LEN: usize = 16 << 10;

/// What a connection carries.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Http,
    Tls,
    Other,
}

impl Protocol {
    /// What is usual on a port.
    pub(crate) fn of_port(port: u16) -> Self {
        match port {
            80 => Self::Http,
            443 => Self::Tls,
            _ => Self::Other,
        }
    }
}

/// No message quotes a proxy's URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ProxyError {
    #[error("the host's proxy setting is not an http:// URL, and calve supports no other")]
    Unsupported,
    #[error("cannot reach the host's proxy: {0}")]
    Io(#[from] io::Error),
    #[error("the host's proxy does not answer in HTTP")]
    NotHttp,
    #[error("the host's proxy answered with status {0}")]
    Refused(u16),
}

/// One proxy. If its setting cannot be used, connections fail and do not go round it.
pub(crate) struct Proxy(Option<Intercept>);

impl Proxy {
    fn new(url: &str) -> Option<Self> {
        let parse = || Matcher::builder().all(url).build().intercept(&Uri::from_static("http://a"));
        (!url.is_empty()).then(|| Self(parse().filter(|it| it.uri().scheme_str() == Some("http"))))
    }

    pub(crate) fn host_and_port(&self) -> Result<(&str, u16), ProxyError> {
        let uri = self.0.as_ref().ok_or(ProxyError::Unsupported)?.uri();
        let host = uri.host().ok_or(ProxyError::Unsupported)?;
        Ok((host.trim_matches(['[', ']']), uri.port_u16().unwrap_or(80)))
    }

    pub(crate) fn authorization(&self) -> Option<&HeaderValue> {
        self.0.as_ref()?.basic_auth()
    }

    /// Has the proxy connect `stream` to `HOST:PORT`. Nothing that it says reaches the guest.
    pub(crate) async fn tunnel(&self, stream: &mut TcpStream, to: &str) -> Result<(), ProxyError> {
        let mut request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n").into_bytes();
        if let Some(value) = self.authorization() {
            request.extend([b"Proxy-Authorization: ", value.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        stream.write_all(&request).await?;
        // A byte at a time, because what follows is the server's.
        let mut reply = Vec::new();
        while !reply.ends_with(b"\n\r\n") && !reply.ends_with(b"\n\n") {
            if reply.len() == MAX_REPLY_LEN {
                return Err(ProxyError::NotHttp);
            }
            reply.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut response = httparse::Response::new(&mut headers);
        match response.parse(&reply).ok().and(response.code) {
            Some(200..300) => Ok(()),
            Some(status) => Err(ProxyError::Refused(status)),
            None => Err(ProxyError::NotHttp),
        }
    }
}

pub(crate) struct Proxies {
    http: Option<Proxy>,
    https: Option<Proxy>,
    /// It intercepts every host that `no_proxy` does not list.
    exceptions: Matcher,
}

impl Proxies {
    pub(crate) fn new(settings: &ProxySettings) -> Self {
        let is_off = settings.exceptions.split(',').any(|entry| entry.trim() == "*");
        let proxy = |url| Proxy::new(url).filter(|_| !is_off);
        let exceptions = settings.exceptions.to_lowercase().replace("*.", ".").replace(' ', ",");
        Self {
            http: proxy(&settings.http),
            https: proxy(&settings.https),
            exceptions: Matcher::builder().all("http://a").no(exceptions).build(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.http.is_none() && self.https.is_none()
    }

    /// The proxy for a host that has these names and this address.
    pub(crate) fn choose(
        &self,
        protocol: Protocol,
        names: &[HostName],
        address: Option<IpAddr>,
    ) -> Option<&Proxy> {
        let proxy = match protocol {
            Protocol::Http => self.http.as_ref()?,
            Protocol::Tls => self.https.as_ref()?,
            Protocol::Other => return None,
        };
        let address = address.map(|address| std::net::SocketAddr::new(address, 80).to_string());
        let mut hosts = names.iter().map(HostName::as_str).chain(address.as_deref());
        let is_exception = |host| {
            format!("http://{host}")
                .parse()
                .is_ok_and(|uri| self.exceptions.intercept(&uri).is_none())
        };
        (!hosts.any(is_exception)).then_some(proxy)
    }

    /// Whether any protocol takes a proxy to this name.
    pub(crate) fn serve(&self, name: &HostName) -> bool {
        let serves = |protocol| self.choose(protocol, std::slice::from_ref(name), None).is_some();
        serves(Protocol::Tls) || serves(Protocol::Http)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(https: &str, exceptions: &str) -> Proxies {
        let (https, exceptions) = (https.into(), exceptions.into());
        Proxies::new(&ProxySettings { http: String::new(), https, exceptions })
    }

    #[test]
    fn no_proxy_lists_domains_and_ranges() {
        let (names, address) = ([HostName::new("x.a.test").unwrap()], "1.1.1.1".parse().ok());
        for (exceptions, is_used) in [
            ("", true),
            ("aa.test,2.0.0.0/8", true),
            ("b.test, A.test", false),
            ("*.a.test", false),
            ("1.1.0.0/16", false),
            ("*", false),
        ] {
            let proxies = proxies("proxy:3128", exceptions);
            assert_eq!(
                proxies.choose(Protocol::Tls, &names, address).is_some(),
                is_used,
                "{exceptions}"
            );
            assert!(proxies.choose(Protocol::Http, &names, address).is_none());
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_not_passed_over() {
        for url in ["socks5://proxy", "https://proxy", "ftp://proxy", "http://a b"] {
            let proxies = proxies(url, "");
            let proxy = proxies.choose(Protocol::Tls, &[], None).unwrap();
            assert!(matches!(proxy.host_and_port(), Err(ProxyError::Unsupported)), "{url}");
        }
    }
}
