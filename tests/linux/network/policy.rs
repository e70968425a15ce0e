//! `--allow` and `--deny`, as the programs in a guest meet them.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use calve_tests::manual::follow;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::internet::{HOST, HOSTS_PORT, Internet, with_internet};

/// A call in `client.py`, what it prints, what the log of denials must then have gained, and what
/// must not have reached any server.
type Case = (&'static str, &'static str, &'static str, &'static str);

const A: &str = "93.184.216.1";
const B: &str = "93.184.216.2";
const WILD: &str = "93.184.216.3";
const DB_GREETING: &str = "hello from 93.184.216.4";
const ECHOED: &str = "b'echoed'";
const REFUSED: &str = "ConnectionRefusedError";
const RESET: &str = "ConnectionResetError";
const NO_NAME: &str = "gaierror";
const ALERT: &str = "TLSV1_ALERT_ACCESS_DENIED";
const ONE_ANSWER: &str = "code 0, 1 answers";
const NXDOMAIN: &str = "code 3, 0 answers";

#[rustfmt::skip]
const RULES: &[(&str, &[Case])] = &[
    ("", &[
        ("get('https://a.test/')", A, "", ""),
        ("get('http://listed.test/')", B, "", "dns listed.test"),
        ("send('db.test', 22, b'')", DB_GREETING, "", ""),
        ("send('a.test', 9, b'')", REFUSED, "", ""),
        ("quic('a.test')", "1200", "", ""),
        ("dns('big.test', kind=16)", "truncated", "", ""),
        ("dns('big.test', kind=16, tcp=True)", "code 0, 4 answers", "", ""),
        ("dns('a.test', '93.184.216.53')", ONE_ANSWER, "", ""),
        ("dns('7.7.168.192.in-addr.arpa', kind=12)", NXDOMAIN, "", "arpa"),
        ("forged('93.184.216.2')", ECHOED, "", "93.184.216.2:22|93.184.216.2:443"),
        ("get('http://192.168.7.7/')", REFUSED, "tcp 192.168.7.7:80: it is a private", "192.168"),
        ("get('http://0xc0a80707/')", REFUSED, "", "192.168"),
        ("udp('100.64.7.7', 123)", REFUSED, "udp 100.64.7.7:123: it is a private", "100.64"),
        ("get('http://169.254.7.7/')", REFUSED, "link-local", "169.254"),
        ("get('http://lan.test/')", NO_NAME, "dns lan.test at 192.168.7.7", "192.168"),
        ("get('http://local.test/')", NO_NAME, "dns local.test at 127.0.0.1", ""),
        ("get('http://a.test/to/http://192.168.7.7:8080/')", REFUSED, "192.168.7.7:8080", "7.7:8080 "),
        ("send('93.184.215.2', 7000, b'')", REFUSED, "the host's own", ":7000"),
        ("send('host.calve.internal', 7000, b'')", REFUSED, "the host's loopback", ":7000"),
        ("send(sh('ip route').split()[2], 7000, b'')", REFUSED, "only DNS", ":7000"),
    ]),
    ("--allow private --deny 100.64.0.0/10:80", &[
        ("get('http://lan.test/')", "192.168.7.7", "", ""),
        ("get('http://a.test/')", A, "", ""),
        ("get('http://carrier.test:8080/')", "100.64.7.7", "", ""),
        ("get('http://carrier.test/')", REFUSED, "--deny 100.64.0.0/10:80", "100.64.7.7:80 "),
        ("get('http://link.test/')", NO_NAME, "dns link.test", "169.254"),
    ]),
    ("--allow 127.0.0.1:7000 --allow 169.254.7.7", &[
        ("send('host.calve.internal', 7000, b'')", "hello from 127.0.0.1", "", ""),
        ("send('local.test', 7000, b'')", "hello from 127.0.0.1", "", ""),
        ("send('host.calve.internal', 7001, b'')", REFUSED, "127.0.0.1:7001", ""),
        ("get('http://link.test/')", "169.254.7.7", "", ""),
    ]),
    ("--allow a.test,*.wild.test:443,lan.test,db.test:22,db.test:6379,db.test:123 --deny x.wild.test", &[
        ("get('https://a.test/')", A, "", ""),
        ("get('https://a.test:8443/')", A, "", ""),
        ("get('http://a.test:8080/', b'x' * 300000)", A, "", ""),
        ("get('https://deep.y.wild.test/')", "CERTIFICATE_VERIFY_FAILED", "", ""),
        ("get('https://y.wild.test/')", WILD, "", ""),
        ("get('http://y.wild.test/')", "403", "tcp y.wild.test:80: no rule", ":80 "),
        ("get('https://x.wild.test/')", NO_NAME, "dns x.wild.test: --deny x.wild.test", "x.wild"),
        ("get('https://b.test/')", NO_NAME, "dns b.test: no rule", "b.test"),
        ("get('https://lan.test/')", NO_NAME, "dns lan.test at 192.168.7.7", "192.168"),
        ("tls('93.184.216.1', 'lan.test')", ALERT, "lan.test:443 at 192.168.7.7", "connection"),
        ("curl('https://a.test/to/https://y.wild.test/')", WILD, "", ""),
        ("curl('https://a.test/to/https://shared.test/')", "status 6", "dns shared.test", "dns shared"),
        ("tls('93.184.216.1', 'a.test', record_len=50)", A, "", ""),
        ("tls('93.184.216.1', 'shared.test', record_len=50)", ALERT, "tcp shared.test:443", "connection"),
        ("tls('93.184.216.2', 'a.test')", A, "", B),
        ("tls('93.184.216.1', None)", RESET, "names no host", "connection"),
        ("get_each('a.test', 'a.test', 'a.test', 'shared.test')", "93.184.216.1 93.184.216.1 403", "tcp shared.test:80", "shared"),
        ("get_each('93.184.216.2', 'a.test')", A, "", B),
        ("send('a.test', 80, b'GET http://shared.test/ HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n')", "HTTP/1.1 403 Forbidden", "malformed", "connection"),
        ("send('a.test', 80, b'PRI * HTTP/2.0\\r\\n\\r\\n')", RESET, "names no host", "connection"),
        ("websocket('a.test')", "echoed", "", ""),
        ("send('db.test', 22, b'')", DB_GREETING, "", ""),
        ("send('db.test', 6379, b'PING\\r\\n')", "PING", "", ""),
        ("send('db.test', 5432, b'')", REFUSED, "db.test:5432", "connection"),
        ("send('a.test', 22, b'SSH-2.0-x\\r\\n')", RESET, "allow NAME:PORT", "connection"),
        ("send('93.184.216.2', 22, b'')", REFUSED, "93.184.216.2", "connection"),
        ("udp('db.test', 123)", ECHOED, "", ""),
        ("udp('a.test', 123)", REFUSED, "udp a.test:123", "datagram"),
        ("quic('a.test')", REFUSED, "QUIC", "datagram"),
        ("sh('ping -c1 -W60 a.test >/dev/null && echo up')", "up", "", ""),
        ("dns('a.test', tcp=True)", ONE_ANSWER, "", ""),
        ("dns('secret.b.test', tcp=True)", NXDOMAIN, "dns secret.b.test", "secret"),
        ("dns('a.test', '93.184.216.53')", REFUSED, "udp 93.184.216.53:53", "dns"),
        ("dns('a.test', '93.184.216.53', tcp=True)", REFUSED, "tcp 93.184.216.53:53", "connection"),
        ("pip('https://a.test/simple', 'https://c.test/simple')", "['demo-1-py3-none-any.whl']", "dns c.test", "c.test"),
    ]),
    ("--allow 93.184.216.0/24 --deny 93.184.216.2 --allow 93.184.216.2:22", &[
        ("get_each('93.184.216.1', 'any.test')", A, "", "dns"),
        ("quic('93.184.216.1')", "1200", "", ""),
        ("send('93.184.216.2', 22, b'')", "hello from 93.184.216.2", "", ""),
        ("get('http://93.184.216.2/')", REFUSED, "--deny 93.184.216.2", "connection"),
        ("dns('secret.a.test', '93.184.216.53')", NXDOMAIN, "dns secret.a.test", "secret"),
        ("dns('other.a.test', '93.184.216.53', tcp=True)", NXDOMAIN, "dns other.a.test", "other"),
    ]),
    ("--deny shared.test --deny b.test", &[
        ("get('https://a.test/')", A, "", ""),
        ("get('http://a.test/')", A, "", ""),
        ("dns('a.test', '93.184.216.53', tcp=True)", ONE_ANSWER, "", ""),
        ("get('https://b.test/')", NO_NAME, "dns b.test: --deny b.test", "b.test"),
        ("tls('93.184.216.1', 'shared.test')", ALERT, "--deny shared.test", ""),
        ("get_each('a.test', 'a.test', 'shared.test')", "93.184.216.1 403", "shared.test:80", "shared"),
        ("tls('93.184.216.2', 'a.test')", A, "", ""),
    ]),
];

