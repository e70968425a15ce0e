//! Finds the rule that decides about a name or an address.
//!
//! It lists the rules that could match, from the most specific down, and looks each one up. So the
//! time grows only with the logarithm of the number of rules.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use calve_protocol::network::policy::{Class, HostName, Hosts, Policy, Rule};
use ipnet::IpNet;

use super::denial::Denial;

/// What the rules say about one name or one address.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Verdict {
    /// The user has allowed it by a rule that is narrower than `public`.
    Chosen,
    /// It is allowed by default, by `public` or by a snapshot.
    Open,
    /// Nothing allows it, but an allowed name may lead to such an address, and the other way round.
    Unlisted,
    Denied(Denial),
}

impl Verdict {
    pub(crate) fn allows(&self) -> bool {
        matches!(self, Self::Chosen | Self::Open)
    }
}

/// An address, with its class and the prefix length of the block that gives it that class.
#[derive(Clone, Copy)]
pub(super) struct Classified {
    pub(super) address: IpAddr,
    pub(super) class: Class,
    pub(super) block_len: u8,
}

pub(crate) struct Rules {
    policy: Policy,
    is_allow_list: bool,
    /// The port of each rule that allows names.
    name_ports: HashSet<Option<u16>>,
    denies_names: bool,
    /// Whether a name that no rule mentions may be looked up.
    resolves_others: bool,
    loopbacks: Vec<IpAddr>,
}

impl Rules {
    pub(super) fn new(policy: Policy) -> Self {
        let is_name = |rule: &&Rule| rule.hosts.ranges().is_empty();
        let addresses = policy.allow.iter().flat_map(|rule| rule.hosts.ranges()).map(IpNet::addr);
        let mut rules = Self {
            is_allow_list: policy.is_allow_list(),
            name_ports: policy.allow.iter().filter(is_name).map(|rule| rule.port).collect(),
            denies_names: policy.deny.iter().any(|rule| is_name(&rule)),
            resolves_others: false,
            loopbacks: addresses.filter(IpAddr::is_loopback).collect(),
            policy,
        };
        rules.loopbacks.dedup();
        let is_open = |family: IpAddr| {
            let everywhere = [Hosts::Range(IpNet::new_assert(family, 0)), Hosts::Public];
            rules.on_any_port(everywhere, |_| true).map_or(!rules.is_allow_list, |it| it.is_ok())
        };
        rules.resolves_others =
            is_open(Ipv4Addr::UNSPECIFIED.into()) || is_open(Ipv6Addr::UNSPECIFIED.into());
        rules
    }

    pub(crate) fn denies_names(&self) -> bool {
        self.denies_names
    }

    /// Whether there is any name that the guest may not look up.
    pub(crate) fn limits_lookups(&self) -> bool {
        self.denies_names || !self.resolves_others
    }

    pub(crate) fn allows_names_on(&self, port: u16) -> bool {
        self.name_ports.contains(&None) || self.name_ports.contains(&Some(port))
    }

    /// The loopback addresses that some rule allows.
    pub(crate) fn loopbacks(&self) -> &[IpAddr] {
        &self.loopbacks
    }

    /// The names that are allowed one by one, and first those that have a port.
    pub(crate) fn exact_names(&self) -> impl Iterator<Item = &HostName> {
        let with_port = |has_port| {
            self.policy.allow.iter().filter_map(move |rule| match &rule.hosts {
                Hosts::Name(name) if rule.port.is_some() == has_port => Some(name),
                _ => None,
            })
        };
        with_port(true).chain(with_port(false))
    }

    pub(crate) fn judge_name(&self, name: &HostName, port: Option<u16>) -> Verdict {
        for rule in with_ports(hosts_of_name(name), port) {
            if self.policy.deny.contains(&rule) {
                return Verdict::Denied(Denial::Rule(rule));
            }
            if self.policy.allow.contains(&rule) {
                return self.verdict_of(&rule);
            }
        }
        Verdict::Unlisted
    }

    /// Whether `name` is allowed on this port, and a rule for it spells the port out.
    pub(crate) fn allows_with_port(&self, name: &HostName, port: u16) -> bool {
        let has_rule = |hosts| self.policy.allow.contains(&Rule { hosts, port: Some(port) });
        self.judge_name(name, Some(port)).allows() && hosts_of_name(name).any(has_rule)
    }

    /// A name may be looked up if it may be reached on any port.
    pub(crate) fn check_lookup(&self, name: &HostName) -> Result<(), Denial> {
        let otherwise = if self.resolves_others { Ok(()) } else { Err(Denial::Unlisted) };
        self.on_any_port(hosts_of_name(name), |_| true).unwrap_or(otherwise)
    }

