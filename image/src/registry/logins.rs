//! The user's logins, from the files of Docker and Podman and the helpers that those name.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::reference::canonical_registry;
use crate::error::{Context, invalid, quoted};

/// The name under which Docker gives its own registry's login to a helper.
const DOCKER_HUB_SERVER: &str = "https://index.docker.io/v1/";
/// The user name by which a helper says that its secret is an identity token.
const TOKEN_USER: &str = "<token>";

#[derive(Debug, PartialEq)]
pub(super) enum Login {
    /// An `Authorization` header with a user name and a password.
    Basic(String),
    /// An OAuth 2 refresh token, for the registry's token service.
    IdentityToken(String),
}

/// The outcome of a search.
pub(super) struct Found {
    pub(super) login: Option<Login>,
    /// Why a file or a helper gave none. A public image needs no login, so these only explain a
    /// refusal.
    pub(super) problems: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LoginFile {
    auths: Option<BTreeMap<String, Entry>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperReply {
    username: String,
    secret: String,
}

/// The files to search, in order. A file that a variable chooses hides the default ones.
pub(super) fn default_files() -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    files_for(env::home_dir(), variable)
}

fn files_for(home: Option<PathBuf>, variable: impl Fn(&str) -> Option<PathBuf>) -> Vec<PathBuf> {
    let docker = variable("DOCKER_CONFIG").map(|directory| directory.join("config.json"));
    let chosen = Vec::from_iter([variable("REGISTRY_AUTH_FILE"), docker].into_iter().flatten());
    if !chosen.is_empty() {
        return chosen;
    }
    let in_home = |path| home.as_ref().map(|home| home.join(path));
    let podman = |directory: PathBuf| directory.join("containers/auth.json");
    let uid = rustix::process::getuid().as_raw();
    let without_session = || format!("/run/containers/{uid}/auth.json").into();
    let files = [
        in_home(".docker/config.json"),
        Some(variable("XDG_RUNTIME_DIR").map_or_else(without_session, podman)),
        variable("XDG_CONFIG_HOME").or_else(|| in_home(".config")).map(podman),
    ];
    files.into_iter().flatten().collect()
}

/// The first login in `files` that is for this repository.
pub(super) fn find(files: &[PathBuf], registry: &str, repository: &str) -> io::Result<Found> {
    let mut problems = Vec::new();
    for path in files {
        let file = match fs::read(path) {
            Ok(bytes) => LoginFile::parse(&bytes).with_context(|| path.display())?,
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => {
                problems.push(format!("{path:?} cannot be read: {error}"));
                continue;
            }
        };
        let mut login = None;
        if let Some((helper, server)) = file.helper(registry) {
            let program = format!("docker-credential-{helper}");
            match ask_helper(Path::new(&program), server) {
                Ok(given) => login = given,
                Err(error) => problems.push(format!("{program:?} gave no login: {error}")),
            }
        }
        if let Some(login) = login.or_else(|| file.login(registry, repository)) {
            return Ok(Found { login: Some(login), problems });
        }
    }
    Ok(Found { login: None, problems })
}

impl LoginFile {
    fn parse(bytes: &[u8]) -> io::Result<Self> {
        let (json, ..) = encoding_rs::UTF_8.decode(bytes);
        if json.trim().is_empty() {
            return Ok(Self::default());
        }
        // The parser's own message could quote a password.
        serde_json::from_str(&json)
            .map_err(|error| invalid(format!("line {} is not valid; repair it", error.line())))
    }

    /// The helper for this registry, and the name under which that knows it.
    fn helper<'a>(&'a self, registry: &'a str) -> Option<(&'a str, &'a str)> {
        let mut own = self.cred_helpers.iter().flatten();
        let (helper, server) = match own.find(|(server, _)| split_server(server).0 == registry) {
            Some((server, helper)) => (helper, server.as_str()),
            None if registry == canonical_registry("docker.io") => {
                (self.creds_store.as_ref()?, DOCKER_HUB_SERVER)
            }
            None => (self.creds_store.as_ref()?, registry),
        };
        (!helper.is_empty() && !helper.contains('/')).then_some((helper.as_str(), server))
    }

    /// The login for the longest namespace that holds the repository.
    fn login(&self, registry: &str, repository: &str) -> Option<Login> {
        let logins = self.auths.iter().flatten().filter_map(|(server, entry)| {
            let (host, namespace) = split_server(server);
            let applies = host == registry && Path::new(repository).starts_with(namespace);
            Some((namespace.len(), entry.login().filter(|_| applies)?))
        });
        logins.max_by_key(|(len, _)| *len).map(|(_, login)| login)
    }
}

impl Entry {
    fn login(&self) -> Option<Login> {
        if !self.identitytoken.is_empty() {
            Some(Login::IdentityToken(self.identitytoken.clone()))
        } else if !self.auth.is_empty() {
            Some(Login::Basic(format!("Basic {}", self.auth.trim())))
        } else {
            Login::new(&self.username, &self.password)
        }
    }
}

