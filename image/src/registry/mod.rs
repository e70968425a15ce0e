//! The pulling half of the OCI distribution protocol.

pub(crate) mod auth;
pub(crate) mod http;
mod logins;
mod reference;

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use url::Url;

use self::http::{Authorizations, Client, Response, TIMEOUT};
use self::logins::{Found, Login};
pub(crate) use self::reference::Reference;
use self::reference::canonical_registry;
use crate::Options;
use crate::error::{Context, NETWORK, invalid, quoted};
use crate::source::oci::{Blob, MAX_DOCUMENT, Manifest, Origin};
use crate::stream::{BUFFER, read_all, read_up_to, tap};

/// The pauses before a request is made again.
const RETRY_DELAYS_MS: [u64; 3] = [200, 800, 2000];
/// How many servers on the way of one request may each ask for a login.
const MAX_CHALLENGERS: usize = 3;

/// A client that pulls one image from a registry.
pub(crate) struct Registry<'a> {
    reference: &'a Reference,
    options: &'a Options,
    client: Client,
    root: Url,
    authorizations: Authorizations,
    /// The registry that last asked for a login, and the problems of the search for one.
    last_search: Option<(String, Vec<String>)>,
    /// What the last refusal gave as `Retry-After`.
    pause: Duration,
}

/// Token services use either name, or both.
#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl<'a> Registry<'a> {
    pub(crate) fn connect(reference: &'a Reference, options: &'a Options) -> io::Result<Self> {
        let (client, root) = Client::new(&reference.registry, TIMEOUT)?;
        let (authorizations, pause) = (Authorizations::new(), Duration::ZERO);
        Ok(Self { reference, options, client, root, authorizations, last_search: None, pause })
    }

    /// The image's manifest for this host.
    pub(crate) fn manifest(&mut self) -> io::Result<Manifest> {
        let top = self.document(&format!("manifests/{}", self.reference.version()));
        let top = top.with_context(|| "its manifest")?;
        if let Some(digest) = &self.reference.digest {
            digest.verify_bytes(&top)?;
        }
        let fetch = &mut |digest: &_| self.document(&format!("manifests/{digest}"));
        Manifest::resolve(top, Origin::Other, fetch)
    }

    pub(crate) fn config(&mut self, manifest: &Manifest) -> io::Result<Vec<u8>> {
        self.document(&format!("blobs/{}", manifest.config.digest))
            .with_context(|| "its configuration")
    }

    /// Puts a layer at `path`, and reports how many of its bytes have arrived.
    pub(crate) fn download_layer(
        &mut self,
        layer: &Blob,
        path: &Path,
        report: &mut dyn FnMut(u64),
    ) -> io::Result<()> {
        self.with_retries(|this| this.download(layer, path, report))
            .with_context(|| format!("layer {}", layer.digest))
    }

    fn download(
        &mut self,
        blob: &Blob,
        path: &Path,
        report: &mut dyn FnMut(u64),
    ) -> io::Result<()> {
        let response = self.get(&format!("blobs/{}", blob.digest))?;
        let (mut hasher, mut received) = (blob.digest.hasher(), 0);
        let watch = |bytes: &[u8]| {
            hasher.update(bytes);
            received += bytes.len() as u64;
            report(received);
            Ok(())
        };
        let mut file = BufWriter::with_capacity(BUFFER, File::create(path)?);
        if io::copy(&mut tap(response.take(blob.size), watch), &mut file)? < blob.size {
            return Err(io::Error::new(NETWORK, "the registry sent only a part of it"));
        }
        file.flush()?;
        blob.digest.verify(hasher)
    }

    fn document(&mut self, path: &str) -> io::Result<Vec<u8>> {
        self.with_retries(|this| read_all(this.get(path)?, MAX_DOCUMENT))
    }

    fn with_retries<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> io::Result<T>,
    ) -> io::Result<T> {
        for delay in RETRY_DELAYS_MS.map(Duration::from_millis) {
            match attempt(self) {
                Err(error) if error.kind() == NETWORK && self.pause <= TIMEOUT => {
                    std::thread::sleep(delay.max(std::mem::take(&mut self.pause)));
                }
                outcome => return outcome,
            }
        }
        attempt(self)
    }

    fn get(&mut self, path: &str) -> io::Result<Response> {
        let url = http::join(&self.root, &format!("/v2/{}/{path}", self.reference.repository))?;
        let mut challengers = Vec::new();
        loop {
            let response = self.client.get(&url, &self.authorizations)?;
            // A server asks at the first request to it, and when its token has expired.
            let server = response.url.origin();
            let may_ask = !challengers.contains(&server) && challengers.len() < MAX_CHALLENGERS;
            if response.status != 401 || response.challenges.is_empty() || !may_ask {
                return self.require_success(response);
            }
            match self.authenticate(&response)? {
                Some(header) => self.authorizations.insert(server.clone(), header),
                None => self.authorizations.remove(&server),
            };
            challengers.push(server);
        }
    }

    /// The registry and the repository that a URL is in. A redirect may have led to others than the
    /// image's, which must not get its login.
    fn place_of(&self, url: &Url) -> (String, String) {
        let Reference { registry, repository, .. } = self.reference;
        let is_own = url.origin() == self.root.origin();
        let in_path = url.path().strip_prefix("/v2/").and_then(|it| it.rsplitn(3, '/').nth(2));
        let registry = if is_own { registry.clone() } else { canonical_registry(url.authority()) };
        (registry, in_path.unwrap_or(repository).into())
    }

    /// The `Authorization` header that meets one of the challenges of `refusal`.
    fn authenticate(&mut self, refusal: &Response) -> io::Result<Option<String>> {
        let (registry, repository) = self.place_of(&refusal.url);
        let files = self.options.docker_config.clone();
        let files = files.map_or_else(logins::default_files, |file| vec![file]);
        let Found { login, problems } = logins::find(&files, &registry, &repository)?;
        self.last_search = Some((registry, problems));
        let bearer = refusal.challenges.iter().find_map(|header| auth::bearer_challenge(header));
        let Some(bearer) = bearer else {
            return Ok(if let Some(Login::Basic(header)) = login { Some(header) } else { None });
        };

        let realm =
            bearer.get("realm").ok_or_else(|| invalid("the registry names no token service"))?;
        let mut url = http::parse(realm)?;
        let default_scope = format!("repository:{repository}:pull");
        let scopes = bearer.get("scope").unwrap_or(&default_scope);
        let service = bearer.get("service").map(|service| ("service", service.as_str()));
        let response = if let Some(Login::IdentityToken(token)) = &login {
            let mut form = vec![("grant_type", "refresh_token"), ("refresh_token", token)];
            form.extend([("client_id", "calve"), ("scope", scopes)].into_iter().chain(service));
            self.client.post(&url, &form)?
        } else {
            let scopes = scopes.split(' ').map(|scope| ("scope", scope));
            url.query_pairs_mut().extend_pairs(scopes.chain(service));
            let mut authorizations = Authorizations::new();
            if let Some(Login::Basic(header)) = login {
                authorizations.insert(url.origin(), header);
            }
            self.client.get(&url, &authorizations)?
        };
        let response = self.require_success(response)?;
        let reply =
            serde_json::from_slice::<TokenResponse>(&read_all(response, MAX_DOCUMENT)?).ok();
        let tokens = reply.into_iter().flat_map(|reply| [reply.token, reply.access_token]);
        match tokens.flatten().find(|token| !token.is_empty()) {
            Some(token) => Ok(Some(format!("Bearer {token}"))),
            None => Err(invalid("the registry's token service gave no token")),
        }
    }

    fn require_success(&mut self, response: Response) -> io::Result<Response> {
        let (kind, remedy) = match response.status {
            200 => return Ok(response),
            401 | 403 => {
                let (registry, problems) = match &self.last_search {
                    Some((registry, problems)) => (registry, &problems[..]),
                    None => (&self.reference.registry, &[][..]),
                };
                let problems = String::from_iter(problems.iter().map(|it| format!("; {it}")));
                let remedy = format!(
                    "{problems}; check the name, or log in to {registry} with Docker or Podman, or \
                     under \"auths\" in Docker's config.json"
                );
                (ErrorKind::PermissionDenied, remedy)
            }
            404 => (ErrorKind::NotFound, "; check the name and the tag".to_owned()),
            408 | 429 | 500.. => (NETWORK, String::new()),
            _ => (ErrorKind::InvalidData, String::new()),
        };
        let status = response.status;
        self.pause = response.retry_after;
        let body = read_up_to(response, BUFFER as u64).unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let texts = ["message", "code"].map(|field| body["errors"][0][field].as_str());
        let message = texts.into_iter().flatten().find(|text| !text.is_empty());
        let message =
            message.map(|text| format!(" {}", quoted(text.as_bytes()))).unwrap_or_default();
        Err(io::Error::new(kind, format!("the registry answers {status}{message}{remedy}")))
    }
}
