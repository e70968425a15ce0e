//! The DNS server at the gateway, which also checks the queries that the guest sends elsewhere.
//!
//! A name that the policy denies is never sent on, since a query alone can carry data out.

mod host_files;
mod query;
mod resolver;
mod transport;

use std::cell::OnceCell;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use calve_protocol::network::policy::HostName;
use simple_dns::{RCODE, ResourceRecord, TYPE};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use self::query::Query;
pub(crate) use self::resolver::{LookupError, Resolver};
use self::resolver::{MAX_TTL, address_in};
use self::transport::{Transport, read_message, write_message};
use crate::gate::{BEHIND_PROXY, Gate, HOSTS_LOOPBACK, Target};
use crate::proxy::Proxies;
use crate::stack::{DatagramFlow, TcpRequest};

/// The name of [`HOSTS_LOOPBACK`].
const HOST_NAME: &str = "host.calve.internal";
/// The most queries over UDP that wait for an answer. Further ones stay in their flows' queues.
const MAX_PENDING: usize = 128;
const MAX_QUERY_LEN: usize = 1232;
const MAX_UDP_REPLY_LEN: usize = 512;
/// For a connection with no query, and for a server that the guest has chosen.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A host behind a proxy may have no name server that answers, and the guest waits only 5 seconds.
pub(crate) const PROXIED_TIMEOUT: Duration = Duration::from_secs(2);

/// Gives the address of a name that calve itself knows, such as another sandbox's.
pub(crate) type LocalNames = Box<dyn Fn(&str) -> Option<Ipv4Addr>>;

type Outcome<'a> = Result<Vec<ResourceRecord<'a>>, RCODE>;

pub(crate) struct Dns {
    gate: Rc<Gate>,
    proxies: Rc<Proxies>,
    pub(crate) resolver: Resolver,
    /// It is asked before any rule.
    pub(crate) local_names: OnceCell<LocalNames>,
    pending: Semaphore,
}

impl Dns {
    pub(crate) fn new(gate: Rc<Gate>, proxies: Rc<Proxies>) -> Self {
        let (resolver, pending) = (Resolver::open(), Semaphore::new(MAX_PENDING));
        Self { gate, proxies, resolver, local_names: OnceCell::new(), pending }
    }

    /// Answers each query. With a `server`, those that are allowed go there as they are.
    pub(crate) async fn serve_udp(self: Rc<Self>, flow: DatagramFlow, server: Option<SocketAddr>) {
        let flow = Rc::new(flow);
        while let Some(message) = flow.receive().await {
            let Ok(turn) = self.pending.acquire().await else { return };
            turn.forget();
            let (dns, flow) = (self.clone(), flow.clone());
            tokio::task::spawn_local(async move {
                if let Some(reply) = dns.reply_to(&message, Transport::Udp, server).await {
                    flow.send(&reply);
                }
                dns.pending.add_permits(1);
            });
        }
    }

    /// As [`Self::serve_udp`].
    pub(crate) async fn serve_tcp(
        &self,
        request: TcpRequest,
        server: Option<SocketAddr>,
    ) -> io::Result<()> {
        let mut guest = request.accept().await?;
        while let Ok(Ok(message)) = timeout(TIMEOUT, read_message(&mut guest, MAX_QUERY_LEN)).await
        {
            let Some(reply) = self.reply_to(&message, Transport::Tcp, server).await else { break };
            write_message(&mut guest, &reply).await?;
        }
        guest.shutdown().await
    }

    async fn reply_to(
        &self,
        message: &[u8],
        transport: Transport,
        server: Option<SocketAddr>,
    ) -> Option<Vec<u8>> {
        let Some(query) =
            Some(message).filter(|it| it.len() <= MAX_QUERY_LEN).and_then(Query::parse)
        else {
            return query::refusal(message);
        };
        let outcome = match (self.answer_locally(&query), server) {
            (Some(outcome), _) => outcome,
            (None, None) => self.look_up(&query).await,
            // The rules may have changed since the flow began.
            (None, Some(server)) if self.gate.check(&Target::at(server)).is_ok() => {
                return timeout(TIMEOUT, transport.exchange(server, message)).await.ok()?.ok();
            }
            (None, Some(_)) => Err(RCODE::Refused),
        };
        let max_len = if transport == Transport::Udp { MAX_UDP_REPLY_LEN } else { u16::MAX.into() };
        query.reply(outcome, max_len)
    }

