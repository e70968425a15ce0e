//! What a guest may reach through the user network: the rules, and how they change and are inherited.
//!
//! The network process matches flows against them.

mod address;
mod proxy;
mod rule;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use self::address::{Class, classify, unwrapped};
pub use self::proxy::ProxySettings;
pub use self::rule::{HostName, Hosts, Rule};
use crate::error::{Error, Result};

/// The most rules that a sandbox can have.
pub const MAX_RULES: usize = 2000;

const PUBLIC: Rule = Rule { hosts: Hosts::Public, port: None };

/// A sandbox's rules. With none, it reaches every public address and no other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    /// What is allowed.
    pub allow: BTreeSet<Rule>,
    /// What is denied.
    pub deny: BTreeSet<Rule>,
    /// Those of `allow` that a snapshot supplied, and the user did not. They open nothing that the
    /// default keeps closed.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub untrusted: BTreeSet<Rule>,
}

/// Changes to a policy, with the rules as the user wrote them. They apply in the fields' order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuleChanges {
    /// Whether to start again from the default.
    pub resets: bool,
    /// Rules to remove, of either kind.
    pub remove: Vec<String>,
    /// Rules to allow. Each replaces an earlier rule that denies exactly the same.
    pub allow: Vec<String>,
    /// Rules to deny.
    pub deny: Vec<String>,
}

impl Policy {
    /// The policy of a guest that may reach nothing outside.
    pub fn closed() -> Self {
        Self { deny: [PUBLIC].into(), ..Self::default() }
    }

    /// Whether it has no rules.
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a name or a public address is allowed, so that all the others are denied.
    pub fn is_allow_list(&self) -> bool {
        self.allow.iter().any(|rule| rule.hosts.are_public())
    }

    /// What a snapshot may carry of it, which reaches no more than the default does.
    pub fn narrowed(mut self) -> Self {
        self.allow.retain(|rule| rule.hosts.are_public());
        Self { untrusted: BTreeSet::new(), ..self }
    }

    /// What a clone starts with, if this is what its snapshot carries.
    pub fn distrusted(self) -> Self {
        let narrowed = self.narrowed();
        Self { untrusted: narrowed.allow.clone(), ..narrowed }
    }

    /// The policy of a new sandbox that inherits this one. An allow-list of its own replaces the
    /// inherited one, so that it reaches no name or public address that its user did not list.
    pub fn for_new_sandbox(mut self, changes: &RuleChanges) -> Result<Self> {
        if parse_all(&changes.allow)?.iter().any(|rule| rule.hosts.are_public()) {
            self.allow.retain(|rule| !rule.hosts.are_public());
            self.untrusted.clear();
        }
        self.with(changes)
    }

    /// This policy after `changes`, which are checked.
    pub fn with(mut self, changes: &RuleChanges) -> Result<Self> {
        if changes.resets {
            self = Self::default();
        }
        let was_allow_list = self.is_allow_list();
        for rule in parse_all(&changes.remove)? {
            self.allow.remove(&rule);
            self.deny.remove(&rule);
            self.untrusted.remove(&rule);
        }
        for rule in parse_all(&changes.allow)? {
            rule.check_allows_something()?;
            self.deny.remove(&rule);
            self.untrusted.remove(&rule);
            self.allow.insert(rule);
        }
        for rule in parse_all(&changes.deny)? {
            self.overrule_untrusted(&rule);
            self.deny.insert(rule);
            self.check()?;
        }
        // Taking the last entry off a list must not open the whole internet.
        if was_allow_list && !self.is_allow_list() {
            self.deny.insert(PUBLIC);
        }
        self.check().map(|()| self)
    }

    /// Checks one that came from another process or a file.
    pub fn check(&self) -> Result<()> {
        check_count(self.allow.len() + self.deny.len())
    }

    /// A snapshot must not get round the user's `denial` with a more specific rule. So what both
    /// match is also denied in the snapshot's own terms, which wins the tie.
    fn overrule_untrusted(&mut self, denial: &Rule) {
        for allowed in &self.untrusted {
            let share_port = denial.port.zip(allowed.port).is_none_or(|(one, other)| one == other);
            if share_port && denial.hosts.may_yield_to(&allowed.hosts) {
                let port = allowed.port.or(denial.port);
                self.deny.insert(Rule { hosts: allowed.hosts.clone(), port });
            }
        }
    }
}

/// The error for rules that are given to a sandbox which could not obey them.
pub fn needs_user_network() -> Error {
    Error::Config("rules that allow or deny hosts need the user network (--net user)".into())
}

fn parse_all(rules: &[String]) -> Result<Vec<Rule>> {
    check_count(rules.len())?;
    rules.iter().map(|rule| rule.parse()).collect()
}

fn check_count(count: usize) -> Result<()> {
    if count > MAX_RULES {
        return Err(Error::Config(format!("a sandbox has at most {MAX_RULES} network rules")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a rule after `+` to allow, `!` to deny or `-` to remove.
    fn changes(words: &str) -> RuleChanges {
        let marked =
            |mark| words.split(' ').filter_map(|it| Some(it.strip_prefix(mark)?.into())).collect();
        RuleChanges { resets: false, remove: marked('-'), allow: marked('+'), deny: marked('!') }
    }

    fn policy(words: &str) -> Policy {
        Policy::default().with(&changes(words)).unwrap()
    }

    #[test]
    fn a_snapshot_carries_only_what_narrows() {
        let wide = "+private +10.0.0.1 +127.0.0.1:80 +168.63.129.16 +198.18.0.0/15 +::1";
        assert!(policy(wide).distrusted().is_default());
        let mixed = policy(&format!("{wide} +a.test +1.2.3.0/24 !b.test"));
        assert_eq!(mixed.narrowed(), policy("+a.test +1.2.3.0/24 !b.test"));
    }

    #[test]
    fn a_new_sandboxs_own_list_replaces_the_one_that_it_inherits() {
        let inherit = |own| policy("+a.test +private !c.test").for_new_sandbox(&changes(own));
        assert_eq!(inherit("+b.test").unwrap(), policy("+b.test +private !c.test"));
        assert_eq!(
            inherit("+::1 !d.test").unwrap(),
            policy("+a.test +private +::1 !c.test !d.test")
        );
    }

    #[test]
    fn a_change_opens_only_what_it_names() {
        for (before, change, after) in [
            ("+a.test", "-a.test", "!public"),
            ("+a.test +b.test", "-a.test", "+b.test"),
            ("+a.test", "!a.test", "+a.test !a.test"),
            ("+a.test !a.test", "+a.test", "+a.test"),
            ("!a.test", "-a.test", ""),
        ] {
            assert_eq!(policy(before).with(&changes(change)).unwrap(), policy(after));
        }
    }

    #[test]
    fn a_rule_that_opens_nothing_and_too_many_rules_are_refused() {
        for rule in ["+127.0.0.0/8", "+169.254.0.0/16", "+0.0.0.0", "+ff02::1", "+2002::/16"] {
            assert!(Policy::default().with(&changes(rule)).is_err(), "{rule}");
        }
        let most: String = (0..MAX_RULES).map(|index| format!("+n{index} ")).collect();
        assert!(policy(&most).with(&changes("!one.more")).is_err());
    }
}
