//! Flags that several subcommands share.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use calve_sandbox::{Builder, Info, Network};

use crate::foreground::TimeLimit;
use crate::help;
use crate::limit_flags::{LimitFlags, OrNone, parse_ttl};
use crate::placeholder::numbered;
use crate::process::OWN_PROGRAM;
use crate::rule_flags::RuleFlags;
use crate::secret_flags::SecretFlags;
use calve_store::units::parse_duration;

/// How a command runs.
#[derive(clap::Args)]
#[command(next_help_heading = help::COMMAND)]
pub(crate) struct CommandFlags {
    /// Set an environment variable; NAME alone passes on your own value
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// The command's working directory in the guest
    #[arg(short, long, value_name = "DIR")]
    pub(crate) workdir: Option<PathBuf>,
    /// Run the command as this user of the guest, by name or number
    #[arg(short, long, value_name = "USER[:GROUP]")]
    pub(crate) user: Option<String>,
    /// End the command after this long, such as 30s or 5m, and exit with status 124
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(crate) timeout: Option<Duration>,
    /// The time from the timeout's SIGTERM until SIGKILL [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "timeout")]
    kill_after: Option<Duration>,
}

impl CommandFlags {
    pub(crate) fn time_limit(&self) -> Option<TimeLimit> {
        TimeLimit::new(self.timeout, self.kill_after)
    }

    /// The environment variables, with the number of `clone` in place of each `{i}`.
    pub(crate) fn variables(&self, clone: Option<u32>) -> Result<Vec<(OsString, OsString)>> {
        let mut variables = Vec::new();
        for text in &self.env {
            let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().unwrap_or_default();
            ensure!(!name.is_empty(), "an --env variable has no name; write NAME=VALUE");
            let value = match parts.next() {
                Some(value) => numbered(value, clone),
                None => std::env::var_os(name).with_context(|| {
                    format!("--env {name:?} has no value, and is not set in calve's environment")
                })?,
            };
            variables.push((name.into(), value));
        }
        Ok(variables)
    }

    /// Whether no flag that needs a sandbox was given. `--timeout` works on a console VM too.
    pub(crate) fn is_empty(&self) -> bool {
        self.env.is_empty() && self.workdir.is_none() && self.user.is_none()
    }
}

/// What a new sandbox is given, whether it boots or is cloned.
#[derive(clap::Args)]
#[command(next_help_heading = help::SANDBOX)]
pub(crate) struct SandboxFlags {
    /// Leave the sandbox running in the background, and print its name
    #[arg(short, long, conflicts_with = "timeout")]
    pub(crate) detach: bool,
    /// The sandbox's name and hostname [default: a random one]
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// Remove the sandbox after this long, such as 10m or 2h [default: none, or for a fork when its parent expires]
    #[arg(long, value_name = "TIME", value_parser = parse_ttl)]
    ttl: Option<OrNone<Duration>>,
    /// Suspend the sandbox whenever it has been idle for this long, such as 5m
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "detach")]
    idle_suspend: Option<Duration>,
    /// Run the VMM as your user, confined only by its seccomp filter
    #[arg(long)]
    pub(crate) no_jail: bool,
    /// The kind of network [default: none, or for a clone its parent's kind]
    #[arg(long, help_heading = help::CONNECTIONS, value_name = "KIND")]
    net: Option<NetworkKind>,
    /// Join the group of sandboxes on this private network, where they find each other by name
    #[arg(long, help_heading = help::CONNECTIONS, value_name = "NAME")]
    network: Option<String>,
    #[command(flatten)]
    rules: RuleFlags,
    /// Forward a host TCP port to the guest. ADDRESS defaults to 127.0.0.1, and PORT 0 is any that is free
    #[arg(short, long, help_heading = help::CONNECTIONS, value_name = "[ADDRESS:]PORT:GUEST_PORT")]
    publish: Vec<String>,
    /// Mount the host directory or file HOST at the path GUEST, read-only with :ro
    #[arg(short = 'v', alias = "volume")]
    #[arg(long, help_heading = help::CONNECTIONS, value_name = "HOST:GUEST[:ro]")]
    share: Vec<OsString>,
    #[command(flatten)]
    secrets: SecretFlags,
    #[command(flatten)]
    limits: LimitFlags,
    #[command(flatten)]
    pub(crate) debug: crate::debug_flags::DebugFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum NetworkKind {
    /// Loopback only
    None,
    /// A tap device in the sandbox's own network namespace, for you to connect
    Tap,
    /// Outbound connections to public addresses, without root
    User,
}

