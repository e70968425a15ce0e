//! The server against a client that keeps to no rules. Landlock is left out unless it is the
//! subject, so that it cannot hide a hole.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use calve_devices::virtio::ninep::{self, MAX_MESSAGE_LEN, MAX_STATE_LEN};
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};
use tempfile::TempDir;

use super::folder::Folder;
use super::server::Server;
use super::wire::{self, Body, Fields};

const ROOT: u32 = 0;
pub(super) const MAX_OPEN: usize = 8;
pub(super) const SECRET: &str = "a secret";

/// `shared`, with a file and ways out, beside `outside`.
pub(super) struct Bench {
    top: TempDir,
    server: Server,
}

fn on(fid: u32) -> Body {
    Body::default().u32(fid)
}

impl Bench {
    pub(super) fn new(is_read_only: bool) -> Self {
        let usual = std::env::temp_dir();
        let top = ["/dev/shm".as_ref(), &*usual]
            .into_iter()
            .find_map(|parent: &Path| TempDir::new_in(parent.canonicalize().ok()?).ok())
            .unwrap();
        let path = |name| top.path().join(name);
        ["shared", "outside"].into_iter().for_each(|name| fs::create_dir(path(name)).unwrap());
        fs::write(path("outside/secret"), SECRET).unwrap();
        let server = Server::new(Folder::open(&path("shared"), is_read_only).unwrap(), MAX_OPEN);
        let mut bench = Self { top, server };
        bench.furnish();
        bench.attach();
        bench
    }

    pub(super) fn furnish(&self) {
        fs::create_dir(self.path("shared/sub")).unwrap();
        fs::write(self.path("shared/file"), "text").unwrap();
        symlink("../outside", self.path("shared/up")).unwrap();
        symlink(self.path("outside/secret"), self.path("shared/link")).unwrap();
    }

    /// Forgets every handle, and makes one for the root.
    pub(super) fn attach(&mut self) {
        self.ask(ninep::RESTORE, Body::default()).unwrap();
        self.ask(wire::ATTACH, on(ROOT)).unwrap();
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.top.path().join(name)
    }

    pub(super) fn ask(&mut self, kind: u8, body: Body) -> Result<Vec<u8>> {
        let mut reply = self.server.answer(&ninep::message(kind, [1, 2], &body.0)[4..]);
        assert_eq!((Fields(&reply).u32(), &reply[5..7]), (Ok(reply.len() as u32), &[1, 2][..]));
        let body = reply.split_off(7);
        match reply[4] == kind.wrapping_add(1) && kind != 6 {
            true => Ok(body),
            false => Err(Errno::from_raw_os_error(Fields(&body).u32()? as i32)),
        }
    }

    fn walk(&mut self, new: u32, names: &[&str]) -> Result<Vec<u8>> {
        let start = on(ROOT).u32(new).u16(names.len() as u16);
        self.ask(wire::WALK, names.iter().fold(start, |body, name| body.string(name.as_bytes())))
    }

    fn open(&mut self, fid: u32, name: &str, flags: OFlags) -> Result<Vec<u8>> {
        self.walk(fid, &[name])?;
        self.ask(wire::OPEN, on(fid).u32(flags.bits()))
    }

    fn create(&mut self, fid: u32, name: &str, mode: u32) -> Result<Vec<u8>> {
        self.walk(fid, &[])?;
        let flags = OFlags::RDWR | OFlags::TRUNC;
        self.ask(wire::CREATE, on(fid).string(name.as_bytes()).u32(flags.bits()).u32(mode))
    }

    fn read(&mut self, fid: u32) -> Result<Vec<u8>> {
        Ok(self.ask(wire::READ, on(fid).u64(0).u32(u32::MAX))?.split_off(4))
    }

    /// `valid` chooses among this mode, a size of 0 and times of 0.
    fn change(&mut self, fid: u32, valid: u32, mode: u32) -> Result<Vec<u8>> {
        self.ask(wire::SETATTR, on(fid).u32(valid).u32(mode).bytes(&[0; 48]))
    }

