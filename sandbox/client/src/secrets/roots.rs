//! The certificates that a secret's host is verified against.

use std::env;
use std::path::{PathBuf, absolute};

use calve_protocol::Text;
use calve_protocol::secrets::to_pem;
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Where whoever gave the secrets keeps them. A fork or a resume may have another environment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RootPaths {
    file: Option<Text>,
    directories: Vec<Text>,
}

impl RootPaths {
    pub(crate) fn from_env() -> Self {
        let text = |path: PathBuf| absolute(path).ok().map(Text::new);
        let directories = env::var_os("SSL_CERT_DIR").unwrap_or_default();
        Self {
            file: env::var_os("SSL_CERT_FILE").and_then(|path| text(path.into())),
            directories: env::split_paths(&directories).filter_map(text).collect(),
        }
    }

    /// The certificates as PEM.
    pub(super) fn load(&self) -> Result<String> {
        let mut found = Vec::new();
        found.extend(
            self.file.iter().map(|it| load_certs_from_paths(Some(&it.to_path_buf()), None)),
        );
        found.extend(
            self.directories.iter().map(|it| load_certs_from_paths(None, Some(&it.to_path_buf()))),
        );
        if found.is_empty() {
            found.push(load_native_certs());
        }
        let pem: String = found.iter().flat_map(|it| &it.certs).map(|der| to_pem(der)).collect();
        if !pem.is_empty() {
            return Ok(pem);
        }
        let cause = found.iter().flat_map(|it| &it.errors).next();
        Err(Error::Config(format!(
            "there are no root certificates to verify a secret's host against{}; install \
             ca-certificates, or set SSL_CERT_FILE",
            cause.map(|cause| format!(" ({cause})")).unwrap_or_default()
        )))
    }
}
