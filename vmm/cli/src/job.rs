//! Names the work that a command line gives its clones, so that calve can learn its working set.

use std::ffi::{OsStr, OsString};

use calve_sandbox::Builder;

use crate::help;

#[derive(clap::Args)]
pub(crate) struct JobFlag {
    /// Learn and prefetch one working set for all clones with this name [default: one for each command and --input]
    #[arg(long, help_heading = help::CLONES, value_name = "NAME")]
    pub(crate) job: Option<OsString>,
}

impl JobFlag {
    /// `input` still has its `{i}`, so that the clones of one command line are one job.
    pub(crate) fn apply(
        &self,
        argv: &[OsString],
        input: Option<&str>,
        builder: Builder,
    ) -> Builder {
        if let Some(name) = &self.job {
            return builder.job(name);
        }
        // No name on a command line can hold a NUL.
        let mut name = OsString::from(format!("\0{}", argv.len()));
        for part in argv.iter().map(OsString::as_os_str).chain(input.map(OsStr::new)) {
            name.extend([OsStr::new("\0"), part]);
        }
        builder.job(name)
    }
}
