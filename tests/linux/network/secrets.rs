//! Secrets that are added on the way out, for a user with no rights.

use calve_tests::manual::example;
use calve_tests::needs::releases;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::internet::{Internet, with_internet};

/// The guide's values.
const VALUE: &str = "sk-my-real-key";
const NEXT_VALUE: &str = "sk-my-next-key";
const SYSTEM_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Makes a request of each kind, and holds calve's certificates to the checks that Python 3.13 has
/// by default. A response has the request's head in its body, so `/quiet` is what is asked for.
const CLIENT: &str = r#"
import base64, http.client, json, os, socket, ssl, sys
def report(kind, error, trace):
    print("line", trace.tb_lineno, repr(error), flush=True)
    open("/run/calve/ready").read()
sys.excepthook = report
key = os.environ["API_KEY"]
tls, lenient = ssl.create_default_context(), ssl.create_default_context()
tls.verify_flags |= ssl.VERIFY_X509_STRICT
lenient.verify_flags &= ~ssl.VERIFY_X509_STRICT
def connect(host, port=443):
    context = tls if (host, port) == ("a.test", 443) else lenient
    return http.client.HTTPSConnection(host, port, context=context)
def ask(connection, label, body=None, **headers):
    connection.request("POST", "/quiet", body, {"Label": label, "Key": key, **headers})
    response = connection.getresponse()
    response.read()
    return response.status

api = connect("a.test")
first = ask(api, "first"), api.sock
basic = "Basic " + base64.b64encode(f"git:{key}".encode()).decode()
second = ask(api, "second", b"x" * 300_000, Authorization=basic), api.sock
assert first == second == (200, api.sock)
assert ask(connect("a.test"), "fronted", Host="shared.test") == 421
for host, port in ("b.test", 443), ("shared.test", 443), ("a.test", 8443):
    assert ask(connect(host, port), "elsewhere") == 200
assert ask(http.client.HTTPConnection("a.test"), "elsewhere") == 200
with tls.wrap_socket(socket.create_connection(("a.test", 443)), server_hostname="a.test") as raw:
    upgrade = "Connection: Upgrade\r\nUpgrade: websocket"
    raw.sendall(f"GET / HTTP/1.1\r\nHost: a.test\r\nLabel: upgrade\r\nKey: {key}\r\n{upgrade}\r\n\r\n".encode())
    lines = raw.makefile()
    while lines.readline().strip():
        pass
    raw.sendall(b"frame\n")
    assert lines.readline() == "frame\n"

ask(connect("a.test"), json.load(open("/run/calve/ready"))["input"])
"#;

/// Calls the API with whatever a new process has.
const CALL: &str = r#"python3 -c '
import os, sys, urllib.request as http
headers = {"Label": sys.argv[1], "Key": os.environ["API_KEY"]}
http.urlopen(http.Request("https://a.test/quiet", headers=headers))'"#;

/// The `Label` and the `Key` of each request that has reached a server since the last call.
fn keys_seen(internet: &Internet) -> Vec<String> {
    let header =
        |head: &str, name| Some(head.lines().find_map(|it| it.strip_prefix(name))?.to_owned());
    let describe = |head: &String| {
        let basic = header(head, "Authorization: ").map(|it| format!(" {it}")).unwrap_or_default();
        Some(format!("{} {}{basic}", header(head, "Label: ")?, header(head, "Key: ")?))
    };
    internet.seen().iter().filter_map(describe).collect()
}

fn follow(workspace: &Workspace, key: &str) -> Result<String> {
    let script = example(key)?.replace("api.example.com/", "a.test/quiet");
    let script = script.replace("--rootfs ./py", "--rootfs ./py --mem 128M");
    workspace
        .sh(&format!("export API_KEY={VALUE}\n{}", script.replace("api.example.com", "a.test")))
}

