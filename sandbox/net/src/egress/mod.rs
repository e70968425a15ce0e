//! Carries the guest's flows to the outside, as far as the policy allows.
//!
//! The guest is given real addresses, so whatever it has cached still works in a clone. But an
//! address is no proof of a name, since many hosts share one. So a flow that only a name allows is
//! never sent to the address that the guest chose: the host resolves the name, and goes there.

mod connection;
mod datagrams;
mod dial;
mod greeting;
mod http;
mod tcp;

use std::cell::RefCell;
use std::io::{self, PipeWriter};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use calve_protocol::Subnet;
use calve_protocol::network::GATEWAY_V6;
use calve_protocol::network::policy::{HostName, Policy, ProxySettings};
use tokio::sync::OnceCell;
use tokio::task::JoinSet;

use self::dial::Failure;
use crate::dns::Dns;
use crate::gate::{DNS_PORT, Denial, Gate, HOSTS_LOOPBACK, Permit, Target};
use crate::proxy::{Protocol, Proxies};
use crate::secrets::Secrets;
use crate::stack::{Flow, relay_ping, relay_udp};

/// How many names [`Egress::recall_answers`] looks up, and for how long.
const MAX_RECALLED: usize = 64;
const RECALL_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Egress {
    subnet: Subnet,
    gate: Rc<Gate>,
    proxies: Rc<Proxies>,
    pub(crate) dns: Rc<Dns>,
    secrets: Rc<Secrets>,
    /// Set once the answers for the current rules have been recalled.
    recalled: RefCell<Rc<OnceCell<()>>>,
}

impl Egress {
    /// It opens what it needs of the host, so it comes before the process is confined.
    pub(crate) fn new(
        subnet: Subnet,
        policy: Policy,
        proxy: &ProxySettings,
        secrets: Rc<Secrets>,
        denials: PipeWriter,
    ) -> io::Result<Self> {
        let (gate, proxies) = (Rc::new(Gate::new(policy, denials)?), Rc::new(Proxies::new(proxy)));
        let dns = Rc::new(Dns::new(gate.clone(), proxies.clone()));
        Ok(Self { subnet, gate, proxies, dns, secrets, recalled: RefCell::default() })
    }

    /// Applies to the flows that are open too.
    pub(crate) fn set_policy(&self, policy: Policy) {
        self.recalled.take();
        self.gate.set_policy(policy);
    }

    pub(crate) async fn serve(self: Rc<Self>, flow: Flow) {
        let (protocol, destination) = match &flow {
            Flow::Tcp(request) => ("tcp", request.destination()),
            Flow::Udp(flow) => ("udp", flow.destination()),
            Flow::Ping(flow) => ("ping", SocketAddr::new(flow.destination().ip(), 0)),
        };
        let asked = self.meaning_of(destination);
        let outbound = Outbound { egress: &self, protocol, asked, permit: Permit::default() };
        tokio::select! {
            biased;
            () = self.gate.until_revoked(protocol, &outbound.permit) => {}
            () = outbound.serve(flow) => {}
        }
    }

    /// What the guest's `destination` is to the host.
    fn meaning_of(&self, destination: SocketAddr) -> SocketAddr {
        let (mut address, port) = (destination.ip().to_canonical(), destination.port());
        if address == HOSTS_LOOPBACK {
            let is_open = |&address: &IpAddr| self.gate.judge_address(address, Some(port)).allows();
            let open = self.gate.rules().loopbacks().iter().copied().find(is_open);
            address = open.unwrap_or(Ipv4Addr::LOCALHOST.into());
        }
        SocketAddr::new(address, port)
    }

    /// A restored guest may have answers that this process never gave. Looking the allowed names
    /// up again finds most of those addresses.
    async fn recall_answers(&self) {
        let look_up_all = async || {
            let mut lookups = JoinSet::new();
            let rules = self.gate.rules();
            let names = rules.exact_names().filter(|name| rules.check_lookup(name).is_ok());
            for name in names.take(MAX_RECALLED) {
                let (name, dns, gate) = (name.clone(), self.dns.clone(), self.gate.clone());
                lookups.spawn_local(async move {
                    for address in dns.resolver.resolve(&name).await.unwrap_or_default() {
                        gate.note_answer(&name, address);
                    }
                });
            }
            let all = async { while lookups.join_next().await.is_some() {} };
            let _ = tokio::time::timeout(RECALL_TIMEOUT, all).await;
            lookups.detach_all();
        };
        let recalled = self.recalled.borrow().clone();
        recalled.get_or_init(look_up_all).await;
    }
}

/// One flow on its way out.
struct Outbound<'a> {
    egress: &'a Egress,
    protocol: &'static str,
    /// Where the guest has sent it. A ping has port 0.
    asked: SocketAddr,
    permit: Permit,
}