    /// Any change to a file or a folder shows in its ctime.
    pub(super) fn fingerprint(&self, names: &[&str]) -> Vec<(i64, i64, u64, u32)> {
        let stats = names.iter().map(|name| fs::metadata(self.path(name)).unwrap());
        stats.map(|stat| (stat.ctime(), stat.ctime_nsec(), stat.size(), stat.mode())).collect()
    }
}

#[test]
fn no_name_or_symlink_leads_out() {
    let mut bench = Bench::new(false);
    let before = bench.fingerprint(&["outside", "outside/secret"]);
    for name in ["..", ".", "", "../outside", "/etc", "a\0"] {
        assert_eq!(bench.walk(1, &[name]), Err(Errno::INVAL), "{name:?}");
        assert_eq!(bench.create(1, name, 0o644), Err(Errno::INVAL), "{name:?}");
    }
    assert_eq!(bench.walk(1, &["up", "secret"]), Err(Errno::LOOP));
    assert_eq!(bench.create(1, "link", 0o644), Err(Errno::PERM));
    assert_eq!(bench.open(1, "link", OFlags::RDONLY), Err(Errno::PERM));
    for mode_or_size in [1, 1 << 3] {
        assert_eq!(bench.change(1, mode_or_size, 0o777), Err(Errno::PERM));
    }
    bench.change(1, 1 << 5 | 1 << 8, 0).unwrap();
    assert_eq!(fs::symlink_metadata(bench.path("shared/link")).unwrap().mtime(), 0);

    // A folder that becomes a symlink after the walk.
    bench.walk(1, &["sub"]).unwrap();
    fs::remove_dir(bench.path("shared/sub")).unwrap();
    symlink("../outside", bench.path("shared/sub")).unwrap();
    assert_eq!(bench.ask(wire::UNLINK, on(1).string(b"secret").u32(0)), Err(Errno::NOTDIR));
    assert_eq!(bench.ask(wire::CREATE, on(1).string(b"new").u32(2).u32(0)), Err(Errno::LOOP));
    assert_eq!(bench.fingerprint(&["outside", "outside/secret"]), before);
}

