//! `--net tap` and `--net user`. No packet can leave the namespaces that these tests make.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};

use calve_harness::Namespace;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::python;

/// An address that is reserved for examples.
const HOST: &str = "192.0.2.1";

/// Runs `test` on a host whose default route leads nowhere.
pub(super) fn in_isolated_network(test: impl FnOnce() -> Result<()>) -> Result<()> {
    Namespace::new()?.enter(|| {
        Workspace::new()?.sh(&format!(
            "ip link add near type veth peer name far
            ip address add {HOST}/24 dev near
            for link in lo near far; do ip link set $link up; done
            ip route add default via 192.0.2.254"
        ))?;
        test()
    })
}

/// Snapshots a gunicorn that has served a request, and asks each clone through its published port.
pub(super) fn check_gunicorn_clones(workspace: &Workspace) -> Result<()> {
    let count = python::clone_count()?;
    workspace.sh(&format!(
        "calve run -d --name web --rootfs py --mem 128M --workdir /srv -- \
            gunicorn --preload --timeout 0 --bind 0.0.0.0:8000 web:app
        calve exec web --timeout 5m -- sh -c 'until wget -qO- 127.0.0.1:8000; do sleep 1; done'
        calve snapshot web -o web.snap
        calve clone web.snap -n {count} -d --name web{{i}} --net user -p 200{{i}}:8000"
    ))?;
    let port = json!({"address": "127.0.0.1", "port": 2000, "guest_port": 8000});
    assert_eq!(workspace.info("web0")?["ports"], json!([port]));
    for index in 0..count {
        let mut stream = TcpStream::connect(format!("127.0.0.1:200{index}"))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        let reply = io::read_to_string(stream)?;
        assert!(reply.ends_with(&format!("served by web{index}")), "{reply}");
    }
    Ok(())
}

#[test]
fn a_clone_on_a_tap_reaches_its_own_gateway_and_no_other_clone() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = python::workspace()?;
    workspace.sh("calve run -d --name parent --rootfs py --mem 128M --net tap
        calve snapshot parent -o snap; calve clone snap -n 2 -d --name c{i}")?;
    let address = |name| Ok(serde_json::from_value(workspace.info(name)?["address"].take())?);
    let addresses: Result<Vec<String>> = ["c0", "c1", "parent"].into_iter().map(address).collect();
    let addresses = addresses?;
    for (name, address) in ["c0", "c1", "parent"].into_iter().zip(&addresses) {
        let pid = workspace.pid(name, "pid")?;
        workspace.sh(&format!("nsenter --net --target {pid} busybox ping -c 1 -W 60 {address}"))?;
    }
    for other in &addresses[1..] {
        workspace.exits_with(1, &format!("calve exec c0 -- ping -c 1 -W 2 {other}"))?;
    }
    assert_eq!(workspace.sh("calve clone snap --net none -- ip route")?, "");
    Ok(())
}

#[test]
fn the_user_network_reaches_the_host_only_when_allowed_and_ends_with_its_supervisor() -> Result<()>
{
    require!(StandardKvm, Root, Python);
    in_isolated_network(|| {
        let workspace = python::workspace()?;
        let listener = TcpListener::bind("0.0.0.0:7000")?;
        std::thread::spawn(move || {
            listener.incoming().try_for_each(|stream| stream?.write_all(b"hello"))
        });
        workspace.sh("calve run -d --name $TAG --rootfs py --mem 128M --net user")?;
        let call = |host: &str| {
            format!("calve exec $TAG -- sh -c 'nc -w 3 {host} 7000 -e sh -c \"cat >&2\"'")
        };
        workspace.exits_with(1, &call(HOST))?;
        workspace.sh(&format!("calve update $TAG --allow {HOST}:7000"))?;
        assert_eq!(workspace.exits_with(0, &call(HOST))?.stderr, "hello");
        workspace.exits_with(1, &call("$(ip route | grep default | cut -d\" \" -f3)"))?;

        let taken = workspace.refusal("calve run --rootfs py --net user -p 7000:80 -- true")?;
        assert_mentions(&taken, &["127.0.0.1:7000", "in use"]);
        // The network process must not outlive even a supervisor that had no chance to end it.
        drop(Process::adopt(workspace.pid(&workspace.tag, "supervisor_pid")?)?);
        workspace.sh("calve rm $TAG")?;
        workspace.await_no_trace()
    })
}
