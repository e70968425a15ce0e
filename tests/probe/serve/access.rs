//! Who gets an answer, and what the server tells its log.

use std::os::unix::fs::PermissionsExt;

use calve_harness::e2b::Server;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::{assert_refused, log, serve};

const CONTROL_ROUTES: &str = "POST /v2/sandboxes, POST /sandboxes, GET /v2/sandboxes, \
    GET /sandboxes/ID, DELETE /sandboxes/ID, POST /v2/sandboxes/ID/connect, \
    POST /sandboxes/ID/connect, POST /sandboxes/ID/timeout, POST /sandboxes/ID/pause, \
    PUT /sandboxes/ID/paused-retention, PUT /sandboxes/ID/network, POST /sandboxes/ID/fork, \
    GET /sandboxes/ID/metrics, POST /sandboxes/ID/snapshots, GET /snapshots, POST /templates/tags, \
    DELETE /templates/tags, GET /templates/aliases/base, GET /templates/base/tags, \
    DELETE /templates/base, POST /v3/templates, GET /templates/a/files/b, \
    POST /v2/templates/a/builds/b, GET /templates/a/builds/b/status, GET /metrics, GET /unknown, \
    PUT /uploads/b, PUT /uploads/b?expires=99999999999&signature=00, GET /files?path=a, \
    POST /files?path=a&signature=v1_a";
const ENVD_ROUTES: &str = "GET /files?path=a, POST /files?path=a, GET /files?signature=v1_a, \
    POST /process.Process/Start, POST /process.Process/Connect, POST /process.Process/List, \
    POST /process.Process/SendInput, POST /process.Process/StreamInput, \
    POST /process.Process/CloseStdin, POST /process.Process/SendSignal, POST /process.Process/Update, \
    POST /filesystem.Filesystem/Stat, POST /filesystem.Filesystem/MakeDir, \
    POST /filesystem.Filesystem/Move, POST /filesystem.Filesystem/Remove, \
    POST /filesystem.Filesystem/ListDir, POST /filesystem.Filesystem/WatchDir, \
    POST /filesystem.Filesystem/CreateWatcher, POST /filesystem.Filesystem/GetWatcherEvents, \
    POST /filesystem.Filesystem/RemoveWatcher, GET /envs";
const INTERPRETER_ROUTES: &str = "POST /execute, GET /contexts, POST /contexts, \
    POST /contexts/default/restart, DELETE /contexts/default, GET /unknown";

fn routes(table: &str) -> impl Iterator<Item = (&str, &str)> {
    table.split(", ").filter_map(|route| route.split_once(' '))
}

#[test]
fn no_route_but_the_health_checks_answers_without_its_own_credential() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "")?;
    let client = &server.client;
    let own = client.create(json!({"network": {"allowPublicTraffic": false}}))?;
    let other = client.create(json!({}))?;
    let status = |method, path: &str, headers: &[(&str, &str)]| {
        client.ask(method, path, headers, Value::Null).map(|reply| reply.status)
    };
    // Each wrong credential is tried in every header that can hold one.
    let refuses = |table, to: &[(&str, &str)], secrets: &[&str], expected| {
        for ((method, path), secret) in
            routes(table).flat_map(|it| secrets.iter().map(move |s| (it, s)))
        {
            let names = ["x-api-key", "x-access-token", "e2b-traffic-access-token"];
            let shown =
                names.map(|name| (name, *secret)).into_iter().filter(|_| !secret.is_empty());
            let headers = Vec::from_iter(shown.chain(to.iter().copied()));
            let found = status(method, &path.replace("ID", &own.id), &headers)?;
            assert_eq!(found, expected, "{method} {path} with {headers:?}");
        }
        anyhow::Ok(())
    };
    refuses(CONTROL_ROUTES, &[], &["", &own.token, &client.key[..client.key.len() - 1]], 401)?;
    let strangers = ["", &client.key, &other.token, &other.traffic_token, &own.token[1..]];
    for (port, table, expected) in [
        ("49983", ENVD_ROUTES, 401),
        ("49999", INTERPRETER_ROUTES, 401),
        ("80", "GET /health", 403),
    ] {
        let by_header = [("e2b-sandbox-id", own.id.as_str()), ("e2b-sandbox-port", port)];
        refuses(table, &by_header, &strangers, expected)?;
        refuses(table, &[("host", &format!("{port}-{}.localhost", own.id))], &strangers, expected)?;
    }
    // The token that a site's visitors get runs nothing.
    for (port, table) in [("49983", ENVD_ROUTES), ("49999", "POST /execute")] {
        let to = [("e2b-sandbox-id", own.id.as_str()), ("e2b-sandbox-port", port)];
        refuses(table, &to, &[&own.traffic_token], 401)?;
    }
    assert_eq!(status("GET", "/health", &[])?, 200);
    assert_eq!(status("GET", "/health", &[("e2b-sandbox-id", &own.id)])?, 204);
    assert_eq!(client.run(&own, &["ping"])?, client.run(&other, &["ping"])?);

    let bearer = format!("Bearer {}", client.key);
    let metrics = client.ask("GET", "/metrics", &[("authorization", &bearer)], Value::Null)?.body;
    let expected = ["calve_sandboxes{state=\"running\"} 2\n", "calve_create_seconds_count 2\n"];
    assert_mentions(&metrics, &expected);
    eventually("the last request is logged", || {
        Ok(log(&workspace).matches("\"/metrics\"").count() == 4)
    })?;
    let log = log(&workspace);
    for line in log.lines() {
        assert!(serde_json::from_str::<Value>(line)?["event"].is_string(), "{line}");
    }
    for secret in [&client.key, &own.id, &own.token, &own.traffic_token, "signature"] {
        assert!(!log.contains(secret), "{secret}");
    }
    Ok(())
}

