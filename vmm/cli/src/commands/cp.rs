//! `calve cp`

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail};

use super::open_sandbox;
use crate::{progress, signals, status};

/// Copy a file or a directory into or out of a sandbox
#[derive(clap::Args)]
#[command(after_help = "\
Exactly one of the two paths is in a sandbox. A relative path there starts from the sandbox's
--workdir, and new files belong to its --user. A file that is replaced keeps its mode.
If a host path contains a colon, write it as ./a:b. The sandbox may be suspended, or have stopped.

Examples:
  calve cp w7:/out/result.json .
  calve cp ./data warm:/srv")]
pub(super) struct Args {
    /// What to copy: PATH on the host, or SANDBOX:PATH
    from: OsString,
    /// Where to copy it: SANDBOX:PATH, or PATH on the host. If it is a directory, the copy goes
    /// inside
    to: OsString,
}

pub(super) fn run(Args { from, to }: &Args) -> Result<u8> {
    // Before any other thread, so that they all inherit the mask.
    let next_signal = signals::take_over(&[libc::SIGHUP, libc::SIGINT, libc::SIGTERM]);
    std::thread::Builder::new().spawn(move || {
        let signal = next_signal();
        calve_sandbox::Sandbox::abandon_copies();
        signals::die_of(signal)
    })?;
    progress::show("copying", |_| {
        match (in_sandbox(from), in_sandbox(to)) {
            (Some((name, guest)), None) => {
                open_sandbox(name)?.with_files(|it| it.copy_out(guest, to))?
            }
            (None, Some((name, guest))) => {
                open_sandbox(name)?.with_files(|it| it.copy_in(from, guest))?
            }
            _ => bail!("exactly one of the two paths must be SANDBOX:PATH"),
        }
        Ok(status::SUCCESS)
    })
}

fn in_sandbox(text: &OsStr) -> Option<(&str, &OsStr)> {
    let (name, path) =
        text.as_bytes().split_at(text.as_bytes().iter().position(|&byte| byte == b':')?);
    let name = str::from_utf8(name).ok().filter(|name| !name.is_empty() && !name.contains('/'))?;
    Some((name, OsStr::from_bytes(&path[1..])))
}