impl From<NetworkKind> for Network {
    fn from(kind: NetworkKind) -> Self {
        match kind {
            NetworkKind::None => Self::None,
            NetworkKind::Tap => Self::Tap,
            NetworkKind::User => Self::User,
        }
    }
}

impl SandboxFlags {
    /// Whether no flag that needs a sandbox was given. `--no-jail` works on a console VM too.
    pub(crate) fn is_empty(&self) -> bool {
        !self.detach
            && self.name.is_none()
            && self.net.is_none()
            && self.network.is_none()
            && self.rules.is_empty()
            && self.publish.is_empty()
            && self.share.is_empty()
            && self.secrets.is_empty()
            && self.ttl.is_none()
            && self.limits.is_empty()
    }

    /// Applies these flags to `builder`. Those in `command` become the sandbox's defaults.
    pub(crate) fn apply(
        &self,
        command: &CommandFlags,
        clone: Option<u32>,
        builder: Builder,
    ) -> Result<Builder> {
        let text = |text: &String| numbered(text.as_ref(), clone).to_string_lossy().into_owned();
        let mut builder = self.debug.apply(clone, builder.program(OWN_PROGRAM));
        for (name, value) in command.variables(clone)? {
            builder = builder.env(name, value);
        }
        for port in &self.publish {
            let (host, guest_port) = parse_published(&text(port)).with_context(|| {
                format!("--publish takes [ADDRESS:]PORT:GUEST_PORT, not {:?}", text(port))
            })?;
            builder = builder.publish(host, guest_port);
        }
        for share in &self.share {
            builder = crate::share::apply(builder, share, clone)?;
        }
        if let Some(kind) = self.net {
            builder = builder.network(kind.into());
        }
        builder = self.rules.apply(builder);
        if let Some(group) = &self.network {
            builder = builder.group(text(group));
        }
        if let Some(name) = &self.name {
            builder = builder.name(text(name));
        }
        builder = match self.ttl {
            Some(OrNone(Some(ttl))) => builder.time_to_live(ttl),
            Some(OrNone(None)) => builder.without_deadline(),
            None => builder,
        };
        builder = self.secrets.apply(builder)?;
        builder = self.limits.apply(clone, builder);
        if let Some(timeout) = self.idle_suspend {
            builder = builder.idle_suspend(timeout);
        }
        if let Some(directory) = &command.workdir {
            builder = builder.current_dir(directory);
        }
        if let Some(user) = &command.user {
            builder = builder.user(user);
        }
        Ok(if self.no_jail { builder.without_jail() } else { builder })
    }
}

pub(crate) fn parse_published(text: &str) -> Option<(SocketAddrV4, u16)> {
    let (host, guest_port) = text.rsplit_once(':')?;
    let host: SocketAddrV4 = match host.parse() {
        Ok(port) => SocketAddrV4::new(Ipv4Addr::LOCALHOST, port),
        Err(_) => host.parse().ok()?,
    };
    let guest_port = guest_port.parse().ok()?;
    (guest_port != 0).then_some((host, guest_port))
}

/// `NAME@ID`, which never refers to a later sandbox of the same name.
pub(crate) fn reference(sandbox: &Info) -> String {
    format!("{}@{}", sandbox.name, sandbox.id())
}
