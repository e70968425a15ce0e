//! An S3 bucket as a store. Its endpoint, region and credentials come from variables and from
//! the user's profile.

mod credentials;
mod manage;
mod renew;
mod surroundings;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::{ErrorKind, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use rusty_s3::{S3Action, UrlStyle};
use ureq::http::Response;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::{Host, Url};

use self::credentials::Credentials;
#[cfg(test)]
pub(crate) use self::manage::parse_page;
use self::renew::Observations;
use super::{Moved, Objects, Page, read_up_to};
use crate::error::Retry;
use crate::parallel::TRANSFERS;
use crate::{Error, Result};

/// As much as S3 lets two clocks differ.
const SIGNATURE_LIFE: Duration = Duration::from_secs(15 * 60);

pub(crate) struct Bucket {
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
    agent: Agent,
    observations: Observations,
}

impl Bucket {
    /// Each read or write of a request may take `step`, and the whole request `limit`.
    pub(crate) fn new(
        name: &str,
        variables: impl IntoIterator<Item = (String, String)>,
        step: Duration,
        limit: Duration,
    ) -> Result<Self> {
        // A file of variables that was saved on Windows leaves a CR after each.
        let variables = variables.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
        let variables: HashMap<_, _> = variables.filter(|(_, value)| !value.is_empty()).collect();
        let bundle = variables.get("AWS_CA_BUNDLE").cloned();
        let own_endpoint = variables.get("AWS_ENDPOINT_URL_S3").cloned();
        let agent_for = move |url: &Url| agent(url, bundle.clone(), step, limit);
        let (context, profile) = surroundings::open(variables, agent_for.clone())?;
        let endpoint = own_endpoint.or(profile.endpoint_url().map(Into::into));
        let bucket = locate(name, context.env_var("AWS_REGION").unwrap_or_default(), endpoint)?;
        Ok(Self {
            agent: agent_for(bucket.base_url())?,
            bucket,
            credentials: Credentials::new(context, profile),
            observations: Observations::default(),
        })
    }

    /// Where a request for `key` goes, with its signature.
    pub(crate) fn url_to_get(&self, key: &str) -> Result<String> {
        let credentials = self.credentials.current()?;
        Ok(self.bucket.get_object(credentials.as_ref(), key).sign(SIGNATURE_LIFE).into())
    }

    /// The body of a successful response, or `None` if there is no such object.
    pub(crate) fn check_response(&self, key: &str, reply: Reply) -> Result<Option<Body>> {
        let (head, body) = reply.map_err(|cause| self.unreachable(cause))?.into_parts();
        self.observations.note(&head.headers);
        if head.status.is_success() {
            return Ok(Some(body));
        }
        let (status, code) = (head.status.as_u16(), error_code(body.into_reader()));
        let region = head.headers.get("x-amz-bucket-region").and_then(|it| it.to_str().ok());
        let other_region = region.filter(|&it| is_region(it) && it != self.bucket.region());
        let move_to = format!("; set AWS_REGION to {}", other_region.unwrap_or("the bucket's"));
        let (retry, remedy) = match (status, &*code) {
            (404, "NoSuchBucket") => (Retry::Briefly, "; create the bucket"),
            (404, _) => return Ok(None),
            (301, _)
            | (_, "AuthorizationQueryParametersError" | "IllegalLocationConstraintException") => {
                (Retry::Never, &*move_to)
            }
            (302 | 307 | 400, _) if other_region.is_some() => (Retry::Never, &*move_to),
            // A signature is for one host, so a temporary redirect is waited out and not followed.
            (302 | 307 | 408 | 409 | 429 | 500 | 502.., _)
            | (_, "RequestTimeout" | "IncompleteBody" | "BadDigest") => (Retry::UntilTimeout, ""),
            (_, "ExpiredToken" | "InvalidToken" | "TokenRefreshRequired") => {
                (self.credentials.note_refusal(), "; get new credentials")
            }
            (_, "InvalidObjectState") => (Retry::Never, "; restore the archived object"),
            (401 | 403, _) if self.credentials.are_absent() => (
                Retry::Never,
                "; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for an \
                 instance's role AWS_EC2_METADATA_DISABLED=false",
            ),
            (403, "AccessDenied" | "") => (
                Retry::Never,
                "; check the credentials' rights: without s3:ListBucket, a missing object \
                 gets this answer too",
            ),
            // The answer to HEAD has no code.
            (401 | 403, _) | (400, "") => (
                self.credentials.note_refusal(),
                "; check the credentials, their rights and this host's clock",
            ),
            _ => (Retry::Never, ""),
        };
        let answer = format!("{} answered {status} {code}", self.server());
        let kind = match status {
            401 | 403 => ErrorKind::PermissionDenied,
            404 => ErrorKind::NotFound,
            _ => ErrorKind::Other,
        };
        Err(Error::new(kind, format!("{} for {key:?}{remedy}", answer.trim_end()))
            .with_retry(retry))
    }

    fn unreachable(&self, cause: ureq::Error) -> Error {
        let server = self.server();
        let inner = if let ureq::Error::Io(error) = &cause { error.get_ref() } else { None };
        let error = match (&cause, inner.and_then(|inner| inner.downcast_ref())) {
            (ureq::Error::Rustls(error @ rustls::Error::InvalidCertificate(_)), _)
            | (_, Some(error @ rustls::Error::InvalidCertificate(_))) => Error::other(format!(
                "{server} is not trusted: {error}; name its authority's certificate in AWS_CA_BUNDLE"
            )),
            _ => {
                let (kind, retry) = match cause {
                    ureq::Error::Timeout(_) => (ErrorKind::TimedOut, Retry::UntilTimeout),
                    _ => (ErrorKind::NotConnected, Retry::IfReachedBefore),
                };
                Error::new(kind, format!("cannot reach {server}: {cause}")).with_retry(retry)
            }
        };
        error.with_cause(cause)
    }

