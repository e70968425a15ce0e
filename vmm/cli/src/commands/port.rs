//! `calve port`

use std::io::{self, Write};
use std::net::SocketAddrV4;

use anyhow::{Context, Result, bail, ensure};
use calve_sandbox::Sandbox;
use serde_json::Value;

use crate::describe::port_to_json;
use crate::flags::parse_published;
use crate::output::table;
use crate::status;

/// List a sandbox's published ports, or add or remove one
#[derive(clap::Args)]
#[command(after_help = "\
A port needs no network, and gives the guest no way out. A suspended sandbox stays suspended.

Examples:
  calve port web
  curl \"http://$(calve port web 8000)\"
  calve port web --add 0:5432
  calve port web --remove 8080")]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
    /// Print only the host's addresses that lead to this port of the guest's
    #[arg(conflicts_with_all = ["add", "remove"])]
    guest_port: Option<u16>,
    /// Publish a port, and print the host's address. PORT 0 is any that is free
    #[arg(long, value_name = "[ADDRESS:]PORT:GUEST_PORT", conflicts_with = "remove")]
    add: Option<String>,
    /// Stop publishing this port of the host's
    #[arg(long, value_name = "[ADDRESS:]PORT", conflicts_with = "json")]
    remove: Option<String>,
    /// Print the new port as a JSON object, or the list as an array
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let sandbox = super::open_sandbox(&args.name)?;
    if let Some(text) = &args.add {
        let (host, guest_port) = parse_published(text)
            .with_context(|| format!("--add takes [ADDRESS:]PORT:GUEST_PORT, not {text:?}"))?;
        let address = sandbox.publish(host, guest_port)?;
        match args.json {
            true => writeln!(io::stdout(), "{}", port_to_json(&(address, guest_port)))?,
            false => writeln!(io::stdout(), "{address}")?,
        }
    } else if let Some(text) = &args.remove {
        sandbox.unpublish(find(&sandbox, text)?)?;
    } else {
        list(&sandbox, args)?;
    }
    Ok(status::SUCCESS)
}

/// The published address that `text` stands for. It may leave out what need not be told apart.
pub(super) fn find(sandbox: &Sandbox, text: &str) -> Result<SocketAddrV4> {
    let invalid = |message| calve_sandbox::Error::Config(message);
    let Ok(port) = text.parse::<u16>() else {
        let problem = || invalid(format!("a port to remove is [ADDRESS:]PORT, not {text:?}"));
        return Ok(text.parse().map_err(|_| problem())?);
    };
    let (name, published) = (sandbox.name(), sandbox.info().published);
    let mut found = published.iter().map(|&(host, _)| host).filter(|host| host.port() == port);
    match (found.next(), found.next()) {
        (Some(host), None) => Ok(host),
        (None, _) => {
            bail!(invalid(format!("the sandbox {name:?} does not have the host's port {port}")))
        }
        (Some(one), Some(other)) => {
            bail!(invalid(format!(
                "the sandbox {name:?} has both {one} and {other}; give one of those"
            )))
        }
    }
}

fn list(sandbox: &Sandbox, args: &Args) -> Result<()> {
    let mut published = sandbox.info().published;
    if let Some(wanted) = args.guest_port {
        published.retain(|&(_, guest_port)| guest_port == wanted);
        let name = sandbox.name();
        ensure!(
            !published.is_empty(),
            "no port leads to {wanted} in the sandbox {name:?}; `calve port {name} --add 0:{wanted}` \
             adds one"
        );
    }
    if args.json {
        writeln!(io::stdout(), "{}", published.iter().map(port_to_json).collect::<Value>())?;
    } else if args.guest_port.is_some() {
        published.iter().try_for_each(|(host, _)| writeln!(io::stdout(), "{host}"))?;
    } else {
        let mut rows = vec![["HOST", "GUEST"].map(String::from)];
        rows.extend(published.iter().map(|(host, guest)| [host.to_string(), guest.to_string()]));
        table::print(&rows)?;
    }
    Ok(())
}
