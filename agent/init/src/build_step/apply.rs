//! Applies a layer to a directory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{lchown, symlink};
use std::path::Path;

use calve_wire::layer::{self, Header, Kind, WHITEOUT};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, makedev};

use super::{provided, remove};
use crate::failure::{Context, Result};
use crate::files::as_path;

pub(super) fn apply(input: &mut dyn Read, root: &Path) -> Result {
    let (mut directories, mut subject) = (Vec::new(), root.to_owned());
    let applied = layer::read(input, &mut |path, header, content| {
        let (directory, name) = layer::split(path);
        subject = root.join(as_path(path));
        if let Some(name) = name.strip_prefix(WHITEOUT) {
            return remove(&root.join(as_path(directory)).join(as_path(name)));
        }
        if provided::contains(path) {
            return Ok(());
        }
        if header.kind == Kind::Directory {
            directories.push((subject.clone(), header.mtime));
        }
        create(root, &subject, header, content)
    });
    applied.or_cannot("write", &subject)?;
    // Each entry has changed the time of its directory.
    for (path, mtime) in directories {
        let _ = set_time(&path, mtime);
    }
    Ok(())
}

fn create(root: &Path, path: &Path, header: &Header, content: &mut dyn Read) -> io::Result<()> {
    let is_kept =
        header.kind == Kind::Directory && path.symlink_metadata().is_ok_and(|it| it.is_dir());
    if !is_kept {
        remove(path)?;
    }
    let node = |kind, device| rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device);
    match &header.kind {
        Kind::Directory if is_kept => {}
        Kind::Directory => fs::create_dir(path)?,
        Kind::File(_) => drop(io::copy(content, &mut File::create_new(path)?)?),
        Kind::Symlink(target) => symlink(as_path(target), path)?,
        Kind::HardLink(target) => return fs::hard_link(root.join(as_path(target)), path),
        &Kind::CharDevice(major, minor) => node(FileType::CharacterDevice, makedev(major, minor))?,
        &Kind::BlockDevice(major, minor) => node(FileType::BlockDevice, makedev(major, minor))?,
        Kind::Fifo => node(FileType::Fifo, 0)?,
    }
    // A change of owner drops the setuid bit and any capabilities, so it comes first.
    lchown(path, Some(header.uid), Some(header.gid))?;
    if !matches!(header.kind, Kind::Symlink(_)) {
        rustix::fs::chmod(path, Mode::from_raw_mode(header.permissions))?;
    }
    for (name, value) in &header.xattrs {
        // The image gets it from the layer, even if this kernel has no such attributes.
        let _ = rustix::fs::lsetxattr(path, &name[..], value, XattrFlags::empty());
    }
    Ok(set_time(path, header.mtime)?)
}

fn set_time(path: &Path, tv_sec: i64) -> rustix::io::Result<()> {
    let time = Timespec { tv_sec, tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)
}
