//! Decides what the guest may reach. It sends nothing anywhere: `dns` and `egress` ask it first.

mod answers;
mod denial;
mod routes;
mod rules;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::io::{self, PipeWriter};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;

use calve_protocol::network::policy::{Class, HostName, Policy, classify, unwrapped};
use tokio::sync::Notify;

use self::answers::Answers;
pub(crate) use self::denial::Denial;
use self::denial::DenialLog;
use self::routes::{Route, Routes};
pub(crate) use self::rules::Verdict;
use self::rules::{Classified, Rules};

/// Stands for the host's loopback, since the guest has one of its own. Like the next, it is in a
/// range that is reserved for benchmarks, and is the same in every clone.
pub(crate) const HOSTS_LOOPBACK: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 254);
/// Stands for every name that only the host's proxy can resolve.
pub(crate) const BEHIND_PROXY: Ipv4Addr = Ipv4Addr::new(198, 19, 255, 253);
pub(crate) const DNS_PORT: u16 = 53;

/// Where a flow leads, as far as that is known. A ping has no port.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub(crate) name: Option<HostName>,
    pub(crate) address: Option<IpAddr>,
    pub(crate) port: Option<u16>,
}

impl Target {
    pub(crate) fn at(address: SocketAddr) -> Self {
        Self { name: None, address: Some(address.ip()), port: Some(address.port()) }
    }

    pub(crate) fn named(name: HostName, port: u16) -> Self {
        Self { name: Some(name), address: None, port: Some(port) }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        match (&self.name, self.address) {
            (Some(name), Some(address)) => write!(formatter, "{name}{port} at {address}"),
            (Some(name), None) => write!(formatter, "{name}{port}"),
            (None, Some(IpAddr::V6(address))) => write!(formatter, "[{address}]{port}"),
            (None, Some(address)) => write!(formatter, "{address}{port}"),
            (None, None) => formatter.write_str(&port),
        }
    }
}

/// The target that a flow was last allowed, so that it can be judged again when the rules change.
#[derive(Default)]
pub(crate) struct Permit {
    target: RefCell<Option<Target>>,
    /// An address that the guest chose needs a rule of its own, whatever name comes with it.
    pub(crate) has_guests_address: Cell<bool>,
}

pub(crate) struct Gate {
    rules: RefCell<Rc<Rules>>,
    has_changed: Notify,
    routes: Routes,
    answers: RefCell<Answers>,
    pub(crate) log: Rc<DenialLog>,
}

impl Gate {
    pub(crate) fn new(policy: Policy, log: PipeWriter) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&log, true)?;
        Ok(Self {
            rules: RefCell::new(Rc::new(Rules::new(policy))),
            has_changed: Notify::new(),
            routes: Routes::open()?,
            answers: RefCell::default(),
            log: DenialLog::new(log),
        })
    }

    pub(crate) fn rules(&self) -> Rc<Rules> {
        self.rules.borrow().clone()
    }

    pub(crate) fn set_policy(&self, policy: Policy) {
        self.rules.replace(Rc::new(Rules::new(policy)));
        self.has_changed.notify_waiters();
    }

    pub(crate) fn judge_address(&self, address: IpAddr, port: Option<u16>) -> Verdict {
        self.rules().judge_address(self.classify(address), port)
    }

    /// Either its name or its address must be allowed, and neither may be denied.
    pub(crate) fn check(&self, target: &Target) -> Result<(), Denial> {
        let (rules, port) = (self.rules(), target.port);
        let by_address = target.address.map(|address| self.judge_address(address, port));
        let by_name = match (&target.name, target.address) {
            (Some(name), _) => Some(rules.judge_name(name, port)),
            // The guest may have looked a name up before it was denied, or it is denied on this port.
            (None, Some(address)) if rules.denies_names() => self
                .names_of(address)
                .first()
                .map(|name| rules.judge_name(name, port))
                .filter(|verdict| !verdict.allows()),
            (None, _) => None,
        };
        let mut outcome = Err(Denial::Unlisted);
        for verdict in by_name.into_iter().chain(by_address) {
            match verdict {
                Verdict::Denied(denial) => return Err(denial),
                Verdict::Chosen | Verdict::Open => outcome = Ok(()),
                Verdict::Unlisted => {}
            }
        }
        outcome
    }

    /// As [`Self::check`], for a flow that is about to go there.
    pub(crate) fn admit(&self, target: &Target, permit: &Permit) -> Result<(), Denial> {
        self.check_flow(target, permit)?;
        permit.target.replace(Some(target.clone()));
        Ok(())
    }

    fn check_flow(&self, target: &Target, permit: &Permit) -> Result<(), Denial> {
        self.check(target)?;
        let chosen = target.address.filter(|_| permit.has_guests_address.get());
        match chosen.is_none_or(|address| self.judge_address(address, target.port).allows()) {
            true => Ok(()),
            false => Err(Denial::Unlisted),
        }
    }

    /// Returns once new rules deny what `permit` holds.
    pub(crate) async fn until_revoked(&self, protocol: &str, permit: &Permit) {
        loop {
            self.has_changed.notified().await;
            let Some(target) = permit.target.borrow().clone() else { continue };
            // Nobody reads the queries on a flow that has a permit.
            let is_free_dns = target.port == Some(DNS_PORT) && self.rules().limits_lookups();
            if let Some(denial) =
                self.check_flow(&target, permit).err().or(is_free_dns.then_some(Denial::Unlisted))
            {
                return self.log.denied(protocol, target, &denial);
            }
        }
    }

    /// Whether the guest may be told that a name has this address.
    pub(crate) fn check_answer(&self, address: IpAddr) -> Result<(), Denial> {
        self.rules().check_answer(self.classify(address))
    }

    pub(crate) fn has_route(&self, address: IpAddr) -> bool {
        self.routes.to(address) != Route::Nowhere
    }

    pub(crate) fn is_public(&self, address: IpAddr) -> bool {
        self.classify(address).class == Class::Public
    }

    pub(crate) fn note_answer(&self, name: &HostName, address: IpAddr) {
        self.answers.borrow_mut().add(name, address);
    }

    /// The names that the guest was given this address for, the latest first.
    pub(crate) fn names_of(&self, address: IpAddr) -> Vec<HostName> {
        self.answers.borrow().names_of(address).to_vec()
    }

    fn classify(&self, address: IpAddr) -> Classified {
        let ((mut class, block_len), address) = (classify(address), unwrapped(address));
        let may_be_own = matches!(class, Class::Public | Class::Private | Class::Reserved);
        if may_be_own && self.routes.to(address) == Route::Local {
            class = Class::Host;
        }
        Classified { address, class, block_len }
    }
}
