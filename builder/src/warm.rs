//! Starts an image's command, and waits until it is ready for a snapshot.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use calve_sandbox::{Builder, Error as SandboxError, ProcessEvent, ProcessEvents, Sandbox};

use crate::error::{Error, Result};
use crate::event::{self, Event, Report};

/// How soon each of the two threads sees that the other has finished.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A wait for the ready call cannot be cancelled, so it is made in parts of this length.
const READY_CALL_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Boots a sandbox with the image's command as its main process, and returns it once that has made
/// the ready call. With `ready`, it waits for that line of shell to succeed in the guest instead,
/// and tries it again and again. With neither a command nor `ready`, there is nothing to wait for.
pub fn warm_up(
    builder: &Builder,
    ready: Option<&str>,
    timeout: Option<Duration>,
    report: &mut Report,
) -> Result<Sandbox> {
    let sandbox = builder.start_with_progress(event::of_start(report))?;
    sandbox.info().warnings.iter().for_each(|warning| report(Event::Warning(warning)));
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let main =
        sandbox.image_command([""; 0]).map(|mut command| command.spawn_main()).transpose()?;
    let mut main = main.map(|child| child.into_events());
    if main.is_none() && ready.is_none() {
        return Ok(sandbox);
    }
    let (is_over, mut last_output) = (AtomicBool::new(false), Vec::new());
    let outcome = thread::scope(|scope| {
        let waiter = scope.spawn(|| match ready {
            Some(line) => await_success(&sandbox, line, &is_over, &mut last_output),
            None => await_ready_call(&sandbox, &is_over),
        });
        let mut followed = Ok(());
        while followed.is_ok() && !waiter.is_finished() {
            followed = match deadline {
                Some(deadline) if deadline <= Instant::now() => Err(Error::NotReady),
                _ => follow(&mut main, ready.is_some(), report).map(drop),
            };
        }
        is_over.store(true, Ordering::Relaxed);
        followed.and(waiter.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    if let Err(error) = outcome {
        report(Event::Output(&last_output));
        return Err(error);
    }
    // What it wrote before it was ready belongs to the build. One that never pauses is cut short.
    let end = Instant::now() + MAX_RETRY_DELAY;
    while Instant::now() < end && follow(&mut main, ready.is_some(), report)? {}
    drop(main);
    Ok(sandbox)
}

/// Passes on what the main process does next, and returns whether it did anything for a moment.
/// With `may_exit`, it may leave a daemon and exit with 0.
fn follow(main: &mut Option<ProcessEvents>, may_exit: bool, report: &mut Report) -> Result<bool> {
    let Some(events) = main else {
        thread::sleep(POLL_INTERVAL);
        return Ok(false);
    };
    match events.next(Some(POLL_INTERVAL)) {
        Ok(ProcessEvent::Stdout(bytes) | ProcessEvent::Stderr(bytes)) => {
            report(Event::Output(&bytes))
        }
        Ok(ProcessEvent::Exit(exit)) if may_exit && exit.status.success() => *main = None,
        Ok(ProcessEvent::Exit(exit)) => return Err(Error::EndedEarly(exit)),
        Ok(_) | Err(SandboxError::TimedOut) => return Ok(false),
        Err(error) => return Err(error.into()),
    }
    Ok(true)
}

fn await_ready_call(sandbox: &Sandbox, is_over: &AtomicBool) -> Result<()> {
    while !is_over.load(Ordering::Relaxed) {
        match sandbox.wait_until_ready(Some(READY_CALL_TIMEOUT)) {
            Err(SandboxError::TimedOut) => {}
            // The main process has ended. Its last output and its exit are still on their way.
            Err(SandboxError::Guest(_)) => thread::sleep(POLL_INTERVAL),
            outcome => return Ok(outcome?),
        }
    }
    Err(Error::NotReady)
}

/// `last_output` gets the start of what the last try to end wrote, which may say why it failed.
fn await_success(
    sandbox: &Sandbox,
    line: &str,
    is_over: &AtomicBool,
    last_output: &mut Vec<u8>,
) -> Result<()> {
    const KEPT_LEN: usize = 4096;
    let start = || sandbox.command("/bin/sh").args(["-c", line]).spawn().map(|it| it.into_events());
    let (mut events, mut output, mut delay) = (start()?, Vec::new(), POLL_INTERVAL);
    while !is_over.load(Ordering::Relaxed) {
        match events.next(Some(POLL_INTERVAL)) {
            Ok(ProcessEvent::Stdout(bytes) | ProcessEvent::Stderr(bytes)) => {
                output.extend(bytes.iter().take(KEPT_LEN - output.len()));
            }
            Ok(ProcessEvent::Exit(exit)) if exit.status.success() => return Ok(()),
            Ok(ProcessEvent::Exit(_)) => {
                *last_output = std::mem::take(&mut output);
                thread::sleep(delay);
                (events, delay) = (start()?, MAX_RETRY_DELAY.min(delay * 2));
            }
            Ok(_) | Err(SandboxError::TimedOut) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Err(Error::NotReady)
}
