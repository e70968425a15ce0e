//! The API key, tokens and ids: making them, and checking them.

use std::io::ErrorKind;
use std::path::Path;

use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac};
use subtle::ConstantTimeEq;

use crate::error::{During, Error};
use crate::state;

const MIN_KEY_LEN: usize = 20;
/// The random part of a sandbox's id, which is all that guards its public ports.
const ID_DIGITS: usize = 24;
pub(crate) const MAX_ID_PREFIX_LEN: usize = 4;

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel has getrandom");
    bytes
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn sha256_hex(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

pub(crate) fn new_token() -> String {
    hex(&random_bytes::<32>())
}

pub(crate) fn new_id() -> String {
    hex(&random_bytes::<{ ID_DIGITS / 2 }>())
}

/// The SDKs parse a build's id as a UUID.
pub(crate) fn new_uuid() -> String {
    let text = hex(&random_bytes::<16>());
    format!("{}-{}-4{}-8{}-{}", &text[..8], &text[8..12], &text[13..16], &text[17..20], &text[20..])
}

pub(crate) fn is_id_character(character: char) -> bool {
    character.is_ascii_lowercase() || character.is_ascii_digit()
}

/// Whether a sandbox can have this id, which is then safe in a path and a URL.
pub(crate) fn is_id(text: &str) -> bool {
    (ID_DIGITS..=ID_DIGITS + MAX_ID_PREFIX_LEN).contains(&text.len())
        && text.chars().all(is_id_character)
}

/// Its time does not depend on where the two differ.
pub(crate) fn matches(given: Option<&str>, secret: &str) -> bool {
    given.is_some_and(|given| given.as_bytes().ct_eq(secret.as_bytes()).into())
}

pub(crate) struct ApiKey(String);

impl ApiKey {
    /// The key that was given, or else the one in `file`, which is made if it is missing.
    pub(crate) fn new(given: Option<&str>, file: &Path) -> Result<Self, Error> {
        if let Some(given) = given {
            return Self::parse(given, "CALVE_API_KEY");
        }
        match std::fs::read_to_string(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // Older SDKs refuse a key of any other form.
                let key = format!("e2b_{}", hex(&random_bytes::<20>()));
                let written = state::write_durably(file, format!("{key}\n").as_bytes());
                written.during(|| format!("write {file:?}")).map(|()| Self(key))
            }
            text => Self::parse(&text.during(|| format!("read {file:?}"))?, &format!("{file:?}")),
        }
    }

    fn parse(text: &str, source: &str) -> Result<Self, Error> {
        let key = text.trim_start_matches('\u{feff}').trim();
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "-_.+/=".contains(it);
        if key.len() < MIN_KEY_LEN || !key.chars().all(is_plain) {
            return Err(Error::Config(format!(
                "the API key in {source} must have {MIN_KEY_LEN} or more letters, digits and \
                 `-_.+/=`; make one with `echo e2b_$(openssl rand -hex 20)`"
            )));
        }
        Ok(Self(key.into()))
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }

    /// A secret that only holders of the key can compute, and that differs for each `purpose`.
    pub(crate) fn derive(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes()), purpose.as_bytes())
    }
}
