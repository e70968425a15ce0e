//! Adds secrets to the guest's HTTPS requests.
//!
//! A connection to a secret's host becomes two: the guest's, which ends here at a certificate from
//! the sandbox's CA, and one to the host, whose certificate is verified. Each request is parsed and
//! written out again, so the guest cannot make the host see other headers than this process did.

mod forward;
mod headers;
#[cfg(test)]
mod tests;
mod tls;

use std::io;

use calve_protocol::secrets::{Confidential, Replacement, SecretFds};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use self::headers::Rules;
use self::tls::Tls;

/// A sandbox's secrets. The default is to have none.
#[derive(Default)]
pub(crate) struct Secrets {
    replacements: Vec<Replacement>,
    tls: Option<Tls>,
}

impl Secrets {
    /// Reads the values, and closes their file.
    pub(crate) fn read(fds: SecretFds) -> io::Result<Self> {
        let Confidential { authority, replacements } = fds.read_confidential()?;
        Ok(Self { replacements, tls: Some(Tls::new(authority, fds.roots)) })
    }

    /// Whether a connection to this port may be for a secret's host.
    pub(crate) fn watches_port(&self, port: u16) -> bool {
        self.replacements.iter().any(|it| it.binding.port == port)
    }

    /// Whether this is a secret's host. `name` is in lower case, with no final dot.
    pub(crate) fn intercepts(&self, name: &str, port: u16) -> bool {
        self.replacements_for(name, port).next().is_some()
    }

    /// Serves the guest's connection to a secret's host, of which `already_read` is the start. An
    /// error is one that the user should know of.
    pub(crate) async fn intercept(
        &self,
        name: &str,
        port: u16,
        already_read: Vec<u8>,
        guest: impl AsyncRead + AsyncWrite + Unpin,
        upstream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let tls = self.tls.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let (from_guest, to_guest) = tokio::io::split(guest);
        let guest = tokio::io::join(io::Cursor::new(already_read).chain(from_guest), to_guest);
        let (guest, upstream) = tokio::join!(tls.accept(name, guest), tls.connect(name, upstream));
        let rules = Rules::new(name, port, self.replacements_for(name, port));
        match upstream {
            Ok(upstream) => forward::serve(guest?, upstream, rules).await,
            Err(error) => {
                if let Ok(guest) = guest {
                    forward::explain(guest, &error).await;
                }
                Err(error)
            }
        }
    }

    fn replacements_for(&self, name: &str, port: u16) -> impl Iterator<Item = &Replacement> {
        self.replacements
            .iter()
            .filter(move |it| it.binding.host == name && it.binding.port == port)
    }
}
