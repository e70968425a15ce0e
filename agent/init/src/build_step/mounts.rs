//! The mounts of one RUN, which leave no trace on the root disk.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::lchown;
use std::path::Path;

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};

use super::SCRATCH;
use crate::failure::{Context, Result};
use crate::files::as_path;
use crate::text::{parse_decimal, split};

/// The paths that were mounted on or made, each after a letter that says which, and before a zero.
const JOURNAL: &str = "/dev/.calve-build/mounts";
const MOUNTED: u8 = b'm';
const CREATED: u8 = b'c';

/// Each mount has four arguments: its type, its target, its source, and its options. The options
/// of a cache are `MODE,UID,GID`, in decimal.
pub(super) fn make(arguments: &[&[u8]]) -> Result {
    let mut journal = Vec::new();
    for &[kind, target, source, options] in arguments.as_chunks::<4>().0 {
        let (target, source) = (as_path(target), Path::new(SCRATCH).join(as_path(source)));
        make_one(kind, target, &source, options, &mut journal).or_cannot("mount", target)?;
    }
    fs::write(JOURNAL, journal).or_cannot("write", JOURNAL)
}

pub(super) fn undo() -> Result {
    let journal = fs::read(JOURNAL).or_cannot("read", JOURNAL)?;
    for (&action, path) in journal.rsplit(|&byte| byte == 0).filter_map(<[u8]>::split_first) {
        // The step may have unmounted it, or put something of its own in a directory.
        let path = as_path(path);
        if action == MOUNTED {
            let _ = unmount(path, UnmountFlags::DETACH);
        } else {
            let _ = fs::remove_dir(path).or_else(|_| fs::remove_file(path));
        }
    }
    Ok(())
}

fn make_one(
    kind: &[u8],
    target: &Path,
    source: &Path,
    options: &[u8],
    journal: &mut Vec<u8>,
) -> io::Result<()> {
    let mut note = |action, path: &Path| {
        journal.extend([&[action], path.as_os_str().as_encoded_bytes(), b"\0"].concat());
    };
    if kind == b"cache" && !source.exists() {
        let mut numbers = split(options, b',').map(parse_decimal);
        let mut next = || numbers.next().flatten();
        fs::create_dir_all(source)?;
        rustix::fs::chmod(source, Mode::from_raw_mode(next().ok_or(Errno::INVAL)?))?;
        lchown(source, next(), next())?;
    }
    let missing: Vec<_> = target.ancestors().take_while(|path| !path.exists()).collect();
    for &path in missing.iter().rev() {
        if path == target && kind == b"bind" && !source.is_dir() {
            File::create_new(path)?;
        } else {
            fs::create_dir(path)?;
        }
        note(CREATED, path);
    }
    if kind == b"tmpfs" {
        mount("tmpfs", target, "tmpfs", MountFlags::empty(), &*CString::new(options)?)?;
    } else {
        mount_bind(source, target)?;
    }
    note(MOUNTED, target);
    if options == b"ro" {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}
