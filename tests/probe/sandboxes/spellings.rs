//! Docker's spellings of commands and flags, and files that can be no kernel.

use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

#[test]
fn dockers_flags_work_and_a_loop_keeps_its_input() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_probe()?;
    assert_eq!(workspace.sh("calve run --rm -i -m 32m --kernel probe -- ping")?, "= 1");
    workspace.sh("calve run -d --name $TAG --memory 48M --ttl 1h30m --kernel probe")?;
    assert_eq!(workspace.info(&workspace.tag)?["memory_mib"], 48);
    let script = "seq 3 | while read x; do calve exec -n $TAG -- ping; done";
    assert_eq!(workspace.sh(script)?, "= 1\n= 2\n= 3");
    assert_mentions(&workspace.sh("calve exec -it $TAG -- ping")?, &["= 4"]);
    workspace.sh("calve rm -f $TAG absent")?;
    workspace.await_no_trace()
}

#[test]
fn what_calve_spells_differently_gets_its_own_spelling() -> Result<()> {
    let workspace = Workspace::new()?;
    for (line, tip) in [
        ("stop a", "calve rm"),
        ("run --hostname a --image a", "--name"),
        ("logs --tail 5 a", "`tail`"),
        ("run --rm ubuntu true", "--image"),
        ("run --rm -d --image a", "--ttl"),
    ] {
        let refusal = workspace.refusal(&format!("calve {line}"))?;
        assert!(refusal.contains(tip) && !refusal.contains("similar"), "{refusal}");
    }
    Ok(())
}

#[test]
fn a_fifo_is_refused_as_a_kernel() -> Result<()> {
    let workspace = Workspace::new()?;
    workspace.sh("mkfifo fifo")?;
    for rest in ["", "-- true", "--rootfs tmp"] {
        let refusal = workspace.refusal(&format!("calve run --kernel fifo {rest}"))?;
        assert_mentions(&refusal, &["fifo", "regular file"]);
    }
    Ok(())
}

#[test]
fn only_a_writable_directory_with_the_clones_number_is_made() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    // The probe has no mount point, so each clone is refused once its directories are checked.
    for (share, reason) in [
        ("out/{i}:/out", "no spare device"),
        ("in{i}:/in:ro", "No such file"),
        ("typo:/out{i}", "No such file"),
    ] {
        let refusal = workspace.refusal(&format!("calve clone snap --share '{share}' -- ping"))?;
        assert_mentions(&refusal, &[reason]);
    }
    assert_eq!(workspace.sh("ls -d out/* in* typo 2>/dev/null || true")?, "out/0");
    Ok(())
}
