//! Passes plain HTTP on one request at a time, since each on a connection can name another host.
//!
//! Every request is parsed and written anew, so a server cannot find one that calve has not seen.

use std::cell::Cell;
use std::io::{self, Cursor};
use std::net::IpAddr;

use calve_protocol::network::policy::HostName;
use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::header::{HOST, HeaderValue, MAX_FORWARDS, PROXY_AUTHORIZATION, UPGRADE};
use hyper::http::uri::Authority;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::connection::Connection;
use super::dial::{Failure, Upstream};
use crate::gate::{Denial, Target};
use crate::proxy::{Protocol, Proxy};
use crate::stack::GuestStream;

/// The most that is buffered each way, and so the longest head.
const MAX_BUFFER_LEN: usize = 64 << 10;

type Body = Either<Incoming, Full<Bytes>>;

struct Forwarder<'a> {
    connection: &'a Connection<'a>,
    early: Cell<Option<TcpStream>>,
    /// Where the last request went.
    server: Cell<Option<Server<'a>>>,
    /// Set once a server has switched to WebSocket.
    upgrade: Cell<Option<OnUpgrade>>,
}

struct Server<'a> {
    target: Target,
    sender: SendRequest<Incoming>,
    proxy: Option<&'a Proxy>,
}

/// `read` is what the guest has sent so far.
pub(super) async fn serve<'a>(
    connection: &'a Connection<'a>,
    read: Vec<u8>,
    guest: GuestStream,
    early: Option<TcpStream>,
) -> Result<(), Failure> {
    let forwarder =
        Forwarder { connection, early: early.into(), server: None.into(), upgrade: None.into() };
    let (reader, writer) = tokio::io::split(guest);
    let guest = TokioIo::new(tokio::io::join(Cursor::new(read).chain(reader), writer));
    let served = hyper::server::conn::http1::Builder::new()
        .half_close(true)
        .auto_date_header(false)
        .preserve_header_case(true)
        .max_buf_size(MAX_BUFFER_LEN)
        .serve_connection(guest, service_fn(|request| Box::pin(forwarder.answer(request))))
        .without_shutdown()
        .await;
    let parts = served.map_err(|error| match error.is_parse() {
        true => connection.outbound.denied(Denial::Malformed),
        false => io::Error::other(error).into(),
    })?;
    let mut guest = parts.io.into_inner();
    if let Some(upgrade) = forwarder.upgrade.take() {
        let mut server = TokioIo::new(upgrade.await.map_err(io::Error::other)?);
        server.write_all(&parts.read_buf).await?;
        tokio::io::copy_bidirectional(&mut guest, &mut server).await?;
        return Ok(());
    }
    Ok(guest.shutdown().await?)
}

impl<'a> Forwarder<'a> {
    /// An error resets the guest's connection, as the server's own failure would.
    async fn answer(&self, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let failure = match self.forward(request).await {
            Ok(response) => return Ok(response.map(Either::Left)),
            Err(failure) => failure,
        };
        self.connection.outbound.report(&failure);
        let (status, text) = match failure {
            Failure::Denied(..) => (StatusCode::FORBIDDEN, format!("calve denied {failure}\n")),
            Failure::Proxy(..) => {
                (StatusCode::BAD_GATEWAY, format!("calve cannot reach {failure}\n"))
            }
            Failure::Io(error) => return Err(error),
        };
        let response = Response::builder().status(status).header(header::CONNECTION, "close");
        response.body(Either::Right(text.into())).map_err(io::Error::other)
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Incoming>, Failure> {
        let outbound = self.connection.outbound;
        let name = name_in(&request).map_err(|denial| outbound.denied(denial))?;
        let target = self.connection.target_for(name)?;
        // A tunnel would hide later requests, and TRACE would echo the proxy's password.
        if [Method::CONNECT, Method::TRACE].contains(request.method()) {
            return Err(Failure::Denied(target, Denial::Method));
        }
        // So would an upgrade to HTTP/2.
        let mut upgrades = request.headers().get_all(UPGRADE).iter().peekable();
        let is_websocket = upgrades.peek().is_some()
            && upgrades.all(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"));
        if !is_websocket {
            request.headers_mut().remove(UPGRADE);
        }
        let mut server = self.server_for(target).await?;
        if let (Some(proxy), Some(name)) = (server.proxy, &server.target.name) {
            address_to_proxy(&mut request, name, outbound.port(), proxy.authorization())?;
        }
        let mut response = server.sender.send_request(request).await.map_err(io::Error::other)?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            if !is_websocket {
                return Err(Failure::Denied(server.target, Denial::Malformed));
            }
            self.upgrade.set(Some(hyper::upgrade::on(&mut response)));
        }
        self.server.set(Some(server));
        Ok(response)
    }

    async fn server_for(&self, target: Target) -> Result<Server<'a>, Failure> {
        if let Some(mut server) = self.server.take().filter(|server| server.target == target)
            && server.sender.ready().await.is_ok()
        {
            return Ok(server);
        }
        let dialled = self.connection.outbound.dial(&target, Protocol::Http, self.early.take());
        let Upstream { stream, forwarder: proxy } = dialled.await?;
        let (sender, driver) = hyper::client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .max_buf_size(MAX_BUFFER_LEN)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        // It ends once the sender and the last response have been dropped.
        tokio::task::spawn_local(driver.with_upgrades());
        Ok(Server { target, sender, proxy })
    }
}

