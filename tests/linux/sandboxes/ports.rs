//! Connections through published ports and the library's streams, to servers in Linux.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use calve_sandbox::{Error, Home, Sandbox};
use calve_tests::manual::follow;
use calve_tests::needs::releases;
use calve_tests::network::Echoes;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;
use rustix::net::sockopt::set_socket_linger;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::network::in_isolated_network;
use super::python;
use super::unprivileged::with_subordinate_ids;

const MAX_CONNECTIONS: usize = 1024;

/// It echoes all but three words, and answers the end of a stream that ends with a fourth.
const SERVER: &str = r#"
import json, resource, select, socket, struct
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
eth0 = json.load(open("/run/calve/identity"))["address"]
poll, sockets, last, resets = select.epoll(), {}, {}, 0
def watch(it):
    sockets[it.fileno()] = it
    poll.register(it, select.EPOLLIN)
    return it
addresses = [("127.0.0.1", 1), (eth0, 2), ("0.0.0.0", 3)]
listeners = [watch(socket.create_server(address, backlog=2048)) for address in addresses]
open("/srv/listening", "w").close()
while True:
    for fd, _ in poll.poll():
        it = sockets[fd]
        if it in listeners:
            watch(it.accept()[0])
            continue
        try:
            data = it.recv(65536)
            if data == b"reset":
                it.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                it.close()
            elif data in (b"", b"peer", b"resets"):
                end = "end" if last.pop(fd, b"") == b"last " else ""
                answer = {b"": end, b"peer": it.getpeername()[0], b"resets": resets}[data]
                it.sendall(str(answer).encode())
                it.close()
            else:
                last[fd] = data
                it.sendall(data)
        except OSError:
            resets += 1
            it.close()
"#;

