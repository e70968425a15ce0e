//! Works out the secrets of one start, and what its guest and its network need for them.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use calve_agent::Agent;
use calve_home::Directory;
use calve_protocol::manifest::{Defaults, Manifest, NetworkKind};
use calve_protocol::secrets::{
    Authority, Binding, Confidential, FAMILY_LEN, GuestSecrets, Replacement, SecretFds,
};
use calve_protocol::{Text, random_hex};

use crate::error::{During, from_protocol};
use crate::secrets::guest::{self, Installer};
use crate::secrets::{Vault, keys};
use crate::{Builder, Error, Home, Result};

const OTHER_AUTHORITY: &str = "the guest has a new CA for its secrets, because its snapshot was \
    made with another home's authority.key; its programs that have loaded the old one must be \
    restarted";

/// The secrets of one start. The default is to have none.
#[derive(Default)]
pub(super) struct Provision {
    active: Option<Active>,
    /// The placeholders, and the variables that name the CA.
    pub(super) variables: Vec<(Text, Text)>,
    pub(super) warnings: Vec<String>,
}

struct Active {
    vault: Vault,
    fds: SecretFds,
    roots: Arc<str>,
    /// The CA's certificate, unless the guest's files are as they should be.
    new_certificate: Option<String>,
}

impl Provision {
    /// Notes the secrets and their variables in `manifest`, which is a snapshot's if `is_restore`.
    pub(super) fn new(
        builder: &Builder,
        home: &Home,
        manifest: &mut Manifest,
        is_restore: bool,
    ) -> Result<Self> {
        let mut provision = Self::default();
        let earlier_names = manifest.secrets.as_mut().map(|it| std::mem::take(&mut it.names));
        if manifest.network != NetworkKind::User {
            return match builder.secrets.own.is_empty() {
                true => Ok(provision),
                false => Err(Error::Config("a secret needs the user network (--net user)".into())),
            };
        }
        let vault = builder.secrets.gather()?;
        let secrets = vault.as_ref().map_or(&[][..], |vault| &vault.secrets);
        let mut lacking = earlier_names.unwrap_or_default();
        lacking.retain(|name| secrets.iter().all(|it| it.binding.name != *name));
        if !lacking.is_empty() {
            let flags = Vec::from_iter(lacking.iter().map(|name| format!("--secret {name}@HOST")));
            let message = format!(
                "a snapshot does not hold its sandbox's secrets; give them again, with {}",
                flags.join(" ")
            );
            if builder.resumes {
                return Err(Error::Config(message));
            }
            provision.warnings.push(message);
        }
        if let Some(vault) = vault {
            provision.activate(vault, builder, home, manifest, is_restore)?;
        }
        Ok(provision)
    }

    fn activate(
        &mut self,
        vault: Vault,
        builder: &Builder,
        home: &Home,
        manifest: &mut Manifest,
        is_restore: bool,
    ) -> Result<()> {
        let earlier = manifest.secrets.take();
        let (family, mut bundles) = match &earlier {
            Some(earlier) => (earlier.family.clone(), earlier.bundles.clone()),
            None => (random_hex(FAMILY_LEN).map_err(from_protocol)?, Vec::new()),
        };
        guest::add_named_bundles(&mut bundles, &manifest.defaults);
        // This makes the home's directory.
        home.registry()?;
        let authority = Authority::derive(&keys::home_key(&home.state)?, &family);
        let mut names = Vec::from_iter(vault.secrets.iter().map(|it| it.binding.name.clone()));
        names.dedup();
        let state = GuestSecrets { family, authority: authority.fingerprint(), names, bundles };
        check_names(&state, &builder.defaults)?;

        let installed = earlier.filter(|_| is_restore);
        if installed.as_ref().is_some_and(|it| it.authority != state.authority) {
            self.warnings.push(OTHER_AUTHORITY.into());
        }
        let is_current = installed
            .is_some_and(|it| it.authority == state.authority && it.bundles == state.bundles);
        let certificate = (!is_current).then(|| authority.certificate().map_err(io::Error::other));
        let new_certificate = certificate.transpose().during(|| "make the sandbox's CA")?;

        self.variables = guest::variables();
        for name in &state.names {
            self.variables.push((Text::new(name), Text::new(state.placeholder(name))));
        }
        let variables = Defaults { env: self.variables.clone(), ..Defaults::default() };
        manifest.defaults = manifest.defaults.with(&variables);

        let replacements = vault.secrets.iter().map(|secret| Replacement {
            binding: secret.binding.clone(),
            placeholder: state.placeholder(&secret.binding.name),
            value: secret.value.clone(),
        });
        let confidential = Confidential { authority, replacements: replacements.collect() };
        let roots = builder.secrets.load_roots(&vault.roots)?;
        let fds = SecretFds::new(&confidential, &roots).during(|| "pass the secrets on")?;
        manifest.secrets = Some(state);
        self.active = Some(Active { vault, fds, roots, new_certificate });
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.active.is_none()
    }

    pub(super) fn bindings(&self) -> Vec<Binding> {
        self.active.iter().flat_map(|it| &it.vault.secrets).map(|it| it.binding.clone()).collect()
    }

    pub(super) fn fds(&self) -> Option<SecretFds> {
        self.active.as_ref().map(|active| active.fds.clone())
    }

    /// Gives the guest the CA, unless it has it.
    pub(super) fn set_up_guest(
        &self,
        agent: &Agent,
        manifest: &Manifest,
        deadline: Option<Instant>,
    ) -> calve_agent::Result<()> {
        match (&self.active, &manifest.secrets) {
            (Some(Active { new_certificate: Some(certificate), roots, .. }), Some(state)) => {
                let installer = Installer { agent, shares: &manifest.shares, deadline };
                installer.install(certificate, &state.bundles, roots)
            }
            _ => Ok(()),
        }
    }

    /// Seals the secrets in a new sandbox's directory. It runs even if that fails, so the result is
    /// a warning.
    pub(super) fn keep_in(&self, directory: &Directory) -> Option<String> {
        let error = self.active.as_ref()?.vault.seal(&directory.file(Directory::SECRETS)).err()?;
        Some(error.to_string())
    }
}

/// Refuses a secret whose variable would have two values.
fn check_names(state: &GuestSecrets, given: &Defaults) -> Result<()> {
    for name in &state.names {
        if guest::VARIABLES.contains(&name.as_str()) {
            return Err(Error::Config(format!(
                "{name} names the sandbox's CA, and cannot be a secret"
            )));
        }
        let (variable, placeholder) = (Text::new(name), Text::new(state.placeholder(name)));
        if given.env.iter().any(|(other, value)| *other == variable && *value != placeholder) {
            return Err(Error::Config(format!(
                "{name} is both a secret and given with --env, which would show it to the guest"
            )));
        }
    }
    Ok(())
}
