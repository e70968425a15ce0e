//! `PUT /serial`: sends the console's output elsewhere, or limits it.

use std::io;
use std::path::PathBuf;

use calve_devices::OutputRules;
use calve_vm::{Console, Purpose};
use serde::Deserialize;

use crate::devices::bodies::Bucket;
use crate::fault::{Fault, Result};
use crate::named_file::NamedFile;
use crate::sink::open_output;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Serial {
    serial_out_path: Option<PathBuf>,
    rate_limiter: Option<Bucket>,
}

impl Serial {
    pub(crate) fn file(&self) -> NamedFile {
        NamedFile::new(Purpose::console(), "serial_out_path", self.serial_out_path.as_ref())
    }

    /// A console that goes to a file has no input, and leaves the standard streams alone.
    pub(crate) fn open(&self, standard: impl FnOnce() -> io::Result<Console>) -> Result<Console> {
        let mut console = match &self.serial_out_path {
            Some(path) => {
                let output = Some(open_output("serial output", path)?.into());
                Console { output, ..Console::default() }
            }
            None => standard().map_err(|error| Fault::cannot("attach the console", error))?,
        };
        console.rules = OutputRules {
            never_waits: self.serial_out_path.is_some(),
            keeps_backlog: self.serial_out_path.is_none(),
            limit: self.rate_limiter.as_ref().and_then(Bucket::config),
        };
        Ok(console)
    }
}
