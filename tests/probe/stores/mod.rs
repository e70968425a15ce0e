//! Snapshots in buckets and directories: `push`, `pull`, and clones that stream.

mod bucket;
mod cache;
mod cleaning;
mod directory;
mod disks;
mod library;
mod lifecycle;
mod streaming;

use calve_probe::Arena;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

/// How much of the arena the guests here use.
const USED_MIB: u64 = 16;

/// A workspace with a snapshot `snap` whose arena does not compress, and its `sum 16`.
fn workspace_with_snapshot() -> Result<(Workspace, String)> {
    let workspace = Workspace::with_probe()?;
    workspace.sh("calve run -d --name $TAG --kernel probe --mem 48M
        calve exec $TAG -- scramble 16 1; calve exec $TAG -- stamp 16 7
        calve snapshot $TAG -o snap; calve rm $TAG")?;
    Ok((workspace, sum_after(&[])))
}

/// What `sum 16` prints after these further `stamp` commands.
fn sum_after(stamps: &[(u64, u64)]) -> String {
    let mut arena = Arena::default();
    [(USED_MIB, 7)].iter().chain(stamps).for_each(|&(mib, value)| arena.stamp(mib, value));
    format!("= {:x}", arena.sum(USED_MIB))
}

/// The key of the last chunk of that arena, which only a command that reads all of it needs.
fn last_chunk(workspace: &Workspace) -> Result<String> {
    let hash =
        workspace.sh("dd if=snap/memory bs=256K skip=127 count=1 status=none | sha256sum")?;
    Ok(format!("calve-chunks/{}/{}", &hash[..2], &hash[..64]))
}

/// The one page server that this workspace's commands have started, if it is running.
fn page_server(workspace: &Workspace) -> Result<Option<Process>> {
    let is_one = |it: &Process| it.read("cmdline").is_ok_and(|it| it.contains("\0serve-pages\0"));
    let mut servers: Vec<_> =
        workspace.processes()?.into_iter().map(Process::of).filter(is_one).collect();
    assert!(servers.len() <= 1, "{servers:?}");
    Ok(servers.pop())
}

/// Waits until a detached sandbox has stopped, and returns why it did.
fn await_stop(workspace: &Workspace, name: &str) -> Result<String> {
    let mut reason = Value::Null;
    eventually("the sandbox has stopped", || {
        reason = workspace.info(name)?["reason"].take();
        Ok(!reason.is_null())
    })?;
    Ok(reason.to_string())
}
