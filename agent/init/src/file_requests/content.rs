//! Streams the bytes of a regular file, in either direction.

use std::fs::{DirBuilder, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use calve_wire::{Fields, HEADER_BYTES, MAX_PAYLOAD_BYTES, is_single_component, kind, write_mode};
use rustix::fs::{CWD, FileType, OFlags, SeekFrom, Stat};
use rustix::io::Errno;

use crate::connection::Connection;
use crate::copy::{StagedFile, follow_symlinks, invalid_path, keep_access, temporary_beside};
use crate::failure::{Context, Failure, Result};
use crate::{fd, files};

/// With its header, a frame fills one vsock packet.
const CHUNK_BYTES: u64 = (MAX_PAYLOAD_BYTES - HEADER_BYTES) as u64;

/// Sends `DONE` once the file is open, and then at most `length` bytes from `offset`.
pub(super) fn read(connection: &Connection, path: &Path, offset: u64, mut length: u64) -> Result {
    let file = files::open(path, OFlags::RDONLY | OFlags::NONBLOCK).or_cannot("read", path)?;
    require_regular(&rustix::fs::fstat(&file).or_cannot("read", path)?, "read", path)?;
    if offset > 0 {
        rustix::fs::seek(&file, SeekFrom::Start(offset)).or_cannot("seek in", path)?;
    }
    connection.report(Ok(()));
    let mut frame = vec![0; HEADER_BYTES];
    loop {
        frame.truncate(HEADER_BYTES);
        let limit = CHUNK_BYTES.min(length) as usize;
        let count = fd::read_into(&file, &mut frame, limit).or_cannot("read", path)?;
        if count == 0 {
            return Ok(());
        }
        length -= count as u64;
        frame[..HEADER_BYTES].copy_from_slice(&calve_wire::header(kind::DATA, count));
        fd::write_all(&connection.socket, &frame).or_cannot("send", path)?;
    }
}

/// Sends `DONE` once the file is open, and then takes `DATA` until `END`.
pub(super) fn write(
    connection: &mut Connection,
    path: &Path,
    mut fields: Fields,
    is_privileged: bool,
) -> Result {
    let how = fields.u8()?;
    let mode = fields.flag()?.then_some(fields.u32()?);
    let name = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').next();
    if !name.is_some_and(is_single_component) {
        return Err(invalid_path(path, "is not the name of a file"));
    }
    if let Some(parent) = path.parent() {
        let made = DirBuilder::new().recursive(true).mode(0o755).create(parent);
        made.or_cannot("make the directory", parent)?;
    }
    let path = &follow_symlinks(path)?;
    let old = match rustix::fs::stat(path) {
        Err(Errno::NOENT) => None,
        stat => Some(stat.or_cannot("write", path)?),
    };
    old.iter().try_for_each(|old| require_regular(old, "write", path))?;
    // Nobody else may open a file until it has the mode that it is to have.
    let first_mode = if old.is_some() || mode.is_some() { 0o600 } else { 0o644 };
    let set_mode = |file: &File| match mode {
        Some(mode) => file.set_permissions(Permissions::from_mode(mode)),
        None => Ok(()),
    };

    if how == write_mode::REPLACE
        && let Some(staged) = stage(path, old.as_ref(), first_mode, is_privileged)?
    {
        fill(connection, &staged.file, path)?;
        let kept = old.map_or(Ok(()), |old| keep_access(&staged.file, &old));
        kept.and_then(|()| set_mode(&staged.file)).or_cannot("set the owner and mode of", path)?;
        return staged.publish(path).or_cannot("write", path);
    }
    let mut flags = OFlags::WRONLY | OFlags::NONBLOCK;
    flags |= if how == write_mode::APPEND { OFlags::APPEND } else { OFlags::TRUNC };
    // With this flag, Linux can refuse another user's file in a directory such as `/tmp`.
    flags.set(OFlags::CREATE, old.is_none());
    let file = files::open_at(CWD, path, flags, first_mode).or_cannot("write", path)?;
    set_mode(&file).or_cannot("set the mode of", path)?;
    fill(connection, &file, path)
}

/// A new file to take the place of `old`. It is `None` where only a write in place can work, or
/// would respect the old file's owner and mode.
fn stage(
    path: &Path,
    old: Option<&Stat>,
    mode: u32,
    is_privileged: bool,
) -> Result<Option<StagedFile>> {
    if let Some(old) = old {
        let is_own = old.st_uid == rustix::process::getuid().as_raw()
            && old.st_gid == rustix::process::getgid().as_raw()
            && old.st_mode & 0o200 != 0;
        let directory = path.parent().and_then(|parent| rustix::fs::stat(parent).ok());
        let is_mounted_over = directory.is_some_and(|directory| directory.st_dev != old.st_dev);
        if !(is_privileged || is_own) || is_mounted_over {
            return Ok(None);
        }
    }
    match StagedFile::create(temporary_beside(path)?, mode) {
        // The last is how `/proc` refuses a new file.
        Err(Errno::ACCESS | Errno::PERM | Errno::NOENT) if old.is_some() => Ok(None),
        staged => staged.map(Some).or_cannot("write", path),
    }
}

fn fill(connection: &mut Connection, file: &File, path: &Path) -> Result {
    connection.report(Ok(()));
    loop {
        let frame = connection.receive(MAX_PAYLOAD_BYTES).or_cannot("receive", path)?;
        match frame.kind() {
            kind::DATA => fd::write_all(file, frame.fields().0).or_cannot("write", path)?,
            kind::END => return Ok(()),
            _ => {}
        }
    }
}

fn require_regular(stat: &Stat, action: &str, path: &Path) -> Result {
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Ok(()),
        FileType::Directory => Err(Failure::cannot(Errno::ISDIR, action, path)),
        _ => Err(invalid_path(path, "is not a regular file")),
    }
}
