//! The RPCs that watch a directory, as a stream or by polling.

use std::time::Duration;

use calve_protocol::lock;
use calve_sandbox::{Change, ChangeKind, Error};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{Call, Rest};
use super::filesystem::describe;
use crate::fault::{Kind, Result};
use crate::sandboxes::{Entry, Watch};

/// The rest wait for the next poll.
const MAX_EVENTS_IN_POLL: usize = 10_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct NewWatch {
    path: String,
    recursive: bool,
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Watcher {
    watcher_id: String,
}

fn open(call: &Call, request: &NewWatch) -> Result<Watch> {
    let account = call.account()?;
    let directory = account.resolve(&request.path)?;
    let watcher = account.files(&call.entry.sandbox).watch(&directory, request.recursive)?;
    Ok(Watch { watcher, directory, describes_entries: request.include_entry })
}

fn event(entry: &Entry, watch: &Watch, change: &Change) -> Result<Value> {
    let (kind, still_exists) = match change.kind {
        ChangeKind::Created | ChangeKind::MovedTo => ("CREATE", true),
        ChangeKind::Modified => ("WRITE", true),
        ChangeKind::Attributes => ("CHMOD", true),
        ChangeKind::Removed => ("REMOVE", false),
        ChangeKind::MovedFrom => ("RENAME", false),
        _ => return Err(Kind::Internal.because("changes came too fast, and some were lost")),
    };
    let name = change.path.to_string_lossy();
    let name = if name.is_empty() { "." } else { &name };
    let mut event = json!({"name": name, "type": format!("EVENT_TYPE_{kind}")});
    if watch.describes_entries
        && still_exists
        && let Ok(found) = entry.sandbox.files().stat(watch.directory.join(&change.path))
    {
        event["entry"] = describe(&found);
    }
    Ok(event)
}

pub(super) fn stream(call: &mut Call) -> Result<Rest> {
    let request = call.receive_one()?;
    let (mut watch, entry) = (open(call, &request)?, call.entry.clone());
    Ok(Box::new(move |outbox| {
        outbox.send(r#"{"start":{}}"#)?;
        while let Some(change) =
            outbox.wait_for(r#"{"keepalive":{}}"#, |it| watch.watcher.next(it))?
        {
            outbox.send(&json!({"filesystem": event(&entry, &watch, &change)?}).to_string())?;
        }
        Ok(())
    }))
}

pub(super) fn create(call: &Call, request: NewWatch) -> Result<Value> {
    Ok(json!({"watcherId": call.entry.watches.add(open(call, &request)?)}))
}

pub(super) fn poll(call: &Call, Watcher { watcher_id }: Watcher) -> Result<Value> {
    let watch = call.entry.watches.get(&watcher_id)?;
    let (mut watch, mut events) = (lock(&watch), Vec::new());
    while events.len() < MAX_EVENTS_IN_POLL {
        match watch.watcher.next(Some(Duration::ZERO)) {
            Ok(None) | Err(Error::TimedOut) => break,
            change => events.extend(change?.map(|it| event(&call.entry, &watch, &it)).transpose()?),
        }
    }
    Ok(json!({"events": events}))
}

pub(super) fn remove(call: &Call, Watcher { watcher_id }: Watcher) -> Result<Value> {
    call.entry.watches.remove(&watcher_id);
    Ok(json!({}))
}
