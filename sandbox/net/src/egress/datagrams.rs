//! Decides where a UDP flow or a ping goes. Neither names its host, so DNS's answers have to.

use std::net::IpAddr;

use super::Outbound;
use super::dial::Failure;
use crate::gate::{Denial, Target, Verdict};
use crate::proxy::Protocol;

const QUIC_PORT: u16 = 443;

impl Outbound<'_> {
    pub(super) async fn admit_udp(&self) -> Result<IpAddr, Failure> {
        let (gate, asked) = (&self.egress.gate, Target::at(self.asked));
        let verdict = gate.judge_address(self.asked.ip(), asked.port);
        let target = match verdict {
            Verdict::Unlisted if self.is_web() => {
                let is_by_name = self.allowed_names(asked.port).await.next().is_some();
                return Err(if is_by_name { self.denied(Denial::Quic) } else { self.unlisted() });
            }
            Verdict::Unlisted => self.nameless_target().await?.map_err(|it| self.denied(it))?,
            Verdict::Chosen | Verdict::Open
                if self.port() == QUIC_PORT && self.needs_tcp(&verdict) =>
            {
                return Err(self.denied(Denial::Quic));
            }
            _ => asked,
        };
        self.admit_first_address(target).await
    }

    pub(super) async fn admit_ping(&self) -> Result<IpAddr, Failure> {
        let mut target = Target { port: None, ..Target::at(self.asked) };
        if self.egress.gate.judge_address(self.asked.ip(), None) == Verdict::Unlisted
            && let Some(name) = self.allowed_names(None).await.next()
        {
            target = Target { name: Some(name), address: None, port: None };
        }
        self.admit_first_address(target).await
    }

    /// Whether calve has to see the connection, which clients make once QUIC is refused.
    fn needs_tcp(&self, verdict: &Verdict) -> bool {
        let (gate, address) = (&self.egress.gate, self.asked.ip());
        *verdict == Verdict::Open && gate.rules().denies_names()
            || gate.names_of(address).iter().any(|name| self.intercepts(name))
            || self.proxy_by_address(&Target::at(self.asked), address, Protocol::Tls).is_some()
    }

    async fn admit_first_address(&self, target: Target) -> Result<IpAddr, Failure> {
        let mut addresses = self.addresses_of(&target).await?.into_iter();
        let address = addresses.find(|address| address.is_ipv4() == self.asked.is_ipv4());
        let address = address.ok_or_else(|| self.unlisted())?;
        self.admit(&Target { address: Some(address), ..target }).map(|()| address)
    }
}
