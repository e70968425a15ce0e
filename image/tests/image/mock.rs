//! Pulls from scripted servers on loopback: tokens, redirects and failures.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::fixture::{Blobs, Fixture, assert_fails};
use crate::inspect::{Fs, run};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) path: String,
    host: String,
    authorization: Option<String>,
    body: String,
}

pub(crate) struct Mock {
    pub(crate) address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub(crate) fn start(mut answer: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock =
            Self { address: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let requests = mock.requests.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let mut reader = BufReader::new(&stream);
                let lines = reader.by_ref().lines().map(Result::unwrap);
                let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let header =
                    |name| lines.iter().find_map(|line| Some(line.strip_prefix(name)?.into()));
                let len = header("content-length: ").map_or(0, |it: String| it.parse().unwrap());
                let request = Request {
                    body: io::read_to_string(reader.take(len)).unwrap(),
                    path: lines[0].split(' ').nth(1).unwrap().into(),
                    host: header("host: ").unwrap(),
                    authorization: header("authorization: "),
                };
                requests.lock().unwrap().push(request.clone());
                let _ = stream.write_all(&answer(&request));
            }
        });
        mock
    }

    pub(crate) fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    fn image(&self) -> String {
        format!("{}/app", self.address)
    }
}

pub(crate) fn reply(status: u16, header: &str, body: &[u8]) -> Vec<u8> {
    let head =
        format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}", body.len());
    let separator = if header.is_empty() { "" } else { "\r\n" };
    [format!("{head}{separator}{header}\r\n\r\n").as_bytes(), body].concat()
}

/// Serves an image to anybody, by the last part of the path.
fn content() -> impl Fn(&Request) -> Vec<u8> {
    let mut blobs = Blobs::default();
    let top = blobs.greeting("hello")["digest"].as_str().unwrap().to_owned();
    move |request| {
        let name = request.path.rsplit('/').next().unwrap();
        match blobs.0.get(if name == "latest" { top.as_str() } else { name }) {
            Some(bytes) => reply(200, "", bytes),
            None => reply(404, "", b""),
        }
    }
}

fn challenge(host: &str) -> Vec<u8> {
    reply(
        401,
        &format!(
            r#"WWW-Authenticate: Bearer realm="http://{host}/token",service="a b",scope="c:d e""#
        ),
        b"",
    )
}

fn log_in(fixture: &Fixture, registry: &Mock) {
    fixture.write(
        "config.json",
        json!({"auths": {&registry.address: {"auth": "bG9naW4="}}}).to_string(),
    );
}

#[test]
fn tokens_are_renewed_and_do_not_follow_redirects() {
    let storage = Mock::start(content());
    let (elsewhere, serve) = (storage.address.clone(), content());
    let mut valid = 0;
    let registry = Mock::start(move |request| match request.path.as_str() {
        "/token?scope=c%3Ad&scope=e&service=a+b" => {
            let field = ["token", "access_token"][valid % 2];
            reply(200, "", json!({field: valid.to_string()}).to_string().as_bytes())
        }
        _ if request.authorization != Some(format!("Bearer {valid}")) => challenge(&request.host),
        path if path.starts_with("/v2/app/blobs") => {
            reply(302, &format!("Location: /moved{path}"), b"")
        }
        path => {
            valid += 1;
            match path.starts_with("/moved") {
                true => reply(307, &format!("Location: http://{elsewhere}{path}"), b""),
                false => serve(request),
            }
        }
    });
    for login in [None, Some("Basic bG9naW4=")] {
        let fixture = Fixture::new();
        if login.is_some() {
            log_in(&fixture, &registry);
        }
        assert_eq!(
            Fs::checked(&fixture.pull(&registry.image()).unwrap()).read("greeting"),
            b"hello"
        );
        let token_request = registry.requests().into_iter().rfind(|r| r.path.starts_with("/token"));
        assert_eq!(token_request.unwrap().authorization.as_deref(), login);
    }
    let leaked: Vec<_> = storage.requests().into_iter().map(|r| r.authorization).collect();
    assert_eq!(leaked, [None, None, None, None]);
}

