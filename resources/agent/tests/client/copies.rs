//! Copies, above all from an agent that wants to write where it should not.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use calve_agent::{Agent, Error, Result};
use tempfile::TempDir;

use crate::script::*;

fn entry(kind: u8, name: &[u8], mode: u32) -> Vec<u8> {
    frame(kind, &[string(name), mode.to_le_bytes().into()].concat())
}

fn file(name: &[u8], content: &[u8]) -> Vec<u8> {
    [entry(FILE, name, 0o644), frame(DATA, content), frame(END, b"")].concat()
}

fn folder(name: &[u8], entries: &[Vec<u8>]) -> Vec<u8> {
    [entry(FOLDER, name, 0o755), entries.concat(), frame(END, b"")].concat()
}

fn link(name: &[u8], target: &Path) -> Vec<u8> {
    frame(SYMLINK, &[string(name), string(target.as_os_str().as_bytes())].concat())
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// An empty folder `in` to copy to, beside `outside/secret`, which must never change.
struct Scene(TempDir);

impl Scene {
    fn new() -> Self {
        let scene = Self(tempfile::tempdir().unwrap());
        ["in", "outside"].into_iter().for_each(|it| fs::create_dir(scene.path(it)).unwrap());
        fs::write(scene.path("outside/secret"), "kept").unwrap();
        scene
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn copy(&self, agent: &Agent, guest: &str, host: &str) -> Result<()> {
        let outcome = agent.copy_out(guest.as_ref(), &self.path(host), 1 << 20);
        assert_eq!(names(&self.0), ["in", "outside"]);
        assert_eq!(names(self.path("outside")), ["secret"]);
        assert_eq!(self.read("outside/secret"), "kept");
        outcome
    }
}

#[test]
fn the_host_chooses_the_top_name_as_cp_does() {
    let scene = Scene::new();
    let agent = replying(&[folder(b"../outside", &[file(b"secret", b"new")])]);
    for (guest, host) in
        [("/a/", "in"), ("/a", "in/b"), ("/a", "in/c/"), ("/a/.", "in"), ("/..", "in")]
    {
        scene.copy(&agent, guest, host).unwrap();
    }
    assert_eq!(names(scene.path("in")), ["a", "b", "c", "secret"]);
    assert_eq!(scene.read("in/c/secret"), "new");
    assert!(scene.copy(&replying(&[file(b"", b"x")]), "/a", "in/missing/").is_err());
}

#[test]
fn names_are_single_components() {
    let scene = Scene::new();
    let absolute = scene.path("outside/secret");
    let bad = [
        &b".."[..],
        b".",
        b"",
        b"../../outside/secret",
        b"a/",
        b"a\0",
        absolute.as_os_str().as_bytes(),
    ];
    for name in bad {
        for entry in [file(name, b"x"), folder(name, &[file(b"x", b"x")]), link(name, "x".as_ref())]
        {
            let outcome = scene.copy(&replying(&[folder(b"", &[entry])]), "/a", "in");
            assert!(matches!(outcome, Err(Error::Protocol(_))), "{outcome:?}");
        }
    }
}

#[test]
fn a_symlink_is_never_written_through() {
    let scene = Scene::new();
    let (outside, secret) = (scene.path("outside"), scene.path("outside/secret"));
    let then_file = folder(b"", &[link(b"l", &secret), file(b"l", b"new")]);
    scene.copy(&replying(&[then_file]), "/a", "in").unwrap();
    assert_eq!(scene.read("in/a/l"), "new");

    let payload = |name: &[u8]| folder(name, &[file(b"secret", b"new")]);
    let then_folder = folder(b"", &[link(b"l", &outside), payload(b"l")]);
    assert!(scene.copy(&replying(&[then_folder]), "/a", "in").is_err());

    // Nor one that an earlier copy left as the target.
    scene.copy(&replying(&[link(b"", &outside)]), "/top", "in").unwrap();
    for host in ["in", "in/top"] {
        assert!(scene.copy(&replying(&[payload(b"")]), "/top", host).is_err());
    }
}

#[test]
fn setuid_is_dropped_and_an_existing_folder_keeps_its_mode() {
    let scene = Scene::new();
    let mode = |path| fs::metadata(scene.path(path)).unwrap().mode() & 0o7777;
    let (before, end) = (mode("in"), frame(END, b""));
    let tree = [
        entry(FOLDER, b"", 0),
        entry(FOLDER, b"d", 0o3777),
        entry(FILE, b"f", 0o6751),
        end.repeat(3),
    ];
    scene.copy(&replying(&tree), "/.", "in").unwrap();
    assert_eq!([mode("in"), mode("in/d"), mode("in/d/f")], [before, 0o1777, 0o751]);
}

#[test]
fn a_failed_copy_keeps_the_old_file_and_leaves_no_other() {
    let scene = Scene::new();
    fs::write(scene.path("in/f"), "old").unwrap();
    let start = [entry(FILE, b"", 0o644), frame(DATA, b"new")];
    let endings = [vec![], failure(FAILED, 5, b"no"), frame(DATA, &[0; 60_000]), frame(DATA, b"")];
    for ending in endings {
        assert!(scene.copy(&repeating(&start, ending), "/f", "in").is_err());
        assert_eq!((names(scene.path("in")), scene.read("in/f")), (vec!["f".into()], "old".into()));
    }
}

#[test]
fn a_special_file_is_not_replaced() {
    let scene = Scene::new();
    let _listener = UnixListener::bind(scene.path("in/socket")).unwrap();
    assert!(scene.copy(&replying(&[file(b"", b"x")]), "/f", "in/socket").is_err());
    assert!(fs::metadata(scene.path("in/socket")).unwrap().file_type().is_socket());
}

#[test]
fn endless_trees_end() {
    let scene = Scene::new();
    let long_link = link(b"l", "x".repeat(4000).as_ref());
    for (again, limit) in [(entry(FOLDER, b"d", 0o755), "128 deep"), (long_link, "1048576 bytes")] {
        let outcome = scene.copy(&repeating(&[entry(FOLDER, b"", 0o755)], again), "/a", "in");
        assert!(outcome.unwrap_err().to_string().contains(limit));
    }
}

#[test]
fn what_is_sent_comes_back_the_same() {
    let scene = Scene::new();
    let (source, odd_name) = (scene.path("in/source"), OsStr::from_bytes(b"\xff\n"));
    let content: Vec<_> = (0..200_000_u32).map(|index| (index % 251) as u8).collect();
    fs::create_dir_all(source.join("empty")).unwrap();
    fs::write(source.join(odd_name), &content).unwrap();
    symlink("/nowhere", source.join("link")).unwrap();
    let _skipped = UnixListener::bind(source.join("socket")).unwrap();

    let (record, frames) = mpsc::channel();
    let keeper = agent(move |_, _, mut stream| {
        let mut open = 0;
        loop {
            let (kind, payload) = read_frame(&mut stream)?;
            record.send(frame(kind, &payload)).unwrap();
            open += i32::from(matches!(kind, FILE | FOLDER)) - i32::from(kind == END);
            if open == 0 {
                return stream.write_all(&number(DONE, 1));
            }
        }
    });
    keeper.copy_in(&source, "/".as_ref()).unwrap();
    scene.copy(&replying(&frames.try_iter().collect::<Vec<_>>()), "/back", "in").unwrap();

    let back = scene.path("in/back");
    assert_eq!(names(&back), ["empty", "link", "\u{fffd}\n"]);
    assert_eq!(fs::read(back.join(odd_name)).unwrap(), content);
    assert_eq!(fs::read_link(back.join("link")).unwrap(), Path::new("/nowhere"));
}

#[test]
fn the_agents_reason_is_heard_though_it_stops_reading() {
    let scene = Scene::new();
    fs::write(scene.path("in/large"), vec![0; 4 << 20]).unwrap();
    let full = replying(&[failure(FAILED, 28, b"cannot write /large:")]);
    let outcome = full.copy_in(&scene.path("in/large"), "/".as_ref());
    assert!(matches!(outcome, Err(Error::Guest { errno: 28, .. })), "{outcome:?}");
}
