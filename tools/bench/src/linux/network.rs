//! What `--net user` carries and costs. Its servers are in a network namespace that leads nowhere.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use calve_harness::Namespace;
use rustix::net::sockopt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;

use super::commands::text;
use super::home::Home;
use super::setup::{Program, Setup, private_mib};
use crate::report::{Samples, Unit};

const CLIENT: &str = include_str!("network.py");
/// It must look public, or the default policy would deny it.
const SERVER: &str = "93.184.216.1";
const STREAM_PORT: u16 = 7001;
const GREETING_PORT: u16 = 7002;
const FLOOD_PORT: u16 = 7003;
const SAMPLE_MILLIS: u64 = 400;
const FLOOD_CONNECTIONS: u64 = 3000;
const SANDBOX: &str = "networked";

/// Another calve is measured only by its speed.
pub(super) fn measure(program: &Program, setup: &Setup, is_baseline: bool) -> Result<Samples> {
    let (host, world) = (Namespace::new()?, Namespace::new()?);
    host.enter(|| {
        ip(&format!("link add near type veth peer name far netns {}", text(&world.path())?))?;
        ["address add 93.184.216.2/24 dev near", "link set near up", "link set lo up"]
            .into_iter()
            .try_for_each(ip)?;
        ip(&format!("route add default via {SERVER}"))?;
        world.enter(start_servers)?;

        let mut rows = Rows { home: Home::new(program)?, samples: Samples::default() };
        let (kernel, disk) = (setup.bzimage(), setup.disk());
        let boot = ["run", "-d", "--name", SANDBOX, "--net", "user", "--mem", "1G", "--kernel"];
        rows.home.run(&[&boot[..], &[text(&kernel)?, "--rootfs", text(&disk)?]].concat())?;
        if !is_baseline {
            rows.start_rows(program, setup)?;
            rows.memory_row("private memory: idle")?;
        }
        rows.speed_rows(setup)?;
        if !is_baseline {
            rows.flood_rows()?;
        }
        Ok(rows.samples)
    })
}

struct Rows {
    home: Home,
    samples: Samples,
}

impl Rows {
    fn ask_guest(&self, job: &str, port: u16, amount: u64) -> Result<f64> {
        let (port, amount) = (port.to_string(), amount.to_string());
        let command = ["exec", SANDBOX, "--", "python3", "-c", CLIENT, job, SERVER, &port, &amount];
        Ok(self.home.run(&command)?.trim().parse()?)
    }

    fn speed_rows(&mut self, setup: &Setup) -> Result<()> {
        for _ in 0..setup.rounds {
            for (job, port, row, unit) in [
                ("send", STREAM_PORT, "TCP from the guest", Unit::MibPerSecond),
                ("greet", GREETING_PORT, "connections in a row", Unit::PerSecond),
                ("receive", STREAM_PORT, "TCP to the guest", Unit::MibPerSecond),
            ] {
                let rate = self.ask_guest(job, port, SAMPLE_MILLIS)?;
                self.samples.add(row, unit, rate);
            }
        }
        Ok(())
    }

    /// Clones of one snapshot take turns with and without the network.
    fn start_rows(&mut self, program: &Program, setup: &Setup) -> Result<()> {
        /// calve learns from the first clones.
        const EARLY_RUNS: u32 = 4;
        self.home.run(&["snapshot", SANDBOX, "-o", "network.snap"])?;
        for run in 0..EARLY_RUNS + setup.rounds.max(5) {
            let start = |kind| -> Result<f64> {
                let clone = ["clone", "network.snap", "-d", "--name", "clone", "--net", kind];
                // The last clone's clean-up would count.
                sleep(Duration::from_millis(200));
                let (_, millis) = self.home.time(&clone)?;
                self.home.run(&["rm", "--wait", "clone"]).map(|_| millis)
            };
            let (without, with) = (start("none")?, start("user")?);
            if run >= EARLY_RUNS {
                self.samples.add("clone -d, with no network", Unit::Millis, without);
                self.samples.add("clone -d: added by the network", Unit::Millis, with - without);
            }
        }
        Ok(fs::remove_dir_all(program.directory.join("network.snap"))?)
    }

    fn flood_rows(&mut self) -> Result<()> {
        let opened = self.ask_guest("flood", FLOOD_PORT, FLOOD_CONNECTIONS)?;
        self.samples.add("a flood: connections opened", Unit::Count, opened);
        let status = fs::read_to_string(format!("/proc/{}/status", self.network_process()?))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib: f64 =
            peak.context("no peak in a status")?.trim_end_matches("kB").trim().parse()?;
        self.samples.add("a flood: peak memory", Unit::Mib, kib / 1024.0);
        self.memory_row("private memory: idle after the flood")
    }

    fn memory_row(&mut self, row: &str) -> Result<()> {
        sleep(Duration::from_secs(1));
        self.samples.add(row, Unit::Mib, private_mib(self.network_process()?)?);
        Ok(())
    }

    fn network_process(&self) -> Result<u32> {
        let info: Value = self.home.run(&["inspect", SANDBOX, "--json"])?.parse()?;
        let supervisor = info["supervisor_pid"].as_u64().context("the sandbox has stopped")?;
        let is_it = |pid: &u32| {
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            let fields: Vec<_> = stat.split(' ').take(4).collect();
            matches!(fields[..], [_, "(calve-net)", _, parent] if parent.parse() == Ok(supervisor))
        };
        let mut pids =
            fs::read_dir("/proc")?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        pids.find(is_it).context("the sandbox has no network process")
    }
}

fn ip(arguments: &str) -> Result<()> {
    let status = Command::new("ip").args(arguments.split(' ')).status().context("cannot run ip")?;
    ensure!(status.success(), "`ip {arguments}` failed");
    Ok(())
}

fn start_servers() -> Result<()> {
    ip(&format!("address add {SERVER}/24 dev far"))?;
    ip("link set far up")?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    serve(STREAM_PORT, stream)?;
    serve(GREETING_PORT, |mut connection| connection.write_all(b"!"))?;
    // It never reads, and sends what fits.
    let mut held = Vec::new();
    serve(FLOOD_PORT, move |connection| {
        connection.set_nonblocking(true)?;
        let len = if held.len() < 64 { 1 << 20 } else { 128 << 10 };
        sockopt::set_socket_send_buffer_size(&connection, len)?;
        let _ = io::copy(&mut io::repeat(0).take(len as u64), &mut &connection);
        held.push(connection);
        Ok(())
    })
}

/// A connection that fails here also fails in the guest, which reports it.
fn serve(
    port: u16,
    mut answer: impl FnMut(TcpStream) -> io::Result<()> + Send + 'static,
) -> Result<()> {
    let listener = TcpListener::bind((SERVER, port))?;
    thread::spawn(move || listener.incoming().flatten().for_each(|it| drop(answer(it))));
    Ok(())
}

/// The request is `<` to send or `>` to receive. The guest chooses when to stop.
fn stream(mut connection: TcpStream) -> io::Result<()> {
    let (mut direction, mut chunk) = ([0], vec![0; 1 << 20]);
    connection.read_exact(&mut direction)?;
    if &direction == b"<" {
        while connection.read(&mut chunk)? > 0 {}
        return connection.write_all(b"!");
    }
    loop {
        connection.write_all(&chunk)?;
    }
}