#[test]
fn special_files_are_not_opened_and_none_is_made_that_grants_rights() {
    let mut bench = Bench::new(false);
    rustix::fs::mknodat(CWD, bench.path("shared/fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    assert_eq!(bench.open(1, "fifo", OFlags::RDONLY), Err(Errno::PERM));
    let device = on(ROOT).string(b"null").u32(0o020_666).u32(1).u32(3);
    assert_eq!(bench.ask(wire::MKNOD, device), Err(Errno::PERM));
    bench.create(1, "program", 0o6700).unwrap();
    assert_eq!(bench.fingerprint(&["shared/program"])[0].3, 0o100_700);
    bench.change(1, 1, 0o6755).unwrap();
    assert_eq!(bench.fingerprint(&["shared/program"])[0].3, 0o100_755);

    let host = Folder::open("/".as_ref(), true).unwrap();
    for control in ["proc/version", "sys/kernel"] {
        assert_eq!(host.open_file(control.as_ref(), OFlags::RDONLY).err(), Some(Errno::PERM));
    }
}

#[test]
fn a_folder_that_has_become_a_link_is_not_shared_again() {
    let bench = Bench::new(false);
    assert_eq!(Folder::open(&bench.path("shared/up"), false).err(), Some(Errno::LOOP));
}

#[test]
fn a_confined_thread_has_only_its_folder_and_leaves_no_program_setuid() {
    let mut bench = Bench::new(false);
    fs::set_permissions(bench.path("shared/file"), Permissions::from_mode(0o4755)).unwrap();
    let confined = move || {
        super::confine(&Folder::open(&bench.path("shared"), false).unwrap(), false).unwrap();
        bench.open(1, "file", OFlags::WRONLY).unwrap();
        bench.ask(wire::WRITE, on(1).u64(0).data(b"evil")).unwrap();
        (File::open(bench.path("outside/secret")).is_err(), bench)
    };
    let (is_walled_in, bench) = std::thread::spawn(confined).join().unwrap();
    assert_eq!(is_walled_in, calve_jailer::landlock_version().is_some());
    assert_eq!(bench.fingerprint(&["shared/file"])[0].3, 0o100_755);
}

#[test]
fn descriptors_handles_and_replies_are_bounded() {
    let mut bench = Bench::new(false);
    File::create(bench.path("shared/file")).unwrap().set_len(1 << 30).unwrap();
    let refusal = (1..).find_map(|fid| Some((fid, bench.open(fid, "file", OFlags::RDONLY).err()?)));
    assert_eq!(refusal, Some((MAX_OPEN as u32 + 1, Errno::MFILE)));
    assert!((1..MAX_MESSAGE_LEN).contains(&bench.read(1).unwrap().len()));
    bench.ask(wire::CLUNK, on(1)).unwrap();
    bench.open(1, "file", OFlags::RDONLY).unwrap();

    let refusal = (100..100_000).find_map(|fid| bench.walk(fid, &["sub"]).err());
    assert_eq!(refusal, Some(Errno::MFILE));
    bench.ask(wire::RENAME, on(ROOT).string(b"sub").u32(ROOT).string(&[b'x'; 255])).unwrap();
    assert!(bench.ask(ninep::SAVE, Body::default()).unwrap().len() <= MAX_STATE_LEN);
}

#[test]
fn a_clone_opens_files_again_by_name_unless_they_have_changed() {
    let mut bench = Bench::new(false);
    for (fid, name) in [(1, "renamed"), (2, "rebuilt"), (3, "removed")] {
        fs::write(bench.path("shared").join(name), name).unwrap();
        bench.open(fid, name, OFlags::RDONLY).unwrap();
    }
    bench.ask(wire::RENAME, on(ROOT).string(b"renamed").u32(ROOT).string(b"new")).unwrap();
    bench.ask(wire::UNLINK, on(ROOT).string(b"removed").u32(0)).unwrap();
    assert_eq!(bench.read(3), Ok(b"removed".into()));
    let saved = bench.ask(ninep::SAVE, Body::default()).unwrap();
    fs::write(bench.path("shared/rebuilt"), "a newer build").unwrap();

    bench.ask(ninep::RESTORE, Body(saved)).unwrap();
    let reads = [1, 2, 3].map(|fid| bench.read(fid));
    assert_eq!(reads, [Ok(b"renamed".into()), Err(Errno::STALE), Err(Errno::BADF)]);

    let absolute = bench.path("outside/secret").display().to_string();
    for (path, errno) in
        [("../outside/secret", Errno::XDEV), (&absolute, Errno::XDEV), ("up/secret", Errno::LOOP)]
    {
        let forged = on(1).string(path.as_bytes()).u32(OFlags::RDWR.bits()).bytes(&[0; 24]);
        bench.ask(ninep::RESTORE, forged).unwrap();
        assert_eq!(bench.read(1), Err(errno), "{path}");
    }
}

#[test]
fn a_message_past_the_limit_ends_the_service_before_it_is_read() {
    let (mut monitor, socket) = UnixStream::pair().unwrap();
    monitor.write_all(&u32::MAX.to_le_bytes()).unwrap();
    let end = super::serve(Bench::new(true).server, &socket);
    assert_eq!(end.unwrap_err().kind(), ErrorKind::InvalidData);
}

/// Snapshots hold these bytes: for each handle its id, path, flags, size and time.
#[test]
fn saved_handles_keep_their_form() {
    let mut bench = Bench::new(false);
    bench.open(1, "file", OFlags::RDONLY).unwrap();
    bench.change(1, 1 << 5 | 1 << 8, 0).unwrap();
    let root = [&b"\0\0\0\0\0\0\0\0\x20\0"[..], &[0; 24]].concat();
    let file = [&b"\x01\0\0\0\x04\0file\0\0\0\0\x04"[..], &[0; 23]].concat();
    assert_eq!(bench.ask(ninep::SAVE, Body::default()), Ok([root, file].concat()));
}
