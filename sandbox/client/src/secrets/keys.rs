//! The two keys behind secrets: the home's, which lasts, and the boot's, which is never on a disk.

use std::ffi::{CStr, c_long};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use calve_protocol::random_hex;
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;

use crate::error::{During, Result};

/// A key is this many hexadecimal digits.
const KEY_LEN: usize = 64;
const HOME_KEY: &str = "authority.key";
const KEYRING_TYPE: &CStr = c"user";
const KEYRING_NAME: &CStr = c"calve:secrets";
/// Where the boot's key goes if there is no keyring, as under Docker's seccomp filter.
const RAM_DIRECTORY: &str = "/dev/shm";

/// The key from which each sandbox's CA is derived. It protects no value.
pub(crate) fn home_key(home: &Path) -> Result<Vec<u8>> {
    let path = home.join(HOME_KEY);
    read_or_create(&path).during(|| format!("use the key {path:?}"))
}

/// The key that seals this user's secrets until the host restarts. It is made if there is none.
pub(super) fn boot_key() -> io::Result<Vec<u8>> {
    if let Some(key) = boot_keys().next() {
        return Ok(key);
    }
    // Another process may add one first, and then that is the one.
    let _ = add_to_keyring(&new_key()?);
    read_from_keyring().or_else(|_| read_or_create(&ram_file()?))
}

/// Each key that may have sealed a secret since the host started.
pub(super) fn boot_keys() -> impl Iterator<Item = Vec<u8>> {
    let from_file = std::iter::once_with(|| read(&ram_file()?));
    [read_from_keyring()].into_iter().chain(from_file).flatten()
}

fn new_key() -> io::Result<Vec<u8>> {
    random_hex(KEY_LEN / 2).map(String::into_bytes).map_err(io::Error::other)
}

fn ram_file() -> io::Result<PathBuf> {
    if rustix::fs::statfs(RAM_DIRECTORY)?.f_type != libc::TMPFS_MAGIC {
        return Err(io::Error::other(format!("{RAM_DIRECTORY} is not a tmpfs")));
    }
    let path = Path::new(RAM_DIRECTORY).join(format!("calve-{}.key", geteuid().as_raw()));
    Ok(path)
}

fn read_or_create(path: &Path) -> io::Result<Vec<u8>> {
    match read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        result => return result,
    }
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&[&new_key()?[..], b"\n"].concat())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => read(path),
    }
}

/// Anyone can put a file, a link or a FIFO into [`RAM_DIRECTORY`].
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    if metadata.uid() != geteuid().as_raw() || metadata.mode() & 0o077 != 0 {
        let problem = "it must be your own, with the mode 600";
        return Err(io::Error::new(ErrorKind::PermissionDenied, problem));
    }
    let mut text = Vec::new();
    file.take(2 * KEY_LEN as u64).read_to_end(&mut text)?;
    let key = text.trim_ascii();
    if key.len() != KEY_LEN || !key.iter().all(u8::is_ascii_hexdigit) {
        let problem = format!("it must hold {KEY_LEN} hexadecimal digits");
        return Err(io::Error::new(ErrorKind::InvalidData, problem));
    }
    Ok(key.into())
}

#[allow(unsafe_code)]
fn read_from_keyring() -> io::Result<Vec<u8>> {
    let (user, kind, name) =
        (c_long::from(libc::KEY_SPEC_USER_KEYRING), KEYRING_TYPE.as_ptr(), KEYRING_NAME.as_ptr());
    let mut key = vec![0_u8; KEY_LEN];
    // SAFETY: The first call reads two C strings, and the second writes at most `KEY_LEN` bytes.
    let len = unsafe {
        let id = check(libc::syscall(libc::SYS_keyctl, libc::KEYCTL_SEARCH, user, kind, name, 0))?;
        check(libc::syscall(libc::SYS_keyctl, libc::KEYCTL_READ, id, key.as_mut_ptr(), KEY_LEN))?
    };
    if len == KEY_LEN as c_long { Ok(key) } else { Err(ErrorKind::InvalidData.into()) }
}

/// The key starts in this thread's keyring. Only there can its permissions always be set, and from
/// there it can be moved without replacing another.
#[allow(unsafe_code)]
fn add_to_keyring(key: &[u8]) -> io::Result<()> {
    const KEYCTL_MOVE: u32 = 30;
    const KEYCTL_MOVE_EXCL: u32 = 1;
    /// Everything for whoever possesses it. A service's session does not, so its user may also
    /// view, read and find it.
    const PERMISSIONS: u32 = 0x3f0b_0000;
    let [thread, user] =
        [libc::KEY_SPEC_THREAD_KEYRING, libc::KEY_SPEC_USER_KEYRING].map(c_long::from);
    let (kind, name) = (KEYRING_TYPE.as_ptr(), KEYRING_NAME.as_ptr());
    // SAFETY: The first call reads two C strings and `key`. The others take only numbers.
    unsafe {
        let id =
            check(libc::syscall(libc::SYS_add_key, kind, name, key.as_ptr(), key.len(), thread))?;
        check(libc::syscall(libc::SYS_keyctl, libc::KEYCTL_SETPERM, id, PERMISSIONS))?;
        check(libc::syscall(libc::SYS_keyctl, KEYCTL_MOVE, id, thread, user, KEYCTL_MOVE_EXCL))?;
    }
    Ok(())
}

fn check(result: c_long) -> io::Result<c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn callers_who_race_for_a_key_get_the_same_one() {
        let home = tempfile::tempdir().unwrap();
        let both = || (home_key(home.path()).unwrap(), boot_key().unwrap());
        let all = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(both)).map(|thread| thread.join().unwrap())
        });
        assert!(all.iter().all(|keys| *keys == all[0]));
    }

    #[test]
    fn a_key_that_others_can_read_or_that_is_damaged_is_refused_and_kept() {
        let home = tempfile::tempdir().unwrap();
        let (key, path) = (home_key(home.path()).unwrap(), home.path().join(HOME_KEY));
        fs::write(&path, [&key[..], b"\r\n"].concat()).unwrap();
        assert_eq!(home_key(home.path()).unwrap(), key);
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        assert!(home_key(home.path()).is_err());
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        fs::write(&path, "short").unwrap();
        assert!(home_key(home.path()).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"short");
    }
}