/// A registry that gives a token for a request that `admits`, and an image for that token.
fn guarded(admits: impl Fn(&Request) -> bool + Send + 'static) -> Mock {
    let serve = content();
    Mock::start(move |request| match request.authorization.as_deref() {
        _ if request.path.starts_with("/token") && admits(request) => {
            reply(200, "", br#"{"access_token": "own"}"#)
        }
        Some("Bearer own") => serve(request),
        _ => challenge(&request.host),
    })
}

#[test]
fn a_registry_behind_a_redirect_gets_its_own_login_and_never_the_firsts() {
    let second = guarded(|request| request.authorization.as_deref() == Some("Basic c2Vjb25k"));
    let elsewhere = second.address.clone();
    let first = Mock::start(move |request| match request.authorization {
        Some(_) => reply(307, &format!("Location: http://{elsewhere}{}", request.path), b""),
        None => reply(401, "WWW-Authenticate: Basic realm=\"first\"", b""),
    });
    let fixture = Fixture::new();
    log_in(&fixture, &first);
    assert_fails!(fixture.pull(&first.image()), Denied, &format!("log in to {}", second.address));
    assert!(second.requests().iter().all(|request| request.authorization.is_none()));

    let auths =
        json!({&first.address: {"auth": "bG9naW4="}, &second.address: {"auth": "c2Vjb25k"}});
    fixture.write("config.json", json!({"auths": auths}).to_string());
    assert_eq!(Fs::checked(&fixture.pull(&first.image()).unwrap()).read("greeting"), b"hello");
    let seen = |mock: &Mock| {
        BTreeSet::from_iter(mock.requests().into_iter().filter_map(|it| it.authorization))
    };
    assert_eq!(seen(&first), ["Basic bG9naW4=".into()].into());
    assert_eq!(seen(&second), ["Basic c2Vjb25k".into(), "Bearer own".into()].into());
}

#[test]
fn a_credential_helper_gives_a_password_or_an_identity_token() {
    let registry = guarded(|request| {
        request.authorization.as_deref() == Some("Basic YTpi")
            || request.body.starts_with("grant_type=refresh_token&refresh_token=b&")
    });
    for user in ["a", "<token>"] {
        let fixture = Fixture::new();
        fixture.write("config.json", "\u{feff}{\"credsStore\": \"calve-test\"}\r\n");
        assert_fails!(fixture.pull(&registry.image()), Denied, "docker-credential-calve-test");
        let script = format!(
            "#!/bin/sh\nread -r server; [ \"$1 $server\" = 'get {}' ] && echo '{}'",
            registry.address,
            json!({"Username": user, "Secret": "b"})
        );
        // If this process wrote it, another test's child could inherit it open: ETXTBSY.
        let helper = fixture.path("bin/docker-credential-calve-test");
        run(Command::new("install").arg("-D").arg(fixture.write("helper", script)).arg(helper));
        run(fixture.child(&registry.image()).env("PATH", fixture.path("bin")));
        assert_eq!(
            Fs::checked(&fixture.pull(&registry.image()).unwrap()).read("greeting"),
            b"hello"
        );
    }
}

#[test]
fn a_public_image_needs_no_helper_that_works() {
    let (fixture, registry) = (Fixture::new(), guarded(|_| true));
    fixture.write("config.json", r#"{"credsStore": "calve-test-absent"}"#);
    assert_eq!(Fs::checked(&fixture.pull(&registry.image()).unwrap()).read("greeting"), b"hello");
}

#[test]
fn failures_are_retried() {
    let (serve, mut count, mut busy_until) = (content(), 0, Instant::now());
    let registry = Mock::start(move |request| {
        count += 1;
        let whole = serve(request);
        match count {
            _ if Instant::now() < busy_until => reply(400, "", b""),
            2 => {
                busy_until = Instant::now() + Duration::from_secs(1);
                reply(503, "Retry-After: 1", b"")
            }
            4 => Vec::new(),
            6 | 8 => whole[..whole.len() - 10].to_vec(),
            _ => whole,
        }
    });
    let fixture = Fixture::new();
    assert_eq!(Fs::checked(&fixture.pull(&registry.image()).unwrap()).read("greeting"), b"hello");
    assert_eq!(registry.requests().len(), 9);
}

#[test]
fn a_registry_that_misbehaves_is_given_up_on() {
    let pull = |answer: Vec<u8>| Fixture::new().pull(&Mock::start(move |_| answer.clone()).image());
    let busy = reply(429, "Retry-After: 3600", br#"{"errors": [{"code": "TOOMANYREQUESTS"}]}"#);
    assert_fails!(pull(busy), Network, "429 \"TOOMANYREQUESTS\"");
    assert_fails!(pull(reply(503, "", b"")), Network, "503");
    assert_fails!(pull(reply(200, "", &vec![b' '; 5 << 20])), TooLarge, "4 MiB");
    assert_fails!(pull(reply(200, "", br#"{"schemaVersion": 1}"#)), Invalid, "version 2");

    let endless = Mock::start(|request| match request.path.as_str() {
        "/v2/" => reply(200, "", b""),
        _ => reply(302, "Location: again", b""),
    });
    assert_fails!(Fixture::new().pull(&endless.image()), Invalid, "redirects");
}

#[test]
fn loopback_is_reached_without_the_proxy() {
    let (registry, proxy) = (Mock::start(content()), Mock::start(|_| reply(502, "", b"")));
    let fixture = Fixture::new();
    let mut child = fixture.child(&registry.image());
    run(child.env("ALL_PROXY", &proxy.address).env_remove("NO_PROXY").env_remove("no_proxy"));
    assert!(proxy.requests().is_empty() && !registry.requests().is_empty());
}
