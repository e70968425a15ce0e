//! `calve rm`

use anyhow::Result;
use calve_sandbox::{Group, Home, Sandbox};

use crate::process::report;
use crate::status;

/// Stop sandboxes, and remove them with their disks and logs
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  calve rm w7 w8\n  calve rm --group shop\n  calve rm --all")]
pub(super) struct Args {
    /// The names of the sandboxes
    #[arg(required_unless_present_any = ["all", "wait"])]
    names: Vec<String>,
    /// The names are those of groups; remove all their members
    #[arg(long, requires = "names", conflicts_with = "all")]
    group: bool,
    /// Remove every sandbox that `calve ps` lists
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// Succeed even if a sandbox does not exist
    #[arg(short, long)]
    force: bool,
    /// Also wait until the host has freed all that removed sandboxes held, such as their open files
    #[arg(long)]
    wait: bool,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let home = Home::from_env()?;
    let names = if args.all {
        // With their ids, because a new sandbox may take a name before its turn comes.
        home.list()?.iter().map(crate::flags::reference).collect()
    } else {
        args.names.clone()
    };
    let mut status = status::SUCCESS;
    for name in &names {
        let removed = match args.group {
            true => home.open_group(name).and_then(Group::remove),
            false => home.open(name).and_then(Sandbox::remove),
        };
        match removed {
            Ok(()) => {}
            Err(calve_sandbox::Error::NotFound(_)) if args.all || args.force => {}
            Err(error) => {
                report(error);
                status = status::OWN_FAILURE;
            }
        }
    }
    if args.wait {
        home.wait_for_teardown()?;
    }
    Ok(status)
}
