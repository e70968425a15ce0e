//! Accepts connections, with or without TLS, and reads requests from them.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::app::App;
use crate::dispatch;
use crate::error::Error;
use crate::limits::Lease;

pub(crate) const MAX_CONNECTIONS: u64 = 8192;
const BACKLOG: i32 = 4096;
/// For a client's first bytes, and again for its TLS handshake.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
/// Python's SDK reuses a connection that has been idle for up to five minutes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(330);
/// It bounds a request's head, and what is buffered of a body in each direction.
const BUFFER_LEN: usize = 128 << 10;
/// When the kernel begins to ask whether a quiet client is still there.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);

pub(crate) fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = std::net::TcpListener::bind(address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    // Its connections inherit these.
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    socket.set_nonblocking(true).map(|()| socket)
}

pub(crate) fn load_tls(certificate: &Path, key: &Path) -> Result<TlsAcceptor, Error> {
    let unreadable = |path: &Path, error| Error::Config(format!("cannot read {path:?}: {error}"));
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.map_err(|error| unreadable(certificate, error))?;
    let private = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
    #[allow(deprecated, reason = "aws-lc, the other provider, runs code at every start-up")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|it| it.with_no_client_auth().with_single_cert(chain, private))
        .map_err(|it| Error::Config(format!("cannot use {certificate:?} with {key:?}: {it}")))?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

pub(crate) fn serve(
    app: Arc<App>,
    socket: std::net::TcpListener,
    tls: Option<TlsAcceptor>,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(MAX_CONNECTIONS as usize)
        .build()?;
    runtime.block_on(async {
        let socket = TcpListener::from_std(socket)?;
        loop {
            match socket.accept().await {
                // One that is past the limit is closed.
                Ok((stream, _)) => {
                    if let Some(lease) = app.connections.take(1) {
                        tokio::spawn(greet(app.clone(), stream, tls.clone(), lease));
                    }
                }
                Err(error) => {
                    log::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    })
}

async fn greet(app: Arc<App>, stream: TcpStream, tls: Option<TlsAcceptor>, lease: Lease) {
    if timeout(GREETING_TIMEOUT, stream.readable()).await.is_err() {
        return;
    }
    let Some(tls) = tls else { return converse(app, Box::new(stream), lease).await };
    if let Ok(Ok(stream)) = timeout(GREETING_TIMEOUT, tls.accept(stream)).await {
        converse(app, Box::new(stream), lease).await;
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

async fn converse(app: Arc<App>, stream: Box<dyn Stream>, lease: Lease) {
    let lease = Arc::new(lease);
    let service = service_fn(|request| dispatch::answer(app.clone(), request, lease.clone()));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(BUFFER_LEN)
        .serve_connection(TokioIo::new(stream), service);
    // Only the client is affected by a connection's failure, and knows of it.
    let _ = connection.with_upgrades().await;
}
