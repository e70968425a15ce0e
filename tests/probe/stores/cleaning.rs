//! `calve store ls`, `rm` and `gc` in a directory. Those in a bucket are with the bucket's tests.

use std::path::Path;
use std::sync::mpsc;
use std::thread;

use calve_tests::faults::{Change, before_first};
use calve_tests::needs::releases;

use super::*;

const STORE: &str = "file://$PWD/store";
const AGE_CHUNKS: &str = "find store/calve-chunks -type f -exec touch -d '2 days ago' {} +";
/// Moves the time at which chunks were set aside far into the past.
const AGE_UNUSED: &str = "for it in $(find store -name '*.unused-*'); do
    mv $it ${it%.unused-*}.unused-1-${it##*-}; done";

fn count(workspace: &Workspace, pattern: &str) -> Result<u64> {
    Ok(workspace.sh(&format!("find store -type f -name '{pattern}' | wc -l"))?.parse()?)
}

fn collect(workspace: &Workspace, flags: &str) -> Result<Value> {
    Ok(workspace.sh(&format!("calve store gc {STORE} --json {flags}"))?.parse()?)
}

#[test]
fn a_removed_names_chunks_go_and_nothing_else_does() -> Result<()> {
    require!(Kvm);
    let (workspace, _) = workspace_with_snapshot()?;
    workspace.sh(&format!(
        "calve clone snap -d --name $TAG; calve exec $TAG -- stamp 8 9
        calve snapshot $TAG -o diff --parent snap; calve rm $TAG
        calve push diff \"{STORE}/a b\"
        calve push diff {STORE}/inner/x; ln -s 'a b' store/latest
        echo precious | tee store/thesis store/calve-chunks/notes >$(ls -d store/calve-chunks/?? | head -1)/mine
        find store -type f | sort >expected
        calve push snap {STORE}/old; echo partial >store/.calve-partial-0123456789abcdef"
    ))?;
    let names =
        || workspace.sh(&format!("calve store ls {STORE} | sed -E 's/  .*//' | paste -sd,"));
    assert_eq!(names()?, "NAME,a b,latest,old");
    for (command, message) in [
        (format!("rm {STORE}/thesis"), "not a calve snapshot"),
        (format!("rm {STORE}/absent"), "no such snapshot"),
        (format!("gc {STORE}/absent"), "No such file"),
        (format!("gc {STORE}/old"), "Not a directory"),
        ("gc s3://bucket/team/..".into(), "neither s3://BUCKET nor"),
    ] {
        assert_mentions(&workspace.refusal(&format!("calve store {command}"))?, &[message]);
    }
    workspace.sh(&format!("calve store rm {STORE}/old"))?;
    assert_eq!(names()?, "NAME,a b,latest");

    // Young chunks stay where they are, and old ones are only set aside.
    let first = collect(&workspace, "")?;
    assert!(first["waiting_bytes"].as_u64() > Some(7 << 20), "{first}");
    assert_eq!(count(&workspace, "*.unused-*")?, 0);
    workspace.sh(AGE_CHUNKS)?;
    assert_eq!(collect(&workspace, "")?, first);
    assert!(count(&workspace, "*.unused-*")? >= 32);
    workspace.sh(AGE_UNUSED)?;
    for flags in ["--dry-run", ""] {
        assert_eq!(collect(&workspace, flags)?["deleted_bytes"], first["waiting_bytes"]);
    }
    assert_eq!(collect(&workspace, "--now")?["deleted_bytes"], "partial\n".len());
    workspace.sh("find store -type f | sort | diff expected -")?;
    assert_eq!(
        workspace.sh(&format!("calve clone {STORE}/latest -- sum 16"))?,
        sum_after(&[(8, 9)])
    );
    Ok(())
}

#[test]
fn a_clone_goes_on_streaming_after_its_name_is_removed_and_collected() -> Result<()> {
    require!(Kvm, Root);
    let (workspace, sum) = workspace_with_snapshot()?;
    let chunk = last_chunk(&workspace)?;
    // The chunk comes back only under the key that a collection gives it.
    let output = workspace.sh(&format!(
        "calve push snap {STORE}/x >&2; mv store/{chunk} chunk
        calve clone {STORE}/x -d --name $TAG >&2; calve store rm {STORE}/x
        mv chunk store/{chunk}.unused-$(date +%s)-0123456789abcdef
        {AGE_CHUNKS}; calve store gc {STORE} >&2; calve exec $TAG -- sum 16"
    ))?;
    assert_eq!(output, sum);
    assert_eq!(count(&workspace, "*")?, count(&workspace, "*.unused-*")?);
    Ok(())
}

/// Lets `calve` push a snapshot whose chunks are all there and unused, and collects just before it
/// renames its name into place.
fn push_across_a_collection(calve: &Path) -> Result<()> {
    let workspace = Workspace::with_probe()?;
    workspace.sh(&format!(
        "{calve:?} run -d --name $TAG --kernel probe --mem 32M; {calve:?} snapshot $TAG -o snap
        {calve:?} rm $TAG; {calve:?} push snap {STORE}/old; calve store rm {STORE}/old"
    ))?;
    let chunks = count(&workspace, "*")?;
    let ((has_skipped, skipped), (has_collected, collected)) = (mpsc::channel(), mpsc::channel());
    let pause = move |_| {
        has_skipped.send(())?;
        Ok(collected.recv()?)
    };
    thread::scope(|scope| {
        let push = || workspace.sh(&format!("{calve:?} push snap {STORE}/new"));
        let store = workspace.scratch.path("store");
        let pusher = scope.spawn(move || before_first(Change::Rename, &store, pause, push));
        let has_collected = has_collected;
        skipped.recv()?;
        workspace.sh(&format!("{AGE_CHUNKS}; calve store gc {STORE}; calve store gc {STORE}"))?;
        has_collected.send(())?;
        assert_mentions(&pusher.join().expect("it panicked")?, &["sent 0.0 MiB"]);
        anyhow::Ok(())
    })?;
    assert_eq!(count(&workspace, "*.unused-*")?, chunks);
    workspace.sh(&format!(
        "calve verify {STORE}/new; {AGE_UNUSED}; calve store gc {STORE}
        {calve:?} pull {STORE}/new -o copy; cmp snap/memory copy/memory"
    ))?;
    assert_eq!(count(&workspace, "*.unused-*")?, 0);
    Ok(())
}

#[test]
fn a_push_by_any_release_that_skips_chunks_as_they_are_collected_is_whole() -> Result<()> {
    require!(Kvm, Root, Releases);
    for release in releases() {
        push_across_a_collection(&release.directory.join("calve")).context(release.version)?;
    }
    push_across_a_collection(&binary("calve"))
}

#[test]
fn a_name_that_this_user_cannot_read_stops_a_collection() -> Result<()> {
    require!(Kvm, Root);
    let workspace = Workspace::with_snapshot()?;
    workspace.sh(&format!(
        "calve push snap {STORE}/theirs; chmod -R a+rwX store; chmod 600 store/theirs"
    ))?;
    let (chunks, workspace) = (count(&workspace, "*")?, workspace.for_nobody()?);
    let refusal = workspace.refusal(&format!("calve store gc {STORE} --now"))?;
    assert_mentions(&refusal, &["theirs", "Permission denied"]);
    assert_mentions(&workspace.sh(&format!("calve store ls {STORE}"))?, &["theirs", "unreadable"]);
    assert_eq!(count(&workspace, "*")?, chunks);
    Ok(())
}