    /// Messages name only this, because the rest of a URL holds a signature.
    fn server(&self) -> &str {
        self.bucket.base_url().authority()
    }
}

type Reply = std::result::Result<Response<Body>, ureq::Error>;

impl Objects for Bucket {
    fn get(&self, key: &str, limit: usize) -> Result<Option<Vec<u8>>> {
        let body = self.check_response(key, self.agent.get(self.url_to_get(key)?).call())?;
        let bytes = body.map(|body| read_up_to(body.into_reader(), limit)).transpose();
        bytes.map_err(|cause| self.unreachable(cause.into()))
    }

    fn renew(&self, key: &str) -> Result<bool> {
        self.renew_object(key)
    }

    fn has_aged(&self) -> bool {
        self.observations.has_day_changed()
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let credentials = self.credentials.current()?;
        let url = self.bucket.put_object(credentials.as_ref(), key).sign(SIGNATURE_LIFE);
        // The signature does not cover the body. Of the checksums, only this one works everywhere.
        let md5 = BASE64_STANDARD.encode(Md5::digest(bytes));
        let request = self.agent.put(url.as_str()).header("Content-MD5", md5);
        let stored = self.check_response(key, request.send(bytes))?;
        stored.map(drop).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("{} answered 404", self.server()))
        })
    }

    fn list(&self, prefix: &str, token: Option<&str>) -> Result<Page> {
        self.list_objects(prefix, token)
    }

    fn move_or_copy(&self, from: &str, to: &str) -> Result<Moved> {
        self.copy_object(from, to)
    }

    fn remove(&self, key: &str) -> Result<()> {
        self.remove_object(key)
    }
}

/// A client for the server of `url`, which trusts the certificates in `bundle` or else the host's.
fn agent(url: &Url, bundle: Option<String>, step: Duration, limit: Duration) -> Result<Agent> {
    let mut config = Agent::config_builder()
        .user_agent(concat!("calve/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(TRANSFERS)
        .max_idle_connections_per_host(TRANSFERS)
        .timeout_global(Some(limit))
        .timeout_resolve(Some(step))
        .timeout_connect(Some(step))
        .timeout_per_write(Some(step))
        .timeout_per_read(Some(step));
    if url.scheme() == "https" {
        config = config.tls_config(tls(bundle)?);
    }
    // ureq's own reading of NO_PROXY has no networks and no ports.
    if is_local(url) || proxyvars::no_proxy().is_some_and(|it| it.matches(url.as_str())) {
        config = config.proxy(None);
    }
    Ok(config.build().new_agent())
}

/// Whether it is on this host or is its metadata service, which no proxy can reach.
fn is_local(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_link_local(),
        Some(Host::Ipv6(it)) => it.is_loopback() || it.segments().starts_with(&[0xfd00, 0xec2]),
        None => false,
    }
}

fn is_region(text: &str) -> bool {
    (1..=63).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// `chosen` is a server in place of Amazon's.
fn locate(name: &str, region: String, chosen: Option<String>) -> Result<rusty_s3::Bucket> {
    if !is_region(&region) {
        return Err(Error::invalid_input(format!(
            "AWS_REGION is {region:?}, which is not the name of a region"
        )));
    }
    // Amazon's certificates cover one label before the endpoint's name.
    let is_label = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    let style = if chosen.is_none() && is_label { UrlStyle::VirtualHost } else { UrlStyle::Path };
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let endpoint = chosen.unwrap_or_else(|| format!("https://s3.{region}.{domain}"));
    let bucket = |url| rusty_s3::Bucket::new(url, style, name.to_owned(), region).ok();
    let malformed =
        || Error::invalid_input("AWS_ENDPOINT_URL must be a URL that begins http:// or https://");
    Url::parse(&endpoint).ok().and_then(bucket).ok_or_else(malformed)
}

#[allow(deprecated, reason = "aws-lc, the other provider, runs code at every start-up")]
fn tls(bundle: Option<String>) -> Result<TlsConfig> {
    let found = match &bundle {
        Some(file) => rustls_native_certs::load_certs_from_paths(Some(Path::new(file)), None),
        None => rustls_native_certs::load_native_certs(),
    };
    if let Some(file) = bundle.filter(|_| found.certs.is_empty()) {
        return Err(Error::invalid_input(format!(
            "AWS_CA_BUNDLE is {file:?}, which holds no certificate"
        )));
    }
    let roots = found.certs.iter().map(|root| Certificate::from_der(root).to_owned());
    Ok(TlsConfig::builder()
        .root_certs(RootCerts::from(roots))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .build())
}

/// The word by which S3 names an error. The rest of its reply may repeat the signature.
fn error_code(body: impl Read) -> String {
    let xml = read_up_to(body, 4096).unwrap_or_default();
    let xml = String::from_utf8_lossy(&xml);
    let rest = xml.split_once("<Code>").unwrap_or_default().1;
    rest.chars().take_while(char::is_ascii_alphanumeric).take(64).collect()
}