#[rustfmt::skip]
const IPV6_RULES: &[(&str, &[Case])] = &[
    ("", &[
        ("send('2606:2800::6', 22, b'')", "hello from 2606:2800::6", "", ""),
        ("get('https://six.test/')", "2606:2800::6", "", ""),
        ("send('64:ff9b::192.168.7.7', 22, b'')", REFUSED, "tunnel address", "192.168"),
        ("send('2606:2800:1::2', 7000, b'')", REFUSED, "[2606:2800:1::2]:7000", ":7000"),
        ("send('::ffff:192.168.7.7', 22, b'')", REFUSED, "private", "192.168"),
        ("send('fd12::7', 22, b'')", REFUSED, "[fd12::7]:22: it is a private", ""),
    ]),
    ("--allow 93.184.216.0/24", &[
        ("send('2606:2800::6', 22, b'')", REFUSED, "no rule", "connection"),
    ]),
    ("--allow six.test:443,[::1]:7000", &[
        ("get('https://six.test/')", "2606:2800::6", "", ""),
        ("tls('2606:2800::6', 'b.test')", ALERT, "tcp b.test:443", "connection"),
        ("send('host.calve.internal', 7000, b'')", "hello from ::1", "", ""),
    ]),
];

/// In a clone that has looked nothing up, and whose owner has a proxy.
#[rustfmt::skip]
const CLONE: &[Case] = &[
    ("send('93.184.216.4', 22, b'')", DB_GREETING, "", ":3128"),
    ("tls('93.184.216.3', 'y.wild.test')", WILD, "", ":3128"),
    ("dns('a.test', '10.255.255.253')", ONE_ANSWER, "", ""),
    ("get('http://192.168.7.7/')", REFUSED, "private", "192.168"),
    ("get('http://lan.test/')", NO_NAME, "dns lan.test at 192.168.7.7", "192.168"),
    ("get('https://hidden.test/')", NO_NAME, "allow it by name", ":3128"),
];

