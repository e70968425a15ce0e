//! Secrets whose values come in the request. No command line has this flag, which `ps` would show.

use std::ffi::OsString;

use anyhow::{Context, Result};
use calve_sandbox::{Builder, Secret};

#[derive(clap::Args)]
pub(super) struct SecretValues {
    /// Three in a row for each secret: its name, its host and its value.
    #[arg(long)]
    secret_part: Vec<OsString>,
}

impl SecretValues {
    pub(super) fn secrets(&self) -> Result<Vec<Secret>> {
        let parse = |parts: &[OsString]| {
            let [name, host, value] =
                <&[_; 3]>::try_from(parts).context("a secret lacks a part")?;
            Ok(Secret::new(&name.to_string_lossy(), &host.to_string_lossy(), value)?)
        };
        self.secret_part.chunks(3).map(parse).collect()
    }

    pub(super) fn apply(&self, builder: Builder) -> Result<Builder> {
        Ok(self.secrets()?.into_iter().fold(builder, Builder::secret))
    }
}
