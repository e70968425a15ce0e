//! `calve attend`, which the library runs for a sandbox that suspends or wakes by itself.

use std::io;

use anyhow::{Context, Result};

use crate::{environment, status};

/// Go into the background, suspend a sandbox when it is idle, and wake it for a connection
#[derive(clap::Args)]
pub(super) struct Args {
    /// The sandbox's name
    name: String,
}

#[allow(unsafe_code)]
pub(super) fn run(args: &Args) -> Result<u8> {
    // SAFETY: The process has opened nothing yet. A pipe that it inherited would never close.
    unsafe { calve_jailer::close_all_but(&[]) }?;
    environment::hide();
    let sandbox = super::open_sandbox(&args.name)?;
    // SAFETY: The process has one thread.
    if unsafe { libc::daemon(0, 0) } != 0 {
        return Err(io::Error::last_os_error()).context("cannot go into the background");
    }
    sandbox.attend()?;
    Ok(status::SUCCESS)
}
