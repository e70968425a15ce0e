//! `run`, `exec`, `ps`, `logs` and `rm`, and the home that they share.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

const START: &str = "calve run -d --kernel probe --mem 32M";

#[test]
fn run_gives_its_commands_streams_and_status_and_leaves_nothing() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    assert_eq!(workspace.sh("calve run --name $TAG --kernel probe --cpus 3 -- cpus")?, "= 3");
    let failure = workspace.exits_with(1, "calve run --name $TAG --kernel probe -- nonsense")?;
    assert_eq!(failure.stdout, "");
    assert_mentions(&failure.stderr, &["command"]);
    workspace.await_no_trace()
}

#[test]
fn a_detached_sandbox_keeps_its_state_and_is_listed_until_it_is_removed() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    assert_eq!(workspace.sh("calve ps --json")?, "[]");
    let name = workspace.sh(&format!("{START} --name $TAG --cpus 2"))?;
    assert_eq!(name, workspace.tag);
    assert_eq!(workspace.sh("calve exec $TAG -- ping; calve exec $TAG ping")?, "= 1\n= 2");
    let info = workspace.info(&name)?;
    let fields = ["state", "detached", "cpus", "memory_mib", "address"].map(|key| &info[key]);
    assert_eq!(json!(fields), json!(["running", true, 2, 32, null]));
    assert_mentions(&workspace.sh("calve ps")?, &["NAME", &name, "32M", "running"]);
    workspace.sh("calve rm $TAG")?;
    assert_eq!(workspace.sh("calve ps --json")?, "[]");
    workspace.await_no_trace()
}

#[test]
fn a_sandbox_whose_guest_has_stopped_keeps_its_logs_and_says_why() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    workspace.sh(&format!("{START} --name $TAG"))?;
    let error_text = workspace.exits_with(123, "calve exec $TAG -- poweroff")?.stderr;
    assert_mentions(&error_text, &["stopped", "powered off"]);
    eventually("it has stopped", || Ok(workspace.info(&workspace.tag)?["state"] == "stopped"))?;
    assert_eq!(workspace.info(&workspace.tag)?["pid"], Value::Null);
    assert_mentions(&workspace.sh("calve logs --console $TAG")?, &["= 0"]);
    for command in ["exec $TAG -- ping", "snapshot $TAG -o snap"] {
        assert_mentions(&workspace.refusal(&format!("calve {command}"))?, &["powered off"]);
    }
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_timeout_has_its_own_status() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG")?;
    for command in ["run --kernel probe", "clone snap -n 2", "exec $TAG"] {
        workspace.exits_with(124, &format!("calve {command} --timeout 200ms -- sleep 400000"))?;
    }
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn a_timeout_holds_while_nobody_reads_the_output() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG; mkfifo unread")?;
    for command in ["exec $TAG", "run --kernel probe", "clone snap -n 2", "record snap"] {
        let calve = format!("calve {command} --timeout 1s -- count 20000");
        workspace.exits_with(124, &format!("timeout -s KILL 120 {calve} 1<>unread 2>&1"))?;
    }
    Ok(())
}

#[test]
fn output_that_cannot_be_written_is_a_failure_and_leaves_no_sandbox() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh(&format!("{START} --name $TAG"))?;
    for command in [
        "clone snap -n 3 --json -- ping",
        "clone snap -n 3 --json -- nonsense",
        "clone snap -n 3 -- ping",
        "clone snap -n 3 -d",
        "fork $TAG -d --json",
        "run -d --kernel probe --mem 32M",
        "exec $TAG -- ping",
        "logs --console $TAG",
        "ps --json",
        "inspect snap",
        "completions bash",
        "clone --help",
    ] {
        assert_mentions(&workspace.refusal(&format!("calve {command} >/dev/full"))?, &["No space"]);
    }
    assert_eq!(workspace.ps()?.len(), 1);
    Ok(())
}

#[test]
fn calves_own_outcome_is_separate_from_the_commands_streams() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh("calve clone snap -d --name $TAG")?;
    for (command, status, outcome) in [
        ("-- ping", 0, "exited"),
        ("-- nonsense", 1, "exited"),
        ("--timeout 200ms -- sleep 400000", 124, "timed_out"),
    ] {
        for start in ["exec $TAG", "run --kernel probe"] {
            let ended = workspace
                .exits_with(status, &format!("calve {start} --status-file s {command}"))?;
            assert!(!ended.stderr.contains("calve"), "{ended:?}");
            let file: Value = serde_json::from_str(&workspace.sh("cat s")?)?;
            assert_eq!((&file["outcome"], &file["exit_code"]), (&json!(outcome), &json!(status)));
            assert_eq!(file["error"].is_null(), outcome == "exited");
        }
        assert_eq!(workspace.clones(status, &format!("snap {command}"))?[0]["outcome"], outcome);
    }
    assert_eq!(workspace.clones(123, "snap -- poweroff")?[0]["outcome"], "guest_ended");
    assert_eq!(workspace.clones(0, "snap -d")?[0]["outcome"], "detached");
    assert_eq!(workspace.refusal("calve exec absent --status-file s ping")?, "");
    assert_mentions(&workspace.sh("cat s")?, &[r#""outcome":"failed""#, "absent"]);
    Ok(())
}

#[test]
fn a_time_to_live_removes_a_detached_sandbox() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    workspace.sh(&format!("{START} --name $TAG --ttl 3s"))?;
    workspace.await_no_trace()
}

