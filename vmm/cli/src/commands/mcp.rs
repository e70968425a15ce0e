//! `calve mcp`

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use calve_sandbox::{Builder, Home};
use calve_store::units::parse_mib;

use crate::flags::NetworkKind;
use crate::process::OWN_PROGRAM;
use crate::rule_flags::RuleFlags;
use crate::{environment, help, share, status, stores};

/// Give an AI agent sandboxes as tools, over the Model Context Protocol
#[derive(clap::Args)]
#[command(after_help = "\
An MCP client starts this command, and talks to it on standard input and output. The tools run
commands and Python, read and write files, take checkpoints, roll back and fork. The first sandbox
starts when a tool needs it, and all of them end with the command.

Examples:
  calve mcp py.snap
  calve mcp --image python:3.13-slim --net user --allow pypi.org,files.pythonhosted.org")]
pub(super) struct Args {
    /// The snapshot to clone: its directory, or its URL in a store
    #[arg(required_unless_present = "image")]
    snapshot: Option<PathBuf>,
    /// Boot this image instead
    #[arg(long, value_name = "IMAGE", conflicts_with = "snapshot")]
    image: Option<String>,
    /// Its kernel [default: the one that `calve run` boots]
    #[arg(long, value_name = "FILE", conflicts_with = "snapshot")]
    kernel: Option<PathBuf>,
    /// Its RAM [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = parse_mib, conflicts_with = "snapshot")]
    mem: Option<u64>,
    /// The most sandboxes at once, with the forks
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    max_sandboxes: u16,
    /// The kind of network [default: none, or the snapshot's kind]
    #[arg(long, help_heading = help::CONNECTIONS, value_name = "KIND")]
    net: Option<NetworkKind>,
    #[command(flatten)]
    rules: RuleFlags,
    /// Mount the host directory or file HOST at the path GUEST, read-only with :ro
    #[arg(short = 'v', long, help_heading = help::CONNECTIONS, value_name = "HOST:GUEST[:ro]")]
    share: Vec<OsString>,
}

pub(super) fn run(args: Args) -> Result<u8> {
    environment::hide();
    let snapshot = args.snapshot.unwrap_or_default();
    let mut builder = match (args.image, stores::as_url(&snapshot)) {
        (Some(image), _) => Builder::from_image(image),
        (None, Some(url)) => Builder::from_url(url),
        (None, None) => Builder::from_snapshot(&snapshot),
    };
    builder = args.rules.apply(builder.home(Home::from_env()?.program(OWN_PROGRAM)));
    if let Some(kernel) = args.kernel {
        builder = builder.kernel(kernel);
    }
    if let Some(mib) = args.mem {
        builder = builder.memory_mib(mib);
    }
    if let Some(kind) = args.net {
        builder = builder.network(kind.into());
    }
    for text in &args.share {
        builder = share::apply(builder, text, None)?;
    }
    // A mistake then shows where the user sees it, and not in the model's first call.
    builder.prepare(|_| {})?;
    calve_server::mcp::serve(builder, args.max_sandboxes.into())?;
    Ok(status::SUCCESS)
}
