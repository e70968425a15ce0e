//! The server against any requests, and the choice of a clone's folders against any `sandbox.json`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use calve_devices::virtio::ninep::{self, MAX_MESSAGE_LEN, MAX_STATE_LEN};
use calve_fuzz::Input;
use rustix::fs::OFlags;

use super::choose;
use super::tests::{Bench, MAX_OPEN, SECRET};
use super::wire::{self, Body};
use crate::manifest::{self, Manifest, Share};
use crate::start::host_tools;

const WRITABLE: u8 = 0;
const READ_ONLY: u8 = 1;
const MANIFEST: u8 = 2;

/// An input is one of those three, and then JSON or requests: each a type, a length and a body.
#[test]
fn fuzz_share() {
    let guarded = ["", "outside", "outside/secret", "shared", "shared/file", "shared/sub"];
    let mut benches =
        [(false, &guarded[..3]), (true, &guarded[..])].map(|(is_read_only, names)| {
            let bench = Bench::new(is_read_only);
            (bench.fingerprint(names), names, bench)
        });
    let given = [Share::new(benches[0].2.path("shared"), "/out", false)];
    calve_fuzz::check(&samples(), 1500, |input| {
        let mut input = Input(input);
        let mode = input.u8() % 3;
        if mode == MANIFEST {
            return adopt_manifest(input.0, &given);
        }
        let (before, guarded, bench) = &mut benches[usize::from(mode)];
        send_all(bench, input);
        assert_eq!(&bench.fingerprint(guarded), before);
        bench.attach();
        if mode == WRITABLE {
            check_and_empty(&bench.path("shared"));
            bench.furnish();
        }
    });
}

fn send_all(bench: &mut Bench, mut input: Input<'_>) {
    while !input.is_empty() {
        let (kind, len) = (input.u8(), input.u8());
        let body = input.bytes(len.into());
        // Were there a hole, these paths would lead beyond this test's files.
        let has = |text: &[u8]| body.windows(text.len()).any(|window| window == text);
        if has(b"\0/") || has(b"../..") {
            continue;
        }
        let reply = bench.ask(kind, Body(body.into())).unwrap_or_default();
        assert!(reply.len() < MAX_MESSAGE_LEN || kind == ninep::SAVE);
        assert!(!reply.starts_with(&Body::default().data(SECRET.as_bytes()).0));
    }
    let shared = bench.path("shared");
    let open = fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd?.path()));
    // One is the folder's own.
    assert!(open.filter(|file| file.starts_with(&shared)).count() <= MAX_OPEN + 1);

    // Whatever state it is in, a clone can take that over.
    let saved = bench.ask(ninep::SAVE, Body::default()).unwrap();
    assert!(saved.len() <= MAX_STATE_LEN);
    bench.ask(ninep::RESTORE, Body(saved.clone())).unwrap();
    assert_eq!(bench.ask(ninep::SAVE, Body::default()), Ok(saved));
}

fn check_and_empty(folder: &Path) {
    fs::set_permissions(folder, Permissions::from_mode(0o700)).unwrap();
    // Through its descriptor, or a deep tree's paths would be too long.
    let handle = fs::File::open(folder).unwrap();
    let short = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle));
    for path in fs::read_dir(short).unwrap().map(|entry| entry.unwrap().path()) {
        let stat = path.symlink_metadata().unwrap();
        let is_device = stat.file_type().is_block_device() || stat.file_type().is_char_device();
        assert!(stat.mode() & 0o6000 == 0 && !is_device, "{path:?} is {:o}", stat.mode());
        if stat.is_dir() {
            check_and_empty(&path);
            fs::remove_dir(path).unwrap();
        } else {
            fs::remove_file(path).unwrap();
        }
    }
}

fn adopt_manifest(json: &[u8], given: &[Share]) {
    let adopted = Manifest::read(json)
        .and_then(|mut manifest| choose::for_clone(&mut manifest, given, false).map(|()| manifest));
    match adopted {
        Ok(manifest) => {
            let is_allowed = |it: &Share| it.host == given[0].host || host_tools::is_in_view(it);
            assert!(manifest.shares.iter().all(is_allowed), "{manifest:?}");
            let saved = manifest.to_json().unwrap();
            assert_eq!(Manifest::read(&saved[..]).unwrap().to_json().unwrap(), saved);
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
}

/// Requests of every type, whose fields are well formed and ill meant.
fn samples() -> Vec<Vec<u8>> {
    let names = ["file", "sub", "up", "link", "secret", "new", "..", "", "../outside", "up/secret"];
    // A handle, a number, a long number, a string, or a count.
    let shapes = [
        (wire::WALK, "ff0"),
        (wire::WALK, "ff1s"),
        (wire::WALK, "ff1s"),
        (wire::WALK, "ff2ss"),
        (wire::OPEN, "fn"),
        (wire::OPEN, "fn"),
        (wire::CREATE, "fsnn"),
        (wire::SYMLINK, "fss"),
        (wire::MKDIR, "fsn"),
        (wire::MKNOD, "fsn"),
        (wire::LINK, "ffs"),
        (wire::RENAME, "fsfs"),
        (wire::UNLINK, "fsn"),
        (wire::SETATTR, "fnnqqqqqq"),
        (wire::GETATTR, "f"),
        (wire::READLINK, "f"),
        (wire::READ, "fqn"),
        (wire::WRITE, "fqfq"),
        (wire::READDIR, "fqn"),
        (wire::ATTACH, "f"),
        (ninep::RESTORE, "fsnqqqf0nqqq"),
    ];
    let numbers = [0, 2, 0o1002, 0o6771, 0o020_666, OFlags::PATH.bits(), u32::MAX];
    let mut rng = fastrand::Rng::with_seed(1);
    let mut request = || {
        let (kind, shape) = rng.choice(shapes).unwrap();
        let body = shape.chars().fold(Body::default(), |body, field| match field {
            'f' => body.u32(rng.u32(..2)),
            'n' => body.u32(rng.choice(numbers).unwrap()),
            'q' => body.u64(rng.u64(..2)),
            's' => body.string(rng.choice(names).unwrap().as_bytes()),
            count => body.u16(count as u16 - u16::from(b'0')),
        });
        [vec![kind, body.0.len() as u8], body.0].concat()
    };
    let modes = [WRITABLE, WRITABLE, READ_ONLY].into_iter().cycle().take(90);
    let scripts =
        modes.map(|mode| [mode].into_iter().chain((0..24).flat_map(|_| request())).collect());
    let json = [&[MANIFEST], manifest::tests::first_release().to_string().as_bytes()].concat();
    scripts.chain(vec![json; 10]).collect()
}
