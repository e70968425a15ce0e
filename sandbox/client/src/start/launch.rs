//! Starts a supervisor, and gives the new guest its identity.

use std::fs;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::Once;
use std::time::{Duration, Instant};

use calve_agent::{Identified, Identity, RandomState};
use calve_arch::cpu::CpuConfig;
use calve_home::{Directory, GroupLock, Registry};
use calve_protocol::control::{Reply, Request};
use calve_protocol::launch::{BootSpec, Event, LaunchSpec, SUPERVISE_FLAG, VERSION, VmSource};
use calve_protocol::manifest::NetworkKind;
use calve_protocol::network::policy::ProxySettings;
use calve_protocol::network::{GATEWAY_V6, GUEST_V6, PREFIX_LEN_V6};
use calve_protocol::takeover::Takeover;
use calve_protocol::{Fd, Subnet, Text, channel, random_hex};

use super::plan::{Files, Plan};
use super::{resolver, shares};
use crate::connection::{Connection, deadline_after};
use crate::error::{During, from_agent, from_protocol, from_wire};
use crate::owner::Owner;
use crate::stop_watcher::{did_not_start, timeout_after};
use crate::{Error, Result, Sandbox};

/// Long enough for a distribution's kernel on a busy host that emulates its KVM.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// From 6.7, Linux lets each CPU's list of free pages grow to tens of MiB. It reports neither those
/// pages to the balloon, nor the 4 MiB around any of them.
const SHORT_PAGE_LISTS: &str = "sysctl.vm.percpu_pagelist_high_fraction=256";
/// Even with `pci=off`, Linux logs an error when it finds no way to reach a PCI bus.
const NO_PCI: &str = "pci=off initcall_blacklist=pci_arch_init";
const OLD_AGENT: &str = "this guest was booted by calve 0.1.0, whose agent cannot reseed programs, \
    so its clones share their random state; boot and snapshot it again, or reseed from the ready \
    call's `seed`";

/// A supervisor that has been told what to start.
pub(crate) struct Launch {
    registry: Registry,
    name: String,
    owner: Owner,
    /// One from a pool has answered already.
    answer: Option<Event>,
    turn: Option<GroupLock>,
}

