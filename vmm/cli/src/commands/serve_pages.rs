//! The page server's process. Its standard input is its socket, and its standard output its lock.

use std::path::PathBuf;

use anyhow::{Context, Result};
use calve_store::{Cache, Location, Store};

use crate::process::raise_open_file_limit;
use crate::{environment, status};

#[derive(clap::Args)]
pub(super) struct Args {
    url: Location,
    /// The snapshot's directory in the cache
    directory: PathBuf,
}

#[allow(unsafe_code)]
pub(super) fn run(args: &Args) -> Result<u8> {
    // SAFETY: The process has opened nothing yet.
    unsafe { calve_jailer::close_all_but(&[]) }?;
    environment::hide();
    // It may serve other commands' clones, so a signal from this one's terminal is not for it.
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"calve:pages");
    raise_open_file_limit();
    let listener = rustix::stdio::stdin().try_clone_to_owned()?.into();
    // Not the environment's cache, because a library's caller can choose another home.
    let cache = args.directory.parent().context("the snapshot's directory is not in a cache")?;
    let (store, cache) = (Store::from_env(args.url.clone())?, Cache::from_env(cache.into())?);
    calve_store::serve(listener, &args.directory, store, &cache)?;
    Ok(status::SUCCESS)
}
