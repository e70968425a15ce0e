//! What `calve serve` adds to the library's time, and whether it holds up under a crowd.

use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use calve_harness::e2b::{Client, Remote, Server};
use calve_sandbox::{Builder, Home};
use serde_json::json;

use crate::lifecycle::FIRST_PING;
use crate::report::Unit;
use crate::sandbox::{ask, configure, home, template};
use crate::subject::{Subject, check};

const CLIENTS: u32 = 100;
/// Long enough for a clone to be torn down, and for a pool to replace it.
const PAUSE: Duration = Duration::from_millis(150);

pub(crate) fn measure(calve: &mut Subject, rounds: u32, crowd: u32) -> Result<()> {
    let builder = configure(calve, Builder::from_snapshot(template(calve)?))?;
    // The library takes its clones from the server's pool too.
    for (kind, pool) in [("cold", 0), ("pooled", 4)] {
        let server = serve(calve, pool, crowd)?;
        for _ in 0..rounds {
            thread::sleep(PAUSE);
            let start = Instant::now();
            let clone = builder.start()?;
            check("ping", ask(&clone, "ping")?, FIRST_PING)?;
            calve.record_time(&format!("library: {kind} clone and a command"), start);
            drop(clone);

            thread::sleep(PAUSE);
            let start = Instant::now();
            let sandbox = create_and_ping(&server.client)?;
            calve.record_time(&format!("serve: {kind} create and a command"), start);
            server.client.kill(&sandbox)?;
        }
    }
    many(calve, crowd)?;
    Ok(Home::at(home(calve))?.wait_for_teardown()?)
}

fn serve(calve: &Subject, pool: u32, crowd: u32) -> Result<Server> {
    let mut command = Command::new(&calve.vmm);
    command.args(["serve", "--listen=127.0.0.1:0", "--max-memory=100000G"]);
    command.args([format!("--pool={pool}"), format!("--max-sandboxes={crowd}")]);
    command.arg(format!("--template=base={}", template(calve)?.display()));
    Server::start(command.env("CALVE_HOME", home(calve)).stderr(Stdio::null()))
}

fn create_and_ping(client: &Client) -> Result<Remote> {
    let sandbox = client.create(json!({"timeout": 600}))?;
    let answer = client.run(&sandbox, &["ping"])?;
    ensure!(answer == format!("= {FIRST_PING:x}"), "`ping` gave {answer:?}");
    Ok(sandbox)
}

/// Any request that fails, fails the benchmark.
fn many(calve: &mut Subject, crowd: u32) -> Result<()> {
    let server = serve(calve, 4, crowd)?;
    let (client, start) = (&server.client, Instant::now());
    let share = |number| (number..crowd).step_by(CLIENTS as usize);
    let owned = by_each_client(|number| share(number).map(|_| create_and_ping(client)).collect())?;
    let owned: Vec<Vec<Remote>> = owned;
    calve.record_time(&format!("serve: {CLIENTS} clients create {crowd}, all answer"), start);
    calve.samples.add(&format!("serve: peak memory with {crowd}"), Unit::Mib, peak_mib(&server)?);

    let start = Instant::now();
    by_each_client(|number| {
        owned[number as usize].iter().try_for_each(|sandbox| {
            let answer = client.run(sandbox, &["ping"])?;
            ensure!(answer == format!("= {:x}", FIRST_PING + 1), "`ping` gave {answer:?}");
            client.kill(sandbox)
        })
    })?;
    calve.record_time(&format!("serve: all {crowd} answer again, and are killed"), start);
    Ok(())
}

fn by_each_client<T: Send>(work: impl Fn(u32) -> Result<T> + Sync) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter((0..CLIENTS).map(|number| scope.spawn(move || work(number))));
        threads.into_iter().map(|it| it.join().expect("a client's thread panicked")).collect()
    })
}

/// The most that the server has had resident, with the pages of its program.
pub(crate) fn peak_mib(server: &Server) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid()))?;
    let row = status.lines().find_map(|row| row.strip_prefix("VmHWM:")).context("no VmHWM")?;
    Ok(row.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
