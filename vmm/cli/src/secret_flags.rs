//! `--secret`

use anyhow::Result;
use calve_sandbox::{Builder, Sandbox, Secret};

use crate::{environment, help};

#[derive(clap::Args)]
pub(crate) struct SecretFlags {
    /// Give the guest a placeholder in the variable NAME, and put your own value of NAME in its place in HTTPS headers to HOST
    #[arg(long, help_heading = help::CONNECTIONS, value_name = "NAME@HOST", value_parser = note)]
    secret: Vec<String>,
}

/// The flags are parsed before any thread starts. They are checked later, where an error need not
/// quote one.
fn note(text: &str) -> Result<String> {
    environment::hide();
    Ok(text.into())
}

impl SecretFlags {
    pub(crate) fn is_empty(&self) -> bool {
        self.secret.is_empty()
    }

    pub(crate) fn secrets(&self) -> Result<Vec<Secret>> {
        let read = |text: &String| {
            let usage = || calve_sandbox::Error::Config("--secret takes NAME@HOST".into());
            let (name, host) = text.split_once('@').ok_or_else(usage)?;
            Ok(Secret::from_env(name, host)?)
        };
        self.secret.iter().map(read).collect()
    }

    pub(crate) fn apply(&self, builder: Builder) -> Result<Builder> {
        Ok(self.secrets()?.into_iter().fold(builder, Builder::secret))
    }

    /// Gives a sandbox its secrets again, for a command that gives it a new VM.
    pub(crate) fn give_to(&self, sandbox: &Sandbox) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        Ok(sandbox.give_secrets(self.secrets()?)?)
    }
}
