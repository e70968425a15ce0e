//! Batches of clones: `--inputs`, `--jobs` and `--collect`.

use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

#[test]
fn each_line_gets_a_clone_and_no_more_run_at_once_than_are_allowed() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    workspace.scratch.file("tasks", "\u{feff}one\r\n\r\n$(two) {i}\r\n-three")?;
    let lines = workspace.clones(0, "snap --inputs - <tasks -- ping")?;
    let inputs: Vec<_> = lines.iter().map(|line| &line["input"]).collect();
    assert_eq!(inputs, ["one", "$(two) {i}", "-three"]);
    let outcome = workspace.exits_with(1, "calve clone snap --inputs tasks -- nonsense")?;
    assert_mentions(&outcome.stderr, &[r#"clone 2 exited with status 1, on the input "-three""#]);

    // These end only when they are removed.
    workspace.sh("calve clone snap -n 5 --jobs 2 --name 'w{i}' -- sleep 400000 &>errors &")?;
    for (running, next) in [("w0 w1", "w1"), ("w0 w2", "w0 w2"), ("w3 w4", "w3 w4")] {
        eventually(running, || Ok(workspace.sh("calve ps -q | sort | xargs")? == running))?;
        workspace.sh(&format!("calve rm {next}"))?;
    }
    workspace.await_no_trace()
}

#[test]
fn a_terminal_shows_a_bar_that_gives_way_to_results() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    let shown = workspace
        .sh("script -qec \"calve clone snap -n 2 -j 1 --name 'w{i}' -- sleep 1000\" /dev/null")?;
    assert_mentions(&shown, &["[##########----------] 1 of 2", "\r\x1b[Kw1: sleeping"]);
    Ok(())
}

#[test]
fn a_batch_stops_when_nobody_reads_its_results() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    for flag in ["--json", ""] {
        let batch = format!("calve clone snap {flag} --inputs <(seq 100000) -- ping");
        workspace.exits_with(141, &format!("{batch} | head -1"))?;
    }
    Ok(())
}

#[test]
fn a_bad_batch_is_refused_with_its_cause() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    for (flags, cause) in [
        ("--jobs train", "--job that names"),
        ("--jobs 0", "from 1"),
        ("--inputs absent", "absent"),
        ("--inputs /dev/null", "no line"),
        ("--inputs <(printf '\\xff\\xfea\\0')", "UTF-8"),
        ("--inputs <(seq 2) -n 2", "--clones"),
        ("--inputs <(seq 2) --name same", "{i}"),
        ("--collect /out", "results/{i}"),
        ("-n 2 --collect /out:results", "{i}"),
        ("--collect /out:probe/results", "cannot create"),
        ("--collect /out:results", "cannot collect \"/out\""),
    ] {
        assert_mentions(
            &workspace.refusal(&format!("calve clone snap {flags} -- ping"))?,
            &[cause],
        );
    }
    let warned = workspace.exits_with(0, "calve clone snap -n 2 --job 1 -- ping")?;
    assert_mentions(&warned.stderr, &["give --jobs"]);
    workspace.await_no_trace()
}
