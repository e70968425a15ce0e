//! Detached processes, timeouts, and what the agent reports of the guest. They share one boot.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use calve_agent::{Agent, Identity, RandomState};
use calve_sandbox::{Error, Home, Process, ProcessEvent, Sandbox, WaitSet};
use calve_tests::manual::follow;
use calve_tests::prelude::*;
use calve_tests::pty::Pty;
use calve_tests::workspace::Workspace;

use super::python;

const LONG: Duration = Duration::from_secs(600);

#[test]
fn processes_can_be_detached_read_fed_ended_and_carried_over() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = python::workspace()?;
    workspace.sh("calve run -d --name box --rootfs py --mem 128M")?;
    let sandbox = Home::at(&workspace.home)?.open("box")?;
    let blocks = [
        "guides/processes.md#start-a-process-and-read-its-output",
        "guides/processes.md#start-a-process-and-read-its-output:2",
        "guides/processes.md#go-on-from-an-offset",
        "guides/processes.md#end-a-process",
    ];
    follow(&workspace, &blocks)?;
    the_command_line_attaches_resizes_and_signals(&workspace)?;
    a_terminal_is_raw_until_the_key_that_leaves(&workspace, &sandbox)?;
    a_command_without_input_reads_its_end_at_once(&sandbox)?;
    only_the_latest_output_is_kept_but_a_follower_misses_none(&sandbox)?;
    a_timeout_sends_sigterm_and_then_sigkill(&workspace, &sandbox)?;
    a_fork_keeps_only_detached_processes(&workspace, &sandbox)?;
    let socket = workspace.sh("find home -type s -name agent")?;
    let socket = workspace.scratch.path(&socket);
    let agent = Agent::new(move || UnixStream::connect(&socket));
    a_resume_keeps_commands_and_the_identity(&sandbox, &agent)?;
    the_guest_reports_its_usage_and_its_kills(&workspace, &sandbox, &agent)?;
    Ok(sandbox.remove()?)
}

fn start<'a>(sandbox: &'a Sandbox, script: &str) -> Result<Process<'a>> {
    Ok(sandbox.command("sh").args(["-c", script]).start_detached()?)
}

fn run(sandbox: &Sandbox, script: &str) -> Result<String> {
    Ok(String::from_utf8(sandbox.command("sh").args(["-c", script]).output()?.stdout)?)
}

/// All that it writes from `offset` until its end.
fn stdout(process: &Process, offset: u64) -> Result<String> {
    let mut bytes = Vec::new();
    process.follow(offset)?.wait_into(&mut bytes, &mut std::io::sink())?;
    Ok(String::from_utf8(bytes)?)
}

fn guest_error<T>(result: calve_sandbox::Result<T>) -> Option<ErrorKind> {
    match result {
        Err(Error::Guest(cause)) => Some(cause.kind()),
        _ => None,
    }
}

fn the_command_line_attaches_resizes_and_signals(workspace: &Workspace) -> Result<()> {
    let outcome = workspace.exits_with(
        5,
        r#"id=$(calve exec -d -t box -u daemon -w /srv -- sh -c 'read word; stty size; echo $word; exit 5')
        calve process resize box $id 31 97
        calve process ls box --json >listed
        echo typed | calve process attach box $id --input"#,
    )?;
    assert_eq!(outcome.stdout, "typed\r\n31 97\r\ntyped\r\n");
    let listed: Value = serde_json::from_slice(&fs::read(workspace.scratch.path("listed"))?)?;
    let expected = json!({
        "id": 3, "pid": listed[2]["pid"].as_u64(), "tag": null, "user": "daemon", "workdir": "/srv",
        "command": ["sh", "-c", "read word; stty size; echo $word; exit 5"], "terminal": true,
        "state": "running", "exit_code": null, "signal": null, "timed_out": false,
        "out_of_memory": false, "offset": 0, "next_offset": 0,
    });
    assert_eq!(listed[2], expected);

    workspace.exits_with(
        128 + libc::SIGUSR1,
        "id=$(calve exec -d box -- sleep 9999)
        calve process wait box $id --timeout 100ms || test $? = 124
        calve process kill box $id --signal usr1; calve process wait box $id",
    )?;
    assert_mentions(&workspace.refusal("calve process kill box 3")?, &["3 has ended"]);
    assert_mentions(&workspace.refusal("calve process logs box 99")?, &["no detached process 99"]);
    workspace.exits_with(127, "calve exec -d box -- absent")?;
    Ok(())
}