impl Plan<'_> {
    pub(super) fn launch(mut self) -> Result<Sandbox> {
        let launch = self.begin()?;
        self.finish(launch)
    }

    /// Starts a supervisor, or takes one from a pool.
    pub(crate) fn begin(&mut self) -> Result<Launch> {
        static SWEPT: Once = Once::new();
        let registry = self.home.registry()?;
        SWEPT.call_once(|| registry.sweep());
        let name = match &self.builder.name {
            Some(name) => name.clone(),
            None => format!("sb-{}", random_hex(4).map_err(from_protocol)?),
        };
        let turn = self.join_group(&name)?;
        let (owner, answer) = match self.claim_from_pool(&name) {
            Some((owner, started)) => (owner, Some(started)),
            None => (self.start_supervisor(&name, None)?, None),
        };
        Ok(Launch { registry, name, owner, answer, turn })
    }

    /// Waits for the supervisor, and gives the guest its identity.
    pub(crate) fn finish(
        self,
        Launch { registry, name, owner, answer, turn }: Launch,
    ) -> Result<Sandbox> {
        let answer = answer.map_or_else(|| channel::receive(&owner.socket), Ok);
        drop(turn);
        let (record, directory, learns_start) = match answer {
            Ok(Event::Started { record, directory, learns_start }) => {
                (*record, directory, learns_start)
            }
            failure => {
                // It may have been killed after it had made a directory and cgroups.
                drop(owner);
                let _ = registry.find(&name);
                return Err(launch_error(failure));
            }
        };
        // By now the name may be another sandbox's.
        let handle = directory.into_file().during(|| "keep the sandbox's directory")?;
        let directory = Directory { handle, path: registry.path_of(&name) };
        let identity = self.identity(&name, record.info.address)?;
        let mut sandbox =
            Sandbox::new(self.home.clone(), Connection::new(directory, record, Some(owner)));
        let mut warnings = self.set_up_guest(&sandbox.connection, &identity)?;
        warnings.extend(self.secrets.keep_in(&sandbox.connection.directory));
        sandbox.connection.record.info.warnings.extend(warnings);
        if let Files::Boot(boot) = &self.files {
            let agent = sandbox.connection.agent_at(Directory::STARTING_AGENT);
            boot.make_directories(&agent, &self.manifest);
        }
        if learns_start {
            let _ = sandbox.connection.send(&Request::Identified);
        }
        self.publish(&sandbox.connection)?;
        // Other clients can reach the agent from here on.
        let socket = |name| sandbox.connection.directory.file(name);
        if let Err(cause) = fs::rename(socket(Directory::STARTING_AGENT), socket(Directory::AGENT))
        {
            let operation = "rename the agent's socket".into();
            return Err(self
                .start_error(&sandbox.connection, calve_agent::Error::Host { operation, cause }));
        }
        if let Files::Boot(boot) = self.files {
            sandbox.image_command = boot.image_command;
        }
        Ok(sandbox)
    }

    /// Waits for the agent, gives the guest its identity and mounts its shares. Returns warnings.
    pub(super) fn set_up_guest(
        &self,
        connection: &Connection,
        identity: &Identity,
    ) -> Result<Vec<String>> {
        let builder = self.builder;
        let default_timeout = builder.gdb.is_none().then_some(START_TIMEOUT);
        let deadline = deadline_after(builder.start_timeout.or(default_timeout));
        let random_state =
            if builder.keeps_random_state { RandomState::Kept } else { RandomState::Fresh };
        let is_clone = matches!(self.files, Files::Restore(_));
        let shares = &self.manifest.shares;
        let agent = connection.agent_at(Directory::STARTING_AGENT);
        let attempt = || {
            // A clone's processes run as soon as it has its identity.
            if let Files::Restore(restore) = &self.files {
                shares::mount_all(&agent, shares, Some(restore.new_shares.into()), deadline)?;
                self.secrets.set_up_guest(&agent, &self.manifest, deadline)?;
            }
            let identified = match builder.resumes && is_clone {
                true => agent.resume(identity, random_state, deadline)?,
                false => agent.identify_with(identity, random_state, deadline)?,
            };
            if !is_clone {
                shares::mount_all(&agent, shares, None, deadline)?;
                self.secrets.set_up_guest(&agent, &self.manifest, deadline)?;
            }
            Ok(identified)
        };
        let mut pause = Duration::from_millis(1);
        loop {
            match attempt() {
                Ok(Identified { version, mut warnings }) => {
                    if is_clone && version == 1 && random_state == RandomState::Fresh {
                        warnings.insert(0, OLD_AGENT.into());
                    }
                    warnings.extend(self.secrets.warnings.iter().cloned());
                    return Ok(warnings);
                }
                // Either the guest is still booting, or it has just died.
                Err(calve_agent::Error::NotListening)
                    if deadline.is_none_or(|end| Instant::now() < end)
                        && !owner_of(connection).stop_message.arrives_within(pause) =>
                {
                    pause = (pause * 2).min(Duration::from_millis(16));
                }
                Err(error) => return Err(self.start_error(connection, error)),
            }
        }
    }

    /// Until the guest has its identity, connections only wait.
    fn publish(&self, connection: &Connection) -> Result<()> {
        if self.listeners.is_empty() {
            return Ok(());
        }
        let listeners = self.listeners.clone();
        let request = connection.request_to_publish(Directory::STARTING_AGENT, listeners)?;
        let reply = connection.send(&request).and_then(|socket| channel::receive(&socket));
        let reply: Reply<()> = reply.during(|| "get an answer from the sandbox's supervisor")?;
        reply.map_err(from_wire)
    }

    fn start_error(&self, connection: &Connection, error: calve_agent::Error) -> Error {
        use calve_agent::Error::{Guest, Host, Invalid};
        let owner = owner_of(connection);
        let hint = match &self.files {
            Files::Boot(boot) => &boot.hint,
            Files::Restore(_) => "",
        };
        if let Guest { .. } | Invalid(_) = error {
            return from_agent(error);
        }
        let has_stopped = owner.stop_message.arrives_within(timeout_after(&error));
        match error {
            // A failure on the host, such as running out of fds, is not the guest's fault.
            Host { .. } if !has_stopped => from_agent(error),
            _ => did_not_start(&owner.give_up(), hint),
        }
    }

    fn vm_source(&self) -> VmSource {
        let Self { builder, .. } = self;
        match &self.files {
            Files::Boot(boot) => {
                let own = if builder.shows_console { "calve.agent" } else { "quiet calve.agent" };
                let mut command_line = vec![calve_arch::DEFAULT_COMMAND_LINE, own];
                command_line.extend(boot.is_linux.then_some(SHORT_PAGE_LISTS));
                let lacks_pci = boot.is_linux && !boot.transports.uses_pci;
                command_line.extend(lacks_pci.then_some(NO_PCI));
                command_line.extend(builder.kernel_arguments.iter().map(String::as_str));
                VmSource::Boot(Box::new(BootSpec {
                    kernel: boot.kernel.clone(),
                    initramfs: boot.initramfs.clone(),
                    root_disk: boot.root_disk.clone(),
                    layers: self.layers.clone(),
                    command_line: command_line.join(" "),
                    cpu: CpuConfig { baseline: builder.cpu, ..CpuConfig::default() },
                    transports: boot.transports,
                    is_linux: boot.is_linux,
                }))
            }
            Files::Restore(restore) => VmSource::Restore(restore.clone()),
        }
    }

    pub(super) fn proxy(&self) -> Option<ProxySettings> {
        (self.manifest.network == NetworkKind::User).then(ProxySettings::from_env).flatten()
    }

    pub(super) fn start_supervisor(
        &mut self,
        name: &str,
        takeover: Option<Takeover>,
    ) -> Result<Owner> {
        let builder = self.builder;
        let exit_trace = builder.traces_exits.then(|| rustix::stdio::stderr().try_clone_to_owned());
        let proxy = self.proxy().map(|settings| settings.to_file()).transpose();
        let spec = LaunchSpec {
            version: VERSION.into(),
            name: name.into(),
            home: Text::new(&self.home.state),
            manifest: self.manifest.clone(),
            source: self.vm_source(),
            settings: self.settings.clone(),
            peers: std::mem::take(&mut self.peers),
            time_to_live: builder.time_to_live,
            secrets: self.secrets.fds(),
            is_jailed: builder.is_jailed,
            cgroup: calve_jailer::cgroup::parent_from_env()
                .or_else(|| self.settings.relaunch.cgroup.clone()),
            proxy: proxy.during(|| "pass the proxy settings on")?,
            shows_console: builder.shows_console,
            traces_start: builder.traces_start,
            exit_trace: exit_trace.transpose().during(|| "share standard error")?.map(Fd::new),
            gdb: builder.gdb.clone(),
            takeover: takeover.map(Box::new),
        };
        let program = self.home.find_program();
        let start = || {
            let (socket, supervisor_end) = UnixStream::pair()?;
            let mut command = std::process::Command::new(&program);
            command
                .arg0("calve")
                .args([SUPERVISE_FLAG, name])
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            let process = command
                .stdin(OwnedFd::from(supervisor_end))
                .stdout(Stdio::null())
                .stderr(if builder.shows_console { Stdio::inherit() } else { Stdio::null() })
                .spawn()?;
            let owner = Owner::new(socket, Some(process));
            channel::send(&owner.socket, &spec).map(|()| owner)
        };
        start().during(|| format!("run {program:?}, which each sandbox needs"))
    }

    pub(super) fn identity(&self, name: &str, address: Option<Ipv4Addr>) -> Result<Identity> {
        let variables = self.builder.defaults.env.iter().chain(&self.secrets.variables);
        let mut message =
            identity_message(name, address, self.builder.input.as_deref(), variables)?;
        let place = self.settings.group.as_ref();
        if let Some(place) = place {
            message["group"] = place.group.as_str().into();
        }
        let network = address.map(|address| self.guest_network(Subnet::of_guest(address)));
        let hostname = place.map_or(name, |place| &place.member.name).into();
        let has_egress = self.manifest.network == NetworkKind::User;
        let search_list = if has_egress { resolver::search_list() } else { String::new() };
        Ok(Identity { hostname, network, message: format!("{message}\n").into(), search_list })
    }

    /// What the guest is told about its network.
    fn guest_network(&self, subnet: Subnet) -> calve_agent::Network {
        let (gateway, has_egress) = (subnet.gateway(), self.manifest.network == NetworkKind::User);
        let has_dns = has_egress || self.settings.group.is_some();
        calve_agent::Network {
            mac: subnet.guest_mac(),
            address: subnet.guest(),
            prefix_len: Subnet::PREFIX_LEN,
            gateway,
            nameservers: if has_dns { vec![gateway] } else { Vec::new() },
            ipv6: has_egress.then_some(calve_agent::Ipv6Network {
                address: GUEST_V6,
                prefix_len: PREFIX_LEN_V6,
                gateway: GATEWAY_V6,
            }),
        }
    }
}

