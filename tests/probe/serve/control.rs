//! A sandbox's life through the control routes.

use calve_harness::Namespace;
use calve_harness::e2b::Remote;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::{assert_refused, info, list, on_every_page, post, read_word, serve, write_word};

#[test]
fn a_sandbox_keeps_its_state_through_pauses_forks_and_snapshots() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "--template other=./snap")?;
    let client = &server.client;
    let first = client.create(json!({"templateID": "other", "timeout": 3000}))?;
    assert!(calve_sandbox::Home::at(&workspace.home)?.info(&first.id)?.is_from_pool);
    write_word(client, &first, 1)?;

    let ends = || anyhow::Ok(info(client, &first)?.json()?["endAt"].take());
    let before = ends()?;
    assert_eq!(post(client, &first, "/connect", json!({"timeout": 1}))?.status, 200);
    assert_eq!(ends()?, before);
    assert_eq!(post(client, &first, "/timeout", json!({"timeout": 2000}))?.status, 204);
    assert!(ends()?.as_str() < before.as_str());

    assert_eq!(post(client, &first, "/pause", json!({}))?.status, 204);
    assert_refused(post(client, &first, "/pause", json!({}))?, 409, "already paused");
    assert_refused(post(client, &first, "/timeout", json!({"timeout": 9}))?, 404, "not found");
    assert_refused(
        client.ask("GET", "/health", &first.headers(), Value::Null)?,
        502,
        "was not found",
    );
    assert_eq!(client.start(&first, &["ping"])?.status(), 502);
    let paused = workspace.info(&first.id)?;
    assert_eq!((&paused["state"], &paused["deadline"]), (&json!("suspended"), &Value::Null));
    let resumed = post(client, &first, "/connect", json!({}))?;
    assert_eq!((resumed.status, Remote::of(&resumed.json()?)?), (201, first.clone()));

    let forks = post(client, &first, "/fork", json!({"count": 2, "timeout": 3000}))?.json()?;
    let [a, b] = [Remote::of(&forks[0]["sandbox"])?, Remote::of(&forks[1]["sandbox"])?];
    assert!(a.token != first.token && a.token != b.token);
    write_word(client, &a, 2)?;
    let save = |from| post(client, from, "/snapshots", json!({"name": "saved"}))?.success()?.json();
    assert_eq!(save(&b)?, json!({"snapshotID": "saved:default", "names": ["saved:default"]}));
    let of_b = client.create(json!({"templateID": "saved"}))?;
    save(&a)?;
    let of_a = client.create(json!({"templateID": "saved:default"}))?;
    let snapshots = || calve_tests::scratch::names_in(workspace.home.join("server/snapshots"));
    assert_eq!(snapshots()?.len(), 1);
    assert_eq!(client.call("DELETE", "/templates/saved%3Adefault", Value::Null)?.status, 204);
    assert_eq!(snapshots()?.len(), 0);
    for (sandbox, expected) in [(&first, 1), (&a, 2), (&b, 1), (&of_a, 2), (&of_b, 1)] {
        post(client, sandbox, "/pause", json!({}))?.success()?;
        post(client, sandbox, "/connect", json!({}))?.success()?;
        assert_eq!(read_word(client, sandbox)?, expected);
    }

    post(client, &b, "/pause", json!({"requireHealthyGuest": true}))?.success()?;
    assert_eq!(list(client, "state=paused")?, [b.id.as_str()]);
    assert!(client.run(&a, &["poweroff"]).is_err());
    eventually("the guest's end is seen", || Ok(info(client, &a)?.status == 404))?;
    assert_refused(client.call("DELETE", &a.path(""), Value::Null)?, 404, "not found");
    [&first, &b, &of_a, &of_b].into_iter().try_for_each(|sandbox| client.kill(sandbox))?;
    assert_eq!(client.start(&first, &["ping"])?.status(), 502);
    drop(server);
    workspace.await_no_trace()
}

