//! The cache of stored snapshots.

use super::*;

#[test]
fn the_cache_keeps_within_its_limit_and_keeps_what_is_in_use() -> Result<()> {
    require!(Kvm);
    let (workspace, sum) = workspace_with_snapshot()?;
    workspace.sh("calve push snap file://$PWD/store/a
        for name in b c; do
            calve clone snap -d --name $TAG; calve snapshot $TAG -o $name; calve rm $TAG
            calve push $name file://$PWD/store/$name
        done")?;
    // Space for two. Each directory is named by the hash that the store's name holds.
    let limited =
        |script: &str| format!("export CALVE_CACHE_SIZE=45M S=file://$PWD/store; {script}");
    let cached = || workspace.sh("cd store; grep -lf <(ls ../home/snapshots) a b c | xargs");
    workspace.sh(&limited(
        "calve pull $S/a; calve pull $S/b; calve clone $S/a -- ping; calve pull $S/c",
    ))?;
    assert_eq!(cached()?, "a c");

    workspace
        .sh(&limited("calve clone $S/a -d --name $TAG-a; calve pull $S/c; calve pull $S/b"))?;
    assert_eq!(cached()?, "a b");
    let refusal =
        workspace.refusal(&limited("calve clone $S/b -d --name $TAG-b; calve pull $S/c"))?;
    assert_mentions(&refusal, &["in use", "CALVE_CACHE_SIZE"]);

    // What is cached needs only its name from the store.
    assert_eq!(
        workspace.sh(&limited("rm -r store/calve-chunks; calve clone $S/a -- sum 16"))?,
        sum
    );
    Ok(())
}

#[test]
fn commands_that_start_at_once_share_one_download() -> Result<()> {
    require!(Kvm);
    let (workspace, sum) = workspace_with_snapshot()?;
    let sums = workspace.sh("calve push snap file://$PWD/store/x >/dev/null
        seq 12 | xargs -P6 -I{} calve clone file://$PWD/store/x -- sum 16")?;
    assert_eq!(sums, vec![sum; 12].join("\n"));
    assert_eq!(workspace.sh("ls home/snapshots | wc -l")?, "1");
    workspace.await_no_trace()
}

#[test]
fn an_entry_that_was_changed_is_fetched_again() -> Result<()> {
    require!(Kvm);
    let (workspace, sum) = workspace_with_snapshot()?;
    workspace.sh("calve push snap file://$PWD/store/x")?;
    let in_entry =
        |script: &str| workspace.sh(&format!("S=file://$PWD/store/x; cd home; {script}"));
    let entry = format!("snapshots/{}", workspace.sh("grep -oE '[0-9a-f]{64}' store/x")?);
    for change in [
        "touch -r memory ../../old; printf wrong | dd of=memory bs=1M seek=20 conv=notrunc
            touch -r ../../old memory",
        "printf wrong | dd of=memory bs=1M seek=40 conv=notrunc",
        "truncate -s 20M memory",
        "truncate -s 48M memory.arriving",
        "rm memory",
        "rm state",
        "rm manifest",
        "echo {} >sandbox.json",
        "ln state ../../second-name",
    ] {
        in_entry(&format!("calve pull $S; cp -r {entry} before; cd {entry}; {change}"))?;
        assert_eq!(in_entry("calve clone $S -- sum 16")?, sum, "{change}");
        in_entry(&format!(
            "calve pull $S; diff -r -x seal -x pages before {entry}; rm -r before
            test $(stat -c %h {entry}/state) = 1"
        ))
        .context(change)?;
        workspace.await_no_process()?;
    }
    // A copy has other inodes and times, and needs no chunk from the store.
    let copied =
        "rm -r ../store/calve-chunks; cp -r snapshots new; rm -r snapshots; mv new snapshots";
    assert_eq!(in_entry(&format!("{copied}; calve clone $S -- sum 16"))?, sum);
    // From then on it is not read.
    let reads = in_entry("strace -f -y -e trace=pread64,read calve pull $S 2>&1")?;
    assert!(reads.contains("/seal>") && !reads.contains("/memory>"), "{reads}");
    Ok(())
}

#[test]
fn checkpoints_neither_spoil_an_entry_nor_hide_a_change() -> Result<()> {
    require!(Kvm);
    let (workspace, sum) = workspace_with_snapshot()?;
    let sh = |script: &str| {
        workspace.sh(&format!("S=file://$PWD/store/x; entry=$(echo home/snapshots/*); {script}"))
    };
    sh("calve push snap $S; calve pull $S; calve clone $S -d --name $TAG
        calve checkpoint $TAG a; mv store/calve-chunks aside")?;
    assert_eq!(sh("touch $entry/state; CALVE_STORE_PATIENCE=1ms calve clone $S -- sum 16")?, sum);
    // Further links do not have it read each time.
    let reads =
        sh("calve checkpoint $TAG b; strace -f -y -e trace=pread64,read calve pull $S 2>&1")?;
    assert!(reads.contains("/seal>") && !reads.contains("/memory>"), "{reads}");

    sh("mv aside store/calve-chunks; touch -r $entry/memory old
        printf wrong | dd of=$entry/memory bs=1M seek=20 conv=notrunc; touch -r old $entry/memory
        touch -d '2 minutes ago' $entry/seal")?;
    assert_eq!(sh("calve clone $S -- sum 16")?, sum);
    sh("calve pull $S; calve verify $entry; calve rm $TAG").map(drop)
}

#[test]
fn verify_reads_the_cached_copy_and_the_store() -> Result<()> {
    require!(Kvm);
    let (workspace, _) = workspace_with_snapshot()?;
    let (chunk, verify) = (last_chunk(&workspace)?, "calve verify file://$PWD/store/x");
    workspace.sh(&format!(
        "calve push snap file://$PWD/store/x; {verify}; calve pull file://$PWD/store/x"
    ))?;
    assert_eq!(workspace.sh(verify)?.matches("is intact").count(), 2);

    workspace
        .sh("printf wrong | dd of=$(echo home/snapshots/*/memory) bs=1M seek=20 conv=notrunc")?;
    for command in [verify, "calve verify home/snapshots/*"] {
        assert_mentions(
            &workspace.exits_with(1, command)?.stderr,
            &["memory", "damaged", "20971520"],
        );
    }
    workspace.sh(&format!(
        "calve pull file://$PWD/store/x; calve verify home/snapshots/*; rm store/{chunk}"
    ))?;
    let outcome = workspace.exits_with(1, &format!("CALVE_STORE_PATIENCE=100ms {verify}"))?;
    assert_mentions(&outcome.stderr, &[&chunk, "missing"]);
    Ok(())
}

#[test]
fn the_cache_removes_only_its_own() -> Result<()> {
    require!(Kvm);
    let workspace = Workspace::with_snapshot()?;
    let theirs = format!("home/snapshots/{}", "ab".repeat(32));
    workspace
        .sh(&format!(
            "mkdir home/snapshots; cp -r snap {theirs}; calve push snap file://$PWD/store/x
        calve pull file://$PWD/store/x; diff -r snap {theirs}"
        ))
        .map(drop)
}