/// What a guest's programs are told of it, with a fresh seed.
pub(crate) fn identity_message<'a>(
    name: &str,
    address: Option<Ipv4Addr>,
    input: Option<&str>,
    variables: impl Iterator<Item = &'a (Text, Text)>,
) -> Result<serde_json::Value> {
    let lossy = |text: &Text| text.to_os_string().to_string_lossy().into_owned();
    let env: serde_json::Map<_, _> =
        variables.map(|(name, value)| (lossy(name), lossy(value).into())).collect();
    Ok(serde_json::json!({
        "name": name,
        "address": address,
        "seed": random_hex(32).map_err(from_protocol)?,
        "input": input,
        "env": env,
    }))
}

/// The error for a supervisor's first answer, if that is not the one that was awaited.
pub(super) fn launch_error(answer: std::io::Result<Event>) -> Error {
    let cause = match answer {
        Ok(Event::Refused(error)) => return from_wire(error),
        Ok(Event::Stopped(stop)) => return did_not_start(&stop, ""),
        Ok(Event::Started { .. } | Event::Pooled) => std::io::ErrorKind::InvalidData.into(),
        Err(cause) => cause,
    };
    Error::Io { operation: "get an answer from the sandbox's supervisor".into(), cause }
}

fn owner_of(connection: &Connection) -> &Owner {
    connection.owner.as_ref().expect("only its owner starts a sandbox")
}
