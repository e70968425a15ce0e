//! `calve rmi`

use anyhow::Result;
use calve_sandbox::Home;

use crate::process::report;
use crate::status;

/// Remove images, and the layers that no other named image has
#[derive(clap::Args)]
#[command(after_help = "\
Sandboxes and snapshots that came from an image do not need it.

Example:
  calve rmi app:v1 python:3.13-slim")]
pub(super) struct Args {
    /// The names or ids that `calve images` shows
    #[arg(required = true)]
    names: Vec<String>,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let (home, mut status) = (Home::from_env()?, status::SUCCESS);
    for name in &args.names {
        if let Err(error) = home.remove_image(name) {
            report(error);
            status = status::OWN_FAILURE;
        }
    }
    Ok(status)
}
