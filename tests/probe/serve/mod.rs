//! `calve serve`, with the probe guest as its template. `tests/e2b` has the real SDKs, on Linux.

mod access;
mod control;
mod kills;
mod limits;
mod stores;

use calve_harness::Reply;
use calve_harness::e2b::{Client, Remote, Server};
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

/// A word of the probe guest's RAM, which stands in for a file.
const WORD: &str = "0x1000000";

/// Serves the workspace's snapshot as `base`, and logs to its file `log`.
fn serve(workspace: &Workspace, flags: &str) -> Result<Server> {
    let line = "calve serve --listen 127.0.0.1:0 --template base=snap --pool 1 --min-free-disk 1M";
    let mut command = workspace.command("sh");
    command.args(["-c", &format!("exec {line} {flags} 2>>log")]).env_remove("CALVE_API_KEY");
    Server::start(&mut command).with_context(|| log(workspace))
}

fn log(workspace: &Workspace) -> String {
    fs::read_to_string(workspace.scratch.path("log")).unwrap_or_default()
}

fn write_word(client: &Client, sandbox: &Remote, value: u64) -> Result<()> {
    client.run(sandbox, &["poke", WORD, &value.to_string()]).map(drop)
}

fn read_word(client: &Client, sandbox: &Remote) -> Result<u64> {
    let answer = client.run(sandbox, &["peek", WORD])?;
    Ok(u64::from_str_radix(answer.trim_start_matches("= "), 16)?)
}

fn post(client: &Client, sandbox: &Remote, action: &str, body: Value) -> Result<Reply> {
    client.call("POST", &sandbox.path(action), body)
}

fn info(client: &Client, sandbox: &Remote) -> Result<Reply> {
    client.call("GET", &sandbox.path(""), Value::Null)
}

fn list(client: &Client, query: &str) -> Result<Vec<String>> {
    on_every_page(client, &format!("/v2/sandboxes?{query}"), "sandboxID")
}

/// One field of each item of a paged list, whose `target` has a query.
fn on_every_page(client: &Client, target: &str, field: &str) -> Result<Vec<String>> {
    let (mut ids, mut token) = (Vec::new(), String::new());
    loop {
        let path = format!("{target}&nextToken={token}");
        let mut response = client.send("GET", &path, &[("x-api-key", &client.key)], ())?;
        let page: Vec<Value> = serde_json::from_str(&response.body_mut().read_to_string()?)?;
        ids.extend(page.iter().filter_map(|it| it[field].as_str()).map(String::from));
        let Some(next) = response.headers().get("x-next-token") else { return Ok(ids) };
        token = next.to_str()?.into();
    }
}

/// In a namespace, since the guide's port may be taken on the host.
#[test]
fn the_guides_server_prints_what_the_guide_shows() -> Result<()> {
    require!(Kvm, Root);
    calve_harness::Namespace::new()?.enter(|| {
        let workspace = Workspace::with_snapshot()?;
        workspace.sh("ip link set lo up; mv snap py.snap")?;
        let line = calve_tests::manual::example("guides/e2b.md#start-the-server")?;
        let mut command = workspace.command("sh");
        command.args(["-c", &format!("exec 2>log; exec {line}")]).env_remove("CALVE_API_KEY");
        let server = Server::start(&mut command)?;
        assert_eq!(server.client.url, "http://127.0.0.1:7420");
        for name in ["base", "code-interpreter-v1"] {
            server.client.create(json!({"templateID": name}))?;
        }
        assert_eq!(workspace.sh("calve ps --label calve.serve | grep -c running")?, "2");
        Ok(())
    })
}

#[track_caller]
fn assert_refused(reply: Reply, status: u16, reason: &str) {
    assert_eq!(reply.status, status, "{}", reply.body);
    assert_eq!(reply.json().unwrap()["code"], status);
    assert_mentions(&reply.body, &[reason]);
}
