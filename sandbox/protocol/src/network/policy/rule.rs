//! One `--allow` or `--deny` rule, and the host names that rules and guests use.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::{self, Class, EVERYWHERE, PRIVATE};
use crate::error::Error;

const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;

/// A host's name, in lower case and without a final dot. No program would take it for an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(String);

impl HostName {
    /// Checks a name, which may come from a guest.
    pub fn new(text: &str) -> Option<Self> {
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=MAX_LABEL_LEN).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if name.len() > MAX_NAME_LEN || !name.split('.').all(is_label) {
            return None;
        }
        let name = name.to_ascii_lowercase();
        // `inet_aton` reads 127.1 and 0x7f000001 as addresses.
        let last = name.rsplit('.').next()?;
        let is_number = match last.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            None => last.bytes().all(|byte| byte.is_ascii_digit()),
        };
        (!is_number).then_some(Self(name))
    }

    /// Its text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The domains that it is under, from the longest down to the root, which is empty.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..]).chain([""])
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// The hosts that a rule is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hosts {
    /// `public`.
    Public,
    /// `private`.
    Private,
    /// `*`.
    AnyName,
    /// `*.name`: the names under this one, at any depth.
    Under(HostName),
    /// One name.
    Name(HostName),
    /// An address or a CIDR range.
    Range(IpNet),
}

impl Hosts {
    /// The ranges that it stands for. A name has none.
    pub fn ranges(&self) -> &[IpNet] {
        match self {
            Self::Public => &EVERYWHERE,
            Self::Private => &PRIVATE,
            Self::Range(range) => std::slice::from_ref(range),
            Self::AnyName | Self::Under(_) | Self::Name(_) => &[],
        }
    }

    /// Whether they are names or public addresses, so that allowing them closes all the others.
    pub(super) fn are_public(&self) -> bool {
        self.ranges().iter().all(|range| address::classify_range(*range) == Class::Public)
    }

    /// Whether a rule for `other` may be the more specific one, for a host that both match.
    pub(super) fn may_yield_to(&self, other: &Self) -> bool {
        match (self, other) {
            (_, Self::Range(inner)) => self.ranges().iter().any(|outer| outer.contains(inner)),
            (_, Self::Public | Self::Private) => self == other,
            (Self::AnyName, _) => true,
            (Self::Under(outer), Self::Under(inner) | Self::Name(inner)) => {
                self == other || inner.parents().any(|parent| parent == outer.as_str())
            }
            _ => self == other || self.ranges().iter().any(|range| range.prefix_len() == 0),
        }
    }
}

/// Some hosts, and one of their ports or all of them. It is stored as the user writes it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    /// The hosts.
    pub hosts: Hosts,
    /// The port, of TCP and UDP alike.
    pub port: Option<u16>,
}

impl Rule {
    /// Refuses a rule that would allow nothing, which its user cannot have meant.
    pub(super) fn check_allows_something(&self) -> Result<(), Error> {
        let Hosts::Range(range) = self.hosts else { return Ok(()) };
        let (class, is_single) = (address::classify_range(range), range == range.addr().into());
        let problem = match class {
            Class::Unusable => "no rule opens those",
            _ if class.is_sensitive() && !is_single => "name each of those by itself",
            _ => return Ok(()),
        };
        Err(Error::Config(format!("cannot allow {self}: it is {}; {problem}", class.description())))
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text.trim()).map_err(|problem| {
            let start: String = text.chars().take(80).collect();
            Error::Config(format!("{start:?} is not a network rule: {problem}"))
        })
    }
}

fn parse(text: &str) -> Result<Rule, String> {
    if text.contains("://") {
        return Err("write the host alone, without a scheme or a path".into());
    }
    let (hosts, port) = split_port(text).ok_or("write an IPv6 address and a port as [::1]:80")?;
    let parse_port = |port: &str| port.parse().ok().filter(|&port| port != 0);
    let port = port.map(|port| parse_port(port).ok_or("a port is from 1 to 65535")).transpose()?;
    Ok(Rule { hosts: parse_hosts(hosts)?, port })
}

