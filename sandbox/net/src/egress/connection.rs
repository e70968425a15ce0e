//! Decides where a TCP connection goes, by its address and by the name that it asks for.

use calve_protocol::network::policy::HostName;

use super::Outbound;
use super::dial::Failure;
use crate::gate::{BEHIND_PROXY, Denial, Target, Verdict};

/// A connection, and what the rules say before any name is read.
pub(super) struct Connection<'a> {
    pub(super) outbound: &'a Outbound<'a>,
    verdict: Verdict,
    /// Where it goes if it names no host.
    pub(super) nameless: Result<Target, Denial>,
    /// Whether the rules depend on the name. If not, only the secrets do.
    pub(super) is_policed: bool,
}

impl<'a> Connection<'a> {
    /// Fails if no name could make the connection allowed.
    pub(super) async fn plan(outbound: &'a Outbound<'a>) -> Result<Self, Failure> {
        let (egress, asked, port) = (outbound.egress, Target::at(outbound.asked), outbound.port());
        let (rules, is_behind_proxy) = (egress.gate.rules(), outbound.asked.ip() == BEHIND_PROXY);
        let verdict = match is_behind_proxy {
            true => Verdict::Unlisted,
            false => egress.gate.judge_address(outbound.asked.ip(), Some(port)),
        };
        let (nameless, is_policed) = match verdict {
            Verdict::Denied(denial) => return Err(Failure::Denied(asked, denial)),
            Verdict::Chosen | Verdict::Open => {
                let has_names_for_proxy = !egress.proxies.is_empty() && rules.allows_names_on(port);
                (Ok(asked), outbound.is_web() && (rules.denies_names() || has_names_for_proxy))
            }
            // A clone may have an address that its parent was given, so any address will do.
            Verdict::Unlisted if outbound.is_web() || is_behind_proxy => {
                if !rules.allows_names_on(port) {
                    return Err(outbound.unlisted());
                }
                (Err(Denial::Nameless), true)
            }
            Verdict::Unlisted => (outbound.nameless_target().await?, true),
        };
        Ok(Self { outbound, verdict, nameless, is_policed })
    }

    /// Where a connection, or a request on it, goes that asks for `name`.
    pub(super) fn target_for(&self, name: Option<HostName>) -> Result<Target, Failure> {
        let (outbound, asked) = (self.outbound, Target::at(self.outbound.asked));
        let Some(name) = name else {
            return self.nameless.clone().map_err(|denial| outbound.denied(denial));
        };
        let rules = outbound.egress.gate.rules();
        let by_name = rules.judge_name(&name, asked.port);
        let named = Target::named(name.clone(), outbound.port());
        match (by_name, &self.verdict) {
            (Verdict::Denied(denial), _) => Err(Failure::Denied(named, denial)),
            (_, Verdict::Chosen) => Ok(Target { name: Some(name), ..asked }),
            (Verdict::Chosen | Verdict::Open, _) => Ok(named),
            // Or else a harmless name would get a connection to a denied one's address.
            (Verdict::Unlisted, Verdict::Open) if rules.denies_names() => Ok(named),
            (Verdict::Unlisted, Verdict::Open) => Ok(Target { name: Some(name), ..asked }),
            (Verdict::Unlisted, _) => Err(Failure::Denied(named, Denial::Unlisted)),
        }
    }
}
