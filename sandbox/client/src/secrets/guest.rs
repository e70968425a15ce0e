//! Makes a guest's programs trust the sandbox's CA.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Instant;

use calve_agent::{Agent, Error, Result, WriteMode};
use calve_protocol::Text;
use calve_protocol::manifest::{Defaults, Share};
use calve_protocol::secrets::MAX_BUNDLES;

/// The sandbox's CA alone.
const CERTIFICATE: &str = "/run/calve/ca.pem";
/// The guest's own roots, and the sandbox's CA.
const BUNDLE: &str = "/run/calve/ca-bundle.pem";

/// The variables that name a file of roots. The first is for OpenSSL, Python, httpx, Go and Ruby.
pub(crate) const VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];

/// The bundles of Debian, Alpine and Arch, of Fedora, and of SUSE.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
const MAX_BUNDLE_LEN: u64 = 4 << 20;

/// Each of [`VARIABLES`], and its value.
pub(crate) fn variables() -> Vec<(Text, Text)> {
    VARIABLES.map(|name| (Text::new(name), Text::new(BUNDLE))).into()
}

/// Adds the guest's files that `defaults` has in any of [`VARIABLES`]. The bundle takes their place,
/// so it has to hold their certificates.
pub(crate) fn add_named_bundles(bundles: &mut Vec<Text>, defaults: &Defaults) {
    for (name, value) in &defaults.env {
        let path = value.to_path_buf();
        let is_listed = VARIABLES.iter().any(|listed| name.to_os_string() == *listed);
        let is_usual = SYSTEM_BUNDLES.iter().chain(&[BUNDLE]).any(|usual| path == Path::new(usual));
        if is_listed && path.is_absolute() && !is_usual && !bundles.contains(value) {
            bundles.push(value.clone());
        }
    }
    bundles.drain(..bundles.len().saturating_sub(MAX_BUNDLES));
}

/// Writes the files into one guest.
pub(crate) struct Installer<'a> {
    pub(crate) agent: &'a Agent,
    pub(crate) shares: &'a [Share],
    pub(crate) deadline: Option<Instant>,
}

impl Installer<'_> {
    /// A guest that has no roots of its own gets `host_roots`, or the variables would hide those
    /// that its programs bring along.
    pub(crate) fn install(
        &self,
        certificate: &str,
        named: &[Text],
        host_roots: &str,
    ) -> Result<()> {
        match self.write(CERTIFICATE, certificate) {
            // It is not Linux, and has no files.
            Err(Error::Guest { errno: libc::ENOSYS, .. }) => return Ok(()),
            written => written?,
        }
        let mut bundle = self.extend_system_bundle(certificate)?.unwrap_or(host_roots.into());
        for path in named {
            bundle.extend(self.read_bundle(&path.to_path_buf())?);
        }
        if !bundle.contains(certificate) {
            bundle += certificate;
        }
        self.write(BUNDLE, &bundle)
    }

    /// This is for programs that run without the variables, as under sudo, or that ignore them, as
    /// apt does. Returns what the file held, if the guest has one.
    fn extend_system_bundle(&self, certificate: &str) -> Result<Option<String>> {
        for path in SYSTEM_BUNDLES {
            let Some(roots) = self.read_bundle(path.as_ref())? else { continue };
            // The host must not come to trust the CA.
            let is_hosts =
                self.shares.iter().any(|it| Path::new(path).starts_with(it.guest_path()));
            if !is_hosts && !roots.contains(certificate) {
                match self.append(path, &roots, certificate) {
                    // It may well be read-only.
                    Ok(()) | Err(Error::Guest { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
            return Ok(Some(roots));
        }
        Ok(None)
    }

    fn write(&self, path: &str, content: &str) -> Result<()> {
        self.agent.write_file(&mut content.as_bytes(), path.as_ref(), None).map(drop)
    }

    fn append(&self, path: &str, old: &str, new: &str) -> Result<()> {
        match self.agent.files(None, true).write(path.as_ref(), WriteMode::Append, None) {
            // An agent from calve 0.1.0 can only take a whole file.
            Err(Error::Guest { errno: libc::ENOSYS, .. }) => self.write(path, &[old, new].concat()),
            opened => {
                let mut file = opened?;
                file.write(format!("\n{new}").as_bytes())?;
                file.finish()
            }
        }
    }

    /// A file of certificates, with a line end after the last. It is `None` if there is no such file.
    fn read_bundle(&self, path: &Path) -> Result<Option<String>> {
        let bytes = match self.read(path) {
            Err(Error::Guest { .. }) => return Ok(None),
            read => read?,
        };
        let text = String::from_utf8_lossy(&bytes);
        // In the middle of a bundle, a byte order mark would hide the certificate after it.
        let text = text.trim_start_matches('\u{feff}').trim_end();
        let is_usable = (bytes.len() as u64) < MAX_BUNDLE_LEN && text.contains("-----BEGIN ");
        Ok(is_usable.then(|| format!("{text}\n")))
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>> {
        let mut content = TimedBuffer { bytes: Vec::new(), deadline: self.deadline };
        match self.agent.files(None, true).read(path, 0, MAX_BUNDLE_LEN) {
            // An agent from calve 0.1.0 can only send a copy, which follows no symlink.
            Err(Error::Guest { errno: libc::ENOSYS, .. }) => {
                self.agent.read_file(path, &mut content, MAX_BUNDLE_LEN)?;
            }
            opened => {
                let mut file = opened?;
                while let part @ [_, ..] = &file.next_part()?[..] {
                    let operation = format!("read {path:?} in the guest");
                    content.write_all(part).map_err(|cause| Error::Host { operation, cause })?;
                }
            }
        }
        Ok(content.bytes)
    }
}

/// Takes nothing after the deadline, so that a guest cannot draw its start out by sending slowly.
struct TimedBuffer {
    bytes: Vec<u8>,
    deadline: Option<Instant>,
}

impl Write for TimedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.deadline.is_some_and(|end| Instant::now() >= end) {
            return Err(ErrorKind::TimedOut.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