fn a_terminal_is_raw_until_the_key_that_leaves(
    workspace: &Workspace,
    sandbox: &Sandbox,
) -> Result<()> {
    let process = sandbox.command("cat").terminal(24, 80).start_detached()?;
    let (mut pty, mut command) = (Pty::open()?, std::process::Command::new("env"));
    command.arg(format!("CALVE_HOME={}", workspace.home.display())).arg(binary("calve"));
    command.args(["process", "attach", "box", &process.id().to_string(), "--input"]);
    let before = pty.modes()?;
    let mut calve = pty.start(&command)?;
    eventually("the terminal is raw", || Ok(pty.modes()? != before))?;
    pty.user.send_bytes(b"typed\r\x1d")?;
    assert_eq!((calve.wait()?.code(), pty.modes()?), (Some(0), before));
    process.close_input(None)?;
    assert_eq!(stdout(&process, 0)?, "typed\r\ntyped\r\n");
    Ok(())
}

fn a_command_without_input_reads_its_end_at_once(sandbox: &Sandbox) -> Result<()> {
    let mut command = sandbox.command("sh");
    command.args(["-c", "cat; echo end; exec sleep 1d"]).no_input();
    let ended = ProcessEvent::Stdout(b"end\n".into());
    let (process, mut events) = command.spawn_detached()?;
    assert_eq!(events.next(None)?, ended);
    assert_eq!(guest_error(process.write(b"late", None)), Some(ErrorKind::BrokenPipe));
    process.signal(libc::SIGKILL)?;
    process.wait(None)?;

    let child = command.spawn()?;
    assert!(child.stdin.is_none());
    assert_eq!(child.into_events().next(None)?, ended);
    Ok(())
}

fn only_the_latest_output_is_kept_but_a_follower_misses_none(sandbox: &Sandbox) -> Result<()> {
    let mut noise = vec![0; Process::KEPT_OUTPUT_LEN + 600_000];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let (process, mut events) =
        sandbox.command("sh").args(["-c", "cat; printf end >&2; exit 3"]).spawn_detached()?;
    let (mut out, mut errors) = (Vec::new(), Vec::new());
    let exit = std::thread::scope(|scope| {
        let writer = scope.spawn(|| process.write(&noise, None).and(process.close_input(None)));
        let exit = events.wait_into(&mut out, &mut errors);
        writer.join().expect("the writer panicked").and(exit)
    })?;
    assert!(out == noise && errors == b"end" && exit.status.code() == Some(3));
    assert_eq!(guest_error(process.write(b"late", None)), Some(ErrorKind::BrokenPipe));

    let end = noise.len() as u64 + 3;
    assert_eq!(process.follow(0)?.offset(), end - Process::KEPT_OUTPUT_LEN as u64);
    let tail = process.output(end - 5)?;
    assert_eq!((tail.range, tail.events.len()), (end - 5..end, 3));
    assert_eq!(tail.events[2], ProcessEvent::Exit(exit));

    // With no reader, nothing holds it up.
    let unread = start(sandbox, "head -c 3000000 /dev/zero")?;
    assert!(unread.wait(None)?.status.success());
    assert_eq!(unread.info()?.kept_output.end, 3_000_000);
    Ok(())
}

fn a_timeout_sends_sigterm_and_then_sigkill(
    workspace: &Workspace,
    sandbox: &Sandbox,
) -> Result<()> {
    // The child gets its time, although its parent dies at once.
    let child = r#"sh -c "trap \"sleep 1; echo saved; exit\" TERM; sleep 9999 & wait"; :"#;
    let exec = format!("calve exec box --timeout 10s --kill-after 10m -- sh -c '{child}'");
    assert_eq!(workspace.exits_with(124, &exec)?.stdout, "saved\n");

    let main = "trap 'echo saved; exit' TERM; sleep 9999 & echo started; wait";
    sandbox.command("sh").args(["-c", main]).start_main()?;
    sandbox.attach(None)?.into_events().next(None)?;
    let mut main = sandbox.attach_with_timeout(Duration::from_secs(2), LONG)?.into_events();
    assert_eq!(main.next(None)?, ProcessEvent::Stdout(b"saved\n".into()));
    assert!(main.wait(None)?.has_timed_out);

    let mut command = sandbox.command("sleep");
    let timed = command.arg("9999").timeout(Duration::from_millis(500)).start_detached()?;
    let script = "trap '' TERM; setsid sleep 9999 & echo; sleep 9999";
    let (stubborn, mut events) = sandbox.command("sh").args(["-c", script]).spawn_detached()?;
    events.next(None)?;
    stubborn.terminate(Duration::from_millis(100))?;
    let [timed, killed] = [timed.wait(None)?, events.wait(None)?];
    assert_eq!((timed.has_timed_out, timed.status.signal()), (true, Some(libc::SIGTERM)));
    assert_eq!((killed.has_timed_out, killed.status.signal()), (false, Some(libc::SIGKILL)));
    eventually("none is left", || Ok(run(sandbox, "pidof sleep")?.is_empty()))
}

