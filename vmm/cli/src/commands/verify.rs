//! `calve verify`

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use calve_protocol::group::GroupManifest;
use calve_snapshot::chain::Chain;
use calve_snapshot::directory::is_group;
use calve_store::{Cache, Store};
use calve_vm::Snapshot;

use crate::{progress, status, stores};

/// Check a snapshot and its parents against their checksums
#[derive(clap::Args)]
#[command(after_help = "\
The exit status is 1 if anything is damaged. For a URL, calve checks this host's cached copy, if
there is one, and then every chunk in the store.

Examples:
  calve verify py.snap
  calve verify s3://bucket/py:v3")]
pub(super) struct Args {
    /// The snapshot's directory, or its URL in a store: s3://BUCKET/NAME or file:///DIRECTORY/NAME
    snapshot: PathBuf,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    let Err(error) = verify(&args.snapshot) else { return Ok(status::SUCCESS) };
    status::report_error(&error);
    Ok(status::FAILURE)
}

fn verify(snapshot: &Path) -> Result<()> {
    if let Some(url) = stores::as_url(snapshot) {
        return verify_url(url);
    }
    if let Some(entry) = snapshot.canonicalize().ok().filter(|path| Cache::is_entry(path)) {
        return verify_cache_entry(&entry);
    }
    if !is_group(snapshot) {
        return verify_directory(snapshot);
    }
    for member in GroupManifest::open(snapshot)?.members {
        verify_directory(member.open(snapshot)?.directory().path())?;
    }
    Ok(())
}

fn verify_directory(snapshot: &Path) -> Result<()> {
    drop(Snapshot::open(snapshot)?);
    for link in Chain::open(snapshot)?.links {
        progress::show("reading", |_| link.directory.verify())?;
        writeln!(io::stdout(), "{:?} is intact", link.directory.path())?;
    }
    Ok(())
}

fn verify_url(url: &str) -> Result<()> {
    let store = Store::from_env(url.parse()?)?;
    if let Some(entry) = stores::cache()?.find(&store)? {
        verify_cache_entry(&entry)?;
    }
    progress::show_bytes("reading", |progress| calve_store::verify(&store, progress))?;
    Ok(writeln!(io::stdout(), "{url:?} is intact")?)
}

fn verify_cache_entry(path: &Path) -> Result<()> {
    progress::show("reading", |_| Cache::verify(path))?;
    Ok(writeln!(io::stdout(), "{path:?} is intact")?)
}
