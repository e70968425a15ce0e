//! E2B's rules for outbound traffic, as calve's.
//!
//! In E2B's, what is allowed always wins, and allowing closes nothing. In calve's, the more specific
//! rule wins, and allowing can open the host and its LAN, which no client may do.

use std::net::{IpAddr, UdpSocket};

use calve_protocol::network::policy::{MAX_RULES, Policy, Rule, RuleChanges};
use calve_sandbox::{Builder, Update};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::fault::{Result, invalid};

const PUBLIC: &str = "public";

/// What a client asked for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Egress {
    pub(crate) allow_internet: Option<bool>,
    pub(crate) allow: Vec<String>,
    pub(crate) deny: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Rules {
    allow: Vec<String>,
    deny: Vec<String>,
}

impl Egress {
    /// `has_network` is false for a sandbox that can reach nothing, whatever its rules.
    pub(crate) fn rules(&self, has_network: bool) -> Result<Rules> {
        if self.allow.len() + self.deny.len() >= MAX_RULES {
            return invalid(format!("a sandbox has fewer than {MAX_RULES} network rules"));
        }
        if !has_network && !self.allow.is_empty() {
            return invalid("this sandbox has no network, so allowOut cannot open anything");
        }
        let rules = self.translate()?;
        for text in &self.allow {
            if parse_range(text).is_some_and(is_own_address) {
                return invalid(format!("allowOut cannot open {text}, which is the server's"));
            }
        }
        Ok(if has_network { rules } else { Rules::default() })
    }

    fn translate(&self) -> Result<Rules> {
        let mut denied = Vec::new();
        for text in &self.deny {
            let Some(range) = parse_range(text) else {
                return invalid(format!("denyOut takes addresses and ranges, not {text:?}"));
            };
            denied.push(range);
        }
        let is_all = |range: &IpNet| range.prefix_len() == 0 && range.addr().is_ipv4();
        let is_closed = self.allow_internet == Some(false) || denied.iter().any(is_all);
        let (mut allow, mut allowed) = (Vec::new(), Vec::new());
        for text in &self.allow {
            let range = parse_range(text);
            if range.is_none() && !is_closed {
                return invalid("a name in allowOut needs 0.0.0.0/0 in denyOut");
            }
            allow.push((check_public(text, range)?, range));
            allowed.extend(range);
        }
        // Then only rules for IPv6 can still make a difference.
        let is_open = allowed.iter().any(is_all);
        allow.retain(|(_, range)| !is_open || matches!(range, Some(IpNet::V6(_))));
        let mut allow = Vec::from_iter(allow.into_iter().map(|(rule, _)| rule));
        if is_closed && !is_open {
            return Ok(Rules { allow, deny: vec![PUBLIC.into()] });
        }
        denied.retain(|range| !allowed.iter().any(|wider| wider.contains(range)));
        if denied.is_empty() {
            return Ok(Rules::default());
        }
        if !allow.is_empty() {
            allow.push(PUBLIC.into());
        }
        Ok(Rules { allow, deny: denied.iter().map(IpNet::to_string).collect() })
    }
}

fn parse_range(text: &str) -> Option<IpNet> {
    text.parse().map(|range: IpNet| range.trunc()).or(text.parse::<IpAddr>().map(IpNet::from)).ok()
}

/// The rule for an entry of `allowOut`, which is `range` or else has to be a name.
fn check_public(text: &str, range: Option<IpNet>) -> Result<String> {
    let allow = vec![range.map_or(text.into(), |range| range.to_string())];
    let policy = Policy::default().with(&RuleChanges { allow, ..RuleChanges::default() });
    let is_plain =
        |rule: &Rule| rule.port.is_none() && (range.is_some() || rule.hosts.ranges().is_empty());
    match policy.or_else(|error| invalid(error.to_string()))?.narrowed().allow.pop_first() {
        Some(rule) if is_plain(&rule) => Ok(rule.into()),
        _ => invalid(format!("allowOut takes names and public addresses, not {text:?}")),
    }
}

/// A rule for one public address opens it even if it is the host's. Binding sends nothing.
fn is_own_address(range: IpNet) -> bool {
    range.prefix_len() == range.max_prefix_len() && UdpSocket::bind((range.addr(), 0)).is_ok()
}

impl Rules {
    pub(crate) fn add_to(&self, builder: Builder) -> Builder {
        self.deny.iter().fold(self.allow.iter().fold(builder, Builder::allow), Builder::deny)
    }

    /// The update that gives a sandbox these and no others.
    pub(crate) fn as_update(&self) -> Update {
        let update = self.allow.iter().fold(Update::new().reset_rules(), Update::allow);
        self.deny.iter().fold(update, Update::deny)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translate(allow: &str, deny: &str) -> Result<[String; 2]> {
        let [allow, deny] = [allow, deny].map(|it| it.split_terminator(',').map(Into::into));
        let egress = Egress { allow_internet: None, allow: allow.collect(), deny: deny.collect() };
        egress.translate().map(|rules| [rules.allow.join(","), rules.deny.join(",")])
    }

    #[test]
    fn what_is_allowed_wins_and_closes_nothing() {
        for (allow, deny, expected) in [
            ("8.8.8.8", "", ["", ""]),
            ("", "8.8.8.1/24", ["", "8.8.8.0/24"]),
            ("8.8.8.8", "8.8.0.0/16", ["8.8.8.8,public", "8.8.0.0/16"]),
            ("8.8.0.0/16", "8.8.8.8", ["", ""]),
            ("*.Example.com,8.8.8.8", "0.0.0.0/0,8.8.8.8", ["*.example.com,8.8.8.8", "public"]),
            ("0.0.0.0/0", "0.0.0.0/0", ["", ""]),
            ("0.0.0.0/0", "8.8.8.8,::/0", ["", "::/0"]),
            ("0.0.0.0/0,2606:2800::/32", "::/0", ["2606:2800::/32,public", "::/0"]),
        ] {
            assert_eq!(translate(allow, deny).unwrap(), expected, "{allow} {deny}");
        }
    }

    #[test]
    fn no_client_opens_the_host_or_its_networks() {
        let closed = ["127.0.0.1", "10.0.0.0/8", "169.254.169.254", "::1", "private", "8.8.8.8:53"];
        for rule in closed.into_iter().chain(["::ffff:127.0.0.1", "127.1", "[::1]", " 8.8.8.8"]) {
            assert!(translate(rule, "0.0.0.0/0").is_err(), "{rule}");
        }
        assert!(translate("example.com", "").is_err() && translate("", "example.com").is_err());
    }

    #[test]
    fn fuzz_e2b_egress() {
        let samples = ["a.test,8.8.8.8;0.0.0.0/0", "9.0.0.0/7,2606:2800::6;8.0.0.0/6,::/0"];
        calve_fuzz::check(&samples.map(Into::into), 5000, |input| {
            let text = String::from_utf8_lossy(input);
            let (allow, deny) = text.split_once(';').unwrap_or((&text, ""));
            let Ok([allow, _]) = translate(allow, deny) else { return };
            let allow = allow.split_terminator(',').map(Into::into).collect();
            let policy = Policy::default().with(&RuleChanges { allow, ..Default::default() });
            let policy = policy.unwrap();
            assert_eq!(policy.clone().narrowed(), policy);
        });
    }
}