impl Login {
    fn new(user: &str, secret: &str) -> Option<Self> {
        match user {
            "" => None,
            TOKEN_USER => Some(Self::IdentityToken(secret.into())),
            _ => {
                let encoded = BASE64_STANDARD.encode(format!("{user}:{secret}"));
                Some(Self::Basic(format!("Basic {encoded}")))
            }
        }
    }
}

/// The registry and the namespace of a key. Docker writes a host or a URL, such as
/// `https://index.docker.io/v1/`, and Podman a host with any part of a repository's name.
fn split_server(server: &str) -> (String, &str) {
    let (is_url, rest) = server.split_once("://").map_or((false, server), |(_, it)| (true, it));
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let is_api_path = is_url || matches!(path, "v1/" | "v2/");
    (canonical_registry(host), if is_api_path { "" } else { path })
}

fn ask_helper(program: &Path, server: &str) -> io::Result<Option<Login>> {
    let mut command = Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // If it has exited already, its status says more.
        let _ = input.write_all(server.as_bytes());
    }
    let output = child.wait_with_output()?;
    if !output.status.success() {
        return Err(io::Error::other(quoted([output.stdout, output.stderr].concat().trim_ascii())));
    }
    let reply: HelperReply =
        serde_json::from_slice(&output.stdout).map_err(|_| invalid("its reply is not valid"))?;
    Ok(Login::new(&reply.username, &reply.secret))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HUB: &str = "registry-1.docker.io";

    fn basic(encoded: &str) -> Option<Login> {
        Some(Login::Basic(format!("Basic {encoded}")))
    }

    #[test]
    fn a_login_is_only_for_its_registry_and_its_namespace() {
        let json = r#"{"auths": {"https://index.docker.io/v1/": {"auth": "hub"}, "helper": {},
            "r.example:5000": {"username": "a", "password": "b"}, "q.example/a": {"auth": "a"},
            "q.example/a/b": {"auth": "ab"}, "t.example": {"auth": "x", "identitytoken": "t"}}}"#;
        let file = LoginFile::parse(json.as_bytes()).unwrap();
        assert_eq!(file.login(HUB, "library/python"), basic("hub"));
        assert_eq!(file.login("r.example:5000", "app"), basic("YTpi"));
        assert_eq!((file.login("r.example", "app"), file.login("helper", "app")), (None, None));
        let logins = ["a/b/c", "a/bc", "ab"].map(|repository| file.login("q.example", repository));
        assert_eq!(logins, [basic("ab"), basic("a"), None]);
        assert_eq!(file.login("t.example", "app"), Some(Login::IdentityToken("t".into())));
    }

    #[test]
    fn podmans_files_are_searched_after_dockers_unless_a_variable_chooses_one() {
        let top = tempfile::tempdir().unwrap();
        let write = |name: &str, registries: &[&str]| {
            let auths = registries.iter().map(|&it| (it, serde_json::json!({"auth": name})));
            let (path, auths) = (top.path().join(name), serde_json::Value::from_iter(auths));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, serde_json::json!({"auths": auths}).to_string()).unwrap();
        };
        let names = [".docker/config.json", "containers/auth.json", ".config/containers/auth.json"];
        let registries = ["a", "b", "c"];
        (0..3).for_each(|index| write(names[index], &registries[..=index]));
        let logins = |set: &str, value: &str| {
            let variable = |name: &str| (name == set).then(|| top.path().join(value));
            let files = files_for(Some(top.path().into()), variable);
            registries.map(|registry| find(&files, registry, "app").unwrap().login)
        };
        assert_eq!(logins("XDG_RUNTIME_DIR", ""), names.map(basic));
        assert_eq!(
            logins("REGISTRY_AUTH_FILE", names[1]),
            [basic(names[1]), basic(names[1]), None]
        );
        assert_eq!(logins("DOCKER_CONFIG", ".docker"), [basic(names[0]), None, None]);
    }

    #[test]
    fn a_registrys_own_helper_comes_before_the_store() {
        let json = r#"{"credsStore": "all", "credHelpers": {"r.example": "own", "s.example": ""}}"#;
        let file = LoginFile::parse(json.as_bytes()).unwrap();
        assert_eq!(file.helper("r.example"), Some(("own", "r.example")));
        assert_eq!(file.helper("q.example"), Some(("all", "q.example")));
        assert_eq!(file.helper(HUB), Some(("all", DOCKER_HUB_SERVER)));
        assert_eq!(file.helper("s.example"), None);
    }

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        let json = "\u{feff}{\r\n\"auths\": {\"r.example\": {\"auth\": \"a\"}}}\r\n";
        assert_eq!(LoginFile::parse(json.as_bytes()).unwrap().login("r.example", "a"), basic("a"));
        assert!(LoginFile::parse(b"\n").unwrap().auths.is_none());
        let utf16 = Vec::from_iter(json.encode_utf16().flat_map(u16::to_le_bytes));
        assert_eq!(LoginFile::parse(&utf16).unwrap().login("r.example", "a"), basic("a"));
    }
}