fn connect(address: &str) -> Result<TcpStream> {
    let stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

fn ask(mut stream: TcpStream, word: &str) -> Result<String> {
    stream.write_all(word.as_bytes())?;
    Ok(io::read_to_string(stream)?)
}

fn assert_echoes(mut stream: &TcpStream) -> Result<()> {
    let mut echo = [0];
    stream.write_all(b"x").and_then(|()| stream.read_exact(&mut echo))?;
    assert_eq!(&echo, b"x");
    Ok(())
}

fn assert_is_reset(stream: Result<TcpStream>) {
    let outcome = stream.and_then(|stream| Ok(io::read_to_string(stream)?));
    let kind = outcome.as_ref().err().and_then(|it| it.downcast_ref()).map(io::Error::kind);
    assert_eq!(kind, Some(ErrorKind::ConnectionReset), "{outcome:?}");
}

fn check_streams(open: impl Fn() -> Result<TcpStream>) -> Result<()> {
    let mut half_closed = open()?;
    half_closed.write_all(b"last ").and_then(|()| half_closed.shutdown(Shutdown::Write))?;
    assert_eq!(io::read_to_string(half_closed)?, "last end");

    let mut reset_by_guest = open()?;
    reset_by_guest.write_all(b"reset")?;
    assert_is_reset(Ok(reset_by_guest));

    let (before, reset_by_host) = (ask(open()?, "resets")?, open()?);
    assert_echoes(&reset_by_host)?;
    set_socket_linger(&reset_by_host, Some(Duration::ZERO))?;
    drop(reset_by_host);
    eventually("the server has seen the reset", || Ok(ask(open()?, "resets")? != before))
}

/// Fills the sandbox with connections, and then runs commands, snapshots it and forks it.
fn check_flood(workspace: &Workspace, sandbox: &Sandbox, address: &str) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let mut open = (0..MAX_CONNECTIONS).map(|_| connect(address)).collect::<Result<Vec<_>>>()?;
    assert_echoes(&open[MAX_CONNECTIONS - 1])?;
    let waiting = connect(address)?;
    let refusal = sandbox.connect(1, None).expect_err("it is past the limit").to_string();
    assert_mentions(&refusal, &["1024 connections"]);

    // The relay is no process that the guest could kill.
    workspace.sh("calve exec web -- sh -c 'kill -STOP -1; kill -CONT -1'
        calve fork web -d --name fork --net none -p 0:1")?;
    open.iter().try_for_each(|mut stream| stream.write_all(b"x"))?;
    open.iter().try_for_each(|mut stream| stream.read_exact(&mut [0]))?;
    open.pop();
    assert_echoes(&waiting)?;

    // In the fork, its parent's clients are gone.
    let fork = workspace.sh("calve port fork 1")?;
    eventually("the fork's server has seen the resets", || {
        Ok(ask(connect(&fork)?, "resets")?.parse::<usize>()? >= MAX_CONNECTIONS)
    })?;
    assert_eq!(workspace.sh("calve exec fork -- ip route; calve rm fork")?, "");
    Ok(())
}

#[test]
fn a_user_with_no_rights_reaches_a_guests_servers() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let check = || {
        let workspace = python::nobodys_workspace()?;
        workspace.scratch.file("server.py", SERVER)?;
        workspace.sh(r#"calve run -d --name web --rootfs py --mem 128M --net tap \
                -p 2001:1 -p 2002:2 -p 2003:3 -p 2004:4 -- python3 -c "$(cat server.py)"
            calve exec web --timeout 5m -- sh -c 'until [ -e /srv/listening ]; do sleep 0.2; done'"#)?;
        let (sandbox, local) = (Home::at(&workspace.home)?.open("web")?, "127.0.0.1:2001");
        let eth0 = sandbox.info().address.context("it has no address")?.to_string();
        for (port, peer) in [(1, "127.0.0.1"), (2, &eth0), (3, &eth0)] {
            assert_eq!(ask(connect(&format!("127.0.0.1:200{port}"))?, "peer")?, peer);
        }
        assert_is_reset(connect("127.0.0.1:2004"));
        let refusal = sandbox.connect(4, Some(TIMEOUT));
        let is_refused = |cause: &io::Error| cause.kind() == ErrorKind::ConnectionRefused;
        assert!(matches!(&refusal, Err(Error::Guest(cause)) if is_refused(cause)), "{refusal:?}");
        check_streams(|| connect(local))?;
        check_streams(|| Ok(sandbox.connect(1, Some(TIMEOUT))?))?;
        check_flood(&workspace, &sandbox, local)?;

        let busy = connect(local)?;
        let echoes = Echoes::start(busy.try_clone()?).await_more(1 << 20)?;
        workspace.sh("calve checkpoint web busy; calve port web --remove 2001")?;
        let echoes = echoes.await_more(1 << 20)?;
        let usage = sandbox.usage()?;
        assert!(usage.network_sent_bytes.min(usage.network_received_bytes) > 2 << 20, "{usage:?}");
        busy.shutdown(Shutdown::Write)?;
        echoes.await_end()?;

        // What is cut off does not look complete, and the next connection wakes the sandbox.
        let cut = connect("127.0.0.1:2002")?;
        assert_echoes(&cut)?;
        workspace.sh("calve suspend web")?;
        assert_is_reset(Ok(cut));
        assert_echoes(&connect("127.0.0.1:2002")?)?;
        workspace.sh("calve rollback web busy")?;
        assert_echoes(&connect("127.0.0.1:2002")?)?;
        workspace.sh("calve rm web")?;
        workspace.await_no_trace()
    };
    with_subordinate_ids("", || in_isolated_network(check))
}

/// A workspace with a small root of its own, in which `httpd` serves the word `served`.
fn with_busybox() -> Result<Workspace> {
    let workspace = python::workspace()?;
    workspace.sh("rm home/images; install -D /bin/busybox root/bin/busybox
        mkdir root/www; echo served >root/www/index.html")?;
    Ok(workspace)
}

const FETCH: &str = "curl -sS --noproxy '*' 127.0.0.1:2000";

#[test]
fn a_server_on_the_ipv6_loopback_is_reached() -> Result<()> {
    require!(StandardKvm, Root, Python, Kernel);
    in_isolated_network(|| {
        let script = format!(
            "calve run -d --name web --kernel {:?} --rootfs root --mem 128M -p 2000:80 >&2
            calve exec web -- busybox httpd -p [::1]:80 -h /www; {FETCH}",
            calve_tests::linux::kernel()?
        );
        assert_eq!(with_busybox()?.sh(&script)?, "served");
        Ok(())
    })
}

#[test]
fn a_guest_of_the_first_release_is_reached_through_the_user_network() -> Result<()> {
    require!(StandardKvm, Root, Python, Releases);
    let first = releases().into_iter().find(|it| it.version == "0.1.0").context("no 0.1.0")?;
    in_isolated_network(|| {
        let workspace = with_busybox()?;
        workspace
            .command("install")
            .arg(first.directory.join("calve"))
            .arg("bin/old")
            .exits_with(0)?;
        workspace.sh("old run -d --name old --rootfs root --mem 64M --net tap
            old exec old -- busybox httpd -p 80 -h /www; old snapshot old -o snap; old rm old")?;
        let refusal = workspace.refusal("calve clone snap -d -p 2000:80")?;
        assert_mentions(&refusal, &["0.1.0", "--net user"]);
        let served = workspace.sh(&format!(
            "calve clone snap -d --name web --net user -p 2000:80 >&2; {FETCH}
            calve port web --remove 2000; {FETCH} || echo closed
            calve port web --add 2000:80 >&2; {FETCH}"
        ))?;
        assert_eq!(served, "served\nclosed\nserved");
        // After a refused suspend, the VMM must not compete for the connections.
        workspace.refusal("calve suspend web")?;
        workspace.sh(&format!("for _ in $(seq 8); do {FETCH}; done"))?;
        let refusal = Home::at(&workspace.home)?.open("web")?.connect(80, None);
        assert_mentions(&refusal.expect_err("its agent cannot relay").to_string(), &["too old"]);
        Ok(())
    })
}

#[test]
fn the_guide_to_ports_works() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let keys = [
        "guides/ports.md#publish-a-port",
        "guides/ports.md#list-add-and-remove-ports",
        "guides/ports.md#give-each-clone-a-port",
    ];
    in_isolated_network(|| follow(&python::workspace()?, &keys).map(drop))
}