#[rustfmt::skip]
const BEHIND_PROXY: &[Case] = &[
    ("get('https://hidden.test/')", B, "", ""),
    ("get('http://hidden.test/')", B, "", ""),
    ("get('https://a.test/')", A, "", ""),
    ("tls('93.184.216.1', 'b.test')", ALERT, "tcp b.test:443", ":3128"),
    ("tls('93.184.216.1', 'lan.test')", ALERT, "lan.test:443 at 192.168.7.7", ":3128"),
    ("send('hidden.test', 80, b'TRACE / HTTP/1.1\\r\\nHost: hidden.test\\r\\n\\r\\n')", "HTTP/1.1 403 Forbidden", "method", ":3128"),
];

/// `client.py` in a sandbox.
struct Client<'a> {
    internet: &'a Internet,
    workspace: &'a Workspace,
    name: &'a str,
    process: Child,
    output: BufReader<ChildStdout>,
    /// All that has reached the servers during its checks.
    seen: String,
    failures: Vec<String>,
}

impl<'a> Client<'a> {
    /// In a new sandbox, `box`.
    fn boot(internet: &'a Internet, workspace: &'a Workspace, flags: &str) -> Result<Self> {
        workspace.scratch.file("client.py", include_str!("client.py"))?;
        workspace.sh(&format!(
            "calve run -d --name box --rootfs py --mem 256M --net user {flags}
            calve cp client.py box:/srv/; calve cp ca.pem box:/srv/"
        ))?;
        Self::start(internet, workspace, "box")
    }

