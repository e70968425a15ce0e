//! `calve pool`

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use calve_sandbox::{Builder, Pool};

use crate::flags::NetworkKind;
use crate::process::{OWN_PROGRAM, raise_open_file_limit, report};
use crate::rule_flags::RuleFlags;
use crate::{environment, progress, signals, status, stores};

static IS_CLOSING: AtomicBool = AtomicBool::new(false);

/// Keep clones of a snapshot restored and jailed, for `calve clone` to take
#[derive(clap::Args)]
#[command(after_help = "\
It runs until it is interrupted, and prints `ready` each time that it has become full.
A `calve clone` of the snapshot takes a clone if it has the same --net, rules, proxy and --no-jail,
and no limit, --share, --secret or debugging flag. Otherwise, or if the pool is empty, it starts
one cold.

Example:
  calve pool py.snap -n 8 &
  calve clone py.snap -- python3 job.py")]
pub(super) struct Args {
    /// The snapshot's directory, or its URL in a store
    snapshot: PathBuf,
    /// The number of clones to keep ready
    #[arg(short = 'n', long, value_name = "N", default_value_t = 4)]
    clones: usize,
    /// Prefetch the working set of the clones with this --job [default: that of the last job to run]
    #[arg(long, value_name = "NAME")]
    job: Option<OsString>,
    /// The kind of network [default: the snapshot's kind]
    #[arg(long, value_name = "KIND")]
    net: Option<NetworkKind>,
    /// Run the VMMs as your user, confined only by their seccomp filters
    #[arg(long)]
    no_jail: bool,
    #[command(flatten)]
    rules: RuleFlags,
}

pub(super) fn run(args: &Args) -> Result<u8> {
    environment::hide();
    let mut builder = match stores::as_url(&args.snapshot) {
        Some(url) => Builder::from_url(url).without_streaming(),
        None => Builder::from_snapshot(&args.snapshot),
    }
    .program(OWN_PROGRAM);
    if let Some(name) = &args.job {
        builder = builder.job(name);
    }
    if let Some(kind) = args.net {
        builder = builder.network(kind.into());
    }
    builder = args.rules.apply(builder);
    if args.no_jail {
        builder = builder.without_jail();
    }
    progress::show("pulling", |set_label| builder.prepare(|it| set_label(progress::label(it))))?;
    raise_open_file_limit();

    // Before any thread starts, so that none of them takes the signal.
    let next_signal = signals::take_over(&[libc::SIGHUP, libc::SIGINT, libc::SIGTERM]);
    let pool = Arc::new(Pool::start(&builder, args.clones)?);
    let watched = pool.clone();
    std::thread::Builder::new()
        .spawn(move || announce(&watched))
        .context("cannot start a thread")?;
    next_signal();
    IS_CLOSING.store(true, Ordering::Relaxed);
    pool.close();
    Ok(status::SUCCESS)
}

fn announce(pool: &Pool) {
    loop {
        match pool.wait_until_full() {
            // The pool is of use even if nobody reads this.
            Ok(()) => drop(super::print_result("ready", None)),
            Err(_) if IS_CLOSING.load(Ordering::Relaxed) => return,
            Err(error) => report(format_args!("cannot refill the pool: {error}")),
        }
        pool.wait_until_taken(Duration::MAX);
    }
}
