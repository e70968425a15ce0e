//! Secrets, which the network process adds to a guest's HTTPS requests.
//!
//! A record and a snapshot hold only names. The values travel from the client to the network
//! process in a file in RAM, which the supervisor passes on unread: its other children are forked,
//! and so have a copy of whatever it has ever read.

mod authority;

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

pub use self::authority::{Authority, to_pem};
use crate::fd::Fd;
use crate::text::Text;

/// The most secrets that a sandbox can have. A name counts once for each of its hosts.
pub const MAX_SECRETS: usize = 64;
/// The most bytes in a secret's name.
pub const MAX_NAME_LEN: usize = 128;
/// The most files in [`GuestSecrets::bundles`].
pub const MAX_BUNDLES: usize = 8;
/// What the TLS sessions and HTTP buffers of a busy guest add to its network process. Each
/// connection can hold a request's head twice over, and part of a response.
pub const MAX_MEMORY_BYTES: u64 = crate::network::MAX_CONNECTIONS as u64 * (384 << 10);
/// The port of a host that names none.
pub const HTTPS_PORT: u16 = 443;
/// The random bytes of [`GuestSecrets::family`].
pub const FAMILY_LEN: usize = 16;

/// Where a secret may be sent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Binding {
    /// The guest's variable that holds its placeholder.
    pub name: String,
    /// A DNS name, in lower case and with no final dot.
    pub host: String,
    /// The host's port.
    pub port: u16,
}

impl Binding {
    /// `HOST`, or `HOST:PORT` unless the port is that of HTTPS.
    pub fn destination(&self) -> String {
        match self.port {
            HTTPS_PORT => self.host.clone(),
            port => format!("{}:{port}", self.host),
        }
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}@{}", self.name, self.destination())
    }
}

/// What a snapshot says of its guest's secrets. It has no hosts, because it is not trusted with them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuestSecrets {
    /// Random hexadecimal digits, which a sandbox shares with its clones. They are not secret.
    pub family: String,
    /// The fingerprint of the CA that the guest has been given.
    pub authority: String,
    /// The names of the secrets that the sandbox had.
    pub names: Vec<String>,
    /// The guest's own files of certificates that its variables named before they named the CA.
    pub bundles: Vec<Text>,
}

impl GuestSecrets {
    pub(crate) fn is_valid(&self) -> bool {
        self.family.len() == 2 * FAMILY_LEN
            && self.family.bytes().all(|byte| byte.is_ascii_hexdigit())
            && self.bundles.len() <= MAX_BUNDLES
            && self.names.len() <= MAX_SECRETS
            && self.names.iter().all(|name| is_name(name))
    }

    /// What the guest has in place of a secret. It says nothing about the value, and needs no
    /// escaping in a URL, a header or a shell.
    pub fn placeholder(&self, name: &str) -> String {
        let digest = authority::short_digest(format!("{} {name}", self.family).as_bytes());
        format!("calve_secret_{digest}")
    }
}

/// Whether a shell would take it for a variable's name.
pub fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME_LEN
        && name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// A secret's value. It is never printed, and its memory is wiped when it is dropped.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Value(String);

impl Value {
    /// Takes the text as it is.
    pub fn new(text: String) -> Self {
        Self(text)
    }

    /// The real value.
    pub fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        zeroize::Zeroize::zeroize(&mut self.0);
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<hidden>")
    }
}

/// What to put into the requests to one host.
#[derive(Debug, Serialize, Deserialize)]
pub struct Replacement {
    /// The secret's name and host.
    pub binding: Binding,
    /// What the guest sends.
    pub placeholder: String,
    /// What the host gets.
    pub value: Value,
}

/// What only the network process may read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Confidential {
    /// The CA that the guest trusts.
    pub authority: Authority,
    /// The secrets.
    pub replacements: Vec<Replacement>,
}

/// A sandbox's secrets, on their way to its network process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SecretFds {
    confidential: Fd,
    /// The certificates that a secret's host is verified against, as PEM.
    pub roots: Fd,
}

impl SecretFds {
    /// Writes both to files in RAM.
    pub fn new(confidential: &Confidential, roots: &str) -> io::Result<Self> {
        let create = |name| memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
        let (confidential_file, mut roots_file) = (create("secrets")?, create("roots")?);
        // With no buffer, no copy of a value is left in this process.
        serde_json::to_writer(&confidential_file, confidential)?;
        roots_file.write_all(roots.as_bytes())?;
        Ok(Self { confidential: Fd::new(confidential_file), roots: Fd::new(roots_file) })
    }

    /// Both files.
    pub fn fds(&self) -> [&Fd; 2] {
        [&self.confidential, &self.roots]
    }

    /// Reads the values and the CA's key.
    pub fn read_confidential(&self) -> io::Result<Confidential> {
        // The parser's message could quote a value.
        serde_json::from_slice(&read_from_start(&self.confidential)?)
            .map_err(|_| io::ErrorKind::InvalidData.into())
    }
}

/// All of a file, whose offset other processes share.
pub fn read_from_start(fd: &Fd) -> io::Result<Vec<u8>> {
    let (mut content, mut part) = (Vec::new(), [0; 4096]);
    loop {
        match fd.file().read_at(&mut part, content.len() as u64)? {
            0 => return Ok(content),
            count => content.extend_from_slice(&part[..count]),
        }
    }
}
