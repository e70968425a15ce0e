//! Two servers with one store, each with a home of its own as if on its own host.

use calve_harness::e2b::Remote;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::{assert_refused, info, list, post, read_word, serve, write_word};

#[test]
fn a_paused_sandbox_goes_on_at_either_server_and_never_at_both() -> Result<()> {
    require!(Kvm, Root);
    let (one, other) = (Workspace::with_snapshot()?, Workspace::with_snapshot()?);
    let store = one.scratch.directory("store")?;
    let flags = |prefix| format!("--store file://{} --id-prefix {prefix}", store.display());
    let first = serve(&one, &flags("a"))?;
    fs::create_dir(other.home.join("server"))?;
    fs::copy(one.home.join("server/api-key"), other.home.join("server/api-key"))?;
    let second = serve(&other, &flags("b"))?;
    let (a, b) = (&first.client, &second.client.clone());
    let connect = |client, sandbox| post(client, sandbox, "/connect", json!({}));
    let pause = |client, sandbox| post(client, sandbox, "/pause", json!({}))?.success();

    let sandbox = a.create(json!({"metadata": {"a": "b"}}))?;
    assert!(sandbox.id.starts_with('a'));
    assert_eq!(connect(b, &sandbox)?.status, 404);
    // It is resumed where it was paused, elsewhere, and where an old copy has been left.
    for (step, (from, to, idle)) in (1..).zip([(a, a, b), (a, b, a), (b, a, b), (a, b, a)]) {
        write_word(from, &sandbox, step)?;
        pause(from, &sandbox)?;
        assert_eq!(info(to, &sandbox)?.json()?["metadata"], json!({"a": "b"}));
        let reply = connect(to, &sandbox)?.success()?;
        assert_eq!((reply.status, Remote::of(&reply.json()?)?), (201, sandbox.clone()));
        assert_eq!(read_word(to, &sandbox)?, step);
        if step != 2 {
            assert_eq!(connect(idle, &sandbox)?.status, 404);
            assert_eq!(list(idle, "")?, [""; 0]);
        }
    }
    // A server that cannot resume it leaves it to the other.
    for (broken, workspace, working) in [(b, &other, a), (a, &one, b)] {
        pause(broken, &sandbox)?;
        workspace.sh("truncate -s 0 home/sandboxes/a*/saved/suspended/state")?;
        assert_eq!(connect(broken, &sandbox)?.status, 500);
        assert_eq!(connect(working, &sandbox)?.status, 201);
        assert_eq!(read_word(working, &sandbox)?, 4);
    }
    pause(b, &sandbox)?;
    let ticket = store.join(format!("{}.ticket", sandbox.id));
    let sealed = fs::read(&ticket)?;
    assert!(!String::from_utf8_lossy(&sealed).contains(&sandbox.token));
    fs::write(&ticket, [&sealed[..], b"."].concat())?;
    assert_refused(connect(a, &sandbox)?, 500, "damaged");
    // As if the server had been killed before it wrote the ticket.
    fs::remove_file(&ticket)?;
    assert_eq!(post(b, &sandbox, "/pause", json!({}))?.status, 409);
    fs::remove_file(&ticket)?;
    drop(second);
    let second = serve(&other, &flags("b"))?;
    eventually("the next server offers it", || Ok(ticket.exists()))?;
    a.kill(&sandbox)?;
    assert_eq!(post(&second.client, &sandbox, "/connect", json!({}))?.status, 404);

    // A pause that cannot be stored leaves the sandbox running.
    let local = a.create(json!({}))?;
    let obstacle = store.join(format!("{}.ticket/in-the-way", local.id));
    fs::create_dir_all(&obstacle)?;
    assert_eq!(post(a, &local, "/pause", json!({}))?.status, 503);
    write_word(a, &local, 9)?;
    fs::remove_dir_all(obstacle.parent().unwrap())?;
    pause(a, &local)?;
    a.kill(&local)?;
    assert_eq!(one.sh(&format!("calve store ls --json file://{}", store.display()))?, "[]");
    assert_eq!((one.ps()?, other.ps()?), (vec![], vec![]));
    Ok(())
}

#[test]
fn paused_sandboxes_outlast_a_change_of_the_api_key() -> Result<()> {
    require!(Kvm, Root);
    let (one, other) = (Workspace::with_snapshot()?, Workspace::with_snapshot()?);
    let store = one.scratch.directory("store")?;
    let (flags, key_file) = (format!("--store file://{}", store.display()), "server/api-key");
    let old = serve(&one, &flags)?;
    let (stays, moves) = (old.client.create(json!({}))?, old.client.create(json!({}))?);
    for sandbox in [&stays, &moves] {
        write_word(&old.client, sandbox, 7)?;
        post(&old.client, sandbox, "/pause", json!({}))?.success()?;
    }
    drop(old);

    let second = serve(&other, &flags)?;
    assert_refused(info(&second.client, &moves)?, 500, "another API key");
    fs::copy(other.home.join(key_file), one.home.join(key_file))?;
    let first = serve(&one, &flags)?;
    eventually("its ticket has the new key", || Ok(info(&second.client, &moves)?.status == 200))?;
    for (client, sandbox) in [(&first.client, &stays), (&second.client, &moves)] {
        assert_eq!(post(client, sandbox, "/connect", json!({}))?.status, 201);
        assert_eq!(read_word(client, sandbox)?, 7);
    }
    assert_eq!(info(&first.client, &moves)?.status, 404);
    Ok(())
}
