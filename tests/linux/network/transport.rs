//! What the user network carries, between Linux's own stacks, for a user with no rights.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;

use calve_tests::prelude::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::internet::with_internet;

const CLIENT: &str = include_str!("transport.py");
const SERVERS: [&str; 2] = ["93.184.216.1", "2606:2800::6"];
const ECHO_PORT: u16 = 7100;
const GREETING_PORT: u16 = 7101;

fn start_servers() -> Result<()> {
    let echoes = TcpListener::bind(("::", ECHO_PORT))?;
    thread::spawn(move || {
        for stream in echoes.incoming().flatten() {
            let _ = io::copy(&mut &stream, &mut &stream).and(stream.shutdown(Shutdown::Write));
        }
    });
    // It greets each client, and then keeps the connection and reads nothing.
    let greetings = TcpListener::bind(("::", GREETING_PORT))?;
    thread::spawn(move || {
        let greet = |mut stream: &TcpStream| drop(stream.write_all(&[b'!'; 20_000]));
        let _held = Vec::from_iter(greetings.incoming().flatten().inspect(greet));
    });
    for server in SERVERS {
        let (socket, mut buffer) = (UdpSocket::bind((server, ECHO_PORT))?, vec![0; 1 << 16]);
        thread::spawn(move || {
            while let Ok((len, client)) = socket.recv_from(&mut buffer) {
                let _ = socket.send_to(&buffer[..len], client);
            }
        });
    }
    Ok(())
}

#[test]
fn tcp_udp_and_pings_pass_in_both_versions_and_a_flood_meets_the_limit() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    with_internet(|internet| {
        internet.in_world(start_servers)?;
        let workspace = internet.workspace()?;
        workspace.scratch.file("client.py", CLIENT)?;
        workspace.sh("calve run -d --name parent --rootfs py --mem 384M --net user
            calve cp client.py parent:/client.py
            calve fork parent -d --name $TAG; calve rm parent")?;
        let client = |job: &str, server: &str, port: u16| {
            workspace.sh(&format!("calve exec $TAG -- python3 /client.py {job} {server} {port}"))
        };
        for server in SERVERS {
            assert_eq!(client("echoes", server, ECHO_PORT)?, "intact", "{server}");
            workspace.sh(&format!("calve exec $TAG -- ping -c 1 -W 60 -s 3000 {server}"))?;
        }

        assert_eq!(client("flood", SERVERS[0], GREETING_PORT)?, "2048");
        let supervisor = Process::of(workspace.pid(&workspace.tag, "supervisor_pid")?);
        let network = supervisor.child("calve-net")?;
        assert_eq!([network.status("Seccomp")?, network.status("CapEff")?], ["2", &"0".repeat(16)]);
        assert_eq!(calve_tests::scratch::names_in(network.path("root"))?, [""; 0]);
        let peak_mib = network.kib("VmHWM")? >> 10;
        assert!(peak_mib < 128, "{peak_mib} MiB");
        assert_eq!(client("echoes", SERVERS[0], ECHO_PORT)?, "intact");
        assert_mentions(&workspace.sh("calve logs --console $TAG")?, &["may have 2048 at once"]);
        Ok(())
    })
}
