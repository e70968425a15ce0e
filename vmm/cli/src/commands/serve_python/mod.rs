//! `calve serve-python`, which makes the library's calls for one Python process.
//!
//! Standard input is a socket, on which the package sends a new socket for each call. A call has a
//! thread of its own, so a slow reader holds up only its own guest, and closing its socket cancels
//! it. When the Python process ends, this one removes the sandboxes that it owned, and exits.

mod call;
mod files;
mod groups;
mod output;
mod ports;
mod processes;
mod sandbox;
mod secrets;
mod start;

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use calve_protocol::lock;
use calve_sandbox::{Home, Sandbox};
use clap::Parser;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::Value;

use self::call::Call;
use self::start::OWNED;
use super::open_sandbox;
use crate::describe::{self, Filter};
use crate::process::{collect_reports, open_pidfd, raise_open_file_limit};
use crate::{environment, status};

/// Go into the background, and serve the Python package
#[derive(clap::Args)]
pub(super) struct Args {
    /// The id of the Python process
    caller: i32,
}

/// A request is written as a command line, so that its options mean what the flags do.
#[derive(Parser)]
#[command(no_binary_name = true)]
enum Request {
    Create(Box<start::Create>),
    Clone(Box<start::Clones>),
    Job(Box<start::Job>),
    List(Filter),
    SnapshotGroup(groups::Snapshot),
    /// Lets the sandboxes with these ids outlive the Python process.
    Release {
        ids: Vec<String>,
    },
    On {
        reference: String,
        #[command(subcommand)]
        operation: Box<sandbox::Operation>,
    },
}

#[allow(unsafe_code)]
pub(super) fn run(args: &Args) -> Result<u8> {
    environment::hide();
    let (home, caller) = (Home::from_env()?, open_pidfd(args.caller)?);
    let calls = io::stdin().as_fd().try_clone_to_owned()?;
    // As a daemon it survives a signal to the caller's children or its process group.
    // SAFETY: The process has one thread.
    if unsafe { libc::daemon(1, 0) } != 0 {
        return Err(io::Error::last_os_error()).context("cannot go into the background");
    }
    raise_open_file_limit();
    let served = accept_calls(&calls, &caller);

    // The lock is never released, so a sandbox that is still starting ends with this process.
    let owned = lock(&OWNED);
    for reference in owned.values() {
        // It may be gone already, and there is nobody left to tell.
        let _ = home.open(reference).and_then(Sandbox::remove);
    }
    std::mem::forget(owned);
    Sandbox::abandon_copies();
    served.map(|()| status::SUCCESS)
}

/// A child of the caller may hold the socket open, so this watches the caller's pidfd too.
fn accept_calls(calls: &OwnedFd, caller: &impl AsFd) -> Result<()> {
    loop {
        let mut waits = [PollFd::new(calls, PollFlags::IN), PollFd::new(caller, PollFlags::IN)];
        retry_on_intr(|| poll(&mut waits, None))?;
        if !waits[1].revents().is_empty() {
            return Ok(());
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut byte, mut fds) = ([0], RecvAncillaryBuffer::new(&mut space));
        let mut buffers = [IoSliceMut::new(&mut byte)];
        if recvmsg(calls, &mut buffers, &mut fds, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
            return Ok(());
        }
        for message in fds.drain() {
            let RecvAncillaryMessage::ScmRights(sockets) = message else { continue };
            for socket in sockets {
                // Without a thread the socket closes, which fails that call alone.
                let _ = std::thread::Builder::new().spawn(move || serve(&Call::new(socket)));
            }
        }
    }
}

fn serve(call: &Call) {
    let (result, warnings) = collect_reports(|| answer(call));
    call.finish(result, &warnings);
}

fn answer(call: &Call) -> Result<Value> {
    let request = Request::try_parse_from(call.receive_words()?).map_err(|error| {
        let text = error.to_string();
        let line = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        anyhow!(calve_sandbox::Error::Config(line.into()))
    })?;
    match request {
        Request::Create(args) => args.run(call),
        Request::Clone(args) => args.run(call),
        Request::Job(args) => args.run(call),
        Request::SnapshotGroup(args) => args.run(call),
        Request::List(filter) => {
            let all = Home::from_env()?.list()?;
            Ok(all.iter().filter(|it| filter.admits(it)).map(describe::to_json).collect())
        }
        Request::Release { ids } => {
            start::release(&ids);
            Ok(Value::Null)
        }
        Request::On { reference, operation } => operation.run(call, open_sandbox(&reference)?),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_requests_are_consistent() {
        <super::Request as clap::CommandFactory>::command().debug_assert();
    }
}