    /// Whether the user, and not a snapshot, has allowed `name`.
    pub(crate) fn is_chosen_on_any_port(&self, name: &HostName) -> bool {
        let is_trusted = |rule: &Rule| !self.policy.untrusted.contains(rule);
        self.on_any_port(hosts_of_name(name), is_trusted) == Some(Ok(()))
    }

    pub(super) fn judge_address(&self, place: Classified, port: Option<u16>) -> Verdict {
        let is_public = place.class == Class::Public;
        let otherwise = match is_public {
            true => Verdict::Unlisted,
            false => Verdict::Denied(Denial::Closed(place.class)),
        };
        for rule in with_ports(hosts_of_address(place.address), port) {
            if self.policy.deny.contains(&rule) {
                // Any name is more specific than the whole internet.
                return if is_everywhere(&rule) {
                    otherwise
                } else {
                    Verdict::Denied(Denial::Rule(rule))
                };
            }
            if self.policy.allow.contains(&rule) && self.opens(&rule, place) {
                return self.verdict_of(&rule);
            }
        }
        if is_public && !self.is_allow_list { Verdict::Open } else { otherwise }
    }

    /// An answer may hold a public address, or another if that may be reached on any port.
    pub(super) fn check_answer(&self, place: Classified) -> Result<(), Denial> {
        let opened =
            || self.on_any_port(hosts_of_address(place.address), |it| self.opens(it, place));
        let is_fine = place.class == Class::Public || opened() == Some(Ok(()));
        if is_fine { Ok(()) } else { Err(Denial::Closed(place.class)) }
    }

    fn verdict_of(&self, allowing: &Rule) -> Verdict {
        let is_broad = is_everywhere(allowing) || self.policy.untrusted.contains(allowing);
        if is_broad { Verdict::Open } else { Verdict::Chosen }
    }

    /// Whether a rule that covers `place` is narrow enough to open it.
    fn opens(&self, allowing: &Rule, place: Classified) -> bool {
        match (place.class, &allowing.hosts) {
            (Class::Public, _) => true,
            (Class::Unusable, _) => false,
            _ if self.policy.untrusted.contains(allowing) => false,
            (class, Hosts::Range(range)) if class.is_sensitive() => *range == place.address.into(),
            (_, Hosts::Range(range)) => range.prefix_len() >= place.block_len,
            (class, hosts) => class == Class::Private && *hosts == Hosts::Private,
        }
    }

    /// What the most specific of `candidates` says, that either allows some port or denies all.
    fn on_any_port(
        &self,
        candidates: impl IntoIterator<Item = Hosts>,
        counts: impl Fn(&Rule) -> bool,
    ) -> Option<Result<(), Denial>> {
        candidates.into_iter().find_map(|hosts| {
            let last = Rule { hosts: hosts.clone(), port: Some(u16::MAX) };
            let all_ports = Rule { hosts, port: None };
            let mut allowing = self.policy.allow.range(&all_ports..=&last);
            if allowing.any(|rule| !self.policy.deny.contains(rule) && counts(rule)) {
                return Some(Ok(()));
            }
            self.policy.deny.contains(&all_ports).then_some(Err(Denial::Rule(all_ports)))
        })
    }
}

fn is_everywhere(rule: &Rule) -> bool {
    rule.hosts.ranges().iter().any(|range| range.prefix_len() == 0)
}

fn hosts_of_name(name: &HostName) -> impl Iterator<Item = Hosts> {
    let wildcards = name.parents().filter_map(HostName::new).map(Hosts::Under);
    [Hosts::Name(name.clone())].into_iter().chain(wildcards).chain([Hosts::AnyName])
}

/// A word comes just after the range of its own that holds the address.
fn hosts_of_address(address: IpAddr) -> impl Iterator<Item = Hosts> {
    (0..=IpNet::from(address).prefix_len()).rev().flat_map(move |prefix_len| {
        let range = IpNet::new_assert(address, prefix_len).trunc();
        let word =
            [Hosts::Private, Hosts::Public].into_iter().find(|it| it.ranges().contains(&range));
        [Hosts::Range(range)].into_iter().chain(word)
    })
}

fn with_ports(hosts: impl Iterator<Item = Hosts>, port: Option<u16>) -> impl Iterator<Item = Rule> {
    hosts.flat_map(move |hosts| {
        let narrow = port.map(|port| Rule { hosts: hosts.clone(), port: Some(port) });
        narrow.into_iter().chain([Rule { hosts, port: None }])
    })
}
