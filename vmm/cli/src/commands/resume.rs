//! `calve resume`

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use calve_sandbox::Builder;
use calve_store::units::parse_duration;

use crate::flags::parse_published;
use crate::process::{OWN_PROGRAM, report};
use crate::rule_flags::RuleFlags;
use crate::secret_flags::SecretFlags;
use crate::{progress, share, status};

const FROM_A_STORE: &str = "From a store";

/// Let a suspended sandbox go on
#[derive(clap::Args)]
#[command(after_help = "\
A store is not trusted with this host's ports, directories and private addresses, so --from needs
those again. Secrets must be given again with --from, and after a restart of the host.

Examples:
  calve resume agent
  calve resume agent --from s3://bucket/agent -p 8080:80")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    #[command(flatten)]
    secrets: SecretFlags,
    /// Make it from what `calve suspend --to` pushed there
    #[arg(long, help_heading = FROM_A_STORE, value_name = "URL")]
    from: Option<String>,
    /// Forward a host TCP port to the guest. ADDRESS defaults to 127.0.0.1
    #[arg(short, long, help_heading = FROM_A_STORE, requires = "from")]
    #[arg(value_name = "[ADDRESS:]PORT:GUEST_PORT")]
    publish: Vec<String>,
    /// Mount the host directory HOST where the guest had one, read-only with :ro
    #[arg(long, help_heading = FROM_A_STORE, requires = "from", value_name = "HOST:GUEST[:ro]")]
    share: Vec<OsString>,
    /// Remove the sandbox after this long
    #[arg(long, help_heading = FROM_A_STORE, requires = "from", value_name = "TIME")]
    #[arg(value_parser = parse_duration)]
    ttl: Option<Duration>,
    /// Suspend the sandbox whenever it has been idle for this long
    #[arg(long, help_heading = FROM_A_STORE, requires = "from", value_name = "TIME")]
    #[arg(value_parser = parse_duration)]
    idle_suspend: Option<Duration>,
    /// Run the VMM as your user, confined only by its seccomp filter
    #[arg(long, help_heading = FROM_A_STORE, requires = "from")]
    no_jail: bool,
    #[command(flatten)]
    rules: RuleFlags,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let Some(url) = &args.from else {
        ensure!(args.rules.is_empty(), "rules go with --from; `calve update` changes a sandbox's");
        let sandbox = super::open_sandbox(&args.name)?;
        args.secrets.give_to(&sandbox)?;
        sandbox.resume()?;
        return Ok(status::SUCCESS);
    };
    let mut builder = Builder::from_url(url).resume().name(&args.name).program(OWN_PROGRAM);
    builder = args.rules.apply(builder);
    for port in &args.publish {
        let (host, guest_port) = parse_published(port)
            .with_context(|| format!("--publish takes [ADDRESS:]PORT:GUEST_PORT, not {port:?}"))?;
        builder = builder.publish(host, guest_port);
    }
    builder = args.secrets.apply(builder)?;
    for text in &args.share {
        builder = share::apply(builder, text, None)?;
    }
    if let Some(ttl) = args.ttl {
        builder = builder.time_to_live(ttl);
    }
    if let Some(timeout) = args.idle_suspend {
        builder = builder.idle_suspend(timeout);
    }
    if args.no_jail {
        builder = builder.without_jail();
    }
    let sandbox = progress::show("starting", |set_label| {
        builder.start_with_progress(|report| set_label(progress::label(report)))
    })?;
    sandbox.detach()?.warnings.iter().for_each(report);
    Ok(status::SUCCESS)
}
