//! How the time of `calve ps` and `calve stats` grows with the number of sandboxes.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use calve_sandbox::Builder;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;

use crate::report::Unit;
use crate::sandbox::{configure, home, template};
use crate::subject::Subject;

/// Times both with a tenth of `crowd` sandboxes, and with all. With `--json`, `stats` does not wait
/// out an interval, which would hide its growth.
pub(crate) fn measure(calve: &mut Subject, crowd: u32, rounds: u32) -> Result<()> {
    // Each sandbox takes two fds here, and the usual soft limit is 1024.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let snapshot = template(calve)?;
    let builder = configure(calve, Builder::from_snapshot(snapshot))?;
    let mut sandboxes = Vec::new();
    for count in [(crowd as usize).div_ceil(10), crowd as usize] {
        while sandboxes.len() < count {
            sandboxes.push(builder.start()?);
        }
        Subject::settle();
        for name in ["ps", "stats"] {
            for _ in 0..rounds {
                let mut command = Command::new(&calve.vmm);
                command.args([name, "--json"]).env("CALVE_HOME", home(calve));
                let start = Instant::now();
                let output = command.output()?;
                let millis = start.elapsed().as_secs_f64() * 1e3;
                ensure!(output.status.success(), "{command:?} gave {output:?}");
                let listed = serde_json::from_slice::<Vec<Value>>(&output.stdout)?.len();
                ensure!(listed == count, "`{name}` listed {listed} of {count} sandboxes");
                calve.samples.add(&format!("{name} with {count} sandboxes"), Unit::Millis, millis);
            }
        }
    }
    Ok(())
}
