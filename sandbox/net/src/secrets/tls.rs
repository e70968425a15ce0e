//! The two TLS sessions of an intercepted connection. Keys are made, and roots parsed, on first use.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use calve_protocol::Fd;
use calve_protocol::secrets::{Authority, read_from_start};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
const PROTOCOL: &[u8] = b"http/1.1";
/// How much a session holds that the other end has not taken yet: one record.
const MAX_UNSENT_LEN: usize = 16 << 10;

pub(super) struct Tls {
    authority: Authority,
    roots: Fd,
    connector: OnceCell<TlsConnector>,
    /// By the name of a secret's host.
    acceptors: RefCell<HashMap<String, TlsAcceptor>>,
}

/// Why a session could not be set up.
#[derive(Debug, thiserror::Error)]
enum HandshakeError {
    #[error(
        "the guest's client did not accept calve's TLS for {0}; it must speak HTTP/1.1, and trust the CA that SSL_CERT_FILE names: {1}"
    )]
    Guest(String, #[source] io::Error),
    #[error("no secret was sent, because TLS with {0} failed: {1}")]
    Host(String, #[source] io::Error),
}

impl Tls {
    pub(super) fn new(authority: Authority, roots: Fd) -> Self {
        Self { authority, roots, connector: OnceCell::new(), acceptors: RefCell::default() }
    }

    /// Answers the guest as `name`.
    pub(super) async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        name: &str,
        guest: S,
    ) -> io::Result<server::TlsStream<S>> {
        let limit = |session: &mut ServerConnection| session.set_buffer_limit(Some(MAX_UNSENT_LEN));
        let accepted = in_time(self.acceptor(name)?.accept_with(guest, limit)).await;
        accepted.map_err(|cause| io::Error::other(HandshakeError::Guest(name.into(), cause)))
    }

    /// Fails unless the other end proves that it is `name`.
    pub(super) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        name: &str,
        upstream: S,
    ) -> io::Result<Upstream<S>> {
        let server_name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let limit = |session: &mut ClientConnection| session.set_buffer_limit(Some(MAX_UNSENT_LEN));
        match in_time(self.connector()?.connect_with(server_name, upstream, limit)).await {
            Ok(session) => Ok(Upstream(session)),
            Err(cause) => Err(io::Error::other(HandshakeError::Host(name.into(), cause))),
        }
    }

    fn acceptor(&self, name: &str) -> io::Result<TlsAcceptor> {
        if let Some(acceptor) = self.acceptors.borrow().get(name) {
            return Ok(acceptor.clone());
        }
        let acceptor = acceptor(&self.authority, name)?;
        self.acceptors.borrow_mut().insert(name.into(), acceptor.clone());
        Ok(acceptor)
    }

    fn connector(&self) -> io::Result<&TlsConnector> {
        if let Some(connector) = self.connector.get() {
            return Ok(connector);
        }
        let connector = connector(&read_from_start(&self.roots)?)?;
        Ok(self.connector.get_or_init(|| connector))
    }
}

pub(super) fn acceptor(authority: &Authority, name: &str) -> io::Result<TlsAcceptor> {
    let (certificate, key) = authority.issue(name).map_err(io::Error::other)?;
    let (chain, key) = (vec![certificate.into()], PrivateKeyDer::Pkcs8(key.serialize_der().into()));
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(io::Error::other)?;
    config.alpn_protocols = vec![PROTOCOL.into(), b"http/1.0".into()];
    Ok(Arc::new(config).into())
}

pub(super) fn connector(roots_pem: &[u8]) -> io::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(roots_pem).flatten());
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![PROTOCOL.into()];
    Ok(Arc::new(config).into())
}

#[allow(deprecated, reason = "aws-lc, the other provider, runs code at every start-up")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

async fn in_time<T>(handshake: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await?
}

/// The session with a host. Many servers close one without a `close_notify`, and like their usual
/// clients this takes that for its end. A body with a length or chunks is still known to be cut off.
pub(super) struct Upstream<S>(client::TlsStream<S>);

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Upstream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(match ready!(Pin::new(&mut self.0).poll_read(context, buffer)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            result => result,
        })
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Upstream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
