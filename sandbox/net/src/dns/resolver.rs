//! Looks names up as the host would: in its `/etc/hosts`, and then at its name servers.
//!
//! It knows nothing of the policy. Each query is made afresh from a name and a type, so no other
//! byte of a guest's goes out with it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use calve_protocol::network::policy::HostName;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE};
use tokio::time::timeout;

use super::host_files::HostFiles;
use super::transport::Transport;

/// How long each server has, in each round.
const TIMEOUTS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(5)];
/// The most seconds for which an answer is kept, here and by the guest.
pub(super) const MAX_TTL: u32 = 30;
const EMPTY_TTL: u32 = 5;
const MAX_CACHED: usize = 1024;
const MAX_ADDRESSES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum LookupError {
    #[error("there is no such name")]
    NoSuchName,
    #[error("no name server of the host's has an answer")]
    NoAnswer,
}

#[derive(Clone)]
pub(super) struct Addresses {
    pub(super) list: Vec<IpAddr>,
    pub(super) expires: Instant,
}

pub(crate) struct Resolver {
    files: HostFiles,
    cache: RefCell<HashMap<(HostName, u16), Addresses>>,
}

impl Resolver {
    pub(super) fn open() -> Self {
        Self { files: HostFiles::open(), cache: RefCell::default() }
    }

    /// All of a name's addresses, those of IPv4 first.
    pub(crate) async fn resolve(&self, name: &HostName) -> Result<Vec<IpAddr>, LookupError> {
        match tokio::join!(self.addresses(name, TYPE::A), self.addresses(name, TYPE::AAAA)) {
            (Err(error), Err(_)) => Err(error),
            (v4, v6) => Ok(v4.into_iter().chain(v6).flat_map(|found| found.list).collect()),
        }
    }

    /// `kind` is A or AAAA.
    pub(super) async fn addresses(
        &self,
        name: &HostName,
        kind: TYPE,
    ) -> Result<Addresses, LookupError> {
        let of_kind = |all: &[IpAddr], ttl: u32| {
            let list = all.iter().filter(|address| address.is_ipv4() == (kind == TYPE::A));
            let expires = Instant::now() + Duration::from_secs(ttl.min(MAX_TTL).into());
            Addresses { list: list.copied().take(MAX_ADDRESSES).collect(), expires }
        };
        if let Some(listed) = self.files.config().hosts.get(name) {
            return Ok(of_kind(listed, EMPTY_TTL));
        }
        if name.as_str().rsplit('.').next() == Some("localhost") {
            return Ok(of_kind(&[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()], MAX_TTL));
        }
        let key = (name.clone(), kind.into());
        if let Some(cached) = self.cache.borrow().get(&key).filter(|it| it.expires > Instant::now())
        {
            return Ok(cached.clone());
        }
        let records = self.records(name, kind).await?;
        let all: Vec<_> = records.iter().filter_map(address_in).collect();
        let found = of_kind(&all, records.iter().map(|it| it.ttl).min().unwrap_or(EMPTY_TTL));
        let mut cache = self.cache.borrow_mut();
        if cache.len() == MAX_CACHED {
            cache.clear();
        }
        cache.insert(key, found.clone());
        Ok(found)
    }

    /// The answer section of the first server that has one.
    pub(super) async fn records(
        &self,
        name: &HostName,
        kind: TYPE,
    ) -> Result<Vec<ResourceRecord<'static>>, LookupError> {
        let config = self.files.config();
        for limit in TIMEOUTS {
            for &server in &config.servers {
                if let Ok(Some(outcome)) = timeout(limit, ask(server, name, kind)).await {
                    return outcome;
                }
            }
        }
        Err(LookupError::NoAnswer)
    }
}

/// Returns `None` if another server should be asked.
async fn ask(
    server: SocketAddr,
    name: &HostName,
    kind: TYPE,
) -> Option<Result<Vec<ResourceRecord<'static>>, LookupError>> {
    let mut query = Packet::new_query(calve_protocol::random_u32().ok()? as u16);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    let owner = Name::new_unchecked(name.as_str());
    query.questions.push(Question::new(owner, kind.into(), CLASS::IN.into(), false));
    let query = query.build_bytes_vec().ok()?;
    let mut reply = Transport::Udp.exchange(server, &query).await.ok()?;
    if simple_dns::header_buffer::has_flags(&reply, PacketFlag::TRUNCATION).ok()? {
        reply = Transport::Tcp.exchange(server, &query).await.ok()?;
    }
    read_reply(&reply, name)
}

pub(super) fn read_reply(
    reply: &[u8],
    name: &HostName,
) -> Option<Result<Vec<ResourceRecord<'static>>, LookupError>> {
    let reply = Packet::parse(reply).ok()?;
    let asked = reply.questions.first()?.qname.to_string();
    if !reply.has_flags(PacketFlag::RESPONSE) || !asked.eq_ignore_ascii_case(name.as_str()) {
        return None;
    }
    match reply.rcode() {
        RCODE::NoError => Some(Ok(reply.answers.into_iter().map(|it| it.into_owned()).collect())),
        RCODE::NameError => Some(Err(LookupError::NoSuchName)),
        _ => None,
    }
}

pub(super) fn address_in(record: &ResourceRecord<'_>) -> Option<IpAddr> {
    match &record.rdata {
        RData::A(data) => Some(Ipv4Addr::from_bits(data.address).into()),
        RData::AAAA(data) => Some(Ipv6Addr::from_bits(data.address).into()),
        _ => None,
    }
}