/// The name that a request asks for. It has none if its host is an address, or is left out.
fn name_in<B>(request: &Request<B>) -> Result<Option<HostName>, Denial> {
    let mut headers = request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes);
    let in_header = headers.next().map(parse_host).transpose()?;
    let in_url =
        request.uri().authority().map(|it| parse_host(it.as_str().as_bytes())).transpose()?;
    // Servers differ on which of two hosts counts.
    let disagree = in_header.is_some() && in_url.is_some() && in_header != in_url;
    if disagree || headers.next().is_some() {
        return Err(Denial::Malformed);
    }
    Ok(in_header.or(in_url).flatten())
}

fn parse_host(text: &[u8]) -> Result<Option<HostName>, Denial> {
    let authority = Authority::try_from(text).map_err(|_| Denial::Malformed)?;
    let host = authority.host();
    let is_port = |rest: &str| rest.strip_prefix(':').is_some_and(|it| it.parse::<u16>().is_ok());
    if !authority.as_str().strip_prefix(host).is_some_and(|rest| rest.is_empty() || is_port(rest)) {
        return Err(Denial::Malformed);
    }
    if host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
        return Ok(None);
    }
    HostName::new(host).map(Some).ok_or(Denial::Malformed)
}

/// A proxy connects to the host and the port in the URL, so those are the ones that were checked.
fn address_to_proxy<B>(
    request: &mut Request<B>,
    name: &HostName,
    port: u16,
    authorization: Option<&HeaderValue>,
) -> io::Result<()> {
    let path =
        request.uri().path_and_query().map(|it| it.as_str()).filter(|it| it.starts_with('/'));
    let port = if port == 80 { String::new() } else { format!(":{port}") };
    let url = format!("http://{name}{port}{}", path.unwrap_or("/"));
    *request.uri_mut() = url.parse().map_err(io::Error::other)?;
    let headers = request.headers_mut();
    headers.insert(HOST, format!("{name}{port}").parse().map_err(io::Error::other)?);
    // This one makes a proxy answer by itself.
    headers.remove(MAX_FORWARDS);
    headers.remove(PROXY_AUTHORIZATION);
    headers.extend(authorization.map(|value| (PROXY_AUTHORIZATION, value.clone())));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(url: &str, hosts: &[&[u8]]) -> Option<Request<()>> {
        let builder = Request::builder().uri(url);
        hosts.iter().fold(builder, |builder, &host| builder.header(HOST, host)).body(()).ok()
    }

    #[test]
    fn a_request_names_one_host_or_is_refused() {
        let name = |url, hosts: &[&str]| {
            let hosts: Vec<_> = hosts.iter().map(|host| host.as_bytes()).collect();
            name_in(&request(url, &hosts).unwrap())
        };
        assert_eq!(name("/", &["A.test.:80"]), Ok(HostName::new("a.test")));
        assert_eq!(name("http://a.test/", &[]), Ok(HostName::new("a.test")));
        assert_eq!([name("/", &[]), name("/", &["[::1]:80"])], [Ok(None), Ok(None)]);
        for (url, hosts) in [
            ("/", &["a.test", "b.test"][..]),
            ("http://b.test/", &["a.test"]),
            ("http://b.test/", &["1.1.1.1"]),
            ("/", &["b.test@a.test"]),
            ("/", &["a.test@a.test"]),
            ("/", &["a.test:b.test"]),
            ("/", &["a.test, b.test"]),
            ("/", &["0x7f000001"]),
        ] {
            assert_eq!(name(url, hosts), Err(Denial::Malformed), "{url} {hosts:?}");
        }
    }

    /// The input is a URL and Host headers, one a line. A proxy is sent to the name that is found.
    #[test]
    fn fuzz_http_host() {
        let samples = ["/a?b\na.test:80", "http://a.test/@b\nA.test", "*\na.test", "/\n[::1]\nb"];
        calve_fuzz::check(&samples.map(Vec::from), 20_000, |input| {
            let lines: Vec<_> = input.split(|&byte| byte == b'\n').collect();
            let Some(mut request) = request(&String::from_utf8_lossy(lines[0]), &lines[1..]) else {
                return;
            };
            if let Ok(Some(name)) = name_in(&request)
                && address_to_proxy(&mut request, &name, 80, None).is_ok()
            {
                assert_eq!(request.uri().authority().unwrap(), name.as_str());
                assert_eq!(name_in(&request), Ok(Some(name)));
            }
        });
    }
}