#[test]
fn bad_requests_are_refused_with_their_cause() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    for (command, cause) in [
        ("exec absent -- ping", "absent"),
        ("logs absent", "absent"),
        ("rm absent", "absent"),
        ("snapshot absent -o x", "absent"),
        ("cp absent:/a .", "absent"),
        ("cp a b", "SANDBOX:PATH"),
        ("rm ..", "name"),
        ("run -d --kernel probe --name ../up", "name"),
        ("run -d --kernel probe --name ''", "name"),
        ("run -d --kernel probe --name $(printf %064d 0)", "63"),
        ("run -d --kernel probe --ttl soon", "soon"),
        ("run -d --kernel probe -p 80:0", "GUEST_PORT"),
        ("run -d --kernel absent", "absent"),
        ("run --rootfs absent --kernel probe -- true", "absent"),
        ("clone absent", "absent"),
        ("clone bin", "bin"),
        ("clone snap", "no main process"),
        ("clone snap --mem 1G -- ping", "fixed when a snapshot is made"),
        ("clone snap --cpus 2 -- ping", "fixed when a snapshot is made"),
        ("clone snap -n 2 --name same -- ping", "{i}"),
        ("clone snap --net tap -- ping", "network interface"),
        ("clone snap --env =1 -- ping", "no name"),
        ("clone snap --input-file <(yes € | tr -d '\\n') -- ping", "longer than 128 KiB"),
    ] {
        assert_mentions(&workspace.refusal(&format!("calve {command}"))?, &[cause]);
    }
    workspace.await_no_trace()
}

#[test]
fn one_of_many_commands_that_want_a_name_gets_it() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    let race = format!("for _ in $(seq 8); do {START} --name $TAG & done; wait");
    let outcome = workspace.exits_with(0, &race)?;
    assert_eq!(outcome.stdout.lines().count(), 1, "{outcome:?}");
    assert_eq!(outcome.stderr.matches("exists").count(), 7, "{outcome:?}");
    assert_eq!(workspace.sh("calve exec $TAG -- ping")?, "= 1");
    Ok(())
}

#[test]
fn concurrent_commands_each_get_their_own_answer() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    workspace.sh(&format!("{START} --name $TAG"))?;
    let outcome = workspace.exits_with(
        0,
        "for i in $(seq 8); do
            calve exec $TAG -- ping &
            calve ps >/dev/null &
            calve run --name $TAG-$i --kernel probe --mem 32M -- ping >/dev/null &
        done; wait",
    )?;
    let mut answers: Vec<_> = outcome.stdout.lines().collect();
    answers.sort();
    assert_eq!(answers, Vec::from_iter((1..=8).map(|n| format!("= {n}"))), "{outcome:?}");
    assert_eq!(workspace.ps()?.len(), 1);
    Ok(())
}

#[test]
fn a_half_started_sandbox_is_not_listed_and_does_not_block_rm() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_probe()?;
    // The supervisor stops as it makes its sockets, when it has the name but no worker, and then fails.
    let listed = workspace.sh(&format!(
        "strace -f -o trace -e trace=listen -e inject=listen:signal=STOP:error=EPERM:when=1 \
            {START} --name $TAG &
        until grep -qs 'stopped by SIGSTOP' trace; do sleep 0.05; done
        calve ps --json
        timeout 60 calve rm --all || echo rm hung
        kill -CONT $(awk '/stopped by SIGSTOP/ {{print $1; exit}}' trace); wait"
    ))?;
    assert_eq!(listed, "[]");
    workspace.await_no_trace()
}

#[test]
fn the_home_can_be_longer_than_a_sockets_path_and_need_not_be_unicode() -> Result<()> {
    require!(Kvm);
    let mut workspace = Workspace::with_probe()?;
    workspace.home = workspace.home.join("long ".repeat(50)).join(OsStr::from_bytes(b"\xff\xfe\n"));
    workspace.sh(&format!("{START} --name $TAG; calve snapshot $TAG -o \"$CALVE_HOME/snap\""))?;
    assert_eq!(workspace.sh("calve clone \"$CALVE_HOME/snap\" -- ping")?, "= 1");
    workspace.sh("calve rm $TAG")?;
    workspace.await_no_trace()
}

#[test]
fn without_calve_home_the_state_is_in_xdgs_directory() -> Result<()> {
    require!(Kvm);
    let mut workspace = Workspace::with_probe()?;
    workspace.home = workspace.scratch.path(".local/state/calve");
    workspace.sh(&format!("env -u CALVE_HOME -u XDG_STATE_HOME HOME=$PWD {START} --name a"))?;
    assert_eq!(
        workspace.sh("CALVE_HOME= XDG_STATE_HOME=$PWD/.local/state calve exec a ping")?,
        "= 1"
    );
    Ok(())
}

#[test]
fn completions_load_and_help_has_examples() -> Result<()> {
    let workspace = Workspace::new()?;
    let offered = workspace.sh("set +eu; source <(calve completions bash)
        COMP_WORDS=(calve snapshot --wh) COMP_CWORD=2
        _calve calve --wh snapshot; echo \"${COMPREPLY[@]}\"")?;
    assert_eq!(offered, "--when-ready");
    for shell in ["zsh", "fish"] {
        assert_mentions(&workspace.sh(&format!("calve completions {shell}"))?, &["when-ready"]);
    }
    for command in ["run", "exec", "snapshot", "clone", "cp", "ps", "logs", "rm"] {
        let help = workspace.sh(&format!("calve {command} --help"))?;
        assert_mentions(&help, &["Example", &format!("  calve {command} ")]);
    }
    Ok(())
}
