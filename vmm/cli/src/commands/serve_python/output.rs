//! Passes a process's output on, and says how the process ended.

use std::time::Instant;

use anyhow::Result;
use calve_sandbox::{Error, ProcessEvent, ProcessEvents};
use serde_json::{Value, json};

use super::call::Call;
use crate::status;

/// Returns the process's status. The outer error is the call's own: it was cancelled, or it is past
/// `give_up`.
pub(super) fn pass_on(
    call: &Call,
    mut events: ProcessEvents,
    give_up: Option<Instant>,
) -> Result<Result<u8>> {
    call.send(json!({"offset": events.offset()}), &[])?;
    loop {
        match events.try_next() {
            Ok(Some(ProcessEvent::Stdout(bytes))) => call.send(json!("stdout"), &bytes)?,
            Ok(Some(ProcessEvent::Stderr(bytes))) => call.send(json!("stderr"), &bytes)?,
            Ok(Some(ProcessEvent::Exit(exit))) => return Ok(status::of_command(Ok(exit))),
            Ok(Some(_)) => {}
            Ok(None) => {
                call.wait_for(&events, events.deadline().into_iter().chain(give_up).min())?
            }
            Err(error) => return Ok(Err(error.into())),
        }
        if give_up.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(Error::TimedOut.into());
        }
    }
}

/// A command's end is a value, even without a status of its own. Only calve's failure is an error.
pub(super) fn outcome(end: Result<u8>) -> Result<Value> {
    let outcome = status::to_json(&end);
    match end {
        Err(error) if outcome["outcome"] == "failed" => Err(error),
        _ => Ok(outcome),
    }
}