#[test]
fn a_request_names_only_the_templates_that_were_offered() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name foreign0123456789abcdef01234")?;
    let server = serve(&workspace, "--base-image 'python:*'")?;
    let (client, path) = (&server.client, workspace.scratch.path("snap").display().to_string());
    for name in ["snap", "./snap", &path, &format!("file://{path}"), "../server", ""] {
        let reply = client.call("POST", "/v2/sandboxes", json!({"templateID": name}))?;
        assert_refused(reply, 404, "no template");
    }
    for id in ["foreign0123456789abcdef01234", "..%2Fapi-key"] {
        assert_refused(
            client.call("DELETE", &format!("/sandboxes/{id}"), Value::Null)?,
            404,
            "not found",
        );
    }
    assert_refused(client.call("DELETE", "/templates/base", Value::Null)?, 403, "operator");
    assert_refused(client.call("DELETE", "/templates/..%2F..", Value::Null)?, 404, "no such");
    assert_refused(client.call("GET", "/templates/a/files/..%2Fb", Value::Null)?, 400, "hash");
    let request = |name| client.call("POST", "/v3/templates", json!({"name": name}));
    assert_refused(request("base")?, 403, "operator");
    assert_refused(request("../a")?, 400, "name");
    let id = request("mine")?.json()?["buildID"].take();
    let start = |body| {
        client.call("POST", &format!("/v2/templates/a/builds/{}", id.as_str().unwrap()), body)
    };
    assert_refused(start(json!({"fromImage": "app"}))?, 403, "--base-image");
    assert_refused(start(json!({"fromImage": "python:3\nCOPY . /"}))?, 403, "--base-image");
    assert_refused(start(json!({"fromImage": "python:3 AS a"}))?, 400, "name of an image");
    assert_refused(start(json!({"fromTemplate": "base"}))?, 400, "no image");
    Ok(())
}

#[test]
fn the_key_is_given_or_kept_privately_and_crosses_a_network_only_in_tls() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let first = serve(&workspace, "")?;
    assert_mentions(&workspace.refusal("calve serve --listen 127.0.0.1:0")?, &["another server"]);
    let key = first.client.key.clone();
    drop(first);
    assert_eq!(serve(&workspace, "")?.client.key, key);
    let file = workspace.home.join("server/api-key");
    assert_eq!(fs::read_to_string(&file)?.trim(), key);
    assert_eq!(file.metadata()?.permissions().mode() & 0o777, 0o600);

    for (line, reason) in [
        ("CALVE_API_KEY= calve serve --listen 127.0.0.1:0", "20 or more"),
        ("calve serve --listen 0.0.0.0:0", "--behind-proxy"),
        ("calve serve --listen 0.0.0.0:0 --behind-proxy", "--url"),
        ("calve serve --listen 127.0.0.1:0 --url https://a.test/path", "--url"),
        ("calve serve --listen 127.0.0.1:0 --template a=missing", "missing"),
        ("calve serve --listen 127.0.0.1:0 --tls-cert probe --tls-key probe", "probe"),
    ] {
        assert_mentions(&workspace.refusal(line)?, &[reason]);
    }

    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    let pem = |label: &str, der: &[u8]| {
        let text = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, der);
        format!("-----BEGIN {label}-----\r\n{text}\r\n-----END {label}-----\r\n")
    };
    workspace.scratch.file("cert.pem", pem("CERTIFICATE", made.cert.der()))?;
    workspace.scratch.file("key.pem", pem("PRIVATE KEY", &made.signing_key.serialize_der()))?;
    let (mut command, given) = (workspace.command("calve"), "e2b_0123456789abcdef0123");
    command.args("serve --listen 127.0.0.1:0 --tls-cert cert.pem --tls-key key.pem".split(' '));
    command.env("CALVE_API_KEY", given).stderr(std::process::Stdio::null());
    let server = Server::start(&mut command)?;
    let fetch = |url: &str, key: &str| {
        workspace.sh(&format!(
            "curl -s --noproxy '*' --cacert cert.pem -o /dev/null -w '%{{http_code}}' \
             -H 'X-API-Key: {key}' {url}/v2/sandboxes || :"
        ))
    };
    let url = &server.client.url;
    let found =
        [fetch(url, given)?, fetch(url, &key)?, fetch(&url.replace("https", "http"), given)?];
    assert_eq!(found, ["200", "401", "000"]);
    Ok(())
}
