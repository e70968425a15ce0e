//! `calve fs` and the library's `Files`. They share one boot.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use calve_sandbox::{ChangeKind, Error, FileKind, Files, Home};
use calve_tests::manual::follow;
use calve_tests::prelude::*;
use calve_tests::workspace::Workspace;

use super::python;

#[test]
fn files_can_be_described_changed_streamed_and_watched_as_any_user() -> Result<()> {
    require!(StandardKvm, Root, Python);
    let workspace = python::workspace()?;
    workspace.sh("calve run -d --name box --rootfs py --mem 128M --workdir /srv")?;
    let blocks = [
        "guides/files.md#write-list-and-read",
        "guides/files.md#choose-the-user",
        "guides/files.md#watch-a-directory",
    ];
    follow(&workspace, &blocks)?;
    the_command_line_prints_json_and_keeps_a_file_whose_input_is_short(&workspace)?;
    let sandbox = Home::at(&workspace.home)?.open("box")?;
    a_user_has_only_its_rights_and_an_owner_has_roots(&sandbox.files())?;
    workspace.sh("calve exec box -- sh -c 'mkdir small; mount -t tmpfs -o size=64k none small'")?;
    a_write_that_fails_or_is_dropped_changes_nothing(&sandbox.files())?;
    a_watch_sees_new_directories_and_replaced_files(&sandbox.files())?;
    Ok(sandbox.remove()?)
}

fn write(files: &Files, path: &str, bytes: &[u8]) -> calve_sandbox::Result<()> {
    let mut file = files.create(path)?;
    // `finish` repeats the error.
    let _ = file.write_all(bytes);
    file.finish()
}

fn read(files: &Files, path: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    files.open(path)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn failure<T>(result: calve_sandbox::Result<T>) -> Option<ErrorKind> {
    match result {
        Err(Error::Guest(cause)) => Some(cause.kind()),
        _ => None,
    }
}

fn the_command_line_prints_json_and_keeps_a_file_whose_input_is_short(
    workspace: &Workspace,
) -> Result<()> {
    let printed = workspace.sh(r#"calve fs mkdir box odd/inner --parents
        printf one | calve fs write box $'odd/a\n\xff'
        printf two | calve fs write box $'odd/a\n\xff' --append
        calve fs ln box $'odd/a\n\xff' hard; calve fs ln box -s odd/inner link
        printf cut | calve fs write box hard --length 4 || test $? = 125
        calve fs rm box absent --force
        calve fs read box hard; echo
        calve fs stat box link --json; calve fs ls box odd --json
        calve fs watch box odd/inner --json | { head -n 1; calve fs rm box odd/inner; cat; }"#)?;
    let (content, lines) = printed.split_once('\n').context("one line")?;
    assert_eq!(content, "onetwo");
    let lines = lines.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let link = json!({
        "path": "/srv/link", "type": "symlink", "size": 9, "mode": 0o777, "uid": 0, "gid": 0,
        "user": "root", "group": "root", "modified": lines[0]["modified"].as_f64(),
        "link_target": "odd/inner", "resolved_type": "directory",
    });
    assert_eq!(lines[0], link);
    assert_eq!(lines[1][0]["path_base64"], "L3Nydi9vZGQvYQr/");
    assert_eq!(lines[1][1]["path"], "/srv/odd/inner");
    let changes =
        ["watching", "removed"].map(|it| json!({"event": it, "path": ".", "directory": true}));
    assert_eq!(lines[2..], changes);
    assert_mentions(&workspace.refusal("calve fs rm box . --recursive")?, &["end in a name"]);
    Ok(())
}

fn a_user_has_only_its_rights_and_an_owner_has_roots(root: &Files) -> Result<()> {
    let (user, owner) = (root.clone().user("daemon"), root.clone().owner("daemon"));
    let denied = Some(ErrorKind::PermissionDenied);
    assert_eq!(failure(user.create_dir("home")), denied);
    write(&owner, "home/given", b"given")?;
    write(root, "home/roots", b"root's")?;
    write(&user, "home/deep/own", b"own")?;
    write(&user, "home/given", b"changed")?;
    // Its directory would let the user rename a file over this one.
    assert_eq!(failure(write(&user, "home/roots", b"lost")), denied);
    write(&owner, "home/roots", b"still root's")?;
    let listed = root.list("home", 2)?;
    let listed = listed.iter().map(|it| format!("{} {} {:o}", it.path.display(), it.uid, it.mode));
    let expected = ["deep 1 755", "deep/own 1 644", "given 1 644", "roots 0 644"];
    assert_eq!(Vec::from_iter(listed), expected.map(|it| format!("/srv/home/{it}")));
    assert_eq!(root.stat("home")?.user.as_deref(), Some("daemon"));

    assert_eq!(failure(user.open("/proc/1/environ")), denied);
    assert_eq!(failure(root.create_dir("home")), Some(ErrorKind::AlreadyExists));
    assert_eq!(failure(root.remove("home")), Some(ErrorKind::DirectoryNotEmpty));
    assert_eq!(failure(root.list("home/given", 1)), Some(ErrorKind::NotADirectory));
    assert_eq!(failure(root.open("home")), Some(ErrorKind::IsADirectory));
    assert_eq!(failure(root.open("/run/calve/cloned")), Some(ErrorKind::InvalidInput));
    assert_eq!(root.stat("/dev/null")?.kind, FileKind::Special);
    root.remove_all("home")?;
    assert_eq!(failure(root.stat("home")), Some(ErrorKind::NotFound));
    Ok(())
}

fn a_write_that_fails_or_is_dropped_changes_nothing(files: &Files) -> Result<()> {
    let mut noise = vec![0; 700_001];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    write(files, "noise", &noise)?;
    files.create("noise")?.write_all(b"never finished")?;
    assert!(read(files, "noise")? == noise);

    write(files, "small/file", b"kept")?;
    assert_eq!(failure(write(files, "small/file", &noise)), Some(ErrorKind::StorageFull));
    assert_eq!((read(files, "small/file")?, files.list("small", 1)?.len()), (b"kept".into(), 1));

    write(files, "/proc/sys/kernel/domainname", b"written\n")?;
    assert_eq!(read(files, "/proc/sys/kernel/domainname")?, b"written\n");
    Ok(())
}

fn a_watch_sees_new_directories_and_replaced_files(files: &Files) -> Result<()> {
    files.create_dir("watched")?;
    let mut watcher = files.watch("watched", true)?;
    assert!(matches!(watcher.next(Some(Duration::ZERO)), Err(Error::TimedOut)));
    let mut await_change = |kind, path: &str| {
        loop {
            let change = watcher.next(None)?.context("the watch ended")?;
            assert!(std::path::Path::new("a/b/file").starts_with(&change.path), "{change:?}");
            if change.kind == kind && change.path.as_os_str() == path {
                return anyhow::Ok(());
            }
        }
    };
    write(files, "watched/a/b/file", b"first")?;
    await_change(ChangeKind::Created, "a/b/file")?;
    write(files, "watched/a/b/file", b"second")?;
    await_change(ChangeKind::Modified, "a/b/file")
}
