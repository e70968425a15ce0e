//! The probe guest, restored and saved over and over. `tools/check --soak` runs it at full length.

mod census;
mod generations;
mod restores;

use anyhow::{Result, ensure};
use calve_sandbox::Sandbox;

/// Runs a command of the probe guest's, and returns its answer.
fn ask(sandbox: &Sandbox, command: &str) -> Result<u64> {
    let output = sandbox.command(command).output()?;
    ensure!(output.status.success(), "`{command}`: {output:?}");
    let answer = str::from_utf8(&output.stdout)?.trim_end().rsplit("= ").next();
    Ok(u64::from_str_radix(answer.unwrap_or_default(), 16)?)
}
