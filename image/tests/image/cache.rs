//! Hits, misses, concurrent conversions and kills.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use calve_image::{Cache, Phase};

use crate::fixture::{Fixture, Tar, random_bytes};
use crate::inspect::{Fs, run, tool};

const ONE_DISK: [&str; 3] = ["base.qcow2", "record.json", "seal.json"];

#[test]
fn the_cache_is_private_and_its_disks_are_read_only() {
    let fixture = Fixture::new();
    fs::set_permissions(fixture.path("cache"), Permissions::from_mode(0o755)).unwrap();
    Cache::new(fixture.path("cache")).unwrap();
    let image = fixture.convert(&Tar::new().file("a", "").end()).unwrap();
    let mode = |path| fs::metadata(path).unwrap().mode() & 0o7777;
    assert_eq!((mode(fixture.path("cache")), mode(image.base)), (0o700, 0o444));
}

#[test]
fn each_change_of_a_directory_replaces_its_disk() {
    let fixture = Fixture::new();
    let file = fixture.write("root/sub/a", "1");
    let same_size_and_mtime = || {
        let mtime = fs::metadata(&file).unwrap().modified().unwrap();
        fs::write(&file, "2").unwrap();
        File::open(&file).unwrap().set_modified(mtime).unwrap();
    };
    let changes: [&dyn Fn(); 4] = [
        &same_size_and_mtime,
        &|| fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap(),
        &|| drop(fixture.write("root/sub/b", "")),
        &|| fs::rename(&file, fixture.path("root/sub/b")).unwrap(),
    ];
    for change in changes {
        let before = fixture.rootfs("root").unwrap().base;
        let hit = &mut |_, _, _| panic!("an unchanged directory was converted");
        assert_eq!(
            fixture.cache.rootfs(fixture.path("root"), &fixture.options, hit).unwrap().base,
            before
        );
        change();
        assert_ne!(fixture.rootfs("root").unwrap().base, before);
        assert_eq!(fixture.cached_files(), ONE_DISK);
    }
    assert_eq!(Fs::checked(&fixture.rootfs("root").unwrap()).read("sub/b"), b"2");
}

#[test]
fn a_stale_disk_stays_while_it_is_held() {
    let fixture = Fixture::new();
    let old = fixture.convert(&Tar::new().file("a", "1").end()).unwrap();
    let new = fixture.convert(&Tar::new().file("a", "2").end()).unwrap();
    assert_eq!([Fs::checked(&old).read("a"), Fs::checked(&new).read("a")], [b"1", b"2"]);
    drop(old);
    assert_eq!(fixture.rootfs("archive").unwrap().base, new.base);
    assert_eq!(fixture.cached_files(), ONE_DISK);
}

#[test]
fn a_deleted_disk_is_made_again() {
    let fixture = Fixture::new();
    fs::remove_file(fixture.convert(&Tar::new().file("a", "1").end()).unwrap().base).unwrap();
    assert_eq!(Fs::checked(&fixture.rootfs("archive").unwrap()).read("a"), b"1");
    fs::remove_dir_all(fixture.path("cache")).unwrap();
    assert_eq!(Fs::checked(&fixture.rootfs("archive").unwrap()).read("a"), b"1");
}

