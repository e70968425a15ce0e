//! The secrets of a builder: its own, and those of the sandbox that it forks or restores.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use calve_protocol::secrets::{Binding, MAX_SECRETS};

use super::roots::RootPaths;
use super::sealed::Vault;
use super::secret::Secret;
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default)]
pub(crate) struct Given {
    pub(crate) own: Vec<Secret>,
    pub(crate) inherited: Inherited,
    /// The roots, which are read once for all copies of the builder.
    roots: Arc<OnceLock<(RootPaths, Arc<str>)>>,
}

/// What a sandbox that exists has.
#[derive(Clone, Debug, Default)]
pub(crate) struct Inherited {
    bindings: Vec<Binding>,
    /// Their values, unless those are lost.
    vault: Option<Vault>,
}

impl Inherited {
    pub(crate) fn open(bindings: &[Binding], sealed: &Path) -> Result<Self> {
        let vault = if bindings.is_empty() { None } else { Vault::open(sealed)? };
        Ok(Self { bindings: bindings.into(), vault })
    }
}

impl Given {
    /// Its own secrets, and the inherited ones that have other names, in order.
    pub(crate) fn gather(&self) -> Result<Option<Vault>> {
        let Inherited { bindings, vault } = &self.inherited;
        let (mut secrets, mut lost) = (self.own.clone(), Vec::new());
        for binding in bindings {
            if self.own.iter().any(|it| it.binding.name == binding.name) {
                continue;
            }
            match vault.iter().flat_map(|it| &it.secrets).find(|it| it.binding == *binding) {
                Some(secret) => secrets.push(secret.clone()),
                None => lost.push(binding),
            }
        }
        if !lost.is_empty() {
            return Err(Error::Config(format!(
                "the sandbox's secrets are kept only until the host restarts; give them again, with \
                 {} on `calve resume`, `start` or `rollback`",
                as_flags(lost)
            )));
        }
        if secrets.len() > MAX_SECRETS {
            return Err(Error::Config(format!("a sandbox has at most {MAX_SECRETS} secrets")));
        }
        if secrets.is_empty() {
            return Ok(None);
        }
        secrets.sort_by(|first, second| first.binding.cmp(&second.binding));
        let inherited = vault.as_ref().filter(|_| secrets.len() > self.own.len());
        let roots = inherited.map_or_else(RootPaths::from_env, |vault| vault.roots.clone());
        Ok(Some(Vault { secrets, roots }))
    }

    /// The certificates at `paths`, as PEM.
    pub(crate) fn load_roots(&self, paths: &RootPaths) -> Result<Arc<str>> {
        if let Some((_, roots)) = self.roots.get().filter(|(loaded, _)| loaded == paths) {
            return Ok(roots.clone());
        }
        let roots: Arc<str> = paths.load()?.into();
        let _ = self.roots.set((paths.clone(), roots.clone()));
        Ok(roots)
    }
}

pub(crate) fn as_flags<'a>(bindings: impl IntoIterator<Item = &'a Binding>) -> String {
    Vec::from_iter(bindings.into_iter().map(|binding| format!("--secret {binding}"))).join(" ")
}
