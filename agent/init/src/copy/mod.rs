//! Copies in both directions, each in a child process that may block.

mod receive;
mod send;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::Errno;

pub(crate) use self::receive::{
    StagedFile, follow_symlinks, is_temporary_name, keep_access, receive, temporary_beside,
};
pub(crate) use self::send::send;
use crate::failure::Failure;

/// "PATH PROBLEM".
pub(crate) fn invalid_path(path: &Path, problem: &str) -> Failure {
    Failure::new(Errno::INVAL, [path.as_os_str().as_bytes(), b" ", problem.as_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File, Permissions};
    use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};

    use calve_wire::{Fields, Frame, HEADER_BYTES, kind};

    use super::*;
    use crate::connection::Connection;
    use crate::failure::Result;
    use crate::fd;

    fn blocking_pair() -> (Connection, Connection) {
        let (left, right) = Connection::pair();
        fd::set_blocking(&left.socket, true).and(fd::set_blocking(&right.socket, true)).unwrap();
        (left, right)
    }

    fn request(path: &Path) -> Frame {
        Frame::new(0).bytes(path.as_os_str().as_bytes())
    }

    /// Passes what `send` makes of `source` to `receive`.
    fn copy(source: &Path, target: &Path) -> Result {
        let (mut sender, mut receiver) = blocking_pair();
        let copy_out = request(source).flag(true).finish();
        std::thread::spawn(move || send(&mut sender, Fields(&copy_out[HEADER_BYTES..])));
        receive(&mut receiver, Fields(&request(target).finish()[HEADER_BYTES..]))
    }

    fn frames_of(source: &Path, knows_version_2: bool) -> Vec<u8> {
        let (mut sender, mut host) = Connection::pair();
        let copy_out = request(source).flag(knows_version_2).finish();
        send(&mut sender, Fields(&copy_out[HEADER_BYTES..])).unwrap();
        host.frames().into_iter().map(|(kind, _)| kind).collect()
    }

    #[test]
    fn a_tree_keeps_its_content_links_and_holes_but_not_setuid() {
        let top = tempfile::tempdir().unwrap();
        let path = |name| top.path().join(name);
        fs::create_dir_all(path("from/inner")).unwrap();
        let sparse = File::create(path("from/inner/sparse")).unwrap();
        sparse.write_all_at(&[7; 100_000], 1 << 20).unwrap();
        sparse.set_len(3 << 20).unwrap();
        sparse.set_permissions(Permissions::from_mode(0o4700)).unwrap();
        symlink("/nowhere", path("from/link")).unwrap();

        copy(&path("from"), &path("to")).unwrap();
        let copied = path("to/inner/sparse");
        assert!(fs::read(&copied).unwrap() == fs::read(path("from/inner/sparse")).unwrap());
        let metadata = copied.metadata().unwrap();
        assert!(metadata.blocks() * 512 < 1 << 20);
        assert_eq!(metadata.mode() & 0o7777, 0o700);
        assert_eq!(fs::read_link(path("to/link")).unwrap(), Path::new("/nowhere"));
    }

    #[test]
    fn a_file_goes_through_a_symlink_and_keeps_the_old_mode() {
        let top = tempfile::tempdir().unwrap();
        let path = |name| top.path().join(name);
        fs::write(path("new"), "new").unwrap();
        fs::write(path("old"), "old content").unwrap();
        fs::set_permissions(path("old"), Permissions::from_mode(0o610)).unwrap();
        symlink("old", path("link")).unwrap();
        symlink("loop", path("loop")).unwrap();

        copy(&path("new"), &path("link")).unwrap();
        assert_eq!(fs::read_to_string(path("old")).unwrap(), "new");
        assert_eq!(path("old").metadata().unwrap().mode() & 0o7777, 0o610);
        let failure = copy(&path("new"), &path("loop")).unwrap_err();
        assert!(failure.to_string().ends_with(&Errno::LOOP.to_string()), "{failure}");
        assert_eq!(top.path().read_dir().unwrap().count(), 4);
    }

    #[test]
    fn a_copy_that_is_cut_off_leaves_no_file() {
        let top = tempfile::tempdir().unwrap();
        let (host, mut agent) = blocking_pair();
        host.reply(Frame::new(kind::FILE).bytes(b"file").u32(0o644));
        host.reply(Frame::new(kind::DATA).array(b"half"));
        drop(host);
        receive(&mut agent, Fields(&request(top.path()).finish()[HEADER_BYTES..])).unwrap_err();
        assert_eq!(top.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn only_a_host_of_version_2_is_told_of_a_special_file() {
        let top = tempfile::tempdir().unwrap();
        let _socket = std::os::unix::net::UnixListener::bind(top.path().join("socket")).unwrap();
        assert_eq!(frames_of(top.path(), true), [kind::DIRECTORY, kind::LEFT_OUT, kind::END]);
        assert_eq!(frames_of(top.path(), false), [kind::DIRECTORY, kind::END]);
    }
}
