//! Connects from the host to a target, directly or through the host's proxy.
//!
//! Every address is checked just before it is used, so no answer from DNS can lead anywhere else.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use calve_protocol::network::policy::HostName;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Outbound;
use crate::dns::PROXIED_TIMEOUT;
use crate::gate::{Denial, Target, Verdict};
use crate::proxy::{Protocol, Proxy, ProxyError};

/// How long an address has, if another can be tried after it.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);
const PROXY_TIMEOUT: Duration = Duration::from_secs(60);

/// Why a flow did not get through.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}: {1}")]
    Denied(Target, #[source] Denial),
    #[error("{0}: {1}")]
    Proxy(Target, #[source] ProxyError),
    /// What would have happened without calve too, and so is not logged.
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub(super) struct Upstream<'a> {
    pub(super) stream: TcpStream,
    /// Set if this leads to a proxy that takes whole HTTP requests, and not through a tunnel.
    pub(super) forwarder: Option<&'a Proxy>,
}

impl<'a> Outbound<'a> {
    /// `early` is a connection to the address that the guest asked for, which is used if it fits.
    pub(super) async fn dial(
        &self,
        target: &Target,
        protocol: Protocol,
        mut early: Option<TcpStream>,
    ) -> Result<Upstream<'a>, Failure> {
        self.permit.has_guests_address.set(target.address.is_some());
        if let (Some(name), None) = (&target.name, target.address)
            && let Some(proxy) = self.proxy_by_name(name, target, protocol).await
        {
            self.admit(target)?;
            let to = (protocol != Protocol::Http).then(|| format!("{name}:{}", self.port()));
            let stream = self.reach(proxy, to.as_deref(), target).await?;
            return Ok(Upstream { stream, forwarder: to.is_none().then_some(proxy) });
        }
        let mut addresses = self.addresses_of(target).await?.into_iter().peekable();
        let mut failure = io::Error::from(ErrorKind::NotFound).into();
        while let Some(address) = addresses.next() {
            let target = Target { address: Some(address), ..target.clone() };
            let fitting = early.take_if(|_| address == self.asked.ip());
            let attempt = self.connect(&target, address, protocol, fitting);
            let outcome = match addresses.peek() {
                Some(_) => timeout(ATTEMPT_TIMEOUT, attempt)
                    .await
                    .unwrap_or_else(|it| Err(Failure::Io(it.into()))),
                None => attempt.await,
            };
            match outcome {
                Ok(stream) => return Ok(Upstream { stream, forwarder: None }),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// The target's addresses that are allowed, and first the one that the guest asked for.
    pub(super) async fn addresses_of(&self, target: &Target) -> Result<Vec<IpAddr>, Failure> {
        let (Some(name), None) = (&target.name, target.address) else {
            return Ok(Vec::from_iter(target.address));
        };
        let gate = &self.egress.gate;
        gate.rules()
            .check_lookup(name)
            .map_err(|denial| Failure::Denied(target.clone(), denial))?;
        let (mut allowed, mut failure) = (Vec::new(), io::Error::from(ErrorKind::NotFound).into());
        for address in self.egress.dns.resolver.resolve(name).await.map_err(io::Error::other)? {
            let resolved = Target { address: Some(address), ..target.clone() };
            match gate.check(&resolved) {
                Ok(()) => allowed.push(address),
                Err(denial) => failure = Failure::Denied(resolved, denial),
            }
        }
        allowed.sort_by_key(|&address| address != self.asked.ip());
        if allowed.is_empty() { Err(failure) } else { Ok(allowed) }
    }

    /// A proxy resolves a name for itself, and calve cannot see to what. So it is given only a name
    /// that the user has allowed, and for which the host finds nothing but allowed, public addresses.
    async fn proxy_by_name(
        &self,
        name: &HostName,
        target: &Target,
        protocol: Protocol,
    ) -> Option<&'a Proxy> {
        let gate = &self.egress.gate;
        let proxy = self.egress.proxies.choose(protocol, std::slice::from_ref(name), None)?;
        if gate.rules().judge_name(name, target.port) != Verdict::Chosen {
            return None;
        }
        let found = timeout(PROXIED_TIMEOUT, self.egress.dns.resolver.resolve(name)).await;
        let is_fine = |address| {
            let resolved = Target { address: Some(address), ..target.clone() };
            gate.is_public(address) && gate.check(&resolved).is_ok()
        };
        found.into_iter().flatten().flatten().all(is_fine).then_some(proxy)
    }

    async fn connect(
        &self,
        target: &Target,
        address: IpAddr,
        protocol: Protocol,
        early: Option<TcpStream>,
    ) -> Result<TcpStream, Failure> {
        self.admit(target)?;
        let to = SocketAddr::new(address, self.port());
        match (early, self.proxy_by_address(target, address, protocol)) {
            (Some(stream), _) => Ok(stream),
            (None, Some(proxy)) => self.reach(proxy, Some(&to.to_string()), target).await,
            (None, None) => Ok(connect_directly(to).await?),
        }
    }

    /// An address that is not public would mean another place to a proxy.
    pub(super) fn proxy_by_address(
        &self,
        target: &Target,
        address: IpAddr,
        protocol: Protocol,
    ) -> Option<&'a Proxy> {
        let (gate, proxies) = (&self.egress.gate, &self.egress.proxies);
        if proxies.is_empty() || !gate.is_public(address) {
            return None;
        }
        let names = target.name.clone().map_or_else(|| gate.names_of(address), |name| vec![name]);
        proxies.choose(protocol, &names, Some(address))
    }

    /// Connects to the proxy itself, which the user has chosen and no rule applies to.
    async fn reach(
        &self,
        proxy: &Proxy,
        tunnel_to: Option<&str>,
        target: &Target,
    ) -> Result<TcpStream, Failure> {
        let attempt = async {
            let (host, port) = proxy.host_and_port()?;
            let addresses = match (host.parse(), HostName::new(host)) {
                (Ok(address), _) => vec![address],
                (_, Some(name)) => {
                    self.egress.dns.resolver.resolve(&name).await.map_err(io::Error::other)?
                }
                _ => return Err(ProxyError::Unsupported),
            };
            let with_port: Vec<_> =
                addresses.into_iter().map(|it| SocketAddr::new(it, port)).collect();
            let mut stream = connect_directly(&with_port[..]).await?;
            if let Some(to) = tunnel_to {
                proxy.tunnel(&mut stream, to).await?;
            }
            Ok(stream)
        };
        let outcome = timeout(PROXY_TIMEOUT, attempt)
            .await
            .unwrap_or_else(|it| Err(ProxyError::Io(it.into())));
        outcome.map_err(|error| Failure::Proxy(target.clone(), error))
    }
}

async fn connect_directly(to: impl tokio::net::ToSocketAddrs) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(to).await?;
    // The guest has already chosen when to send.
    stream.set_nodelay(true).map(|()| stream)
}
