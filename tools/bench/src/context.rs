//! How the time of `calve build` grows with the number of files in its context.

use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::subject::Subject;

const FILES_IN_DIRECTORY: usize = 100;

/// Times a Dockerfile that only copies its context, from an empty cache and then with no change.
pub(crate) fn measure(calve: &mut Subject, rounds: u32) -> Result<()> {
    let (context, home) = (calve.path("context"), calve.path("build-home"));
    for count in [20_000, 200_000] {
        for index in 0..count {
            let directory = context.join((index / FILES_IN_DIRECTORY).to_string());
            fs::create_dir_all(&directory)?;
            fs::write(directory.join(index.to_string()), format!("file {index}\n"))?;
        }
        fs::write(context.join("Dockerfile"), "FROM scratch\nCOPY . /app\n")?;
        for _ in 0..rounds {
            for name in ["build", "rebuild"] {
                let mut command = Command::new(&calve.vmm);
                command.arg("build").arg(&context).env("CALVE_HOME", &home);
                Subject::settle();
                let start = Instant::now();
                let output = command.output()?;
                calve.record_time(&format!("{name} with {count} files"), start);
                ensure!(output.status.success(), "{command:?} gave {output:?}");
            }
            fs::remove_dir_all(&home)?;
        }
        fs::remove_dir_all(&context)?;
    }
    Ok(())
}
