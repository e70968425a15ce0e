//! Linux guests that an earlier release started or stored, with its agent in them, under this
//! calve.

use std::path::Path;

use calve_tests::needs::releases;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use crate::sandboxes::python;

/// Keeps a file of its share open across the ready call.
const WORKER: &str = r#"
import json
log = open("/s/log", "a", buffering=1)
log.write("parent\n")
me = json.load(open("/run/calve/ready"))
log.write(me["input"] + "\n")
print(me["name"], me["input"], open("/srv/mark").read())
"#;

/// The release's calve is `old`. It leaves `base`, `diff` over that, `store/diff`, and the sandbox
/// `kept`, whose worker waits in the ready call.
fn made_by(calve: &Path) -> Result<Workspace> {
    let workspace = python::workspace()?;
    // A copy, as an upgrade replaces the program under the sandboxes that it started.
    workspace.command("install").arg(calve).arg("bin/old").exits_with(0)?;
    workspace.scratch.file("worker.py", WORKER)?;
    // The releases would replace each other's conversions in the cache that all tests share.
    workspace.sh(r#"rm home/images; mkdir share
        old run -d --name kept --rootfs py --mem 128M --env KEPT=yes --share share:/s -- \
            python3 -c "$(cat worker.py)"
        old exec kept -- sh -c 'printf base >/srv/mark'
        old snapshot kept --when-ready --timeout 10m -o base
        old exec kept -- sh -c 'printf diff >/srv/mark; sync'
        old snapshot kept -o diff --parent base
        old push diff file://$PWD/store/diff
        rm bin/old"#)?;
    Ok(workspace)
}

/// Runs commands in a sandbox, and copies files both ways.
fn exercise(workspace: &Workspace, name: &str) -> Result<()> {
    let script = "'cat; echo $KEPT $OWN $(pwd) $(id -u) >&2; exit 3'";
    let exec = format!("echo in | calve exec {name} -e OWN=1 -w /srv -u daemon -- sh -c {script}");
    let outcome = workspace.exits_with(3, &exec)?;
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("in\n", "yes 1 /srv 1\n"));
    workspace.exits_with(127, &format!("calve exec {name} -- absent"))?;
    workspace.exits_with(124, &format!("calve exec {name} --timeout 2s -- sleep 9999"))?;
    let processes = format!("calve exec {name} -- ps");
    eventually("the command has ended", || Ok(!workspace.sh(&processes)?.contains("sleep 9999")))?;
    workspace.sh(&format!(
        "rm -rf tree back; mkdir -p tree/empty back; head -c 100K /dev/urandom >tree/noise
        chmod 750 tree/noise; ln -s noise tree/link
        calve cp tree {name}:/srv; calve cp {name}:/srv/tree back
        diff -r --no-dereference tree back/tree; test -x back/tree/noise
        calve exec {name} -- cp /srv/tree/noise /s/{name}; cmp tree/noise share/{name}"
    ))?;
    Ok(())
}

/// Lets the worker go on in a clone or a fork, and checks its answer.
fn finish_worker(workspace: &Workspace, start: &str, input: &str, mark: &str) -> Result<()> {
    let command = format!("calve {start} --name w --input {input} --timeout 10m");
    assert_eq!(workspace.sh(&command)?, format!("w {input} {mark}"));
    assert_eq!(workspace.sh("cat share/log; echo parent >share/log")?, format!("parent\n{input}"));
    Ok(())
}

fn check_release(workspace: &Workspace, version: &str) -> Result<()> {
    assert_eq!(workspace.info("kept")?["state"], "running");
    if version == "0.1.0" {
        for command in ["suspend kept", "checkpoint kept tag"] {
            assert_mentions(&workspace.refusal(&format!("calve {command}"))?, &["cannot do that"]);
        }
    }
    exercise(workspace, "kept")?;
    finish_worker(workspace, "fork kept", "forked", "diff")?;
    workspace.sh("calve snapshot kept -o later --parent diff; calve rm kept")?;
    assert_eq!(workspace.ps()?, Vec::<Value>::new());

    workspace.sh(
        "calve verify later; calve pull file://$PWD/store/diff -o pulled; calve verify pulled",
    )?;
    for (source, input, mark) in [
        ("base", "first", "base"),
        ("file://$PWD/store/diff", "streamed", "diff"),
        ("later", "later", "diff"),
    ] {
        finish_worker(workspace, &format!("clone {source} --share share:/s"), input, mark)?;
    }

    let clone = "calve clone diff -d --name new --input second --share share:/s";
    let warnings = workspace.exits_with(0, clone)?.stderr;
    assert_eq!(warnings.contains("share their random state"), version == "0.1.0", "{warnings}");
    assert_eq!(workspace.await_exit("new")?["exit_code"], 0);
    assert_eq!(workspace.sh("calve logs new")?, "new second diff");
    if version == "0.1.0" {
        for command in ["suspend new", "checkpoint new tag"] {
            let refusal = workspace.refusal(&format!("calve {command}"))?;
            assert_mentions(&refusal, &["too old", "0.1.0"]);
        }
    }
    exercise(workspace, "new")?;
    let read = "-- sh -c 'cat /srv/mark; cmp /srv/tree/noise /s/new'";
    assert_eq!(workspace.sh(&format!("calve fork new {read}"))?, "diff");
    workspace.sh("calve snapshot new -o again --parent diff; calve rm new; calve verify again")?;
    assert_eq!(workspace.sh(&format!("calve clone again --share share:/s {read}"))?, "diff");
    workspace.await_no_trace()
}

#[test]
fn what_each_release_stored_or_left_running_works() -> Result<()> {
    require!(StandardKvm, Python, Releases);
    for release in releases() {
        let workspace = made_by(&release.directory.join("calve"))?;
        check_release(&workspace, release.version).context(release.version)?;
    }
    Ok(())
}
