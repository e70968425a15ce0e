//! A database and its client as a group, for a user who is not root, on a host with no network.

use std::collections::BTreeSet;
use std::env;

use calve_harness::Namespace;
use calve_tests::manual::follow;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use rustix::process::Signal;

use crate::sandboxes::python;
use crate::sandboxes::unprivileged::with_subordinate_ids;

/// Connects once, and ends at the first reply that is wrong. It nearly always has a large reply
/// outstanding. The original keeps going while `/run/busy` exists. Otherwise each round takes a byte
/// from `/run/go`, which leaves the lab's CPU free. `/run/state` has its round and its group.
const CLIENT: &str = r#"
import itertools, json, os, socket, time
db = socket.create_connection(("db", 6379))
replies = db.makefile("rb")
def send(*words):
    db.sendall(b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(w), w) for w in words))
def receive():
    line = replies.readline()
    has_body = line[:1] == b"$" and line != b"$-1\r\n"
    return replies.read(int(line[1:]) + 2)[:-2] if has_body else line[1:-2]
send(b"CLIENT", b"ID")
connection, owner = receive().decode(), b"-1"
os.mkfifo("/run/go")
go = os.open("/run/go", os.O_RDWR)
for round in itertools.count(1):
    group, value = json.load(open("/run/calve/identity"))["group"], os.urandom(16) * 6000
    send(b"INCR", b"rounds"), send(b"GETSET", b"owner", group.encode()), send(b"ECHO", value)
    if round == 1 or group == "shop" and os.path.exists("/run/busy"):
        time.sleep(0.2)
    else:
        os.read(go, 1)
    assert receive() == b"%d" % round
    assert receive() == owner
    assert receive() == value
    owner = group.encode()
    with open("/run/next", "w") as file:
        print(round, group, socket.gethostname(), connection, value[:16].hex(), file=file)
    os.rename("/run/next", "/run/state")
"#;

/// Waits for two more rounds, and returns the client's group, hostname, connection and random bytes.
fn await_rounds(workspace: &Workspace, app: &str) -> Result<Vec<String>> {
    let script = "until [ -e /run/state ]; do sleep 1; done; read first _ </run/state
        printf 123 >/run/go
        while read round rest </run/state; [ $round -lt $((first + 2)) ]; do sleep 0.5; done; echo $rest";
    let state = workspace.sh(&format!("calve exec {app} --timeout 4m -- sh -c '{script}'"))?;
    Ok(state.split(' ').map(String::from).collect())
}

#[test]
fn a_database_and_its_client_are_forked_in_mid_traffic_and_each_pair_goes_on_alone() -> Result<()> {
    require!(StandardKvm, Root, Python, Redis);
    with_subordinate_ids("", || {
        Namespace::new()?.enter(|| {
            let workspace = python::nobodys_workspace()?;
            fs::copy(env::var("CALVE_TEST_REDIS_ROOTFS")?, workspace.scratch.path("redis.tar"))?;
            follow(
                &workspace,
                &["guides/groups.md#start-a-group", "guides/groups.md#fork-a-group"],
            )?;
            workspace.scratch.file("client.py", CLIENT)?;
            workspace.sh(r#"calve exec -d app -- python3 -c "$(cat client.py)""#)?;
            let connection = await_rounds(&workspace, "app")?.remove(2);
            check_forks(&workspace, &connection)?;
            check_one_members_life(&workspace, &connection)?;
            follow(&workspace, &["guides/groups.md#snapshot-a-group"])?;
            workspace.sh("calve clone shop.snap -d --name later")?;
            assert_eq!(await_rounds(&workspace, "later-app")?[..3], ["later", "app", &connection]);
            workspace.sh("calve rm --all")?;
            workspace.await_no_trace()
        })
    })
}

fn check_forks(workspace: &Workspace, connection: &str) -> Result<()> {
    // A route that the guest has added would not outlast a reset of eth0.
    workspace.sh("calve exec app -- sh -c 'ip route add 192.0.2.0/24 dev eth0; touch /run/busy; echo >/run/go'
        calve fork --group shop -d --name a; calve fork --group shop -d --name b
        calve fork --group shop -d --name c; calve exec app -- rm /run/busy")?;
    let mut random = BTreeSet::new();
    for (group, app) in [("a", "a-app"), ("b", "b-app"), ("c", "c-app"), ("shop", "app")] {
        let mut state = await_rounds(workspace, app)?;
        random.insert(state.remove(3));
        assert_eq!(state, [group, "app", connection]);
        let script = "redis-cli -h db get owner; ip route | grep -c 192.0.2.0";
        let seen = workspace.sh(&format!("calve exec {app} -- sh -c '{script}'"))?;
        assert_eq!(seen, format!("{group}\n1"));
    }
    assert_eq!(random.len(), 4);

    // Only this group has a third member.
    workspace.sh("calve rm --group c; calve fork a-db -d --name cache --network a")?;
    let ping =
        "calve exec a-app -- sh -c 'ping -c 1 -s 3000 -W 60 cache | grep -o \"from [0-9.]*\"'";
    assert_eq!(workspace.sh(ping)?, "from 10.213.0.10");
    for target in ["cache", "10.213.0.10", "example.com", "203.0.113.1"] {
        workspace.exits_with(1, &format!("calve exec b-app -- ping -c 1 -W 2 {target}"))?;
    }
    workspace.sh("calve rm --group a b").map(drop)
}

fn check_one_members_life(workspace: &Workspace, connection: &str) -> Result<()> {
    workspace.sh("calve rename db store; calve suspend store")?;
    workspace.exits_with(1, "calve exec app -- redis-cli -h db ping")?;
    workspace.sh("calve resume store")?;
    assert_eq!(await_rounds(workspace, "app")?[2], connection);
    // The client does not talk to the member that goes back. That one's rules leave the group open.
    let answer = workspace.sh(
        "calve fork store -d --name spare --network shop --net user --allow a.test >&2
        calve checkpoint spare early >&2; calve exec app -- redis-cli -h spare set stock 0 >&2
        calve rollback spare early; calve exec app -- redis-cli -h spare get stock",
    )?;
    assert_eq!(answer, "10");

    Process::of(workspace.pid("spare", "pid")?).signal(Signal::KILL)?;
    eventually("the member has stopped", || Ok(workspace.info("spare")?["state"] == "stopped"))?;
    let answer = workspace.sh("calve start spare >&2
        calve exec spare -- sh -c 'hostname; redis-cli -h db get stock'; calve rm spare")?;
    assert_eq!(answer, "spare\n10");
    Ok(())
}
