//! The host's HTTP proxy settings, on their way from a sandbox's owner to its network process.

use std::fs::File;
use std::io::{self, Seek};
use std::{env, fmt};

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::fd::Fd;

/// The usual proxy variables, each empty if it is not set. They may hold a password.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ProxySettings {
    /// The proxy for plain HTTP.
    pub http: String,
    /// The proxy for TLS.
    pub https: String,
    /// The hosts that are reached without one.
    pub exceptions: String,
}

impl ProxySettings {
    /// Those of this process, if it has a proxy.
    pub fn from_env() -> Option<Self> {
        let variable = |name: &str| {
            let values = [name.into(), name.to_uppercase()].map(env::var);
            values.into_iter().flatten().map(|it| it.trim().to_owned()).find(|it| !it.is_empty())
        };
        let proxy = |name| variable(name).or_else(|| variable("all_proxy")).unwrap_or_default();
        let (http, https) = (proxy("http_proxy"), proxy("https_proxy"));
        let is_set = !http.is_empty() || !https.is_empty();
        is_set.then(|| Self { http, https, exceptions: variable("no_proxy").unwrap_or_default() })
    }

    /// Puts them in a file in memory. The supervisor passes that on unread, so that no password is
    /// in the memory from which it forks the VMM.
    pub fn to_file(&self) -> io::Result<Fd> {
        let mut file = File::from(memfd_create("proxy", MemfdFlags::CLOEXEC)?);
        io::Write::write_all(&mut file, &serde_json::to_vec(self)?)?;
        file.rewind()?;
        Ok(Fd::new(file))
    }

    /// The reverse of [`Self::to_file`].
    pub fn from_file(file: &File) -> io::Result<Self> {
        Ok(serde_json::from_str(&io::read_to_string(file)?)?)
    }
}

impl fmt::Debug for ProxySettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ProxySettings").finish_non_exhaustive()
    }
}