#[test]
fn only_its_host_gets_a_secret_and_no_snapshot_does() -> Result<()> {
    require!(StandardKvm, Python, Root);
    with_internet(|internet| {
        internet.publish("/quiet", "ok");
        let workspace = internet.workspace()?;
        workspace.scratch.file("client.py", CLIENT)?;
        let printed = follow(&workspace, "guides/secrets.md#call-an-api")?;
        let ["agent", placeholder, "200"] = printed.lines().collect::<Vec<_>>()[..] else {
            panic!("{printed}");
        };
        assert!(internet.seen().iter().any(|head| head.contains(&format!("Bearer {VALUE}\r\n"))));

        let failure =
            workspace.sh(r#"calve exec agent -d -- python3 -c "$(cat client.py)" >process
            calve snapshot agent --when-ready --timeout 10m -o warm
            calve process logs agent $(cat process) 2>&1"#)?;
        assert_eq!(failure, "");
        let mut expected = vec![format!("first {VALUE}")];
        expected.push(format!("second {VALUE} Basic Z2l0OnNrLW15LXJlYWwta2V5"));
        expected.extend(vec![format!("elsewhere {placeholder}"); 4]);
        expected.push(format!("upgrade {VALUE}"));
        assert_eq!(keys_seen(internet), expected);

        // The process that waits has loaded the CA and the placeholder.
        let wait = "-- sh -c 'while pidof python3 >/dev/null; do sleep 0.2; done'";
        workspace.sh(&format!(
            "env -u SSL_CERT_FILE calve fork agent --input forked {wait}
            API_KEY=$'{NEXT_VALUE}\\r' calve clone warm --secret API_KEY@a.test --input cloned {wait}"
        ))?;
        assert_eq!(
            keys_seen(internet),
            [format!("forked {VALUE}"), format!("cloned {NEXT_VALUE}")]
        );

        // As on Fedora, the system's bundle is a link. A file of the user's has a byte order mark.
        workspace.sh(&format!(
            "calve process kill agent $(cat process)
            calve exec agent <ca.pem -- sh -ec 'mkdir -p /etc/ssl/certs; cat >/srv/system.pem
                ln -sf /srv/system.pem {SYSTEM_BUNDLE}
                printf \"\\357\\273\\277# Own\\r\\n\" | cat - /srv/system.pem >/srv/own.pem'
            calve snapshot agent -o idle"
        ))?;

        // Another home has another CA, which a new process trusts.
        let elsewhere = format!(
            "CALVE_HOME=$PWD/other API_KEY={VALUE} calve clone idle --secret API_KEY@a.test \\
                --env PIP_CERT=/srv/own.pem -- sh -ec '\"$@\"; grep -q \"^# Own\" $PIP_CERT
                test -L {SYSTEM_BUNDLE}; SSL_CERT_FILE={SYSTEM_BUNDLE} \"$@\"' - {CALL} moved"
        );
        assert!(workspace.exits_with(0, &elsewhere)?.stderr.contains("has a new CA"));
        assert_eq!(keys_seen(internet), vec![format!("moved {VALUE}"); 2]);

        assert_eq!(follow(&workspace, "guides/secrets.md#fork-clone-and-suspend")?, placeholder);
        follow(&workspace, "guides/secrets.md#fork-clone-and-suspend:2")?;
        workspace.sh(&format!(
            "calve exec agent -- {CALL} resumed; calve checkpoint agent a
            calve exec agent -- sh -c 'sync; poweroff -f' || calve wait agent || :
            calve start agent; calve exec agent -- {CALL} booted
            calve rollback agent a; calve exec agent -- {CALL} rolled-back"
        ))?;
        let labels = ["resumed", "booted", "rolled-back"];
        assert_eq!(keys_seen(internet), labels.map(|label| format!("{label} {NEXT_VALUE}")));

        // The placeholder shows that the search can see into the guest's RAM.
        let search = |text: &str| {
            workspace
                .sh(&format!("grep -rlF -D skip -e '{text}' warm home/sandboxes || test $? = 1"))
        };
        assert!(search(placeholder)?.contains("warm/memory"));
        assert_eq!(search("sk-my-\nZ2l0OnNrLW15")?, "");
        Ok(())
    })
}

#[test]
fn a_clone_with_an_earlier_releases_agent_can_be_given_a_secret() -> Result<()> {
    require!(StandardKvm, Python, Root, Releases);
    with_internet(|internet| {
        internet.publish("/quiet", "ok");
        for release in releases() {
            let workspace = internet.workspace()?;
            workspace
                .command("install")
                .arg(release.directory.join("calve"))
                .arg("bin/old")
                .exits_with(0)?;
            // The releases would replace each other's conversions in the cache that all tests share.
            workspace.sh(&format!(
                "rm home/images
                old run -d --name old --rootfs py --mem 128M; old snapshot old -o snap; old rm old
                API_KEY={VALUE} calve clone snap --net user --secret API_KEY@a.test -- {CALL} old"
            ))?;
            assert_eq!(keys_seen(internet), [format!("old {VALUE}")]);
        }
        Ok(())
    })
}
