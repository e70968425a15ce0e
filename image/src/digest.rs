//! Hashes: the digests that name blobs, and the keys that name cache entries.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use ring::digest::{Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::error::{invalid, quoted};

/// A well-formed `algorithm:hex`, which is therefore safe within a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = io::Error;

    fn try_from(text: String) -> io::Result<Self> {
        let is_hex = |hex: &str| hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':') {
            Some(("sha256", hex)) if hex.len() == 64 && is_hex(hex) => Ok(Self(text)),
            Some(("sha512", hex)) if hex.len() == 128 && is_hex(hex) => Ok(Self(text)),
            _ => Err(invalid(format!(
                "{} is not a sha256 or sha512 digest",
                quoted(text.as_bytes())
            ))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Digest {
    pub(crate) fn sha256(hash: ring::digest::Digest) -> Self {
        Self(format!("sha256:{}", hex(hash.as_ref())))
    }

    /// Where an OCI layout keeps this blob.
    pub(crate) fn blob_path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }

    pub(crate) fn hasher(&self) -> Context {
        Context::new(if self.0.starts_with("sha256") { &SHA256 } else { &SHA512 })
    }

    /// Checks what went through a [`hasher`](Self::hasher).
    pub(crate) fn verify(&self, hasher: Context) -> io::Result<()> {
        if self.0.ends_with(&hex(hasher.finish().as_ref())) {
            return Ok(());
        }
        Err(invalid(format!("the content does not match its digest {self}; get a good copy")))
    }

    pub(crate) fn verify_bytes(&self, bytes: &[u8]) -> io::Result<()> {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        self.verify(hasher)
    }
}

/// A hash of all that a cached result depends on.
pub(crate) struct Key(Context);

impl Key {
    /// Raising this abandons every slot of the cache, and nothing removes the old ones.
    const FORMAT: u64 = 1;
    const BYTES: usize = 16;

    pub(crate) fn new() -> Self {
        Self(Context::new(&SHA256)).number(Self::FORMAT)
    }

    pub(crate) fn number(mut self, number: u64) -> Self {
        self.0.update(&number.to_le_bytes());
        self
    }

    pub(crate) fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let mut key = self.number(bytes.as_ref().len() as u64);
        key.0.update(bytes.as_ref());
        key
    }

    /// Stands for a file's content and attributes, since any change to them updates its ctime.
    pub(crate) fn stat(mut self, stat: &Metadata) -> Self {
        let fields = [
            stat.dev(),
            stat.ino(),
            stat.size(),
            stat.mode().into(),
            stat.mtime() as u64,
            stat.mtime_nsec() as u64,
            stat.ctime() as u64,
            stat.ctime_nsec() as u64,
        ];
        self.0.update(fields.map(u64::to_le_bytes).as_flattened());
        self
    }

    pub(crate) fn finish(self) -> String {
        hex(&self.0.finish().as_ref()[..Self::BYTES])
    }

    /// Whether [`finish`](Self::finish) could have returned this.
    pub(crate) fn is_name(name: &OsStr) -> bool {
        name.len() == 2 * Self::BYTES && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit)
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    let mut text = String::new();
    for byte in bytes {
        let _ = write!(text, "{byte:02x}");
    }
    text
}

/// Waits until a further change of a file would give it a new ctime. File times advance in ticks,
/// so a change between reading the file and the end of its tick would leave its key the same.
pub(crate) fn wait_for_next_tick(stat: &Metadata) {
    let whole_seconds = stat.ctime_nsec() == 0;
    let tick = Duration::from_millis(if whole_seconds { 2000 } else { 20 });
    let changed = Duration::new(stat.ctime().max(0) as u64, stat.ctime_nsec() as u32);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    std::thread::sleep((changed + tick).saturating_sub(now).min(tick));
}
