//! What the library for credentials needs of this host: variables, files, programs, HTTP and
//! hashes. Each call blocks, so no async runtime is needed.

use std::collections::HashMap;
use std::fmt;
use std::process::{Command, Stdio};

use bytes::Bytes;
use futures_executor::block_on;
use reqsign_aws_core::{Profile, SharedConfig};
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, Result, StaticEnv,
};
use ring::{digest, hmac};
use ureq::Agent;
use ureq::http::header::HOST;
use ureq::http::{Method, Request, Response};
use url::Url;

use super::credentials::source_error;
use crate::objects::read_up_to;

const MAX_REPLY_LEN: usize = 1 << 20;

/// The profile that the variables choose, and a context for its sources of credentials. `agent_for`
/// gives the client for each server that those ask.
pub(super) fn open(
    mut variables: HashMap<String, String>,
    agent_for: impl Fn(&Url) -> crate::Result<Agent> + Send + Sync + 'static,
) -> crate::Result<(Context, Profile)> {
    let env = |variables: &HashMap<String, String>| StaticEnv {
        home_dir: variables.get("HOME").map(Into::into),
        envs: variables.clone(),
    };
    let context = Context::new().with_file_read(Host).with_env(env(&variables));
    let profile = block_on(SharedConfig::new().load(&context)).map_err(source_error)?;

    variables.insert("AWS_REGION".into(), profile.region().unwrap_or("us-east-1").into());
    variables.entry("AWS_STS_REGIONAL_ENDPOINTS".into()).or_insert("regional".into());
    let sts = variables.get("AWS_ENDPOINT_URL_STS").map(String::as_str).or(profile.endpoint_url());
    let http = Http { agent_for: Box::new(agent_for), sts: sts.map(Into::into) };
    let context = context.with_env(env(&variables)).with_http_send(http);
    Ok((context.with_command_execute(Host).with_crypto(Host), profile))
}

#[derive(Debug)]
struct Host;

impl FileRead for Host {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        let bytes = std::fs::read(path)?;
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
    }
}

impl CommandExecute for Host {
    async fn command_execute(&self, program: &str, args: &[&str]) -> Result<CommandOutput> {
        let output = Command::new(program).args(args).stdin(Stdio::null()).output();
        let output = output.map_err(|cause| {
            Error::config_invalid(format!("cannot run {program}")).with_source(cause)
        })?;
        let status = output.status.code().unwrap_or(-1);
        Ok(CommandOutput { status, stdout: output.stdout, stderr: output.stderr })
    }
}

impl CryptoProvider for Host {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        to_array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        to_array(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        to_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

fn to_array<const N: usize>(hash: impl AsRef<[u8]>) -> Result<[u8; N]> {
    hash.as_ref().try_into().map_err(|_| Error::unexpected("a hash has the wrong length"))
}

type AgentFor = dyn Fn(&Url) -> crate::Result<Agent> + Send + Sync;

struct Http {
    agent_for: Box<AgentFor>,
    /// The server that the user has chosen in place of Amazon's token service.
    sts: Option<String>,
}

impl Http {
    /// The library would take a profile's role to Amazon, whatever server the user has chosen.
    fn destination(&self, mut url: Url) -> std::result::Result<Url, url::ParseError> {
        let host = url.host_str().unwrap_or_default();
        let is_amazons = host.starts_with("sts.") && host.contains(".amazonaws.");
        if let Some(sts) = self.sts.as_ref().filter(|_| is_amazons) {
            let query = url.query().map(str::to_owned);
            url = Url::parse(sts)?;
            url.set_query(query.as_deref());
        }
        Ok(url)
    }
}

impl fmt::Debug for Http {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Http")
    }
}

impl HttpSend for Http {
    async fn http_send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let (mut head, body) = request.into_parts();
        let url = Url::parse(&head.uri.to_string()).and_then(|url| self.destination(url));
        let url =
            url.map_err(|cause| Error::config_invalid("a URL is not valid").with_source(cause))?;
        // A signature covers the host that the library has chosen.
        if let Some(host) = head.uri.authority() {
            head.headers.insert(HOST, host.as_str().parse()?);
        }
        head.uri = url.as_str().parse()?;
        let agent = (self.agent_for)(&url).map_err(|it| Error::config_invalid(it.to_string()))?;
        let reply = match head.method {
            Method::GET => agent.run(Request::from_parts(head, ())),
            _ => agent.run(Request::from_parts(head, &body[..])),
        };
        let (head, body) = reply
            .map_err(|cause| {
                let message = format!("cannot reach {}: {cause}", url.authority());
                Error::unexpected(message).set_retryable(true)
            })?
            .into_parts();
        Ok(Response::from_parts(head, read_up_to(body.into_reader(), MAX_REPLY_LEN)?.into()))
    }
}
