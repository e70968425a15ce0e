//! Gives a sandbox that has no VM the values of its secrets, for its next one.

use calve_home::Directory;

use crate::secrets::{RootPaths, Secret, Vault, as_flags};
use crate::{Error, Result, Sandbox};

impl Sandbox {
    /// Gives a sandbox that is suspended or has stopped the values of its secrets: new ones, or the
    /// same after a restart of the host. Each must have a name and a host that the sandbox has.
    pub fn give_secrets(&self, secrets: impl IntoIterator<Item = Secret>) -> Result<()> {
        let given = Vec::from_iter(secrets);
        if given.is_empty() {
            return Ok(());
        }
        let transition = self.transition()?;
        let (name, bindings) = (transition.name(), &transition.record.info.settings.secrets);
        if let Some(other) = given.iter().find(|it| !bindings.contains(&it.binding)) {
            let had = if bindings.is_empty() { "none".into() } else { as_flags(bindings) };
            return Err(Error::Config(format!(
                "the sandbox {name:?} has no secret {}; it was started with {had}",
                other.binding
            )));
        }
        let file = self.connection.directory.file(Directory::SECRETS);
        let mut secrets = Vault::open(&file)?.map(|vault| vault.secrets).unwrap_or_default();
        if transition.is_running() {
            // Then a script can resume with its secrets, whether or not that is needed.
            if given.iter().all(|new| secrets.iter().any(|old| old.is_same_as(new))) {
                return Ok(());
            }
            return Err(Error::Config(format!(
                "the sandbox {name:?} is running; suspend it to give it other values"
            )));
        }
        for new in given {
            secrets.retain(|old| old.binding != new.binding);
            secrets.push(new);
        }
        Vault { secrets, roots: RootPaths::from_env() }.seal(&file)
    }
}
