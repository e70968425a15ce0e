//! The certificate authority (CA) that a guest with secrets trusts.
//!
//! Its key is derived from the home's key and the sandbox's family, so a clone gets its parent's CA
//! although no snapshot holds the key. The key is Ed25519, for which any 32 bytes will do.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PKCS_ED25519, date_time_ymd,
};
use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

/// What precedes an Ed25519 seed in a PKCS #8 document (RFC 8410, section 7).
const PKCS8_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

/// A CA's private key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    seed: Vec<u8>,
}

impl Authority {
    /// The same arguments always give the same CA.
    pub fn derive(home_key: &[u8], family: &str) -> Self {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, home_key), family.as_bytes());
        Self { seed: tag.as_ref().into() }
    }

    /// Tells it from any other CA, and gives nothing away.
    pub fn fingerprint(&self) -> String {
        short_digest(&self.seed)
    }

    /// Its own certificate, as PEM.
    pub fn certificate(&self) -> Result<String, rcgen::Error> {
        Ok(to_pem(self.parameters().self_signed(&self.key()?)?.der()))
    }

    /// A certificate for a server, and its new key. It has all that `VERIFY_X509_STRICT` asks for.
    pub fn issue(&self, host: &str) -> Result<(Certificate, KeyPair), rcgen::Error> {
        let mut parameters = parameters("calve");
        parameters.subject_alt_names = vec![rcgen::SanType::DnsName(host.try_into()?)];
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate =
            parameters.signed_by(&key, &Issuer::new(self.parameters(), self.key()?))?;
        Ok((certificate, key))
    }

    fn key(&self) -> Result<KeyPair, rcgen::Error> {
        let document = [&PKCS8_PREFIX[..], &self.seed].concat();
        KeyPair::from_pkcs8_der_and_sign_algo(&document.into(), &PKCS_ED25519)
    }

    /// A client finds an issuer by its name, so no two CAs have the same one.
    fn parameters(&self) -> CertificateParams {
        let mut parameters = parameters(&format!("calve sandbox CA {}", self.fingerprint()));
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        parameters
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Authority").finish_non_exhaustive()
    }
}

/// The dates are fixed, so that a CA's certificate is the same whenever it is made.
fn parameters(common_name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = date_time_ymd(2000, 1, 1);
    parameters.not_after = date_time_ymd(2100, 1, 1);
    parameters
}

/// 32 hexadecimal digits.
pub(super) fn short_digest(bytes: &[u8]) -> String {
    let digest = digest::digest(&digest::SHA256, bytes);
    digest.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A certificate as PEM.
pub fn to_pem(der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_depends_on_the_homes_key_and_the_family_and_on_nothing_else() {
        let of = |key: &[u8], family| Authority::derive(key, family).certificate().unwrap();
        assert_eq!(of(b"key", "a"), of(b"key", "a"));
        assert_ne!(of(b"key", "a"), of(b"key", "b"));
        assert_ne!(of(b"key", "a"), of(b"other", "a"));
    }
}