impl Outbound<'_> {
    async fn serve(&self, flow: Flow) {
        let dns = &self.egress.dns;
        match (flow, self.handling()) {
            (Flow::Tcp(request), Ok(Handling::Dns(server))) => {
                let _ = Box::pin(dns.serve_tcp(request, server)).await;
            }
            (Flow::Udp(flow), Ok(Handling::Dns(server))) => {
                dns.clone().serve_udp(flow, server).await
            }
            (Flow::Tcp(request), Ok(Handling::Relay)) => {
                if let Err(failure) = tcp::serve(self, request).await {
                    self.report(&failure);
                }
            }
            (Flow::Tcp(_), Err(failure)) => self.report(&failure),
            (Flow::Udp(flow), handling) => match async {
                handling?;
                self.admit_udp().await
            }
            .await
            {
                Ok(address) => relay_udp(flow, SocketAddr::new(address, self.port())).await,
                Err(failure) => {
                    self.report(&failure);
                    flow.refuse();
                }
            },
            (Flow::Ping(flow), _) => match self.admit_ping().await {
                Ok(address) => relay_ping(flow, address).await,
                Err(failure) => {
                    self.report(&failure);
                    flow.refuse();
                }
            },
        }
    }

    fn handling(&self) -> Result<Handling, Failure> {
        let (gate, address) = (&self.egress.gate, self.asked.ip());
        let is_gateway = address == self.egress.subnet.gateway() || address == GATEWAY_V6;
        match (is_gateway, self.port() == DNS_PORT) {
            (true, true) => Ok(Handling::Dns(None)),
            (true, false) => Err(self.denied(Denial::Gateway)),
            (false, false) => Ok(Handling::Relay),
            (false, true) => match gate.check(&Target::at(self.asked)) {
                Ok(()) if gate.rules().limits_lookups() => Ok(Handling::Dns(Some(self.asked))),
                Ok(()) => Ok(Handling::Relay),
                // A program in a clone may still use the name server that its parent had.
                Err(_) if could_be_gateway(address) => Ok(Handling::Dns(None)),
                Err(denial) => Err(self.denied(denial)),
            },
        }
    }

    fn port(&self) -> u16 {
        self.asked.port()
    }

    /// On these ports an address is often shared, and every usual protocol names its host.
    fn is_web(&self) -> bool {
        Protocol::of_port(self.port()) != Protocol::Other
    }

    fn intercepts(&self, name: &HostName) -> bool {
        self.egress.secrets.intercepts(name.as_str(), self.port())
    }

    /// The names that the guest was given the address for, and that are allowed on `port`.
    async fn allowed_names(&self, port: Option<u16>) -> impl Iterator<Item = HostName> {
        let gate = &self.egress.gate;
        let find = || {
            let mut names = gate.names_of(self.asked.ip());
            names.retain(|name| gate.rules().judge_name(name, port).allows());
            names
        };
        if find().is_empty() && gate.rules().allows_names_on(port.unwrap_or(0)) {
            Box::pin(self.egress.recall_answers()).await;
        }
        find().into_iter()
    }

    /// Where a flow to an unlisted address goes if it names no host. That takes a rule with a port,
    /// because it reaches whatever shares the address. It fails if the address is of no allowed name.
    async fn nameless_target(&self) -> Result<Result<Target, Denial>, Failure> {
        let names: Vec<_> = self.allowed_names(Some(self.port())).await.collect();
        if names.is_empty() {
            return Err(self.unlisted());
        }
        let rules = self.egress.gate.rules();
        let name = names.into_iter().find(|name| rules.allows_with_port(name, self.port()));
        Ok(name.map(|name| Target::named(name, self.port())).ok_or(Denial::Nameless))
    }

    fn admit(&self, target: &Target) -> Result<(), Failure> {
        let admitted = self.egress.gate.admit(target, &self.permit);
        admitted.map_err(|denial| Failure::Denied(target.clone(), denial))
    }

    /// For the log, it adds the name that the guest probably meant.
    fn denied(&self, denial: Denial) -> Failure {
        let name = self.egress.gate.names_of(self.asked.ip()).into_iter().next();
        Failure::Denied(Target { name, ..Target::at(self.asked) }, denial)
    }

    fn unlisted(&self) -> Failure {
        self.denied(Denial::Unlisted)
    }

    fn report(&self, failure: &Failure) {
        let log = &self.egress.gate.log;
        match failure {
            Failure::Denied(target, denial) => log.denied(self.protocol, target, denial),
            Failure::Proxy(target, error) => log.failed(self.protocol, target, error),
            Failure::Io(_) => {}
        }
    }
}

enum Handling {
    /// Its queries are checked one by one, and go to this server or else to the host's.
    Dns(Option<SocketAddr>),
    Relay,
}

fn could_be_gateway(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(v4) if Subnet::nth(Subnet::of_guest(v4).index()).gateway() == v4)
}