#[test]
fn a_changed_entry_is_made_again() {
    let fixture = Fixture::new();
    let data = random_bytes(7, 1 << 20);
    fixture.convert(&Tar::new().file("a", &data).end()).unwrap();
    type Change = fn(&File);
    let changes: [(&str, Change); 4] = [
        ("base.qcow2", |file| file.write_all_at(b"wrong", 1 << 20).unwrap()),
        ("base.qcow2", |file| file.set_len(1 << 20).unwrap()),
        ("record.json", |file| {
            file.write_all_at(br#"{"User":"x"}"#, 0).and(file.set_len(12)).unwrap()
        }),
        ("seal.json", |file| file.set_len(0).unwrap()),
    ];
    for (name, change) in changes {
        let path = fixture.rootfs("archive").unwrap().base.with_file_name(name);
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        let file = File::options().write(true).open(&path).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        change(&file);
        file.set_modified(modified).unwrap();

        let image = fixture.rootfs("archive").unwrap();
        assert!(Fs::checked(&image).read("a") == data && image.config.user.is_empty(), "{name}");
        assert_eq!(fixture.cached_files(), ONE_DISK);
    }
}

#[test]
fn links_to_a_disk_neither_spoil_it_nor_hide_a_change() {
    let fixture = Fixture::new();
    let data = random_bytes(7, 1 << 20);
    let base = fixture.convert(&Tar::new().file("a", &data).end()).unwrap().base;
    let inode = base.metadata().unwrap().ino();
    fs::set_permissions(&base, Permissions::from_mode(0o644)).unwrap();
    for name in ["first", "second"] {
        fs::hard_link(&base, fixture.path(name)).unwrap();
        assert_eq!(fixture.rootfs("archive").unwrap().base.metadata().unwrap().ino(), inode);
    }
    fs::remove_file(fixture.path("second")).unwrap();
    let file = File::options().write(true).open(fixture.path("first")).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"wrong", 1 << 20).and_then(|()| file.set_modified(modified)).unwrap();
    assert!(Fs::checked(&fixture.rootfs("archive").unwrap()).read("a") == data);
}

#[test]
fn a_copy_of_the_cache_is_used() {
    let fixture = Fixture::new();
    fixture.convert(&Tar::new().file("a", [1; 9000]).end()).unwrap();
    let mut copy = tool("cp", "coreutils");
    run(copy.args(["-a", "--sparse=never"]).args([fixture.path("cache"), fixture.path("copy")]));
    let hit = &mut |_, _, _| panic!("it was converted again");
    let cache = Cache::new(fixture.path("copy")).unwrap();
    cache.rootfs(fixture.path("archive"), &fixture.options, hit).unwrap();
}

#[test]
fn what_the_cache_did_not_make_stays() {
    let fixture = Fixture::new();
    let old = fixture.convert(&Tar::new().file("a", "1").end()).unwrap().base;
    let slot = old.ancestors().nth(2).unwrap().strip_prefix(fixture.path("")).unwrap().display();
    let files = [
        "cache/work/photos/1.jpg".into(),
        format!("cache/work/{}/2.jpg", "0f".repeat(16)),
        "cache/entries/photos/2030/3.jpg".into(),
        format!("{slot}/notes/4.txt"),
    ];
    let files = files.map(|name| fixture.write(&name, "precious"));
    fixture.convert(&Tar::new().file("a", "2").end()).unwrap();
    assert!(!old.exists());
    for file in files {
        assert!(file.exists(), "{file:?}");
    }
}

#[test]
fn concurrent_callers_share_one_conversion() {
    let fixture = Fixture::new();
    fixture.write("root/a", random_bytes(4, 2 << 20));
    let conversions = AtomicUsize::new(0);
    let convert = || {
        let count = &mut |phase, done, _| {
            conversions
                .fetch_add(usize::from(phase == Phase::Store && done == 0), Ordering::Relaxed);
        };
        assert!(
            fixture
                .cache
                .rootfs(fixture.path("root"), &fixture.options, count)
                .unwrap()
                .base
                .exists()
        );
    };
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(convert))));
    assert_eq!(conversions.into_inner(), 1);
}

#[test]
fn the_next_run_clears_up_after_a_kill() {
    let fixture = Fixture::new();
    fixture.write("other/a", "");
    fixture.write("root/a", random_bytes(5, 4 << 20));
    let start = Instant::now();
    run(&mut fixture.child("root"));
    let whole = start.elapsed().as_micros() as u64;

    let mut rng = fastrand::Rng::with_seed(6);
    for round in 0..10 {
        fixture.write("root/round", [round]);
        let mut child = fixture.child("root").stdout(Stdio::null()).spawn().unwrap();
        thread::sleep(Duration::from_micros(rng.u64(..whole)));
        child.kill().unwrap();
        child.wait().unwrap();

        fixture.rootfs("other").unwrap();
        assert_eq!(fs::read_dir(fixture.path("cache/work")).unwrap().count(), 0);
        assert_eq!(Fs::checked(&fixture.rootfs("root").unwrap()).read("round"), [round]);
        assert_eq!(fixture.cached_files().len(), 2 * ONE_DISK.len());
    }
}