fn a_fork_keeps_only_detached_processes(workspace: &Workspace, parent: &Sandbox) -> Result<()> {
    let process = start(parent, "echo before; read word; echo $word")?;
    let mut attached = process.follow(0)?;
    assert_eq!(attached.next(None)?, ProcessEvent::Stdout(b"before\n".into()));
    let command = parent.command("sleep").arg("9999").spawn()?;
    workspace.sh("calve fork box -d --name fork")?;
    let fork = Home::at(&workspace.home)?.open("fork")?;
    let copy = fork.process(process.id())?;
    eventually("the command has ended", || Ok(run(&fork, "pidof sleep")?.is_empty()))?;

    let mut set = WaitSet::new()?;
    set.insert("attached", attached)?;
    set.insert("waiter", process.follow_exit()?)?;
    set.insert("copy", copy.follow(u64::MAX)?)?;
    assert!(matches!(set.next(Some(Duration::ZERO)), Err(Error::TimedOut)));
    set.insert("command", command.into_events())?;
    process.write(b"one\n", None).and(copy.write(b"two\n", None))?;
    let mut seen = Vec::new();
    while set.len() > 1 {
        let (key, event) = set.next(Some(LONG))?.context("the set is empty")?;
        seen.push(match event? {
            ProcessEvent::Stdout(bytes) => format!("{key} {}", String::from_utf8(bytes)?),
            _ => format!("{key} ended\n"),
        });
    }
    seen.sort();
    assert_eq!(seen.concat(), "attached ended\nattached one\ncopy ended\ncopy two\nwaiter ended\n");
    assert!(set.remove(&"command").is_some() && set.next(None)?.is_none());
    assert_eq!(stdout(&copy, 0)?, "before\ntwo\n");
    Ok(fork.remove()?)
}

/// Closes a command's connection while the guest is frozen, as a new VMM does.
fn a_resume_keeps_commands_and_the_identity(sandbox: &Sandbox, agent: &Agent) -> Result<()> {
    let identity = "cat /etc/machine-id /proc/sys/kernel/random/boot_id /etc/hosts /etc/hostname";
    let before = run(sandbox, &format!("echo edited >/etc/hostname; {identity}"))?;
    let mut readers = Vec::new();
    for fifo in ["ready", "cloned"] {
        readers.push(start(sandbox, &format!("exec </run/calve/{fifo}; echo; cat"))?);
        readers[readers.len() - 1].follow(0)?.next(None)?;
    }
    let mut child = sandbox.command("sh").args(["-c", "echo before; cat"]).spawn()?;
    let input = child.stdin.take();
    let mut events = child.into_events();
    events.next(None)?;
    let (id, offset) = (events.id(), events.offset());

    agent.check_can_resume(None)?;
    agent.freeze_for_snapshot(None)?;
    drop((events, input));
    let same = Identity { hostname: "box".into(), message: b"again".into(), ..Identity::default() };
    agent.resume(&same, RandomState::Fresh, None)?;

    let command = sandbox.process(id)?;
    command.write(b"after\n", None).and(command.close_input(None))?;
    assert_eq!((offset, stdout(&command, offset)?), (7, "after\n".into()));
    assert_eq!(run(sandbox, identity)?, before);
    assert_eq!(stdout(&readers[1], 1)?, "again");
    assert_eq!(readers[0].info()?.exit, None);
    Ok(())
}

fn the_guest_reports_its_usage_and_its_kills(
    workspace: &Workspace,
    sandbox: &Sandbox,
    agent: &Agent,
) -> Result<()> {
    let before = agent.usage(None)?;
    assert!((64 << 20..128 << 20).contains(&before.memory_total), "{before:?}");
    assert!(before.memory_free < before.memory_total && before.oom_kills == Some(0));
    run(sandbox, "head -c 2000000 /dev/zero >/srv/big; sync")?;
    let after = agent.usage(None)?;
    assert!(after.disk_used >= before.disk_used + 2_000_000 && after.disk_total > after.disk_used);

    agent.trim(None)?;

    let hog = "dd if=/dev/zero of=/dev/null bs=200M count=1";
    run(sandbox, "echo 1 >/proc/sys/vm/overcommit_memory")?;
    assert!(start(sandbox, &format!("exec {hog}"))?.wait(None)?.is_out_of_memory);
    let in_shell = format!("calve exec box --status-file status -- sh -c '{hog}; exit'");
    workspace.exits_with(137, &in_shell)?;
    let expected =
        json!({"outcome": "exited", "exit_code": 137, "error": null, "out_of_memory": true});
    assert_eq!(serde_json::from_str::<Value>(&workspace.sh("cat status")?)?, expected);
    for script in ["kill -9 $$", "exit 137"] {
        assert!(!start(sandbox, script)?.wait(None)?.is_out_of_memory, "{script}");
    }
    assert_eq!(agent.usage(None)?.oom_kills, Some(2));
    Ok(())
}
