//! The account that a request chooses in the guest, and the paths that depend on it.

use std::path::{Path, PathBuf};

use calve_sandbox::{Files, Sandbox};

use crate::fault::{Kind, Result, invalid};
use crate::sandboxes::Entry;
use crate::templates::find_home;

const MAX_PATH_LEN: usize = 4096;

pub(super) struct Account {
    pub(super) user: String,
    home: PathBuf,
    workdir: Option<PathBuf>,
}

impl Account {
    /// Without a name, it is the template's.
    pub(super) fn find(entry: &Entry, name: Option<&str>) -> Result<Self> {
        let profile = &entry.record().terms.profile;
        let (user, home) = match name.filter(|name| !name.is_empty() && *name != profile.user) {
            None => (profile.user.clone(), profile.home.clone()),
            Some(name) => {
                let unknown = || {
                    Kind::Unauthenticated.because(format!("the sandbox has no account {name:?}"))
                };
                (name.into(), find_home(&entry.sandbox, name)?.ok_or_else(unknown)?)
            }
        };
        Ok(Self { user, home: home.into(), workdir: profile.workdir.as_ref().map(Into::into) })
    }

    /// As on E2B, they have root's rights, and the account only owns what is made.
    pub(super) fn files<'a>(&self, sandbox: &'a Sandbox) -> Files<'a> {
        sandbox.files().owner(&self.user)
    }

    /// A `..` is left to the guest, which knows its symlinks.
    pub(super) fn resolve(&self, path: &str) -> Result<PathBuf> {
        let joined = match path.strip_prefix('~') {
            None if path.is_empty() => {
                Path::new("/").join(self.workdir.as_ref().unwrap_or(&self.home))
            }
            None => self.home.join(path),
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                self.home.join(rest.trim_start_matches('/'))
            }
            Some(_) => return invalid("a path cannot begin with another account's home"),
        };
        // The home is the guest's choice.
        if joined.as_os_str().len() > MAX_PATH_LEN || path.contains('\0') {
            return invalid(format!("a path has at most {MAX_PATH_LEN} bytes, and no NUL"));
        }
        Ok(joined.components().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_e2b_paths() {
        let account = Account { user: "a".into(), home: "/h".into(), workdir: Some("/w".into()) };
        let samples = ["", "~", "~//b", "./b/", "/c/../d"];
        let resolved = samples.map(|path| account.resolve(path).unwrap().into_os_string());
        assert_eq!(resolved, ["/w", "/h", "/h/b", "/h/b", "/c/../d"]);
        assert!(account.resolve(&"a".repeat(MAX_PATH_LEN)).is_err());
        calve_fuzz::check(&samples.map(Into::into), 5000, |input| {
            let text = String::from_utf8_lossy(input);
            let Ok(path) = account.resolve(&text) else { return };
            assert!(path.is_absolute() && path.as_os_str().len() <= MAX_PATH_LEN);
            assert!(text.is_empty() || text.starts_with('/') || path.starts_with("/h"));
        });
    }
}
