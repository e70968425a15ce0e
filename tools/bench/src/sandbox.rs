//! Jailed clones through `calve-sandbox`. Each is given its own identity, and answers over vsock.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use calve_agent::{Agent, Event, Exec, Identity, RandomState};
use calve_harness::{Snapshot, Vm};
use calve_sandbox::{Builder, Home, Sandbox};
use serde_json::json;

use crate::lifecycle::{FIRST_PING, STAMP, USED_MIB};
use crate::report::Unit;
use crate::subject::{CALVE, GUEST_MIB, JAILS, KERNEL, Subject, check};

/// Starts `count` clones at once, by the API and then by the library. A peer has no such rows.
pub(crate) fn clones(subject: &mut Subject, count: u32) -> Result<()> {
    if subject.name == CALVE {
        by_api(subject, count)?;
        Subject::settle();
        by_library(subject, count)?;
    }
    Ok(())
}

fn by_library(subject: &mut Subject, count: u32) -> Result<()> {
    let builder = configure(subject, Builder::from_snapshot(template(subject)?))?;
    let clones = time_clones(subject, "library", count, |_| {
        let clone = builder.start()?;
        check("ping", ask(&clone, "ping")?, FIRST_PING).map(|()| clone)
    })?;
    if count > 1 {
        let infos = clones.iter().map(Sandbox::info);
        let pids = infos.flat_map(|info| [info.pid, info.supervisor_pid]);
        let each = pids.map(pss_kib).sum::<Result<u64>>()? as f64 / f64::from(count);
        subject.samples.add("library: PSS per clone and supervisor", Unit::Kib, each);
    }
    // Closing a VM takes milliseconds of waiting, so close them all in parallel.
    thread::scope(|scope| clones.into_iter().for_each(|clone| drop(scope.spawn(|| drop(clone)))));
    Ok(())
}

/// The same snapshot, identity and command, as an orchestrator would do it by hand. Its jails are
/// prepared beforehand, and have one cgroup and no network namespace.
fn by_api(subject: &mut Subject, count: u32) -> Result<()> {
    let (snapshot, jailer) = (Snapshot::in_directory(template(subject)?), subject.jailer.clone());
    for file in [&snapshot.state, &snapshot.memory] {
        fs::set_permissions(file, Permissions::from_mode(0o444))?;
    }
    let prepare = |number| {
        let jail = jailer.as_ref().context("there is no jailer")?.jail(number)?;
        let mut load = jail.link_snapshot(&snapshot)?.load_body();
        load["vsock_override"] = json!({"uds_path": "/vsock"});
        Ok((jail, load))
    };
    let jails = (0..count).map(prepare).collect::<Result<Vec<_>>>()?;
    let mut clones = time_clones(subject, "API and agent", count, |number| {
        let (jail, load) = &jails[number as usize];
        let (mut clone, vsock) = (Vm::jailed(jail)?, jail.root().join("vsock"));
        clone.put("/snapshot/load", load.clone())?;
        let agent = Agent::new(move || UnixStream::connect(&vsock));
        agent.identify_with(
            &Identity { hostname: format!("vm{number}"), ..Default::default() },
            RandomState::Fresh,
            None,
        )?;
        let mut ping =
            agent.exec(&Exec { argv: vec!["ping".into()], ..Default::default() }, None)?;
        let mut stdout = Vec::new();
        while let Event::Stdout(bytes) = ping.next(None)? {
            stdout.extend(bytes);
        }
        check("ping", answer_in(&stdout)?, FIRST_PING).map(|()| clone)
    })?;
    clones.iter_mut().for_each(Vm::kill);
    drop((clones, jails));
    Ok(fs::remove_dir_all(subject.path(JAILS))?)
}

/// Several clones get a thread each.
fn time_clones<T: Send>(
    subject: &mut Subject,
    interface: &str,
    count: u32,
    start_and_ping: impl Fn(u32) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (start, start_and_ping) = (Instant::now(), &start_and_ping);
    if count == 1 {
        let clone = start_and_ping(0)?;
        subject.record_time(&format!("{interface}: jailed clone to answer"), start);
        return Ok(vec![clone]);
    }
    let clones = thread::scope(|scope| {
        let threads: Vec<_> =
            (0..count).map(|number| scope.spawn(move || start_and_ping(number))).collect();
        let join = |thread: thread::ScopedJoinHandle<'_, _>| {
            thread.join().expect("a clone's thread panicked")
        };
        threads.into_iter().map(join).collect::<Result<Vec<_>>>()
    })?;
    subject.record_time(&format!("{interface}: {count} jailed clones all answer"), start);
    Ok(clones)
}

pub(crate) fn configure(subject: &Subject, builder: Builder) -> Result<Builder> {
    Ok(builder.home(Home::at(home(subject))?).program(&subject.vmm))
}

pub(crate) fn home(subject: &Subject) -> PathBuf {
    subject.path("home")
}

/// The snapshot that all clones come from, made on first use.
pub(crate) fn template(subject: &Subject) -> Result<PathBuf> {
    let directory = subject.path("sandbox");
    if !directory.exists() {
        let builder = Builder::from_kernel(subject.path(KERNEL)).memory_mib(GUEST_MIB);
        let parent = configure(subject, builder)?.start()?;
        ask(&parent, &format!("stamp {USED_MIB} {STAMP}"))?;
        parent.snapshot(&directory)?;
    }
    Ok(directory)
}

pub(crate) fn ask(sandbox: &Sandbox, command: &str) -> Result<u64> {
    let output = sandbox.command(command).output()?;
    answer_in(&output.stdout).with_context(|| format!("`{command}` gave {output:?}"))
}

fn answer_in(stdout: &[u8]) -> Result<u64> {
    let hex = str::from_utf8(stdout)?
        .trim_end()
        .strip_prefix("= ")
        .context("the output is not an answer of the probe's")?;
    Ok(u64::from_str_radix(hex, 16)?)
}

fn pss_kib(pid: u32) -> Result<u64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let value = rollup
        .lines()
        .find_map(|row| row.strip_prefix("Pss:"))
        .context("smaps_rollup has no Pss")?;
    Ok(value.trim_end_matches("kB").trim().parse()?)
}