    /// The answer for a name that is calve's own, or that is denied.
    fn answer_locally<'a>(&self, query: &Query<'a>) -> Option<Outcome<'a>> {
        let own = match query.name.as_str() {
            HOST_NAME => Some(HOSTS_LOOPBACK),
            name => self.local_names.get().and_then(|address_of| address_of(name)),
        };
        if let Some(address) = own {
            return Some(Ok(only_ipv4(query, address)));
        }
        let denial = self.gate.rules().check_lookup(&query.name).err()?;
        self.gate.log.denied("dns", &query.name, &denial);
        // musl takes REFUSED for no reply, and would wait for its timeout.
        Some(Err(RCODE::NameError))
    }

    async fn look_up<'a>(&self, query: &Query<'a>) -> Outcome<'a> {
        let is_hidden = |address| self.gate.check_answer(address).is_err();
        match query.kind {
            Some(kind @ (TYPE::A | TYPE::AAAA)) => self.look_up_addresses(query, kind).await,
            // These offer addresses, QUIC and keys that hide the name in a ClientHello.
            Some(TYPE::HTTPS | TYPE::SVCB) | None => Ok(Vec::new()),
            Some(_) if query.reversed_address().is_some_and(is_hidden) => Err(RCODE::NameError),
            Some(kind) => {
                let mut records =
                    self.resolver.records(&query.name, kind).await.map_err(code_of)?;
                records.retain(|record| address_in(record).is_none());
                records.iter_mut().for_each(|record| record.ttl = record.ttl.min(MAX_TTL));
                Ok(records)
            }
        }
    }

    async fn look_up_addresses<'a>(&self, query: &Query<'a>, kind: TYPE) -> Outcome<'a> {
        let (name, lookup) = (&query.name, self.resolver.addresses(&query.name, kind));
        let found = match self.may_ask_proxy(name) {
            true => match timeout(PROXIED_TIMEOUT, lookup).await {
                Ok(Ok(found)) => found,
                _ => return Ok(only_ipv4(query, BEHIND_PROXY)),
            },
            false => lookup.await.map_err(|error| self.explain(name, error))?,
        };
        let ttl = found.expires.saturating_duration_since(Instant::now()).as_secs() as u32;
        let mut records = Vec::new();
        for address in found.list {
            if let Err(denial) = self.gate.check_answer(address) {
                self.gate.log.denied("dns", format_args!("{name} at {address}"), &denial);
            } else if address.is_loopback() {
                records.extend(only_ipv4(query, HOSTS_LOOPBACK));
            } else if address.is_ipv4() || self.has_ipv6_route(address) {
                self.gate.note_answer(name, address);
                records.push(query.address_record(address, ttl));
            }
        }
        Ok(records)
    }

    /// The guest always has a route, so it would prefer an address that the host cannot reach.
    fn has_ipv6_route(&self, address: IpAddr) -> bool {
        address.to_canonical().is_ipv6() && self.gate.has_route(address)
    }

    /// Whether the user has allowed `name`, and a proxy could resolve it.
    fn may_ask_proxy(&self, name: &HostName) -> bool {
        self.proxies.serve(name) && self.gate.rules().is_chosen_on_any_port(name)
    }

    fn explain(&self, name: &HostName, error: LookupError) -> RCODE {
        if self.proxies.serve(name) {
            let hint = "to have the host's proxy resolve it, allow it by name";
            self.gate.log.failed("dns", name, format_args!("{error}; {hint}"));
        } else if error == LookupError::NoAnswer {
            self.gate.log.failed("dns", name, error);
        }
        code_of(error)
    }
}

/// The answer for a name that has just this address, which the guest is not to keep.
fn only_ipv4<'a>(query: &Query<'a>, address: Ipv4Addr) -> Vec<ResourceRecord<'a>> {
    Vec::from_iter((query.kind == Some(TYPE::A)).then(|| query.address_record(address.into(), 0)))
}

fn code_of(error: LookupError) -> RCODE {
    match error {
        LookupError::NoSuchName => RCODE::NameError,
        LookupError::NoAnswer => RCODE::ServerFailure,
    }
}
