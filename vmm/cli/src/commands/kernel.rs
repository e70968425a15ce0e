//! `calve kernel`

use anyhow::Result;
use calve_sandbox::{Home, Phase, Progress};

use crate::process::{OWN_PROGRAM, report};
use crate::{progress, status};

/// Get a guest kernel, or show the default one
#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Download Debian's kernel for cloud guests into calve's cache, and print its path
    #[command(after_help = "\
calve's wheel and its release archive have a kernel of their own, and do not need this.

Example:
  calve kernel install && calve run --image python:3.13-slim -- python -V")]
    Install {
        /// The Debian archive to download from, over HTTPS [default: Debian's own]
        #[arg(long, value_name = "URL")]
        mirror: Option<String>,
    },
    /// Print the path of the kernel that `calve run` boots by default
    #[command(after_help = "Example:\n  calve run --kernel \"$(calve kernel path)\" -- uname -r")]
    Path,
}

pub(super) fn run(command: &Command) -> Result<u8> {
    let home = Home::from_env()?.program(OWN_PROGRAM);
    let kernel = match command {
        Command::Install { mirror } => progress::show("reading Debian's index", |set_label| {
            home.install_kernel(mirror.as_deref(), |progress| set_label(label(progress)))
        })?,
        Command::Path => home.default_kernel()?,
    };
    let default = home.default_kernel()?;
    if default != kernel {
        report(format_args!("{default:?} stays the default; name this one with --kernel"));
    }
    super::print_result(&kernel.to_string_lossy(), None)?;
    Ok(status::SUCCESS)
}

fn label(Progress { phase, done_bytes, total_bytes, .. }: Progress) -> String {
    let activity = if phase == Phase::Downloading { "downloading" } else { "unpacking" };
    let [done, total] = [done_bytes, total_bytes].map(|bytes| bytes.div_ceil(1 << 20) as u32);
    format!("{activity} {} MiB", progress::bar(done, 0, total.max(1)))
}
