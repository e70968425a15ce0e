//! The requests that act on one path, each in a child process that has become the request's user.

mod content;
mod metadata;
mod watch;

use std::fs::DirBuilder;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use calve_wire::{Fields, is_single_component, kind};
use rustix::fs::{FileType, Mode};
use rustix::io::Errno;
use rustix::thread::{CapabilitySets, capabilities, set_capabilities, set_keep_capabilities};

use crate::connection::Connection;
use crate::failure::{Context, Failure, Result};
use crate::files::as_path;
use crate::user::User;

pub(crate) fn serve(connection: &mut Connection, request: u8, mut fields: Fields) -> Result {
    let (name, keeps_roots_rights) = (fields.bytes()?, fields.flag()?);
    let user = User::find(name)?;
    become_user(&user, keeps_roots_rights).or_cannot("switch to the user", as_path(name))?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let path = as_path(fields.bytes()?);
    match request {
        kind::STAT => metadata::stat(connection, path),
        kind::LIST => metadata::list(connection, path, fields.u32()?),
        kind::MAKE_DIRECTORY => {
            let made = DirBuilder::new().recursive(fields.flag()?).mode(0o755).create(path);
            made.or_cannot("make the directory", path)
        }
        kind::LINK => link(path, as_path(fields.bytes()?), fields.flag()?),
        kind::MOVE => {
            let to = as_path(fields.bytes()?);
            rustix::fs::rename(path, to).or_cannot("move", pair(path, to))
        }
        kind::REMOVE => remove(path, fields.flag()?),
        kind::WATCH => watch::watch(connection, path, fields.flag()?),
        kind::READ => content::read(connection, path, fields.u64()?, fields.u64()?),
        kind::WRITE => {
            let is_privileged = keeps_roots_rights || user.uid == 0;
            content::write(connection, path, fields, is_privileged)
        }
        _ => Err(Failure::unsupported("this operation")),
    }
}

/// With root's rights, the user only decides who owns what is made.
fn become_user(user: &User, keeps_roots_rights: bool) -> rustix::io::Result<()> {
    if !keeps_roots_rights || user.uid == 0 {
        return user.switch_to();
    }
    set_keep_capabilities(true)?;
    user.switch_to()?;
    let kept = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: kept.permitted, ..kept })
}

fn link(path: &Path, target: &Path, is_symbolic: bool) -> Result {
    let made = if is_symbolic {
        rustix::fs::symlink(target, path)
    } else {
        rustix::fs::link(target, path)
    };
    made.or_cannot("make the link", pair(path, target))
}

/// It never follows a symlink, even one that is written with a final slash.
fn remove(path: &Path, is_recursive: bool) -> Result {
    let bytes = path.as_os_str().as_bytes();
    let bytes = &bytes[..bytes.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)];
    if !bytes.rsplit(|&byte| byte == b'/').next().is_some_and(is_single_component) {
        let subject = format!("{path:?}, which does not end in a name");
        return Err(Failure::cannot(Errno::INVAL, "remove", subject));
    }
    let path = as_path(bytes);
    let found = rustix::fs::lstat(path).or_cannot("remove", path)?;
    match (FileType::from_raw_mode(found.st_mode).is_dir(), is_recursive) {
        (true, true) => std::fs::remove_dir_all(path),
        (true, false) => std::fs::remove_dir(path),
        (false, _) => std::fs::remove_file(path),
    }
    .or_cannot("remove", path)
}

/// "FROM to TO", for a message.
fn pair(from: &Path, to: &Path) -> std::ffi::OsString {
    [from, to].map(Path::as_os_str).join(" to ".as_ref())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_removal_takes_only_the_entry_that_the_path_names() {
        let top = tempfile::tempdir().unwrap();
        let path = |name| top.path().join(name);
        fs::create_dir_all(path("tree/inner")).unwrap();
        std::os::unix::fs::symlink("tree", path("link")).unwrap();
        for name in ["tree/.", "tree/inner/..", "tree/./"] {
            remove(&path(name), true).unwrap_err();
        }
        remove(&path("tree"), false).unwrap_err();
        remove(&path("link/"), true).unwrap();
        assert!(path("tree/inner").exists() && !path("link").exists());
        remove(&path("tree/"), true).unwrap();
        assert_eq!(top.path().read_dir().unwrap().count(), 0);
    }
}