    fn start(internet: &'a Internet, workspace: &'a Workspace, name: &'a str) -> Result<Self> {
        let mut command = workspace.command("env");
        command.args(&workspace.launcher).args([
            "calve",
            "exec",
            name,
            "--",
            "python3",
            "/srv/client.py",
        ]);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(process.stdout.take().context("no output")?);
        Ok(Self {
            internet,
            workspace,
            name,
            process,
            output,
            seen: String::new(),
            failures: Vec::new(),
        })
    }

    fn call(&mut self, call: &str) -> Result<String> {
        writeln!(self.process.stdin.as_ref().context("no input")?, "{call}")?;
        let mut line = String::new();
        anyhow::ensure!(self.output.read_line(&mut line)? > 0, "the client has ended");
        Ok(line.trim_end().into())
    }

    fn update(&self, flags: &str) -> Result<()> {
        self.workspace.sh(&format!("set -f; calve update {} {flags}", self.name)).map(drop)
    }

    fn denials(&self) -> Result<String> {
        self.workspace.sh(&format!("calve logs --denied {}", self.name))
    }

    /// Notes each case that fails, since one run in the lab should show them all.
    fn check(&mut self, cases: &[Case]) -> Result<()> {
        let log_len = self.denials()?.len();
        self.internet.seen();
        for &(call, expected, _, unseen) in cases {
            let (printed, seen) = (self.call(call)?, self.internet.seen().join("\n"));
            if printed != expected || unseen.split_terminator('|').any(|it| seen.contains(it)) {
                self.failures.push(format!("{call} gave {printed}, and the servers saw {seen:?}"));
            }
            self.seen += &seen;
        }
        let log = self.denials()?.split_off(log_len);
        for (call, ..) in cases.iter().filter(|(_, _, logged, _)| !log.contains(logged)) {
            self.failures.push(format!("{call} is not in the log:\n{log}"));
        }
        Ok(())
    }

