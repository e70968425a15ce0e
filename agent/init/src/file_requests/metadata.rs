//! Describes a path, or the entries of a directory.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use calve_wire::{Frame, kind};
use rustix::fs::{FileType, Stat};
use rustix::io::Errno;

use crate::connection::Connection;
use crate::failure::{Context, Result};
use crate::files;
use crate::user::Names;

struct Describer<'a> {
    connection: &'a Connection,
    users: Names,
    groups: Names,
}

pub(super) fn stat(connection: &Connection, path: &Path) -> Result {
    let stat = rustix::fs::lstat(path).or_cannot("stat", path)?;
    Describer::new(connection).send(path, "".as_ref(), &stat)
}

/// Sends the entries by name, each directory before its own, down to `depth` levels. It follows no
/// symlink below `top`.
pub(super) fn list(connection: &Connection, top: &Path, depth: u32) -> Result {
    let describer = Describer::new(connection);
    // Each is a path below `top` and its level, and the last comes next.
    let mut pending = Vec::new();
    let enter = |pending: &mut Vec<_>, directory: &Path, relative: &Path, level: u32| {
        let mut names = files::list(directory)?;
        names.sort_unstable();
        pending.extend(names.iter().rev().map(|name| (relative.join(name), level)));
        Ok::<_, Errno>(())
    };
    enter(&mut pending, top, "".as_ref(), 1).or_cannot("list", top)?;
    while let Some((relative, level)) = pending.pop() {
        let path = top.join(&relative);
        let stat = match rustix::fs::lstat(&path) {
            Err(Errno::NOENT | Errno::NOTDIR) => continue,
            stat => stat.or_cannot("stat", &path)?,
        };
        describer.send(&path, &relative, &stat)?;
        if level < depth && FileType::from_raw_mode(stat.st_mode).is_dir() {
            match enter(&mut pending, &path, &relative, level + 1) {
                Err(Errno::NOENT | Errno::NOTDIR) => {}
                entered => entered.or_cannot("list", &path)?,
            }
        }
    }
    Ok(())
}

impl<'a> Describer<'a> {
    fn new(connection: &'a Connection) -> Self {
        Self { connection, users: Names::of_users(), groups: Names::of_groups() }
    }

    fn send(&self, path: &Path, relative: &Path, stat: &Stat) -> Result {
        let mut frame = Frame::new(kind::METADATA)
            .bytes(relative.as_os_str().as_bytes())
            .u32(stat.st_mode)
            .u64(stat.st_size.cast_unsigned())
            .u32(stat.st_uid)
            .u32(stat.st_gid)
            .bytes(self.users.get(stat.st_uid))
            .bytes(self.groups.get(stat.st_gid))
            .u64(stat.st_mtime.cast_unsigned())
            .u32(stat.st_mtime_nsec as u32);
        if FileType::from_raw_mode(stat.st_mode).is_symlink() {
            let target = path.read_link().unwrap_or_default();
            let resolved = path.canonicalize().unwrap_or_default();
            let mode = rustix::fs::stat(&resolved).map_or(0, |it| it.st_mode);
            frame = frame.bytes(target.as_os_str().as_bytes());
            frame = frame.bytes(resolved.as_os_str().as_bytes()).u32(mode);
        }
        self.connection.send(frame)
    }
}
