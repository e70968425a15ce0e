//! A process's start, output and end, as the messages of a stream.

use std::os::unix::process::ExitStatusExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use calve_sandbox::{ProcessEvent, ProcessEvents, ProcessExit};
use serde_json::{Value, json};

use super::connect::{Rest, deadline_exceeded};

const KEEPALIVE: &str = r#"{"event":{"keepalive":{}}}"#;

/// The process runs on if the stream ends first.
pub(super) fn relay(pid: u32, has_terminal: bool, mut events: ProcessEvents) -> Rest {
    Box::new(move |outbox| {
        outbox.send(&json!({"event": {"start": {"pid": pid}}}).to_string())?;
        loop {
            let (stream, bytes) = match outbox
                .wait_for(KEEPALIVE, |timeout| events.next(timeout))?
            {
                ProcessEvent::Stdout(bytes) if has_terminal => ("pty", bytes),
                ProcessEvent::Stdout(bytes) => ("stdout", bytes),
                ProcessEvent::Stderr(bytes) => ("stderr", bytes),
                // An SDK with no clock of its own would report an exit code.
                ProcessEvent::Exit(exit) if exit.has_timed_out => return Err(deadline_exceeded()),
                ProcessEvent::Exit(exit) => {
                    return outbox.send(&json!({"event": {"end": describe(exit)}}).to_string());
                }
                _ => continue,
            };
            let data = BASE64_STANDARD.encode(bytes);
            outbox.send(&format!(r#"{{"event":{{"data":{{"{stream}":"{data}"}}}}}}"#))?;
        }
    })
}

fn describe(exit: ProcessExit) -> Value {
    let mut status = match (exit.status.code(), exit.status.signal().unwrap_or_default()) {
        (Some(code), _) => format!("exit status {code}"),
        (None, 9) => "signal: killed".into(),
        (None, 15) => "signal: terminated".into(),
        (None, signal) => format!("signal: {signal}"),
    };
    if exit.is_out_of_memory {
        status += " (the sandbox ran out of memory)";
    }
    let code = exit.status.code();
    let mut end =
        json!({"exitCode": code.unwrap_or(-1), "exited": code.is_some(), "status": status});
    if !exit.status.success() {
        end["error"] = status.into();
    }
    end
}
