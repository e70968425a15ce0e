//! Forks of a group of 3, whose members are all in the middle of talking to each other.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::commands::text;
use super::home::Home;
use super::setup::{Program, Setup};
use crate::report::{Samples, Unit};

const SERVER: &str = "
import socket
connection, _ = socket.create_server(('', 7000)).accept()
connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
while data := connection.recv(65536):
    connection.sendall(data)
";

/// It asks both servers every 20 ms. In a copy it finishes its round, makes one more and ends.
const CLIENT: &str = "
import json, os, socket, time
def connect(name):
    while True:
        try:
            return socket.create_connection((name, 7000))
        except OSError:
            time.sleep(0.1)
def ask():
    for server in servers:
        server.sendall(bytes(1000))
    for server in servers:
        assert server.recv(1000, socket.MSG_WAITALL) == bytes(1000)
servers = [connect('one'), connect('two')]
open('/run/connected', 'w').close()
while json.load(open('/run/calve/identity'))['group'] == 'trio':
    ask()
    time.sleep(0.02)
ask()
print('carried on', flush=True)
os._exit(0)
";

pub(super) fn measure(program: &Program, setup: &Setup) -> Result<Samples> {
    let (mut samples, home) = (Samples::default(), Home::new(program)?);
    let (kernel, disk) = (setup.bzimage(), setup.disk());
    let boot =
        ["run", "-d", "--network=trio", "--kernel", text(&kernel)?, "--rootfs", text(&disk)?];
    for (name, script) in [("one", SERVER), ("two", SERVER), ("client", CLIENT)] {
        home.run(&[&boot[..], &["--name", name, "--", "python3", "-c", script]].concat())?;
    }
    home.run(&[
        "exec",
        "client",
        "--",
        "sh",
        "-c",
        "until [ -e /run/connected ]; do sleep 0.1; done",
    ])?;

    for _ in 0..setup.rounds {
        let (output, millis) = home.time(&["fork", "--group", "trio", "--json"])?;
        let copy: Value = output.parse()?;
        ensure!(copy["stdout"] == "carried on\n", "the copy gave {copy}");
        let alone: Value = home.run(&["fork", "one", "--json", "--", "true"])?.parse()?;
        for (row, line, key) in [
            ("pause of the group", &copy, "parent_pause_ms"),
            ("pause of one member alone", &alone, "parent_pause_ms"),
            ("start of the copy", &copy, "start_ms"),
            ("then until both servers have answered", &copy, "run_ms"),
        ] {
            samples.add(row, Unit::Millis, line[key].as_f64().context("a fork gave no time")?);
        }
        samples.add("the whole `fork --group`", Unit::Millis, millis);
    }
    home.run(&["rm", "--group", "trio"])?;
    Ok(samples)
}