#[test]
fn deadlines_kill_or_pause_and_hold_while_no_server_runs() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "")?;
    let client = &server.client;
    let killed = client.create(json!({}))?;
    let woken = client.create(json!({"autoPause": true, "autoResume": {"enabled": true}}))?;
    let retained = client.create(json!({"autoPause": true, "pausedRetentionSeconds": 3000}))?;
    write_word(client, &woken, 5)?;
    for sandbox in [&killed, &woken, &retained] {
        post(client, sandbox, "/timeout", json!({"timeout": 0}))?.success()?;
    }
    eventually("the deadlines have been acted on", || {
        let states = Vec::from_iter(workspace.ps()?.iter().map(|info| info["state"].clone()));
        Ok(states == ["suspended"; 2])
    })?;
    assert_eq!(info(client, &killed)?.status, 404);
    assert!(info(client, &retained)?.json()?["expiresAt"].is_string());
    assert_eq!(read_word(client, &woken)?, 5);
    let retention = json!({"pausedRetentionSeconds": 0});
    client.call("PUT", &retained.path("/paused-retention"), retention)?.success()?;
    eventually("its retention has passed", || Ok(workspace.ps()?.len() == 1))?;

    let orphan = client.create(json!({}))?;
    post(client, &orphan, "/timeout", json!({"timeout": 1}))?.success()?;
    let before = info(client, &woken)?;
    drop(server);
    eventually("its supervisor has ended it", || Ok(workspace.ps()?.len() == 1))?;
    let server = serve(&workspace, "")?;
    assert_eq!(list(&server.client, "")?, [woken.id.as_str()]);
    let [before, after] = [before.json()?, info(&server.client, &woken)?.json()?];
    assert_eq!((&before["endAt"], &before["lifecycle"]), (&after["endAt"], &after["lifecycle"]));
    Ok(())
}

#[test]
fn the_list_is_filtered_ordered_and_paged() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "--template other=snap")?;
    let (client, mut made) = (&server.client, Vec::new());
    for number in 0..5 {
        let metadata = json!({"a b": "c&d=100%", "odd": (number % 2).to_string()});
        let template = if number == 3 { "other" } else { "base" };
        made.push(client.create(json!({"templateID": template, "metadata": metadata}))?);
        // Times are in milliseconds, and the order of a tie is not that of creation.
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
    post(client, &made[1], "/pause", json!({}))?.success()?;
    let started = info(client, &made[3])?.json()?["startedAt"].take();
    let after = format!("startedAfter={}", started.as_str().unwrap().replace('Z', "%2B00:00"));
    for (query, expected) in [
        ("limit=2&source=unknown", &[4, 3, 2, 1, 0][..]),
        ("limit=1&order=asc&state=running", &[0, 2, 3, 4]),
        ("state=paused", &[1]),
        ("state=paused,running&template=other", &[3]),
        (&after, &[4, 3]),
        ("metadata=odd%3D1%26a%252520b%3Dc%252526d%25253D100%252525", &[3, 1]),
        ("metadata=odd%3D2", &[]),
    ] {
        let expected = Vec::from_iter(expected.iter().map(|&index| made[index].id.as_str()));
        assert_eq!(list(client, query)?, expected, "{query}");
    }
    let bad = ["limit=101", "order=up", "state=dead", "nextToken=a", "startedAfter=today"];
    for query in bad.into_iter().chain(["template=other:v1"]) {
        assert_eq!(client.call("GET", &format!("/v2/sandboxes?{query}"), Value::Null)?.status, 400);
    }
    Ok(())
}

#[test]
fn snapshots_are_listed_by_name_and_by_source_in_pages() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "")?;
    let client = &server.client;
    let [one, other] = [client.create(json!({}))?, client.create(json!({}))?];
    for (source, name) in [(&one, "a:v1"), (&other, "a:v2"), (&one, "b")] {
        post(client, source, "/snapshots", json!({"name": name}))?.success()?;
    }
    for (query, expected) in [
        ("limit=2", &["b:default", "a:v2", "a:v1"][..]),
        ("limit=1&name=a", &["a:v2", "a:v1"]),
        ("name=a%3Av1", &["a:v1"]),
        (&format!("sandboxID={}", one.id), &["b:default", "a:v1"]),
        (&format!("sandboxID={}&name=b", other.id), &[]),
    ] {
        let listed = on_every_page(client, &format!("/snapshots?{query}"), "snapshotID")?;
        assert_eq!(listed, expected, "{query}");
    }
    Ok(())
}

