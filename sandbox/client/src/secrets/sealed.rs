//! Keeps a sandbox's secrets in its directory, for its forks and its later VMs.
//!
//! The file is encrypted with the boot's key, so a copy of the disk does not give them away, and
//! after a restart of the host nobody can read it.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use calve_home::Directory;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::digest::{SHA256, digest};
use zeroize::Zeroizing;

use super::keys;
use super::roots::RootPaths;
use super::secret::{Secret, Stored};

use crate::error::{During, Result};

/// A sandbox's secrets, with all that the network needs to know of whoever gave them.
#[derive(Clone, Debug)]
pub(crate) struct Vault {
    pub(crate) secrets: Vec<Secret>,
    pub(crate) roots: RootPaths,
}

impl Vault {
    /// Replaces the file in one step.
    pub(crate) fn seal(&self, path: &Path) -> Result<()> {
        let write = || {
            let (sealed, new) =
                (self.encrypt(&keys::boot_key()?)?, path.with_file_name(Directory::NEXT_SECRETS));
            let mut options = File::options();
            options
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&new)?
                .write_all(&sealed)?;
            fs::rename(new, path)
        };
        write().during(|| "keep the secrets for a fork or a resume")
    }

    /// Returns `None` if there is no file, or no key for it any more.
    pub(crate) fn open(path: &Path) -> Result<Option<Self>> {
        let sealed = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.during(|| "read the sandbox's sealed secrets")?,
        };
        Ok(keys::boot_keys().find_map(|key| Self::decrypt(&sealed, &key)))
    }

    fn encrypt(&self, key: &[u8]) -> io::Result<Vec<u8>> {
        let stored = self.secrets.iter().map(|it| Stored(it.binding.clone(), it.value.clone()));
        // A buffer that grew would leave copies behind. JSON at most doubles a value.
        let capacity =
            self.secrets.iter().map(|it| 2 * it.value.expose().len() + 512).sum::<usize>();
        let mut text = Vec::with_capacity(capacity + (16 << 10));
        serde_json::to_writer(&mut text, &(&self.roots, Vec::from_iter(stored)))?;
        let mut nonce = [0; NONCE_LEN];
        rustix::rand::getrandom(&mut nonce, rustix::rand::GetRandomFlags::empty())?;
        cipher(key)
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut text)
            .map_err(|_| ErrorKind::InvalidInput)?;
        Ok([&nonce[..], &text].concat())
    }

    fn decrypt(sealed: &[u8], key: &[u8]) -> Option<Self> {
        let (nonce, text) = sealed.split_first_chunk()?;
        let (nonce, mut text) =
            (Nonce::assume_unique_for_key(*nonce), Zeroizing::new(text.to_vec()));
        let json = cipher(key).open_in_place(nonce, Aad::empty(), &mut text).ok()?;
        let (roots, stored): (_, Vec<Stored>) = serde_json::from_slice(json).ok()?;
        let secrets = stored.into_iter().map(|Stored(binding, value)| Secret { binding, value });
        Some(Self { secrets: secrets.collect(), roots })
    }
}

fn cipher(key: &[u8]) -> LessSafeKey {
    let key = UnboundKey::new(&CHACHA20_POLY1305, digest(&SHA256, key).as_ref());
    LessSafeKey::new(key.expect("SHA-256 is as long as the cipher's key"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_key_opens_a_vault_and_only_if_it_is_whole() {
        let secret = Secret::new("KEY", "a.test", r#"the "real" value"#).unwrap();
        let vault = Vault { secrets: vec![secret.clone()], roots: RootPaths::from_env() };
        let sealed = vault.encrypt(b"this boot").unwrap();
        assert!(!String::from_utf8_lossy(&sealed).contains("real"));
        assert!(Vault::decrypt(&sealed, b"this boot").unwrap().secrets[0].is_same_as(&secret));
        assert!(Vault::decrypt(&sealed, b"the next boot").is_none());
        assert!(
            (0..sealed.len()).all(|len| Vault::decrypt(&sealed[..len], b"this boot").is_none())
        );
    }
}