    fn check_under_each(&mut self, table: &[(&str, &[Case])]) -> Result<()> {
        for (flags, cases) in table {
            self.update(&format!("--reset-rules {flags}"))?;
            self.check(cases)?;
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<String>> {
        self.process.wait()?;
        Ok(self.failures)
    }
}

#[test]
fn a_guest_reaches_what_its_rules_allow_and_nothing_else() -> Result<()> {
    require!(StandardKvm, Root, Python);
    with_internet(|internet| {
        let workspace = internet.workspace()?;
        let mut client = Client::boot(internet, &workspace, "--share /usr:/host:ro")?;
        // In the lab, importing it through the share would take minutes.
        workspace.sh("calve cp /usr/lib/python3/dist-packages/pip box:/srv/")?;
        publish_package(internet, &client.call("wheel()")?)?;
        client.check_under_each(RULES)?;
        check_changes(&mut client)?;
        let mut failures = client.finish()?;
        failures.extend(check_clone_behind_proxy(internet, &workspace)?);
        assert!(failures.is_empty(), "{}", failures.join("\n"));

        // A fork has what a snapshot leaves out, and a failure shows why.
        let fetch =
            "calve fork box --share /usr:/host:ro -- sh -c 'wget -qO- lan.test && wget -q b.test'";
        let fork = workspace.exits_with(1, fetch)?;
        assert!(fork.stdout.starts_with("192.168.7.7"), "{fork:?}");
        assert_mentions(&fork.stderr, &["denied dns b.test: no rule allows it"]);

        let greeting = |host: &str| format!("calve exec box -- sh -c 'nc {host} 22 </dev/null'");
        workspace.sh("calve suspend box; calve resume box")?;
        assert_eq!(workspace.sh(&greeting("db.test"))?, DB_GREETING);
        workspace.exits_with(1, &greeting(B))?;
        workspace.sh("calve rm --all --wait")?;
        workspace.await_no_trace()
    })
}

#[test]
fn the_same_rules_hold_for_ipv6() -> Result<()> {
    require!(StandardKvm, Root, Python);
    with_internet(|internet| {
        let workspace = internet.workspace()?;
        let mut client = Client::boot(internet, &workspace, "")?;
        client.check_under_each(IPV6_RULES)?;
        let failures = client.finish()?;
        assert!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    })
}

fn publish_package(internet: &Internet, hex: &str) -> Result<()> {
    let byte = |index| u8::from_str_radix(&hex[index..index + 2], 16);
    let wheel = (0..hex.len()).step_by(2).map(byte).collect::<Result<Vec<_>, _>>()?;
    internet.publish("/demo-1-py3-none-any.whl", wheel);
    internet
        .publish("/simple/demo/", "<a href='https://y.wild.test/demo-1-py3-none-any.whl'>1</a>");
    Ok(())
}

/// The host's addresses and the rules both change while the guest runs.
fn check_changes(client: &mut Client<'_>) -> Result<()> {
    client.update("--reset-rules --allow private")?;
    Workspace::new()?.sh("ip address add 192.168.8.8/32 dev near")?;
    client.check(&[
        ("send('192.168.8.8', 7000, b'')", REFUSED, "the host's own", ":7000"),
        ("keep('db.test')", DB_GREETING, "", ""),
        ("keep('b.test')", "hello from 93.184.216.2", "", ""),
    ])?;
    client.update(&format!("--allow 93.184.216.4,{HOST}:{HOSTS_PORT}"))?;
    client.check(&[
        ("echo_on_kept(0)", ECHOED, "", ""),
        ("echo_on_kept(1)", RESET, "", ""),
        ("send('93.184.215.2', 7000, b'')", "hello from 93.184.215.2", "", ""),
    ])?;
    client
        .update("--reset-rules --allow private,lan.test,a.test,hidden.test,*.wild.test,db.test:22")
}

fn check_clone_behind_proxy(internet: &Internet, workspace: &Workspace) -> Result<Vec<String>> {
    internet.start_proxy("Basic bWU6aHVudGVyMg==")?;
    workspace.sh("calve snapshot box -o snap
        ALL_PROXY=http://me:hunter2@proxy.test:3128 no_proxy=wild.test \
            calve clone snap -d --name copy --share /usr:/host:ro")?;
    let mut client = Client::start(internet, workspace, "copy")?;
    client.check(CLONE)?;
    client.update("--allow a.test,hidden.test,lan.test")?;
    client.check(BEHIND_PROXY)?;
    client.update("--reset-rules")?;
    client.check(&[("get('https://b.test/')", B, "", "CONNECT b.test")])?;
    let requests =
        ["CONNECT hidden.test:443", "GET http://hidden.test/", "CONNECT 93.184.216.2:443"];
    for request in requests.into_iter().filter(|it| !client.seen.contains(it)) {
        client.failures.push(format!("the proxy did not get {request}"));
    }
    workspace.exits_with(1, "grep -rIls -e hunter2 -e bWU6aHVudGVyMg $CALVE_HOME/sandboxes")?;
    client.finish()
}

#[test]
fn the_guide_to_rules_works() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let keys = [
        "guides/networking.md#allow-only-some-hosts",
        "guides/networking.md#see-what-was-denied",
        "guides/networking.md#change-the-rules",
    ];
    with_internet(|internet| follow(&internet.workspace()?, &keys).map(drop))
}