#[test]
fn a_field_is_obeyed_or_refused_and_a_repeated_create_makes_nothing_new() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "")?;
    let client = &server.client;
    for (body, reason) in [
        (json!({"volumeMounts": [{"name": "a", "path": "/a"}]}), "volumeMounts"),
        (json!({"mcp": {"a": {}}}), "mcp"),
        (json!({"future": false}), "future"),
        (json!({"secure": false}), "secure"),
        (json!({"autoPause": true, "autoPauseMemory": false}), "autoPauseMemory"),
        (json!({"memoryMB": 64}), "32 MiB"),
        (json!({"envVars": {"a=b": "c"}}), "variable"),
        (json!({"timeout": -1}), "malformed"),
        (json!({"network": {"rules": {"a.test": []}}}), "rules"),
        (json!({"network": {"httpsPorts": [443]}}), "httpsPorts"),
        (json!({"network": {"exposeLocalhostPorts": false}}), "exposeLocalhostPorts"),
        (json!({"network": {"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"]}}), "no network"),
    ] {
        assert_refused(client.call("POST", "/v2/sandboxes", body)?, 400, reason);
    }
    let body = json!({"iam": null, "volumeMounts": [], "secure": true, "memoryMB": 32});
    let headers = [("x-api-key", client.key.as_str()), ("idempotency-key", "once")];
    let create = |body: &Value| client.ask("POST", "/v2/sandboxes", &headers, body.clone());
    let first = create(&body)?.success()?;
    assert_eq!(create(&body)?, first);
    assert_refused(create(&json!({}))?, 409, "Idempotency-Key");
    let sandbox = Remote::of(&first.json()?)?;
    for action in ["/pause", "/connect", "/snapshots"] {
        assert_refused(post(client, &sandbox, action, json!({"memory": false}))?, 400, "memory");
    }
    assert_refused(client.call("GET", "/volumes", Value::Null)?, 501, "/volumes");
    assert_eq!(workspace.ps()?.len(), 1);
    Ok(())
}

/// The SDKs take 404 for an unknown template, and create again after 502 or 503.
#[test]
fn a_create_that_fails_is_an_internal_error_and_leaves_nothing() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    let server = serve(&workspace, "")?;
    // The record is written once the guest runs.
    fs::remove_dir(workspace.home.join("server/sandboxes"))?;
    assert_refused(server.client.call("POST", "/v2/sandboxes", json!({}))?, 500, "No such");
    assert_eq!(list(&server.client, "")?, [""; 0]);
    eventually("its guest has ended", || Ok(workspace.ps()?.is_empty()))?;
    Ok(())
}

/// The probe guest sends no packet, and `tests/linux/network` has what the rules do.
#[test]
fn network_rules_become_the_sandboxes_and_never_open_the_host() -> Result<()> {
    require!(Kvm, Root);
    Namespace::new()?.enter(|| {
        let workspace = Workspace::with_probe()?;
        workspace.sh("ip link set lo up; ip address add 93.184.216.2/32 dev lo
            calve run -d --name a --kernel probe --mem 32M --net user
            calve snapshot a -o snap
            calve update a --allow a.test; calve snapshot a -o ruled; calve rm a")?;
        let refusal = workspace.refusal("calve serve --listen 127.0.0.1:0 --template a=ruled")?;
        assert_mentions(&refusal, &["network rules"]);
        let server = serve(&workspace, "")?;
        let client = &server.client;
        let rules = |sandbox: &Remote| {
            workspace.info(&sandbox.id).map(|info| json!([info["allow"], info["deny"]]))
        };
        let network = json!({"allowOut": ["*.a.test"], "denyOut": ["0.0.0.0/0"]});
        let sandbox = client.create(json!({"network": network}))?;
        let fork = post(client, &sandbox, "/fork", json!({"timeout": 3000}))?.json()?;
        assert_eq!(rules(&Remote::of(&fork[0]["sandbox"])?)?, json!([["*.a.test"], ["public"]]));
        let saved = post(client, &sandbox, "/snapshots", json!({}))?.json()?["snapshotID"].take();
        assert_eq!(rules(&client.create(json!({"templateID": saved}))?)?, json!([[], []]));

        let update = |body| client.call("PUT", &sandbox.path("/network"), body);
        for host in ["127.0.0.1", "169.254.169.254", "10.0.0.0/8", "private", "93.184.216.2"] {
            let body = json!({"allowOut": [host], "denyOut": ["0.0.0.0/0"]});
            assert_refused(update(body)?, 400, "allowOut");
        }
        for (body, expected) in [
            (json!({"allow_internet_access": false}), json!([[], ["public"]])),
            (json!({"denyOut": ["93.184.216.0/24"]}), json!([[], ["93.184.216.0/24"]])),
            (json!({}), json!([[], []])),
        ] {
            assert_eq!((update(body)?.status, rules(&sandbox)?), (204, expected));
        }
        Ok(())
    })
}
