//! The signature of a URL for `/files`, which an SDK computes from the sandbox's token.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use jiff::Timestamp;
use ring::digest::{Context, SHA256};

use crate::credentials::matches;
use crate::fault::{Kind, Result};

pub(super) struct Signature<'a> {
    given: &'a str,
    /// It has taken in all that comes before the token.
    start: Context,
    end: String,
}

impl<'a> Signature<'a> {
    /// It is `None` if the URL is not signed.
    pub(super) fn parse(
        query: impl Fn(&str) -> Option<&'a str>,
        is_download: bool,
    ) -> Result<Option<Self>> {
        let Some(given) = query("signature").and_then(|it| it.strip_prefix("v1_")) else {
            return Ok(None);
        };
        let (path, user) =
            (query("path").unwrap_or_default(), query("username").unwrap_or_default());
        // With one, the text that was signed could be divided into another path and operation.
        if user.contains(':') {
            return Err(Kind::Unauthenticated.because("a signed URL's username has no colon"));
        }
        let end = match query("signature_expiration").map(str::parse::<i64>) {
            None => String::new(),
            Some(Ok(expiry)) if expiry >= Timestamp::now().as_second() => format!(":{expiry}"),
            Some(_) => return Err(Kind::Unauthenticated.because("the URL's signature has expired")),
        };
        let (mut start, operation) =
            (Context::new(&SHA256), if is_download { "read" } else { "write" });
        start.update(format!("{path}:{operation}:{user}:").as_bytes());
        Ok(Some(Self { given, start, end }))
    }

    pub(super) fn is_by(&self, token: &str) -> bool {
        let mut digest = self.start.clone();
        digest.update(token.as_bytes());
        digest.update(self.end.as_bytes());
        matches(Some(self.given), &BASE64_STANDARD_NO_PAD.encode(digest.finish()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn fuzz_e2b_signature() {
        let digest = ring::digest::digest(&SHA256, b"/a:write::read::token:99999999999");
        let signature = BASE64_STANDARD_NO_PAD.encode(digest).replace('+', "%2B");
        let url =
            |start| format!("{start}&signature=v1_{signature}&signature_expiration=99999999999");
        let samples = ["path=/a:write:", "path=/a&username=:read:"].map(|it| url(it).into_bytes());
        let mut accepted = 0;
        calve_fuzz::check(&samples, 5000, |input| {
            let pairs: HashMap<_, _> = url::form_urlencoded::parse(input).into_owned().collect();
            for is_download in [true, false] {
                let parsed = Signature::parse(|name| pairs.get(name).map(|it| &**it), is_download);
                if parsed.is_ok_and(|it| it.is_some_and(|it| it.is_by("token"))) {
                    assert!(is_download && pairs["path"] == "/a:write:");
                    accepted += 1;
                }
            }
        });
        assert!(accepted > 0);
    }
}