fn split_port(text: &str) -> Option<(&str, Option<&str>)> {
    if let Some(rest) = text.strip_prefix('[') {
        return match rest.split_once(']').filter(|(inside, _)| inside.contains(':'))? {
            (inside, "") => Some((inside, None)),
            (inside, after) => Some((inside, Some(after.strip_prefix(':')?))),
        };
    }
    Some(match text.rsplit_once(':') {
        Some((hosts, port)) if !hosts.contains(':') || hosts.contains('/') => (hosts, Some(port)),
        _ => (text, None),
    })
}

fn parse_hosts(text: &str) -> Result<Hosts, String> {
    let (address, prefix_len) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
    if let Ok(address) = address.parse() {
        return parse_range(address, prefix_len).map(Hosts::Range);
    }
    if !text.is_ascii() {
        return Err("write an international name in its xn-- form".into());
    }
    let name = |text| {
        HostName::new(text).ok_or("write a name, *.name, an address, a CIDR range or `private`")
    };
    Ok(match text.strip_prefix("*.") {
        Some(parent) => Hosts::Under(name(parent)?),
        None if text == "*" => Hosts::AnyName,
        None => match name(text)? {
            word if word.as_str() == "public" => Hosts::Public,
            word if word.as_str() == "private" => Hosts::Private,
            name => Hosts::Name(name),
        },
    })
}

fn parse_range(address: IpAddr, prefix_len: Option<&str>) -> Result<IpNet, String> {
    if address::unwrapped(address) != address {
        return Err("write it as IPv4, which also covers its mapped and NAT64 forms".into());
    }
    let Some(prefix_len) = prefix_len else { return Ok(address.into()) };
    let range = prefix_len.parse().ok().and_then(|len| IpNet::new(address, len).ok());
    let range = range.ok_or("a prefix length is up to 32, or for IPv6 up to 128")?;
    if range != range.trunc() {
        return Err(format!("write {address} for the address, or {} for the range", range.trunc()));
    }
    Ok(range)
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts = match &self.hosts {
            Hosts::Public => "public".into(),
            Hosts::Private => "private".into(),
            Hosts::AnyName => "*".into(),
            Hosts::Under(parent) => format!("*.{parent}"),
            Hosts::Name(name) => name.to_string(),
            Hosts::Range(range) if *range == range.addr().into() => range.addr().to_string(),
            Hosts::Range(range) => range.to_string(),
        };
        match self.port {
            Some(port) if hosts.contains(':') => write!(formatter, "[{hosts}]:{port}"),
            Some(port) => write!(formatter, "{hosts}:{port}"),
            None => formatter.write_str(&hosts),
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_stored_in_one_spelling() {
        for (written, stored) in [
            ("PyPI.org.", "pypi.org"),
            ("pypi.org:443\r", "pypi.org:443"),
            ("*.Example.com:8443", "*.example.com:8443"),
            ("*:443", "*:443"),
            ("Private:22", "private:22"),
            ("1.2.3.4/32:80", "1.2.3.4:80"),
            ("10.0.0.0/8", "10.0.0.0/8"),
            ("0:0::1", "::1"),
            ("[::1]", "::1"),
            ("[::1]:80", "[::1]:80"),
            ("fd00::/8:80", "[fd00::/8]:80"),
        ] {
            assert_eq!(written.parse::<Rule>().unwrap().to_string(), stored);
        }
    }

    #[test]
    fn a_mistake_is_refused_with_its_remedy() {
        for (written, remedy) in [
            ("https://pypi.org/simple", "host alone"),
            ("pypi.org:0", "from 1 to 65535"),
            ("pypi.org:https", "from 1 to 65535"),
            ("10.1.2.3/8", "10.0.0.0/8 for the range"),
            ("10.0.0.0/33", "up to 32"),
            ("::ffff:10.0.0.1", "as IPv4"),
            ("[::1]80", "[::1]:80"),
            ("bücher.example", "xn--"),
        ] {
            let error = written.parse::<Rule>().unwrap_err().to_string();
            assert!(error.contains(remedy), "{error}");
        }
        for written in ["", "a..b", "a.*.b", "*a.b", "127.1", "0x7f000001", "010.0.0.1", "a b"] {
            assert!(written.parse::<Rule>().is_err(), "{written}");
        }
    }
}
