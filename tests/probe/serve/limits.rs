//! What is past a limit is refused, and the server goes on.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use ring::digest::{SHA256, digest};

use super::{assert_refused, post, serve};

#[test]
fn sandboxes_memory_timeouts_and_bodies_are_bounded() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "--max-sandboxes 3 --max-memory 64M --max-timeout 1h")?;
    let client = &server.client;
    let create = |body| client.call("POST", "/v2/sandboxes", body);
    assert_refused(create(json!({"timeout": 3601}))?, 400, "--max-timeout");
    assert_refused(create(json!({"metadata": {"a": "b".repeat(70_000)}}))?, 400, "64 KiB");
    assert_refused(create(json!({"metadata": {"a": "b".repeat(2 << 20)}}))?, 413, "1 MiB");

    let first = client.create(json!({}))?;
    let forks = post(client, &first, "/fork", json!({"count": 2, "timeout": 3000}))?.json()?;
    assert_eq!((forks[0]["sandbox"].is_object(), &forks[1]["error"]["code"]), (true, &json!(429)));
    assert_refused(create(json!({}))?, 429, "--max-memory");
    post(client, &first, "/pause", json!({}))?.success()?;
    let third = client.create(json!({}))?;
    assert_refused(post(client, &first, "/connect", json!({}))?, 429, "--max-memory");
    post(client, &third, "/pause", json!({}))?.success()?;
    assert_refused(create(json!({}))?, 429, "--max-sandboxes");
    client.kill(&third)?;
    let last = client.create(json!({}))?;

    // These are answered before any of the body is sent.
    for (target, len) in [("/process.Process/List", 9_u64 << 20), ("/files?path=a", 65 << 30)] {
        let mut socket = TcpStream::connect(client.url.trim_start_matches("http://"))?;
        let headers = last.headers().map(|(name, value)| format!("{name}: {value}\r\n")).concat();
        write!(
            socket,
            "POST {target} HTTP/1.1\r\nHost: a\r\n{headers}Content-Length: {len}\r\n\r\n"
        )?;
        let status = BufReader::new(socket).lines().next().context("there is no reply")??;
        assert_mentions(&status, &[if len < 1 << 30 { " 429 " } else { " 413 " }]);
    }
    Ok(())
}

#[test]
fn stalled_signed_uploads_do_not_hold_up_the_owner() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "")?;
    let (client, sandbox) = (&server.client, server.client.create(json!({}))?);
    let signed = digest(&SHA256, format!("a:write::{}", sandbox.token).as_bytes());
    let signature = BASE64_STANDARD_NO_PAD.encode(signed).replace('+', "%2B");
    let mut uploads = Vec::new();
    for index in 0..=256 {
        let mut socket = TcpStream::connect(client.url.trim_start_matches("http://"))?;
        write!(
            socket,
            "POST /files?path=a&signature=v1_{signature} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\n\
             Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 99\r\n\r\n"
        )?;
        let status = BufReader::new(&socket).lines().next().context("there is no reply")??;
        assert_mentions(&status, &[if index < 256 { " 100 " } else { " 429 " }]);
        uploads.push(socket);
    }
    client.run(&sandbox, &["ping"]).map(drop)
}

#[test]
fn a_full_disk_and_a_flood_of_requests_are_refused() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let sandbox = serve(&workspace, "")?.client.create(json!({}))?;
    let mut command = workspace.command("calve");
    command.args("serve --listen 127.0.0.1:0 --template base=snap --pool 0".split(' '));
    command.args(["--min-free-disk", "1000000G", "--max-rate", "5"]);
    let server = calve_harness::e2b::Server::start(command.stderr(std::process::Stdio::null()))?;
    let client = &server.client;
    assert_refused(client.call("POST", "/v2/sandboxes", json!({}))?, 507, "--min-free-disk");
    for action in ["/pause", "/snapshots", "/fork"] {
        assert_refused(post(client, &sandbox, action, json!({}))?, 507, "--min-free-disk");
    }
    client.run(&sandbox, &["ping"])?;

    let key = [("x-api-key", client.key.as_str())];
    for (path, headers) in [("/snapshots", &key[..]), ("/files?path=a", &sandbox.headers())] {
        let is_refused = || {
            let response = client.send("GET", path, headers, ())?;
            anyhow::Ok(response.status() == 429 && response.headers().contains_key("retry-after"))
        };
        eventually("a burst is refused", || {
            (0..20).try_fold(false, |any, _| Ok(any | is_refused()?))
        })?;
        eventually("it is served again", || Ok(!is_refused()?))?;
    }
    Ok(())
}
